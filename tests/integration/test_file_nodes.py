"""Saving, loading and exporting, in the server."""

import re

import numpy as np
import pytest
import torch
from PIL import ImageFilter
from safetensors.torch import load_file, save_file
from torchvision.transforms.functional import pil_to_tensor

from devkit import samples
from devkit.graph import Models, call_function, create_node
from devkit.serve import link_directory
from devkit.server import WorkflowError
from vdc.edit import Edit
from vdc.ops.conversion import to_pil
from vdc.ops.metrics import compute_psnr
from vdc.serialization.atomic import replace_file
from vdc.serialization.condition import serialize_edit


@pytest.fixture
def conditions_directory(server):
    server.conditions_directory.mkdir(parents=True, exist_ok=True)
    return server.conditions_directory


def test_saved_edit_is_listed_immediately_and_hidden_files_are_not(
    server, grade, conditions_directory
):
    for name in ("Thumbs.db", "._edit.safetensors"):
        (conditions_directory / name).touch()
    server.run_nodes(
        create_node("VDCSaveCondition", condition=grade, filename_prefix="портреты/warm look")
    )
    node_info = str(server.send_request("/object_info/VDCLoadCondition"))
    assert "warm look_00001.safetensors" in node_info
    assert "Thumbs" not in node_info
    assert "._edit" not in node_info


@pytest.mark.parametrize("kind", ["VDCSaveCondition", "VDCExportLUT"])
def test_prefix_outside_the_directory_is_rejected_when_queued(server, grade, kind):
    with pytest.raises(WorkflowError, match="leads out of the folder"):
        server.queue_nodes(create_node(kind, condition=grade, filename_prefix="../outside"))


def test_missing_condition_error_names_the_expected_path(server):
    with pytest.raises(
        WorkflowError, match=r"no condition named .*visual_conditions.+my looks.+x\.s"
    ):
        server.fetch_values(
            create_node("VDCLoadCondition", condition_name="my looks/x.safetensors")
        )


@pytest.mark.parametrize(
    ("prefix", "name"),
    [
        ("%date:yyyy-MM-dd%/a", r"20\d\d-\d\d-\d\d/a"),
        ("b %year%", r"b 20\d\d"),
        ("warm.safetensors", "warm"),
        ("._x", "_x"),
    ],
)
def test_prefix_tokens_expand_as_in_save_image(server, grade, prefix, name):
    (ui_output,) = server.run_nodes(
        create_node("VDCSaveCondition", condition=grade, filename_prefix=prefix)
    )
    assert re.fullmatch(rf"{name}_00001\.safetensors", ui_output["text"][0])
    assert ui_output["text"][0].split("/")[-1] in str(
        server.send_request("/object_info/VDCLoadCondition")
    )


def test_save_reruns_only_after_its_file_is_deleted(server, grade, conditions_directory):
    save = create_node("VDCSaveCondition", condition=grade, filename_prefix="again")
    server.run_nodes(save)
    server.run_nodes(save)
    (file,) = conditions_directory.glob("again*")
    file.unlink()
    server.run_nodes(save)
    assert file.exists()


def test_load_shows_the_summary_and_the_thumbnail(server, grade, reload_condition):
    (ui_output,) = server.run_nodes(reload_condition(grade))
    assert "The edit: " in ui_output["text"][0]
    assert len(ui_output["images"]) == 1


@pytest.mark.parametrize(
    ("node_id", "kind", "directory", "name"),
    [
        ("VDCSaveCondition", "condition", "models/visual_conditions", "é/a b_00001.safetensors"),
        ("VDCExportLUT", "output", "output", "é/a b_00001.cube"),
    ],
)
def test_download_names_the_saved_file_and_no_temporary_copy(
    server, grade, node_id, kind, directory, name
):
    (ui_output,) = server.run_nodes(create_node(node_id, condition=grade, filename_prefix="é/a b"))
    assert ui_output["download"] == [{"kind": kind, "name": name}]
    copies = server.base_directory.rglob(name.removeprefix("é/"))
    assert list(copies) == [server.base_directory / directory / name]


def test_uploaded_and_saved_edits_never_shadow_each_other(server, grade):
    uploads_directory = server.base_directory / "input" / "visual_conditions"
    summaries = {
        "twin_00001.safetensors": "from an earlier release",
        "[uploaded]/twin_00002.safetensors": "from a friend",
    }
    for name, summary in summaries.items():
        replace_file(uploads_directory / name, serialize_edit(Edit((), summary)))
    save = create_node("VDCSaveCondition", condition=grade, filename_prefix="twin")
    assert server.run_nodes(save)[0]["text"][0] == "twin_00002.safetensors"
    for name, summary in summaries.items():
        (ui_output,) = server.run_nodes(create_node("VDCLoadCondition", condition_name=name))
        assert ui_output["text"] == [summary]


def test_lut_is_written_through_a_directory_link(server, grade, tmp_path):
    link_directory(tmp_path, server.base_directory / "output" / "linked")
    server.run_nodes(create_node("VDCExportLUT", condition=grade, filename_prefix="linked/warm"))
    assert [file.name for file in tmp_path.iterdir()] == ["warm_00001.cube"]


def test_cube_file_is_listed_previewed_and_applied(server, conditions_directory, upload_image):
    (conditions_directory / "Negative.CUBE").write_text("LUT_1D_SIZE 2\n1 1 1\n0 0 0\n")
    assert "Negative.CUBE" in str(server.send_request("/object_info/VDCLoadCondition"))
    loaded = create_node("VDCLoadCondition", condition_name="Negative.CUBE")
    (ui_output,) = server.run_nodes(loaded)
    assert ui_output["text"][0].startswith("A 1D LUT of 2 points.\nThe edit: inverted.")
    assert len(ui_output["images"]) == 1
    image = torch.rand(1, 3, 8, 8)
    (actual,) = server.fetch_values(Models().apply_edit(loaded, upload_image(image)))
    torch.testing.assert_close(actual.movedim(-1, 1), 1 - image)


def test_foreign_file_is_rejected(server, conditions_directory):
    save_file({"lora_up.weight": torch.zeros(2)}, conditions_directory / "lora.safetensors")
    with pytest.raises(WorkflowError, match=r"lora\.safetensors is not a visual condition"):
        server.fetch_values(create_node("VDCLoadCondition", condition_name="lora.safetensors"))


@pytest.mark.parametrize("steps", [10, 20])
def test_npy_conditions_load(
    server, tiny_vae_models, conditions_directory, pair, reload_condition, steps
):
    contexts = torch.randn(steps, 77, 768)
    np.save(conditions_directory / "derain.npy", contexts.numpy())
    with pytest.raises(WorkflowError, match="connect the checkpoint's CLIP"):
        server.fetch_values(create_node("VDCLoadCondition", condition_name="derain.npy"))
    loaded = create_node("VDCLoadCondition", condition_name="derain.npy", clip=tiny_vae_models.clip)
    actual, direct, resaved = server.fetch_values(
        call_function("inside.references:get_contexts", loaded),
        *(
            tiny_vae_models.apply_edit(condition, pair[0])
            for condition in (loaded, reload_condition(loaded))
        ),
    )
    assert torch.equal(actual, contexts)
    assert torch.equal(direct, resaved)


@pytest.mark.parametrize("points", ["33", "65"])
def test_exported_lut_reproduces_the_edit_in_pillow(server, grade, points):
    export = create_node(
        "VDCExportLUT", condition=grade, filename_prefix="luts/warm", points=points
    )
    (ui_output,) = server.run_nodes(export)
    title, _, header, *rows = (
        (server.base_directory / "output" / ui_output["text"][0]).read_text().splitlines()
    )
    assert (title, header) == ('TITLE "warm"', f"LUT_3D_SIZE {points}")
    table = ImageFilter.Color3DLUT(int(points), np.loadtxt(rows))
    before, after = samples.create_pair("grade", "coffee")
    assert compute_psnr(pil_to_tensor(to_pil(before).filter(table))[None] / 255, after) > 40


def test_edit_without_color_transform_exports_no_lut_and_does_not_fail(
    server, tiny_vae_models, steering, pair
):
    export = create_node("VDCExportLUT", condition=steering, filename_prefix="none")
    ui_output, preview = server.run_nodes(
        export, create_node("PreviewImage", images=tiny_vae_models.apply_edit(steering, pair[0]))
    )
    assert "no colour transform to export" in ui_output["text"][0]
    assert preview["images"]
    assert not list((server.base_directory / "output").glob("none*"))


def test_saved_edit_holds_the_example_only_on_request(server, upload_image):
    before, after = samples.create_pair("grade", "chelsea", 128, 128)
    learned = Models().learn_edit(upload_image(before), upload_image(after))

    def save_thumbnail(condition, **options):
        save = create_node("VDCSaveCondition", condition=condition, filename_prefix="t", **options)
        name = server.run_nodes(save)[0]["text"][0]
        return name, load_file(server.conditions_directory / name)["thumbnail"][None] / 255

    name, with_example = save_thumbnail(learned, include_example=True)
    assert compute_psnr(with_example, torch.cat([before, after], 3)) > 40
    sample = samples.load_photo("astronaut", 128, 128)
    expected = torch.cat([sample, samples.apply_grade(sample)], 3)
    loaded = create_node("VDCLoadCondition", condition_name=name)
    for condition in (learned, loaded, create_node("VDCStackEdits", first=loaded, second=learned)):
        _, thumbnail = save_thumbnail(condition)
        assert compute_psnr(thumbnail[..., :128], sample) > 30
        assert condition.kind == "VDCStackEdits" or compute_psnr(thumbnail, expected) > 28
