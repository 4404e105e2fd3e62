"""Writes and inspects small video files, for tests and benchmarks."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

import av
import numpy as np

SAMPLE_RATE = 48_000
TAG_NAMES = ("color_primaries", "color_trc", "colorspace", "color_range")


def write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    codec: str = "libx264",
    pixel_format: str = "yuv420p",
    *,
    rate: Fraction = Fraction(24),
    timestamps: Iterable[int] | None = None,
    tags: Sequence[int] = (2, 2, 2, 1),
    audio_codec: str | None = "aac",
    display_rotation: tuple[int, bool] | None = None,
    metadata: dict[str, str] | None = None,
) -> Path:
    """`frames` are (height, width, 3) uint8 or uint16, and `timestamps` are in units of 1 / `rate`.

    `display_rotation` is (counterclockwise degrees, whether it is then mirrored).
    """
    with av.open(str(path), "w") as output:
        output.metadata.update(metadata or {})
        is_x264, is_x265 = codec == "libx264", codec == "libx265"
        options = {"preset": "ultrafast", "crf": "8"} if is_x264 or is_x265 else {}
        options |= {"x265-params": "log-level=none"} if is_x265 else {}
        video: Any = output.add_stream(codec, rate, options=options)
        audio: Any = audio_codec and output.add_stream(audio_codec, SAMPLE_RATE, layout="mono")
        for name, value in zip(TAG_NAMES, tags, strict=True):
            setattr(video.codec_context, name, value)
        if display_rotation:
            video.set_display_rotation(display_rotation[0], hflip=display_rotation[1])
        sample_count = 0
        for samples, pts in zip(frames, timestamps or count(), strict=False):
            frame = av.VideoFrame.from_ndarray(samples, ("rgb24", "rgb48le")[samples.itemsize - 1])
            if not (context := video.codec_context).is_open:
                context.width, context.height = frame.width, frame.height
                context.pix_fmt = pixel_format
            matrix = 5 if tags[2] == 2 else tags[2]
            frame = frame.reformat(
                format=pixel_format, dst_colorspace=matrix, dst_color_range=tags[3]
            )
            frame.pts, frame.time_base = pts, 1 / rate
            output.mux(video.encode(frame))
            if audio:
                indices = np.arange(sample_count, round((pts + 1) / rate * SAMPLE_RATE))
                tone = np.sin(indices * 0.05)[None].astype(np.float32) / 2
                sound = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
                sound.sample_rate, sound.pts = SAMPLE_RATE, sample_count
                output.mux(audio.encode(sound))
                sample_count += len(indices)
        output.mux([*video.encode(None), *(audio.encode(None) if audio else [])])
    return path


def read_frames(path: Path) -> np.ndarray:
    """Return (count, height, width, 3) in 0..1, as stored."""
    with av.open(str(path)) as container:
        # swscale's direct conversion from 4:2:0 is biased, and wrong at odd sizes.
        upsampled = (frame.reformat(format="yuv444p16le") for frame in container.decode(video=0))
        frames = [frame.to_ndarray(format="rgb48le") for frame in upsampled]
    return np.stack(frames) / 65535


def read_properties(path: Path) -> dict[str, Any]:
    """Return what an edited copy must share with its source."""
    with av.open(str(path)) as container:
        stream, times, sound = container.streams.video[0], [], []
        for packet in container.demux():
            if packet.stream.type == "video":
                times += [round(frame.time, 3) for frame in packet.decode()]  # type: ignore[union-attr]
            elif packet.size and packet.pts is not None:
                sound.append((round(float(packet.pts * packet.time_base), 3), bytes(packet)))
        context = stream.codec_context
        return {
            "codec": context.codec.canonical_name,
            "pixel_format": context.pix_fmt,
            "size": (context.height, context.width),
            "tags": tuple(getattr(context, name) for name in TAG_NAMES),
            "rate": stream.average_rate,
            "times": times,
            "sound": sound,
        }
