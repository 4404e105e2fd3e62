"""Finds an after image in its before at any crop, scale or rotation, by SIFT and RANSAC."""

from collections.abc import Callable, Iterator
from itertools import product

import kornia
import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.filters import gaussian_blur
from ...ops.geometry import downsample_image
from .config import RegistrationConfig
from .warp import PROBE_POINTS, PolynomialWarp, compute_half_size

BEFORE_SIDE_PX, AFTER_SIDE_PX = 520, 380  # the after may show only a part of the before
BEFORE_FEATURE_COUNT, AFTER_FEATURE_COUNT = 1500, 800
MIN_SIDE_PX = 240  # a smaller image is upsampled, since a descriptor needs a wide window
MAX_UPSAMPLING = 3
DESCRIPTOR_SIDE_PX = 21  # samples across its window; kornia's 41 takes four times as long
CONTRAST_SIGMA_PX = 12.0
RANSAC_BATCH_SIZE = 1024
HOMOGRAPHY_DEGREE = 3  # of the polynomial that approximates it
AREA_RATIO_RANGE = (0.03, 20.0)


def iterate_feature_warps(
    before: Tensor, after: Tensor, check_cancelled: Callable[[], None], config: RegistrationConfig
) -> Iterator[PolynomialWarp]:
    """Yield coarse warps between two luma images, trying a flipped and an inverted after too."""
    before = _normalize_contrast(before, BEFORE_SIDE_PX)
    after = _normalize_contrast(after, AFTER_SIDE_PX)
    before_points, before_descriptors = _detect_features(before, BEFORE_FEATURE_COUNT)
    for is_inverted, is_flipped in product((False, True), repeat=2):
        check_cancelled()
        view = 1 - after if is_inverted else after
        view = view.flip(-1) if is_flipped else view
        points, descriptors = _detect_features(view, AFTER_FEATURE_COUNT)
        _, matches = kornia.feature.match_smnn(
            descriptors, before_descriptors, config.max_distance_ratio
        )
        if len(matches) < config.min_match_count:
            continue
        check_cancelled()
        ransac = kornia.geometry.RANSAC("homography", config.inlier_tolerance_px, RANSAC_BATCH_SIZE)
        # On the CPU, so that its random samples are the same for every device.
        sources, targets = points[matches[:, 0]].cpu(), before_points[matches[:, 1]].cpu()
        homography, is_inlier = ransac(sources, targets)
        if is_inlier.sum() < config.min_match_count:
            continue
        probes = PROBE_POINTS * torch.tensor([-1 if is_flipped else 1, 1])
        probes_px = (probes + 1) * compute_half_size(after.shape[2:]) - 0.5
        mapped_px = kornia.geometry.transform_points(homography[None].double(), probes_px[None])[0]
        mapped = (mapped_px + 0.5) / compute_half_size(before.shape[2:]) - 1
        warp = PolynomialWarp.from_points(PROBE_POINTS, mapped, HOMOGRAPHY_DEGREE)
        if mapped.isfinite().all() and AREA_RATIO_RANGE[0] < warp.area_ratio < AREA_RATIO_RANGE[1]:
            yield warp


def _normalize_contrast(image: Tensor, max_side_px: int) -> Tensor:
    """Resize, and equalize the local contrast, which removes most of a tone curve."""
    image = downsample_image(image, max_side_px)
    if (scale := MIN_SIDE_PX / min(image.shape[2:])) > 1:
        image = F.interpolate(image, scale_factor=min(scale, MAX_UPSAMPLING), mode="bicubic")
    detail = image - gaussian_blur(image, CONTRAST_SIGMA_PX)
    contrast = gaussian_blur(detail.square(), CONTRAST_SIGMA_PX).sqrt()
    return 0.5 + 0.2 * detail / (contrast + 0.3 * contrast.mean() + 1e-4)


def _detect_features(image: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return points, (count, 2) in px, and their descriptors, (count, 128)."""
    config = kornia.feature.scale_space_detector.get_default_detector_config() | {"nms_size": 7}
    sift = kornia.feature.SIFTFeature(count, config=config)
    descriptor = kornia.feature.SIFTDescriptor(DESCRIPTOR_SIDE_PX)
    sift.descriptor = kornia.feature.LAFDescriptor(descriptor, DESCRIPTOR_SIDE_PX)
    frames, _, descriptors = sift.to(image.device)(image)
    return kornia.feature.get_laf_center(frames)[0], descriptors[0]
