"""The text that describes a learning run."""

from dataclasses import dataclass

from ..data.dataset import PairDataset
from ..edit import Edit
from ..selection.changes import measure_tone_change
from ..selection.evaluation import EvaluationResult, Outcome
from ..steering.fit import SteeringResult
from .descriptions import describe_edit
from .steering import describe_steering_result
from .verdict import describe_evaluation

# Keyed by the values that files store.
STEERING_USE_DESCRIPTIONS = {
    "alone": "The diffusion model makes the whole edit, so Apply needs it.",
    "blended": "The diffusion model helped, so Apply needs it.",
    "unused": "The diffusion model did not help, so Apply does without it.",
}


@dataclass(frozen=True)
class Summary:
    verdict: str
    notes: list[str]  # what the edit does, and what loading corrected
    statistics: list[str]  # settings and scores

    @property
    def text(self) -> str:
        return "\n".join([self.verdict, *self.notes, *self.statistics])


def build_summary(
    edit: Edit,
    evaluation: EvaluationResult,
    dataset: PairDataset,
    steering: SteeringResult | None,
    settings: str,
) -> Summary:
    effects = describe_edit(edit, measure_tone_change(dataset.subsampled_pairs))
    if not effects and evaluation.outcome is not Outcome.NOT_LEARNED:
        effects = ["a slight change of colour"]
    notes = [f"The edit: {', '.join(effects)}."] if effects else []
    notes += describe_dataset(dataset)
    pair_count = len(dataset.pairs) + len(dataset.extra_samples)
    pairs = "1 pair" if pair_count == 1 else f"{pair_count} pairs"
    mask = "a mask" if dataset.has_mask else ""
    model = f"a {steering.stage.origin.family} model" if steering else "no diffusion model"
    scope = "a part held back from learning" if dataset.has_held_out_cells else "the example itself"
    scope = "the colours of each pair, held out" if dataset.adaptive_evidence else scope
    statistics = [
        f"Settings: {', '.join(filter(None, (settings, pairs, mask, model)))}.",
        f"Likeness to the after (PSNR), on {scope}: "
        f"{evaluation.input_psnr:.1f} dB unedited, {evaluation.result_psnr:.1f} dB edited.",
    ]
    if steering is not None:
        notes.append(STEERING_USE_DESCRIPTIONS[steering.stage.use])
        statistics.append(describe_steering_result(steering))
    encoder_hint = dataset.pairs[0].encoder.installation_hint
    verdict = describe_evaluation(evaluation, steering is not None, encoder_hint)
    return Summary(verdict, notes, statistics)


def describe_dataset(dataset: PairDataset) -> list[str]:
    """Return a sentence for each correction that loading made to the pairs."""
    notes = []
    if list(dataset.after_order) != sorted(dataset.after_order):
        order = ", ".join(str(index + 1) for index in dataset.after_order)
        notes.append(f"The afters were in another order, and were paired by content: {order}.")
    for pair in dataset.pairs:
        name = f"Pair {pair.index + 1}" if len(dataset.pairs) > 1 else "The pair"
        name = f"The pair {dataset.pair_names[pair.index]}" if dataset.pair_names else name
        if pair.registration.is_moved:
            notes.append(f"{name} was cropped, rotated or warped, and has been aligned.")
        if not pair.registration.is_aligned:
            notes.append(
                f"{name} does not align pixel for pixel, so only its colour and light were learned."
            )
    return notes
