"""The general color model of an adaptive look: nine curves, computed from each image."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .mapping import ColorMapping, ColorTransform
from .measurement import FEATURE_COUNT, Measurement, center_features, compute_features
from .terms import ADAPTIVE_TERMS, TERM_COUNT, compute_terms

SEGMENT_COUNT = 255  # of a curve, so that every 8-bit level is a knot
MIN_SLOPE, MAX_SLOPE = 0.02, 16.0


class CurveMapping(ColorMapping):
    """A weighted sum of normalizations of the image."""

    name = "curves"
    weights: Tensor  # (3, TERM_COUNT), for each output channel
    feature_weights: Tensor  # (3, FEATURE_COUNT, adaptive terms): added to `weights` per feature
    feature_center: Tensor  # (FEATURE_COUNT,)

    def __init__(self, is_inverted: bool = False) -> None:
        """Build the identity, or the plain inversion."""
        super().__init__(is_inverted)
        self.register_buffer("weights", torch.zeros(3, TERM_COUNT))
        self.register_buffer("feature_weights", torch.zeros(3, FEATURE_COUNT, len(ADAPTIVE_TERMS)))
        self.register_buffer("feature_center", torch.zeros(FEATURE_COUNT))

    def build_transform(self, packed: Tensor) -> ColorTransform:
        return partial(_apply_curves, self.compute_curves(packed))

    def compute_curves(self, packed: Tensor) -> Tensor:
        """Return (images, input channel, output channel, knots) for packed Measurements.

        The measurements are first clamped to `measurement_range`, which bounds extrapolation.
        """
        packed = packed.clamp(self.measurement_range[0], self.measurement_range[2])
        features = center_features(compute_features(packed), self.feature_center)
        adaptive_weights = torch.einsum("icf,cft->ict", features, self.feature_weights)
        adaptive_terms = torch.tensor(ADAPTIVE_TERMS, device=packed.device)
        weights = self.weights.expand(len(packed), -1, -1).index_add(
            2, adaptive_terms, adaptive_weights
        )

        # Vary one channel at a time around the mean color, whose own result is the last probe.
        mean = Measurement.from_packed(packed).mean
        knots = torch.linspace(0, 1, SEGMENT_COUNT + 1, device=packed.device)
        is_varied = torch.eye(3, dtype=torch.bool, device=packed.device)[..., None]
        probes = torch.cat([knots.where(is_varied, mean).flatten(2)[:, :, None], mean], -1)
        identity, terms = compute_terms(probes, packed, self.is_inverted)
        results = identity + (terms * weights[:, :, None]).sum(-1)
        ramps = results[..., :-1].unflatten(2, (3, -1)).transpose(1, 2)

        direction = -1 if self.is_inverted else 1
        slopes = _constrain_slopes(direction * SEGMENT_COUNT * ramps.diff())
        curves = F.pad(slopes.cumsum(-1), (1, 0)) * (direction / SEGMENT_COUNT)
        offset = results[..., -1] - _sum_curves(curves, mean).flatten(1)
        return curves + offset[:, None, :, None] / 3

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {
            "weights": self.weights,
            "feature_weights": self.feature_weights,
            "feature_center": self.feature_center,
            "measurement_range": self.measurement_range,
        }


def _apply_curves(curves: Tensor, images: Tensor) -> Tensor:
    """Transform (images, 3, height, width) by each one's curves. The result is in 0..1."""
    return _sum_curves(curves, images).clamp_(0, 1)


def _sum_curves(curves: Tensor, images: Tensor) -> Tensor:
    grid = images.new_zeros(3 * len(images), *images.shape[2:], 2)
    grid[..., 0] = 2 * images.flatten(0, 1) - 1
    rows = curves.flatten(0, 1)[:, :, None]
    values = F.grid_sample(rows, grid, padding_mode="border", align_corners=True)
    return values.unflatten(0, (-1, 3)).sum(1)


def _constrain_slopes(slopes: Tensor) -> Tensor:
    """Raise (images, input channel, output channel, segments) until no tone is reversed.

    Afterward each output channel rises both with its own input and along the gray axis.
    """
    slopes = slopes.clamp(-MAX_SLOPE, MAX_SLOPE)
    own_slopes, gray_slopes = slopes.diagonal(0, 1, 2).mT, slopes.sum(1)
    deficit = (MIN_SLOPE - own_slopes.minimum(gray_slopes)).relu()
    return slopes + deficit.mT.diag_embed(0, 1, 2)
