"""Full-size networks on the meta device, where tensors have shapes but no data."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from devkit import paths


def create_meta_tensor(*shape: int, requires_grad: bool = False) -> Tensor:
    return torch.empty(shape, device="meta", requires_grad=requires_grad)


@cache
def get_network(architecture: str) -> nn.Module:
    paths.import_host()
    from devkit.random_models import create_diffusion_model

    model = create_diffusion_model(architecture, "float32", device="meta").model
    network: nn.Module = model.diffusion_model.requires_grad_(False)
    return network


@cache
def get_vae() -> Any:
    """Return the SD VAE. Those of SDXL and Flux differ only in their latent channels."""
    paths.import_host()
    from devkit.random_models import create_vae

    return create_vae("full sd1").first_stage_model.to("meta").requires_grad_(False)


def run_network(architecture: str, x: Tensor, context_requires_grad: bool) -> Tensor:
    count = len(x)
    timesteps = create_meta_tensor(count)
    token_count, width, extras = {
        "full sd1": (77, 768, {}),
        "full sdxl": (77, 2048, {"y": create_meta_tensor(count, 2816)}),
        "full flux": (256, 4096, {"y": create_meta_tensor(count, 768), "guidance": timesteps}),
    }[architecture]
    context = create_meta_tensor(count, token_count, width, requires_grad=context_requires_grad)
    network = get_network(architecture)
    output: Tensor = network(x, timesteps, context, **extras, transformer_options={})
    return output
