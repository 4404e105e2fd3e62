"""The Restore Full Size node."""

from comfy_api.latest import io
from torch import Tensor

from ..vdc.errors import VDCError
from ..vdc.host.editing import ModelInputs
from ..vdc.host.images import ResizedMasks, require_memory, to_channels_first
from ..vdc.host.progress import NodeProgress
from ..vdc.restore.restore import restore_full_size
from . import sockets


class RestoreFullSize(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCRestoreFullSize",
            display_name="Restore Full Size",
            category=sockets.CATEGORY,
            description="Returns any model's edit at the original's size and framing, with the "
            "original's own detail wherever the content is unchanged.",
            inputs=[
                io.Image.Input(
                    "original", tooltip="The full-size images: one, or one for each edit."
                ),
                io.Image.Input("edited", tooltip="A model's edits of them, at any size."),
                io.Mask.Input(
                    "mask",
                    optional=True,
                    tooltip="Where to apply the edit. Other pixels keep their exact values.",
                ),
            ],
            outputs=[io.Image.Output(tooltip="The edits, at the original's size.")],
            hidden=[io.Hidden.unique_id],
            **sockets.get_search_aliases(
                "upscale edit", "pixel drift", "detail transfer", "composite"
            ),
        )

    @classmethod
    def execute(cls, original: Tensor, edited: Tensor, mask: Tensor | None = None) -> io.NodeOutput:
        originals, edited_images = to_channels_first(original), to_channels_first(edited)
        count = len(edited_images)
        if len(originals) not in (1, count):
            raise VDCError(
                f"There are {len(originals)} originals for {count} edited images: "
                "give one original, or one for each."
            )
        required_bytes = (count + 1) * originals[0].numel() * originals.element_size()
        require_memory(required_bytes, f"Restoring {count} images", "send fewer at a time")
        masks = None if mask is None else ResizedMasks([mask], [originals[0]] * count, "images")
        execution = ModelInputs().create_execution_context(NodeProgress(cls.hidden.unique_id))
        results, warnings = restore_full_size(originals, edited_images, masks, execution)
        return io.NodeOutput(results.movedim(1, -1), ui=sockets.build_ui_output(warnings))
