"""Adjust Visual Edit and Compare Visual Edits, in the server."""

from dataclasses import asdict

import torch

from devkit import samples
from devkit.graph import SETTINGS, Models, create_node, spread_list
from vdc.adjustment.amounts import Amounts
from vdc.reporting.report_image import GAP_PX


def adjust_edit(condition, **amounts):
    return create_node("VDCAdjustEdit", condition=condition, **asdict(Amounts(**amounts)))


def test_widget_defaults_change_nothing(server, grade, pair):
    inputs = server.send_request("/object_info/VDCAdjustEdit")["VDCAdjustEdit"]["input"]["required"]
    defaults = {name: each["default"] for name, (_, each) in inputs.items() if name != "condition"}
    adjusted = create_node("VDCAdjustEdit", condition=grade, **defaults)
    results = server.fetch_values(*(Models().apply_edit(x, pair[0]) for x in (grade, adjusted)))
    assert torch.equal(*results)


def test_adjusted_edit_reports_stacks_saves_matches_and_exports(
    server, grade, pair, reload_condition
):
    adjusted = adjust_edit(grade, colour=0, tone=0, grain=0.5, exposure=-1)
    (ui_output,) = server.run_nodes(adjusted)
    assert ui_output["text"][0] == "This edit has nothing to adjust for: grain."
    assert ui_output["text"][1].startswith(
        "Adjusted: colour 0, tone 0, exposure -1.\nThe edit: dar"
    )
    inverse = adjust_edit(adjusted, exposure=2)
    identity = reload_condition(create_node("VDCStackEdits", first=adjusted, second=inverse))
    expected, actual, matched = server.fetch_values(
        pair[0],
        Models().apply_edit(identity, pair[0]),
        Models().apply_edit(identity, pair[0], match="exposure", reference=pair[0]),
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(matched, expected, rtol=0, atol=0.01)
    export = create_node("VDCExportLUT", condition=adjusted, filename_prefix="dim", points="33")
    path = server.base_directory / "output" / server.run_nodes(export)[0]["text"][0]
    white = [float(value) for value in path.read_text().splitlines()[-1].split()]
    torch.testing.assert_close(white, [0.7354] * 3, rtol=0, atol=1e-3)


def test_steered_edit_is_scaled_with_its_model(
    server, tiny_vae_models, steering, pair, reload_condition
):
    halved = reload_condition(adjust_edit(steering, colour=0.5, tone=0.5, detail=0.5))
    image, full, half = server.fetch_values(
        pair[0], *(tiny_vae_models.apply_edit(each, pair[0]) for each in (steering, halved))
    )
    torch.testing.assert_close(half, image.lerp(full, 0.5), rtol=0, atol=1e-4)


def test_sheet_has_a_row_for_each_image_of_a_list_of_batches(server, grade, steering, upload_image):
    wide, tall = (samples.load_photo("coffee", *size) for size in ((64, 96), (96, 48)))
    batches = [each.movedim(1, -1) for each in (torch.cat([wide, 1 - wide]), tall)]
    compare = create_node(
        "VDCCompareEdits",
        image=spread_list(server.upload_value(batches)),
        condition=grade,
        condition_4=steering,
    )
    (ui_output,) = server.run_nodes(compare)
    assert len(ui_output["images"]) == 1
    assert ui_output["text"] == [
        f"1. {grade.inputs['condition_name'].removesuffix('.safetensors')}",
        f"2. {steering.inputs['condition_name'].removesuffix('.safetensors')}"
        " (without its diffusion model)",
    ]
    sheet, expected = server.fetch_values(compare, Models().apply_edit(grade, upload_image(tall)))
    left = GAP_PX + (256 + GAP_PX) + (256 - 48) // 2
    actual = sheet[:, -GAP_PX - 96 : -GAP_PX, left : left + 48]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.6 / 255)
    assert sheet.shape[1] > 64 + 64 + 96


def test_summary_names_the_preset_and_the_changed_settings(server, upload_image):
    images = [upload_image(each) for each in samples.create_pair("grade", "coffee", 64, 64)]
    for changes, expected in (
        ({}, "Settings: draft, seed 0,"),
        ({"steps": 3, "scale": 5.0}, "Settings: draft with steps 3, scale 5, seed 0,"),
    ):
        learn = Models().learn_edit(*images, **SETTINGS | changes)
        assert expected in server.run_nodes(learn)[0]["text"][0]
