"""Streams a video through an edit into the output directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from comfy_api.input_impl import VideoFromFile
from comfy_api.latest import io, ui

from ..vdc.batch.job import DEFAULT_QUALITY
from ..vdc.batch.renderer import require_learned_edit
from ..vdc.edit import Edit
from ..vdc.errors import VDCError
from ..vdc.host import directories
from ..vdc.host.editing import ModelInputs
from ..vdc.host.encoder import get_encoder_fingerprint
from ..vdc.host.images import to_channels_first
from ..vdc.host.progress import NodeProgress
from ..vdc.progress import ProgressCallback
from ..vdc.reporting.video_report import format_video_report
from ..vdc.serialization.atomic import report_write_errors, write_numbered_file
from ..vdc.serialization.file_names import split_prefix
from ..vdc.video import VideoSource, edit_video
from ..vdc.video.tensors import write_lossless_video
from . import sockets
from .apply import ApplyNode


class EditVideo(ApplyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCEditVideo",
            display_name="Edit Video",
            category=sockets.CATEGORY,
            description="Applies an edit to a video of any length, and saves it. Sound, frame "
            "rate, bit depth and colour tags are kept.",
            inputs=[
                sockets.create_condition_input(),
                io.Video.Input(
                    "video", tooltip="From Load Video, trimmed or not, or Create Video."
                ),
                sockets.create_strength_input(),
                io.String.Input(
                    "filename_prefix",
                    default="video/edited",
                    tooltip="A name in the output folder. A number is added.",
                ),
                *sockets.create_lazy_model_inputs(),
                *sockets.create_apply_option_inputs(),
                io.Int.Input(
                    "quality",
                    default=DEFAULT_QUALITY,
                    min=1,
                    max=100,
                    optional=True,
                    tooltip="Lower values make a smaller file. ProRes and FFV1 ignore it.",
                ),
                io.Mask.Input(
                    "region",
                    optional=True,
                    tooltip="One mask for every frame, in place of the region that the edit finds.",
                ),
                io.Image.Input(
                    "reference", optional=True, tooltip="One unedited frame to match the others to."
                ),
            ],
            outputs=[io.Video.Output(tooltip="The saved video.")],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
            **sockets.get_search_aliases("movie", "clip", "color grade", "stream", "footage"),
        )

    @classmethod
    def validate_inputs(cls, filename_prefix: str | None) -> bool | str:
        return sockets.validate_names(split_prefix, filename_prefix)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        return get_encoder_fingerprint()

    @classmethod
    def execute(
        cls, condition: Edit, video: Any, filename_prefix: str, **inputs: Any
    ) -> io.NodeOutput:
        reference, region = inputs.get("reference"), inputs.get("region")
        options = cls.parse_options(
            inputs, None if reference is None else to_channels_first(reference)
        )
        require_learned_edit(condition, options)
        if region is not None and len(region := region.reshape(-1, *region.shape[-2:])) != 1:
            raise VDCError(
                f"region has {len(region)} masks: give one, or use Apply Visual Edit on the frames."
            )
        model_inputs = ModelInputs(inputs.get("model"), inputs.get("vae"))
        model_inputs.require_compatible_model(condition, options)
        progress, root = NodeProgress(cls.hidden.unique_id), directories.get_output_directory()
        *subdirectories, name = split_prefix(filename_prefix)
        directory = root.joinpath(*subdirectories)
        with _open_source(video, directory, progress) as source:
            result = edit_video(
                condition,
                source,
                directory,
                partial(write_numbered_file, directory, name, content=b""),
                options,
                model_inputs.create_execution_context(progress),
                inputs.get("quality", DEFAULT_QUALITY),
                region=None if region is None else region[0],
            )
        saved = ui.SavedResult(result.path.name, "/".join(subdirectories), io.FolderType.output)
        preview = ui.PreviewVideo([saved]).as_dict()
        return io.NodeOutput(
            VideoFromFile(str(result.path)),
            ui=sockets.build_ui_output(format_video_report(result), **preview),
        )


@contextmanager
def _open_source(video: Any, directory: Path, progress: ProgressCallback) -> Iterator[VideoSource]:
    """A video in memory gets a temporary file in `directory`: the host's own copy is lossy.

    ComfyUI 0.3.75 has neither trimming nor bit depths.
    """
    if isinstance(video, VideoFromFile):
        file = video.get_stream_source()
        window = getattr(video, "get_active_trim_window", lambda: (0.0, 0.0))()
        yield VideoSource(Path(file) if isinstance(file, str) else file, *window)
        return
    components, bit_depth = video.get_components(), getattr(video, "get_bit_depth", lambda: 8)()
    audio = components.audio and (components.audio["waveform"][0], components.audio["sample_rate"])
    with report_write_errors(directory), TemporaryDirectory(prefix=".", dir=directory) as name:
        path = Path(name, "video.mp4")
        write_lossless_video(
            path, components.images, components.frame_rate, bit_depth, audio, progress
        )
        yield VideoSource(path)
