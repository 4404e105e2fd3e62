"""Trains vdc-starter.safetensors: `python -m starter.train WALLPAPER_DIRECTORY`."""

import argparse
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from devkit import paths

from . import photos

# The smallest UNet with cross-attention that the stock loader detects as SD 1.5.
UNET_CONFIG = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 320,
    "num_res_blocks": [1],
    "channel_mult": [1],
    "transformer_depth": [1],
    "transformer_depth_output": [0, 0],
    "transformer_depth_middle": -2,
    "context_dim": 768,
    "num_heads": 8,
    "use_spatial_transformer": True,
    "legacy": False,
}
TOKEN_COUNT = 77
CONTEXT_DROPOUT = 0.3
BATCH_SHAPES = ((24, 10), (12, 14), (6, 20), (2, 32))  # (crops, latent side)
ALPHA_BAR = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2).cumprod(0)


class PatchEncoder(nn.Module):
    """Replaces the text encoder in training: a context is a random set of the crop's 3x3 patches.

    The tokens have no position, so the UNet must match them by content, which trains its
    cross-attention.
    """

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(36, 256), nn.GELU(), nn.Linear(256, 768))

    def forward(self, clean: Tensor) -> Tensor:
        """Map latents (batch, 4, h, w) to (batch, TOKEN_COUNT, 768); dropped samples are zero."""
        patches = F.unfold(clean, 3, padding=1).transpose(1, 2)
        selected = patches[:, torch.randperm(patches.shape[1])[:TOKEN_COUNT]]
        is_kept = torch.rand(len(clean), 1, 1) > CONTEXT_DROPOUT
        return F.layer_norm(self.layers(selected), (768,)) * is_kept


def build_unet() -> nn.Module:
    from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

    # ComfyUI's own layers skip weight initialization.
    class Layers:
        Linear, Conv2d, GroupNorm, LayerNorm = nn.Linear, nn.Conv2d, nn.GroupNorm, nn.LayerNorm

        @staticmethod
        def conv_nd(dimension_count: int, *args: int, **kwargs: int) -> nn.Module:
            return nn.Conv2d(*args, **kwargs)  # type: ignore[arg-type]

    unet = UNetModel(**UNET_CONFIG, operations=Layers)
    for name, weight in unet.named_parameters():
        if "out_layers.3" in name or name.startswith("out.2"):
            nn.init.zeros_(weight)
    return unet.to(memory_format=torch.channels_last)


def sample_crops(latents: list[Tensor], crop_count: int, side: int) -> Tensor:
    """Return (crop_count, 4, side, side), weighting each latent by its mean side."""
    candidates = [latent for latent in latents if min(latent.shape[1:]) >= side]
    crops = []
    for latent in random.choices(
        candidates, [latent.numel() ** 0.5 for latent in candidates], k=crop_count
    ):
        top, left = (random.randint(0, extent - side) for extent in latent.shape[1:])
        crops.append(latent[:, top : top + side, left : left + side])
    return torch.stack(crops)


def save_checkpoint(unet: nn.Module) -> None:
    weights = {
        f"model.diffusion_model.{name}": weight.half().contiguous()
        for name, weight in unet.state_dict().items()
    }
    temporary_path = paths.CACHE / paths.STARTER.name
    save_file(weights, temporary_path)
    temporary_path.replace(paths.STARTER)


def train_unet(latents: list[Tensor], step_count: int) -> None:
    unet, patch_encoder = build_unet(), PatchEncoder()
    matrices: list[nn.Parameter] = []
    other_parameters = list(patch_encoder.parameters())
    for name, weight in unet.named_parameters():
        is_hidden_matrix = weight.ndim > 1 and min(weight.shape[:2]) > 4 and "emb" not in name
        (matrices if is_hidden_matrix else other_parameters).append(weight)
    # Muon takes 2-D tensors only, so it updates views that share the weights' storage.
    flat_views = [weight.detach().movedim(1, -1).view(len(weight), -1) for weight in matrices]
    optimizers = [
        torch.optim.Muon(flat_views, 2e-3, 0.05, 0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_parameters, 1e-3, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(
            o, lambda i: min((i + 1) / 30, 1.5 * (1 - i / step_count), 1)
        )
        for o in optimizers
    ]
    losses = []
    for step in range(step_count):
        clean = sample_crops(latents, *random.choice(BATCH_SHAPES))
        timestep = (torch.rand(len(clean)) ** 2 * 1000).long()  # the steering uses low noise
        alpha_bar = ALPHA_BAR[timestep].view(-1, 1, 1, 1)
        noise = torch.randn_like(clean)
        noisy = alpha_bar.sqrt() * clean + (1 - alpha_bar).sqrt() * noise
        with torch.autocast("cpu", torch.bfloat16):
            predicted = unet(noisy, timestep, context=patch_encoder(clean), transformer_options={})
        loss = F.mse_loss(predicted.float(), noise)
        unet.zero_grad()
        patch_encoder.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_([*matrices, *other_parameters], 1.0)
        for view, weight in zip(flat_views, matrices, strict=True):
            assert weight.grad is not None
            view.grad = weight.grad.movedim(1, -1).reshape(view.shape)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        losses.append(loss.item())
        if step % 50 == 49:
            print(f"step {step + 1}: loss {sum(losses[-50:]) / 50:.4f}", flush=True)
            save_checkpoint(unet)
    save_checkpoint(unet)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wallpaper_directory", type=Path, help="of lomiri-wallpapers-16.04")
    parser.add_argument("--steps", type=int, default=1400)
    arguments = parser.parse_args()
    paths.import_host()
    random.seed(0)
    torch.manual_seed(0)
    train_unet(photos.load_latents(arguments.wallpaper_directory), arguments.steps)


if __name__ == "__main__":
    main()
