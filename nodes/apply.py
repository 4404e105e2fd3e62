"""Applying an edit to images, stacking two edits, and scoring a result."""

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..vdc.edit import Edit, stack_edits
from ..vdc.host.editing import ModelInputs, apply_to_images
from ..vdc.host.encoder import get_encoder_fingerprint
from ..vdc.host.images import to_channels_first
from ..vdc.host.progress import NodeProgress
from ..vdc.ops.metrics import score_images
from ..vdc.planning import ApplyOptions, list_active_steering
from ..vdc.reporting.descriptions import describe_stack
from ..vdc.stages.matching.target import prepare_reference
from . import sockets


class ApplyNode(io.ComfyNode):
    """A node with the lazy model inputs and the apply option inputs of `sockets`."""

    @classmethod
    def parse_options(cls, inputs: dict[str, Any], reference: Tensor | None = None) -> ApplyOptions:
        """`reference` is (1, 3 or 4, height, width)."""
        names = ("strength", "stages", "inversion_correction", "match")
        return ApplyOptions(
            **{name: inputs[name] for name in names if name in inputs},
            reference=None if reference is None else prepare_reference(reference),
        )

    @classmethod
    def check_lazy_status(cls, condition: Edit, **inputs: Any) -> list[str]:
        needs_model = bool(list_active_steering(condition, cls.parse_options(inputs)))
        return [name for name in ("model", "vae") if needs_model and name in inputs]


class ApplyEdit(ApplyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCApplyEdit",
            display_name="Apply Visual Edit",
            category=sockets.CATEGORY,
            description="Applies a learned edit at full size, with every pixel left in place.",
            inputs=[
                sockets.create_condition_input(),
                io.Image.Input("image", tooltip="Images of any size. Alpha is kept."),
                sockets.create_strength_input(),
                *sockets.create_lazy_model_inputs(),
                io.Mask.Input(
                    "mask", optional=True, tooltip="Where to edit. The rest stays bit for bit."
                ),
                *sockets.create_apply_option_inputs(),
                io.Mask.Input(
                    "region",
                    optional=True,
                    tooltip="Replaces the region that the edit would find, such as the sky.",
                ),
                io.Image.Input(
                    "reference",
                    optional=True,
                    tooltip="One unedited frame to match the images to, in place of the example. "
                    "With match off, it matches exposure and white balance.",
                ),
            ],
            outputs=[
                io.Image.Output(tooltip="The edited images, at the same size."),
                io.Mask.Output(
                    display_name="region",
                    tooltip="The region that was used; black if the edit has none.",
                ),
            ],
            hidden=[io.Hidden.unique_id],
            **sockets.get_search_aliases(
                "style", "color grade", "colour grade", "preset", "look", "filter"
            ),
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        return get_encoder_fingerprint()

    @classmethod
    def execute(cls, condition: Edit, image: Tensor, **inputs: Any) -> io.NodeOutput:
        reference = inputs.get("reference")
        reference = None if reference is None else to_channels_first(reference)
        options = cls.parse_options(inputs, reference)
        model_inputs = ModelInputs(inputs.get("model"), inputs.get("vae"))
        progress = NodeProgress(cls.hidden.unique_id)
        results, region, warnings = apply_to_images(
            model_inputs,
            condition,
            options,
            image,
            inputs.get("mask"),
            progress,
            inputs.get("region"),
        )
        return io.NodeOutput(results, region, ui=sockets.build_ui_output(warnings))


class StackEdits(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCStackEdits",
            display_name="Stack Visual Edits",
            category=sockets.CATEGORY,
            description="Joins two edits into one, to save, apply or export like any other.",
            inputs=[
                sockets.VisualCondition.Input("first", tooltip="The edit that is made first."),
                sockets.VisualCondition.Input("second", tooltip="The edit of its result."),
            ],
            outputs=[
                sockets.VisualCondition.Output(display_name="condition", tooltip="Both edits.")
            ],
            **sockets.get_search_aliases("combine", "chain", "merge edits"),
        )

    @classmethod
    def execute(cls, first: Edit, second: Edit) -> io.NodeOutput:
        stack = stack_edits(first, second, describe_stack(first, second))
        return io.NodeOutput(stack, ui=sockets.build_ui_output([stack.summary]))


class Score(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCScore",
            display_name="Score Visual Edit",
            category=sockets.CATEGORY,
            description="Compares images with their references.",
            inputs=[
                io.Image.Input("image", tooltip="The images to score."),
                io.Image.Input("reference", tooltip="The expected result: one, or one for each."),
            ],
            outputs=[
                io.Float.Output(
                    display_name="psnr", tooltip="Mean PSNR in dB; 100 for equal images."
                ),
                io.Float.Output(display_name="ssim", tooltip="Mean SSIM; 1 for equal images."),
                io.Image.Output(
                    display_name="difference", tooltip="The absolute difference, times four."
                ),
            ],
            is_output_node=True,
            **sockets.get_search_aliases("psnr", "ssim", "compare images", "metrics"),
        )

    @classmethod
    def execute(cls, image: Tensor, reference: Tensor) -> io.NodeOutput:
        result = score_images(to_channels_first(image)[:, :3], to_channels_first(reference)[:, :3])
        text = f"PSNR {result.psnr:.2f} dB, SSIM {result.ssim:.4f}"
        difference = result.difference.movedim(1, -1)
        return io.NodeOutput(
            result.psnr, result.ssim, difference, ui=sockets.build_ui_output([text])
        )
