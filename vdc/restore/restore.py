"""Transfers a model's small, shifted result to its original's size and framing.

The result is the original under the edit's tone and color wherever that explains the edited image,
and the edited image itself where its content is new.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from ..apply import apply_to_batch
from ..data.loading import MIN_SIDE_PX
from ..data.registration.refinement import refine_registration
from ..data.registration.search import register_images
from ..data.registration.warp import IDENTITY_WARP, PolynomialWarp
from ..edit import Edit
from ..errors import compute_finite_range
from ..execution import ExecutionContext
from ..planning import ApplyOptions
from ..progress import forward_cancellation
from ..seeding import fork_rng
from .config import DEFAULT_CONFIG, RestoreConfig
from .fit import fit_restoration

RESTORING = "Restoring"


@fork_rng(0)  # registration and fitting draw samples, and equal inputs must give equal results
def restore_full_size(
    originals: Tensor,
    edited_images: Tensor,
    masks: Sequence[Tensor] | None,
    execution: ExecutionContext,
    config: RestoreConfig = DEFAULT_CONFIG,
) -> tuple[Tensor, list[str]]:
    """Return the results, at the size and on the device of `originals`, and warnings.

    Both batches are (count, 3 or 4, height, width), with one original for all or one for each.
    """
    device, count = execution.device or originals.device, len(edited_images)
    results, unrelated_numbers = originals.new_empty(count, *originals.shape[1:]), []
    for index in range(count):
        check_cancelled = partial(execution.progress, RESTORING, index, count)
        source = originals[index % len(originals), None]
        original = source[:, :3].to(device)
        edited = edited_images[index, None, :3].float().to(device)
        compute_finite_range(original, "original")
        compute_finite_range(edited, "edited")
        if (warp := _register_edited_image(original, edited, check_cancelled, config)) is None:
            unrelated_numbers.append(str(index + 1))
        stage = fit_restoration(original, edited, warp or IDENTITY_WARP, check_cancelled, config)
        del original  # applying bounds its own device memory
        mask = [masks[index]] if masks else None
        silent = replace(execution, progress=forward_cancellation(check_cancelled))
        results[index, None] = apply_to_batch(Edit((stage,)), source, mask, ApplyOptions(), silent)
    warning = (
        f"Edited image {', '.join(unrelated_numbers)} does not resemble its original, so it was "
        "only upscaled: check the order of original and edited."
    )
    return results, [warning] if unrelated_numbers else []


def _register_edited_image(
    original: Tensor, edited: Tensor, check_cancelled: Callable[[], None], config: RestoreConfig
) -> PolynomialWarp | None:
    """Return the warp from the original's frame to the edited one's, or None if unrelated."""
    if min(*original.shape[2:], *edited.shape[2:]) < MIN_SIDE_PX:
        return IDENTITY_WARP
    estimate = register_images(edited, original, check_cancelled, config.registration)
    return (
        refine_registration(estimate.warp, edited, original, check_cancelled, config.registration)
        if estimate
        else None
    )
