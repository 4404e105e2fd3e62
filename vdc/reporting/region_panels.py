"""The report's view of the regions that an edit finds in its example."""

import torch
from torch import Tensor

from ..data.pair import ImagePair
from ..edit import Edit
from ..ops.color import compute_luma
from ..ops.geometry import NormalizedBox

REGION_COLORS = ((1.0, 0.75, 0.25), (0.25, 0.7, 1.0), (1.0, 0.35, 0.65), (0.4, 0.9, 0.45))
BACKGROUND_GAIN, OVERLAY_OPACITY = 0.6, 0.6


def draw_region_panels(edit: Edit, pair: ImagePair) -> dict[str, Tensor]:
    """Return (1, 3, height, width) CPU images by title, or none if `edit` has no region."""
    for stage in edit.list_region_stages():
        context = pair.build_context()
        image = context.large_image
        masks = stage.predict_masks(context).render_masks(image, NormalizedBox())[0, 1:].cpu()
        colors = torch.tensor([REGION_COLORS[i % len(REGION_COLORS)] for i in range(len(masks))])
        union, tint = masks.sum(0), (masks[:, None] * colors[..., None, None]).sum(0)
        gray = BACKGROUND_GAIN * compute_luma(image.cpu()).clamp(0, 1)
        return {
            "Regions found" if pair.region is None else "Your region": (
                gray * (1 - OVERLAY_OPACITY * union) + OVERLAY_OPACITY * tint
            ),
            "Region mask": union.expand(1, 3, -1, -1),
        }
    return {}
