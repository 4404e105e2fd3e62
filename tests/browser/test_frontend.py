"""What a user sees and receives in the browser. One module, so that tests share a server."""

import io
import os
import re
import shutil
import uuid

import av
import numpy as np
import pytest
from frontend_fixtures import (
    AFTER,
    BEFORE,
    BLUE,
    GREEN,
    MARKUP_NAME,
    RED,
    create_apply_nodes,
    create_job,
    create_load,
    download_archive,
    open_editor,
    read_files,
    read_previewed_color,
    restart_server,
    write_tint_lut,
)
from graph_editor import measure_text_contrast, read_mean_color
from PIL import Image
from PIL.ExifTags import IFD
from playwright.sync_api import expect

from devkit import browser


class CommonTests:
    """These run in each frontend and node renderer."""

    def test_directory_is_uploaded_edited_reviewed_and_downloaded(self, editor, tmp_path):
        page, base_directory = editor.page, editor.server.base_directory
        card = shutil.copytree(base_directory / "input" / "shoot", tmp_path / uuid.uuid4().hex)
        (card / MARKUP_NAME).rename(card / "снимок 50% #1.png")
        expected_files = read_files(card)
        (card / "notes.txt").touch()
        editor.open_graph(load=create_load(), job=create_job("missing"))
        panel = editor.find_panel("job")
        editor.choose_files(panel.get_by_role("button", name="Upload folder"), card)
        expect(page.locator("dialog.vdc")).to_contain_text(
            f'Uploaded 8 files to "{card.name}". Left out 1 file of other types: notes.txt'
        )
        editor.close_dialog()
        assert read_files(base_directory / "input" / card.name) == expected_files

        sizes = editor.get_sizes()
        editor.run_graph()
        expect(panel).to_contain_text("8 edited")
        expect(panel.locator("figure")).to_have_count(6)
        expect(panel.locator("figure").first).to_contain_text(
            re.compile(r"unseen color\.png.*far from any that the example showed")
        )
        names = panel.locator(".vdc-name").all_inner_texts()
        for side, image in [("before", BEFORE), ("after", AFTER)]:
            actual = read_mean_color(panel.get_by_alt_text(f"2.tif, {side}"))
            assert actual == pytest.approx(255 * image.mean((0, 2, 3)).numpy(), abs=5)
        panel.get_by_role("button", name="Next").click()
        expect(panel).to_contain_text("7\N{EN DASH}8 of 8")
        names += panel.locator(".vdc-name").all_inner_texts()
        assert sorted(names) == sorted(expected_files)
        assert editor.get_sizes() == sizes

        (output,) = base_directory.glob(f"output/*/{card.name}_00001")
        results = read_files(output)
        del results[".vdc-journal"]
        assert download_archive(editor, "job", tmp_path) == results

    def test_load_previews_the_chosen_or_uploaded_edit_and_applies_it(self, editor, tmp_path):
        editor.open_graph(load=create_load("red.cube"), **create_apply_nodes())
        panel = editor.find_panel("load")
        red = read_mean_color(panel.locator("img"))
        editor.set_value("load", "condition_name", "a.safetensors")
        expect(panel).to_contain_text("Learned.")
        editor.set_value("load", "condition_name", "blue.cube")
        expect(panel).not_to_contain_text("Learned.")
        blue = read_mean_color(panel.locator("img"))
        assert red[RED] > blue[RED] + 15
        assert blue[BLUE] > red[BLUE] + 15

        write_tint_lut(tmp_path / "blue.cube", GREEN)  # a friend's, with the name of the user's own
        editor.choose_files(
            panel.get_by_role("button", name="Upload an edit"), tmp_path / "blue.cube"
        )
        editor.wait_for_value("load", "condition_name", "[uploaded]/blue.cube")
        assert read_mean_color(panel.locator("img"))[GREEN] > blue[GREEN] + 15
        expect(editor.page.locator('.lg-node [aria-invalid="true"]')).to_have_count(0)
        editor.run_graph()
        assert read_previewed_color(editor) == pytest.approx([64, 128, 64], abs=2)

    def test_refused_value_replaces_the_old_success_until_it_is_corrected(self, editor):
        save = ("VDCSaveCondition", {"condition": ["load", 0], "filename_prefix": "refusal"})
        editor.open_graph(load=create_load(), save=save)
        editor.run_graph()
        panel = editor.find_panel("save")
        expect(panel).to_contain_text("Saved in")
        editor.set_value("save", "filename_prefix", "../<b>up</b>")
        editor.queue_graph()
        expect(panel).to_have_text(re.compile(r"^The filename prefix '\.\./<b>up</b>' [^']*$"))
        editor.dismiss_errors()
        editor.set_value("save", "filename_prefix", "corrected")
        editor.run_graph()
        expect(panel).to_have_text(re.compile(r"^Downloadcorrected_\d+\.safetensors"))

    def test_progress_and_errors_stay_on_their_own_node(self, editor):
        """The three graphs have an Edit Folder with the same id, and one is a subgraph."""
        name = uuid.uuid4().hex
        (directory := editor.server.base_directory / "input" / name).mkdir()
        for index in range(5000):  # the test cancels the job long before its end
            (directory / f"{index}.png").hardlink_to(directory.parent / "gray.png")
        other_tab = editor.open_graph(load=create_load(), job=create_job())
        own_tab = editor.open_graph(load=create_load(), job=create_job(name))
        editor.queue_graph()
        expect(editor.find_panel("job")).to_contain_text(re.compile(r"Editing: \d+ of 5000"))
        editor.select_tab(other_tab)
        editor.wait_for_message("vdc.progress")
        expect(editor.find_panel("job").locator(".vdc-body")).to_be_empty()
        assert editor.evaluate_on_node("job", "node.widgets.at(-1).name") == "vdc_panel"
        editor.select_tab(own_tab)
        expect(editor.find_panel("job").locator("progress")).to_be_visible()
        expect(editor.find_panel("job").get_by_alt_text("Preview")).to_be_visible()
        editor.server.send_request("/interrupt", {})
        expect(editor.find_panel("job")).to_contain_text("Cancelled.")

        editor.set_value("job", "reference", "missing.png")
        editor.convert_to_subgraph()
        editor.run_graph()
        editor.dismiss_errors()
        editor.select_tab(other_tab)
        expect(editor.find_panel("job").locator(".vdc-body")).to_be_empty()
        editor.select_tab(own_tab)
        editor.enter_subgraph()
        expect(editor.find_panel("job")).to_contain_text("'missing.png' does not exist")
        expect(editor.find_panel("load")).to_contain_text("Learned.")


class TestInTheHostsOwnFrontend(CommonTests):
    @pytest.fixture(scope="class")
    @classmethod
    def editor(cls):
        with open_editor([]) as editor:
            yield editor


class TestInTheNewestFrontend(CommonTests):
    """Tests that take `editor` run in both renderers, and those that take `any_editor` in one."""

    @pytest.fixture(scope="class")
    @classmethod
    def any_editor(cls):
        with open_editor(browser.NEWEST_FRONTEND_FLAGS) as editor:
            yield editor

    @pytest.fixture(
        scope="class", params=[(True, "light"), (False, "dark")], ids=["vue", "litegraph"]
    )
    @classmethod
    def editor(cls, any_editor, request):
        any_editor.set_setting("Comfy.VueNodes.Enabled", request.param[0])
        any_editor.set_setting("Comfy.ColorPalette", request.param[1])
        return any_editor

    def test_text_and_links_have_contrast(self, editor):
        editor.open_graph(load=create_load(), job=create_job())
        editor.run_graph()
        editor.set_value("load", "condition_name", "missing.cube")
        load, job = editor.find_panel("load"), editor.find_panel("job")
        for text in (
            load.get_by_role("alert"),
            job.get_by_role("link"),
            job.locator(".vdc-warning"),
            job.locator(".vdc-words"),
        ):
            assert measure_text_contrast(text) >= 4.5
        for socket_type in (
            "VISUAL_CONDITION",
            "VDC_SETTINGS",
            "GRID_LAYOUT",
            "VISUAL_PROMPT_MODEL",
        ):
            assert editor.measure_link_contrast(socket_type) >= 3

    def test_adjust_compare_and_video_show_their_results_without_growing(self, editor, tmp_path):
        editor.open_graph(
            load=create_load("red.cube"),
            adjust=(
                "VDCAdjustEdit",
                {"condition": ["load", 0], "colour": 0, "tone": 0, "exposure": 1},
            ),
            **create_apply_nodes("adjust"),
        )
        editor.run_graph()
        assert read_previewed_color(editor) == pytest.approx([176] * 3, abs=4)
        expect(editor.find_panel("adjust")).to_contain_text("exposure")

        editor.open_graph(
            load=create_load("red.cube"),
            sample=("VDCSamplePicture", {}),
            compare=(
                "VDCCompareEdits",
                {"condition": ["load", 0], "image": ["sample", 0], "cell_size": 128},
            ),
            video=("VDCEditVideo", {"condition": ["load", 0]}),
            source=("LoadVideo", {"file": "gray.mp4"}),
        )
        editor.evaluate_on_node(
            "source", "void node.connect(0, app.graph.nodes.find(n => n.title == 'video'), 1)"
        )
        sizes = editor.get_sizes()
        editor.run_graph()
        editor.find_panel("compare").locator("img").click()
        sheet = read_mean_color(editor.page.locator("dialog.vdc img"))
        assert sheet[RED] > sheet[BLUE] + 15
        editor.close_dialog()
        panel = editor.find_panel("video")
        expect(panel.locator("video")).to_be_visible()
        with av.open(editor.download_file(panel.get_by_role("link"), tmp_path)) as video:
            frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
        assert np.mean(frames, (1, 2)) == pytest.approx(np.tile([128, 64, 64], (3, 1)), abs=5)
        assert editor.get_sizes() == sizes

    def test_directory_is_chosen_from_a_list_unless_the_input_is_linked(self, any_editor):
        editor, page = any_editor, any_editor.page
        text = ("PrimitiveString", {"value": "shoot/day 2"})
        editor.open_graph(text=text, pairs=("VDCLoadPairs", {"after_folder": ["text", 0]}))
        panel = editor.find_panel("pairs")
        expect(panel.get_by_role("button", name="Choose afters")).to_be_disabled()
        panel.get_by_role("button", name="Choose befores").click()
        page.locator("dialog.vdc input").fill("SHOOT/")
        expect(rows := page.locator(".vdc-list button")).to_have_text(["shoot/day 21 image"])
        rows.click()
        prompt = page.evaluate("async () => (await app.graphToPrompt()).output")
        assert prompt["2"]["inputs"] == {"before_folder": "shoot/day 2", "after_folder": ["1", 0]}
        editor.evaluate_on_node("text", "app.graph.remove(node)")
        expect(panel.get_by_role("button", name="Choose afters")).to_be_enabled()

    def test_upload_survives_the_size_limit_and_a_lost_request_but_not_a_cancel(
        self, any_editor, tmp_path
    ):
        editor, page = any_editor, any_editor.page
        (card := tmp_path / "card").mkdir()
        (card / "large.tif").write_bytes(os.urandom(3 << 20))
        input_directory = editor.server.base_directory / "input"
        names = set(input_directory.iterdir())
        editor.open_graph(learn=("VDCLearnFolder", {}))
        button = editor.find_panel("learn").get_by_role("button", name="Upload afters")
        dialog, third_chunk = page.locator("dialog.vdc"), re.compile(f"offset={1 << 20}")

        held_routes = []
        page.route(third_chunk, lambda route: held_routes.append(route), times=1)
        with page.expect_request(third_chunk):
            editor.choose_files(button, card)
        expect(dialog).to_contain_text("Uploading file 1 of 1")
        expect(dialog.locator("progress")).to_have_js_property("value", 1 / 3)
        dialog.get_by_role("button", name="Cancel").click()
        with page.expect_response(lambda response: response.request.method == "DELETE"):
            held_routes[0].continue_()
        assert set(input_directory.iterdir()) == names

        page.route(third_chunk, lambda route: route.fulfill(status=507), times=1)
        editor.choose_files(button, card)
        expect(dialog).to_contain_text("The upload failed")
        editor.close_dialog()
        assert set(input_directory.iterdir()) == names
        assert editor.get_value("learn", "after_folder") == "after"

        page.route(third_chunk, lambda route: route.abort(), times=1)
        for message in ('Uploaded 1 file to "card".', '"card" already holds the same 1 file.'):
            editor.choose_files(button, card)
            expect(dialog).to_contain_text(message)
            editor.close_dialog()
        assert read_files(input_directory / "card") == read_files(card)
        assert editor.get_value("learn", "after_folder") == "card"

    def test_result_is_shown_if_the_node_ends_before_the_queue_responds(self, any_editor):
        sample = ("VDCSamplePicture", {})
        score = ("VDCScore", {"image": ["sample", 0], "reference": ["sample", 0]})
        any_editor.open_graph(sample=sample, score=score)

        def delay_response(route):
            response = route.fetch()
            any_editor.server.wait_for_outputs(response.json()["prompt_id"], [])
            route.fulfill(response=response)

        any_editor.page.route("**/api/prompt", delay_response, times=1)
        any_editor.run_graph()
        expect(any_editor.find_panel("score")).to_contain_text("SSIM")

    def test_exports_and_downloads_outlast_a_restart_and_a_reload(self, any_editor, tmp_path):
        editor, base_directory = any_editor, any_editor.server.base_directory
        editor.open_graph(
            load=create_load(),
            job=create_job(export="web", long_edge=48, name_suffix="_web"),
            save=("VDCSaveCondition", {"condition": ["load", 0], "filename_prefix": "é #1"}),
            lut=("VDCExportLUT", {"condition": ["load", 0], "points": "33"}),
        )
        editor.run_graph()
        restart_server(editor)
        editor.page.reload()

        files = download_archive(editor, "job", tmp_path)
        assert sum(name.endswith("_web.jpg") for name in files) == 8
        image = Image.open(io.BytesIO(files["day 2/6_web.jpg"]))
        assert (image.format, image.size) == ("JPEG", (48, 32))
        assert image.getexif().get_ifd(IFD.Exif)
        assert not image.getexif().get_ifd(IFD.GPSInfo)
        for title, directory in [
            ("save", editor.server.conditions_directory),
            ("lut", base_directory / "output" / "luts"),
        ]:
            path = editor.download_file(editor.find_panel(title).get_by_role("link"), tmp_path)
            assert path.read_bytes() == (directory / path.name).read_bytes()

        editor.find_panel("job").locator("figure").first.click()
        dialog = editor.page.locator("dialog.vdc")
        expect(dialog).to_contain_text("far from any that the example showed")
        for _ in range(8):
            editor.page.keyboard.press("ArrowRight")
        expect(dialog).to_contain_text("8 of 8")
        editor.page.keyboard.press("ArrowLeft")
        expect(dialog.locator(".vdc-name")).to_have_text(MARKUP_NAME.replace(".png", "_web.jpg"))
        editor.close_dialog()
