"""An affine map of colors: a local exposure, tint, duotone or flat backdrop."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.pair import SubsampledPair
from ..ops.least_squares import solve_least_squares
from .base import Capabilities, ImageContext, Stage, TileTransform

CLIPPED_WEIGHT = 0.01
MIN_RESIDUAL = 0.001
IRLS_ITERATIONS = 5
# Prior precisions of the change, per unit of residual variance: small for a channel's own gain.
GAIN_PRECISION, MIXING_PRECISION, OFFSET_PRECISION = 0.02, 3.0, 0.1
TRIAL_GAINS = tuple(1.03**power for power in range(18))
GAIN_SAMPLE_COUNT = 4000


class AffineStage(Stage):
    kind = "affine"
    matrix: Tensor  # (3, 4): output minus input, from red, green, blue and 1

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("matrix", torch.zeros(3, 4))

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(is_pointwise=True, transforms_colors=True, updates_image_context=True)

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        return lambda tile, _: context.mix_pixels(tile, self.transform_colors)

    def transform_colors(self, colors: Tensor) -> Tensor:
        result = colors + self.matrix[:, 3, None, None]
        for index, channel in enumerate(colors.split(1, 1)):  # a matmul may round to TF32
            result.addcmul_(channel, self.matrix[:, index, None, None])
        return result

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {"matrix": self.matrix}


def weigh_clipped(after: Tensor, residual: Tensor) -> Tensor:
    """Return a low weight where both `after` and its clamped prediction are black or white.

    Such a value only bounds the unclipped result.
    """
    is_clipped = ((after - 0.5).abs() - 0.5).abs() < 0.002
    return torch.where(is_clipped & (residual.abs() < 0.002), CLIPPED_WEIGHT, 1.0)


def fit_clipping_gain(pairs: Sequence[SubsampledPair]) -> AffineStage:
    """Return the gains, of at least 1, after whose clipping an affine map best fits `pairs`.

    An exposure that is followed by a grade clips at other values than white.
    """
    before, after, weight = (x.cpu() for x in _collect_samples(pairs))
    indices = weight[0].nonzero()[:: 1 + int(weight.count_nonzero()) // GAIN_SAMPLE_COUNT, 0]
    before, after = before.T[indices], after.T[indices]
    gains, trial_gains = torch.ones(3), torch.tensor(TRIAL_GAINS)[:, None]
    # All channels together, and then each in turn. Of similar errors, the lowest gain wins.
    for channels in (torch.ones(3), *torch.eye(3).repeat(2, 1)):
        trials = torch.where(channels > 0, trial_gains, gains)
        design = F.pad(before.minimum(1 / trials[:, None]), (0, 1), value=1.0)
        result = design @ solve_least_squares(design, after, precision=1e-4)
        gains = trials[((result - after).abs().mean((1, 2)) * trial_gains[:, 0] ** 0.1).argmin()]
    stage = AffineStage()
    stage.matrix[:, :3] = (gains - 1).diag()
    return stage.to(pairs[0].before.device)


def _collect_samples(pairs: Sequence[SubsampledPair]) -> list[Tensor]:
    """Return the before, after and weight, each as (channels, samples)."""
    return [
        torch.cat([image[0].flatten(1) for image in images], 1)
        for images in zip(*((p.before, p.after, p.weight) for p in pairs), strict=True)
    ]


def fit_affine(pairs: Sequence[SubsampledPair]) -> AffineStage:
    """Return a robust fit, on the device of `pairs`, that does the least to unseen colors."""
    before, after, weight = _collect_samples(pairs)
    design = torch.cat([before, torch.ones_like(weight)]).T.expand(3, -1, -1)
    precision = torch.full((3, 4), MIXING_PRECISION).fill_diagonal_(GAIN_PRECISION)
    precision[:, 3] = OFFSET_PRECISION
    stage, residual_scale = AffineStage().to(before.device), MIN_RESIDUAL
    sample_weight = weight * weigh_clipped(after, torch.zeros_like(after))
    for _ in range(IRLS_ITERATIONS):
        normalized = sample_weight / sample_weight.sum(1, keepdim=True).clamp_min(1e-12)
        prior = (precision * residual_scale**2).diag_embed()
        solution = solve_least_squares(design, (after - before)[..., None], normalized, prior)
        stage.matrix.copy_(solution[..., 0])
        result = stage.transform_colors(before[None, :, None])[0, :, 0]
        residual = (result.clamp(after.amin(), after.amax()) - after).abs()
        residual_scale = max(MIN_RESIDUAL, float((residual * normalized).sum()) / 3)
        sample_weight = weight * weigh_clipped(after, residual)
        sample_weight /= 1 + (residual / (2 * residual_scale)).square()
    return stage
