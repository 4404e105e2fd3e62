"""Learning on an accelerator."""

import pytest
import torch
from helpers import apply_pixel_edit, get_stage_kinds

from devkit import samples
from vdc.config import TrainingConfig
from vdc.execution import ExecutionContext
from vdc.learn import learn_from_pairs
from vdc.ops.metrics import compute_psnr


def learn_on_device(name, device, finish_steps=3):
    before, after = samples.create_pair(name, "chelsea", 128, 128)
    config = TrainingConfig(finish_steps=finish_steps)
    return learn_from_pairs([before], [after], None, config, ExecutionContext(device))


@pytest.mark.parametrize(("name", "kind"), [("grade", "look"), ("noise", "detail")])
def test_accelerator_edit_equals_the_cpu_edit(name, kind, accelerator):
    expected, actual = (learn_on_device(name, x) for x in (torch.device("cpu"), accelerator))
    edit, statistics = actual.edit, actual.edit.statistics
    tensors = [actual.report, actual.preview, edit.thumbnail, statistics.colors]
    for stage in (*edit.stages, statistics.normalization):
        tensors += stage.state_dict().values()
    assert {tensor.device.type for tensor in tensors} == {"cpu"}
    assert get_stage_kinds(edit) == get_stage_kinds(expected.edit) == [kind]
    assert actual.evaluation.outcome is expected.evaluation.outcome
    query = samples.create_pair(name, "coffee", 96, 96)[0]
    assert compute_psnr(apply_pixel_edit(edit, query), apply_pixel_edit(expected.edit, query)) > 55


def test_synchronization_count_is_independent_of_the_tuning_steps(simulated_device):
    counts = []
    for finish_steps in (1, 3):
        simulated_device.reset_counts()
        learn_on_device("noise", simulated_device.device, finish_steps)
        counts.append(simulated_device.synchronization_count)
    assert counts[0] == counts[1]
