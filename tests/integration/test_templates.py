"""The templates in the host's own frontend: today's, and those frozen at each release."""

import copy
import json
import uuid

import av
import pytest
import safetensors
from PIL import Image
from template_files import (
    DISTINCT_FILES,
    TEMPLATES,
    assert_matches_api_format,
    read_json,
    read_template,
)

from devkit import browser, paths, samples
from devkit.graph import SETTINGS, Models, call_function, create_node
from vdc.ops.conversion import to_pil

SHORT_TRAINING = SETTINGS | {
    "iterations": 1,
    "batch": 1,
    "steps": 2,
    "augmentation": "none",
    "finish": False,
}
OUTPUTS = ("SaveImage", "SaveVideo", "VDCEditFolder", "VDCEditVideo", "VDCCompareEdits")
SAMPLE_HEIGHT_PX = 96


def with_small_models(prompt, saved):
    small, replacements = copy.deepcopy(prompt), {}
    qwen = Models.from_random_weights("qwen")
    for key, entry in prompt.items():
        kind, inputs, parts = entry["class_type"], small[key]["inputs"], ()
        if kind == "CheckpointLoaderSimple" and inputs["ckpt_name"] != paths.STARTER.name:
            name = inputs["ckpt_name"]
            models = Models.from_random_weights(
                "sdxl" if "xl" in name else "inpaint" if "inp" in name else "sd1"
            )
            clip = (
                models.clip if "xl" in name else call_function("inside.options:create_text_encoder")
            )
            parts = (models.model, clip, models.vae)
        elif kind in ("UNETLoader", "LoraLoaderModelOnly"):
            parts = (qwen.model,)
        elif kind == "CLIPLoader":
            parts = (call_function("inside.options:create_stub_text_encoder", qwen.model),)
        elif kind == "VAELoader":
            is_qwen = "qwen" in inputs["vae_name"]
            parts = (
                call_function("inside.options:with_subsampled_encoder", qwen.vae)
                if is_qwen
                else Models.from_random_weights("sd1").vae,
            )
        elif (
            kind == "FluxKontextMultiReferenceLatentMethod"
            and paths.get_host_directory() == paths.PINNED_HOST
        ):
            inputs["reference_latents_method"] = "index"  # it is older than the model
        elif kind == "VDCRestoreFullSize" and "UNETLoader" in str(prompt):
            # Random weights draw no edit, so the workflow continues from a grade of the original.
            inputs["edited"] = [
                call_function("inside.options:replace_with_grade").add_to(small) + key,
                0,
            ]
            stub = small.pop(inputs["edited"][0].removesuffix(key))
            stub["inputs"] |= {
                "input0": inputs["original"],
                "input1": entry["inputs"]["edited"],
            }
            small[inputs["edited"][0]] = stub
        elif kind == "VDCLearnCondition" and "model" in inputs:
            inputs["preset"] = "draft"
            inputs["settings"] = [
                create_node("VDCLearnSettings", **SHORT_TRAINING).add_to(small),
                0,
            ]
        elif kind == "VDCLearnCondition":
            settings = create_node("VDCLearnSettings", **SETTINGS | {"finish_steps": 1})
            inputs["settings"] = [settings.add_to(small), 0]
        elif kind == "VDCLoadCondition":
            inputs["condition_name"] = saved
        elif kind == "VDCEditFolder":
            inputs["save_in"] = uuid.uuid4().hex  # two templates learn the same edit
        elif kind == "VDCSamplePicture":
            size = {"width": 0, "height": SAMPLE_HEIGHT_PX, "crop": "disabled"}
            image = create_node(kind, **inputs)
            parts = (create_node("ImageScale", image=image, upscale_method="area", **size),)
        elif kind == "VDCInContextGrid":
            inputs["cell_size"] = 64
        elif kind == "KSampler":
            inputs["steps"] = 1
        for index, part in enumerate(parts):
            replacements[key, index] = [part.add_to(small), part.output]
            small.pop(key, None)
    for inputs in (entry["inputs"] for entry in small.values()):
        inputs.update(
            {k: replacements.get(tuple(v), v) for k, v in inputs.items() if isinstance(v, list)}
        )
    return small


def write_inputs(server):
    image = to_pil(samples.load_photo("coffee", 48, 64))
    image.putalpha(image.convert("L"))
    image.save(server.base_directory / "input" / "example.png")
    with av.open(server.base_directory / "input" / "video.mp4", "w") as video:
        stream = video.add_stream("libx264", 24, width=64, height=48)
        for frame in [av.VideoFrame.from_image(image.convert("RGB"))] * 3 + [None]:
            video.mux(stream.encode(frame))


def format_file_id(file):
    return f"{file.parent.name}/{file.stem}"


class TestInTheHostsOwnFrontend:
    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, server, grade):
        write_inputs(server)
        with browser.open_frontend(server) as page:
            page.evaluate("app.canvas.pause_rendering = true")  # it would take a core
            yield page

    @pytest.mark.parametrize("file", DISTINCT_FILES, ids=format_file_id)
    def test_template_matches_its_api_format_and_runs(self, server, page, grade, file):
        prompt = assert_matches_api_format(page, file)
        assert page.locator(".p-toast-message-warn, .p-toast-message-error").all_inner_texts() == []
        output_keys = [key for key, entry in prompt.items() if entry["class_type"] in OUTPUTS]
        small = with_small_models(prompt, grade.inputs["condition_name"])
        results = server.wait_for_outputs(browser.queue_prompt(page, small), output_keys)
        assert results
        assert all(result.get("images") or result["review"] for result in results)
        if "saved edit.json" in file.name:
            saved = Image.open(
                server.base_directory / "output" / results[0]["images"][0]["filename"]
            )
            assert saved.mode == "RGBA"
            assert saved.getextrema()[3][0] < 50


def test_comfyui_lists_each_template_with_a_note_a_thumbnail_and_download_links(server):
    files = sorted(TEMPLATES.glob("*.json"))
    listing = server.send_request("/workflow_templates")["visual-diffusion-conditioning"]
    assert sorted(listing) == [file.stem for file in files]
    assert len({file.with_suffix(".jpg").read_bytes() for file in files}) == len(files)
    for file in files:
        nodes = read_json(file)["nodes"]
        (note,) = (entry["widgets_values"][0] for entry in nodes if entry["type"] == "MarkdownNote")
        for loader in (entry for entry in nodes if "Loader" in entry["type"]):
            name = loader["widgets_values"][0]
            if name == paths.STARTER.name:  # it comes with the repository
                assert name in note
            else:
                assert name in [link["name"] for link in loader["properties"]["models"]]
    assert not [entry for entry in read_template(1)["nodes"] if "Loader" in entry["type"]]


def get_widget_values(number, kind):
    return [
        node["widgets_values"] for node in read_template(number)["nodes"] if node["type"] == kind
    ]


def test_prompt_model_template_shows_the_cell_size_that_is_used():
    ((cell_size, *_),) = get_widget_values("B", "VDCInContextGrid")
    with safetensors.safe_open(paths.STARTER_PROMPT, "pt") as file:
        assert cell_size == json.loads(file.metadata()["vdc_prompt"])["cell"]


def test_three_references_template_has_the_settings_of_its_loras_authors():
    ((_, _, step_count, *_),) = get_widget_values("C", "KSampler")
    prompts = [text for (text,) in get_widget_values("C", "TextEncodeQwenImageEditPlus")]
    assert step_count == 50
    assert prompts[1].startswith("泛黄")


def test_latent_template_compares_a_corrected_and_an_uncorrected_result():
    prompt = read_json(TEMPLATES / "api" / "6 Latent route.json")

    def get_source(entry, *input_names):
        for name in input_names:
            entry = prompt[entry["inputs"][name][0]]
        return entry["class_type"]

    (score,) = (entry for entry in prompt.values() if entry["class_type"] == "VDCScore")
    assert get_source(score, "image", "samples", "latent") == "VDCInversionCorrection"
    assert get_source(score, "reference", "samples", "latent") == "VAEEncode"
