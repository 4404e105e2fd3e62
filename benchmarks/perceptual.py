"""LPIPS (Zhang et al. 2018), for scoring only."""

import warnings
from functools import cache
from importlib.resources import files

import lpips
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor


@cache
def _load_network() -> torch.nn.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # lpips calls torchvision by its old argument names
        network: torch.nn.Module = lpips.LPIPS(
            net="vgg", pretrained=False, pnet_rand=True, verbose=False
        )
    # The pinned package's own file, in a legacy format that weights_only rejects.
    heads = torch.load(str(files(lpips) / "weights/v0.1/vgg.pth"), "cpu", weights_only=False)
    network.load_state_dict(heads, strict=False)
    weights = load_file(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors"))
    vgg = network.get_submodule("net")
    vgg.load_state_dict({k: weights[f"features.{k.partition('.')[2]}"] for k in vgg.state_dict()})
    return network.to(memory_format=torch.channels_last)


@torch.no_grad()
def compute_lpips(image: Tensor, reference: Tensor) -> float:
    """Return the distance between two (1, 3, height, width) images in 0..1."""
    return float(_load_network()(image, reference, normalize=True))
