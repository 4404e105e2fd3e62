"""Decodes, edits and encodes a video, and copies its sound."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from pathlib import Path

import av
import torch
from av.container import OutputContainer
from torch import Tensor

from ..edit import Edit
from ..errors import VDCError
from ..execution import ExecutionContext
from ..image_io.conversion import apply_orientation
from ..image_io.export import ExportSettings, MetadataMode
from ..image_io.metadata.export import LOCATION_NAME
from ..models.encoder import NO_ENCODER, EncoderProvider
from ..planning import ApplyOptions, MatchFallback, detect_match_fallback
from ..serialization.atomic import PARTIAL, report_write_errors
from ..statistics import DistributionShift
from .conversion import PQ_TRANSFER, FrameConverter, edit_as_hlg, wrap_samples
from .encoder import VideoEncoder
from .format import MUXERS, select_container
from .renderer import FrameRenderer
from .source import VideoReader, VideoSource, open_video

EDITING = "Editing"
PREVIEW_SIDE_PX = 256
INSPECTION_INTERVAL = 12  # frames between previews, and checks against the example
# These describe the source's container. The muxer writes its own.
STALE_KEYS = ("major_brand", "minor_version", "compatible_brands", "encoder")


@dataclass
class VideoResult:
    path: Path
    frame_count: int = 0
    shifts: dict[DistributionShift, float] = field(default_factory=dict)  # first time, in seconds
    dropped_stream_count: int = 0  # of sound and subtitles
    is_interlaced: bool = False  # the source
    match_fallback: MatchFallback | None = None
    encoder: EncoderProvider = NO_ENCODER


def edit_video(
    edit: Edit,
    source: VideoSource,
    directory: Path,
    reserve_path: Callable[[str], Path],
    options: ApplyOptions,
    execution: ExecutionContext,
    quality: int,
    metadata: MetadataMode = "keep all",
    region: Tensor | None = None,
) -> VideoResult:
    """Write the edited video. Memory does not depend on its length.

    It is written to a hidden file in `directory`, and then moved to `reserve_path(suffix)`, so a
    failure or a cancellation leaves no file. `execution.progress` receives (EDITING, finished
    frames, estimated frames, preview). `region` is (height, width), for every frame.
    """
    renderer = FrameRenderer(edit, options, execution, region)
    with open_video(source) as reader, report_write_errors(directory), torch.no_grad():
        encoder_name, _ = reader.format.select_encoder()
        codecs = [
            av.Codec(encoder_name, "w"),
            *(s.codec_context.codec for s in reader.copied_streams if s.codec_context),
        ]
        suffix = select_container(Path(source.name).suffix, [c.canonical_name for c in codecs])
        result = VideoResult(directory / f".{uuid.uuid4().hex}{PARTIAL}")
        result.dropped_stream_count = reader.dropped_stream_count
        result.is_interlaced = reader.is_interlaced
        result.match_fallback = detect_match_fallback(edit, options, execution.encoder)
        result.encoder = execution.encoder
        flags = {"movflags": "use_metadata_tags+faststart"} if suffix in (".mp4", ".mov") else {}
        try:
            with av.open(str(result.path.absolute()), "w", MUXERS[suffix], flags) as output:
                encoder, copies = _add_streams(reader, output, quality, metadata)
                _transcode_streams(reader, renderer, encoder, output, copies, execution, result)
            result.path = result.path.replace(reserve_path(suffix))
        except BaseException as error:
            result.path.unlink(missing_ok=True)
            if isinstance(error, av.FFmpegError) and not isinstance(error, OSError):
                raise VDCError(
                    f"{source.name} cannot be encoded with {encoder_name} at {reader.format.width}x"
                    f"{reader.format.height} ({error.strerror}): convert it to H.264 and AAC."
                ) from error
            raise
    return result


def edit_video_file(
    edit: Edit,
    path: Path,
    directory: Path,
    options: ApplyOptions,
    execution: ExecutionContext,
    quality: int,
    export: ExportSettings,
    region: Tensor | None,
) -> VideoResult:
    """Write the result in `directory` under the source's name, numbered if that is taken."""
    if export != ExportSettings(metadata=export.metadata, name_suffix=export.name_suffix):
        raise VDCError(
            f"{path.name} is a video, whose format, size and colour space are kept: of the export "
            "settings, give only metadata and name_suffix."
        )

    def reserve_path(suffix: str) -> Path:
        stem = path.stem + export.name_suffix
        for name in chain([stem], (f"{stem}_{number:05}" for number in count(1))):
            with suppress(FileExistsError):
                (target := directory / f"{name}{suffix}").touch(exist_ok=False)
                break
        return target

    source, metadata = VideoSource(path), export.metadata
    return edit_video(
        edit, source, directory, reserve_path, options, execution, quality, metadata, region
    )


def _add_streams(
    reader: VideoReader, output: OutputContainer, quality: int, mode: MetadataMode
) -> tuple[VideoEncoder, dict[int, av.stream.Stream]]:
    """Return the encoder, and the copied streams by their index in the source."""
    output.metadata.update(_filter_metadata(reader.container.metadata, mode))
    encoder = VideoEncoder(output, reader.format, quality)
    encoder.stream.metadata.update(_filter_metadata(reader.stream.metadata, mode))
    copies: dict[int, av.stream.Stream] = {}
    for stream in reader.copied_streams:
        copies[stream.index] = output.add_stream_from_template(stream, opaque=True)
        copies[stream.index].metadata.update(_filter_metadata(stream.metadata, mode))
    output.start_encoding()  # an encoder or muxer that refuses does so before any frame is edited
    return encoder, copies


def _transcode_streams(
    reader: VideoReader,
    renderer: FrameRenderer,
    encoder: VideoEncoder,
    output: OutputContainer,
    copies: Mapping[int, av.stream.Stream],
    execution: ExecutionContext,
    result: VideoResult,
) -> None:
    video_format, total, preview = reader.format, reader.estimate_frame_count(), None
    to_rgb = FrameConverter(video_format, video_format.rgb_pixel_format)
    is_pq = video_format.tags.color_trc == PQ_TRANSFER and video_format.bit_depth > 8
    for item in reader.iterate_items():
        if isinstance(item, av.Packet):
            item.stream = copies[item.stream.index]
            output.mux(item)
            continue
        done = result.frame_count
        report = partial(execution.progress, EDITING, done, max(total, done + 1), preview)
        report()
        image = wrap_samples(
            to_rgb.convert_frame(item.frame).to_ndarray(), video_format, reader.orientation
        )
        time_s = float(item.pts * video_format.time_base)
        render = partial(renderer.render_frame, time_s=time_s, check_cancelled=report)
        edited = edit_as_hlg(image, render) if is_pq else render(image)
        if done % INSPECTION_INTERVAL == 0:
            result.shifts = dict.fromkeys(renderer.detect_shifts(image), time_s) | result.shifts
            preview = edited.to_preview(PREVIEW_SIDE_PX)
        encoder.write_frame(apply_orientation(edited).interleave_samples(), item.pts, item.duration)
        result.frame_count += 1
    encoder.flush_frames()
    execution.progress(EDITING, result.frame_count, result.frame_count, preview)


def _filter_metadata(metadata: Mapping[str, str], mode: MetadataMode) -> dict[str, str]:
    return {
        key: value
        for key, value in metadata.items()
        if key.lower() not in STALE_KEYS
        and (mode == "keep all" or (mode == "remove location" and not LOCATION_NAME.search(key)))
    }
