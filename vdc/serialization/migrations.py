"""Reads condition files of format 1 as the stages that give the same result."""

from typing import Any

from torch import Tensor

from ..edit import Edit
from ..reporting.descriptions import describe_edit
from ..stages.base import Stage
from ..stages.format1_network import Format1NetworkStage
from ..stages.kernel import KernelStage
from ..stages.look.stage import LookStage
from ..stages.sequence import StageSequence
from ..steering.stage import SteeringStage
from .container import select_by_prefix


def read_format_1(settings: dict[str, Any], tensors: dict[str, Tensor]) -> Edit:
    finish = select_by_prefix("finish.", tensors)
    stages: list[Stage] = []
    if color := select_by_prefix("colour.", finish):
        look_settings = {"terms": [], "white": 1.0, "clips": "always"}
        stages.append(LookStage.from_stored(look_settings, {"table": color["change"]}))
    if kernel := select_by_prefix("kernel.", finish):
        stages.append(KernelStage.from_stored({}, kernel))
    if network := select_by_prefix("network.", finish):
        network["sheet"] = network.pop("paper")
        stages.append(Format1NetworkStage.from_stored({}, network))
    has_blend = bool(select_by_prefix("blend.", finish))
    use = "blended" if has_blend else "unused" if settings["has_finish"] else "alone"
    steering_settings = settings | {"use": use, "layers": "", "refinements": 0}
    steering = SteeringStage.from_stored(steering_settings, tensors | finish)
    steering.base = StageSequence(stages)
    summary = f"The edit: {', '.join(describe_edit(Edit((steering,)))) or 'nothing'}."
    if scores := [f"{name} {score:.1f}" for name, score in settings["scores"].items()]:
        summary += f"\nHeld-out PSNR in dB: {', '.join(scores)}."
    return Edit((steering,), summary, tensors.get("thumbnail"))
