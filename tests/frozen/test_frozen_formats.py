"""Stages of formats 4 and 5 keep their results and stored names. Never regenerate format-*/."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from region_samples import ENCODER
from test_frozen_stages import ONE_LEVEL, assert_equal_by_key, read_file, resave_condition

from vdc.apply import RegionBuffers, apply_to_batch
from vdc.execution import ExecutionContext
from vdc.planning import ApplyOptions
from vdc.serialization.condition import load_condition

FROZEN_DIRECTORY = Path(__file__).parent
INPUTS = safetensors.torch.load_file(FROZEN_DIRECTORY / "format-4" / "cases" / "inputs.safetensors")
# By "DIRECTORY/cases/CONDITION/INPUT".
EXPECTED = {
    f"{path.parents[1].name}/cases/{key}": result
    for path in sorted(FROZEN_DIRECTORY.glob("format-*/cases/expected.safetensors"))
    for key, result in safetensors.torch.load_file(path).items()
}


@pytest.mark.parametrize("case", EXPECTED)
def test_result_is_within_one_level_at_every_pixel(case, disable_gradients):
    name, input_name = case.rsplit("/", 1)
    actual = apply_to_batch(
        load_condition(FROZEN_DIRECTORY / f"{name}.safetensors"),
        INPUTS[input_name].float(),
        None,
        ApplyOptions(),
        ExecutionContext(encoder=ENCODER),
        RegionBuffers([INPUTS["region"][0, 0].float()] if name.endswith("supplied") else None),
    )
    torch.testing.assert_close(actual, EXPECTED[case].float(), rtol=0, atol=ONE_LEVEL)


@pytest.mark.parametrize("name", sorted({case.rsplit("/", 1)[0] for case in EXPECTED}))
def test_resaving_keeps_settings_and_tensors_by_key(name, tmp_path):
    path = FROZEN_DIRECTORY / f"{name}.safetensors"
    expected_settings, expected_tensors = read_file(path)
    settings, tensors = resave_condition(path, tmp_path)
    assert settings == expected_settings
    assert_equal_by_key(tensors, expected_tensors)
