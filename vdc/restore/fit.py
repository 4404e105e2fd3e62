"""Explains an edited image by its original: a look, local tone, a residual and new content."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..data.loading import MIN_SIDE_PX
from ..data.pair import SubsampledPair
from ..data.registration.refinement import refine_registration
from ..data.registration.warp import PolynomialWarp
from ..ops.color import compute_luma
from ..ops.filters import gaussian_blur, masked_blur, split_frequency_bands
from ..ops.geometry import (
    NormalizedBox,
    downsample_bicubic,
    downsample_image,
    get_mean_side,
    resize_image,
)
from ..ops.ramp import apply_ramp
from ..stages.base import ImageContext, TileTransform
from ..stages.look.fit import fit_color_look
from .change_masks import (
    compute_agreement,
    dilate_image,
    find_changed_detail,
    find_new_content,
    find_new_content_by_color,
    find_removed_texture,
)
from .config import RestoreConfig
from .guided_filter import fit_local_affine
from .regression import IsotropicRegressor
from .stage import RestorationMaps, RestorationStage, warp_image

ENERGY_SIGMA_PX = 3.0
MIN_NEW_CONTENT_WEIGHT = 1e-3  # keeps the guided filter defined inside new content


def fit_restoration(
    original: Tensor,
    edited: Tensor,
    warp: PolynomialWarp,
    check_cancelled: Callable[[], None],
    config: RestoreConfig,
) -> RestorationStage:
    """Images are (1, 3, height, width). `warp` maps from the original's frame to the edited."""
    scale, frame = warp.compute_scale(edited.shape[2:], original.shape[2:]), NormalizedBox()
    before, after, coverage = _resample_pair(original, edited, warp, config)
    extended_after = _extend_change(before, after, coverage)
    kept_weight = coverage * (1 - find_new_content(before, extended_after, config))
    check_cancelled()
    look_weight = kept_weight if kept_weight.mean() > config.min_kept_fraction else coverage
    look = _fit_look(before, after, look_weight, check_cancelled, config)
    toned = look(before, frame)
    check_cancelled()
    after = _extend_change(toned, after, coverage)
    is_new = find_new_content_by_color(toned, after, config)
    tone_weight = coverage * (1 - is_new).clamp_min(MIN_NEW_CONTENT_WEIGHT)
    local_affine = fit_local_affine(toned, after, tone_weight, config)
    toned = local_affine.transform_tile(toned, frame)
    check_cancelled()
    residual = _suppress_vae_error(toned, after.lerp(toned, is_new), config)
    is_changed = find_changed_detail(toned, after, coverage, config)
    is_flattened = find_removed_texture(toned, after, coverage, config)
    maps = RestorationMaps(
        local_affine=local_affine,
        residual=residual,
        change_mask=_compute_change_mask(before, toned + residual, extended_after, config),
        replacement_mask=is_new.maximum(is_changed).maximum(is_flattened),
    )
    edited = downsample_image(edited, get_mean_side(edited) / max(scale, 1))  # antialiasing
    is_regressable = min(before.shape[2:]) >= MIN_SIDE_PX
    if is_regressable and maps.replacement_mask.mean() > config.regression.min_redrawn_fraction:
        warp, detail = _predict_redrawn_detail(original, edited, warp, check_cancelled, config)
        detail *= 1 - frame.sample_maps(is_flattened, detail)  # it would reveal obscured content
        maps = replace(maps, replacement_detail=detail)
    return RestorationStage(look, maps, edited, warp)


def _predict_redrawn_detail(
    original: Tensor,
    edited: Tensor,
    warp: PolynomialWarp,
    check_cancelled: Callable[[], None],
    config: RestoreConfig,
) -> tuple[PolynomialWarp, Tensor]:
    """Return a warp that redrawn edges do not bias, and detail to add to the warped `edited`.

    The detail is 0 where the original does not predict the edited image.
    """
    regression, frame = config.regression, NormalizedBox()
    _, after, coverage = _resample_pair(original, edited, warp, config)
    side_px = get_mean_side(after)
    guide = downsample_bicubic(original, min(regression.max_upscale * side_px, config.max_side_px))
    regressor = IsotropicRegressor(guide.clamp(0, 1), side_px, regression)
    prediction = regressor.predict_image(after, coverage)
    warp = refine_registration(warp, edited, prediction, check_cancelled, regression.registration)
    _, after, coverage = _resample_pair(original, edited, warp, config)
    prediction = regressor.predict_image(after, coverage)
    check_cancelled()
    agreement = compute_agreement(resize_image(prediction, *after.shape[2:]), after, config)
    weight = apply_ramp(agreement, regression.agreement_ramp)
    difference = prediction - warp_image(edited, warp, frame, prediction)[0].clamp_(0, 1)
    detail, finer = torch.zeros_like(difference), difference
    for sigma_px, band_weight in regression.band_weights:
        coarser = gaussian_blur(difference, sigma_px * get_mean_side(prediction) / side_px)
        detail.add_(finer - coarser, alpha=band_weight)
        finer = coarser
    detail *= frame.sample_maps(weight, detail)
    return warp, _limit_detail(detail, after, config)


def _limit_detail(detail: Tensor, after: Tensor, config: RestoreConfig) -> Tensor:
    """Attenuate `detail` where `after` is too smooth to have lost that much to its resolution."""
    finest = after - gaussian_blur(after, config.regression.limit_sigma_px)
    own_energy, added_energy = (
        gaussian_blur(
            resize_image(x.square().mean(1, keepdim=True), *after.shape[2:]), ENERGY_SIGMA_PX
        )
        for x in (finest, detail)
    )
    limit = config.regression.max_detail_energy_ratio * own_energy
    gain = (limit / added_energy.clamp_min(1e-10)).clamp(0, 1)
    return detail * NormalizedBox().sample_maps(gain, detail)


def _resample_pair(
    original: Tensor, edited: Tensor, warp: PolynomialWarp, config: RestoreConfig
) -> tuple[Tensor, Tensor, Tensor]:
    """Return both in the original's frame at one resolution, in 0..1, and the edit's coverage."""
    scale = warp.compute_scale(edited.shape[2:], original.shape[2:])
    edited_side_px = get_mean_side(original) * scale
    before = downsample_bicubic(original, min(edited_side_px, config.max_side_px)).clamp(0, 1)
    reduction = get_mean_side(before) / edited_side_px
    reduced = downsample_bicubic(edited, reduction * get_mean_side(edited))
    after, grid = warp_image(reduced, warp, NormalizedBox(), before)
    return before, after.clamp_(0, 1), (grid.abs() < 1).all(-1)[:, None].float()


def _extend_change(before: Tensor, after: Tensor, coverage: Tensor) -> Tensor:
    """Return `after`, continued outside its `coverage` by the nearby change to `before`."""
    if coverage.all():
        return after
    return (before + masked_blur(after - before, coverage, 2.0)).lerp(after, coverage)


def _fit_look(
    before: Tensor,
    after: Tensor,
    weight: Tensor,
    check_cancelled: Callable[[], None],
    config: RestoreConfig,
) -> TileTransform:
    downsampled = downsample_image(before)
    before, after = (masked_blur(image, weight, config.look_sigma_px) for image in (before, after))
    look = fit_color_look([SubsampledPair(before, after, weight, downsampled)], check_cancelled)
    return look.build_tile_transform(ImageContext.from_downsampled(downsampled))


def _suppress_vae_error(toned: Tensor, after: Tensor, config: RestoreConfig) -> Tensor:
    """Return `after - toned`, Wiener-filtered in each band against the VAE's expected error."""
    *bands, residual = split_frequency_bands(after - toned)
    *own_bands, _ = split_frequency_bands(compute_luma(toned))
    for band, own_band, error_ratio in zip(bands, own_bands, config.vae_band_errors, strict=True):
        own_energy = gaussian_blur(own_band.square(), ENERGY_SIGMA_PX)
        noise_energy = error_ratio * own_energy + config.vae_error_floor**2
        energy = gaussian_blur(band.square().mean(1, keepdim=True), ENERGY_SIGMA_PX)
        residual = residual + band * (1 - noise_energy / (energy + 1e-9)).relu()
    return residual


def _compute_change_mask(
    before: Tensor, modeled: Tensor, after: Tensor, config: RestoreConfig
) -> Tensor:
    """Return 1 near pixels that both `modeled` and `after` change by more than a VAE would."""
    changes = (gaussian_blur(image - before, ENERGY_SIGMA_PX).abs() for image in (modeled, after))
    change = torch.minimum(*changes).amax(1, keepdim=True)
    small = downsample_image(change, get_mean_side(change) / 4)
    return apply_ramp(gaussian_blur(dilate_image(small, 2), 1.5), config.change_ramp)
