"""Detects overlays in the look's residual.

An overlay is a few flat colors at one opacity, with an outline that is independent of the image
under it. A retouched spot or a brightened subject is neither, and must not be composited elsewhere.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ...data.pair import ImagePair
from ...ops.filters import compute_blur_radius, gaussian_blur
from ...ops.geometry import NormalizedBox, PixelBox, get_mean_side
from ...ops.metrics import compute_weighted_mean
from ..base import TileTransform
from .config import DEFAULT_CONFIG, OverlayConfig
from .matting import ContrastLevels, compute_contrast, estimate_layer, fit_palette
from .stage import MAX_LAYER_SIDE_PX, MAX_REMOVABLE_OPACITY, OverlayStage

OUTLINE_SIGMA_PX = 0.7


@dataclass(frozen=True)
class _Component:
    """A group of changed pixels. The masks are (1, 1, height, width), as the subsampled pair."""

    is_changed: Tensor
    is_near: Tensor  # the changed pixels and their surroundings
    bounds: tuple[slice, slice]  # the rows and columns of `is_near`


def detect_overlays(
    pair: ImagePair,
    look: TileTransform,
    build_inverse_look: Callable[[], TileTransform],
    check_cancelled: Callable[[], None],
    config: OverlayConfig = DEFAULT_CONFIG,
) -> list[OverlayStage]:
    """Return the overlays that `pair` adds or removes, from its pixels with a positive weight.

    The inverse of `look` recovers the background of an overlay that the pair removes.
    """
    subsampled, overlays = pair.subsampled, []
    has_weight = subsampled.weight > 0
    result = look(subsampled.before, NormalizedBox())
    residual = (subsampled.after - result) * has_weight
    contrast = compute_contrast(residual) * subsampled.weight
    noise = config.noise_factor * float(contrast[has_weight].median())
    levels = ContrastLevels(noise, max(config.min_contrast, noise))
    is_changed, explained_count = contrast > levels.change, 0
    for component in _find_components(is_changed, config):
        check_cancelled()
        before_response, after_response = (
            abs(_compute_outline_response(image, residual, component))
            for image in (result, result + residual)
        )
        is_removal = after_response < before_response
        if min(before_response, after_response) > config.max_outline_response:
            continue
        if _follows_edges(result + residual if is_removal else result, component, config):
            continue
        box = _compute_full_size_box(component, pair)
        step = math.ceil(_compute_layer_downscale(box, config))
        before, after, weight = pair.read_pixels(box, step)
        frame_box = NormalizedBox.from_pixels(box, *pair.size)
        if is_removal:
            background, composite = build_inverse_look()(after, frame_box), before
        else:
            background, composite = look(before, frame_box), after
        is_usable = frame_box.sample_maps(component.is_near.float(), composite) > 0.5
        is_usable &= weight > 0
        background = background * is_usable
        composite = composite * is_usable
        palette = fit_palette(background, composite, levels, config)
        if palette is None or (is_removal and palette.opacity > MAX_REMOVABLE_OPACITY):
            continue
        height, width = pair.size
        overlay = OverlayStage(frame_box, width / height, composite.shape[2:], is_removal)
        layer = estimate_layer(background, composite, palette, levels, config)
        overlay.layer = (layer * is_usable).half()
        overlays.append(overlay)
        explained_count += int(component.is_changed.sum())
    # Among many other changes, a flat patch is more likely one of them than an overlay.
    is_explained = explained_count > config.min_explained_fraction * int(is_changed.sum())
    return overlays if is_explained else []


def validate_overlay(
    overlay: OverlayStage, other_pairs: Sequence[tuple[ImagePair, TileTransform]]
) -> bool:
    """Return whether `overlay` reduces the error of the other (pair, look)s, if there are any."""
    gains, frame = [], NormalizedBox()
    for pair, look in other_pairs:
        subsampled, apply_overlay = (
            pair.subsampled,
            overlay.build_tile_transform(pair.build_context()),
        )
        first, second = (apply_overlay, look) if overlay.is_removal else (look, apply_overlay)
        error_without = (look(subsampled.before, frame) - subsampled.after).abs()
        error_with = (second(first(subsampled.before, frame), frame) - subsampled.after).abs()
        gains.append(float(compute_weighted_mean(error_without - error_with, subsampled.weight)))
    return not gains or sum(gains) > 0


def _find_components(is_changed: Tensor, config: OverlayConfig) -> Iterator[_Component]:
    """Yield the largest connected components of the dilated mask, labeled on the CPU."""
    mask = is_changed[0, 0].cpu().numpy()
    if mask.mean() > config.max_changed_fraction:
        return
    radius_px = max(2, round(config.merge_radius * get_mean_side(is_changed)))
    labels, _ = ndimage.label(ndimage.maximum_filter(mask, 2 * radius_px + 1))
    pixel_counts, bounds = np.bincount(labels[mask], minlength=1), ndimage.find_objects(labels)
    for label in np.argsort(-pixel_counts)[: config.max_overlay_count]:
        if pixel_counts[label] >= config.min_pixel_count:
            is_near = torch.from_numpy(labels == label)[None, None].to(is_changed.device)
            yield _Component(is_near & is_changed, is_near, bounds[label - 1])


def _compute_full_size_box(component: _Component, pair: ImagePair) -> PixelBox:
    (rows, columns), step = component.bounds, pair.subsampled.step
    row_count, column_count = component.is_near.shape[2:]
    height, width = pair.size
    top, left = rows.start * step, columns.start * step
    bottom = height if rows.stop == row_count else rows.stop * step
    right = width if columns.stop == column_count else columns.stop * step
    return PixelBox(top, left, bottom - top, right - left)


def _compute_layer_downscale(box: PixelBox, config: OverlayConfig) -> float:
    """Return the factor that brings `box` within the limits on a layer's area and sides."""
    area_ratio = box.height * box.width / config.max_layer_pixels
    return max(math.sqrt(area_ratio), max(box.height, box.width) / MAX_LAYER_SIDE_PX)


def _compute_outline_response(image: Tensor, residual: Tensor, component: _Component) -> float:
    """Return the step in `image` across the component's outline, over that in `residual`."""
    margin_px = compute_blur_radius(OUTLINE_SIGMA_PX) + 1  # the mask is 0 further out
    rows, columns = (
        slice(max(0, s.start - margin_px), s.stop + margin_px) for s in component.bounds
    )
    image, residual, is_changed = (
        x[..., rows, columns] for x in (image, residual, component.is_changed)
    )
    sign = (residual * is_changed).sum((2, 3), keepdim=True).sign()
    mask = gaussian_blur(is_changed.float(), OUTLINE_SIGMA_PX) * sign
    image_step, residual_step = (
        float(sum((mask.diff(dim=axis) * each.diff(dim=axis)).sum() for axis in (2, 3)))
        for each in (image, residual)
    )
    return image_step / residual_step if residual_step > 0 else math.inf


def _follows_edges(image: Tensor, component: _Component, config: OverlayConfig) -> bool:
    """Return whether the component lies on the edges of `image`, as drawn outlines do."""
    detail = (image - gaussian_blur(image, 1.0)).abs().mean(1, keepdim=True)
    edges = gaussian_blur(detail, 1.0)
    beside = edges[component.is_near & ~component.is_changed].mean()
    threshold = config.max_edge_ratio * beside + config.edge_floor
    return bool(edges[component.is_changed].mean() > threshold)
