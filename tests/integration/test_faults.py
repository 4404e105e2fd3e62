"""Faults while running, and input over the limits: nothing is lost and the server keeps running."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from devkit import paths, samples
from devkit.graph import Models, call_function, create_node
from devkit.server import WorkflowCancelled, WorkflowError
from vdc.config import TrainingConfig
from vdc.data.loading import build_dataset
from vdc.execution import ExecutionContext
from vdc.learn import learn_from_dataset
from vdc.serialization.atomic import write_numbered_file

STAGES = ("Registering the example", "Encoding the example", "Learning the steering", "Applying")
ELEMENTS_PER_SECOND = 1.5e9  # one core of a server does about 2.5e9
KILLED_SAVE_SCRIPT = """
import os, pathlib, sys
from vdc.serialization.atomic import write_numbered_file
pathlib.Path.replace = lambda *_: os._exit(9)
write_numbered_file(pathlib.Path(sys.argv[1]), "edit", ".safetensors", b"second")
"""


@pytest.mark.parametrize(
    ("fault", "error"), [("cancel", WorkflowCancelled), ("memory", WorkflowError)]
)
def test_interruption_at_any_stage_leaves_the_next_run_unchanged(server, pair, fault, error):
    models = Models.from_random_weights("sd1")

    def build_job(**stop):
        return call_function(
            "inside.faults:learn_and_apply", models.model, models.vae, *pair, **stop
        )

    (expected,) = server.fetch_values(build_job())
    for stage in STAGES:
        with pytest.raises(error, match=None if fault == "cancel" else "out of memory"):
            server.run_nodes(build_job(stop_at=stage, fault=fault))
    assert torch.equal(expected, *server.fetch_values(build_job(stop_at="never")))


def test_kill_during_save_leaves_no_partial_file(tmp_path):
    first = write_numbered_file(tmp_path, "edit", ".safetensors", b"first")
    command = [sys.executable, "-c", KILLED_SAVE_SCRIPT, tmp_path]
    assert subprocess.call(command, env=paths.build_environment()) == 9
    assert list(tmp_path.glob("*.safetensors")) == [first]
    assert first.read_bytes() == b"first"
    assert write_numbered_file(tmp_path, "edit", ".safetensors", b"third").read_bytes() == b"third"


def test_fp16_divergence_error_names_the_learning_rate(server, pair):
    models = Models.from_random_weights("sd1", dtype="float16")
    learned = models.learn_edit(
        *pair, learning_rate=1000.0, iterations=20, batch=1, augmentation="none", finish=False
    )
    with pytest.raises(WorkflowError, match="lower the learning rate"):
        server.run_nodes(
            create_node("VDCSaveCondition", condition=learned, filename_prefix="diverged")
        )
    assert not list(server.base_directory.rglob("diverged*"))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 20_000, 20_000), "over the limit of 256 megapixels"),
        ((3000, 1080, 1920), "over the limit of 4096 megapixels"),
    ],
)
def test_input_over_a_limit_is_rejected_without_allocation(
    server, tiny_vae_models, grade, shape, message
):
    huge = call_function("inside.faults:create_broadcast_image", shape=shape)
    score = create_node("VDCScore", image=huge, reference=huge)
    for output in (
        tiny_vae_models.apply_edit(grade, huge),
        tiny_vae_models.learn_edit(huge, huge),
        score,
    ):
        with pytest.raises(WorkflowError, match=message):
            server.run_nodes(output)


def test_batch_over_free_memory_is_rejected(server, grade):
    frames = call_function("inside.faults:create_broadcast_image", shape=(100, 1080, 1920))
    with pytest.raises(WorkflowError, match=r"needs 2\.3 GiB of memory, and 1\.0 .* fewer frames"):
        server.run_nodes(call_function("inside.faults:apply_with_little_memory", grade, frames))


def test_work_between_cancellation_checks_is_bounded():
    """Counts tensor elements, which unlike seconds are the same on every machine."""
    before, after = samples.create_pair("rain and grade", "astronaut", 256, 320)
    after = after[..., 20:, 30:].flip(-1)
    element_count, max_element_count, stages = [0], [0], set()

    class ElementCounter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            element_count[0] += (
                result.numel() if torch.is_tensor(result) and not function.is_view else 0
            )
            return result

    def record_progress(stage, *_):
        stages.add(stage)
        max_element_count[0], element_count[0] = max(max_element_count[0], element_count[0]), 0

    with ElementCounter(), torch.no_grad():
        dataset = build_dataset([before], [after], record_progress)
        learn_from_dataset(
            dataset,
            TrainingConfig(finish_steps=3),
            ExecutionContext(progress=record_progress),
            None,
            "",
        )
    assert {"Registering the example", "Learning colour and light", "Learning the detail"} <= stages
    assert max(max_element_count[0], element_count[0]) < ELEMENTS_PER_SECOND
