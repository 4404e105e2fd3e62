"""Condition and prompt model files of 0.3.0 and earlier keep their results and stored names.

stages-0.3.0/README.md describes the fixtures. Never regenerate them.
"""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F

from devkit.samples import change_exposure
from vdc.apply import apply_to_batch
from vdc.execution import ExecutionContext
from vdc.incontext.model_file import load_prompt_model, serialize_prompt_model
from vdc.planning import ApplyOptions
from vdc.serialization import condition as condition_format

FROZEN_DIRECTORY = Path(__file__).parent
CASES_DIRECTORY = FROZEN_DIRECTORY / "stages-0.3.0" / "cases"
MANIFEST = json.loads((CASES_DIRECTORY / "manifest.json").read_text("utf-8"))
CONDITION_NAMES = list(MANIFEST["conditions"])
MATCH_CASES = [case for case in MANIFEST["cases"] if case["options"].get("match", "off") != "off"]
PINNED_CASES = [case for case in MANIFEST["cases"] if case not in MATCH_CASES]
FORMAT_1_CONDITION = "release-0.1.0"
ONE_LEVEL = 1 / 255
STEERING_TILE_PX = 512

STAGE_KINDS = {
    *("metering", "look", "kernel", "detail", "first network"),
    *("steering", "grey", "grain", "overlay"),
}
TERM_SHAPE_KEYS = {
    "clarity": {"radius"},
    "colour clarity": {"radius"},
    "recovery": {"radius", "edge"},
    "glow": {"radius"},
    "halation": {"radius"},
    "even light": {"radius"},
    "division": {"radius"},
    "vignette": {"down", "across", "circular", "square"},
    "gradient": {"angle", "circular"},
    "tinted vignette": {"down", "across", "circular", "square"},
    "tinted gradient": {"angle", "circular"},
    "patches": set(),
}
# Key prefix in format 1 -> key prefix in format 3. The first match applies.
FORMAT_1_KEY_MAP = {
    "finish.colour.change": "stages.0.table",
    "finish.kernel.": "stages.1.",
    "finish.network.paper": "stages.2.sheet",
    "finish.network.": "stages.2.",
    "finish.blend.": "stages.3.blend.",
    "contexts": "stages.3.contexts",
    "null_context": "stages.3.null_context",
    "thumbnail": "thumbnail",
}
# A prompt model's keys other than `lora.*`, with N for a layer index.
PROMPT_KEYS = {
    *("null_context", "networks.known.weight"),
    *("networks.encoder.null", "networks.encoder.position"),
    *(
        f"networks.encoder.{prefix}{parameter}"
        for prefix in (
            *("box.N.", "pair.", "query.", "layers.N."),
            *("layers.N.linear1.", "layers.N.linear2.", "layers.N.norm1.", "layers.N.norm2."),
            *("layers.N.self_attn.in_proj_", "layers.N.self_attn.out_proj."),
        )
        for parameter in ("weight", "bias")
    ),
}


class AnalyticCodec:
    """A linear codec: 4 latent channels (RGB and their mean) at half resolution."""

    def encode(self, pixels):
        return F.avg_pool2d(torch.cat([pixels, pixels.mean(1, keepdim=True)], 1), 2) * 2 - 1

    def decode(self, latent):
        return F.interpolate((0.75 * latent[:, :3] + 0.25 * latent[:, 3:] + 1) / 2, scale_factor=2)

    def render_preview(self, latent):
        return None


def run_with_analytic_model(stage, longer_side_px, run):
    """Call `run` with a closed-form model that depends on the context and the null prompt."""
    null_context, null_extras = stage.origin.null.context, stage.origin.null.extras
    offset = sum(0.7 * extra.float().mean() for extra in null_extras.values())

    def predict_clean_latent(latent, noise_level, context):
        bias = context[:, :4].mean(0).tanh()[:, None, None]
        prior = 0.8 * torch.tanh(2 * F.avg_pool2d(latent, 3, 1, 1) + offset) + 0.3 * bias
        return latent.lerp(prior, noise_level**2 / (noise_level**2 + 0.25))

    def denoise(latent, noise_level, contexts):
        return [
            predict_clean_latent(latent, noise_level, null_context if context is None else context)
            for context in contexts
        ]

    model = SimpleNamespace(denoise=denoise, codec=AnalyticCodec(), device=torch.device("cpu"))
    return run(model, STEERING_TILE_PX)


def apply_case(edit, case, stops=0.0):
    """Return the (1, 3, height, width) result of `case`, at the size of its stored input."""
    scale = case.get("scale", 1)
    image = safetensors.torch.load_file(CASES_DIRECTORY / "inputs.safetensors")[case["input"]]
    image = image.float().repeat_interleave(scale, 2).repeat_interleave(scale, 3)
    image = change_exposure(image, stops) if stops else image
    context = ExecutionContext(run_with_model=run_with_analytic_model)
    with torch.no_grad():
        result = apply_to_batch(edit, image, None, ApplyOptions(**case["options"]), context)
    return result[..., ::scale, ::scale]


def read_file(path, settings_key="vdc"):
    """Return the JSON settings and the tensors of `path`, without using the project's reader."""
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()[settings_key]), safetensors.torch.load_file(path)


def assert_equal_by_key(actual, expected):
    assert sorted(actual) == sorted(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def map_format_1_key(key):
    prefix = next(prefix for prefix in FORMAT_1_KEY_MAP if key.startswith(prefix))
    return FORMAT_1_KEY_MAP[prefix] + key.removeprefix(prefix)


def resave_condition(path, directory):
    """Load `path`, save it in `directory`, and return the saved settings and tensors."""
    saved_path = directory / "saved.safetensors"
    saved_path.write_bytes(condition_format.serialize_edit(condition_format.load_condition(path)))
    return read_file(saved_path)


@pytest.fixture(scope="module")
def condition_paths(tmp_path_factory):
    """Path by condition name. An entry with `metadata` reuses the tensors of its `file`."""
    directory, paths = tmp_path_factory.mktemp("conditions"), {}
    for name, entry in MANIFEST["conditions"].items():
        paths[name] = CASES_DIRECTORY / entry["file"]
        if "metadata" in entry:
            tensors = safetensors.torch.load_file(paths[name])
            paths[name] = directory / f"{name}.safetensors"
            safetensors.torch.save_file(tensors, paths[name], entry["metadata"])
    return paths


@pytest.fixture(scope="module")
def stored_stages(condition_paths):
    """The JSON of every stage in a format 2 or 3 condition that has a case."""
    names = {case["condition"] for case in MANIFEST["cases"]} - {FORMAT_1_CONDITION}
    return [stage for name in names for stage in read_file(condition_paths[name])[0]["stages"]]


@pytest.mark.parametrize("case", PINNED_CASES, ids=lambda case: case["expected"])
def test_result_is_within_one_level_at_every_pixel(case, condition_paths):
    actual = apply_case(condition_format.load_condition(condition_paths[case["condition"]]), case)
    results = safetensors.torch.load_file(CASES_DIRECTORY / "expected.safetensors")
    torch.testing.assert_close(actual, results[case["expected"]].float(), rtol=0, atol=ONE_LEVEL)


@pytest.mark.parametrize("case", MATCH_CASES, ids=lambda case: case["expected"])
def test_match_without_patches_corrects_only_a_clear_underexposure(case, condition_paths):
    edit = condition_format.load_condition(condition_paths[case["condition"]])
    unmatched_case = case | {"options": case["options"] | {"match": "off"}}
    correct = apply_case(edit, unmatched_case, stops=1.5)  # the stored input is dim
    torch.testing.assert_close(apply_case(edit, case, stops=1.5), correct, rtol=0, atol=ONE_LEVEL)
    matched_error, unmatched_error = (
        (apply_case(edit, each, stops=-1.0) - correct).abs().mean()
        for each in (case, unmatched_case)
    )
    assert matched_error <= unmatched_error + 1e-6
    if case["condition"] != "stack":  # whose own normalization leaves no fault
        assert matched_error < unmatched_error / 2


@pytest.mark.parametrize("name", [name for name in CONDITION_NAMES if name != FORMAT_1_CONDITION])
def test_resaving_keeps_settings_and_tensors_by_key(name, condition_paths, tmp_path):
    expected_settings, expected_tensors = read_file(condition_paths[name])
    settings, tensors = resave_condition(condition_paths[name], tmp_path)
    assert settings == expected_settings
    assert_equal_by_key(tensors, expected_tensors)


def test_resaving_format_1_maps_every_key(condition_paths, tmp_path):
    old_settings, old_tensors = read_file(condition_paths[FORMAT_1_CONDITION])
    settings, tensors = resave_condition(condition_paths[FORMAT_1_CONDITION], tmp_path)
    assert_equal_by_key(tensors, {map_format_1_key(k): v for k, v in old_tensors.items()})
    steering = {key: old_settings[key] for key in ("family", "levels", "scale", "short_inversion")}
    steering |= {"layers": "", "refinements": 0, "use": "blended", "spans": 3}
    assert settings["stages"] == [
        {"kind": "look", "settings": {"terms": [], "white": 1.0, "clips": "always"}},
        {"kind": "kernel", "settings": {}},
        {"kind": "first network", "settings": {}},
        {"kind": "steering", "settings": steering},
    ]


@pytest.mark.parametrize(
    ("release", "migrated_fields"),
    [
        ("0.1.0", {"zero_terminal_snr": False, "colours_first": False}),
        ("0.2.0", {"colours_first": False}),
        ("0.3.0", {}),
    ],
)
def test_resaving_a_prompt_model_keeps_fields_and_tensors_by_key(
    release, migrated_fields, tmp_path
):
    path, saved_path = FROZEN_DIRECTORY / release / "prompt.safetensors", tmp_path / "saved"
    saved_path.write_bytes(serialize_prompt_model(load_prompt_model(path)))
    expected_settings, expected_tensors = read_file(path, "vdc_prompt")
    settings, tensors = read_file(saved_path, "vdc_prompt")
    assert settings == expected_settings | migrated_fields
    assert_equal_by_key(tensors, expected_tensors)
    assert set(settings) == {
        *("base", "encoder", "vit_name", "vit", "cell", "guidance"),
        *("zero_terminal_snr", "colours_first"),
    }
    assert set(settings["base"]) == {"name", "family", "shape", "latent_channels", "first_width"}
    assert set(settings["encoder"]) == {"token_width", "context_width", "layers", "width", "boxes"}
    lora_keys = {key for key in tensors if key.startswith("lora.diffusion_model.")}
    assert {key.split(".")[-2] for key in lora_keys} == {"lora_down", "lora_up"}
    assert {re.sub(r"\.\d+\.", ".N.", key) for key in tensors.keys() - lora_keys} == PROMPT_KEYS


def test_fixtures_cover_every_stage_kind(stored_stages):
    assert {stage["kind"] for stage in stored_stages} == STAGE_KINDS


@pytest.mark.parametrize("late", [False, True], ids=["pre-LUT", "post-LUT"])
def test_fixtures_cover_every_look_term_and_shape_key(late, stored_stages):
    terms = [term for stage in stored_stages for term in stage["settings"].get("terms", [])]
    assert {t["name"]: set(t["shape"]) for t in terms if t["late"] == late} == TERM_SHAPE_KEYS


@pytest.mark.parametrize(
    ("kind", "setting", "expected"),
    [
        ("look", "clips", {"always", "unless the picture goes beyond", "never"}),
        ("detail", "effect", {"cleaned", "sharpened", "changed"}),
        ("overlay", "removes", {False, True}),
        ("steering", "use", {"alone", "blended", "unused"}),
        ("steering", "short_inversion", {False, True}),
    ],
)
def test_fixtures_cover_every_enumerated_value(kind, setting, expected, stored_stages):
    assert {s["settings"][setting] for s in stored_stages if s["kind"] == kind} == expected
