"""The registration of a pair, and the pair's pixels under it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.geometry import NormalizedBox, PixelBox, compute_mean_side, resize_image
from .config import DEFAULT_CONFIG, RegistrationConfig
from .search import register_images
from .warp import IDENTITY_WARP, PolynomialWarp, compute_axes

BICUBIC_RADIUS_PX = 2


@dataclass(frozen=True)
class Registration:
    """How a before image maps to its after's frame. It holds no pixels, and stays on the CPU."""

    warp: PolynomialWarp
    before_size: tuple[int, int]  # (height, width) to which the before is resized
    size: tuple[int, int]  # the same for the after: the size of the aligned pair
    is_moved: bool  # the before is cropped, rotated or warped
    is_subpixel: bool  # `warp` samples between the before's pixels
    is_resampled: bool  # either image is resized or interpolated
    displaced_centers: Tensor  # (patches, 2): x and y, in -1..1, of patches that stay displaced
    displaced_radius: float  # around each of them, in the same unit
    is_aligned: bool  # few enough patches stay displaced to learn high-frequency detail

    def align_images(self, before: Tensor, after: Tensor) -> "AlignedPair":
        """Apply this registration to the images that it was estimated from, on their device."""
        before, after = resize_image(before, *self.before_size), resize_image(after, *self.size)
        return AlignedPair(before.float() if self.is_moved else before, after, self)

    def compute_alignment_mask(self, box: NormalizedBox, tile: Tensor) -> Tensor:
        """Return (1, 1, height, width) for `tile` at `box`: 0 near a displaced patch, else 1."""
        rows, columns = compute_axes(box, tile)
        center_x, center_y = self.displaced_centers.to(tile.device).T[..., None]
        is_near_row = (rows - center_y).abs() < self.displaced_radius
        is_near_column = (columns - center_x).abs() < self.displaced_radius
        return (is_near_row.T.float() @ is_near_column.float() == 0).float()[None, None]


@dataclass(frozen=True)
class AlignedPair:
    """A pair in the after's frame, at the coarser of the two resolutions.

    Each image is (1, 3 or 4, height, width). A fourth channel is the pixels' weight, in 0..1.
    """

    before: Tensor
    after: Tensor
    registration: Registration

    @property
    def size(self) -> tuple[int, int]:
        return self.registration.size

    def read_pixels(
        self, box: PixelBox | None = None, step: int = 1
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the before, after and weight in `box`, at the center of each `step`-px block."""
        box, centers = box or PixelBox(0, 0, *self.size), slice(step // 2, None, step)
        after = box.crop(self.after)[..., centers, centers].float().contiguous()
        if self.registration.is_moved:
            frame_box = NormalizedBox.from_pixels(box, *self.size)
            rows, columns = compute_axes(frame_box, box.crop(self.after))
            before, weight = self._warp_before(rows[centers], columns[centers])
        else:
            before = box.crop(self.before)[..., centers, centers].float().contiguous()
            weight = torch.ones_like(after[:, :1])
        for image in (before, after):
            if image.shape[1] == 4:
                weight = weight * image[:, 3:].clamp(0, 1)
        return before[:, :3], after[:, :3], weight

    @cached_property
    def _before_range(self) -> tuple[Tensor, Tensor]:
        return self.before.amin(), self.before.amax()

    def _warp_before(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return the before at these axes of the after, and a weight of 0 beyond its edges."""
        is_subpixel, (height, width) = self.registration.is_subpixel, self.before.shape[2:]
        mode, margin_px = ("bicubic", BICUBIC_RADIUS_PX) if is_subpixel else ("nearest", 0)
        grid = self.registration.warp.compute_grid(rows, columns)[None]
        before = F.grid_sample(self.before, grid, mode, "border", align_corners=False)
        x, y = grid.abs().unbind(-1)
        is_inside = (x < 1 - 2 * margin_px / width) & (y < 1 - 2 * margin_px / height)
        return before.clamp_(*self._before_range), is_inside[:, None].float()  # bicubic overshoots


def align_pair(
    before: Tensor,
    after: Tensor,
    check_cancelled: Callable[[], None],
    config: RegistrationConfig = DEFAULT_CONFIG,
) -> AlignedPair | None:
    """Return None for unrelated images. Those that differ by whole pixels are not resampled."""
    if (estimate := register_images(before, after, check_cancelled, config)) is None:
        return None
    check_cancelled()
    warp, displacements = estimate
    given_sizes = (before.shape[2], before.shape[3]), (after.shape[2], after.shape[3])
    before_size, after_size = _compute_common_resolution(warp, *given_sizes, config)
    snapped = warp.snap_to_pixels(before_size, after_size)
    is_subpixel = warp.compute_distance_px(snapped, before_size) > config.identity_tolerance_px
    is_detail_edited = displacements.mean_peak_correlation < config.min_same_detail_correlation
    has_few_displaced = displacements.displaced_fraction <= config.max_displaced_fraction
    registration = Registration(
        warp=warp if is_subpixel else snapped,
        before_size=before_size,
        size=after_size,
        is_moved=warp is not IDENTITY_WARP,
        is_subpixel=is_subpixel,
        is_resampled=is_subpixel or given_sizes != (before_size, after_size),
        displaced_centers=displacements.centers[displacements.is_displaced].float(),
        displaced_radius=config.displaced_radius,
        is_aligned=has_few_displaced or is_detail_edited,
    )
    return registration.align_images(before, after)


def _compute_common_resolution(
    warp: PolynomialWarp,
    before_size: tuple[int, int],
    after_size: tuple[int, int],
    config: RegistrationConfig,
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return both sizes with the finer image reduced. Upsampling the other would teach a blur."""
    if warp is IDENTITY_WARP:
        size = min(before_size, after_size, key=lambda each: compute_mean_side(*each))
        return size, size
    scale = warp.compute_scale(before_size, after_size)
    if scale > 1 + config.scale_tolerance:
        before_size = round(before_size[0] / scale), round(before_size[1] / scale)
    elif scale < 1 - config.scale_tolerance:
        after_size = round(after_size[0] * scale), round(after_size[1] * scale)
    return before_size, after_size
