"""Traverses and rebuilds the stages that hold other stages."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from ..stages.base import Stage
from ..stages.mix.stage import MixStage
from ..stages.region.stage import RegionStage
from ..stages.sequence import StageSequence
from ..steering.stage import SteeringStage


def list_children(stage: Stage) -> list[list[Stage]]:
    """Return each sequence that `stage` holds."""
    match stage:
        case RegionStage() | MixStage():
            return [branch.stages for branch in stage.branches]
        case SteeringStage():
            return [stage.base.stages]
        case StageSequence():
            return [stage.stages]
    return []


def replace_children(stage: Stage, children: Sequence[Sequence[Stage]]) -> Stage:
    """Return a copy of `stage` that holds `children`, which correspond to `list_children`."""
    branches = [StageSequence(each) for each in children]
    match stage:
        case RegionStage():
            region = RegionStage.from_stored_branches(branches, stage.get_stored_settings())
            region.classifier.copy_(stage.classifier)
            return region
        case MixStage():
            return MixStage.from_stored_branches(branches, stage.get_stored_settings())
        case SteeringStage():
            return stage.with_use(stage.use, branches[0])
        case StageSequence():
            return branches[0]
    return stage


def iterate_tree(stages: Iterable[Stage]) -> Iterator[Stage]:
    """Yield each of `stages`, and every stage inside it."""
    for stage in stages:
        yield stage
        for children in list_children(stage):
            yield from iterate_tree(children)


def filter_leaves(stages: Iterable[Stage], is_kept: Callable[[Stage], bool]) -> list[Stage]:
    """Return the tree without the childless stages that `is_kept` rejects."""
    return [
        replace_children(stage, [filter_leaves(each, is_kept) for each in list_children(stage)])
        for stage in stages
        if list_children(stage) or is_kept(stage)
    ]
