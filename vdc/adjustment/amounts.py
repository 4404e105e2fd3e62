"""The user's amounts. Each field has the name of its widget and of its API parameter."""

from dataclasses import dataclass, fields
from typing import Literal, Self, get_args

from ..errors import require_in_range
from ..stages.mix.stage import MAX_AMOUNT

Part = Literal[
    "colour", "tone", "vignette", "local_contrast", "glow", "detail", "grain", "overlay", "regions"
]
PARTS: tuple[Part, ...] = get_args(Part)
MAX_EXPOSURE_STOPS, MAX_WARMTH = 3.0, 1.0


@dataclass(frozen=True)
class Amounts:
    """For a part, 0 removes it, 1 keeps it as learned, and 2 doubles it."""

    colour: float = 1.0
    tone: float = 1.0
    vignette: float = 1.0
    local_contrast: float = 1.0
    glow: float = 1.0
    detail: float = 1.0
    grain: float = 1.0
    overlay: float = 1.0
    regions: float = 1.0
    exposure: float = 0.0  # stops
    warmth: float = 0.0

    def __post_init__(self) -> None:
        for part in PARTS:
            require_in_range(part, self[part], 0.0, MAX_AMOUNT)
        require_in_range("exposure", self.exposure, -MAX_EXPOSURE_STOPS, MAX_EXPOSURE_STOPS)
        require_in_range("warmth", self.warmth, -MAX_WARMTH, MAX_WARMTH)

    def __getitem__(self, part: Part) -> float:
        return float(getattr(self, part))

    @classmethod
    def from_uniform(cls, amount: float) -> Self:
        return cls(**{str(part): amount for part in PARTS})

    def list_changes(self) -> dict[str, float]:
        """Return the fields that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}
