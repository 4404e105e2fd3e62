"""One training run, from a directory of edits to a prompt model file, with train.py's options."""

import hashlib
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from ..data.pairing import PairPaths
from ..errors import VDCError
from ..seeding import fork_rng
from ..serialization.atomic import replace_file
from . import cache, vit
from .encoder import EncoderConfig
from .guidance import count_validation_edits, select_guidance
from .lora import LoRA
from .model import PromptModel, PromptModelConfig, PromptNetworks
from .model_file import load_prompt_model, serialize_prompt_model
from .stored_keys import ENCODER_KEYS, SCHEDULE_KEYS, store_fields
from .training import Schedule, Trainer, TrainingModule


def train_prompt_model(checkpoint: Any, edits: list[list[PairPaths]], options: Namespace) -> None:
    """`checkpoint` is a `vdc.host.training_checkpoint.TrainingCheckpoint`."""
    import transformers  # slow to import

    image_encoder = transformers.AutoModel.from_pretrained(options.vit).float()
    config = _build_config(checkpoint, image_encoder, options)
    initial_model = _load_initial_model(options, config)
    cached_edits = _encode_edits(checkpoint, image_encoder.to(checkpoint.device), edits, options)
    del image_encoder
    checkpoint.prepare_for_training()
    with fork_rng(options.seed):
        networks, lora = PromptNetworks(config), LoRA(checkpoint.network, options.rank)
    if initial_model is not None:
        networks.load_state_dict(initial_model.networks.state_dict())
        lora.load_stored_tensors(initial_model.lora)
    module = TrainingModule(networks, lora, checkpoint.predict_velocity, checkpoint.sigmas)
    train_count = len(edits) - (0 if options.guidance else count_validation_edits(len(edits)))
    trainer = _build_trainer(module.to(checkpoint.device), config, cached_edits, options)
    is_main_process = not dist.is_initialized() or dist.get_rank() == 0
    losses = trainer.run_steps(cached_edits[:train_count], options.workers)
    with tqdm(
        losses, "Training", options.steps, initial=trainer.step, disable=not is_main_process
    ) as progress_bar:
        for loss in progress_bar:
            progress_bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
            if is_main_process and trainer.step % options.save_every == 0:
                trainer.save_state()
    if is_main_process:
        validation_edits = cached_edits[train_count:] or cached_edits
        config = replace(
            config, guidance=options.guidance or select_guidance(module, validation_edits)
        )
        model = PromptModel(config, networks, lora.get_stored_tensors(), checkpoint.null)
        replace_file(options.out, serialize_prompt_model(model))
        print(  # noqa: T201
            f"Wrote {options.out}, with cfg {config.guidance}. "
            f"You can delete {options.work_directory}."
        )


def _build_config(checkpoint: Any, image_encoder: Any, options: Namespace) -> PromptModelConfig:
    encoder_config = EncoderConfig(
        token_width=image_encoder.config.hidden_size + vit.PIXEL_FEATURE_COUNT,
        context_width=checkpoint.null.context.shape[-1],
        layer_count=options.layers,
        hidden_width=options.width,
        uses_boxes=options.boxes,
    )
    vit_name = Path(options.vit).name if Path(options.vit).exists() else options.vit
    vit_config = vit.sanitize_config(image_encoder.config.to_dict())
    return PromptModelConfig(checkpoint.base, encoder_config, vit_name, vit_config, options.cell)


def _build_trainer(
    module: TrainingModule,
    config: PromptModelConfig,
    cached_edits: list[list[Path]],
    options: Namespace,
) -> Trainer:
    schedule = Schedule(
        step_count=options.steps,
        batch_size=options.batch,
        learning_rate=options.learning_rate,
        max_example_count=options.examples,
        seed=options.seed,
        max_seconds=options.max_seconds,
    )
    file_names = repr([[path.name for path in edit] for edit in cached_edits])
    run_settings = {
        **store_fields(schedule, SCHEDULE_KEYS),
        **store_fields(config.encoder, ENCODER_KEYS),
        "rank": options.rank,
        "pairs or encoders": hashlib.sha1(file_names.encode()).hexdigest(),
        "start": str(options.start_from),
    }
    return Trainer(module, schedule, options.work_directory / "state.pt", run_settings)


def _load_initial_model(options: Namespace, expected: PromptModelConfig) -> PromptModel | None:
    """Load --start-from, and require that its shapes match `expected` and --rank."""
    if options.start_from is None:
        return None
    model = load_prompt_model(options.start_from)
    base, encoder = model.config.base, model.config.encoder
    rank = max(len(weight) for key, weight in model.lora.items() if "lora_down" in key)
    expected_shapes = (expected.base.layer_digest, expected.encoder, options.rank)
    if (base.layer_digest, encoder, rank) != expected_shapes:
        raise VDCError(
            f"--start-from {options.start_from.name} was trained on {base.name} and "
            f"{model.config.vit_name}, with --layers {encoder.layer_count} --width "
            f"{encoder.hidden_width} --rank {rank} --{'' if encoder.uses_boxes else 'no-'}boxes: "
            "use the same values."
        )
    return model


def _encode_edits(
    checkpoint: Any, image_encoder: Any, edits: list[list[PairPaths]], options: Namespace
) -> list[list[Path]]:
    """Return each edit's cache files. The processes of a machine share one cache and its work."""
    encoder_key = repr((options.cell, options.vit, options.checkpoint.name, str(options.vae)))
    cache_directory = options.work_directory / "pairs"
    entries = [cache.list_cache_entries(cache_directory, edit, encoder_key) for edit in edits]
    local_rank = dist.get_node_local_rank(0)
    shard = entries[local_rank :: _count_local_processes(local_rank)]
    shard_entries = [entry for edit in shard for entry in edit]

    @torch.no_grad()
    def encode_images(images: Tensor) -> dict[str, Tensor]:
        tokens = vit.compute_image_tokens(image_encoder, images.to(checkpoint.device))
        return {"latents": checkpoint.encode_images(images), "tokens": tokens}

    with tqdm(
        desc="Encoding", total=len(shard_entries), unit="pair", disable=local_rank > 0
    ) as progress_bar:
        for count in cache.fill_cache(shard_entries, options.cell, encode_images, options.workers):
            progress_bar.update(count)
    if dist.is_initialized():
        dist.barrier()
    return [[entry.path for entry in edit] for edit in entries]


def _count_local_processes(local_rank: int) -> int:
    """Return the number of processes per machine, which torchrun keeps equal."""
    if not dist.is_initialized():
        return 1 + local_rank
    local_ranks = [0] * dist.get_world_size()
    dist.all_gather_object(local_ranks, local_rank)
    return 1 + max(local_ranks)
