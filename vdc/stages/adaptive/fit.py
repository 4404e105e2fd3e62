"""Fits an adaptive look by Bayesian linear regression, with each pair as one observation."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Self

import torch
from torch import Tensor

from ...data.color_sample import ColorSample
from ...ops.color import compute_luma
from ...ops.least_squares import NormalEquations
from .curves import CurveMapping
from .measurement import FEATURE_COUNT, LEVEL_FLOOR, center_features, compute_features
from .stage import AdaptiveLookStage
from .terms import ADAPTIVE_TERMS, BLEND_COUNT, TERM_COUNT, compute_terms

BATCH_SIZE = 32  # pairs


@dataclass(frozen=True)
class AdaptiveConfig:
    penalty_factor: float = 1.05  # a look's is PrimaryConfig.pair_validation_penalty
    # If held-out pairs have this many times the error of a fit to each alone, they need their own
    # corrections. Few pairs cannot rank such models, so the penalty is 1 - discount / pair count.
    min_variation_ratio: float = 2.0
    variation_discount: float = 1.0
    max_discounted_error: float = 0.8  # held out, as a fraction of the unedited befores' error
    film_penalty: float = 0.8  # of the metered mapping against the curves, for negatives
    # Prior variances of the weights that the three channels share.
    blend_variance: float = 0.4
    term_variance: float = 0.3
    feature_variance_per_mse: float = 3.0  # features can explain only what the terms leave
    # Few pairs understate how pairs vary. With this many, the last two variances are halved.
    half_variance_pair_count: int = 10
    channel_variance_ratio: float = 0.5  # of one channel's difference from the shared weight
    # All pixels of a pair share its error in brightness and cast, so their mean is less evidence.
    mean_discount: float = 0.85
    # A pair's weight is 1 / (its MSE + `mse_pooling` * the mean MSE + `min_mse`).
    initial_mse: float = 0.005
    mse_pooling: float = 0.1
    min_mse: float = 2e-5
    reweighting_count: int = 2
    # Measurements may exceed the examples' range by these factors, as natural logarithms.
    range_margin: float = 0.1
    range_margin_per_pair: float = 2.5  # divided by the number of pairs


DEFAULT_CONFIG = AdaptiveConfig()
# Follows one pair as closely as possible, so that only detail is left for later stages.
SINGLE_PAIR_CONFIG = AdaptiveConfig(
    term_variance=10.0, half_variance_pair_count=0, mean_discount=0.0, initial_mse=1e-4
)


@dataclass(frozen=True)
class PairMoments:
    """The sufficient statistics of each pair, on the CPU. The last term is the target."""

    products: Tensor  # (pairs, 3, TERM_COUNT + 1, TERM_COUNT + 1): means over the pixels
    means: Tensor  # (pairs, 3, TERM_COUNT + 1)
    measurements: Tensor  # packed
    is_inverted: bool

    @classmethod
    def from_samples(cls, samples: Sequence[ColorSample], is_inverted: bool) -> Self:
        products, means, measurements = [], [], []
        for batch in batched(samples, BATCH_SIZE):
            before, after, weight, packed = stack_samples(batch)
            identity, terms = compute_terms(before, packed, is_inverted)
            terms = torch.cat([terms, (after[:, :, 0] - identity)[..., None]], -1)
            weighted = terms.mT * weight
            products.append((weighted @ terms).cpu())
            means.append(weighted.sum(-1).cpu())
            measurements.append(packed.cpu())
        return cls(torch.cat(products), torch.cat(means), torch.cat(measurements), is_inverted)

    def __len__(self) -> int:
        return len(self.products)

    def append_pairs(self, other: Self) -> Self:
        return type(self)(
            torch.cat([self.products, other.products]),
            torch.cat([self.means, other.means]),
            torch.cat([self.measurements, other.measurements]),
            self.is_inverted,
        )

    def select_pairs(self, indices: Sequence[int]) -> Self:
        tensors = (self.products, self.means, self.measurements)
        products, means, measurements = (tensor[list(indices)] for tensor in tensors)
        return type(self)(products, means, measurements, self.is_inverted)


def detect_inversion(samples: Sequence[ColorSample]) -> bool:
    """Return whether, in most pairs, the after is dark where the before is bright."""
    covariances = []
    for batch in batched(samples, BATCH_SIZE):
        before, after, weight, _ = stack_samples(batch)
        before, after = compute_luma(before), compute_luma(after)
        centered = before - (before * weight).sum(-1, keepdim=True)
        covariances.append((centered * after * weight).sum((1, 2, 3)))
    return bool(torch.cat(covariances).sign().sum() < 0)


def fit_adaptive_look(
    moments: PairMoments, config: AdaptiveConfig = DEFAULT_CONFIG
) -> AdaptiveLookStage:
    """Return the stage, on the CPU. Pairs that follow the others less closely count less."""
    mapping = CurveMapping(moments.is_inverted)
    features = compute_features(moments.measurements)
    mapping.feature_center = features.mean((0, 1))
    mapping.measurement_range = _compute_measurement_range(moments.measurements, config)
    features = center_features(features, mapping.feature_center)

    evidence = len(moments) / (len(moments) + config.half_variance_pair_count)
    variances = torch.full((TERM_COUNT,), evidence * config.term_variance)
    variances[:BLEND_COUNT] = config.blend_variance
    columns, rows = moments.means[..., None], moments.means[..., None, :]
    products = moments.products.addcmul(columns, rows, value=-config.mean_discount)
    pair_weights = torch.full((len(products),), 1 / config.initial_mse)
    for _ in range(config.reweighting_count):
        total = torch.einsum("p,pcij->cij", pair_weights, products)
        weights = _solve_hierarchy(total[:, :-1, :-1], total[:, :-1, -1], variances, config)
        residual = torch.cat([weights, -torch.ones(3, 1)], 1)
        quadratic_form = (residual[..., None] * residual[:, None]).flatten() / 3
        mses = (moments.products.flatten(1) @ quadratic_form).clamp_min(0)
        pair_weights = 1 / (mses + config.mse_pooling * mses.mean() + config.min_mse)

    gram, moment = _add_features(products.mul_(pair_weights[:, None, None, None]), features)
    feature_variance = config.feature_variance_per_mse * evidence * (mses.mean() + config.min_mse)
    feature_variances = feature_variance.expand(moment.shape[1] - TERM_COUNT)
    weights = _solve_hierarchy(gram, moment, torch.cat([variances, feature_variances]), config)
    mapping.weights = weights[:, :TERM_COUNT].contiguous()
    mapping.feature_weights = weights[:, TERM_COUNT:].reshape(3, FEATURE_COUNT, -1).contiguous()
    return AdaptiveLookStage(mapping)


def compute_sample_residuals(stage: AdaptiveLookStage, samples: Sequence[ColorSample]) -> Tensor:
    """Return (pairs, 3, 1, pixels) on the CPU, times the root of each pixel's unit-sum weight."""
    residuals = []
    for batch in batched(samples, BATCH_SIZE):
        before, after, weight, packed = stack_samples(batch)
        residual = stage.mapping.build_transform(packed)(before) - after
        residuals.append((residual * weight.sqrt()).cpu())
    return torch.cat(residuals)


def stack_samples(samples: Sequence[ColorSample]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return (pairs, channels, 1, pixels) befores, afters and unit-sum weights; measurements."""
    fields = zip(*((each.before, each.after, each.weight) for each in samples), strict=True)
    before, after, weight = (torch.cat(list(field)).flatten(2)[:, :, None] for field in fields)
    weight = weight / weight.sum(-1, keepdim=True).clamp_min(1e-6)
    return before, after, weight, torch.cat([each.measurement for each in samples])


def _compute_measurement_range(measurements: Tensor, config: AdaptiveConfig) -> Tensor:
    """The fewer the pairs, the more likely an ordinary image is outside their range."""
    margin = config.range_margin + config.range_margin_per_pair / len(measurements)
    factor = torch.tensor(margin).exp()
    lowest = (measurements.amin(0) + LEVEL_FLOOR) / factor - LEVEL_FLOOR
    highest = (measurements.amax(0) + LEVEL_FLOOR) * factor - LEVEL_FLOOR
    return torch.stack([lowest.clamp_min(0), measurements.mean(0), highest])


def _add_features(products: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's gram and moment, for the terms and then each feature's terms."""
    rows = products[:, :, ADAPTIVE_TERMS]
    total = products.sum(0)
    cross = torch.einsum("pcf,pcat->cfat", features, rows).flatten(1, 2)
    blocks = zip(
        features.split(BATCH_SIZE), rows[..., ADAPTIVE_TERMS].split(BATCH_SIZE), strict=True
    )
    feature_gram = torch.zeros(3, cross.shape[1], cross.shape[1])
    for batch, block in blocks:
        feature_products = batch[..., None] * batch[..., None, :]
        feature_gram += torch.einsum("pcfg,pcab->cfagb", feature_products, block).reshape_as(
            feature_gram
        )
    term_rows = torch.cat([total[:, :-1, :-1], cross[..., :-1].mT], 2)
    feature_rows = torch.cat([cross[..., :-1], feature_gram], 2)
    return torch.cat([term_rows, feature_rows], 1), torch.cat(
        [total[:, :-1, -1], cross[..., -1]], 1
    )


def _solve_hierarchy(
    gram: Tensor, moment: Tensor, variances: Tensor, config: AdaptiveConfig
) -> Tensor:
    """Return (3, weights), where each channel's weights are shared ones plus a smaller deviation.

    The deviations are eliminated first, which leaves one system for the shared weights.
    """
    channels = NormalEquations(gram.double(), moment.double()[..., None])
    shared_precision = 1 / variances.double()
    precision = shared_precision / config.channel_variance_ratio
    covariance = channels.invert(precision)
    gain = precision[:, None] * covariance
    shared = NormalEquations((gain @ channels.gram).sum(0), (gain @ channels.moment).sum(0))
    prior_moment = precision[:, None] * shared.solve(shared_precision)
    return (covariance @ (channels.moment + prior_moment))[..., 0].float()
