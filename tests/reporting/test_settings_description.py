"""The summary names the preset, and exactly the overrides that change it."""

import pytest
import torch

from vdc.reporting.settings import describe_settings


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        ("standard", {"scale": 7.0, "finish": True, "iterations": 100}, "standard"),
        ("draft", {"iterations": 100, "finish": False}, "draft with iterations 100, finish off"),
        ("standard", {"path_depth": 0.1 + 0.2}, "standard with path_depth 0.3"),
        ("standard", {"path_depth": 0.6, "steps": 4}, "standard with path_depth 0.6, steps 4"),
        ("paper", {"scale": 0.0}, "paper with condition_steering off"),
        ("paper", {"text_context": torch.zeros(2, 2)}, "paper with text"),
    ],
)
def test_only_effective_overrides_are_named(preset, overrides, expected):
    assert describe_settings(preset, overrides, 3) == f"{expected}, seed 3"
