"""The normalization stage: per-image haze, exposure and white balance."""

from .fit import build_identity_normalization, fit_normalization
from .stage import MIDTONE_AMOUNTS, NormalizationStage, ToneMeasurement

__all__ = [
    "MIDTONE_AMOUNTS",
    "NormalizationStage",
    "ToneMeasurement",
    "build_identity_normalization",
    "fit_normalization",
]
