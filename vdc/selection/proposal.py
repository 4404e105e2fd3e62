"""A candidate for the primary stages: those that make the edit's tone and color."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from ..data.dataset import PairDataset
from ..data.pair import ImagePair
from ..data.tiles import PairTile
from ..stages.base import Stage
from .context import SelectionContext


class ContentUse(Enum):
    """How a proposal treats an edit that depends on image content."""

    REGIONS = auto()
    # Only the part that all regions share is kept.
    NEEDS_ENCODER = auto()
    UNPREDICTABLE = auto()


class StageFitter(Protocol):
    def __call__(self, pairs: Sequence[ImagePair], is_final: bool = False) -> list[Stage]:
        """Fit parameters to the pixels of `pairs` that have weight. A final fit may be slower."""


@dataclass(frozen=True)
class Proposal:
    """A model whose structure is fixed, and whose parameters can be fitted to any pixels."""

    fit_stages: StageFitter
    # Maps the held-out results to the error to expect on other images, beyond the measured one.
    estimate_extrapolation_error: Callable[[Sequence[PairTile]], float] = lambda _: 0.0
    penalty_factor: float = 1.0
    content_use: ContentUse | None = None  # if set, no detail stage or grain follows the stages


# (dataset whose weights hide every held-out pixel, normalization stages or none, context) ->
# a proposal, or None where it does not apply.
type Proposer = Callable[[PairDataset, list[Stage], SelectionContext], Proposal | None]


def propose_identity(*_: object) -> Proposal:
    return Proposal(lambda pairs, is_final=False: [])
