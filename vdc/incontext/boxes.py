"""Regions of interest as boxes: (left, top, right, bottom), in fractions of an image's sides."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..ops.geometry import PixelBox

BOXES_PER_EXAMPLE = 4
FULL_BOX = (0.0, 0.0, 1.0, 1.0)


def compute_boxes(mask: Tensor | None) -> Tensor:
    """Return (BOXES_PER_EXAMPLE, 4): the bounds of the largest connected components of `mask`.

    `mask` is (height, width) in 0..1. Boxes repeat if there are too few; an empty or missing mask
    gives FULL_BOX.
    """
    boxes = [FULL_BOX]
    if mask is not None and (mask > 0.5).any():
        height, width = mask.shape
        labels, _ = ndimage.label((mask > 0.5).numpy(), np.ones((3, 3)))
        slices, areas = ndimage.find_objects(labels), np.bincount(labels.ravel())[1:]
        boxes = [
            (columns.start / width, rows.start / height, columns.stop / width, rows.stop / height)
            for rows, columns in (slices[i] for i in np.argsort(-areas)[:BOXES_PER_EXAMPLE])
        ]
    return torch.tensor([boxes[index % len(boxes)] for index in range(BOXES_PER_EXAMPLE)])


def map_boxes_to_cell(boxes: Tensor, image_box: PixelBox, cell_size: tuple[int, int]) -> Tensor:
    """Convert `boxes` (count, 4) from an image to the cell in which it occupies `image_box`."""
    extents = ((image_box.height, image_box.width), (image_box.top, image_box.left), cell_size)
    scale, offset, cell_scale = (torch.tensor([x, y] * 2) for y, x in extents)
    return (boxes * scale + offset) / cell_scale
