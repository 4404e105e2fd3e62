"""train.py, as users run it."""

import os
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from helpers import compute_relative_error

from devkit import incontext, paths, samples
from devkit.graph import Models, call_function, create_node
from devkit.server import WorkflowError, find_free_port
from vdc.data.pairing import PairPaths
from vdc.errors import VDCError
from vdc.incontext.cache import fill_cache, find_edits, list_cache_entries
from vdc.incontext.guidance import GUIDANCE_SCALES
from vdc.incontext.training import Schedule
from vdc.ops.conversion import to_pil
from vdc.ops.metrics import compute_psnr

STEP_COUNT = 8
KILL_AFTER_SAVE_SCRIPT = """
import os, pathlib, runpy, sys
sys.path.insert(0, str(pathlib.Path(sys.argv.pop(1)).parent))
from vdc.incontext.training import Trainer
save = Trainer.save_state
Trainer.save_state = lambda trainer: (save(trainer), os._exit(9))
runpy.run_module("train", run_name="__main__")
"""


@pytest.fixture(scope="module")
def directory(server, tiny_vae_models, tmp_path_factory):
    """Two edits, with a tiny random VAE and a tiny random ViT whose architecture is not DINOv2."""
    directory = tmp_path_factory.mktemp("träining set")
    for edit in ("grade", "blur"):
        for name in ("astronaut", "coffee", "chelsea"):
            before, after = samples.create_pair(edit, name, 70, 90)
            for side, image in {"before": before, "after": after, "mask": before > 0.7}.items():
                (directory / "edits" / edit / side).mkdir(parents=True, exist_ok=True)
                to_pil(image.float()).save(directory / "edits" / edit / side / f"{name}.png")
    (weights,) = server.fetch_values(call_function("comfy.sd:VAE.get_sd", tiny_vae_models.vae))
    safetensors.torch.save_file(
        {k: v.contiguous() for k, v in weights.items()}, directory / "vae.sft"
    )
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    transformers.ViTModel(transformers.ViTConfig(hidden_size=16, **sizes)).save_pretrained(
        directory / "vit"
    )
    return directory


def build_arguments(directory, name, *extra_arguments):
    files = {"checkpoint": paths.STARTER, "vae": directory / "vae.sft", "vit": directory / "vit"}
    sizes = {"cell": 64, "steps": STEP_COUNT, "batch": 2, "layers": 1, "width": 64, "rank": 2}
    options = files | sizes | {"out": directory / f"{name}.safetensors", "save-every": 2}
    options |= {"comfyui": paths.get_host_directory()}
    flags = [f"--{key}={value}" for key, value in options.items()]
    return [str(directory / "edits"), *flags, *extra_arguments]


def start_training(directory, name, *extra_arguments, launcher=()):
    arguments = build_arguments(directory, name, "--guidance=2.5", *extra_arguments)
    command = [sys.executable, *launcher, paths.PACK / "train.py", *arguments]
    environment = paths.build_environment() | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def train_in_server(server, arguments, **inputs):
    """Skips a new process's imports, which take longer than the training."""
    server.run_nodes(call_function("inside.grids:run_trainer", arguments=arguments, **inputs))


def wait_for_success(process):
    log = process.communicate(timeout=300)[1]
    assert process.returncode == 0, log
    return log


def load_weights(directory, name):
    return safetensors.torch.load_file(directory / f"{name}.safetensors")


def load_lora_up_weights(directory, name):
    """Return the LoRA's zero-initialized matrices, flattened and concatenated."""
    return torch.cat(
        [w.flatten().float() for k, w in load_weights(directory, name).items() if "_up" in k]
    )


@pytest.fixture(scope="module")
def reference_run(directory):
    assert f"{STEP_COUNT}/{STEP_COUNT}" in wait_for_success(start_training(directory, "reference"))
    return "reference"


def test_a_killed_run_resumes_exactly_and_no_other_run_does(server, directory, reference_run):
    process = start_training(directory, "killed", launcher=["-c", KILL_AFTER_SAVE_SCRIPT])
    assert process.communicate() and process.returncode == 9
    assert not (directory / "killed.safetensors").exists()
    with pytest.raises(WorkflowError, match="differs in seed"):
        train_in_server(server, build_arguments(directory, "killed", "--seed=1"))
    assert f" 0/{STEP_COUNT}" not in wait_for_success(start_training(directory, "killed"))
    torch.testing.assert_close(
        load_weights(directory, "killed"), load_weights(directory, reference_run), rtol=0, atol=0
    )


@pytest.mark.skipif(sys.platform != "linux", reason="torchrun's rendezvous differs elsewhere")
def test_two_processes_give_the_weights_of_one(directory, reference_run):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    wait_for_success(
        start_training(
            directory, "shared", launcher=[*launcher, f"--master-port={find_free_port()}"]
        )
    )
    assert (
        compute_relative_error(
            load_lora_up_weights(directory, "shared"),
            load_lora_up_weights(directory, reference_run),
        )
        < 0.02
    )


def test_the_nodes_run_the_trained_model(server, tiny_vae_models, pair, directory, reference_run):
    files = {
        "visual_prompts": f"{reference_run}.safetensors",
        "clip_vision": "vit/model.safetensors",
    }
    for kind, file in files.items():
        (server.base_directory / "models" / kind).mkdir(parents=True, exist_ok=True)
        shutil.copy(directory / file, server.base_directory / "models" / kind / "own.safetensors")
    prompt_model = create_node(
        "VDCLoadPromptModel", model_name="own.safetensors", image_encoder="own.safetensors"
    )
    result = incontext.complete_grid(
        tiny_vae_models, prompt_model, incontext.create_grid(*pair, pair[0], 64)
    )
    image, guidance = server.fetch_values(result, prompt_model[1])
    assert image.shape == (1, 64, 64, 3)
    assert guidance == 2.5


@pytest.mark.skipif(sys.platform != "linux", reason="torchrun's rendezvous differs elsewhere")
def test_a_batch_that_processes_cannot_divide_is_rejected_before_encoding(directory):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    process = start_training(
        directory, "odd", "--batch=3", launcher=[*launcher, f"--master-port={find_free_port()}"]
    )
    assert "make --batch a multiple of 2" in process.communicate()[1]
    assert not (directory / ".odd-training").exists()


@pytest.mark.parametrize("name", ["sd1", "sdxl"])
def test_a_unet_with_a_middle_block_trains_and_then_depends_on_its_prompt(
    server, pair, directory, name
):
    (model_directory := server.base_directory / "models" / "visual_prompts").mkdir(
        parents=True, exist_ok=True
    )
    (encoder_directory := server.base_directory / "models" / "clip_vision").mkdir(exist_ok=True)
    shutil.copy(directory / "vit" / "model.safetensors", encoder_directory / "small.safetensors")
    output_path = model_directory / f"{name}.safetensors"
    flags = (f"--out={output_path}", "--steps=3", "--batch=1", "--learning-rate=0.01")
    train_in_server(server, build_arguments(directory, name, *flags), random_model_name=name)
    prompt_model = create_node(
        "VDCLoadPromptModel", model_name=output_path.name, image_encoder="small.safetensors"
    )
    grid = incontext.create_grid(*pair, pair[0], 512, prompt_model=prompt_model)
    low_cfg, high_cfg = server.fetch_values(
        *(
            incontext.complete_grid(Models.from_random_weights(name), prompt_model, grid, cfg)
            for cfg in (1.0, 3.0)
        )
    )
    assert server.fetch_values(prompt_model[1])[0] in GUIDANCE_SCALES
    assert low_cfg.shape == (1, 64, 64, 3)
    assert 0 < (low_cfg - high_cfg).abs().max() <= 1
    value_projection_key = (
        "lora.diffusion_model.middle_block.1.transformer_blocks.0.attn2.to_v.lora_up.weight"
    )
    assert safetensors.torch.load_file(output_path)[value_projection_key].any()


def test_dataset_errors_name_the_file(directory, tmp_path):
    edits = shutil.copytree(directory / "edits", tmp_path / "edits")
    (edits / "blur" / "after" / "coffee.png").unlink()
    with pytest.raises(VDCError, match=r"blur.before.coffee\.png has no partner"):
        find_edits(edits)
    for file in edits.glob("blur/*/c*.png"):
        file.unlink()
    with pytest.raises(VDCError, match="blur has one pair"):
        find_edits(edits)


def test_cached_befores_are_color_transformed(directory, tmp_path):
    _, grade = find_edits(directory / "edits")
    entries = list_cache_entries(tmp_path, grade, "identity")
    assert sum(fill_cache(entries, 64, lambda images: {"pixels": images})) == len(grade)
    for entry in entries:
        assert (
            compute_psnr(*safetensors.torch.load_file(entry.path)["pixels"].float().split(1)) > 35
        )


def test_max_seconds_ends_training_early_and_writes_the_model(server, directory):
    flags = ("--max-seconds=1e-6", "--save-every=1", "--guidance=1")
    train_in_server(server, build_arguments(directory, "timed", *flags))
    assert torch.load(directory / ".timed-training" / "state.pt")["done"] == 1
    assert load_lora_up_weights(directory, "timed").any()


@pytest.mark.parametrize(("max_seconds", "speedup"), [(None, 1), (1e6, 1), (50, 2)])
def test_the_learning_rate_is_a_warm_up_and_a_cosine_over_the_shorter_limit(max_seconds, speedup):
    schedule = Schedule(100, 1, 0.1, 1, 0, max_seconds)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    reference = transformers.get_cosine_schedule_with_warmup(optimizer, 3, 100).lr_lambdas[0]
    for step in range(100 // speedup):
        progress = schedule.compute_progress(step, seconds=step)
        expected = 0.1 * reference(step * speedup)
        assert schedule.compute_learning_rate(progress) == pytest.approx(expected)


def test_the_training_state_keeps_its_released_keys(directory, reference_run):
    state = torch.load(directory / f".{reference_run}-training" / "state.pt")
    assert set(state) == {"identity", "done", "seconds", "learner", "optimiser"}
    assert set(state["identity"]) == {
        *("steps", "batch", "learning_rate", "most_examples", "seed", "max_seconds"),
        *("token_width", "context_width", "layers", "width", "boxes"),
        *("rank", "pairs or encoders", "start"),
    }
    network_keys = {key for key in load_weights(directory, reference_run) if "networks." in key}
    lora_keys = {f"lora.{side}.{index}" for side in ("downs", "ups") for index in range(27)}
    assert set(state["learner"]) == network_keys | lora_keys


def test_cache_file_names_are_those_of_release_0_3_0(tmp_path):
    paths_by_side = [tmp_path / "edit" / side / "a.png" for side in ("before", "after", "mask")]
    for path in paths_by_side:
        path.parent.mkdir(parents=True)
        path.write_bytes(b"content")
        os.utime(path, (1, 1))
    (entry,) = list_cache_entries(tmp_path, [PairPaths(*paths_by_side)], "encoders")
    assert entry.path.stem == "b29d1fc892bbe21a731cad46f6ad921e4b3e59c4"
