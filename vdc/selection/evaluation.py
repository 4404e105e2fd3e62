"""Rates a learned edit on the test split. `reporting.summary` turns the result into text."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..data.dataset import PairDataset
from ..data.splits import Split
from ..data.tiles import PairTile, blur_residual, compute_mse
from ..ops.metrics import mse_to_psnr
from ..stages.adaptive.stage import AdaptiveLookStage
from ..stages.base import Stage
from ..stages.correction.stage import CorrectionStage
from ..stages.detail.stage import DetailStage
from ..stages.grain import GrainStage
from ..stages.kernel import KernelStage
from ..stages.look.stage import LookStage
from ..stages.overlay.stage import OverlayStage
from ..stages.region.stage import RegionStage
from ..stages.sequence import StageSequence
from ..steering.stage import SteeringStage
from .changes import differs_only_in_spots, is_colorization, measure_chroma_error, shows_new_content
from .config import CorrectionConfig, SelectionConfig
from .corrections import measure_correction
from .proposal import ContentUse

MAX_TONING_CHROMA_ERROR = 0.015  # RMS; with more, a gray image was colorized and not just toned
# Fractions of the frame. A predicted mask's errors also leave edges unexplained.
MIN_NEW_CONTENT_AREA, MIN_NEW_CONTENT_AREA_WITH_REGIONS = 0.01, 0.08


class Outcome(Enum):
    LEARNED = auto()
    PARTLY_LEARNED = auto()
    NOT_LEARNED = auto()


class Reason(Enum):
    """Why an outcome is not LEARNED."""

    # With PARTLY_LEARNED.
    MISALIGNED = auto()
    LOCAL_TONE_ERROR = auto()
    INCONSISTENT_PAIRS = auto()
    TONE_ERROR = auto()
    DETAIL_ERROR = auto()
    IMAGE_SPECIFIC_EXPOSURE = auto()
    IMAGE_SPECIFIC_HAZE = auto()
    ESTIMATED_CORRECTION = auto()
    REGION_ERROR = auto()
    ADAPTIVE_ERROR = auto()
    # With either.
    NEEDS_ENCODER = auto()
    REGIONS_UNPREDICTABLE = auto()
    COLORIZATION = auto()
    NEW_CONTENT = auto()  # part of the after is reshaped or redrawn
    # With NOT_LEARNED.
    NO_DIFFERENCE = auto()
    SPOT_REMOVAL = auto()
    STEERING_NO_CLOSER = auto()
    NO_COMMON_EDIT = auto()
    UNPREDICTABLE = auto()


@dataclass(frozen=True)
class EvaluationResult:
    outcome: Outcome
    reason: Reason | None
    input_psnr: float  # dB, between the before and the after
    result_psnr: float


def evaluate_edit(
    stages: Sequence[Stage],
    dataset: PairDataset,
    inputs: Sequence[PairTile],
    results: Sequence[PairTile],
    selection_config: SelectionConfig,
    content_use: ContentUse | None = None,
) -> EvaluationResult:
    """`results` are the `inputs` under a fit of `stages` that never saw the test split."""
    split, sequence = dataset.resolve_split(Split.TEST), StageSequence(stages)
    types = {type(stage) for stage in sequence.iterate_stages()}
    config = selection_config.evaluation
    blurred_results = [blur_residual(tile) for tile in results]
    if GrainStage in types:  # grain is random, so only the low frequencies can match
        inputs, results = [blur_residual(tile) for tile in inputs], blurred_results
    input_psnr, result_mse = mse_to_psnr(compute_mse(inputs, split)), compute_mse(results, split)
    result_psnr = mse_to_psnr(result_mse)
    if evidence := dataset.adaptive_evidence:  # from many more pairs than the tiles show
        input_psnr, result_psnr = evidence.input_psnr, evidence.result_psnr
    gain = result_psnr - input_psnr
    is_visible = mse_to_psnr(result_mse - dataset.export_noise) < config.invisible_psnr
    has_tone_error = mse_to_psnr(compute_mse(blurred_results, split)) < config.invisible_tone_psnr
    needs_model = sequence.capabilities.needs_model
    is_identity = not needs_model and types <= {SteeringStage}
    has_only_filters = types <= {SteeringStage, DetailStage, KernelStage}
    is_failure = is_identity or (is_visible and gain < config.min_gain)

    is_region_fallback = content_use not in (None, ContentUse.REGIONS) and not needs_model
    reason = None
    if not needs_model and not is_region_fallback:
        reason = _diagnose_content(sequence, dataset, blurred_results)
    # A filter that only fades the example's few spots would soften every other image.
    is_weak_filter = has_only_filters and gain < config.large_gain
    is_ineffective = is_identity or (is_weak_filter and not needs_model)
    if is_ineffective and not reason and differs_only_in_spots(dataset.read_tiles(), config):
        return EvaluationResult(Outcome.NOT_LEARNED, Reason.SPOT_REMOVAL, input_psnr, input_psnr)
    if is_region_fallback:
        is_missing = content_use is ContentUse.NEEDS_ENCODER
        cause = Reason.NEEDS_ENCODER if is_missing else Reason.REGIONS_UNPREDICTABLE
        outcome = Outcome.NOT_LEARNED if is_identity else Outcome.PARTLY_LEARNED
        return EvaluationResult(outcome, cause, input_psnr, result_psnr)
    if content_use is ContentUse.REGIONS:  # some error at the boundaries is unavoidable
        if not reason and is_visible and gain < config.large_gain:
            reason = Reason.REGION_ERROR
    elif is_failure:
        reason = reason or _diagnose_failure(dataset, is_visible, needs_model)
        return EvaluationResult(Outcome.NOT_LEARNED, reason, input_psnr, result_psnr)
    elif reason or not dataset.is_aligned:
        reason = reason or Reason.MISALIGNED
    elif len(dataset.pairs) == 1 and any(map(_estimates_correction, sequence.iterate_stages())):
        reason = Reason.ESTIMATED_CORRECTION
    elif is_visible and has_tone_error and AdaptiveLookStage in types:
        reason = Reason.ADAPTIVE_ERROR
    elif is_visible and has_tone_error and gain < config.dominant_gain and not has_only_filters:
        reason = Reason.INCONSISTENT_PAIRS if len(dataset.pairs) > 1 else Reason.LOCAL_TONE_ERROR
    elif is_visible and (has_tone_error or gain < config.large_gain):
        is_tone = has_tone_error and not sequence.capabilities.halo_px
        reason = Reason.TONE_ERROR if is_tone else Reason.DETAIL_ERROR
    elif LookStage in types:
        reason = _diagnose_correction(dataset, selection_config.correction)
    outcome = Outcome.PARTLY_LEARNED if reason else Outcome.LEARNED
    return EvaluationResult(outcome, reason, input_psnr, result_psnr)


def _estimates_correction(stage: Stage) -> bool:
    return isinstance(stage, CorrectionStage) and not stage.is_limiter


def _diagnose_content(
    sequence: StageSequence, dataset: PairDataset, blurred_results: Sequence[PairTile]
) -> Reason | None:
    """Return a reason if the afters have colors or shapes that no pixel stage can make."""
    if is_colorization(dataset.subsampled_pairs):
        is_toned = measure_chroma_error(blurred_results) <= MAX_TONING_CHROMA_ERROR
        return None if is_toned else Reason.COLORIZATION
    stages = [stage for stage in sequence.iterate_stages() if not isinstance(stage, SteeringStage)]
    # Filters and overlays add edges of their own.
    if sequence.capabilities.halo_px or any(isinstance(stage, OverlayStage) for stage in stages):
        return None
    has_regions = any(isinstance(stage, RegionStage) for stage in stages)
    min_area = MIN_NEW_CONTENT_AREA_WITH_REGIONS if has_regions else MIN_NEW_CONTENT_AREA
    is_new = dataset.is_aligned and shows_new_content(dataset.pairs, stages, min_area)
    return Reason.NEW_CONTENT if is_new else None


def _diagnose_correction(dataset: PairDataset, config: CorrectionConfig) -> Reason | None:
    correction = measure_correction(dataset, config)
    if not correction.is_significant(config):
        return None
    has_haze = correction.haze > config.min_haze  # which `match` does not correct
    return Reason.IMAGE_SPECIFIC_HAZE if has_haze else Reason.IMAGE_SPECIFIC_EXPOSURE


def _diagnose_failure(dataset: PairDataset, is_visible: bool, needs_model: bool) -> Reason:
    if not is_visible:
        return Reason.NO_DIFFERENCE
    if needs_model:
        return Reason.STEERING_NO_CLOSER
    return Reason.NO_COMMON_EDIT if len(dataset.pairs) > 1 else Reason.UNPREDICTABLE
