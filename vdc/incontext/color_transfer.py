"""Applies an edit's color change in pixel space, so that the diffusion model does only the rest.

A fitted LUT is far more accurate than a model's estimate from one example. It is applied to the
befores and the query, in both training and sampling.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..data.pair import SubsampledPair
from ..seeding import fork_rng
from ..stages.look.fit import fit_color_look

type ColorTransform = Callable[[Tensor], Tensor]
# Of the afters. A LUT that explains less averages over a drawing or new content, and would remove
# the contrast that the model needs in its input.
MIN_EXPLAINED_VARIANCE = 0.6


@torch.no_grad()
def fit_color_transform(
    befores: Tensor, afters: Tensor, check_cancelled: Callable[[], None]
) -> ColorTransform:
    """Fit a LUT to aligned (count, 3, height, width) images in 0..1.

    Returns the identity if the LUT explains less than MIN_EXPLAINED_VARIANCE.
    """
    pairs = [
        SubsampledPair(before, after, torch.ones_like(before[:, :1]), before)
        for before, after in zip(befores.split(1), afters.split(1), strict=True)
    ]
    with fork_rng(0):  # the fit samples pixels, and equal grids must give equal prompts
        look = fit_color_look(pairs, check_cancelled)

    def transform_images(images: Tensor) -> Tensor:
        return torch.cat([look.transform_colors(image) for image in images.split(1)])

    mse = (transform_images(befores) - afters).square().mean()
    is_explained = mse <= (1 - MIN_EXPLAINED_VARIANCE) * afters.var((2, 3)).mean()
    return transform_images if is_explained else torch.clone
