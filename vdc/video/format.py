"""What an edited video shares with its source, and the encoder and container that can hold it."""

import io
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import av

from ..errors import VDCError

UNSPECIFIED, LIMITED_RANGE, FULL_RANGE = 2, 1, 2  # ITU-T H.273 and FFmpeg's AVColorRange
BT709, BT601, RGB_MATRIX = 1, 6, 0
MAX_SD_PIXEL_COUNT = 1024 * 576
ENCODERS = {  # by the source's codec
    "h264": "libx264",
    "hevc": "libx265",
    "vp8": "libvpx-vp9",
    "vp9": "libvpx-vp9",
    "av1": "libsvtav1",
    "prores": "prores_ks",
    "ffv1": "ffv1",
}
GENERAL_ENCODERS = ("libx264", "libx265", "ffv1")
ODD_SIZE_ENCODERS = ("libvpx-vp9", "libsvtav1", "prores_ks", "ffv1")  # with subsampled chroma
MUXERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
COMMON_MP4_CODECS = frozenset({"h264", "hevc", "av1", "aac", "ac3", "eac3", "mp3", "mov_text"})


class ColorTags(NamedTuple):
    """H.273 code points and a range, named as PyAV's attributes are."""

    color_primaries: int = UNSPECIFIED
    color_trc: int = UNSPECIFIED
    colorspace: int = UNSPECIFIED
    color_range: int = LIMITED_RANGE


@dataclass(frozen=True)
class VideoFormat:
    codec: str
    height: int
    width: int
    frame_rate: Fraction  # nominal; each frame has its own timestamp
    time_base: Fraction
    tags: ColorTags
    bit_depth: int = 8
    chroma: str = "420"  # or "422" or "444"
    has_alpha: bool = False
    pixel_aspect_ratio: Fraction = Fraction(0)  # 0: unknown

    @property
    def matrix(self) -> int:
        """The YCbCr matrix: as tagged, or else as players assume it."""
        if self.tags.colorspace not in (UNSPECIFIED, RGB_MATRIX):
            return self.tags.colorspace
        return BT709 if self.height * self.width > MAX_SD_PIXEL_COUNT else BT601

    @property
    def rgb_pixel_format(self) -> str:
        names = ("rgb24", "rgba") if self.bit_depth == 8 else ("rgb48le", "rgba64le")
        return names[self.has_alpha]

    def select_encoder(self) -> tuple[str, str]:
        """Return the name and pixel format of the source's own encoder, or else a general one."""
        for name in filter(None, (ENCODERS.get(self.codec), *GENERAL_ENCODERS)):
            is_odd = self.height % 2 or self.width % 2
            chroma = "444" if is_odd and name not in ODD_SIZE_ENCODERS else self.chroma
            # ProRes 4444 decodes to 12 bits, and its encoder takes 10.
            bit_depth = 10 if name == "prores_ks" else self.bit_depth
            depth_suffix = f"{bit_depth}le" if bit_depth > 8 else ""
            pixel_format = f"yuv{'a' * self.has_alpha}{chroma}p{depth_suffix}"
            if pixel_format in (each.name for each in av.Codec(name, "w").video_formats or ()):
                return name, pixel_format
        raise VDCError(
            f"No encoder takes {pixel_format} frames: convert the video to 8 or 10 bits."
        )


def select_container(source_suffix: str, codec_names: Collection[str]) -> str:
    """Return a key of MUXERS: the source's own, if that container holds all of `codec_names`."""
    fallback = ".mp4" if COMMON_MP4_CODECS.issuperset(codec_names) else ".mkv"
    for suffix in filter(MUXERS.__contains__, (source_suffix.lower(), fallback)):
        with av.open(io.BytesIO(), "w", MUXERS[suffix]) as container:
            if container.supported_codecs.issuperset(codec_names):
                return suffix
    raise VDCError(
        f"No container holds the codecs {', '.join(codec_names)}: convert the sound to AAC or PCM."
    )
