"""The constants that steer selection. Errors are in pixel values of 0..1 unless marked MSE."""

from dataclasses import dataclass, field

from ..data.registration.config import RegistrationConfig
from ..stages.adaptive.fit import AdaptiveConfig
from ..stages.grain.fit import GrainConfig
from ..stages.grayscale import GrayscaleConfig
from ..stages.kernel.fit import KernelConfig
from ..stages.look.config import LookConfig
from ..stages.normalization.fit import NormalizationConfig
from ..stages.overlay.config import OverlayConfig
from ..stages.region.recovery import RecoveryConfig
from .augmentations import AugmentationConfig


@dataclass(frozen=True)
class PrimaryConfig:
    """Selection between a look and no primary stage."""

    # Cells of one image share its colors and light, so they are weaker evidence than other pairs.
    cell_validation_penalty: float = 1.5
    pair_validation_penalty: float = 1.02
    # A median chroma residual above this means that the colors depend on the image's content.
    max_chroma_residual: float = 0.008
    chroma_residual_weight: float = 10.0
    # A pair whose high frequencies correlate less than this (r squared) may be degraded.
    min_detail_correlation: float = 0.93
    # If the network alone leaves such a pair a low-frequency error below this, no look is fitted.
    max_restored_tone_error: float = 0.006
    restoration_penalty: float = 1.1  # of fitting the look to a restored before


@dataclass(frozen=True)
class RegionConfig:
    """Selection of a region stage, and of the stages in each branch. Errors are mean absolute."""

    recovery: RecoveryConfig = field(default_factory=RecoveryConfig)
    max_pair_count: int = 6  # that the masks and the classifier are fitted to
    mixture_penalty: float = 1.1  # of several treatments under recovered masks, against a look
    region_penalty: float = 1.2  # of predicted masks, against the part that all regions share
    detail_only_penalty: float = 2.5  # of leaving such an edit to the detail network
    min_shared_change: float = 0.004

    min_improvable_error: float = 0.003  # below this, no blur or look is tried
    branch_penalty: float = 2.0  # of a third or later branch, against merging it into another
    affine_penalty: float = 1.15
    look_penalty: float = 1.3
    blur_penalty: float = 1.5
    max_detail_residual: float = 0.03  # of one value, in deciding whether a branch has detail


@dataclass(frozen=True)
class DetailConfig:
    """Selection among no detail stage, a kernel and the network."""

    min_detail_mse: float = 4e-5  # 44 dB: a smaller high-frequency error is invisible
    network_penalty: float = 1.06
    kernel_penalty: float = 1.12  # it cannot adapt to each image, as the network does

    # The edit is a restoration if the pretrained network helps, and changes the afters by less
    # than this fraction of its change to the befores. It then leaves undamaged images alone.
    max_restoration_mse_fraction: float = 0.2
    restoration_penalty: float = 1.02  # in place of `network_penalty`
    softening_kernel_penalty: float = 1.6  # a filter that hides noise also blurs every clean image

    # Where detail is displaced or replaced, a blur has the least error. It is rejected if it keeps
    # less than this fraction of the high-frequency energy, and more than this fraction of the MSE.
    min_energy_fraction: float = 0.6
    max_blur_mse_fraction: float = 0.5

    # Fine-tuning forgets what pretraining knows of other images, which the example cannot show.
    tuning_penalty: float = 1.15  # at least
    pretrained_tuning_penalty: float = 1.25  # at least, where the pretrained network already helps
    # Where the pretrained network reduces the MSE to this fraction, it has solved a restoration,
    # but only approximated a style.
    max_solved_mse_fraction: float = 0.2
    solved_tuning_penalty: float = 2.0
    style_tuning_penalty: float = 1.06
    forgetting_fraction: float = 0.25  # of the error that no tuning is needed to remove
    min_luma_gain: float = 0.04  # high-frequency luma MSE to remove, as a fraction of the whole MSE
    learning_rate: float = 2e-3
    refit_learning_rate: float = 1e-4
    unaugmented_penalty: float = 1.1  # most edits are invariant under flips and transposition
    trial_step_count: int = 30  # at most TrainingConfig.finish_steps
    # Multiples of TrainingConfig.finish_steps.
    tuning_length: float = 3.0
    refit_length: float = 0.2


@dataclass(frozen=True)
class EvaluationConfig:
    """Thresholds of the outcome, as PSNR in dB."""

    invisible_psnr: float = 38.0
    invisible_tone_psnr: float = 36.0  # of the low-frequency error
    min_gain: float = 0.3  # for "partly learned"
    large_gain: float = 5.0  # for "learned" despite a visible error
    dominant_gain: float = 15.0  # from here a tone error is not blamed on a local edit

    # Spot removal, in blurred luma: a peak above the contrast, and few pixels above the surround.
    min_spot_contrast: float = 0.03
    max_spot_surround: float = 0.015
    max_spot_fraction: float = 0.02


@dataclass(frozen=True)
class CorrectionConfig:
    """Light is the natural logarithm of linear light, and haze is the black level."""

    typical_log_light: float = -1.5
    typical_haze: float = 0.05
    # The smallest changes toward those values that the verdict mentions.
    min_log_light: float = 0.35  # half a stop
    min_haze: float = 0.08


@dataclass(frozen=True)
class FaultConfig:
    """Recognition of haze and underexposure. Levels are sRGB."""

    # About one ordinary photograph in ten has tails of its histogram beyond these levels.
    tail_fraction: float = 0.01
    max_highlight: float = 0.78
    min_shadow: float = 0.15

    min_exposure_stops: float = 0.6
    min_haze_stops: float = 0.2
    max_unexplained: float = 0.15  # the fraction of the squared change that the model leaves
    min_severe_exposure_stops: float = 3.0  # a smaller gain is only limited, never estimated
    max_preset_error: float = 0.006  # 44 dB, at low frequencies
    # Of an estimated amount on another image. A look that removes less error is not kept.
    estimation_error: float = 0.02
    look_penalty: float = 3.0  # a look that fits only roughly imitates the example's own fault
    few_pairs_penalty: float = 1.5  # of every fitted look, with the fewest pairs that make folds


@dataclass(frozen=True)
class SurveyConfig:
    """Learning from directories. PSNRs are in dB, of pairs left out of an adaptive look."""

    loaded_pair_count: int = 8  # at full size
    adaptive_pair_count: int = 3  # instead, where only detail, grain and overlays need them
    checked_pair_count: int = 12  # others, on which the report scores a fixed edit

    # An outlier's PSNR is below the maximum, and below the median by this many deviations,
    # limited to the range.
    min_pairs_for_outliers: int = 6
    outlier_deviations: float = 3.0
    outlier_deficit_range: tuple[float, float] = (8.0, 15.0)
    max_outlier_psnr: float = 28.0

    # The adaptive look is selected without a search for a fixed one if all of these hold.
    min_evidence_gain: float = 1.5
    max_evidence_psnr: float = 28.0
    max_shared_error_fraction: float = 0.25


@dataclass(frozen=True)
class SelectionConfig:
    registration: RegistrationConfig = field(default_factory=RegistrationConfig)
    normalization: NormalizationConfig = field(default_factory=NormalizationConfig)
    overlay: OverlayConfig = field(default_factory=OverlayConfig)
    look: LookConfig = field(default_factory=LookConfig)
    primary: PrimaryConfig = field(default_factory=PrimaryConfig)
    region: RegionConfig = field(default_factory=RegionConfig)
    adaptive: AdaptiveConfig = field(default_factory=AdaptiveConfig)
    survey: SurveyConfig = field(default_factory=SurveyConfig)
    grain: GrainConfig = field(default_factory=GrainConfig)
    detail: DetailConfig = field(default_factory=DetailConfig)
    kernel: KernelConfig = field(default_factory=KernelConfig)
    grayscale: GrayscaleConfig = field(default_factory=GrayscaleConfig)
    augmentation: AugmentationConfig = field(default_factory=AugmentationConfig)
    correction: CorrectionConfig = field(default_factory=CorrectionConfig)
    fault: FaultConfig = field(default_factory=FaultConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
