"""Nodes that apply only the steering, to latents."""

from typing import Any, get_args

from comfy_api.latest import io

from ..vdc.edit import Edit
from ..vdc.host import families
from ..vdc.host.denoiser import Conditioning, levels_to_sigmas
from ..vdc.host.guider import SteeringGuider
from ..vdc.host.latents import Latent, invert_latent, steer_latent
from ..vdc.host.progress import NodeProgress
from ..vdc.steering.inversion import DEFAULT_ITERATIONS, CorrectionMethod
from . import sockets

CATEGORY = f"{sockets.CATEGORY}/latent"
AUTOMATIC = -1  # a widget value that selects the model's or the method's default


def _create_prompt_inputs() -> list[io.Input]:
    return [
        io.Conditioning.Input(
            "positive",
            optional=True,
            tooltip="A text prompt, with or without ControlNet, to follow as well as the edit.",
        ),
        io.Float.Input(
            "prompt_scale",
            default=AUTOMATIC,
            min=AUTOMATIC,
            max=30.0,
            step=0.1,
            optional=True,
            tooltip="The CFG scale of the prompt. -1: 1 for Flux and Z-Image, and else 3.5.",
        ),
    ]


class SteeredSample(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCSteeredSample",
            display_name="Steered DDIM Sample",
            category=CATEGORY,
            description="Inverts a latent and samples it back, steered by the edit.",
            inputs=[
                sockets.create_model_input(),
                sockets.create_condition_input(),
                io.Latent.Input(
                    "latent", tooltip="A plain latent, or one straight from Inversion Correction."
                ),
                sockets.create_strength_input(),
                *_create_prompt_inputs(),
            ],
            outputs=[io.Latent.Output(tooltip="The edited latent, for VAE Decode.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        condition: Edit,
        latent: Latent,
        strength: float,
        positive: Conditioning | None = None,
        prompt_scale: float = AUTOMATIC,
    ) -> io.NodeOutput:
        progress = NodeProgress(cls.hidden.unique_id)
        scale = families.resolve_prompt_scale(model, prompt_scale)
        stage = condition.get_steering_stage()
        edited = steer_latent(model, stage, latent, strength, positive, scale, progress)
        return io.NodeOutput(edited)


class InversionCorrection(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCInversionCorrection",
            display_name="Inversion Correction",
            category=CATEGORY,
            description="Inverts a latent so that unsteered sampling returns to it closely.",
            inputs=[
                sockets.create_model_input(),
                sockets.create_condition_input(),
                io.Latent.Input("latent", tooltip="A plain latent, as from VAE Encode."),
                io.Int.Input(
                    "iterations",
                    default=AUTOMATIC,
                    min=AUTOMATIC,
                    max=200,
                    tooltip="0 is plain inversion. -1: 4 for fixed point, 20 for the paper's.",
                ),
                io.Combo.Input(
                    "method",
                    options=list(get_args(CorrectionMethod)),
                    optional=True,
                    tooltip="fixed point is more accurate and faster, and needs no backward pass.",
                ),
            ],
            outputs=[
                io.Latent.Output(
                    tooltip="For Steered DDIM Sample, or a sampler that adds no noise."
                )
            ],
            hidden=[io.Hidden.unique_id],
            **sockets.get_search_aliases("invert", "unsample", "ddim inversion"),
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        condition: Edit,
        latent: Latent,
        iterations: int,
        method: CorrectionMethod = "fixed point",
    ) -> io.NodeOutput:
        progress = NodeProgress(cls.hidden.unique_id)
        iterations = DEFAULT_ITERATIONS[method] if iterations == AUTOMATIC else iterations
        stage = condition.get_steering_stage()
        return io.NodeOutput(invert_latent(model, stage, latent, iterations, method, progress))


class SteeringGuiderNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCSteeringGuider",
            display_name="Visual Steering Guider",
            category=CATEGORY,
            description="The steering for SamplerCustomAdvanced. Use it with DisableNoise, euler "
            "and a latent from Inversion Correction.",
            inputs=[
                sockets.create_model_input(),
                sockets.create_condition_input(),
                sockets.create_strength_input(),
                *_create_prompt_inputs(),
            ],
            outputs=[
                io.Guider.Output(
                    display_name="guider",
                    tooltip="Steers the steps whose sigmas are within the edit's range.",
                ),
                io.Sigmas.Output(
                    display_name="sigmas", tooltip="The noise levels that the edit was learned on."
                ),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        condition: Edit,
        strength: float,
        positive: Conditioning | None = None,
        prompt_scale: float = AUTOMATIC,
    ) -> io.NodeOutput:
        stage = condition.get_steering_stage()
        families.require_origin(model, stage.origin)
        scale = families.resolve_prompt_scale(model, prompt_scale)
        guider = SteeringGuider(model, stage, strength, positive, scale)
        return io.NodeOutput(guider, levels_to_sigmas(model, stage.steering.levels))
