"""Nodes that load and run a prompt model."""

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..vdc.host import directories
from ..vdc.host.images import to_channels_first
from ..vdc.host.prompting import PromptPipeline, encode_prompt, load_prompt_pipeline
from ..vdc.incontext.grid import GridLayout
from . import sockets


class LoadPromptModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCLoadPromptModel",
            display_name="Load Visual Prompt Model",
            category=sockets.GRID_CATEGORY,
            description="Loads an in-context model that train.py wrote.",
            inputs=[
                io.Combo.Input(
                    "model_name",
                    options=directories.PROMPT_MODELS.list_names(),
                    tooltip="A file in models/visual_prompts.",
                ),
                io.Combo.Input(
                    "image_encoder",
                    options=directories.IMAGE_ENCODERS.list_names(),
                    tooltip="The weights of the ViT that it was trained with, in "
                    "models/clip_vision. By default that is facebook/dinov2-small.",
                ),
            ],
            outputs=[
                sockets.PromptModel.Output(
                    display_name="prompt_model", tooltip="For Encode Visual Prompt."
                ),
                io.Float.Output(
                    display_name="cfg", tooltip="The guidance that suits it, for the sampler."
                ),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, model_name: str, **_: Any) -> tuple[int, int]:
        return directories.PROMPT_MODELS.get_fingerprint(model_name)

    @classmethod
    def execute(cls, model_name: str, image_encoder: str) -> io.NodeOutput:
        pipeline = load_prompt_pipeline(
            directories.PROMPT_MODELS.resolve_path(model_name),
            directories.IMAGE_ENCODERS.resolve_path(image_encoder),
        )
        return io.NodeOutput(pipeline, pipeline.model.config.guidance)


class EncodeVisualPrompt(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCEncodeVisualPrompt",
            display_name="Encode Visual Prompt",
            category=sockets.GRID_CATEGORY,
            description="Turns a grid into everything that a stock sampler needs to complete it.",
            inputs=[
                io.Model.Input("model", tooltip="The checkpoint that the prompt model adapts."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
                sockets.PromptModel.Input("prompt_model", tooltip="From Load Visual Prompt Model."),
                io.Image.Input("grid", tooltip="From Visual In-Context Grid."),
                sockets.create_layout_input(),
                io.Mask.Input(
                    "regions",
                    optional=True,
                    tooltip="Regions of interest in the examples: one mask, or one for each pair. "
                    "Its four largest components become boxes.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="Adapted to this grid."),
                io.Conditioning.Output(display_name="positive", tooltip="The visual prompt."),
                io.Conditioning.Output(display_name="negative", tooltip="No prompt, for guidance."),
                io.Latent.Output(tooltip="The grid, with only its target cell free to change."),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        vae: Any,
        prompt_model: PromptPipeline,
        grid: Tensor,
        layout: GridLayout,
        regions: Tensor | None = None,
    ) -> io.NodeOutput:
        grids = to_channels_first(grid)[:, :3]
        return io.NodeOutput(*encode_prompt(model, vae, prompt_model, layout, grids, regions))
