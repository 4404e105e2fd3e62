"""One optimization step of the hypernetwork, on a batch of edits."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vdc.models.detail_hypernetwork import BlockWeights, DetailHypernetwork

from .edits import EXAMPLE_COUNT
from .losses import PerceptualLoss, compute_pixel_loss

WEIGHT_DECAY = 0.05
ADAM_RATE_FRACTION = 0.2
MAX_GRADIENT_NORM = 2.0
LOSS_SCALE = 256.0  # keeps float16 gradients from underflowing
FLOAT16_MAX = torch.finfo(torch.float16).max
MAX_PERCEPTUAL_WEIGHT = 20.0  # at perceptual level 1; the weight is quadratic in the level
PERCEPTUAL_QUERY_COUNT = 2  # of each edit's queries


def run_grouped_block(weights: BlockWeights, x: Tensor) -> Tensor:
    """Run a residual block on `x` (queries * edits, C, H, W), with one group for each edit."""
    edit_count = len(weights.conv1_bias)
    # Channels-last, with the edits side by side on the channel axis.
    grouped = x.unflatten(0, (-1, edit_count)).permute(0, 3, 4, 1, 2).contiguous()
    grouped = grouped.flatten(3).permute(0, 3, 1, 2)
    convolve = partial(F.conv2d, padding=1, groups=edit_count)
    hidden = convolve(grouped, weights.conv1_weight.flatten(0, 1), weights.conv1_bias.flatten())
    output = convolve(hidden.relu_(), weights.conv2_weight.flatten(0, 1)) + grouped
    output = output.unflatten(1, (edit_count, -1)).permute(0, 1, 3, 4, 2).contiguous()
    return output.flatten(0, 1).permute(0, 3, 1, 2)


class Trainer:
    """`run_step` never synchronizes with the device, so a CUDA graph can capture it."""

    def __init__(self, model: DetailHypernetwork, perceptual_loss: PerceptualLoss) -> None:
        self._model, self._perceptual_loss = model, perceptual_loss
        device = model.perceptual_embedding.device
        self._autocast = partial(
            torch.autocast, device.type, torch.float16, device.type == "cuda", cache_enabled=False
        )
        matrices = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.ndim > 1 and not any(k in name for k in ("output_conv", "router", "film"))
        }
        others = [parameter for name, parameter in model.named_parameters() if name not in matrices]
        # Muon takes only matrices, so it updates flattened views of the kernels.
        self._views = {kernel: kernel.detach().flatten(1) for kernel in matrices.values()}
        self._muon = torch.optim.Muon(
            self._views.values(), weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"
        )
        self._adam = torch.optim.AdamW(
            others, betas=(0.9, 0.99), fused=True, capturable=device.type == "cuda"
        )
        self.loss_sums = torch.zeros(2, device=device)  # pixel loss, perceptual distance

    def set_learning_rate(self, learning_rate: float) -> None:
        self._muon.param_groups[0]["lr"] = learning_rate
        self._adam.param_groups[0]["lr"] = learning_rate * ADAM_RATE_FRACTION

    def run_step(self, befores: Tensor, afters: Tensor) -> None:
        """Update the model on crops (examples + queries, edits, 3, H, W) in [0, 1]."""
        self._model.zero_grad()
        (LOSS_SCALE * self._compute_loss(befores, afters)).backward()
        parameters = list(self._model.parameters())
        for parameter in parameters:
            assert parameter.grad is not None
            parameter.grad.nan_to_num_(0, FLOAT16_MAX, -FLOAT16_MAX)  # saturates overflows
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM * LOSS_SCALE)
        for kernel, view in self._views.items():
            assert kernel.grad is not None
            view.grad = kernel.grad.flatten(1)
        self._muon.step()
        self._adam.step()

    def _compute_loss(self, befores: Tensor, afters: Tensor) -> Tensor:
        edit_count, targets = befores.shape[1], afters[EXAMPLE_COUNT:]
        with self._autocast():
            features = self._model.encode_pairs(
                befores[:EXAMPLE_COUNT].flatten(0, 1), afters[:EXAMPLE_COUNT].flatten(0, 1)
            )
        levels = torch.rand(edit_count, device=befores.device)
        features = features.unflatten(0, (-1, edit_count)).mean(0)
        generated = self._model.generate_weights(features, levels)
        blocks = [partial(run_grouped_block, weights) for weights in generated]
        with self._autocast():
            results = self._model.network(befores[EXAMPLE_COUNT:].flatten(0, 1), blocks)
            results = results.unflatten(0, (-1, edit_count))
            # Applying clamps the result, so overshoot at a saturated target is no error.
            results = torch.where((targets == 0) | (targets == 1), results.clamp(0, 1), results)
            distances = self._perceptual_loss(
                results[:PERCEPTUAL_QUERY_COUNT].flatten(0, 1),
                targets[:PERCEPTUAL_QUERY_COUNT].flatten(0, 1),
            ).view(-1, edit_count)
        pixel_loss = compute_pixel_loss(results, targets)
        self.loss_sums += torch.stack([pixel_loss, distances.mean()]).detach()
        return pixel_loss + (MAX_PERCEPTUAL_WEIGHT * levels.square() * distances).mean()
