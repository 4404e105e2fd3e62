"""Encodes RGB frames into a video stream."""

import av
import numpy as np
from av.container import OutputContainer

from .conversion import FrameConverter
from .format import VideoFormat

# The constant rate factor of x264 at a quality of 100, and its increase for each point less.
MIN_CRF, CRF_PER_QUALITY_POINT = 12, 0.4
# By encoder: (its factor on x264's scale, its other options). With B-frames, an MP4 of variable
# frame rate gets a wrong duration.
ENCODER_OPTIONS: dict[str, tuple[float, dict[str, str]]] = {
    "libx264": (1.0, {"preset": "faster", "bf": "0"}),
    "libx265": (1.1, {"preset": "fast", "x265-params": "log-level=error:bframes=0"}),
    "libvpx-vp9": (1.2, {"b": "0", "cpu-used": "4", "row-mt": "1"}),
    "libsvtav1": (1.2, {"preset": "8"}),
}
MAX_CRF = 51


class VideoEncoder:
    """Adds a stream to `container`. A `quality` (1..100) of None is lossless, with x264."""

    def __init__(
        self, container: OutputContainer, video_format: VideoFormat, quality: int | None
    ) -> None:
        self._container, self._format = container, video_format
        name, pixel_format = video_format.select_encoder()
        options = _build_options(name, quality)
        stream = container.add_stream(name, video_format.frame_rate, options=options)
        assert isinstance(stream, av.VideoStream)
        self.stream, context = stream, stream.codec_context
        context.width, context.height = video_format.width, video_format.height
        context.pix_fmt, context.thread_type = pixel_format, "AUTO"
        stream.time_base = context.time_base = video_format.time_base
        if video_format.pixel_aspect_ratio:
            context.sample_aspect_ratio = video_format.pixel_aspect_ratio
        if name == "libx265" and container.format.name != "matroska":
            context.codec_tag = "hvc1"  # Apple's players refuse the default, hev1
        for tag_name, value in video_format.tags._asdict().items():
            setattr(context, tag_name, value)
        self._converter = FrameConverter(video_format, pixel_format)
        self._durations: dict[int, int] = {}  # by timestamp, of the frames in the encoder

    def write_frame(self, samples: np.ndarray, pts: int, duration: int) -> None:
        """`samples` are (height, width, 3 | 4). Times are in the format's time base."""
        frame = av.VideoFrame.from_ndarray(samples, self._format.rgb_pixel_format)
        frame = self._converter.convert_frame(frame)
        frame.pts, frame.time_base, self._durations[pts] = pts, self._format.time_base, duration
        self._encode_frame(frame)

    def flush_frames(self) -> None:
        self._encode_frame(None)

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts or 0, 0)
            self._container.mux(packet)


def _build_options(encoder_name: str, quality: int | None) -> dict[str, str]:
    if quality is None:
        return {"preset": "ultrafast", "qp": "0"}
    if encoder_name not in ENCODER_OPTIONS:
        return {}
    factor, options = ENCODER_OPTIONS[encoder_name]
    crf = factor * (MIN_CRF + CRF_PER_QUALITY_POINT * (100 - quality))
    return options | {"crf": str(min(MAX_CRF, round(crf)))}
