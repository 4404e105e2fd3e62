"""Reads a video's frames, and the packets of its other streams, in file order."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from ..errors import VDCError
from .format import BT709, FULL_RANGE, LIMITED_RANGE, ColorTags, VideoFormat

VIDEO_SUFFIXES = frozenset({
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".ts", ".mxf"),
    *(".mpg", ".mpeg", ".3gp", ".wmv", ".flv"),
})  # fmt: skip
DEFAULT_FRAME_RATE = Fraction(25)
# EXIF orientation, by the signs of (a, b, c, d) in the display matrix of ISO/IEC 14496-12.
ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
MAX_INTERLEAVING_S = 10  # by which the packets of one time may lie apart in a file


@dataclass(frozen=True)
class VideoSource:
    file: Path | io.BytesIO
    start_s: float = 0.0
    duration_s: float = 0.0  # 0: to the end

    @property
    def name(self) -> str:
        return self.file.name if isinstance(self.file, Path) else "The video"


class TimedFrame(NamedTuple):
    frame: av.VideoFrame
    pts: int  # like `duration`, in the stream's time base
    duration: int


def has_video_suffix(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


class VideoReader:
    """Timestamps are shifted so that the source's window starts at 0."""

    def __init__(self, source: VideoSource, container: InputContainer) -> None:
        self._source, self.container = source, container
        videos = (
            s for s in container.streams.video if Disposition.attached_pic not in s.disposition
        )
        stream = next(videos, None)
        if stream is None or stream.codec_context is None:
            raise VDCError(f"{source.name} has no decodable video stream: give another file.")
        stream.codec_context.thread_type = "AUTO"
        self.stream = stream
        # A stream with no decoder, such as Apple's spatial audio, cannot be a template.
        others = (*container.streams.audio, *container.streams.subtitles)
        self.copied_streams = [each for each in others if each.codec_context is not None]
        self.dropped_stream_count = len(others) - len(self.copied_streams)
        self._start_s = max(source.start_s, (container.start_time or 0) / av.time_base)
        self._end_s = source.start_s + source.duration_s if source.duration_s else math.inf
        self._frame_rate = (
            _to_fraction(stream.guessed_rate or stream.average_rate) or DEFAULT_FRAME_RATE
        )
        self._time_base = _to_fraction(stream.time_base)
        self._last_pts: int | None = None
        self._durations: dict[int | None, int | None] = {}  # of the frames in the decoder, by pts
        self._items, self._first_items = self._demux_packets(), []
        for item in self._items:
            self._first_items.append(item)
            if isinstance(item, TimedFrame):
                break
        else:
            raise VDCError(f"{source.name} has no frame in its time range: trim it less.")
        self.orientation, self.is_interlaced = (
            _read_orientation(frame := item.frame),
            bool(frame.interlaced_frame),
        )
        self.format = self._read_format(frame)

    def iterate_items(self) -> Iterator[TimedFrame | av.Packet]:
        """Yield the frames, and the packets of `copied_streams`. Call it once."""
        while self._first_items:
            yield self._first_items.pop(0)
        yield from self._items

    def estimate_frame_count(self) -> int:
        if self.stream.frames and not (self._source.start_s or self._source.duration_s):
            return self.stream.frames
        end_s = ((self.container.start_time or 0) + (self.container.duration or 0)) / av.time_base
        rate = self.stream.average_rate or self._frame_rate
        return max(1, round((min(end_s, self._end_s) - self._start_s) * rate))

    def _demux_packets(self) -> Iterator[TimedFrame | av.Packet]:
        start_pts = round(self._start_s / self._time_base)
        end_pts = round(self._end_s / self._time_base) if self._source.duration_s else math.inf
        with _translate_read_errors(self._source):
            if self._source.start_s > MAX_INTERLEAVING_S:
                self.container.seek(int((self._start_s - MAX_INTERLEAVING_S) * av.time_base))
            for packet in self.container.demux(self.stream, *self.copied_streams):
                time_s = (packet.pts or 0) * (packet.time_base or 0)
                if (self._last_pts or 0) >= end_pts and time_s > self._end_s + MAX_INTERLEAVING_S:
                    return
                if packet.stream is self.stream:
                    for frame, pts, duration in self._decode_packet(packet):
                        if start_pts <= pts < end_pts:
                            yield TimedFrame(frame, pts - start_pts, duration)
                elif self._shift_packet(packet):
                    yield packet

    def _decode_packet(self, packet: av.Packet) -> Iterator[TimedFrame]:
        """A timestamp that is missing or does not increase follows the nominal rate instead."""
        if packet.is_corrupt:
            raise _build_damage_error(self._source, "a frame is truncated")
        self._durations[packet.pts] = packet.duration
        nominal_duration = max(1, round(1 / (self._frame_rate * self._time_base)))
        for frame in packet.decode():
            assert isinstance(frame, av.VideoFrame)
            # AVI stores no presentation times, so those of B-frames arrive out of order.
            pts = frame.dts if self.container.format.name == "avi" else frame.pts
            if pts is None or (self._last_pts is not None and pts <= self._last_pts):
                pts = 0 if self._last_pts is None else self._last_pts + nominal_duration
            self._last_pts = pts
            yield TimedFrame(frame, pts, self._durations.pop(frame.pts, 0) or nominal_duration)

    def _shift_packet(self, packet: av.Packet) -> bool:
        """Return whether it belongs to the window. Without a start, that includes codec priming."""
        if packet.pts is None or packet.dts is None or not packet.size:
            return False
        start_s, duration_s = (x * packet.time_base for x in (packet.pts, packet.duration or 0))
        offset = round(self._start_s / packet.time_base)
        packet.pts, packet.dts = packet.pts - offset, packet.dts - offset
        is_after_start = not self._source.start_s or start_s + duration_s > self._start_s
        return is_after_start and start_s < self._end_s

    def _read_format(self, frame: av.VideoFrame) -> VideoFormat:
        """Return the format of the upright frames."""
        pixel_format, context = frame.format, self.stream.codec_context
        tags = ColorTags(*(int(getattr(context, name)) for name in ColorTags._fields))
        chroma = "444"
        if pixel_format.is_rgb or pixel_format.has_palette:
            tags = tags._replace(colorspace=BT709, color_range=LIMITED_RANGE)
        elif pixel_format.chroma_width(2) == 1:
            chroma = "420" if pixel_format.chroma_height(2) == 1 else "422"
        if pixel_format.name.startswith("yuvj"):
            tags = tags._replace(color_range=FULL_RANGE)
        height, width = frame.height, frame.width
        aspect_ratio = _to_fraction(self.stream.sample_aspect_ratio)
        if self.orientation > 4:
            height, width, aspect_ratio = width, height, aspect_ratio and 1 / aspect_ratio
        return VideoFormat(
            context.codec.canonical_name,
            height,
            width,
            self._frame_rate,
            self._time_base,
            tags,
            bit_depth=max(8, *(component.bits for component in pixel_format.components)),
            chroma=chroma,
            has_alpha=any(component.is_alpha for component in pixel_format.components),
            pixel_aspect_ratio=aspect_ratio,
        )


@contextmanager
def open_video(source: VideoSource) -> Iterator[VideoReader]:
    # An absolute path cannot be taken for one of FFmpeg's protocols.
    file = str(source.file.absolute()) if isinstance(source.file, Path) else source.file
    with _translate_read_errors(source):
        container = av.open(file, "r")
    with container:
        yield VideoReader(source, container)


@contextmanager
def _translate_read_errors(source: VideoSource) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise _build_damage_error(source, error.strerror) from error


def _build_damage_error(source: VideoSource, cause: str | None) -> VDCError:
    return VDCError(f"{source.name} cannot be read as a video ({cause}): copy or export it again.")


def _to_fraction(rational: Any) -> Fraction:
    """Convert PyAV's rational type, or None for an unknown value, which gives 0."""
    return Fraction(rational.numerator, rational.denominator) if rational else Fraction(0)


def _read_orientation(frame: av.VideoFrame) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    signs = np.sign(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]])
    return ORIENTATIONS.get(tuple(signs.tolist()), 1)
