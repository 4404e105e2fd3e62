import multiprocessing
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageFont
from safetensors.torch import load_file, save_file

from devkit import paths, samples
from pretraining import edits
from pretraining.images import ImageSource
from pretraining.losses import RESNET_FILE, RESNET_LAYERS
from pretraining.sampling import Sampler, to_uint8
from pretraining.trainer import run_grouped_block
from vdc.models.detail_hypernetwork import DetailHypernetwork

# Muon's Newton-Schulz iterations use bfloat16, which takes 30 s per step on many CPUs.
TRAIN_SCRIPT = """
import functools, torch
from pretraining import train
torch.optim.Muon = functools.partial(torch.optim.Muon, ns_steps=0)
train.main()
"""


def load_array(height, width):
    return samples.load_photo("coffee", height, width)[0].movedim(0, -1).contiguous().numpy()


def get_name(factory):
    return factory.__name__


def compute_mean_change(transform, *arguments):
    image = load_array(128, 80)
    result = transform(image, *arguments)
    assert result.shape == image.shape
    return abs(result - image).mean()


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for name in ("scenes", "faces", "cutouts", "fonts"):
        (directory / name).mkdir()
    for name in ("scenes", "faces", "cutouts"):
        Image.fromarray(to_uint8(load_array(160, 160))).save(directory / name / "0.png")
    (directory / "fonts" / "default.ttf").write_bytes(ImageFont.load_default(12).font_bytes)
    resnet = torchvision.models.resnet18().state_dict()
    used = {key: value for key, value in resnet.items() if key.startswith(RESNET_LAYERS)}
    save_file(used, directory / RESNET_FILE)
    return directory


@pytest.mark.parametrize("factory", edits.DEGRADATIONS, ids=get_name)
def test_degradation_grows_with_severity(factory):
    weak, strong = (
        np.mean([compute_mean_change(factory(Sampler(seed)), severity) for seed in range(6)])
        for severity in (0.2, 1.5)
    )
    assert 1e-4 < weak < strong < 0.5


@pytest.mark.parametrize("factory", edits.STYLE_WEIGHTS, ids=get_name)
def test_style_changes_the_image(factory):
    assert 1e-4 < compute_mean_change(factory(Sampler(0))) < 1


@pytest.mark.parametrize("kind", ["same", "absent", "unrelated"])
def test_only_queries_with_the_example_degradation_are_restored(data_directory, monkeypatch, kind):
    monkeypatch.setattr(edits, "QUERY_KIND_WEIGHTS", {kind: 1})
    monkeypatch.setattr(edits, "DEGRADATION_COUNT_WEIGHTS", {1: 1})
    monkeypatch.setattr(edits, "STYLE_PROBABILITIES", {True: 0})
    source = ImageSource(data_directory, edits.SOURCE_PX)
    for seed in range(5):
        edit = edits.synthesize_edit(source, Sampler(seed))
        assert edit.shape == edits.EDIT_SHAPE
        examples, queries = np.split(edit, [edits.EXAMPLE_COUNT])
        assert not np.array_equal(examples[:, 0], examples[:, 1])
        assert np.array_equal(queries[:, 0], queries[:, 1]) == (kind != "same")


@torch.no_grad()
def test_grouped_blocks_match_the_network_built_for_each_edit():
    model = DetailHypernetwork()
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    features = model.encode_pairs(*torch.rand(2, 3, 3, 48, 48).mul_(torch.rand(3, 1, 1, 1)))
    levels, images = torch.tensor([0.0, 0.5, 1.0]), torch.rand(2, 3, 3, 32, 32)
    blocks = [partial(run_grouped_block, w) for w in model.generate_weights(features, levels)]
    results = model.network(images.flatten(0, 1), blocks).unflatten(0, (2, 3))
    for index, level in enumerate(levels.tolist()):
        expected = model.build_network(features[index], level)(images[:, index])
        torch.testing.assert_close(results[:, index], expected)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_training_saves_updated_weights_even_past_its_time_limit(data_directory, tmp_path):
    output = tmp_path / "weights.safetensors"
    options = "--seconds 0 --device cpu --batch-size 1 --buffer-chunks 2 --workers 1"
    command = [sys.executable, "-c", TRAIN_SCRIPT, data_directory, output, *options.split()]
    subprocess.run(command, cwd=paths.PACK, check=True)
    model = DetailHypernetwork()
    model.load_state_dict(load_file(output))
    assert model.network.output_conv.weight.abs().max() > 0
    assert all(parameter.isfinite().all() for parameter in model.parameters())
