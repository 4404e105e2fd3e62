"""Nodes that load one image: a sample of the pack, or the user's own with its painted mask."""

from pathlib import Path

from comfy_api.latest import io

from ..vdc.batch.journal import read_file_status
from ..vdc.host import input_images
from ..vdc.host.directories import SAMPLES
from ..vdc.image_io import read_pixels
from . import sockets


class SamplePicture(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCSamplePicture",
            display_name="Sample Picture",
            category=sockets.CATEGORY,
            description="An image that comes with the pack. For your own, use Load Image.",
            inputs=[
                io.Combo.Input(
                    "picture",
                    options=sorted(file.name for file in SAMPLES.glob("[!.]*.png")),
                    tooltip="An after shows an edit of the before that shares its name.",
                )
            ],
            outputs=[io.Image.Output(tooltip="The image.")],
        )

    @classmethod
    def execute(cls, picture: str) -> io.NodeOutput:
        image = read_pixels(SAMPLES / Path(picture).name).movedim(1, -1)
        return io.NodeOutput(image)


class LoadImage(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCLoadImage",
            display_name="Load Image to Edit",
            category=sockets.CATEGORY,
            description="Loads an image with its transparency, and the mask that you paint on it.",
            inputs=[
                io.Combo.Input(
                    "image",
                    options=input_images.list_input_images(),
                    upload=io.UploadType.image,
                    tooltip="An image in ComfyUI's input folder. Right-click to paint a mask.",
                )
            ],
            outputs=[
                io.Image.Output(tooltip="The image in sRGB, with its transparency."),
                io.Mask.Output(tooltip="The painted area, or the whole image if there is none."),
            ],
            **sockets.get_search_aliases("load photo", "paint mask", "heic", "16 bit"),
        )

    @classmethod
    def validate_inputs(cls, image: str | None) -> bool | str:
        return sockets.validate_names(input_images.resolve_input_image, image)

    @classmethod
    def fingerprint_inputs(cls, image: str) -> list[int]:
        return read_file_status(input_images.resolve_input_image(image))

    @classmethod
    def execute(cls, image: str) -> io.NodeOutput:
        path = input_images.resolve_input_image(image)
        return io.NodeOutput(*input_images.load_image_and_mask(path))
