"""Warnings about the images that an edit is applied to."""

from collections.abc import Sequence

from torch import Tensor

from ..edit import Edit
from ..models.encoder import EncoderProvider
from ..planning import (
    ApplyOptions,
    MatchFallback,
    detect_match_fallback,
    join_pixel_stages,
    plan_passes,
)
from ..statistics import DistributionShift

# Each completes a sentence whose subject is the image.
SHIFT_WARNINGS = {
    DistributionShift.COLOR: "has colours or a brightness far from any that the example showed, "
    "so its look is extrapolated there. Add a pair more like it",
    DistributionShift.SIZE: "is far from the example's size, and detail is learned in pixels. "
    "Learn from a pair of about this size",
}
EMPTY_MASK_WARNING = "has an empty mask, so it is unchanged. Paint the mask, or disconnect it"
UNUSED_REGION_WARNING = (
    "This edit has no regions, so region is ignored. To confine the edit, connect it to mask."
)
MATCH_FALLBACK_TEMPLATES = {
    MatchFallback.NO_ENCODER: "the image encoder is missing. To match fully, {encoder_hint}",
    MatchFallback.NO_PATCHES: "this edit holds no patches of its example from this image encoder. "
    "To match fully, give the example's before as reference, or learn the edit again",
}


def describe_match_fallback(fallback: MatchFallback | None, encoder: EncoderProvider) -> list[str]:
    """Return one warning, or none."""
    if fallback is None:
        return []
    cause = MATCH_FALLBACK_TEMPLATES[fallback].format(encoder_hint=encoder.installation_hint)
    return [f"match corrected only clear faults of exposure, since {cause}."]


def list_batch_warnings(
    edit: Edit,
    images: Tensor,
    masks: Sequence[Tensor] | None,
    options: ApplyOptions,
    encoder: EncoderProvider,
) -> list[str]:
    """Return one sentence for each kind of warning on `images`, (count, 3 or 4, height, width)."""
    stage = join_pixel_stages(plan_passes(edit, options))
    image_numbers: dict[str, list[int]] = {}
    for index, image in enumerate(images[:, None, :3]):
        mask, warnings = masks[index] if masks else None, []
        if mask is not None and not mask.any():
            warnings = [EMPTY_MASK_WARNING]
        elif edit.statistics:
            shifts = edit.statistics.detect_shifts(stage, image, mask, image.shape[2:])
            warnings = [SHIFT_WARNINGS[shift] for shift in shifts]
        for warning in warnings:
            image_numbers.setdefault(warning, []).append(index + 1)

    def format_subject(numbers: list[int]) -> str:
        others = f", like {len(numbers) - 1} more," if len(numbers) > 1 else ""
        return "The image" if len(images) == 1 else f"Image {numbers[0]}{others}"

    return [
        *(f"{format_subject(numbers)} {warning}." for warning, numbers in image_numbers.items()),
        *describe_match_fallback(detect_match_fallback(edit, options, encoder), encoder),
    ]
