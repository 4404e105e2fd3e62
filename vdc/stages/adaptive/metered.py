"""A physical color model for an adaptive look: pixels to scene light, a gain, and a tone curve.

Only the gain depends on the image, so a few pairs determine the model. Everything here defines the
meaning of stored tensors.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.color import encode_srgb
from .mapping import ColorMapping, ColorTransform
from .measurement import Measurement

# Columns of `response`, (..., 3, RESPONSE_COLUMN_COUNT), which has one row for each channel.
LOG_EXPONENT, LOG_SCALE, OFFSET, BLACK_LEVEL = range(4)
CROSSTALK, LOG_SLOPES = slice(4, 6), slice(6, 10)
RESPONSE_COLUMN_COUNT = 10

SRGB_OFFSET = 0.055  # linear light is a power of a pixel value plus this
MAX_CROSSTALK = 0.4  # from each other channel, so that a channel's own weight stays positive
MAX_LOG_LIGHT, MIN_LIGHT = 20.0, 1e-4
TONE_SEGMENT_COUNT = 128
TONE_RANGE = (-0.125, 1.875)  # the sRGB values that the tone curve spans
READING_COUNT = 4


class MeteredMapping(ColorMapping):
    """A negative exponent models the density of film, and a positive one a camera's gamma."""

    name = "metered"
    response: Tensor  # (3, RESPONSE_COLUMN_COUNT)
    meter_weights: Tensor  # (READING_COUNT + 1,): the log gain is linear in the readings and 1
    log_gain_range: Tensor  # (2,)

    def __init__(self, is_inverted: bool = False) -> None:
        super().__init__(is_inverted)
        self.register_buffer("response", torch.zeros(3, RESPONSE_COLUMN_COUNT))
        self.register_buffer("meter_weights", torch.zeros(READING_COUNT + 1))
        self.register_buffer("log_gain_range", torch.zeros(2))

    def build_transform(self, packed: Tensor) -> ColorTransform:
        log_gains = (self.measure_light(packed) * self.meter_weights[:-1]).sum(1)
        log_gains = (log_gains + self.meter_weights[-1]).clamp(*self.log_gain_range.unbind())
        gains, curves = log_gains.exp()[:, None, None], compute_tone_curves(self.response)

        def transform_colors(colors: Tensor) -> Tensor:
            light = compute_light(self.response, colors.flatten(2), self.is_inverted)
            return apply_tone_curves(curves, gains * light).clamp_(0, 1).view_as(colors)

        return transform_colors

    def measure_light(self, packed: Tensor) -> Tensor:
        """Return (images, READING_COUNT): the log of the peak, white, highlight and mean light."""
        image = Measurement.from_packed(packed)
        levels = torch.cat(image[: Measurement._fields.index("maximum") + 1], 2)[..., 0]
        levels = levels if self.is_inverted else levels.flip(2)  # the brightest first
        light = compute_light(self.response, levels, self.is_inverted).clamp_min(MIN_LIGHT)
        peak, white = light[..., :2].amax(1).unbind(1)
        mean = light[..., 1:-1].sqrt().mean((1, 2)).square()
        return torch.stack([peak, white, light[..., 2].mean(1), mean], 1).log()

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {
            "response": self.response,
            "meter_weights": self.meter_weights,
            "log_gain_range": self.log_gain_range,
            "measurement_range": self.measurement_range,
        }


def compute_light(response: Tensor, colors: Tensor, is_inverted: bool) -> Tensor:
    """Return the linear light of `colors`, (..., 3, pixels). Leading dimensions broadcast."""
    columns = response[..., None, :]
    exponent = columns[..., LOG_EXPONENT].exp() * (-1 if is_inverted else 1)
    log_values = (colors.clamp(0, 1) + SRGB_OFFSET).log()
    log_light = (exponent * log_values + columns[..., LOG_SCALE]).clamp_max_(MAX_LOG_LIGHT)
    light = log_light.exp_().sub_(columns[..., OFFSET])
    first, second = columns[..., CROSSTALK].clamp(-MAX_CROSSTALK, MAX_CROSSTALK).unbind(-1)
    mixed = ((1 - first - second) * light).addcmul_(first, light.roll(1, -2))
    return mixed.addcmul_(second, light.roll(2, -2))


def compute_tone_curves(response: Tensor) -> Tensor:
    """Return (..., 3, TONE_SEGMENT_COUNT + 1): rising curves over TONE_RANGE."""
    lowest, highest = TONE_RANGE
    step = (highest - lowest) / TONE_SEGMENT_COUNT
    centers = lowest + step * (torch.arange(TONE_SEGMENT_COUNT, device=response.device) + 0.5)
    weights = response[..., LOG_SLOPES, None]
    frequencies = torch.pi * torch.arange(weights.shape[-2], device=response.device)[:, None]
    slopes = (weights * (frequencies * centers.clamp(0, 1)).cos()).sum(-2).exp()
    curves = F.pad(step * slopes.cumsum(-1), (1, 0))
    return curves - curves[..., round(-lowest / step), None] + response[..., BLACK_LEVEL, None]


def apply_tone_curves(curves: Tensor, light: Tensor) -> Tensor:
    """Return the unclipped pixel values of `light`, (..., 3, pixels)."""
    lowest, highest = TONE_RANGE
    positions = (encode_srgb(light).nan_to_num_().clamp_(lowest, highest) - lowest).mul_(
        TONE_SEGMENT_COUNT / (highest - lowest)
    )
    indices = positions.long().clamp_max_(TONE_SEGMENT_COUNT - 1)
    curves = curves.expand(*light.shape[:-1], -1)
    starts, changes = curves.gather(-1, indices), curves.diff().gather(-1, indices)
    return starts.addcmul_(changes, positions.sub_(indices))
