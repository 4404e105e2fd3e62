"""Sampling, inversion and training on denoisers that are independent of ComfyUI."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from diffusers import SanaTransformer2DModel
from helpers import CONTEXT_ONLY_CONFIG
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from devkit import paths, samples
from vdc.config import TrainingConfig
from vdc.data.loading import build_dataset
from vdc.data.splits import Split
from vdc.models.detail_network import DetailNetwork
from vdc.progress import ignore_progress
from vdc.stages.format1_network import Format1NetworkStage
from vdc.stages.kernel import KernelStage
from vdc.stages.look.lut import sample_lut
from vdc.steering.blend import Blend
from vdc.steering.contexts import Steering
from vdc.steering.generators import ContextGenerator
from vdc.steering.gradient_check import check_gradient
from vdc.steering.inversion import invert_ddim, invert_for_steering, reconstruct_latent
from vdc.steering.sampling import compute_noise_levels, level_to_flow_sigma
from vdc.steering.training import train_steering


def test_core_modules_import_without_comfyui():
    modules = "vdc.learn, vdc.apply, vdc.serialization.condition"
    code = f"import sys, {modules}; sys.exit('comfy' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code], cwd=paths.PACK) == 0


@given(st.floats(0.05, 1.0), st.integers(1, 40))
def test_noise_levels_decrease_from_a_level_that_depends_only_on_depth(depth, steps):
    levels = compute_noise_levels(depth, steps)
    assert len(levels) == steps + 1
    assert sorted(set(levels), reverse=True) == list(levels)
    assert levels[0] == compute_noise_levels(depth, 1)[0]


@pytest.mark.parametrize("method", ["fixed point", "gradient (paper)"])
@pytest.mark.parametrize("frequency", [1.0, 30.0, 1000.0])
def test_correction_never_increases_the_error_even_if_iteration_diverges(method, frequency):
    def denoise(x, level, contexts):
        return [x - level * 8 * torch.sin(frequency * x.roll(1, -1)) for _ in contexts]

    latent, steering = torch.randn(3, 4, 8, 8), Steering(None, compute_noise_levels(0.1, 3), 7.0)
    plain, corrected = (
        (reconstruct_latent(denoise, start, steering.levels) - latent).flatten(1).norm(dim=1)
        for start in (invert_for_steering(denoise, latent, steering, n, method) for n in (0, 6))
    )
    assert (corrected <= plain).all()


def test_no_float64_reaches_the_device():
    """MPS has no float64. The meta device represents it, so CPU operators are excluded."""
    dtypes = set()

    class DtypeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            tensors = filter(torch.is_tensor, tree_leaves(result))
            dtypes.update(tensor.dtype for tensor in tensors if tensor.is_meta)
            return result

    def denoise(x, level, contexts):
        return [x if context is None else x + context.mean() for context in contexts]

    levels, image = compute_noise_levels(0.1, 2), torch.empty(1, 3, 32, 32, device="meta")
    with DtypeRecorder():
        contexts = ContextGenerator("per step", 2, torch.ones(5, 8), True).to("meta")()
        edited = Steering(contexts, levels, 7.0).sample(
            denoise, invert_ddim(denoise, image, levels, 2)
        )
        edited.sum().backward()
        edited = KernelStage().to("meta")(
            sample_lut(torch.empty(3, 5, 5, 5, device="meta"), edited.detach())
        )
        edited = DetailNetwork().to("meta")(
            edited + Format1NetworkStage().to("meta").compute_residual(edited)
        )
        Blend().to("meta")(edited, image)
    assert torch.float32 in dtypes
    assert not dtypes & {torch.float64, torch.complex128}


def test_lut_lookup_passes_a_contiguous_grid_to_grid_sample(monkeypatch):
    """MPS reads a non-contiguous grid incorrectly."""
    grids, sample = [], F.grid_sample
    monkeypatch.setattr(
        F, "grid_sample", lambda x, grid, **k: grids.append(grid) or sample(x, grid, **k)
    )
    sample_lut(torch.rand(3, 5, 5, 5), torch.rand(1, 3, 4, 6))
    assert [grid.is_contiguous() for grid in grids] == [True]


def test_small_sana_model_learns_a_color_offset():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16}
    sana = SanaTransformer2DModel(
        3, 3, **sizes, **cross, cross_attention_dim=32, caption_channels=24
    ).requires_grad_(False)
    null = torch.randn(12, 24)

    def denoise(x, level, contexts):
        sigma = level_to_flow_sigma(level)
        noisy, time = x * (1 - sigma), torch.full((len(x),), 1000 * sigma)
        captions = ((null if c is None else c).expand(len(x), -1, -1) for c in contexts)
        return [noisy - sigma * sana(noisy, caption, time).sample for caption in captions]

    def decode(latent):
        return F.interpolate(latent, scale_factor=8)

    codec = SimpleNamespace(
        encode=lambda x: F.avg_pool2d(x, 8), decode=decode, render_preview=decode
    )
    diffusion = SimpleNamespace(denoise=denoise, codec=codec, device=torch.device("cpu"))
    check_gradient(denoise, torch.zeros(1, 3, 8, 8), 0.3, null)
    color_offset = torch.tensor([0.1, 0.0, -0.1])[:, None, None]
    before, query = (
        0.1 + 0.8 * samples.load_photo(name, 64, 64) for name in ("astronaut", "coffee")
    )
    config = TrainingConfig(
        steps=2, iterations=40, crop_count=8, augmentation="none", **CONTEXT_ONLY_CONFIG
    )
    with torch.no_grad():
        tiles = build_dataset([before], [before + color_offset], ignore_progress).read_tiles(64, 1)
        steering = train_steering(
            diffusion, tiles, tiles, Split.VALIDATION, null, config, ignore_progress
        ).steering
        latent = codec.encode(query)
        edited = steering.sample(denoise, invert_for_steering(denoise, latent, steering))
    assert (edited - latent - color_offset).square().mean() < 0.25 * color_offset.square().mean()
