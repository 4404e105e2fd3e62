"""Files that a release saved open whole in every later one. Never regenerate tests/frozen/."""

import shutil

import pytest

from devkit import incontext, paths
from devkit.graph import create_node
from vdc import apply_edit, load_edit
from vdc.image_io import read_pixels
from vdc.ops.metrics import compute_psnr

RELEASES = sorted((paths.PACK / "tests" / "frozen").glob("[0-9]*"))
# A release that changed neither the format nor the sampling of prompt models has none.
PROMPT_RELEASES = [release for release in RELEASES if (release / "prompt.safetensors").exists()]


@pytest.mark.parametrize("release", RELEASES, ids=lambda directory: directory.name)
def test_frozen_condition_reproduces_its_results(server, starter, release):
    file = release / "condition.safetensors"
    server.conditions_directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(file, server.conditions_directory / f"{release.name}.safetensors")
    condition = create_node("VDCLoadCondition", condition_name=f"{release.name}.safetensors")
    image = server.load_image(release / "input.png")
    for stages in ("as learned", "steering alone", "finish alone"):
        (result,) = server.fetch_values(starter.apply_edit(condition, image, stages=stages))
        assert compute_psnr(result.movedim(-1, 1), read_pixels(release / f"{stages}.png")) > 50


@pytest.mark.parametrize("release", PROMPT_RELEASES, ids=lambda directory: directory.name)
def test_frozen_prompt_model_reproduces_its_result(server, starter, release):
    (home := server.base_directory / "models" / "visual_prompts").mkdir(parents=True, exist_ok=True)
    file = shutil.copy(release / "prompt.safetensors", home / f"{release.name}.safetensors")
    image = server.load_image(release / "input.png")
    laid = incontext.create_grid(image, create_node("ImageInvert", image=image), image)
    (result,) = server.fetch_values(
        incontext.complete_grid(starter, incontext.load_prompt_model(file), laid)
    )
    assert compute_psnr(result.movedim(-1, 1), read_pixels(release / "in context.png")) > 45


@pytest.mark.parametrize("release", RELEASES, ids=lambda directory: directory.name)
def test_frozen_finish_is_within_one_level_at_every_pixel(release):
    edit = load_edit(release / "condition.safetensors")
    actual = apply_edit(edit, release / "input.png", stages="finish alone", device="cpu")
    assert (actual - read_pixels(release / "finish alone.png")[0]).abs().max() <= 1 / 255
