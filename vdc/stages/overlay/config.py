"""The thresholds of overlay detection. A contrast is the largest change of a channel, in 0..1."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OverlayConfig:
    # Detection
    min_contrast: float = 0.05  # of a changed pixel
    noise_factor: float = 6.0  # the noise level, over the look's median error
    merge_radius: float = 0.02  # of the frame's mean side; it joins the letters of a word
    min_pixel_count: int = 30
    max_changed_fraction: float = 0.6  # of the frame
    max_overlay_count: int = 6
    max_outline_response: float = 0.35  # of the overlay's outline, in the image under it
    max_edge_ratio: float = 1.5  # the image's edge strength under the overlay, over that beside it
    edge_floor: float = 0.005
    min_explained_fraction: float = 0.5  # of the changed pixels, by all overlays together
    max_layer_pixels: int = 2_000_000

    # Palette
    palette_penalties: tuple[tuple[int, float], ...] = ((1, 1.0), (2, 1.6), (4, 2.2), (6, 2.6))
    opacities: tuple[float, ...] = tuple(step / 20 for step in range(2, 21))
    opacity_refinements: tuple[float, ...] = tuple(step / 200 for step in range(-8, 9))
    opacity_penalty: float = 0.002  # on a flat background any opacity fits, so prefer the lowest
    palette_sample_count: int = 1500
    min_interior_fraction: float = 0.15  # of the changed pixels; thinner strokes use their ridges
    min_contrast_ratio: float = 1.6  # the interior's median contrast, over the change threshold
    single_color_quantile: float = 0.6  # of the errors that score a palette of one color
    multiple_color_quantile: float = 0.85
    sufficient_palette_error: float = 0.01  # no larger palette is tried below this
    max_relative_palette_error: float = 0.1  # of the median contrast

    # Layer
    min_observable_contrast: float = 0.012  # at full opacity, for a pixel's opacity to be estimated
    max_opacity_ratio: float = 1.1  # over the palette's; a color that needs more is penalized
    opacity_tolerance: float = 0.07  # nearer the palette's opacity, the difference is noise


DEFAULT_CONFIG = OverlayConfig()
