"""Cross-validates an adaptive look on the samples of all pairs, before any is loaded in full."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Self

import torch
from torch import Tensor

from ..data.color_sample import ColorSample
from ..data.dataset import AdaptiveEvidence
from ..ops.color import compute_luma
from ..ops.geometry import NormalizedBox
from ..ops.least_squares import NormalEquations
from ..progress import CancelCheck
from ..stages.adaptive.fit import stack_samples
from ..stages.adaptive.fitter import AdaptiveFitter
from ..stages.adaptive.stage import AdaptiveLookStage
from .candidates import ERROR_FLOOR, Candidate, select_candidate
from .config import SelectionConfig

DEVIATION_PER_MAD = 1.48  # of a normal distribution
COLOR_BINS_PER_CHANNEL = 8
POLYNOMIAL_DEGREE = 3
POLYNOMIAL_RIDGE = 1e-3
MAX_POLYNOMIAL_PAIRS = 64


@dataclass(frozen=True)
class PairSurvey:
    """Each pair's result under a fit without it. Indices refer to `samples`: at least 3."""

    fitter: AdaptiveFitter
    stages: list[AdaptiveLookStage]  # for each pair, the fit that left it out
    residuals: Tensor  # (pairs, 3, 1, pixels) on the CPU, whose squares sum to 3 times the MSE
    config: SelectionConfig

    @classmethod
    def from_samples(
        cls, samples: Sequence[ColorSample], config: SelectionConfig, check_cancelled: CancelCheck
    ) -> Self:
        """Survey with the mapping that predicts the held-out pairs better."""
        curves = AdaptiveFitter.from_samples(samples, config.adaptive)
        fitters, candidates = [(curves, 1.0)], []
        # A positive's exposure is left to the normalization, which a small lamp cannot mislead.
        if curves.moments.is_inverted:
            fitters.append((replace(curves, is_metered=True), config.adaptive.film_penalty))
        for fitter, penalty in fitters:
            survey = cls(fitter, *fitter.cross_validate(check_cancelled), config)
            candidates.append(Candidate(survey, compute_mean_error(survey.residuals), penalty))
        return select_candidate(candidates).value

    @property
    def samples(self) -> Sequence[ColorSample]:
        return self.fitter.samples

    @property
    def psnrs(self) -> Tensor:
        return _compute_psnrs(self.residuals)

    def compute_input_residuals(self) -> Tensor:
        """Return the residuals of the unedited befores, in the layout of `residuals`."""
        before, after, weight, _ = (each.cpu() for each in stack_samples(self.samples))
        return (before - after) * weight.sqrt()

    def find_outliers(self) -> list[int]:
        """Return the pairs whose whole error, or whose chroma error, far exceeds the others'."""
        config = self.config.survey
        if len(self.samples) < config.min_pairs_for_outliers:
            return []
        chroma_psnrs = _compute_psnrs(self.residuals - compute_luma(self.residuals))
        psnrs = torch.stack([self.psnrs, chroma_psnrs])
        deficits = psnrs.quantile(0.5, 1, keepdim=True) - psnrs
        deviations = DEVIATION_PER_MAD * deficits.abs().quantile(0.5, 1, keepdim=True)
        limits = (config.outlier_deviations * deviations).clamp(*config.outlier_deficit_range)
        is_outlier = (deficits > limits) & (psnrs < config.max_outlier_psnr)
        return is_outlier.any(0).nonzero().flatten().tolist()

    def find_evidence(self) -> AdaptiveEvidence | None:
        """Return evidence if the adaptive look helps, and no fixed look could do much better.

        That is so where its error is large, and hardly a function of color and position.
        """
        config, psnrs = self.config.survey, self.psnrs
        before, _, weight, _ = (each.cpu() for each in stack_samples(self.samples))
        input_psnr = float(_compute_psnrs(self.compute_input_residuals()).mean())
        result_psnr = float(psnrs.mean())
        if not input_psnr + config.min_evidence_gain < result_psnr < config.max_evidence_psnr:
            return None
        subset = slice(None, None, max(1, len(psnrs) // MAX_POLYNOMIAL_PAIRS))
        fraction = _measure_shared_error(before[subset], self.residuals[subset], weight[subset])
        if fraction > config.max_shared_error_fraction:
            return None
        return AdaptiveEvidence(self.stages[0], input_psnr, result_psnr)

    def measure_doubling_gain(self, check_cancelled: CancelCheck) -> float:
        """Return the mean held-out PSNR, in dB, less that of fits to half as many pairs."""
        _, residuals = self.fitter.cross_validate(check_cancelled, train_step=2)
        return float((self.psnrs - _compute_psnrs(residuals)).mean())


def select_diverse_pairs(samples: Sequence[ColorSample], count: int) -> list[int]:
    """Return the indices of `count` samples, each adding the most colors to those before it."""
    if len(samples) <= count:
        return list(range(len(samples)))
    before, _, weight, _ = (each.cpu() for each in stack_samples(samples))
    bins = (before * COLOR_BINS_PER_CHANNEL).long().clamp(0, COLOR_BINS_PER_CHANNEL - 1)
    strides = COLOR_BINS_PER_CHANNEL ** torch.arange(3)[:, None]
    histograms = torch.zeros(len(samples), COLOR_BINS_PER_CHANNEL**3)
    histograms.scatter_add_(1, (bins[:, :, 0] * strides).sum(1), weight.flatten(1))
    selected = list[int]()
    for _ in range(count):
        coverages = (histograms + histograms[selected].sum(0)).sqrt().sum(1)
        coverages[selected] = -1
        selected.append(int(coverages.argmax()))
    return selected


def compute_mean_error(residuals: Tensor) -> float:
    """Return the mean over pairs of the RMSE, for the result of `compute_sample_residuals`."""
    return float(residuals.square().sum((2, 3)).mean(1).sqrt().mean())


def _compute_psnrs(residuals: Tensor) -> Tensor:
    return -10 * (residuals.square().sum((2, 3)).mean(1) + ERROR_FLOOR**2).log10()


def _measure_shared_error(before: Tensor, residuals: Tensor, weight: Tensor) -> float:
    """Return the fraction of each pair's error that the others predict from color and position.

    Each pair's mean is removed first: it differs between pairs, so no fixed look can remove it.
    """
    side = round(before.shape[3] ** 0.5)
    rows, columns = NormalizedBox().compute_coordinates(torch.empty(side, side))
    y, x = (2 * torch.cartesian_prod(rows, columns) - 1).T
    colors = (2 * before[:, :, 0].sqrt() - 1).unbind(1)
    terms = [term.expand_as(colors[0]) for term in (x, y, x * x, y * y)]
    for degree in range(1, POLYNOMIAL_DEGREE + 1):
        products = combinations_with_replacement(colors, degree)
        terms += [torch.stack(factors).prod(0) for factors in products]
    root_weight = weight[:, 0].mT.sqrt()

    def center_pairs(weighted: Tensor) -> Tensor:
        means = (weighted * root_weight).sum(1, keepdim=True)
        return weighted - means * root_weight

    design = center_pairs(torch.stack(terms, -1) * root_weight)
    target = center_pairs(residuals[:, :, 0].mT)
    per_pair = NormalEquations.from_samples(design, target)
    other_pairs = NormalEquations(per_pair.gram.sum(0), per_pair.moment.sum(0)) - per_pair
    remaining = target - design @ other_pairs.solve(POLYNOMIAL_RIDGE).float()
    return float(1 - remaining.square().sum() / target.square().sum())
