"""An edit: the value of a VISUAL_CONDITION socket."""

from dataclasses import dataclass, replace

from torch import Tensor

from .errors import VDCError
from .stages.base import Stage
from .stages.region.stage import RegionStage
from .stages.sequence import StageSequence
from .statistics import TrainingStatistics
from .steering.stage import SteeringStage

MAX_STAGES = 64


@dataclass(frozen=True)
class Edit:
    """A tree of stages, on the CPU, with a description of what was learned."""

    stages: tuple[Stage, ...]
    summary: str = ""
    thumbnail: Tensor | None = None  # (3, height, width) uint8: before beside after
    statistics: TrainingStatistics | None = None
    is_learned: bool = True  # False if Learn's verdict on any part of it was "Not learned"
    name: str = ""  # for labels: the stem of the file that it was loaded from. It is not stored.
    is_thumbnail_stale: bool = False  # whether the stages changed since its after was drawn

    def list_stages(self) -> list[Stage]:
        """Return the stages in execution order. A region stage counts as one."""
        return list(StageSequence(self.stages).iterate_stages())

    def list_region_stages(self) -> list[RegionStage]:
        return [stage for stage in self.list_stages() if isinstance(stage, RegionStage)]

    def list_steering_stages(self) -> list[SteeringStage]:
        return [stage for stage in self.list_stages() if isinstance(stage, SteeringStage)]

    def get_steering_stage(self) -> SteeringStage:
        """Return the only steering stage, or raise."""
        stages = self.list_steering_stages()
        if not stages:
            raise VDCError(
                "This edit has no steering, since it was learned without a diffusion model: "
                "connect model, clip and vae to Learn Visual Condition, and learn it again."
            )
        if len(stages) > 1:
            raise VDCError(
                f"This edit is a stack with more than one steering ({len(stages)}): "
                "give each of its edits a latent node of its own."
            )
        return stages[0]


def stack_edits(first: Edit, second: Edit, summary: str = "") -> Edit:
    """Return the edit that applies `first` and then `second`."""
    edit = replace(
        first,
        stages=first.stages + second.stages,
        summary=summary,
        is_learned=first.is_learned and second.is_learned,
        name=f"{first.name} + {second.name}" if first.name and second.name else "",
        is_thumbnail_stale=True,
    )
    if (stage_count := len(edit.list_stages())) > MAX_STAGES:
        raise VDCError(
            f"Together first and second have {stage_count} stages, and the limit is {MAX_STAGES}: "
            "apply one after the other instead."
        )
    return edit
