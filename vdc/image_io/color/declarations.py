"""Builds ICC profiles for color spaces that files declare by code points or chromaticities."""

from collections.abc import Sequence

import numpy as np

from ..errors import UnsupportedImageError
from .icc import D50_XYZ, build_parametric_curve, build_rgb_profile

HDR_MESSAGE = "is an HDR (PQ or HLG) image, which is not supported: export it as SDR"
BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
D65_XY, ILLUMINANT_C_XY = (0.3127, 0.3290), (0.310, 0.316)
# Chromaticities are CIE (x, y) of white, red, green and blue, in the order of PNG's cHRM chunk.
SRGB_CHROMATICITIES = (*D65_XY, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
ADOBE_RGB_CHROMATICITIES = (*D65_XY, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
PROPHOTO_CHROMATICITIES = (0.3457, 0.3585, 0.7347, 0.2653, 0.1596, 0.8404, 0.0366, 0.0001)
SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
BT709_CURVE = (1 / 0.45, 1 / 1.099, 0.099 / 1.099, 1 / 4.5, 0.081)
# ITU-T H.273, tables 2 and 3. Code point 2 is "unspecified".
CICP_CHROMATICITIES = {
    **dict.fromkeys((1, 2), SRGB_CHROMATICITIES),
    4: (*ILLUMINANT_C_XY, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*D65_XY, 0.64, 0.33, 0.29, 0.60, 0.15, 0.06),
    **dict.fromkeys((6, 7), (*D65_XY, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070)),
    8: (*ILLUMINANT_C_XY, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*D65_XY, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
    12: (*D65_XY, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
    22: (*D65_XY, 0.630, 0.340, 0.295, 0.605, 0.155, 0.077),
}
CICP_CURVES: dict[int, tuple[float, ...]] = {
    **dict.fromkeys((1, 6, 14, 15), BT709_CURVE),
    **dict.fromkeys((2, 13), SRGB_CURVE),
    4: (2.2,),
    5: (2.8,),
    8: (1.0,),
}
CICP_HDR_TRANSFERS = (16, 18)


def build_profile(
    description: str, chromaticities: Sequence[float], curve: Sequence[float]
) -> bytes:
    """Return an ICC profile. `curve` holds the parameters of an ICC parametric curve."""
    xy = np.reshape(chromaticities, (4, 2))
    xyz = np.column_stack([xy, 1 - xy.sum(1)])
    white, primaries = xyz[0] / xyz[0, 1], xyz[1:].T
    rgb_to_xyz = primaries * np.linalg.solve(primaries, white)
    gains = np.diag((BRADFORD @ D50_XYZ) / (BRADFORD @ white))
    adapted = np.linalg.solve(BRADFORD, gains @ BRADFORD @ rgb_to_xyz)
    return build_rgb_profile(description, adapted, build_parametric_curve(curve))


def build_cicp_profile(primaries: int, transfer: int) -> bytes:
    """Return the ICC profile for a pair of H.273 code points."""
    if transfer in CICP_HDR_TRANSFERS:
        raise UnsupportedImageError(HDR_MESSAGE)
    if primaries not in CICP_CHROMATICITIES or transfer not in CICP_CURVES:
        raise UnsupportedImageError(
            f"has unsupported CICP color primaries {primaries} or transfer characteristics "
            f"{transfer}: export it with an ICC profile"
        )
    description = f"CICP {primaries}/{transfer}"
    return build_profile(description, CICP_CHROMATICITIES[primaries], CICP_CURVES[transfer])


SRGB_PROFILE = build_profile("sRGB", SRGB_CHROMATICITIES, SRGB_CURVE)
ADOBE_RGB_PROFILE = build_profile("Adobe RGB compatible", ADOBE_RGB_CHROMATICITIES, (563 / 256,))
PROPHOTO_PROFILE = build_profile("ROMM RGB", PROPHOTO_CHROMATICITIES, (1.8,))
