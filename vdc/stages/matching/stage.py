"""The stage that `match` adds to an edit while it is applied. It is never stored."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...models.encoder import EncoderProvider
from ...ops.color import compute_luma, decode_srgb, encode_srgb
from ...ops.geometry import NormalizedBox
from ...ops.ramp import apply_ramp
from ..base import Capabilities, ImageContext, Stage, TileTransform
from .config import DEFAULT_CONFIG, MatchingConfig
from .estimation import estimate_gain
from .highlights import estimate_white_lift, restore_highlights
from .patches import PatchGrid, PatchSet
from .prior import ExposurePrior

# Returns one set for each target image, or none if the encoder cannot match them.
type TargetLoader = Callable[[EncoderProvider, torch.device], Sequence[PatchSet]]


class MatchingStage(Stage):
    """Multiplies linear light by the matched gain or, as far as that is uncertain, the prior's.

    The edit's own `normalization` runs first, unclipped, so that the gain can undo its error.
    """

    def __init__(
        self,
        load_targets: TargetLoader,
        prior: ExposurePrior,
        matches_balance: bool,
        normalization: Stage | None = None,
        config: MatchingConfig = DEFAULT_CONFIG,
    ) -> None:
        super().__init__()
        self._load_targets, self._prior, self._normalization = load_targets, prior, normalization
        self._matches_balance, self._config = matches_balance, config

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(is_pointwise_per_image=True, updates_image_context=True)

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        image, normalize = context.downsampled_image, None
        white = image.new_ones(1, 3, 1, 1)
        if self._normalization is not None:
            unclipped_context = replace(context, is_out_of_range=True)
            normalize = self._normalization.build_tile_transform(unclipped_context)
            image, white = (normalize(each, NormalizedBox()) for each in (image, white))
        targets = self._load_targets(context.encoder, image.device)
        white = decode_srgb(white[0])
        gain, confidence = self._estimate_gain(image, white, targets, context.encoder)
        white = white * gain
        white_lift = confidence * (estimate_white_lift(targets, white) if targets else 0)

        def transform_tile(tile: Tensor, box: NormalizedBox) -> Tensor:
            original = decode_srgb(tile)
            result = gain * (original if normalize is None else decode_srgb(normalize(tile, box)))
            result = restore_highlights(result, original, white, white_lift, self._config)
            return context.clip_result(encode_srgb(result))

        return transform_tile

    def _estimate_gain(
        self, image: Tensor, white: Tensor, targets: Sequence[PatchSet], encoder: EncoderProvider
    ) -> tuple[Tensor, Tensor]:
        """Return the gain, (3, 1, 1), and the scalar confidence in the matches, in 0..1.

        `white`, (3, 1, 1), is the linear light at which `image` is clipped.
        """
        config = self._config
        stops = self._prior.estimate_stops(image).expand(3, 1, 1)
        confidence = stops.new_zeros(())
        if targets:
            patches = PatchGrid.from_image(encode_srgb(decode_srgb(image) / white), encoder)
            estimate = estimate_gain(targets, patches, config.estimation)
            confidence = apply_ramp(estimate.evidence, config.estimation.evidence_ramp)
            stops = stops.lerp(estimate.stops[:, None, None] - white.log2(), confidence)
        if not self._matches_balance:
            stops = compute_luma(stops).expand(3, 1, 1)
        return stops.clamp(-config.max_gain_stops, config.max_gain_stops).exp2(), confidence
