"""A look that is being fitted: its residuals on the samples, and their Jacobians.

Residuals are (3, samples), and a Jacobian is (weights, 3, samples).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Self

import torch
from torch import Tensor

from ...ops.geometry import DOWNSAMPLED_SIDE_PX, downsample_image
from .color_basis import (
    FINITE_DIFFERENCE_STEP,
    GROUPS,
    WEIGHT_COUNT,
    ColorTransform,
    chain_jacobians,
)
from .config import LookConfig
from .forward import (
    Activations,
    ClipMode,
    Extrapolation,
    FrameMaps,
    Limit,
    LookModel,
    MapReader,
    clip_pixels,
    compute_limit,
)
from .lut import LUT_SIZE, LutSampler, build_lut_colors
from .maps import MapSource
from .priors import compute_output_precision
from .samples import Samples
from .stage import LookStage
from .terms import Pixels, Term

MAP_LUT_SIZE = 13  # of the LUT that transforms the downsampled images during fitting
MIN_CLIPPED_LUT_OUTPUT = -0.25  # entries below 0 preserve the corner at which a channel clips
POST_LUT_STEP = 0.01  # of the finite difference through the post-LUT terms
PRIOR_VARIANCES = torch.tensor([group.variance for group in GROUPS])


class SampledMaps:
    """The maps of any term at the samples, cached."""

    def __init__(self, samples: Samples, sources: Sequence[MapSource]) -> None:
        self.sources, self._samples = sources, samples
        self._cache: dict[Term, Tensor] = {}

    def read_maps(self, term: Term) -> Tensor:
        """Return (maps, channels, 1, samples)."""
        term = replace(term, is_post_lut=False)
        if term not in self._cache:
            pair_maps = [term.compute_maps(source) for source in self.sources]
            self._cache[term] = self._samples.read_maps(pair_maps)
        return self._cache[term]


@dataclass(frozen=True)
class LookProblem:
    """The data and settings that stay constant while the weights change."""

    samples: Samples
    white_level: float
    clip_mode: ClipMode
    config: LookConfig
    check_cancelled: Callable[[], None]
    map_side_px: int = DOWNSAMPLED_SIDE_PX  # of the images that maps are computed from

    @cached_property
    def pixels(self) -> Pixels:
        return Pixels(self.samples.before[None, :, None])

    @cached_property
    def limit(self) -> Limit:
        return compute_limit(self.pixels.rgb * self.white_level, self.clip_mode, self.white_level)

    @cached_property
    def input_maps(self) -> SampledMaps:
        sources = [
            MapSource(downsample_image(image, self.map_side_px) / self.white_level)
            for image in self.samples.downsampled_images
        ]
        return SampledMaps(self.samples, sources)

    @cached_property
    def output_precision(self) -> Tensor:
        return compute_output_precision(self.samples, self.config)


@dataclass(frozen=True)
class LookFit:
    """A look's structure and weights, evaluated lazily on its problem's samples."""

    problem: LookProblem
    color_weights: Tensor  # (WEIGHT_COUNT,)
    term_weights: Mapping[Term, Tensor] = field(default_factory=dict)
    gamut_width: float = 0.0  # of the color transform's working space
    extrapolation: Extrapolation = "nearest"
    group_variances: Tensor = field(default_factory=PRIOR_VARIANCES.clone)  # on the CPU

    @classmethod
    def from_identity(cls, problem: LookProblem) -> Self:
        weights = problem.samples.before.new_zeros(WEIGHT_COUNT)
        return cls(problem, weights, extrapolation=problem.config.extrapolations[0])

    def build_stage(self, lut_size: int = LUT_SIZE) -> LookStage:
        """Return the stage, on the samples' device. Only one of LUT_SIZE can be saved."""
        stage = LookStage(
            list(self.term_weights),
            self.problem.white_level,
            self.problem.clip_mode,
            self.extrapolation,
        )
        stage.to(self.color_weights.device)
        stage.lut = self._sample_color_transform(lut_size)
        for target, source in zip(
            stage.get_term_weights(), self.term_weights.values(), strict=True
        ):
            target.copy_(source)
        return stage

    @cached_property
    def model(self) -> LookModel:
        transform = self._color_transform

        def compute_color_change(pixels: Tensor) -> Tensor:
            return transform(pixels[0, :, 0])[None, :, None] - pixels

        white_level, device = self.problem.white_level, self.color_weights.device
        return LookModel(
            compute_color_change, self.term_weights, white_level, device, self.extrapolation
        )

    @cached_property
    def activations(self) -> Activations:
        read_maps = self._build_reader(lambda: self._lut_output_maps)
        return self.model.run(self.problem.pixels.rgb, read_maps, self.problem.limit)

    @cached_property
    def residuals(self) -> Tensor:
        return self.problem.samples.after - self.activations.output[0, :, 0]

    @cached_property
    def error(self) -> float:
        """The robust error on the samples that the weights are fitted to."""
        return compute_robust_error(self.residuals, self.problem.config)

    @cached_property
    def post_lut_pixels(self) -> Pixels:
        return Pixels(clip_pixels(self.activations.lut_output, self.problem.limit))

    def measure_overshoot(self) -> float:
        """Return the mean distance from 0..1 of the pre-LUT terms' result, over `error`."""
        pixels = self.activations.unclipped_lut_input
        return float((pixels - pixels.clamp(0, 1)).abs().mean()) / max(self.error, 1e-9)

    def compute_color_jacobian(self) -> Tensor:
        """Return the Jacobian of the unclipped output with respect to the color weights."""
        return self._color_jacobians[1]

    def compute_term_jacobian(self, term: Term) -> Tensor:
        """The same for the weights of `term`, which need not be one of the look's terms."""
        maps = self._lut_output_maps if term.reads_lut_output else self.problem.input_maps
        if term.is_post_lut:
            return term.compute_jacobian(maps.read_maps(term), self.post_lut_pixels)
        jacobian = term.compute_jacobian(maps.read_maps(term), self.problem.pixels)
        return chain_jacobians(jacobian, self._pre_lut_jacobian)

    @cached_property
    def _pre_lut_jacobian(self) -> Tensor:
        """With respect to the sum of the pre-LUT terms."""
        by_lut_input, pixels = self._color_jacobians[0], self.activations.unclipped_lut_input
        if self.extrapolation == "nearest":
            return by_lut_input
        steps = FINITE_DIFFERENCE_STEP * torch.eye(3, device=pixels.device)[..., None, None]
        shifted = self.model.clip_lut_input(pixels + steps, self.problem.limit)
        clip_jacobian = (shifted - self.activations.lut_input)[:, :, 0] / FINITE_DIFFERENCE_STEP
        return chain_jacobians(clip_jacobian, by_lut_input)

    @cached_property
    def _color_transform(self) -> ColorTransform:
        return ColorTransform(self.color_weights, self.gamut_width)

    @cached_property
    def _color_jacobians(self) -> tuple[Tensor, Tensor]:
        """With respect to the LUT's input and the color weights, at the nearest color in 0..1."""
        colors = self.activations.lut_input[0, :, 0].clamp(0, 1)
        has_post_lut_term = any(term.is_post_lut for term in self.term_weights)
        slope = self._compute_post_lut_slope() if has_post_lut_term else 1.0
        return self._color_transform.compute_jacobians(colors, slope)

    def _compute_post_lut_slope(self) -> Tensor:
        """Return the output's derivative under a uniform shift of the LUT's output."""

        @cache
        def shift_maps() -> SampledMaps:
            images = (source.image for source in self._lut_output_maps.sources)
            sources = [MapSource(image + POST_LUT_STEP) for image in images]
            return SampledMaps(self.problem.samples, sources)

        pixels = self.post_lut_pixels.rgb + POST_LUT_STEP
        shifted = self.model.add_terms(pixels, self._build_reader(shift_maps), is_post_lut=True)
        return (shifted - self.activations.unclipped_output)[0, :, 0] / POST_LUT_STEP

    @cached_property
    def _lut_output_maps(self) -> SampledMaps:
        sampler = LutSampler(self._sample_color_transform(MAP_LUT_SIZE))
        model = replace(self.model, compute_color_change=sampler)
        sources = [
            FrameMaps(model, source, self.problem.limit is not None).lut_output
            for source in self.problem.input_maps.sources
        ]
        return SampledMaps(self.problem.samples, sources)

    def _build_reader(self, get_lut_output_maps: Callable[[], SampledMaps]) -> MapReader:
        def read_maps(term: Term) -> Tensor:
            maps = get_lut_output_maps() if term.reads_lut_output else self.problem.input_maps
            return term.combine_maps(maps.read_maps(term), self.term_weights[term])

        return read_maps

    def _sample_color_transform(self, lut_size: int) -> Tensor:
        colors = build_lut_colors(lut_size, self.color_weights.device)[0, :, 0]
        outputs = self._color_transform(colors)
        if self.problem.clip_mode != "never":
            outputs.clamp_min_(MIN_CLIPPED_LUT_OUTPUT)
        return (outputs - colors).view(3, lut_size, lut_size, lut_size)


def compute_robust_error(residuals: Tensor, config: LookConfig) -> float:
    """Return the power mean (p=1.5) of abs(`residuals`), clamped to `config.outlier_residual`."""
    magnitudes = residuals.abs().clamp_max_(config.outlier_residual)
    return float(magnitudes.sqrt().mul_(magnitudes).mean()) ** (1 / 1.5)
