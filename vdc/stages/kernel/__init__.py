"""The kernel stage: a wide linear filter, for sharpening and blur that networks learn slowly."""

from .fit import fit_kernel
from .stage import KernelStage

__all__ = ["KernelStage", "fit_kernel"]
