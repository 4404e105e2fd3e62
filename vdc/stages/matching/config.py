"""The constants of matching. Stops are base-2 logarithms of linear light, and 0 is white."""

from dataclasses import dataclass, field

from ...ops.ramp import Ramp


@dataclass(frozen=True)
class RefinementConfig:
    displacement_patches: float = 0.4  # a match's typical error of position
    # The standard deviations of a ratio that has no such error.
    exposure_noise_stops: float = 0.02
    tint_noise_stops: float = 0.008
    outlier_distance: float = 3.0  # squared Mahalanobis
    step_precision: float = 1.0  # per squared stop: a channel without data keeps its gain
    iteration_count: int = 5


@dataclass(frozen=True)
class EstimationConfig:
    """The estimate from matched patches."""

    temperature: float = 0.015  # of the dual softmax over cosine similarities
    similarity_ramp: Ramp = (0.7, 0.9)
    match_count: int = 160  # the best, which vote on the gain
    # Of the soft argmax that locates a match between the image's patches.
    localization_temperature: float = 0.04
    localization_sigma_patches: float = 1.5
    # sRGB levels. A channel that is clipped, or near black, does not measure a gain.
    clipping_ramp: Ramp = (0.99, 0.92)
    shadow_ramp: Ramp = (0.02, 0.17)
    # The scales of an inlier's residual.
    exposure_scale_stops: float = 0.5
    tint_scale_stops: float = 0.16
    iteration_count: int = 5
    neutral_fraction: float = 0.01  # of the total weight: pulls a channel without data to the mean
    # Evidence is inlier weight * inlier tonal spread * (match weight / typical_match_weight) ** 2.
    typical_match_weight: float = 40.0
    evidence_ramp: Ramp = (0.25, 1.0)  # different scenes that look alike reach about 0.12
    evidence_exponent: float = 4.0  # of the weights that average several target images
    refinement: RefinementConfig = field(default_factory=RefinementConfig)


@dataclass(frozen=True)
class PriorConfig:
    """The estimate where nothing matches."""

    typical_highlight_stops: float = -0.55
    # Below the typical highlight. About 3% of correct photographs reach the start of the ramp.
    deficit_ramp_stops: Ramp = (0.65, 1.55)
    max_gain_stops: float = 2.5
    power_mean_to_highlight_stops: float = 1.2  # the median over correct photographs


@dataclass(frozen=True)
class MatchingConfig:
    estimation: EstimationConfig = field(default_factory=EstimationConfig)
    prior: PriorConfig = field(default_factory=PriorConfig)
    max_gain_stops: float = 6.0
    clipping_ramp: Ramp = (0.8, 1.0)  # linear light over which a channel counts as clipped
    # Of the shoulder that lifts clipped whites, per unit of lift. A narrower one shows blotches.
    shoulder_width: float = 1.5


DEFAULT_CONFIG = MatchingConfig()
