"""The thresholds of registration."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RegistrationConfig:
    """A correlation is the normalized cross-correlation of a patch's edges, in -1..1."""

    # Accepting a warp
    min_similarity: float = 6.0  # of related images; unrelated photographs stay below it
    min_mean_correlation: float = 0.6
    sufficient_mean_correlation: float = 0.85  # ends the search
    max_error_ratio: float = 0.75  # of 1 - correlation, over that of the previous best warp
    min_patch_count: int = 6
    identity_tolerance_px: float = 0.2
    scale_tolerance: float = 0.08  # a smaller change of scale is left to the warp
    expects_drift: bool = False  # refine even a pair that looks aligned, and keep small shifts

    # A one-sided filter, such as an emboss, resembles a shift of up to this length.
    max_filter_shift_px: float = 4.0
    max_shift_disagreement_px: float = 0.3  # of a true shift, between pyramid levels

    # Patches
    min_patch_contrast: float = 0.001  # standard deviation of the edges
    min_patch_correlation: float = 0.6  # for a patch to take part in a fit
    reliable_correlation: float = 0.8  # of a patch, or of a pyramid level on average
    max_displaced_error_ratio: float = 0.35  # of 1 - correlation, at the peak over in place
    min_displaced_gain: float = 0.015
    max_displaced_fraction: float = 0.25  # with more, the pair cannot teach high-frequency detail
    min_same_detail_correlation: float = 0.85  # below it, the edit itself displaces patches
    displaced_radius: float = 0.12  # excluded around a displaced patch, in half frames

    # Fitting a warp
    degree_penalties: tuple[tuple[int, float], ...] = ((1, 1.0), (3, 1.15), (5, 1.3), (7, 1.45))
    degree_penalty_exponent: float = 1.0
    # A pyramid level is not fitted again after a shorter step: at the finest, and at the others.
    converged_step_px: float = 0.05
    coarse_step_px: float = 0.3
    fold_count: int = 4
    reweighting_count: int = 4
    error_floor_px: float = 0.03
    max_error_px: float = 2.0  # caps an outlier's effect on the cross-validation error

    # Dense refinement
    refinement_step_count: int = 12
    refinement_weight_exponent: float = (
        2.0  # of the inverse local error; higher trusts fewer pixels
    )

    # Feature matching
    max_distance_ratio: float = 0.92  # Lowe's ratio test
    inlier_tolerance_px: float = 3.0
    min_match_count: int = 8

    # Pairing by content
    max_reordered_cost_ratio: float = 0.7  # over the cost of the given order
    cost_floor: float = 0.01


DEFAULT_CONFIG = RegistrationConfig()
