"""Blends several stage sequences by masks that are predicted from each image's content."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, Self, cast, get_args

import torch
from torch import Tensor, nn

from ...errors import VDCError
from ...models.encoder import EncoderProvider
from ...ops.geometry import NormalizedBox
from ..base import (
    Capabilities,
    ImageContext,
    Stage,
    TileTransform,
    collect_stored_tensors,
    list_stored_entries,
)
from ..sequence import StageSequence
from .adaptation import adapt_object_scores
from .classifier import FEATURE_COUNT, compute_features, compute_scores
from .masks import RegionMasks
from .matting import compute_object_coefficients
from .refinement import compute_mask_coefficients, compute_probabilities

MAX_BRANCH_COUNT = 8

# How scores become masks. "object" adds self-training, the dropping of islands and hair matting.
Refinement = Literal["plain", "object"]


class RegionStage(Stage):
    """Branch 0 is the base, which every pixel outside the regions gets. Each other is a region."""

    kind = "region"
    classifier: Tensor  # (FEATURE_COUNT, branches), or empty

    def __init__(
        self,
        branches: Sequence[StageSequence],
        encoder_sha256: str | None,
        refinement: Refinement = "plain",
    ) -> None:
        """Without `encoder_sha256` there is no classifier, and the user supplies the one region."""
        super().__init__()
        max_count = MAX_BRANCH_COUNT if encoder_sha256 else 2
        if not 2 <= len(branches) <= max_count:
            raise ValueError(f"the region has {len(branches)} branches, outside 2..{max_count}")
        if encoder_sha256 is not None and not re.fullmatch("[0-9a-f]{64}", encoder_sha256):
            raise ValueError("the region's encoder is not a SHA-256 hash")
        if refinement not in get_args(Refinement):
            raise ValueError(f"the region's refinement is not one of {get_args(Refinement)}")
        self._branches, self.encoder_sha256 = nn.ModuleList(branches), encoder_sha256
        self.refinement = refinement
        row_count = FEATURE_COUNT if encoder_sha256 else 0
        self.register_buffer("classifier", torch.zeros(row_count, len(branches)))

    @property
    def branches(self) -> list[StageSequence]:
        return cast(list[StageSequence], list(self._branches))

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            halo_px=max(branch.capabilities.halo_px for branch in self.branches),
            transforms_colors=self.branches[0].capabilities.transforms_colors,
            updates_image_context=True,
            needs_encoder=self.encoder_sha256 is not None,
        )

    def require_inputs(self, encoder: EncoderProvider, has_region: bool) -> None:
        """Raise unless the masks can be computed, given whether the user supplies a region."""
        if has_region and len(self.branches) == 2:
            return
        if self.encoder_sha256 is None:
            raise VDCError(
                "This edit was learned from a region mask without the image encoder, so it cannot "
                f"find the region itself: connect a mask to region, or {encoder.installation_hint} "
                "and learn it again."
            )
        encoder.require_sha256(self.encoder_sha256)

    def predict_masks(self, context: ImageContext) -> RegionMasks:
        """Run the encoder once, unless `context.region` makes it unnecessary."""
        supplied = context.region
        self.require_inputs(context.encoder, supplied is not None)
        if supplied is not None and len(self.branches) == 2:
            return RegionMasks(None, supplied)
        image = context.large_image.clamp(0, 1)
        is_supplied = supplied is not None
        compute = partial(self._compute_coefficients, context.encoder, image, is_supplied)
        key = (self.refinement, is_supplied)
        return RegionMasks(context.encoder.memoize(compute, key, image, self.classifier), supplied)

    def _compute_coefficients(
        self, encoder: EncoderProvider, image: Tensor, is_union_supplied: bool
    ) -> Tensor:
        features = compute_features(encoder, image)
        scores = compute_scores(self.classifier.to(image.device), features)
        if self.refinement == "object":
            scores = adapt_object_scores(scores, features)
        if is_union_supplied:
            return compute_mask_coefficients(image, compute_probabilities(image, scores[:, 1:]))
        probabilities = compute_probabilities(image, scores)
        if self.refinement == "object":
            return compute_object_coefficients(image, probabilities)
        return compute_mask_coefficients(image, probabilities[:, 1:])

    def build_tile_transform(self, context: ImageContext) -> TileTransform:
        masks = self.predict_masks(context)
        context.report_region(masks.evaluate_union)
        evaluate_frame = cache(lambda: masks.render_masks(context.large_image, NormalizedBox()))

        def get_branch_mask(index: int) -> Tensor:
            return evaluate_frame()[:, index, None]

        transforms = [
            branch.build_tile_transform(
                replace(context, get_branch_mask=partial(get_branch_mask, index))
            )
            for index, branch in enumerate(self.branches)
        ]

        def transform_tile(tile: Tensor, box: NormalizedBox) -> Tensor:
            first, *others = masks.list_present_branches(box)
            result = transforms[first](tile, box)
            if not others:
                return result
            weights, blended = masks.render_masks(tile, box), result.clone()
            for index in others:
                blended.addcmul_(weights[:, index, None], transforms[index](tile, box) - result)
            return blended

        return transform_tile

    def transform_colors(self, colors: Tensor) -> Tensor:
        return self.branches[0].transform_colors(colors)

    def get_stored_settings(self) -> dict[str, Any]:
        branches = [list_stored_entries(branch.iterate_stages()) for branch in self.branches]
        settings = {"encoder": self.encoder_sha256, "branches": branches}
        return (
            settings if self.refinement == "plain" else settings | {"refinement": self.refinement}
        )

    @classmethod
    def from_stored_branches(
        cls, branches: Sequence[StageSequence], settings: dict[str, Any]
    ) -> Self:
        """As `from_stored_settings`, given the branches that `settings` lists."""
        return cls(branches, settings["encoder"], settings.get("refinement", "plain"))

    def get_stored_tensors(self) -> dict[str, Tensor]:
        tensors = {"classifier": self.classifier}
        for index, branch in enumerate(self.branches):
            tensors |= collect_stored_tensors(f"branches.{index}.", branch.iterate_stages())
        return tensors
