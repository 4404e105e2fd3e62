"""Recognizes a single pair that corrects its own image's exposure or haze.

Other images need a different amount of such a correction, and one pair cannot show how much.
"""

from typing import NamedTuple

import torch

from ..data.dataset import PairDataset
from ..ops.color import compute_luma
from ..ops.geometry import downsample_image
from ..stages.matching.config import PriorConfig
from ..stages.matching.patches import measure_highlight
from ..stages.normalization import ToneMeasurement
from .changes import measure_tone_change
from .config import CorrectionConfig


class Correction(NamedTuple):
    """How far a pair moves its image toward a typical one. 0 where it does not."""

    log_light: float = 0.0  # natural logarithm of the gain in linear light; negative if darkened
    haze: float = 0.0  # the drop in black level

    def is_significant(self, config: CorrectionConfig) -> bool:
        return abs(self.log_light) > config.min_log_light or self.haze > config.min_haze


def measure_correction(dataset: PairDataset, config: CorrectionConfig) -> Correction:
    """Return no correction for several pairs, which show the variation, or under a mask."""
    if len(dataset.pairs) > 1 or dataset.has_mask:
        return Correction()
    if measure_tone_change(dataset.subsampled_pairs).is_inverted:  # a negative's tones are no fault
        return Correction()
    pair, values = dataset.pairs[0].subsampled, []
    for image in (pair.before, pair.after):
        tone = ToneMeasurement.from_image(downsample_image(image))
        values += [compute_luma(tone.compute_log_light()[1][:, None, None]).squeeze(), tone.haze]
    before_light, before_haze, after_light, after_haze = torch.stack(values).tolist()
    change, typical = after_light - before_light, config.typical_log_light
    # A dark scene has a low mean too, but only underexposure also lowers its highlights.
    has_dim_highlights = bool(measure_highlight(pair.before) < PriorConfig.typical_highlight_stops)
    is_underexposed = before_light < typical and has_dim_highlights
    is_corrective = is_underexposed if change > 0 else after_light > typical
    haze = before_haze - max(after_haze, config.typical_haze)
    return Correction(change if is_corrective else 0.0, max(0.0, haze))
