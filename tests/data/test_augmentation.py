"""Random crops, their augmentations, and the selection of augmentations."""

from typing import get_args

import pytest
import torch

from devkit import samples
from vdc.data.augmentation import AugmentationName, sample_crops
from vdc.data.loading import build_dataset
from vdc.data.splits import Split
from vdc.progress import ignore_progress
from vdc.selection.augmentations import AugmentationConfig, select_augmentations


def read_tiles(device):
    torch.manual_seed(0)
    before, after = samples.create_pair("grade", "astronaut", 96, 96)
    return build_dataset([before], [after], ignore_progress, None, device).read_tiles()


@pytest.mark.parametrize("name", get_args(AugmentationName.__value__))
def test_accelerator_crops_equal_the_cpu_crops(name, accelerator):
    expected, actual = (
        sample_crops(read_tiles(x), 4, (32, 32), [name]) for x in (None, accelerator)
    )
    assert actual.before.device == accelerator
    torch.testing.assert_close([each.cpu() for each in actual], list(expected), rtol=0, atol=1e-4)


def test_selection_on_an_accelerator_rejects_recoloring_for_a_grade(accelerator):
    config, candidates = AugmentationConfig(crop_count=128), ["flip", "recolor"]
    selected = select_augmentations(read_tiles(accelerator), Split.VALIDATION, candidates, config)
    assert selected == ("flip",)
