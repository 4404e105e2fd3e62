"""Small region edits, shared by the tests of the stage and of its selection."""

from functools import cache

import torch

from devkit import paths
from vdc.config import TrainingConfig
from vdc.execution import ExecutionContext
from vdc.image_io import read_pixels
from vdc.learn import learn_from_pairs
from vdc.models.encoder import EncoderProvider
from vdc.ops.geometry import resize_image

ENCODER = EncoderProvider(paths.VIT).with_cache()
SIZE = (120, 180)


def load_sample(name, size=SIZE):
    image = read_pixels(paths.PACK / "web" / "samples" / f"{name}.png")
    return resize_image(image, *size).mul(255).round() / 255


def load_sky_mask(size=SIZE):
    """The mountain's sky, as (1, 1, height, width): where the sunset changes it most."""
    before, after = (load_sample(f"mountain-{name}", (360, 540)) for name in ("before", "sunset"))
    is_sky = (after - before).abs().amax(1, keepdim=True) > 0.16
    return resize_image(is_sky.float(), *size)


def learn_pair(before, after, encoder=ENCODER, region=None, device=None):
    execution = ExecutionContext(device, encoder=encoder)
    regions = None if region is None else [region[0, 0]]
    config = TrainingConfig(finish_steps=5)
    return learn_from_pairs([before], [after], None, config, execution, regions=regions)


@cache
def learn_sunset():
    with torch.no_grad():
        return learn_pair(load_sample("mountain-before"), load_sample("mountain-sunset"))
