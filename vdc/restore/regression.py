"""Predicts a redrawn image from its original, by ridge regression on random local features.

The features are isotropic, so the prediction cannot imitate a shift and can serve registration.
They have a higher resolution than the edited image, and so does the prediction.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.color import compute_luma
from ..ops.filters import gaussian_blur
from ..ops.geometry import downsample_image, get_mean_side
from ..ops.least_squares import solve_least_squares
from .config import RegressionConfig

# The points, in pixels of the edited image, whose mean stands for one of its pixels.
SUBPIXEL_OFFSETS = ((-0.4, -0.4), (-0.4, 0.4), (0.4, -0.4), (0.4, 0.4))
CHUNK_PIXELS = 2**16  # bounds the memory of the hidden layer
DIRECT_SIGMA_PX = 4.0  # a wider blur is computed at a lower resolution


class IsotropicRegressor:
    """Each channel is `gain * original + offset`, where both depend on the neighborhood."""

    def __init__(self, original: Tensor, edited_side_px: float, config: RegressionConfig) -> None:
        """`original` is (1, 3, height, width) in 0..1, at the resolution to predict."""
        self._original, self._config = original, config
        self._features = _compute_features(
            original, get_mean_side(original) / edited_side_px, config
        )
        weights = config.weight_std * torch.randn(config.hidden_count, self._features.shape[1])
        bias = config.bias_std * torch.randn(config.hidden_count, 1)
        weights[0], bias[0] = 0, 1  # a constant unit
        self._weights, self._bias = weights.to(original.device), bias.to(original.device)

    def predict_image(self, after: Tensor, weight: Tensor) -> Tensor:
        """Fit to `after`, which is registered to the original, under `weight`, and predict it."""
        coefficients = self._fit_coefficients(after, weight)
        chunks = self._features[0].flatten(1).split(CHUNK_PIXELS, 1)
        outputs = torch.cat([coefficients @ self._compute_hidden(chunk) for chunk in chunks], 1)
        offset, gain = outputs.view(2, *self._original.shape[2:])
        return offset.addcmul(gain, self._original).clamp_(0, 1)

    def _compute_hidden(self, features: Tensor) -> Tensor:
        """Map (features, pixels) to (hidden units, pixels)."""
        return self._bias.addmm(self._weights, features).tanh_()

    def _fit_coefficients(self, after: Tensor, weight: Tensor) -> Tensor:
        """Return (2, hidden units), for the offset and the gain, by reweighted least squares."""
        config, (height, width) = self._config, after.shape[2:]
        indices = torch.randint(height * width, (config.sample_count,))
        centers_px = torch.stack([indices % width, indices // width], 1) + 0.5
        points_px = centers_px + torch.tensor(SUBPIXEL_OFFSETS)[:, None]
        grid = (2 * points_px / torch.tensor([width, height]) - 1)[None].to(after.device)
        features, colors = (
            F.grid_sample(image, grid, "bilinear", "border", False)[0]
            for image in (self._features, self._original)
        )
        hidden = self._compute_hidden(features.flatten(1)).unflatten(1, features.shape[1:])
        offset_design = hidden.mean(1).T.expand(3, -1, -1)
        gain_design = (hidden * colors[:, None]).mean(2).mT
        design = torch.cat([offset_design, gain_design], -1).flatten(0, 1)
        samples = torch.cat([after, weight], 1)[0].flatten(1)[:, indices.to(after.device)]
        target, given_weight = samples[:3].reshape(-1, 1), samples[3]
        robust_weight, ridge = given_weight, config.ridge_per_sample * len(design)
        for _ in range(config.reweighting_count):  # discounts new content
            coefficients = solve_least_squares(design, target, robust_weight.repeat(3), ridge)
            errors = (design @ coefficients - target).view(3, -1).square().mean(0)
            robust_weight = given_weight / (1 + errors / (4 * errors.mean() + 1e-5)).square()
        return coefficients.view(2, -1)


def _compute_features(image: Tensor, scale: float, config: RegressionConfig) -> Tensor:
    """Return standardized color, high-pass and gradient maps. `scale` multiplies the sigmas."""
    luma = compute_luma(image)
    maps = [luma, image[:, :1] - luma, image[:, 2:] - luma]
    for sigma_px in config.sigmas_px:
        blurred = _blur_wide(luma, sigma_px * scale)
        maps.append(luma - blurred)
        if sigma_px <= config.max_gradient_sigma_px:
            maps.append(torch.hypot(*torch.gradient(blurred, dim=(2, 3))).sqrt_())
    features = torch.cat(maps, 1)
    features -= features.mean((2, 3), keepdim=True)
    return features.div_(features.square().mean((2, 3), keepdim=True).sqrt() + 1e-4)


def _blur_wide(image: Tensor, sigma_px: float) -> Tensor:
    if sigma_px <= DIRECT_SIGMA_PX:
        return gaussian_blur(image, sigma_px)
    small = downsample_image(image, get_mean_side(image) * 2 / sigma_px)
    return F.interpolate(gaussian_blur(small, 2.0), image.shape[2:], mode="bilinear")
