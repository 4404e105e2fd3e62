"""Learning an edit."""

from typing import Any, get_args

from comfy_api.latest import io
from torch import Tensor

from ..vdc.config import PRESETS, AugmentationMode
from ..vdc.errors import VDCError
from ..vdc.host.editing import ModelInputs, learn_from_images
from ..vdc.host.encoder import get_encoder_fingerprint
from ..vdc.host.progress import NodeProgress
from ..vdc.learn import LearnResult
from ..vdc.reporting.settings import describe_settings
from ..vdc.steering.generators import GeneratorKind
from . import sockets

PRESET = "preset"
MIN_DEPTH = 0.05  # below this, 40 steps would share timesteps


def create_preset_inputs() -> list[io.Input]:
    return [
        io.Combo.Input(
            "preset",
            options=list(PRESETS),
            tooltip="standard suits most work. With a model, draft is quick enough for a "
            "CPU, and paper is the slow published recipe.",
        ),
        io.Int.Input(
            "seed",
            default=0,
            min=0,
            max=2**64 - 1,
            control_after_generate=False,  # or each run would learn the edit again
            tooltip="The same seed learns the same edit.",
        ),
    ]


def create_learn_outputs() -> list[io.Output]:
    return [
        sockets.VisualCondition.Output(display_name="condition", tooltip="The learned edit."),
        io.Image.Output(
            display_name="report", tooltip="Before, result, after, and where they differ."
        ),
        io.String.Output(display_name="summary", tooltip="What was learned, and how well."),
    ]


def build_learn_output(result: LearnResult) -> io.NodeOutput:
    edit = result.edit
    # The result's preview replaces the last live preview.
    ui_output = sockets.build_ui_output([edit.summary], result.preview)
    return io.NodeOutput(edit, result.report.movedim(1, -1), edit.summary, ui=ui_output)


class LearnCondition(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCLearnCondition",
            display_name="Learn Visual Condition",
            category=sockets.CATEGORY,
            description="Learns the edit that turns each before image into its after.",
            inputs=[
                io.Image.Input("before", tooltip="One or more images before the edit."),
                io.Image.Input("after", tooltip="The same images after the edit, in order."),
                *create_preset_inputs(),
                io.Model.Input(
                    "model",
                    optional=True,
                    tooltip="Only for edits that depend on what things are. It is not changed.",
                ),
                io.Clip.Input("clip", optional=True, tooltip="The model's text encoder."),
                io.Vae.Input("vae", optional=True, tooltip="The model's VAE."),
                sockets.Settings.Input(
                    "settings", optional=True, tooltip="Changes to the preset, for experts."
                ),
                io.Mask.Input(
                    "mask", optional=True, tooltip="Where the before was edited, if only in a part."
                ),
                io.Mask.Input(
                    "region",
                    optional=True,
                    tooltip="The part that was edited differently, if it is not found by itself.",
                ),
            ],
            outputs=create_learn_outputs(),
            hidden=[io.Hidden.unique_id],
            is_input_list=True,
            **sockets.get_search_aliases(
                "style", "example", "before after", "color grade", "copy edit", "preset"
            ),
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        return get_encoder_fingerprint()

    @classmethod
    def execute(
        cls,
        before: list[Tensor],
        after: list[Tensor],
        mask: list[Tensor] | None = None,
        region: list[Tensor] | None = None,
        **lists: list[Any],
    ) -> io.NodeOutput:
        inputs = sockets.unwrap_lists(lists)
        preset, overrides = inputs["preset"], inputs.get("settings", {})
        config = PRESETS[preset].with_overrides(overrides)
        progress = NodeProgress(cls.hidden.unique_id)
        model_inputs = ModelInputs(inputs.get("model"), inputs.get("vae"), inputs.get("clip"))
        settings = describe_settings(preset, overrides, inputs["seed"])
        result = learn_from_images(
            model_inputs, before, after, mask, config, inputs["seed"], progress, settings, region
        )
        return build_learn_output(result)


class LearnSettings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def create_count_input(name: str, maximum: int, tooltip: str) -> io.Input:
            return io.Int.Input(
                name, default=0, min=0, max=maximum, tooltip=f"{tooltip} 0: the preset's."
            )

        return io.Schema(
            node_id="VDCLearnSettings",
            display_name="Visual Condition Settings",
            category=sockets.CATEGORY,
            description="Overrides parts of a preset. At its defaults, it changes nothing.",
            inputs=[
                io.Float.Input(
                    "path_depth",
                    default=0.0,
                    min=0.0,
                    max=1.0,
                    step=0.05,
                    tooltip="How far into noise the path goes; 0.6 can change content. "
                    "0: the preset's.",
                ),
                create_count_input(
                    "steps", 40, "Steps along the path. A deeper path gets more by itself."
                ),
                io.Float.Input(
                    "scale",
                    default=7.0,
                    min=0.0,
                    max=20.0,
                    step=0.5,
                    tooltip="How hard the steering pushes; above 1. 0: the preset's.",
                ),
                create_count_input("iterations", 10_000, "The most updates of the steering."),
                create_count_input("batch", 16, "Crops in each update."),
                io.Float.Input(
                    "learning_rate",
                    default=0.0,
                    min=0.0,
                    max=1000.0,
                    step=0.0001,
                    tooltip="Adam's first rate. 0: the preset's.",
                ),
                io.Combo.Input(
                    "augmentation",
                    options=[PRESET, *get_args(AugmentationMode)],
                    tooltip="checked keeps those under which the edit stays true.",
                ),
                io.Combo.Input(
                    "pixel_loss",
                    options=[PRESET, "on", "off"],
                    tooltip="Whether decoded pixels are compared as well as latents.",
                ),
                io.Boolean.Input(
                    "condition_steering",
                    default=True,
                    tooltip="Off samples from the learned context directly and ignores scale.",
                ),
                io.Combo.Input(
                    "generator",
                    options=list(get_args(GeneratorKind)),
                    tooltip="What produces the contexts. The rest are the paper's ablations.",
                ),
                io.Boolean.Input(
                    "finish",
                    default=True,
                    tooltip="Off learns the steering alone, whose result leaves through the VAE.",
                ),
                create_count_input(
                    "finish_steps", 100_000, "Updates that tune the detail network."
                ),
                io.Conditioning.Input(
                    "text",
                    optional=True,
                    tooltip="The input of the 'from text' generator. Without it, the empty prompt.",
                ),
            ],
            outputs=[
                sockets.Settings.Output(
                    display_name="settings", tooltip="For Learn Visual Condition."
                )
            ],
        )

    @classmethod
    def execute(
        cls,
        path_depth: float,
        scale: float,
        pixel_loss: str,
        condition_steering: bool,
        finish: bool,
        text: list[list[Any]] | None = None,
        **config_fields: Any,
    ) -> io.NodeOutput:
        changes = {k: value for k, value in config_fields.items() if value not in (0, PRESET)}
        changes["finish"] = finish
        if 0 < scale <= 1:
            raise VDCError(
                f"A scale of {scale} does not steer: give one above 1, or 0 for the preset's."
            )
        if scale or not condition_steering:
            changes["scale"] = scale * condition_steering
        if path_depth:
            changes["path_depth"] = max(path_depth, MIN_DEPTH)
        if pixel_loss != PRESET:
            changes["pixel_loss"] = pixel_loss == "on"
        if text is not None:
            changes["text_context"] = text[0][0][0].float().cpu()
        return io.NodeOutput(changes)
