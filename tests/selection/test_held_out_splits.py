"""Nothing is scored on pixels that it was fitted to."""

from dataclasses import replace

import pytest
import torch

from devkit import samples
from vdc.data.loading import build_dataset
from vdc.data.splits import Split, sample_splits
from vdc.execution import ExecutionContext
from vdc.ops.geometry import NormalizedBox
from vdc.progress import ignore_progress
from vdc.selection import primary
from vdc.selection.config import SelectionConfig
from vdc.selection.context import SelectionContext
from vdc.selection.look import propose_look
from vdc.selection.pixel_stages import refit_pixel_stages, select_pixel_stages
from vdc.selection.proposal import Proposal, propose_identity
from vdc.stages.grayscale import GrayscaleStage

pytestmark = pytest.mark.usefixtures("disable_gradients")
SIDE_PX = 96
NAMES = ("astronaut", "chelsea", "coffee")


def create_context():
    torch.manual_seed(0)
    return SelectionContext(SelectionConfig(), ExecutionContext(torch.device("cpu")), 4)


def load_pairs(pairs):
    return build_dataset(*zip(*pairs, strict=True), ignore_progress)


def create_restoration_dataset():
    before, after = samples.create_pair("noise", "chelsea", SIDE_PX, SIDE_PX)
    return load_pairs([(before, 0.6 * after)])


def create_exposure_dataset():
    images = [samples.load_photo(name, SIDE_PX, SIDE_PX) for name in NAMES]
    gains = (0.4, 1.0, 0.65)
    return load_pairs([(x * g, samples.apply_grade(x)) for x, g in zip(images, gains, strict=True)])


def create_overlay_dataset():
    before = samples.load_photo("chelsea", SIDE_PX, SIDE_PX)
    after = samples.apply_grade(before) + 0.03 * torch.randn(1, 1, SIDE_PX, SIDE_PX)
    after[..., 76:82, 8:88] = 1
    return load_pairs([(before, after.clamp(0, 1))])


def corrupt_split(dataset, split):
    """Return `dataset` with noise in every copy of the afters in `split`, and the same splits."""
    pairs = []
    for pair in dataset.pairs:
        aligned = pair.load_aligned()
        is_corrupted = sample_splits(pair.cells, NormalizedBox(), aligned.after) == split
        assert is_corrupted.any() and pair.subsampled.step == 1
        after = torch.rand_like(aligned.after).where(is_corrupted, aligned.after)
        pairs.append(
            replace(
                pair,
                subsampled=replace(pair.subsampled, after=after),
                load_aligned=lambda aligned=replace(aligned, after=after): aligned,  # noqa: B008
                cached_tiles={},
            )
        )
    return replace(dataset, pairs=pairs)


def serialize_stages(stages):
    return [
        (
            stage.kind,
            stage.get_stored_settings(),
            {key: value.numpy().tobytes() for key, value in stage.get_stored_tensors().items()},
        )
        for stage in stages
    ]


def list_selected_stages(selection):
    return [*selection.primary.stages, *selection.detail.stages, *selection.grain]


@pytest.mark.parametrize(
    ("create_dataset", "expected_kinds"),
    [
        (create_restoration_dataset, {"look", "detail"}),
        (create_exposure_dataset, {"metering", "look"}),
        (create_exposure_dataset, {"adaptive look"}),
        (create_overlay_dataset, {"look", "grain"}),
    ],
)
def test_test_split_affects_only_the_final_refit(create_dataset, expected_kinds, monkeypatch):
    if "metering" in expected_kinds:  # the adaptive look would be selected instead
        monkeypatch.setattr("vdc.selection.primary.propose_adaptive_look", lambda *_: None)
    dataset, selected, refitted = create_dataset(), [], []
    for variant in (dataset, corrupt_split(dataset, Split.TEST)):
        context = create_context()
        selection = select_pixel_stages(variant, context)
        selected.append(serialize_stages(list_selected_stages(selection)))
        refitted.append(serialize_stages(refit_pixel_stages(selection, variant, context).base))
    assert {kind for kind, _, _ in selected[0]} >= expected_kinds
    assert selected[0] == selected[1]
    assert refitted[0] != refitted[1]


def test_look_is_not_fitted_to_the_validation_split(monkeypatch):
    monkeypatch.setattr(primary, "PROPOSERS", (propose_look,))
    dataset, fits = create_restoration_dataset().hide_splits(Split.TEST), []
    for variant in (dataset, corrupt_split(dataset, Split.VALIDATION)):
        model = primary.select_primary_model(variant, [], create_context())
        fits.append(serialize_stages(model.stages))
    assert fits[0] == fits[1] != []


def test_added_proposal_is_validated_on_other_pairs_and_selected(monkeypatch):
    fitted_indices = []

    def fit_grayscale(pairs, is_final=False):
        fitted_indices.append([pair.index for pair in pairs])
        for pair in pairs:
            weight = pair.subsampled.weight
            is_train = sample_splits(pair.cells, NormalizedBox(), weight) == Split.TRAIN
            assert torch.equal(weight > 0, is_train)
        return [GrayscaleStage()]

    monkeypatch.setattr(
        primary, "PROPOSERS", (propose_identity, lambda *_: Proposal(fit_grayscale))
    )
    images = [samples.load_photo(name, SIDE_PX, SIDE_PX) for name in NAMES]
    dataset = load_pairs([(image, GrayscaleStage().transform_colors(image)) for image in images])
    model = primary.select_primary_model(dataset.hide_splits(Split.TEST), [], create_context())
    assert [stage.kind for stage in model.stages] == [GrayscaleStage.kind]
    assert sorted(fitted_indices) == [[0, 1], [0, 1, 2], [0, 2], [1, 2]]
