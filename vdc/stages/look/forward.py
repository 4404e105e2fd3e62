"""The look's forward model, for fitting and for applying.

Pixels are (1, 3, height, width), divided by the look's white level, and already compressed into the
sRGB gamut. They are a tile when applying, and a row of scattered samples when fitting.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...ops.color import compute_luma
from ...ops.geometry import NormalizedBox
from .gamut import compute_light_level
from .maps import MapSource
from .terms import Pixels, Term

# Files store these values. The second clips unless the image has a high dynamic range.
ClipMode = Literal["always", "unless the picture goes beyond", "never"]

# Of the color transform, beyond 0..1. Formats 1 to 3 store no value, which means "radial". The last
# two are "nearest", after clipping what the pre-LUT terms add, as an RGB or a Lab editor does.
Extrapolation = Literal["nearest", "radial", "clip channels", "clip luma"]

type Limit = Tensor | float | None  # the highest output value, per pixel or 1.0 for all; None: none
type MapReader = Callable[[Term], Tensor]  # returns the term's combined maps at the pixels


class Activations(NamedTuple):
    unclipped_lut_input: Tensor
    lut_input: Tensor
    lut_output: Tensor
    unclipped_output: Tensor
    output: Tensor


@dataclass(frozen=True)
class LookModel:
    compute_color_change: Callable[[Tensor], Tensor]  # output minus input, for pixels in 0..1
    term_weights: Mapping[Term, Tensor]
    white_level: float  # the image value that corresponds to a pixel value of 1
    device: torch.device
    extrapolation: Extrapolation = "nearest"

    def run(self, pixels: Tensor, read_maps: MapReader, limit: Limit) -> Activations:
        unclipped_input = self.add_terms(pixels, read_maps, is_post_lut=False)
        lut_input = self.clip_lut_input(unclipped_input, limit)
        lut_output = unclipped = self.map_colors(lut_input, limit)
        if any(term.is_post_lut for term in self.term_weights):
            unclipped = self.add_terms(clip_pixels(lut_output, limit), read_maps, is_post_lut=True)
        output = self.clip_output(unclipped, limit)
        return Activations(unclipped_input, lut_input, lut_output, unclipped, output)

    def clip_lut_input(self, pixels: Tensor, limit: Limit) -> Tensor:
        if self._active_extrapolation == "clip channels":
            return clip_pixels(pixels, limit)
        if self._active_extrapolation == "clip luma":
            luma = compute_luma(pixels)
            return pixels + (clip_pixels(luma, limit) - luma)
        return pixels

    def add_terms(self, pixels: Tensor, read_maps: MapReader, is_post_lut: bool) -> Tensor:
        total, inputs = pixels, Pixels(pixels)
        for term, weights in self.term_weights.items():
            if term.is_post_lut == is_post_lut:
                total = term.add_change(total, read_maps(term), weights, inputs)
        return total

    def map_colors(self, pixels: Tensor, limit: Limit) -> Tensor:
        """Transform `clip_lut_input`'s result, extrapolating from the nearest color in 0..1."""
        if self._active_extrapolation == "clip channels" and isinstance(limit, float):
            return self.compute_color_change(pixels).add_(pixels)  # no pixel is outside 0..1
        if self._active_extrapolation == "radial":
            return self._map_colors_radially(pixels)
        nearest = pixels.clamp(0, 1)
        result = self.compute_color_change(nearest).add_(pixels).contiguous()
        excess = torch.sub(pixels, nearest, out=nearest)
        result.view(3, -1).addmm_(self._extrapolation_matrix, excess.reshape(3, -1))
        return result

    def _map_colors_radially(self, pixels: Tensor) -> Tensor:
        """Extrapolate along the ray from a gray, through the point where it leaves 0..1."""
        gray = compute_luma(pixels).clamp_(0.1, 0.5).expand_as(pixels)
        offset = pixels - gray
        distance = torch.maximum(offset / (1 - gray), -offset / gray).amax(1, True).clamp_min_(1)
        boundary_change = self.compute_color_change((gray + offset / distance).clamp_(0, 1))
        return self.compute_color_change(gray).lerp_(boundary_change, distance).add_(pixels)

    def clip_output(self, pixels: Tensor, limit: Limit) -> Tensor:
        return clip_pixels(pixels, None if limit is None else limit / self.white_level)

    @cached_property
    def _active_extrapolation(self) -> Extrapolation:
        """The others concern only the overshoot of pre-LUT terms."""
        has_pre_lut_term = not all(term.is_post_lut for term in self.term_weights)
        return self.extrapolation if has_pre_lut_term else "nearest"

    @cached_property
    def _extrapolation_matrix(self) -> Tensor:
        """The color change's secant slopes from middle gray, as (output, input).

        Each row sums to the slope from middle gray to white.
        """
        offsets = torch.eye(3, 5, device=self.device)
        offsets[:, 3] = 1
        changes = self.compute_color_change((0.5 + 0.5 * offsets)[None, :, None])[0, :, 0]
        channel_slopes, neutral_slope = (2 * (changes[:, :4] - changes[:, 4:])).split(3, 1)
        return channel_slopes + (neutral_slope - channel_slopes.sum(1, keepdim=True)) / 3


class FrameMaps:
    """The maps of a model's terms over one image, each computed on first use."""

    def __init__(self, model: LookModel, source: MapSource, is_clipped: bool) -> None:
        self._model, self._source, self._is_clipped = model, source, is_clipped
        self._combined_maps: dict[Term, Tensor] = {}

    def build_reader(self, box: NormalizedBox, tile: Tensor) -> MapReader:
        return lambda term: box.sample_maps(self._get_combined_maps(term), tile)

    @cached_property
    def lut_output(self) -> MapSource:
        """The downsampled image as the post-LUT terms receive it."""
        image = self._source.image
        read_maps = self.build_reader(NormalizedBox(), image)
        model, limit = self._model, 1.0 if self._is_clipped else None
        lut_input = model.clip_lut_input(
            model.add_terms(image, read_maps, is_post_lut=False), limit
        )
        clipped = clip_pixels(model.map_colors(lut_input, limit), limit)
        return MapSource(clipped, self._source.is_uniform)

    def _get_combined_maps(self, term: Term) -> Tensor:
        if term not in self._combined_maps:
            term_maps = term.compute_maps(
                self.lut_output if term.reads_lut_output else self._source
            )
            self._combined_maps[term] = term.combine_maps(term_maps, self._model.term_weights[term])
        return self._combined_maps[term]


def compute_limit(image: Tensor, clip_mode: ClipMode, white_level: float) -> Limit:
    """Return the limit for each pixel of `image`, which is not divided by `white_level`.

    It is 1 for a pixel in 0..1, and never above the pixel's largest channel otherwise. "always"
    keeps only the excess that a wide gamut explains, or none if the example clipped such values.
    """
    if clip_mode == "never":
        return None
    if clip_mode == "always" and white_level > 1:
        return 1.0
    peak = image.amax(1, keepdim=True)
    if clip_mode == "always":
        peak -= compute_light_level(image).sub_(1).relu_()
    return peak.clamp_min_(1)


def clip_pixels(pixels: Tensor, limit: Limit) -> Tensor:
    if limit is None:
        return pixels
    if isinstance(limit, Tensor):
        return pixels.minimum(limit).relu_()
    return pixels.clamp(0, limit)
