"""The templates as a user runs and changes them, in the newest frontend on a laptop's screen."""

import itertools

import camera_files
import numpy as np
import pytest
from graph_editor import GraphEditor
from PIL import Image
from playwright.sync_api import expect
from template_files import DISTINCT_FILES, TEMPLATES, assert_matches_api_format, read_template

from devkit import browser, samples
from devkit.server import start_server
from vdc.ops.conversion import to_pil

SCREEN_SIZE = (1366, 768)
GRAY = (128, 128, 128)
HALVING_LUT = "LUT_1D_SIZE 2\n0 0 0\n0.5 0.5 0.5\n"
LIST_BOXES = """() => app.graph.nodes.map(node => {
    const { scale, offset } = app.canvas.ds
    const element = document.querySelector(`.lg-node[data-node-id="${node.id}"]`)
    const { x, y, width, height } = element?.getBoundingClientRect() ?? {
        x: (node.pos[0] + offset[0]) * scale,
        y: (node.pos[1] + offset[1] - LiteGraph.NODE_TITLE_HEIGHT) * scale,
        width: node.size[0] * scale,
        height: (node.size[1] + LiteGraph.NODE_TITLE_HEIGHT) * scale,
    }
    return [node.title, x, y, x + width, y + height]
})"""
# A user deletes each sample, and links a Load Image to the one input that they see it lose.
REPLACE_SAMPLES = """names => app.graph.findNodesByType("VDCSamplePicture").forEach((sample, i) => {
    const { target_id, target_slot } = app.graph.getLink(sample.outputs[0].links[0])
    const loader = LiteGraph.createNode("LoadImage")
    app.graph.remove(sample)
    app.graph.add(loader)
    loader.widgets[0].value = names[i]
    loader.connect(0, app.graph.getNodeById(target_id), target_slot)
})"""


@pytest.fixture(scope="module")
def editor():
    with start_server(["--cpu", *browser.NEWEST_FRONTEND_FLAGS]) as server:
        Image.new("RGB", (96, 64), GRAY).save(server.base_directory / "input" / "example.png")
        with browser.open_frontend(server, SCREEN_SIZE) as page:
            yield GraphEditor(page, server)


def run_and_list_new_files(editor):
    """Return the files that the run adds to the output and model directories."""

    def list_files():
        directories = (editor.server.base_directory / name for name in ("output", "models"))
        return {path for each in directories for path in each.rglob("*") if path.is_file()}

    earlier = list_files()
    editor.run_graph()
    return sorted(list_files() - earlier)


def list_overlaps(boxes):
    return [
        (a[0], b[0])
        for a, b in itertools.combinations(boxes, 2)
        if a[1] < b[3] and b[1] < a[3] and a[2] < b[4] and b[2] < a[4]
    ]


def test_every_template_keeps_its_links_and_values_and_has_no_overlap(editor):
    for file in DISTINCT_FILES:
        assert_matches_api_format(editor.page, file)
        if file.parent == TEMPLATES:
            assert list_overlaps(editor.page.evaluate(LIST_BOXES)) == [], file.name
    editor.page.keyboard.press("Escape")


@pytest.mark.parametrize("uses_vue_nodes", [True, False])
def test_first_template_fits_the_screen_after_a_run_and_writes_no_lut(editor, uses_vue_nodes):
    editor.set_setting("Comfy.VueNodes.Enabled", uses_vue_nodes)
    browser.open_workflow(editor.page, read_template(1))
    editor.set_value("Learn Visual Condition", "seed", int(uses_vue_nodes))  # not cached
    assert [path.suffix for path in run_and_list_new_files(editor)] == [".safetensors", ".png"]
    expect(editor.find_panel("Learn Visual Condition")).to_contain_text("a vignette")
    boxes = editor.page.evaluate(LIST_BOXES)
    assert editor.page.evaluate("app.canvas.ds.scale") == 1
    assert list_overlaps(boxes) == []
    corners = np.array([box[1:] for box in boxes]).reshape(-1, 2)
    assert ((corners > 0) & (corners < SCREEN_SIZE)).all()


def test_first_template_runs_on_the_users_own_images(editor):
    images = [*samples.create_pair("grade", "coffee", 64, 96), samples.load_photo("rocket", 50, 70)]
    names = [f"own {index}.png" for index in range(3)]
    for name, image in zip(names, images, strict=True):
        to_pil(image).save(editor.server.base_directory / "input" / name)
    browser.open_workflow(editor.page, read_template(1))
    editor.page.evaluate(REPLACE_SAMPLES, names)
    assert Image.open(run_and_list_new_files(editor)[-1]).size == (70, 50)


def test_saved_edit_template_edits_the_whole_image_or_a_painted_area(editor):
    page, conditions_directory = editor.page, editor.server.conditions_directory
    conditions_directory.mkdir(parents=True, exist_ok=True)
    (conditions_directory / "half.cube").write_text(HALVING_LUT)
    browser.open_workflow(page, read_template(4))
    editor.set_value("Load Visual Condition", "condition_name", "half.cube")
    (result,) = run_and_list_new_files(editor)
    assert np.array(Image.open(result)).max() == 64

    editor.evaluate_on_node("Load Image to Edit", "app.canvas.selectItems([node])")
    editor.execute_command("Comfy.MaskEditor.OpenMaskEditor")
    canvas = page.locator("#maskEditorCanvasContainer")
    page.wait_for_function(
        "() => document.querySelector('#maskEditorCanvasContainer canvas')?.width == 96"
    )
    page.wait_for_timeout(1500)  # the brush is initialized last, with no signal
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.55, box["y"] + box["height"] / 2, steps=3)
    page.mouse.up()
    page.get_by_role("button", name="Save", exact=True).click()
    expect(canvas).to_be_hidden(timeout=60_000)
    (result,) = run_and_list_new_files(editor)
    painted = Image.open(result)
    assert painted.mode == "RGB"
    assert painted.getpixel((48, 32))[0] < 100
    assert painted.getpixel((2, 2)) == GRAY


def test_directory_template_preserves_names_and_metadata(editor):
    base_directory = editor.server.base_directory
    names = camera_files.write_camera_files(source := base_directory / "input" / "wedding")
    browser.open_workflow(editor.page, read_template(3))
    editor.set_value("Edit Folder", "folder", "wedding")
    editor.run_graph()
    expect(editor.find_panel("Edit Folder")).to_contain_text(f"{len(names)} edited")
    expect(editor.find_panel("Load Example Pairs")).to_contain_text("wine.jpg and wine-Edit.jpg")
    results = base_directory / "output" / "edited" / "wedding_00001"
    assert [camera_files.read_properties(results / n) for n in names] == [
        camera_files.read_properties(source / n) for n in names
    ]
