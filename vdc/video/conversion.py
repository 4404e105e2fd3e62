"""Converts frames between YCbCr and RGB, and RGB to the images that an edit takes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import av
import numpy as np

from ..image_io import DecodedImage
from ..image_io.color.declarations import CICP_CHROMATICITIES, SRGB_CURVE, build_profile
from .format import FULL_RANGE, VideoFormat

# By H.273 code point. swscale has no others, so they are converted as BT.709, both ways.
MATRIX_NAMES = {4: "fcc", 5: "bt601", 6: "bt601", 7: "smpte240m", 9: "bt2020", 10: "bt2020"}
SCALE_FLAGS = "bicubic+accurate_rnd+full_chroma_int+full_chroma_inp"
WIDE_GAMUT_PRIMARIES = (9, 11, 12)  # BT.2020 and P3
PQ_TRANSFER = 16
HLG_PEAK_NITS, HLG_GAMMA = 1000, 1.2
MAX_16_BIT_VALUE = 65535


class FrameConverter:
    """Converts to `pixel_format` with the matrix and range of `video_format`."""

    def __init__(self, video_format: VideoFormat, pixel_format: str) -> None:
        self._format, self._pixel_format = video_format, pixel_format
        self._graph: av.filter.Graph | None = None

    def convert_frame(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Later frames are scaled to the size of the first."""
        if self._graph is None:
            self._graph = self._build_graph(frame)
        self._graph.vpush(frame)
        return self._graph.vpull()

    def _build_graph(self, frame: av.VideoFrame) -> av.filter.Graph:
        options = [f"w={frame.width}:h={frame.height}:flags={SCALE_FLAGS}"]
        matrix = MATRIX_NAMES.get(self._format.matrix, "bt709")
        color_range = "pc" if self._format.tags.color_range == FULL_RANGE else "tv"
        for side, pixel_format in (("in", frame.format.name), ("out", self._pixel_format)):
            if not av.VideoFormat(pixel_format).is_rgb:
                options.append(f"{side}_color_matrix={matrix}:{side}_range={color_range}")
                options.append(f"{side}_chroma_loc=left")  # the two defaults differ by half a pixel
        graph = av.filter.Graph()
        primaries, transfer, tagged_matrix, _ = self._format.tags
        tags = f"color_primaries={primaries}:color_trc={transfer}:colorspace={tagged_matrix}"
        size = frame.width, frame.height
        graph.link_nodes(
            graph.add_buffer(None, *size, frame.format, time_base=self._format.time_base),
            graph.add("scale", ":".join(options)),
            graph.add("format", self._pixel_format),
            graph.add("setparams", tags),  # some encoders read the tags from each frame
            graph.add("buffersink"),
        ).configure()
        return graph


def wrap_samples(samples: np.ndarray, video_format: VideoFormat, orientation: int) -> DecodedImage:
    """Return (height, width, 3 | 4) RGB as an image. Like ComfyUI, assume sRGB's transfer curve."""
    return DecodedImage(
        content=b"",
        samples=samples[..., :3],
        extra_samples=samples[..., 3:],
        has_alpha=video_format.has_alpha,
        bit_depth=8 * samples.itemsize,
        orientation=orientation,
        declared_profile=_build_gamut_profile(video_format.tags.color_primaries),
    )


def edit_as_hlg(
    image: DecodedImage, edit_image: Callable[[DecodedImage], DecodedImage]
) -> DecodedImage:
    """Edit a 16-bit PQ image as HLG, whose signal resembles SDR. Light above its peak is kept."""
    to_hlg, to_pq = _build_pq_tables()
    hlg = to_hlg[image.samples]
    edited = edit_image(replace(image, samples=hlg)).samples
    samples = to_pq[edited] - to_pq[hlg] + image.samples
    return replace(image, samples=samples.clip(0, MAX_16_BIT_VALUE).astype(np.uint16))


@cache
def _build_gamut_profile(primaries: int) -> bytes | None:
    if primaries not in WIDE_GAMUT_PRIMARIES:
        return None
    return build_profile("Video", CICP_CHROMATICITIES[primaries], SRGB_CURVE)


@cache
def _build_pq_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return the tables from PQ to HLG and back, by ITU-R BT.2100, tables 4 and 5."""
    levels = np.linspace(0, 1, MAX_16_BIT_VALUE + 1)
    upper = (np.exp((levels - 0.55991073) / 0.17883277) + 0.28466892) / 12
    nits = HLG_PEAK_NITS * np.where(levels <= 0.5, levels**2 / 3, upper) ** HLG_GAMMA
    power = (nits / 10_000) ** (2610 / 16384)
    pq = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    to_hlg = np.interp(levels, pq, levels) * MAX_16_BIT_VALUE
    return to_hlg.round().astype(np.uint16), (pq * MAX_16_BIT_VALUE).round().astype(np.int32)
