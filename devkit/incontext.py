"""Builds the workflow of a prompt model."""

from pathlib import Path

from . import paths
from .graph import Models, Node, create_node

CELL_PX = 128
SAMPLING_STEPS = 4


def create_grid(
    before: Node, after: Node, image: Node, cell_size: int = CELL_PX, **inputs: object
) -> Node:
    settings = {"cell_size": cell_size, "gutter": 0, "target": "query"} | inputs
    return create_node("VDCInContextGrid", before=before, after=after, image=image, **settings)


def load_prompt_model(path: Path = paths.STARTER_PROMPT) -> Node:
    return create_node("VDCLoadPromptModel", model_name=path.name, image_encoder=paths.VIT.name)


def encode_prompt(models: Models, prompt_model: Node, grid: Node, **regions: Node) -> Node:
    inputs = {"model": models.model, "vae": models.vae, "prompt_model": prompt_model}
    return create_node("VDCEncodeVisualPrompt", **inputs, grid=grid, layout=grid[2], **regions)


def complete_grid(
    models: Models,
    prompt_model: Node,
    grid: Node,
    cfg: float | None = None,
    seed: int = 0,
    **regions: Node,
) -> Node:
    """Return the node of the edited images. `cfg` defaults to the prompt model's own."""
    inputs = encode_prompt(models, prompt_model, grid, **regions)
    cfg_input = cfg or prompt_model[1]
    samples = create_sampler(inputs, inputs[1], inputs[2], inputs[3], cfg_input, seed=seed)
    return create_node("VDCDecodeGridResult", layout=grid[2], samples=samples, vae=models.vae)


def create_sampler(
    model: Node,
    positive: Node,
    negative: Node,
    latent: Node,
    cfg: float | Node,
    steps: int = SAMPLING_STEPS,
    seed: int = 0,
) -> Node:
    inputs = {"model": model, "positive": positive, "negative": negative, "latent_image": latent}
    settings = {"seed": seed, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    return create_node("KSampler", **inputs, **settings, steps=steps, cfg=cfg)
