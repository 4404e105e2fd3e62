"""Fits and cross-validates an adaptive look of either mapping, on subsets of the samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ...data.color_sample import ColorSample
from ...data.splits import assign_pair_folds
from ...progress import CancelCheck
from .fit import (
    AdaptiveConfig,
    PairMoments,
    compute_sample_residuals,
    detect_inversion,
    fit_adaptive_look,
)
from .metered_fit import fit_metered_look
from .stage import AdaptiveLookStage


@dataclass(frozen=True)
class AdaptiveFitter:
    """Indices refer to `samples`. Stages are returned on their device."""

    samples: Sequence[ColorSample]
    moments: PairMoments
    config: AdaptiveConfig
    is_metered: bool = False

    @classmethod
    def from_samples(cls, samples: Sequence[ColorSample], config: AdaptiveConfig) -> Self:
        return cls(samples, PairMoments.from_samples(samples, detect_inversion(samples)), config)

    def replace_samples(self, leading: Sequence[ColorSample]) -> Self:
        """Return a fitter whose first samples are `leading`."""
        moments = PairMoments.from_samples(leading, self.moments.is_inverted).append_pairs(
            self.moments.select_pairs(range(len(leading), len(self.samples)))
        )
        return replace(self, samples=[*leading, *self.samples[len(leading) :]], moments=moments)

    def fit_stage(self, indices: Sequence[int]) -> AdaptiveLookStage:
        if self.is_metered:
            stage = fit_metered_look([self.samples[i] for i in indices], self.moments.is_inverted)
        else:
            stage = fit_adaptive_look(self.moments.select_pairs(indices), self.config)
        return stage.to(self.samples[0].before.device)

    def cross_validate(
        self, check_cancelled: CancelCheck, train_step: int = 1
    ) -> tuple[list[AdaptiveLookStage], Tensor]:
        """Return each pair's held-out stage, and its residuals as `compute_sample_residuals` does.

        Each fold is fitted to every `train_step`-th of the other pairs.
        """
        stages, count = dict[int, AdaptiveLookStage](), len(self.samples)
        residuals = torch.empty(count, 3, 1, self.samples[0].weight.numel())
        for rank, fold in enumerate(assign_pair_folds(count)):
            check_cancelled()
            others = sorted(set(range(count)) - set(fold))[rank % train_step :: train_step]
            stage = self.fit_stage(others)
            residuals[fold] = compute_sample_residuals(stage, [self.samples[i] for i in fold])
            stages |= dict.fromkeys(fold, stage)
        return [stages[index] for index in range(count)], residuals
