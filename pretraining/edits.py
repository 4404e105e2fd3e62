"""Synthesizes training edits: an example pair, and queries to edit in the same way."""

from collections.abc import Callable, Sequence

import numpy as np

from . import blur, compression, noise, occlusions, styles
from .images import ImageSource
from .sampling import Degradation, Filter, ImageArray, Sampler, to_uint8

EXAMPLE_COUNT, QUERY_COUNT = 3, 4  # crops per edit
CROP_PX = 96
MARGIN_PX = 8  # synthesized and then cropped, to exclude the filters' border effects
SOURCE_PX = CROP_PX + 2 * MARGIN_PX
EDIT_SHAPE = (EXAMPLE_COUNT + QUERY_COUNT, 2, CROP_PX, CROP_PX, 3)

DegradationFactory = Callable[[Sampler], Degradation]
# Factory -> (family, sampling weight), in order of application.
DEGRADATIONS: dict[DegradationFactory, tuple[str, float]] = {
    occlusions.sample_rain: ("occlusion", 19),
    blur.sample_blur: ("blur", 7),
    blur.sample_deconvolution_artifacts: ("blur", 9),
    blur.sample_resampling: ("blur", 12),
    occlusions.sample_dust: ("occlusion", 4),
    noise.sample_gaussian_noise: ("noise", 15),
    noise.sample_sensor_noise: ("noise", 11),
    noise.sample_low_light_noise: ("noise", 6),
    blur.sample_halos: ("halo", 2),
    compression.sample_banding: ("encoding", 2),
    compression.sample_compression: ("encoding", 12),
}
STYLE_WEIGHTS: dict[Callable[[Sampler], Filter], float] = {
    styles.sample_smoothing: 5,
    styles.sample_outlines: 6,
    styles.sample_line_drawing: 3,
    styles.sample_linear_filter: 2,
    styles.sample_morphology: 1,
    styles.sample_band_curves: 2,
}
DEGRADATION_COUNT_WEIGHTS = {0: 20, 1: 63, 2: 13, 3: 4}
STYLE_PROBABILITIES = {False: 0.85, True: 0.02}  # by whether the edit has a degradation
# How a query's degradation relates to the example's. An unrelated one must be left in place.
QUERY_KIND_WEIGHTS = {"same": 76, "weaker": 10, "stronger": 4, "absent": 5, "unrelated": 5}
SEVERITY_RANGES = {"same": (1, 1), "weaker": (0.15, 0.9), "stronger": (1.1, 1.8)}
ALIGNED_GRID_PROBABILITY = 0.65  # that JPEG blocks and resampling start at the image's origin


def synthesize_edit(source: ImageSource, rng: Sampler) -> np.ndarray:
    """Return uint8 (before, after) crops of `EDIT_SHAPE`: the examples, then the queries."""
    factories = _sample_factories(rng)
    degradations = _build_degradations(rng, factories)
    has_style = rng.sample_bool(STYLE_PROBABILITIES[bool(degradations)])
    style = rng.sample_key(STYLE_WEIGHTS)(rng) if has_style else np.asarray
    # The example's crops are degraded as one image, because a user gives only one.
    clean = np.concatenate([source.sample_image(rng, SOURCE_PX) for _ in range(EXAMPLE_COUNT)])
    after = _corrupt_after(rng, style(clean), is_restoration=bool(degradations))
    example = _stack_pair(_degrade_image(rng, clean, degradations, 1.0), after)
    pairs = np.split(example, EXAMPLE_COUNT, axis=1)
    for _ in range(QUERY_COUNT):
        clean, kind = source.sample_image(rng, SOURCE_PX), rng.sample_key(QUERY_KIND_WEIGHTS)
        if kind in SEVERITY_RANGES:
            severity = rng.sample_log_uniform(*SEVERITY_RANGES[kind])
            before = _degrade_image(rng, clean, degradations, severity)
        elif kind == "unrelated":
            before = clean = _degrade_image(rng, clean, _sample_unrelated(rng, factories), 0.7)
        else:
            before = clean
        pairs.append(_stack_pair(before, style(clean)))
    return np.stack(pairs)[:, :, MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX]


def _sample_factories(rng: Sampler) -> list[DegradationFactory]:
    weights = [weight for _, weight in DEGRADATIONS.values()]
    chosen = rng.choices(list(DEGRADATIONS), weights, k=rng.sample_key(DEGRADATION_COUNT_WEIGHTS))
    return [factory for factory in DEGRADATIONS if factory in chosen]


def _build_degradations(rng: Sampler, factories: Sequence[DegradationFactory]) -> list[Degradation]:
    degradations = [factory(rng) for factory in factories]
    if noise.sample_sensor_noise in factories[-1:] and rng.sample_bool(0.6):
        degradations.append(compression.sample_compression(rng, min_quality=60))
    return degradations


def _sample_unrelated(rng: Sampler, factories: Sequence[DegradationFactory]) -> list[Degradation]:
    """Return one degradation from a family that `factories` does not include."""
    families = {DEGRADATIONS[factory][0] for factory in factories}
    weights = {
        key: weight for key, (family, weight) in DEGRADATIONS.items() if family not in families
    }
    return [rng.sample_key(weights)(rng)]


def _degrade_image(
    rng: Sampler, image: ImageArray, degradations: Sequence[Degradation], severity: float
) -> ImageArray:
    is_aligned = rng.sample_bool(ALIGNED_GRID_PROBABILITY)
    top, left = (0, 0) if is_aligned else (rng.randrange(8), rng.randrange(8))
    image = np.roll(image, (top, left), (0, 1))
    for degrade_image in degradations:
        image = np.ascontiguousarray(degrade_image(image, severity).clip(0, 1), np.float32)
    return np.roll(image, (-top, -left), (0, 1))


def _corrupt_after(rng: Sampler, after: ImageArray, is_restoration: bool) -> ImageArray:
    """Add what the network must not copy: a color stage's residual, grain and export artifacts."""
    if rng.sample_bool(0.35):
        deviation = rng.sample_log_uniform(0.003, 0.04)
        after = after * (1 + 2 * deviation * rng.gauss()) + deviation * rng.sample_normal(3)
    probability = 0.04 if is_restoration else 0.2
    if rng.sample_bool(probability):
        after = noise.sample_gaussian_noise(rng)(after, 0.3)
    if rng.sample_bool(probability):
        after = compression.sample_compression(rng, min_quality=40)(after, 1.0)
    return after


def _stack_pair(before: ImageArray, after: ImageArray) -> np.ndarray:
    return np.stack([to_uint8(before), to_uint8(after)])
