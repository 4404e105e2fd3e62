import io

import pytest
import torch
from PIL import Image

from devkit import samples
from vdc.models.detail_network import DetailNetwork
from vdc.ops.conversion import from_pil, to_pil
from vdc.ops.filters import gaussian_blur
from vdc.ops.metrics import compute_psnr
from vdc.stages.detail.fit import load_pretrained
from vdc.stages.detail.stage import DetailStage


def add_noise(image):
    return (image + 0.1 * torch.randn_like(image)).clamp(0, 1)


def compress_jpeg(image):
    to_pil(image).save(file := io.BytesIO(), "JPEG", quality=10)
    return from_pil(Image.open(file))


def blur_image(image):
    return gaussian_blur(image, 1.5)


@pytest.fixture(scope="module")
def hypernetwork():
    return load_pretrained(torch.device("cpu")).requires_grad_(False)


def test_state_dict_uses_the_stored_keys():
    blocks = ("first.weight", "first.bias", "second.weight")
    assert set(DetailNetwork().state_dict()) == {
        *(f"{name}.{kind}" for name in ("enter", "leave") for kind in ("weight", "bias")),
        *(f"blocks.{index}.{name}" for index in range(6) for name in blocks),
        *(f"{name}.{index}.weight" for name in ("down", "up") for index in range(2)),
    }


@pytest.mark.parametrize("widths", [[32, 48], [32, 48, 0], [32, 48, 100_000]])
def test_invalid_stored_widths_are_rejected(widths):
    with pytest.raises(ValueError, match="widths"):
        DetailStage.from_stored_settings({"effect": "cleaned", "widths": widths})


# Neither photograph is in the pretraining data.
@pytest.mark.parametrize(
    ("degrade_image", "min_gain_db", "min_clean_db"),
    [(add_noise, 10, 35), (samples.add_rain, 10, 32), (compress_jpeg, 1, 35), (blur_image, 2, 35)],
)
def test_predicted_network_restores_degraded_images_and_keeps_clean_ones(
    hypernetwork, degrade_image, min_gain_db, min_clean_db
):
    example, clean = samples.load_photo("chelsea"), samples.load_photo("coffee")
    network = hypernetwork.build_network(
        hypernetwork.encode_pairs(degrade_image(example), example)[0]
    )
    degraded = degrade_image(clean)
    gain_db = compute_psnr(network(degraded).clamp(0, 1), clean) - compute_psnr(degraded, clean)
    assert gain_db > min_gain_db
    assert compute_psnr(network(clean), clean) > min_clean_db


def test_encoder_ignores_masked_pixels(hypernetwork):
    after = samples.load_photo("coffee")
    before, mask = after.clone(), torch.zeros_like(after[:, :1])
    before[..., 192:], mask[..., :128] = add_noise(before[..., 192:]), 1
    expected = hypernetwork.encode_pairs(after, after, mask)
    torch.testing.assert_close(hypernetwork.encode_pairs(before, after, mask), expected)


@pytest.mark.parametrize("size", [(1, 1), (8, 200), (39, 40)])
def test_encoder_accepts_pairs_smaller_than_its_receptive_field(hypernetwork, size):
    before, after = torch.rand(2, 1, 3, *size)
    assert hypernetwork.encode_pairs(before, after, torch.ones(1, 1, *size)).isfinite().all()
