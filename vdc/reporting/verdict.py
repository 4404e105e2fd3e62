"""The first line of a summary: the outcome, its reason and the advice."""

from ..selection.evaluation import EvaluationResult, Outcome, Reason

# Scripts and the frontend match these words.
OUTCOME_LABELS = {
    Outcome.LEARNED: "Learned",
    Outcome.PARTLY_LEARNED: "Partly learned",
    Outcome.NOT_LEARNED: "Not learned",
}
ADD_MASK = "If only a part was edited, give Learn and Apply a mask of it."
CONNECT_MODEL = "If the edit depends on what things are, connect a diffusion model."
REASON_TEMPLATES = {
    Reason.MISALIGNED: "the after is warped, so any change of fine detail is missing.",
    Reason.LOCAL_TONE_ERROR: "tone or colour still differs in places. {add_mask}",
    Reason.INCONSISTENT_PAIRS: (
        "tone or colour still differs in places. "
        "The pairs were not edited alike, so results follow their average."
    ),
    Reason.ADAPTIVE_ERROR: (
        "each image gets its own correction, near to yours but not the same. "
        "Up to about a hundred pairs, more bring it closer."
    ),
    Reason.TONE_ERROR: "some tone still differs.",
    Reason.DETAIL_ERROR: "some fine detail still differs.",
    Reason.IMAGE_SPECIFIC_EXPOSURE: (
        "this pair also corrects its image's exposure, and other images get at most that same "
        "correction. If other frames of this scene need more or less, use match on Apply. "
        "For other scenes, add pairs that differ in exposure."
    ),
    Reason.IMAGE_SPECIFIC_HAZE: (
        "this pair also removes its image's haze, and other images get at most that same "
        "correction. If others need more or less, add pairs that differ in haze."
    ),
    Reason.REGION_ERROR: (
        "the regions are found only roughly. For exact ones, give Apply a mask as its region."
    ),
    Reason.NEEDS_ENCODER: (
        "the edit treats parts of the image differently, and finding them needs the image encoder. "
        "Only what all parts share is kept. To learn the rest, {encoder_hint}."
    ),
    Reason.REGIONS_UNPREDICTABLE: (
        "the edit treats parts of the image differently, but their content does not tell them "
        "apart, so only what they share is kept. Give Learn and Apply a mask as their region."
    ),
    Reason.ESTIMATED_CORRECTION: (
        "this pair corrects its image's exposure or haze, and the amount that another image needs "
        "is estimated from its overall tones."
    ),
    Reason.NO_DIFFERENCE: (
        "the after hardly differs from the before. Check that it is the edited copy."
    ),
    Reason.SPOT_REMOVAL: (
        "only a few small spots changed, and spot removal is not learned, so images are left "
        "alone. Retouch each image's spots with an inpainting or healing tool."
    ),
    Reason.STEERING_NO_CLOSER: (
        "the steered image is no closer to the after than the before is, though Apply will still "
        "make it. Keep the finish on."
    ),
    Reason.COLORIZATION: (
        "the colours cannot be told from the greys, so colourising needs new content. "
        "{model_advice}"
    ),
    Reason.NEW_CONTENT: (
        "part of the after is reshaped or redrawn, which needs new content. Shapes and objects "
        "are left as they are. Retouch that part of each image. {model_advice}"
    ),
    Reason.NO_COMMON_EDIT: ("the pairs show no edit in common, so images are left alone."),
    Reason.UNPREDICTABLE: (
        "nothing in the before predicts the change, so images are left alone. {add_mask}"
    ),
}


def describe_evaluation(
    evaluation: EvaluationResult, has_model: bool, encoder_hint: str = ""
) -> str:
    """`has_model` is whether learning had a diffusion model."""
    label = OUTCOME_LABELS[evaluation.outcome]
    if evaluation.reason is None:
        return f"{label}."
    reason = REASON_TEMPLATES[evaluation.reason].format(
        add_mask=ADD_MASK,
        encoder_hint=encoder_hint,
        model_advice="" if has_model else CONNECT_MODEL,
    )
    return f"{label}: {reason.rstrip()}"
