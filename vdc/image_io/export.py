"""Encodes an image as its source was, or as the export settings say."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from ..errors import VDCError, require_choice, require_in_range
from . import conversion
from .files import find_codec, translate_errors
from .formats import bmp, heif, jpeg, png, tiff, webp
from .image import DecodedImage, EncodedImage
from .metadata.blocks import Metadata
from .metadata.export import LOCATION_NAME, remove_location, update_metadata, update_xmp
from .metadata.omissions import Omission
from .metadata.xmp import remove_xmp_properties

# Workflows and journals store these values.
ExportFormat = Literal["original", "jpeg", "png", "tiff", "webp", "avif"]
ColorSpace = Literal["original", "srgb"]
MetadataMode = Literal["keep all", "remove location", "remove all"]
MAX_LONG_EDGE_PX = 65500
NAME_SUFFIX = re.compile(r'[^/\\<>:"|?*\x00-\x1f]{0,50}')


class Writer(NamedTuple):
    suffix: str
    write: Callable[[DecodedImage, int, Metadata], bytes]  # given a quality
    bit_depths: tuple[int, ...] = (8,)
    channel_counts: tuple[int, ...] = (3,)  # of color
    has_alpha: bool = True


WRITERS = {
    "jpeg": Writer(".jpg", jpeg.write_jpeg, channel_counts=(1, 3, 4), has_alpha=False),
    "png": Writer(".png", png.write_png, (8, 16), (1, 3)),
    "tiff": Writer(".tif", tiff.write_tiff, (8, 16), (1, 3, 4)),
    "webp": Writer(".webp", webp.write_webp),
    "avif": Writer(".avif", heif.write_avif, (8, 10, 12)),
    "heic": Writer(".heic", heif.write_heic, (8, 10, 12), (1, 3)),
    "bmp": Writer(".bmp", bmp.write_bmp, has_alpha=False),
}


@dataclass(frozen=True)
class ExportSettings:
    """How results are delivered. The defaults keep everything."""

    format: ExportFormat = "original"
    long_edge_px: int = 0  # the longer side's maximum; 0 sets none
    color_space: ColorSpace = "original"
    metadata: MetadataMode = "keep all"
    name_suffix: str = ""  # before the file's extension

    def __post_init__(self) -> None:
        require_choice("format", self.format, get_args(ExportFormat))
        require_in_range("long_edge", self.long_edge_px, 0, MAX_LONG_EDGE_PX)
        require_choice("color_space", self.color_space, get_args(ColorSpace))
        require_choice("metadata", self.metadata, get_args(MetadataMode))
        if not NAME_SUFFIX.fullmatch(self.name_suffix):
            raise VDCError(
                f"name_suffix is {self.name_suffix!r}, which cannot be part of a file name: give "
                'at most 50 characters, without / \\ < > : " | ? *.'
            )

    @property
    def changes_content(self) -> bool:
        return self != ExportSettings(name_suffix=self.name_suffix)


KEEP_EVERYTHING = ExportSettings()
EXPORT_PRESETS = {
    "original": KEEP_EVERYTHING,
    "web": ExportSettings("jpeg", 2048, "srgb", "remove location"),
    "print": ExportSettings("tiff", metadata="remove location"),
}


def resolve_export_settings(preset: str, **overrides: Any) -> ExportSettings:
    """Return the preset, with each field in `overrides` that is not None."""
    settings = EXPORT_PRESETS[require_choice("export", preset, EXPORT_PRESETS)]
    return replace(settings, **{k: v for k, v in overrides.items() if v is not None})


def encode_image(
    image: DecodedImage, source_path: Path, quality: int, settings: ExportSettings = KEEP_EVERYTHING
) -> EncodedImage:
    """Encode `image`, which has its final size. `source_path` only names the file in errors.

    `quality` (1..100) applies to lossy formats. The source's metadata is sanitized.
    """
    codec = find_codec(image.content)
    with translate_errors(source_path, "cannot be encoded", "export it as TIFF or PNG"):
        if not settings.changes_content:
            return codec.encode(image, quality)
        name = codec.name if settings.format == "original" else settings.format
        needs_png = name == "gif" or (name == "bmp" and image.has_alpha)
        writer = WRITERS["png" if needs_png else name]
        is_cmyk_lost = image.samples.shape[2] == 4 and 4 not in writer.channel_counts
        is_srgb = settings.color_space == "srgb" or is_cmyk_lost
        metadata = codec.read_metadata(image.content)
        image = _convert_image(image, writer, is_srgb, metadata.omissions)
        if settings.metadata == "remove all":
            metadata = Metadata(omissions=metadata.omissions)
        elif settings.metadata == "remove location":
            metadata = remove_location(metadata)
        metadata = update_metadata(metadata, image.size, is_srgb)
        content = writer.write(image, quality, metadata)
        return EncodedImage(content, metadata.omissions, writer.suffix if needs_png else "")


def export_sidecar(packet: bytes, settings: ExportSettings, omissions: set[Omission]) -> bytes:
    """Return a sanitized XMP sidecar as `encode_image` would embed it, or b"" to drop it."""
    if settings.metadata == "remove all":
        return b""
    if settings.metadata == "remove location":
        packet = remove_xmp_properties(packet, [LOCATION_NAME], omissions)
    if settings.changes_content:
        packet = update_xmp(packet, settings.color_space == "srgb", omissions)
    return packet


def _convert_image(
    image: DecodedImage, writer: Writer, is_srgb: bool, omissions: set[Omission]
) -> DecodedImage:
    if is_srgb:
        image = conversion.convert_to_srgb(image)
    image = conversion.embed_declared_profile(image, 1 in writer.channel_counts)
    if writer is not WRITERS["tiff"] and image.extra_samples.shape[2] > image.has_alpha:
        omissions.add(Omission.EXTRA_CHANNELS)
        image = replace(image, extra_samples=image.extra_samples[..., : int(image.has_alpha)])
    if image.has_alpha and not writer.has_alpha:
        if image.extra_samples.min() < image.color_converter.max_value:
            omissions.add(Omission.TRANSPARENCY)
        image = conversion.flatten_alpha(image)
    sufficient = (depth for depth in writer.bit_depths if depth >= image.bit_depth)
    image = conversion.convert_bit_depth(image, next(sufficient, writer.bit_depths[-1]))
    return conversion.apply_orientation(image)
