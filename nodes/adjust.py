"""Adjusting an edit, and comparing several."""

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..vdc.adjustment.adjust import apply_amounts
from ..vdc.adjustment.amounts import MAX_EXPOSURE_STOPS, MAX_WARMTH, PARTS, Amounts, Part
from ..vdc.comparison.sheet import draw_contact_sheet
from ..vdc.edit import Edit
from ..vdc.host.editing import ModelInputs
from ..vdc.host.encoder import get_encoder_fingerprint
from ..vdc.host.images import split_batches
from ..vdc.host.progress import NodeProgress
from ..vdc.stages.mix.stage import MAX_AMOUNT
from . import sockets

PART_TOOLTIPS: dict[Part, str] = {
    "colour": "The change of hue and saturation, black and white included.",
    "tone": "The change of brightness and contrast.",
    "vignette": "Vignettes, graduated filters and other light at fixed positions.",
    "local_contrast": "Clarity, shadow and highlight detail, and evened-out light.",
    "glow": "Glow and halation.",
    "detail": "Sharpening, softening, denoising and blur.",
    "grain": "Film grain.",
    "overlay": "A logo, signature or border, or a watermark's removal.",
    "regions": "How differently the sky, subject or other region is treated.",
}
# Fixed inputs, so that a workflow also opens on a ComfyUI without Autogrow.
EXTRA_CONDITION_NAMES = [f"condition_{number}" for number in range(2, 7)]
DEFAULT_CELL_PX = 512


class AdjustEdit(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def create_amount_input(part: Part) -> io.Input:
            tooltip = f"{PART_TOOLTIPS[part]} 0 removes it, and 2 doubles it."
            return io.Float.Input(
                part, default=1.0, min=0.0, max=MAX_AMOUNT, step=0.05, tooltip=tooltip
            )

        def create_offset_input(name: str, limit: float, tooltip: str) -> io.Input:
            return io.Float.Input(
                name, default=0.0, min=-limit, max=limit, step=0.05, tooltip=tooltip
            )

        return io.Schema(
            node_id="VDCAdjustEdit",
            display_name="Adjust Visual Edit",
            category=sockets.CATEGORY,
            description="Scales each part of an edit. At its defaults, it changes nothing.",
            inputs=[
                sockets.create_condition_input(),
                *map(create_amount_input, PARTS),
                create_offset_input("exposure", MAX_EXPOSURE_STOPS, "Added to the edit, in stops."),
                create_offset_input("warmth", MAX_WARMTH, "Added to the edit. Below 0 is cooler."),
            ],
            outputs=[
                sockets.VisualCondition.Output(
                    display_name="condition", tooltip="To apply, save or export like any edit."
                )
            ],
            **sockets.get_search_aliases("tweak", "amount", "vignette", "exposure", "warmth"),
        )

    @classmethod
    def execute(cls, condition: Edit, **amounts: float) -> io.NodeOutput:
        adjustment = apply_amounts(condition, Amounts(**amounts))
        edit = adjustment.edit
        summary = (
            "Unchanged: every amount is at its default." if edit is condition else edit.summary
        )
        return io.NodeOutput(edit, ui=sockets.build_ui_output([*adjustment.warnings, summary]))


class CompareEdits(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCCompareEdits",
            display_name="Compare Visual Edits",
            category=sockets.CATEGORY,
            description="Draws a labelled contact sheet of several edits on several images.",
            inputs=[
                io.Image.Input("image", tooltip="One row for each image of a batch or a list."),
                sockets.create_condition_input(),
                *(
                    sockets.VisualCondition.Input(name, optional=True, tooltip="Another edit.")
                    for name in EXTRA_CONDITION_NAMES
                ),
                io.Int.Input(
                    "cell_size",
                    default=DEFAULT_CELL_PX,
                    min=128,
                    max=2048,
                    step=32,
                    optional=True,
                    tooltip="The longer side of each image on the sheet, in pixels.",
                ),
            ],
            outputs=[io.Image.Output(tooltip="The contact sheet.")],
            hidden=[io.Hidden.unique_id],
            is_input_list=True,
            is_output_node=True,
            **sockets.get_search_aliases("contact sheet", "choose look", "side by side", "proof"),
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        return get_encoder_fingerprint()

    @classmethod
    def execute(
        cls, image: list[Tensor], condition: list[Edit], **lists: list[Any]
    ) -> io.NodeOutput:
        edits = condition + [edit for name in EXTRA_CONDITION_NAMES for edit in lists.pop(name, [])]
        execution = ModelInputs().create_execution_context(NodeProgress(cls.hidden.unique_id))
        cell_px = sockets.unwrap_lists(lists).get("cell_size", DEFAULT_CELL_PX)
        sheet = draw_contact_sheet(edits, split_batches(image), cell_px, execution)
        ui_output = sockets.build_ui_output(sheet.notes, sheet.image)
        return io.NodeOutput(sheet.image.movedim(1, -1), ui=ui_output)
