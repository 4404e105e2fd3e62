"""The grain stage: film grain, measured in the example and synthesized for each image."""

from .fit import fit_grain
from .stage import GrainStage

__all__ = ["GrainStage", "fit_grain"]
