"""The condition file, and how users' files are written."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vdc.edit import MAX_STAGES, Edit, stack_edits
from vdc.errors import VDCError
from vdc.serialization import condition as storage
from vdc.serialization import npy_condition
from vdc.serialization.atomic import write_numbered_file
from vdc.stages.adaptive.metered import MeteredMapping
from vdc.stages.adaptive.stage import AdaptiveLookStage
from vdc.stages.correction.stage import CorrectionStage
from vdc.stages.cube import CubeStage, CubeTable
from vdc.stages.gain import GainStage
from vdc.stages.grain import GrainStage
from vdc.stages.grayscale import GrayscaleStage
from vdc.stages.look.stage import LookStage
from vdc.stages.look.terms import TERM_TYPES, Term
from vdc.stages.normalization import NormalizationStage
from vdc.stages.overlay.stage import OverlayStage
from vdc.stages.sequence import StageSequence
from vdc.statistics import TrainingStatistics
from vdc.steering.adjusted import AdjustedSteeringStage
from vdc.steering.blend import Blend
from vdc.steering.contexts import Steering
from vdc.steering.stage import ModelOrigin, NullPrompt, SteeringStage


def create_steering_stage(steps=2, **options):
    null = NullPrompt(torch.randn(3, 4), {"pooled_output": torch.randn(1, 2)})
    levels = tuple(torch.linspace(1, 0.1, steps + 1, dtype=torch.float64).tolist())
    steering = Steering(torch.randn(steps, 3, 4), levels, 7.0, shift=torch.randn(4, 1, 1))
    return SteeringStage(ModelOrigin("SDXL", null), steering, **options)


def create_edit(*finish):
    thumbnail = torch.randint(255, (3, 2, 4), dtype=torch.uint8)
    statistics = TrainingStatistics(NormalizationStage(), torch.rand(2, 3), 100.0)
    return Edit((*finish, create_steering_stage()), "Learned.", thumbnail, statistics)


def collect_tensors(edit):
    return [
        [stage.get_stored_tensors() for stage in edit.list_stages()],
        edit.thumbnail,
        edit.statistics.colors,
    ]


def reload_edit(edit, directory):
    return storage.load_condition(
        write_numbered_file(directory, "a", ".safetensors", storage.serialize_edit(edit))
    )


def test_every_stage_kind_round_trips(tmp_path):
    shapes = {
        name: {key: each.low for key, each in kind.ranges.items()}
        for name, kind in TERM_TYPES.items()
    }
    built = {
        "look": LookStage([Term(name, True, tuple(each.items())) for name, each in shapes.items()]),
        "adaptive look": AdaptiveLookStage(MeteredMapping()),
        "correction": CorrectionStage("haze"),
        "gain": GainStage(0.5, -0.25),
        "cube": CubeStage([CubeTable(count, 4, [[-1] * 3, [1, 2, 3]]) for count in (1, 3)]),
        "adjusted steering": AdjustedSteeringStage.from_stage(create_steering_stage(), (0, 1, 2)),
        "grain": GrainStage(500, 0.7, 0.5),
        "overlay": OverlayStage([0.1, 0.1, 0.2, 0.2], 1.5, [4, 6], False),
        "steering": create_steering_stage(
            use="blended", base=StageSequence([GrayscaleStage(), GrayscaleStage()]), blend=Blend()
        ),
    }
    saved = create_edit(
        *(built.get(kind) or stage() for kind, stage in storage.STAGE_TYPES.items())
    )
    for stage in saved.stages:
        for tensor in stage.state_dict().values():
            tensor.uniform_()
    loaded = reload_edit(saved, tmp_path)
    torch.testing.assert_close(collect_tensors(loaded), collect_tensors(saved), rtol=0, atol=0)
    assert [s.get_stored_settings() for s in loaded.list_stages()] == [
        s.get_stored_settings() for s in saved.list_stages()
    ]
    assert (loaded.summary, storage.compute_edit_digest(loaded)) == (
        saved.summary,
        storage.compute_edit_digest(saved),
    )


def test_step_and_stage_limits_are_enforced(tmp_path):
    with pytest.raises(VDCError, match="has 20000 steering steps, and the limit is 100"):
        reload_edit(Edit((create_steering_stage(20_000),)), tmp_path)
    full = Edit((GrayscaleStage(),) * MAX_STAGES)
    with pytest.raises(VDCError, match="has 65 stages, and the limit is 64"):
        reload_edit(Edit((*full.stages, GrayscaleStage())), tmp_path)
    with pytest.raises(VDCError, match="have 66 stages, and the limit is 64"):
        stack_edits(full, create_edit(GrayscaleStage()))


@settings(max_examples=300)
@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.booleans())
def test_damaged_file_is_rejected_or_reads_identically(
    tmp_path_factory, position, xor_mask, truncate
):
    torch.manual_seed(0)
    saved, path = create_edit(), tmp_path_factory.getbasetemp() / "damaged.safetensors"
    content = bytearray(storage.serialize_edit(saved))
    index = int(position * len(content))
    content[index] ^= xor_mask
    path.write_bytes(content[:index] if truncate else content)
    try:
        loaded = storage.load_condition(path)
    except VDCError as error:
        assert "damaged.safetensors" in str(error)
    else:
        torch.testing.assert_close(collect_tensors(loaded), collect_tensors(saved), rtol=0, atol=0)
        assert (
            loaded.get_steering_stage().get_stored_settings()
            == saved.get_steering_stage().get_stored_settings()
        )


def test_newer_format_error_asks_for_an_update(tmp_path):
    safetensors.torch.save_file({}, tmp_path / "new.safetensors", {"vdc_format": "99"})
    with pytest.raises(VDCError, match=r"has format 99 .* update the pack"):
        storage.load_condition(tmp_path / "new.safetensors")


class PicklePayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_are_never_loaded(tmp_path):
    marker_path = tmp_path / "unpickled"
    np.save(tmp_path / "a.npy", np.array([PicklePayload(str(marker_path))]), allow_pickle=True)
    torch.save(PicklePayload(str(marker_path)), tmp_path / "a.safetensors")
    for read, name in (
        (npy_condition.load_contexts, "a.npy"),
        (storage.load_condition, "a.safetensors"),
    ):
        with pytest.raises(VDCError, match="damaged or is not a visual condition"):
            read(tmp_path / name)
    assert not marker_path.exists()


def test_npy_shape_error_names_both_shapes(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((3, 4)))
    with pytest.raises(VDCError, match=r"\(3, 4\).*\(steps, 77, 768\)"):
        npy_condition.load_contexts(tmp_path / "a.npy")


def test_concurrent_saves_overwrite_nothing(tmp_path):
    contents = [bytes([number]) * 1000 for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: write_numbered_file(tmp_path, "a", ".x", content), contents))
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == contents


def test_full_disk_leaves_no_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(VDCError, match=r"No space left.*free some space"):
        write_numbered_file(tmp_path, "a", ".x", b"edit")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "prefix",
    ["", "..", "../a", "a/../../b", "..\\a", "/a", "C:\\a", "C:a", "a:b", "NUL", "a" * 300],
)
def test_invalid_prefix_is_rejected(tmp_path, prefix):
    with pytest.raises(VDCError, match="filename prefix"):
        write_numbered_file(tmp_path / "inner", prefix, ".x", b"")
    assert not list(tmp_path.iterdir())
