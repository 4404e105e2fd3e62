"""The kernel stage's fit."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from devkit import samples
from vdc.data.loading import build_dataset
from vdc.data.splits import Split
from vdc.ops.filters import gaussian_blur
from vdc.progress import ignore_progress
from vdc.stages.kernel.fit import KernelConfig, fit_kernel

CONFIG = KernelConfig(batch_count=1, ridges=(1e-7,))
EXAMPLE = 0.1 + 0.8 * samples.load_photo("astronaut", 128, 128)


def read_blurred_tiles(device=None):
    after = gaussian_blur(EXAMPLE, 1.5)
    return build_dataset([EXAMPLE], [after], ignore_progress, None, device).read_tiles()


def fit_seeded(tiles, config=CONFIG):
    torch.manual_seed(0)
    return fit_kernel(tiles, Split.VALIDATION, lambda: None, config)


def test_float32_accumulation_resolves_the_high_frequencies_of_a_smooth_image():
    """The inputs are blurred, so their Gram matrix spans more than float32's 7 digits."""
    impulse = F.pad(torch.ones(1, 1, 1, 1), (10,) * 4)
    expected = (gaussian_blur(impulse, 1.5) - impulse)[0, 0]
    befores = [(tile, gaussian_blur(tile.before, 1.0)) for tile in read_blurred_tiles()]
    tiles = [
        replace(
            tile,
            before=x,
            after=gaussian_blur(x, 1.5),
            weight=F.pad(tile.weight[..., 4:-4, 4:-4], (4,) * 4),
        )
        for tile, x in befores
    ]
    stage = fit_seeded(tiles, replace(CONFIG, ridges=(1e-12,)))
    torch.testing.assert_close(stage.taps, expected, rtol=0, atol=3e-3)


def test_fit_ignores_the_test_split():
    tiles = read_blurred_tiles()
    corrupted = [replace(t, after=t.after - t.get_split_weight(Split.TEST)) for t in tiles]
    assert torch.equal(fit_seeded(corrupted).taps, fit_seeded(tiles).taps)


def test_accelerator_fit_equals_the_cpu_fit(accelerator):
    expected, actual = (fit_seeded(read_blurred_tiles(each)) for each in (None, accelerator))
    assert actual.taps.device == accelerator
    torch.testing.assert_close(actual.taps.cpu(), expected.taps, rtol=0, atol=1e-4)
    torch.testing.assert_close(actual.rms_limit.cpu(), expected.rms_limit)
