"""Stores frames and sound that are in memory as a file, which a job can then stream."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from torch import Tensor

from ..progress import ProgressCallback
from .encoder import VideoEncoder
from .format import BT709, ColorTags, VideoFormat

PREPARING = "Preparing"
SRGB_TRANSFER = 13
MAX_RATE_DENOMINATOR = 1001
AUDIO_BIT_RATE = 128_000  # for each channel


def write_lossless_video(
    path: Path,
    frames: Tensor,
    frame_rate: Fraction,
    bit_depth: int,
    audio: tuple[Tensor, int] | None,
    progress: ProgressCallback,
) -> None:
    """Write (count, height, width, 3 or more) sRGB `frames` as an MP4 with lossless YCbCr.

    `audio` is (channels, samples) and its sample rate. It is cut at the last frame.
    """
    frame_rate = Fraction(frame_rate).limit_denominator(MAX_RATE_DENOMINATOR)
    tags, (count, height, width, _) = ColorTags(BT709, SRGB_TRANSFER, BT709), frames.shape
    video_format = VideoFormat("h264", height, width, frame_rate, 1 / frame_rate, tags, bit_depth)
    dtype = np.uint8 if bit_depth == 8 else np.uint16
    with av.open(str(path), "w") as output:
        encoder = VideoEncoder(output, video_format, quality=None)
        if audio:
            waveform, sample_rate = audio
            waveform = waveform[:, : round(count / frame_rate * sample_rate)].float().cpu()
            layout = av.AudioLayout(f"{len(waveform)}c").name
            stream = output.add_stream("aac", sample_rate, layout=layout)
            stream.bit_rate = AUDIO_BIT_RATE * len(waveform)
            sound = av.AudioFrame.from_ndarray(waveform.contiguous().numpy(), "fltp", layout)
            sound.sample_rate, sound.pts = sample_rate, 0
            output.mux([*stream.encode(sound), *stream.encode(None)])
        for index, frame in enumerate(frames):
            progress(PREPARING, index, count)
            levels = frame[..., :3].float().clamp(0, 1).mul(np.iinfo(dtype).max).round()
            encoder.write_frame(levels.cpu().numpy().astype(dtype, order="C"), index, 1)
        encoder.flush_frames()
