"""Reads and builds matrix/TRC ICC profiles (ICC.1:2022).

libvips evaluates profiles through a resampled 16-bit table, which loses shadow precision and does
not round-trip. Matrix/TRC profiles are therefore evaluated here, and only LUT profiles by libvips.
"""

import re
import struct
from collections.abc import Sequence

import numpy as np

HEADER_LENGTH = 128
D50_XYZ = np.array([0.9642, 1.0, 0.8249])
# Linear sRGB to the D50 profile connection space.
SRGB_TO_XYZ = np.array(
    [[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]]
)
CHANNEL_PREFIXES = (b"r", b"g", b"b")
PARAMETER_COUNTS = (1, 3, 4, 5, 7)  # by parametricCurveType function type
HDR_DESCRIPTION = re.compile(rb"(?<![A-Za-z])(PQ|HLG|ST[ .]?2084)(?![A-Za-z])")


def read_tags(profile: bytes) -> dict[bytes, bytes]:
    """Return each tag's data by signature. Empty if the tag table is damaged."""
    try:
        (count,) = struct.unpack_from(">I", profile, HEADER_LENGTH)
        entries = struct.iter_unpack(">4sII", profile[HEADER_LENGTH + 4 :][: 12 * min(count, 100)])
        return {name: profile[offset : offset + size] for name, offset, size in entries}
    except struct.error:
        return {}


def get_data_color_space(profile: bytes) -> bytes:
    """Return the header's signature: b"RGB ", b"GRAY" or b"CMYK"."""
    return profile[16:20]


def is_hdr_profile(profile: bytes) -> bool:
    """Detect PQ and HLG by the cicp tag or, in profiles before version 4.4, by description."""
    tags = read_tags(profile)
    if b"cicp" in tags:
        return tags[b"cicp"][9:10] in (b"\x10", b"\x12")
    return bool(HDR_DESCRIPTION.search(tags.get(b"desc", b"")[12:].replace(b"\0", b"")))


def read_curves_and_matrix(
    tags: dict[bytes, bytes], levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return (3, len(levels)) linear values of `levels` in 0..1, and the matrix to linear sRGB."""
    if b"kTRC" in tags:
        return np.stack([_evaluate_curve(tags[b"kTRC"], levels)] * 3), np.eye(3)
    curves = [_evaluate_curve(tags[prefix + b"TRC"], levels) for prefix in CHANNEL_PREFIXES]
    colorants = [_unpack_fixed(tags[prefix + b"XYZ"], 8, 3) for prefix in CHANNEL_PREFIXES]
    return np.stack(curves), np.linalg.solve(SRGB_TO_XYZ, np.array(colorants).T)


def build_parametric_curve(parameters: Sequence[float]) -> bytes:
    """Return a curve tag for (gamma,) or (gamma, a, b, c, d)."""
    function_type = PARAMETER_COUNTS.index(len(parameters))
    return struct.pack(">4s4xH2x", b"para", function_type) + _pack_fixed(parameters)


def build_rgb_profile(description: str, rgb_to_xyz: np.ndarray, curve_tag: bytes) -> bytes:
    """Return a version 4 display profile. `rgb_to_xyz` is 3x3 and adapted to D50."""
    tags = {
        b"desc": _pack_text(description),
        b"cprt": _pack_text("No copyright"),
        b"wtpt": b"XYZ \0\0\0\0" + _pack_fixed(D50_XYZ.tolist()),
    }
    for prefix, colorant in zip(CHANNEL_PREFIXES, rgb_to_xyz.T, strict=True):
        tags[prefix + b"XYZ"] = b"XYZ \0\0\0\0" + _pack_fixed(colorant)
        tags[prefix + b"TRC"] = curve_tag
    table, data = struct.pack(">I", len(tags)), b""
    data_offset = HEADER_LENGTH + 4 + 12 * len(tags)
    for name, value in tags.items():
        table += struct.pack(">4sII", name, data_offset + len(data), len(value))
        data += value + bytes(-len(value) % 4)
    header = struct.pack(
        ">I4xI12s3H6x4s28x12s48x",
        *(data_offset + len(data), 0x04300000, b"mntrRGB XYZ ", 2026, 1, 1, b"acsp"),
        _pack_fixed(D50_XYZ.tolist()),
    )
    return header + table + data


def convert_gray_profile_to_rgb(profile: bytes) -> bytes | None:
    """Return a profile with sRGB primaries and the curve of a gray `profile`.

    An RGB profile is returned unchanged, and any other as None.
    """
    if get_data_color_space(profile) == b"RGB ":
        return profile
    curve_tag = read_tags(profile).get(b"kTRC")
    return curve_tag and build_rgb_profile("sRGB primaries, gray curve", SRGB_TO_XYZ, curve_tag)


def _evaluate_curve(tag: bytes, levels: np.ndarray) -> np.ndarray:
    if tag[:4] == b"curv":
        points = np.frombuffer(tag, ">u2", struct.unpack_from(">I", tag, 8)[0], 12)
        if len(points) < 2:
            return levels ** (int(points[0]) / 256 if len(points) else 1.0)
        return np.interp(levels, np.linspace(0, 1, len(points)), points / 65535)
    (function_type,) = struct.unpack_from(">H", tag, 8)
    parameters = _unpack_fixed(tag, 12, PARAMETER_COUNTS[function_type])
    gamma, a, b, c, d, e, f = parameters + [1.0, 0.0, 0.0, 0.0, 0.0, 0.0][len(parameters) - 1 :]
    power = (a * levels + b).clip(0) ** gamma
    linear = power + c if function_type < 3 else np.where(levels >= d, power + e, c * levels + f)
    return linear.clip(0, 1)


def _unpack_fixed(tag: bytes, offset: int, count: int) -> list[float]:
    return [value / 65536 for value in struct.unpack_from(f">{count}i", tag, offset)]


def _pack_fixed(values: Sequence[float]) -> bytes:
    return struct.pack(f">{len(values)}i", *(round(value * 65536) for value in values))


def _pack_text(text: str) -> bytes:
    encoded = text.encode("utf-16-be")
    return struct.pack(">4s4xII4sII", b"mluc", 1, 12, b"enUS", len(encoded), 28) + encoded
