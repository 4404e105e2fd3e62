"""The in-context grid, for any inpainting model."""

from typing import Any, get_args

from comfy_api.latest import io
from torch import Tensor

from ..vdc.host.images import split_batches, to_channels_first
from ..vdc.host.prompting import decode_target
from ..vdc.host.unet import patch_grid_attention
from ..vdc.incontext import grid
from . import sockets


class InContextGrid(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCInContextGrid",
            display_name="Visual In-Context Grid",
            category=sockets.GRID_CATEGORY,
            description="Lays out example pairs above an image and an empty cell to inpaint.",
            inputs=[
                io.Image.Input("before", tooltip="One to eight images before the edit."),
                io.Image.Input("after", tooltip="The same images after the edit, in order."),
                io.Image.Input("image", tooltip="The images to edit. Each gets its own grid."),
                io.Int.Input(
                    "cell_size",
                    default=256,
                    min=grid.CELL_MULTIPLE_PX,
                    max=2048,
                    step=grid.CELL_MULTIPLE_PX,
                    tooltip="A cell has the image's shape and the area of a square of this side. "
                    "256 suits SD 1.5; 512 suits SDXL and Flux. Ignored if prompt_model is "
                    "connected.",
                ),
                io.Int.Input(
                    "gutter",
                    default=0,
                    min=0,
                    max=32,
                    step=2,
                    tooltip="Pixels of white between cells. Analogist uses 2.",
                ),
                io.Combo.Input(
                    "target",
                    options=list(get_args(grid.TargetFill)),
                    tooltip="What the cell to inpaint starts as: the image, or blank.",
                ),
                sockets.PromptModel.Input(
                    "prompt_model",
                    optional=True,
                    tooltip="With one, cells have the size that it was trained on.",
                ),
            ],
            outputs=[
                io.Image.Output(
                    display_name="grid", tooltip="The grids to inpaint.", is_output_list=True
                ),
                io.Mask.Output(
                    display_name="mask", tooltip="The cell to inpaint.", is_output_list=True
                ),
                sockets.GridLayout.Output(
                    display_name="layout",
                    tooltip="Where each image is located.",
                    is_output_list=True,
                ),
            ],
            is_input_list=True,
            **sockets.get_search_aliases("analogy", "example", "before after", "imagebrush"),
        )

    @classmethod
    def execute(
        cls, before: list[Tensor], after: list[Tensor], image: list[Tensor], **lists: list[Any]
    ) -> io.NodeOutput:
        befores, afters = split_batches(before), split_batches(after)
        inputs = sockets.unwrap_lists(lists)
        pipeline = inputs.get("prompt_model")
        cell_px = pipeline.model.config.cell_px if pipeline else inputs["cell_size"]
        border_px = (inputs["gutter"] + 1) // 2
        outputs = [
            grid.build_grids(befores, afters, queries[:, :3], cell_px, border_px, inputs["target"])
            for queries in map(to_channels_first, image)
        ]
        grids, masks, layouts = map(list, zip(*outputs, strict=True))
        return io.NodeOutput([batch.movedim(1, -1) for batch in grids], masks, layouts)


class GridResult(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCGridResult",
            display_name="Extract Grid Result",
            category=sockets.GRID_CATEGORY,
            description="Cuts the inpainted cell out of a grid, at the image's size and framing.",
            inputs=[
                sockets.create_layout_input(),
                io.Image.Input("image", tooltip="The inpainted grids."),
            ],
            outputs=[io.Image.Output(tooltip="The edited images.")],
        )

    @classmethod
    def execute(cls, layout: grid.GridLayout, image: Tensor) -> io.NodeOutput:
        return io.NodeOutput(grid.extract_target(layout, to_channels_first(image)).movedim(1, -1))


class DecodeGridResult(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCDecodeGridResult",
            display_name="Decode Grid Result",
            category=sockets.GRID_CATEGORY,
            description="Decodes the inpainted cell alone, so that the others cannot tint it. "
            "Use it after Encode Visual Prompt.",
            inputs=[
                sockets.create_layout_input(),
                io.Latent.Input("samples", tooltip="The sampler's result."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
            ],
            outputs=[io.Image.Output(tooltip="The edited images.")],
        )

    @classmethod
    def execute(
        cls, layout: grid.GridLayout, samples: dict[str, Tensor], vae: Any
    ) -> io.NodeOutput:
        return io.NodeOutput(decode_target(vae, layout, samples["samples"]).movedim(1, -1))


class GridAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def create_block_input(name: str, default: float) -> io.Input:
            tooltip = f"The {name} guided block, from 0 at the UNet's input to 1 at its output."
            return io.Float.Input(
                f"{name}_block", default=default, min=0.0, max=1.0, step=0.01, tooltip=tooltip
            )

        return io.Schema(
            node_id="VDCGridAttention",
            display_name="Guide Grid Attention",
            category=sockets.GRID_CATEGORY,
            description="Makes the target cell attend to the after where the image attends to the "
            "before, as in Analogist. For SD 1.x, SD 2.x and SDXL.",
            inputs=[
                io.Model.Input("model", tooltip="An inpainting checkpoint works best."),
                sockets.create_layout_input(),
                io.Float.Input(
                    "gain",
                    default=1.3,
                    min=0.0,
                    max=3.0,
                    step=0.05,
                    tooltip="Multiplies the copied scores. Higher follows the example more.",
                ),
                create_block_input("first", 0.19),
                create_block_input("last", 0.69),
                io.Boolean.Input(
                    "prompt_target_only",
                    default=True,
                    tooltip="Whether only the target cell attends to the text prompt.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="For any sampler.")],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        layout: grid.GridLayout,
        gain: float,
        first_block: float,
        last_block: float,
        prompt_target_only: bool,
    ) -> io.NodeOutput:
        depth_range = (first_block, last_block)
        return io.NodeOutput(
            patch_grid_attention(model, layout, gain, depth_range, prompt_target_only)
        )
