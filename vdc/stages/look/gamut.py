"""Colors outside 0..1, in extended sRGB of shape (..., 3, height, width).

A wide-gamut color has a negative channel. A look compresses its saturation into sRGB, transforms
it, and expands the result by the inverse mapping. So the identity is exact, neutral results stay
neutral, and in-gamut colors are unaffected. As in the ACES reference gamut compression, saturation
is the distance from the largest channel, in linear light.
"""

from torch import Tensor

TOE_SLOPE = 1 / 12.92  # of the linear segment of sRGB, which extends through negative values
MIN_PEAK = 0.01  # linear light; below it, saturation is relative to this value
# Compresses 5% further than the gamut boundary, where a look clips and has the fewest samples.
COMPRESSION_MARGIN = 1.05
MAX_COMPRESSION = 0.6  # ProPhoto RGB needs 0.5
# How far the largest channel of a ProPhoto RGB color can exceed 1, per unit of HSV saturation.
HEADROOM_PER_SATURATION = 0.5
MAX_DISPLAY_LEVEL = 1.01  # a higher result of `compute_light_level` is high dynamic range


def compute_compression(image: Tensor) -> Tensor:
    """Return each pixel's amount for `compress_gamut`, with one channel. It is 0 within sRGB."""
    peak = _decode_gamma(image.amax(-3, keepdim=True)).clamp_min_(MIN_PEAK)
    excess = image.amin(-3, keepdim=True).mul_(-TOE_SLOPE).clamp_min_(0)
    return excess.div_(peak.add_(excess)).mul_(COMPRESSION_MARGIN).clamp_max_(MAX_COMPRESSION)


def compress_gamut(image: Tensor, compression: Tensor) -> Tensor:
    """Map each saturation s to s / (1 + compression * s). `-compression` gives the inverse."""
    linear = _decode_gamma(image)
    peak = linear.amax(-3, keepdim=True).clamp_min_(MIN_PEAK)
    saturation = 1 - linear.amin(-3, keepdim=True) / peak
    divisor = (compression * saturation).clamp_min_(-MAX_COMPRESSION).add_(1)
    compressed = _encode_gamma(linear.lerp_(peak, 1 - 1 / divisor))
    return image.lerp(compressed, compression.sign().abs_())  # exact where compression is 0


def compute_light_level(image: Tensor) -> Tensor:
    """Return the largest channel less a wide gamut's headroom: at most 1 for any display color."""
    peak = image.amax(-3, keepdim=True)
    saturation = 1 - image.amin(-3, keepdim=True).clamp_min_(0) / peak.clamp_min(MIN_PEAK)
    return peak.sub_(saturation, alpha=HEADROOM_PER_SATURATION)


def is_high_dynamic_range(image: Tensor) -> bool:
    """Return whether any pixel is brighter than a display's white. Synchronizes the device."""
    return bool(compute_light_level(image).amax() > MAX_DISPLAY_LEVEL)


def _decode_gamma(image: Tensor) -> Tensor:
    """Approximate linear light with an exponent of 2, which is several times faster than 2.4."""
    return image.clamp_min(TOE_SLOPE).mul_(image)


def _encode_gamma(linear: Tensor) -> Tensor:
    return linear.clamp_min(TOE_SLOPE**2).rsqrt_().mul_(linear)
