"""The thresholds of Restore Full Size. Lengths are in pixels of the edited image."""

from dataclasses import dataclass

from ..data.registration.config import RegistrationConfig
from ..ops.ramp import Ramp

# A model's result always drifts, and correlates less with its input than a color grade does.
# Redrawn edges displace their patches, so a higher-degree warp needs more evidence.
REGISTRATION_CONFIG = RegistrationConfig(
    min_mean_correlation=0.35,
    max_error_ratio=0.97,
    degree_penalty_exponent=2,
    expects_drift=True,
    sufficient_mean_correlation=0.5,
)
# A prediction has the edited image's edges, so its registration can trust all of them.
PREDICTION_REGISTRATION_CONFIG = RegistrationConfig(
    refinement_step_count=6, refinement_weight_exponent=0.5
)


@dataclass(frozen=True)
class RegressionConfig:
    """The prediction of a redrawn image from its original."""

    min_redrawn_fraction: float = 0.5  # of the frame, for a prediction to be worth its time
    registration: RegistrationConfig = PREDICTION_REGISTRATION_CONFIG
    max_upscale: float = 2.0  # its resolution, over the edited image's
    sigmas_px: tuple[float, ...] = (0.5, 1.0, 2.5, 6.0)  # of its features
    max_gradient_sigma_px: float = 1.0
    hidden_count: int = 48
    weight_std: float = 0.35
    bias_std: float = 0.7
    sample_count: int = 6000
    ridge_per_sample: float = 1e-4
    reweighting_count: int = 3
    agreement_band_px: tuple[float, float] = (0.7, 2.5)
    agreement_ramp: Ramp = (0.4, 0.8)  # of its local correlation with the edited image
    # (sigma in px, weight) of each band, finest first. The edited image lacks most of the first.
    band_weights: tuple[tuple[float, float], ...] = ((0.6, 0.7), (2.0, 0.1))
    # Its local energy is limited to this multiple of the edited image's, above this blur.
    max_detail_energy_ratio: float = 1.0
    limit_sigma_px: float = 0.6


@dataclass(frozen=True)
class TextureConfig:
    """The detection of removed texture, by the ratio of the edited to the original amplitude."""

    amplitude_floor: float = 0.0015  # added to both amplitudes, so flat areas have a ratio of 1
    downscale: int = 2
    window_sigma_px: float = 3.5  # after that downscale
    # The ratio is divided by this quantile of itself, within the range, for a uniformly soft model.
    reference_quantile: float = 0.75
    reference_range: tuple[float, float] = (0.87, 1.0)
    loss_thresholds: tuple[float, float] = (0.16, 0.45)  # of the hysteresis, on -log(ratio)
    # The correlation that the best quarter of the windows reach is lower after a VAE than without.
    correlation_quantile: float = 0.75
    correlation_ramp: Ramp = (0.85, 0.97)
    correlation_boost: float = 0.8  # of the loss, at the end of that ramp
    margin_px: int = 4


@dataclass(frozen=True)
class RestoreConfig:
    registration: RegistrationConfig = REGISTRATION_CONFIG
    regression: RegressionConfig = RegressionConfig()
    texture: TextureConfig = TextureConfig()
    max_side_px: int = 1400  # the mean side at which the images are compared

    # Tone and color
    min_kept_fraction: float = 0.1  # of the frame, for the look to be fitted to kept content alone
    look_sigma_px: float = 1.5  # blurs the VAE's errors out of the look's samples
    guided_filter_downscale: int = 3
    guided_filter_sigma_px: float = 3.0  # after that downscale
    guided_filter_min_contrast: float = 0.03

    # The VAE's error
    vae_band_errors: tuple[float, ...] = (5.0, 2.0, 0.5, 0.15)  # over each band's own energy
    vae_error_floor: float = 0.005  # standard deviation
    change_ramp: Ramp = (0.008, 0.02)  # a VAE alone shifts colors by about this much

    # New content
    content_band_px: tuple[float, float] = (1.0, 4.0)  # sigmas; a VAE keeps this band in place
    content_window_px: float = 4.0
    contrast_gain_range: tuple[float, float] = (0.5, 2.5)  # that a change of tone can explain
    texture_leakage: float = 1.2  # of finer texture's energy, which a VAE redraws, into the band
    min_content_contrast: float = 0.008
    mismatch_thresholds: tuple[float, float] = (0.3, 0.55)  # of the hysteresis
    color_error_ramp: Ramp = (0.04, 0.12)
    color_error_boost: float = 0.8  # of the mismatch, where the color is unexplained too
    scatter_radius: float = 0.04  # of the mean side
    scatter_ramp: Ramp = (0.15, 0.25)  # of the frame: beside new content, as in a drawing style
    scatter_boost: float = 1.5  # of the mismatch everywhere
    closing_radius_px: int = 8
    content_margin_px: int = 2

    # The ratio of the edited image's finest detail to the original's
    detail_floor: float = 0.03  # added to both energies, so that flat areas have a ratio of 1
    lost_detail_contrast: float = 0.01  # from which lost detail counts fully
    added_detail_contrast: float = 0.03
    kept_detail_ramp: Ramp = (0.68, 0.8)
    added_detail_ramp: Ramp = (1.05, 1.2)
    redrawn_ramp: Ramp = (1.3, 1.45)  # of the median; clarity adds less than outlines do


DEFAULT_CONFIG = RestoreConfig()
