"""Overrides that run a preset at a smaller size, or without data-dependent shortcuts."""

import math
import sys
from typing import Any

from vdc.config import PRESETS

SIDE_FIELDS = ("tile_px", "crop_px", "pixel_window_px")
COUNT_FIELDS = ("iterations", "warmup_iterations", "validation_count", "crop_count")
# Random weights would stop early, and fail the crop check by chance. The check still runs.
FULL_SCHEDULE = {"max_stale_validations": sys.maxsize, "min_crop_gradient_cosine": -math.inf}


def scale_preset(preset: str, tile_px: int | None, work_fraction: float) -> dict[str, Any]:
    """Return overrides for tiles of `tile_px` (None: the preset's) and a fraction of the work."""
    config = PRESETS[preset]
    tile_px = tile_px or config.tile_px
    sides = {name: getattr(config, name) * tile_px // config.tile_px for name in SIDE_FIELDS}
    return sides | {name: math.ceil(getattr(config, name) * work_fraction) for name in COUNT_FIELDS}
