"""Socket types, and the inputs and outputs that several nodes share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, get_args

from comfy_api.latest import io, ui
from torch import Tensor

from ..vdc.errors import VDCError
from ..vdc.planning import MAX_STRENGTH, MatchMode, StageMode

CATEGORY = "VDC"
GRID_CATEGORY = "VDC/in-context"
VisualCondition = io.Custom("VISUAL_CONDITION")
Settings = io.Custom("VDC_SETTINGS")
GridLayout = io.Custom("GRID_LAYOUT")
PromptModel = io.Custom("VISUAL_PROMPT_MODEL")


def get_search_aliases(*words: str) -> dict[str, Any]:
    """Return the schema's search_aliases argument, which ComfyUI 0.3.75 lacks."""
    field_names = {field.name for field in dataclasses.fields(io.Schema)}
    return {"search_aliases": list(words)} if "search_aliases" in field_names else {}


def build_ui_output(
    lines: Sequence[str], preview: Tensor | None = None, **extras: Any
) -> dict[str, Any]:
    """Return what a node shows after a run. `preview` is (1, 3, height, width)."""
    images = {} if preview is None else ui.PreviewImage(preview.movedim(1, -1)).as_dict()
    return {"text": list(lines), **images, **extras}


def validate_names(check: Callable[[str], object], *values: str | None) -> bool | str:
    """For validate_inputs: return True, or the error from `check`. A linked input is None."""
    try:
        for value in values:
            if value is not None:
                check(value)
    except VDCError as error:
        return str(error)
    return True


def unwrap_lists(lists: dict[str, list[Any]]) -> dict[str, Any]:
    """Return the single value of each input of a node that sets is_input_list."""
    if names := [name for name, values in lists.items() if len(values) != 1]:
        raise VDCError(f"{names[0]} is a list, and only images can be: give one value.")
    return {name: values[0] for name, values in lists.items()}


def create_layout_input() -> io.Input:
    return GridLayout.Input("layout", tooltip="From Visual In-Context Grid.")


def create_condition_input() -> io.Input:
    return VisualCondition.Input(
        "condition", tooltip="An edit from Learn or Load Visual Condition."
    )


def create_model_input() -> io.Input:
    return io.Model.Input(
        "model", tooltip="The model that the edit was learned on, or a fine-tune."
    )


def create_strength_input() -> io.Input:
    return io.Float.Input(
        "strength",
        default=1.0,
        min=0.0,
        max=MAX_STRENGTH,
        step=0.05,
        tooltip="1 is the edit as learned, 0 is no edit, and above 1 exaggerates it.",
    )


def create_lazy_model_inputs() -> list[io.Input]:
    """The inputs are lazy, so that no checkpoint is loaded for an edit that needs none."""
    tooltip = "Only for an edit that uses a diffusion model"
    return [
        io.Model.Input("model", optional=True, lazy=True, tooltip=f"{tooltip}."),
        io.Vae.Input("vae", optional=True, lazy=True, tooltip=f"{tooltip}: its VAE."),
    ]


def create_apply_option_inputs() -> list[io.Input]:
    return [
        io.Combo.Input(
            "stages",
            options=list(get_args(StageMode)),
            optional=True,
            tooltip="as learned uses each part as far as it proved itself on the example.",
        ),
        io.Int.Input(
            "inversion_correction",
            default=0,
            min=0,
            max=50,
            optional=True,
            tooltip="Iterations that make the steering's inversion exact. 0 is fastest.",
        ),
        io.Combo.Input(
            "match",
            options=list(get_args(MatchMode)),
            optional=True,
            tooltip="First brings frames of the example's scene to its exposure, or white balance "
            "too. In other scenes, only a clear fault of exposure is corrected.",
        ),
    ]
