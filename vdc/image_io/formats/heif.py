"""HEIC and AVIF. pillow-heif parses both containers and codes HEVC; libvips codes AV1.

Both decoders apply the container's rotation, so results are stored in display orientation.
"""

import io
from dataclasses import replace
from typing import Any

import numpy as np

from ..color.declarations import build_cicp_profile
from ..errors import UnsupportedImageError
from ..image import DecodedImage, EncodedImage
from ..libraries import import_pillow_heif, import_pyvips
from ..metadata.blocks import Metadata
from ..metadata.exif import EXIF_PREFIX, sanitize_exif
from ..metadata.omissions import Omission
from ..metadata.photoshop import IPTC_ID
from ..metadata.xmp import sanitize_xmp
from .jpeg import write_jpeg
from .vips import (
    MULTIPLE_FRAMES_MESSAGE,
    build_decoded_image,
    check_pixel_count,
    open_vips_image,
    to_vips_image,
)

SEQUENCE_BRANDS = (b"avis", b"msf1", b"hevc")
C2PA_BOX_ID = b"uuid" + bytes.fromhex("d8fec3d61b0e483c92975828877ec481")
CICP_KEYS = ("color_primaries", "transfer_characteristics")
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # by channel count
# The encoders' defaults take 8 and 2 times as long, and gain under 0.1 dB at a quality of 95.
AV1_EFFORT, X265_PRESET = 2, "fast"


def decode_heif(content: bytes) -> DecodedImage:
    brands = _read_brands(content)
    if content[8:12] in SEQUENCE_BRANDS:  # the major brand
        raise UnsupportedImageError(MULTIPLE_FRAMES_MESSAGE)
    container = _open_container(content)
    check_pixel_count(*container.size)
    info, (width, height) = container.info, container.size
    nclx, bit_depth = info.get("nclx_profile"), info["bit_depth"]
    declared_profile = nclx and build_cicp_profile(*(nclx[key] for key in CICP_KEYS))
    if b"avif" in brands:
        image = open_vips_image("heifload", content, unlimited=True)
        samples = image.numpy().reshape(image.height, image.width, -1)
        samples >>= 8 * samples.itemsize - bit_depth  # libvips left-aligns 10 and 12 bits
    else:
        samples = np.atleast_3d(np.asarray(container))[:height, :width]
    if container.premultiplied_alpha:
        raise UnsupportedImageError("has premultiplied alpha: export it as PNG or TIFF")
    return build_decoded_image(
        content,
        samples,
        3 if samples.shape[2] >= 3 else 1,
        bit_depth=bit_depth,
        embedded_profile=info.get("icc_profile"),
        declared_profile=declared_profile,
    )


def encode_heif(image: DecodedImage, quality: int) -> EncodedImage:
    metadata, info = read_metadata(image.content), _open_container(image.content).info
    encode = _encode_av1 if b"avif" in _read_brands(image.content) else _encode_hevc
    return EncodedImage(encode(image, quality, info, metadata), metadata.omissions)


def read_metadata(content: bytes) -> Metadata:
    container = _open_container(content)
    info, omissions = dict(container.info), _classify_auxiliary_data(container, content)
    import_pillow_heif().set_orientation(info)  # resets it in EXIF and XMP
    exif = sanitize_exif(info["exif"], omissions) if info.get("exif") else b""
    xmp = sanitize_xmp(info["xmp"], omissions) if info.get("xmp") else b""
    return Metadata(exif.removeprefix(EXIF_PREFIX), xmp, omissions=omissions)


def write_heic(image: DecodedImage, quality: int, metadata: Metadata) -> bytes:
    """The source is a HEIC too."""
    info = _open_container(image.content).info
    return _encode_hevc(image, quality, {"chroma": info.get("chroma")}, metadata)


def write_avif(image: DecodedImage, quality: int, metadata: Metadata) -> bytes:
    metadata.report_unsupported(metadata.resources.get(IPTC_ID), metadata.texts)
    return _encode_av1(image, quality, {}, metadata)


def _open_container(content: bytes) -> Any:
    return import_pillow_heif().open_heif(
        io.BytesIO(content), convert_hdr_to_8bit=False, hdr_to_16bit=False
    )


def _read_brands(content: bytes) -> set[bytes]:
    box_length = min(int.from_bytes(content[:4]), 1024)
    return {content[offset : offset + 4] for offset in range(8, box_length, 4)}


def _classify_auxiliary_data(container: Any, content: bytes) -> set[Omission]:
    info = container.info
    gain_maps = [name for name in info["aux"] if "gainmap" in name.lower()]
    is_present = {
        Omission.PREVIEW: info["thumbnails"],
        Omission.DEPTH_MAP: info["depth_images"],
        Omission.GAIN_MAP: gain_maps or b"tmap" in _read_brands(content),
        Omission.SECONDARY_IMAGES: len(container) > 1 or len(info["aux"]) > len(gain_maps),
        Omission.CONTENT_CREDENTIALS: C2PA_BOX_ID in content,
        Omission.VENDOR_DATA: info["metadata"],
    }
    return {omission for omission, value in is_present.items() if value}


def _encode_hevc(
    image: DecodedImage, quality: int, info: dict[str, Any], metadata: Metadata
) -> bytes:
    samples = image.interleave_samples()
    height, width, channel_count = samples.shape
    mode = MODES[channel_count] + (f";{image.bit_depth}" if image.bit_depth > 8 else "")
    nclx = info.get("nclx_profile", {})
    import_pillow_heif().encode(
        mode,
        (width, height),
        samples.tobytes(),
        file := io.BytesIO(),
        quality=quality,
        enc_params={"preset": X265_PRESET},
        chroma=info.get("chroma"),
        icc_profile=image.embedded_profile,
        tile_size=info.get("tiling", {}).get("tile_width"),
        **{key: nclx[key] for key in CICP_KEYS if key in nclx},
        exif=EXIF_PREFIX + metadata.exif if metadata.exif else None,
        xmp=metadata.xmp or None,
    )
    return file.getvalue()


def _encode_av1(
    image: DecodedImage, quality: int, info: dict[str, Any], metadata: Metadata
) -> bytes:
    pyvips, shift = import_pyvips(), 8 * image.samples.itemsize - image.bit_depth
    aligned = replace(
        image, samples=image.samples << shift, extra_samples=image.extra_samples << shift
    )
    output = to_vips_image(aligned).copy()
    # libvips cannot write an nclx box, so the equivalent ICC profile replaces it.
    profile = image.declared_profile or image.embedded_profile
    exif = metadata.exif and EXIF_PREFIX + metadata.exif
    for name, data in (("exif", exif), ("xmp", metadata.xmp), ("icc-profile", profile)):
        if data:
            output.set_type(pyvips.GValue.blob_type, f"{name}-data", data)
    # On saving, libvips removes the EXIF tags that have no field of their own. Only its loaders
    # create those fields, so the block is loaded from a JPEG of one pixel.
    pixel = build_decoded_image(b"", np.zeros((1, 1, 1), np.uint8), 1)
    carrier = write_jpeg(pixel, quality, Metadata(metadata.exif, omissions=metadata.omissions))
    source = open_vips_image("jpegload", carrier)
    for name in source.get_fields():
        if name.startswith("exif-ifd") and not name.startswith("exif-ifd1"):
            output.set_type(pyvips.GValue.gstr_type, name, source.get(name))
    content: bytes = output.heifsave_buffer(
        compression="av1",
        Q=quality,
        effort=AV1_EFFORT,
        keep="all" if exif or metadata.xmp else "icc",  # "all" would create an EXIF block
        bitdepth=image.bit_depth,
        subsample_mode="on" if info.get("chroma") == 420 else "off",
    )
    return content
