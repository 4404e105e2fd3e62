"""A steering whose image is scaled, in color, tone and detail, before it is blended."""

from typing import Any, Self

from torch import Tensor

from ..ops.filters import gaussian_blur
from ..stages.mix.color_and_tone import build_gray_ramp, measure_gray_response, mix_color_and_tone
from ..stages.mix.stage import MAX_AMOUNT
from ..stages.sequence import StageSequence
from .model import DiffusionModel
from .stage import SteeringStage, SteeringUse

DETAIL_SIGMA_PX = 3.0  # it defines the result of a stored stage

type SteeringAmounts = tuple[float, float, float]  # color, tone and detail


class AdjustedSteeringStage(SteeringStage):
    """Color and tone scale the model's change to low frequencies, and detail that to the rest."""

    kind = "adjusted steering"
    amounts: SteeringAmounts = (1.0, 1.0, 1.0)

    @classmethod
    def from_stage(cls, stage: SteeringStage, amounts: SteeringAmounts) -> Self:
        adjusted = cls(stage.origin, stage.steering, stage.use, stage.base, stage.blend)
        adjusted.amounts = amounts
        return adjusted

    def with_use(self, use: SteeringUse, base: StageSequence) -> SteeringStage:
        return self.from_stage(super().with_use(use, base), self.amounts)

    def steer_tile(
        self, diffusion: DiffusionModel, tile: Tensor, strength: float, correction_iterations: int
    ) -> Tensor:
        steered = super().steer_tile(diffusion, tile, strength, correction_iterations)
        steered, (color, tone, detail) = steered.to(tile.device), self.amounts
        unchanged = self.base.transform_colors(tile)  # the detail that the base alone would have
        tile_low, steered_low, unchanged_low = (
            gaussian_blur(image, DETAIL_SIGMA_PX) for image in (tile, steered, unchanged)
        )
        response = measure_gray_response(build_gray_ramp(), build_gray_ramp()).to(tile.device)
        low = mix_color_and_tone(tile_low, steered_low, color, tone, response)
        high = (unchanged - unchanged_low).lerp(steered - steered_low, detail)
        return (low + high).clamp(0, 1)

    def get_stored_settings(self) -> dict[str, Any]:
        return super().get_stored_settings() | {"amounts": [float(x) for x in self.amounts]}

    @classmethod
    def from_stored(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        color, tone, detail = amounts = [float(amount) for amount in settings["amounts"]]
        if not all(0 <= amount <= MAX_AMOUNT for amount in amounts):
            raise ValueError(f"amounts is {amounts}, outside 0..{MAX_AMOUNT}")
        return cls.from_stage(SteeringStage.from_stored(settings, tensors), (color, tone, detail))
