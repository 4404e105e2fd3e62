"""The look as a stage of an edit."""

from collections.abc import Callable, Sequence
from typing import Any, Self, get_args

import torch
from torch import Tensor

from ...ops.geometry import NormalizedBox
from ..base import Capabilities, ImageContext, Stage, TileTransform
from .forward import ClipMode, Extrapolation, FrameMaps, Limit, LookModel, compute_limit
from .gamut import compress_gamut, compute_compression, is_high_dynamic_range
from .lut import LUT_SIZE, LutSampler
from .maps import MapSource
from .terms import Term

MAX_TERM_COUNT = 16
MAX_WHITE_LEVEL = 1e6


class LookStage(Stage):
    kind = "look"
    lut: Tensor  # (3, size, size, size): output minus input, both divided by `white_level`

    def __init__(
        self,
        terms: Sequence[Term] = (),
        white_level: float = 1.0,
        clip_mode: ClipMode = "unless the picture goes beyond",
        extrapolation: Extrapolation = "nearest",
    ) -> None:
        """Build the identity. `white_level` is the input value of the LUT's last entry."""
        super().__init__()
        if len(terms) > MAX_TERM_COUNT:
            raise ValueError(f"the look has {len(terms)} terms, more than {MAX_TERM_COUNT}")
        if not 1 <= white_level < MAX_WHITE_LEVEL:
            raise ValueError(f"the look has white={white_level}, outside 1..{MAX_WHITE_LEVEL:g}")
        if clip_mode not in get_args(ClipMode):
            raise ValueError(f"the look has clips={clip_mode!r}, not one of {get_args(ClipMode)}")
        if extrapolation not in get_args(Extrapolation):
            raise ValueError(f"the look has an unknown extrapolation={extrapolation!r}")
        self.extrapolation = extrapolation
        self.terms, self.white_level, self.clip_mode = list(terms), float(white_level), clip_mode
        self.register_buffer("lut", torch.zeros(3, LUT_SIZE, LUT_SIZE, LUT_SIZE))
        for index, term in enumerate(terms):
            self.register_buffer(f"term_weights_{index}", torch.zeros(term.weight_shape))

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            is_pointwise=not self.terms, transforms_colors=True, updates_image_context=True
        )

    def get_term_weights(self) -> list[Tensor]:
        """Return the stage's own weight tensors, in the order of `terms`."""
        return [self.get_buffer(f"term_weights_{index}") for index in range(len(self.terms))]

    def build_model(self) -> LookModel:
        term_weights = dict(zip(self.terms, self.get_term_weights(), strict=True))
        sampler, device = LutSampler(self.lut), self.lut.device
        return LookModel(sampler, term_weights, self.white_level, device, self.extrapolation)

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        clip_mode = self.clip_mode
        may_be_unclipped = clip_mode == "unless the picture goes beyond" and context.is_out_of_range
        if may_be_unclipped and is_high_dynamic_range(context.downsampled_image):
            clip_mode = "never"
        return self._build_transform(
            lambda: context.downsampled_image, clip_mode, context.is_out_of_range, is_uniform=False
        )

    def transform_colors(self, colors: Tensor) -> Tensor:
        transform = self._build_transform(
            lambda: colors, self.clip_mode, is_out_of_range=True, is_uniform=True
        )
        return transform(colors, NormalizedBox())

    def _build_transform(
        self,
        get_downsampled_image: Callable[[], Tensor],
        clip_mode: ClipMode,
        is_out_of_range: bool,
        is_uniform: bool,
    ) -> TileTransform:
        """A pixel in 0..1 has the same result for either `is_out_of_range`. False is faster."""
        model, white_level = self.build_model(), self.white_level
        image = get_downsampled_image() if self.terms else self.lut.new_zeros(1, 3, 1, 1)
        if is_out_of_range:
            image = compress_gamut(image, compute_compression(image))
        maps = FrameMaps(model, MapSource(image / white_level, is_uniform), clip_mode != "never")

        def transform_tile(tile: Tensor, box: NormalizedBox) -> Tensor:
            limit = None if clip_mode == "never" else 1.0
            return run_model(tile, box, limit)

        def transform_extended_tile(tile: Tensor, box: NormalizedBox) -> Tensor:
            compression = compute_compression(tile)
            tile = compress_gamut(tile, compression)
            result = run_model(tile, box, compute_limit(tile, clip_mode, white_level))
            return compress_gamut(result, -compression)

        def run_model(tile: Tensor, box: NormalizedBox, limit: Limit) -> Tensor:
            read_maps = maps.build_reader(box, tile)
            if white_level == 1:
                return model.run(tile, read_maps, limit).output
            return model.run(tile / white_level, read_maps, limit).output.mul_(white_level)

        return transform_extended_tile if is_out_of_range else transform_tile

    def get_stored_settings(self) -> dict[str, Any]:
        terms = [term.get_stored_settings() for term in self.terms]
        settings = {"terms": terms, "white": self.white_level, "clips": self.clip_mode}
        if self.extrapolation != "radial":  # a journal hashes the settings of released files
            settings["extrapolation"] = self.extrapolation
        return settings

    def get_stored_tensors(self) -> dict[str, Tensor]:
        weights = {f"weights{index}": each for index, each in enumerate(self.get_term_weights())}
        return {"table": self.lut} | weights

    @classmethod
    def from_stored_settings(cls, settings: dict[str, Any]) -> Self:
        terms = [Term.from_stored_settings(term) for term in settings["terms"]]
        extrapolation = settings.get("extrapolation", "radial")
        return cls(terms, settings["white"], settings["clips"], extrapolation)
