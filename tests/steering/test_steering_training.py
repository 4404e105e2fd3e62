"""The steering's training loop, losses and stage, on an analytic model."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from helpers import compute_relative_error

from devkit import samples
from vdc.config import PRESETS, TrainingConfig
from vdc.data.augmentation import CropBatch
from vdc.data.loading import build_dataset
from vdc.data.splits import Split
from vdc.progress import ignore_progress
from vdc.seeding import fork_rng
from vdc.steering import training
from vdc.steering.contexts import Steering
from vdc.steering.encoded_crops import encode_crops
from vdc.steering.fit import TrainingModel, fit_steering_stage
from vdc.steering.linear_decoder import LinearDecoder
from vdc.steering.loss import compute_pixel_loss
from vdc.steering.sampling import compute_noise_levels, integrate_euler
from vdc.steering.stage import ModelOrigin, NullPrompt, SteeringStage

CPU = torch.device("cpu")
NULL_CONTEXT = torch.zeros(3, 4)
SMALL = TrainingConfig(tile_px=128, crop_px=64, iterations=8, crop_count=8, augmentation="none")


def create_model(device=CPU, negates_small_latents=False):
    """Return a model that adds the context's mean to the latent."""

    def denoise(x, level, contexts):
        sign = -1 if negates_small_latents and x.shape[-1] < 16 else 1
        return [x if context is None else x + sign * context.mean() for context in contexts]

    codec = SimpleNamespace(
        encode=lambda pixels: F.avg_pool2d(pixels.to(device), 8),
        decode=lambda latent: F.interpolate(latent, scale_factor=8),
        render_preview=lambda latent: None,
    )
    return SimpleNamespace(denoise=denoise, codec=codec, device=device)


def create_dataset():
    before = 0.8 * samples.load_photo("astronaut", 128, 128)
    return build_dataset([before], [before + 0.1], ignore_progress)


@torch.no_grad()
def run_training(model, config, progress=ignore_progress):
    tiles = create_dataset().read_tiles(128, 1)
    with fork_rng(0):
        return training.train_steering(
            model, tiles, tiles, Split.VALIDATION, NULL_CONTEXT, config, progress
        )


@torch.no_grad()
def fit_stage(tile_device, model_device):
    origin = ModelOrigin("analytic", NullPrompt(NULL_CONTEXT))
    model = TrainingModel(origin, lambda function, tile_px: function(create_model(model_device)))
    dataset = create_dataset()
    (tile,) = dataset.read_tiles(128, 1)
    tensors = {name: x.to(tile_device) for name, x in vars(tile).items() if torch.is_tensor(x)}
    tiles = [replace(tile, **tensors)]
    with fork_rng(0), patch.object(type(dataset), "read_tiles", return_value=tiles):
        return fit_steering_stage(model, dataset, [], SMALL, ignore_progress)


@pytest.fixture(scope="module")
def cpu_result():
    return fit_stage(CPU, CPU)


@pytest.mark.parametrize("is_tile_on_cpu", [False, True])
def test_stage_fitted_on_an_accelerator_matches_the_cpu(accelerator, cpu_result, is_tile_on_cpu):
    result = fit_stage(CPU if is_tile_on_cpu else accelerator, accelerator)
    actual, expected = (each.stage.get_stored_tensors() for each in (result, cpu_result))
    assert {tensor.device for tensor in actual.values()} == {CPU}
    assert result.stage.use == cpu_result.stage.use == "blended"
    assert compute_relative_error(actual["contexts"], expected["contexts"]) < 0.01
    actual_tile, expected_tile = (each.result_tiles[0].before for each in (result, cpu_result))
    torch.testing.assert_close(actual_tile.cpu(), expected_tile, rtol=0, atol=2 / 255)


def test_each_iteration_synchronizes_once_and_uploads_no_data(simulated_device):
    counts = []

    def record_counts(stage, *_):
        if stage == training.TRAINING:
            counts.append((simulated_device.synchronization_count, simulated_device.upload_count))
            simulated_device.reset_counts()

    config = replace(SMALL, validation_count=1, micro_batch_side_px=64)
    run_training(create_model(simulated_device.device), config, record_counts)
    assert counts[1:] == [(1, 0)] * (config.iterations - 1)


def test_micro_batches_give_the_gradient_of_the_whole_batch():
    config = replace(SMALL, validation_count=0, crop_count=2, uses_mean_shift=False)
    whole, accumulated = (
        run_training(create_model(), replace(config, micro_batch_side_px=side_px))
        for side_px in (128, 64)
    )
    assert compute_relative_error(accumulated.steering.contexts, whole.steering.contexts) < 1e-3


def test_learning_rate_warms_up_quadratically_then_decays_to_its_final_fraction():
    config = TrainingConfig(learning_rate=1.0, iterations=100, warmup_iterations=8)
    rates = [training.compute_learning_rate(config, iteration) for iteration in range(1, 101)]
    assert rates[:8] == pytest.approx([(iteration / 8) ** 2 for iteration in range(1, 9)])
    assert rates[7:] == sorted(rates[7:], reverse=True)
    assert rates[-1] == pytest.approx(config.final_rate_fraction, abs=1e-3)


def test_training_stops_after_max_stale_validations():
    config = replace(SMALL, learning_rate=0.0, validation_count=8, max_stale_validations=2)
    assert run_training(create_model(), config).iteration_count == 3


@pytest.mark.parametrize(("disagrees", "crop_px", "iterations"), [(False, 64, 8), (True, 128, 2)])
def test_disagreeing_crop_gradient_selects_whole_tiles_at_equal_cost(
    disagrees, crop_px, iterations
):
    run = run_training(create_model(negates_small_latents=disagrees), replace(SMALL, batch=1))
    assert (run.crop_px, run.iteration_count) == (crop_px, iterations)


@pytest.mark.parametrize(("preset", "uses_all_pixels"), [("paper", True), ("standard", False)])
def test_only_the_paper_preset_trains_on_every_split(monkeypatch, preset, uses_all_pixels):
    weights = []

    def record_weight(model, crops, *args):
        weights.append(crops.weight)
        return encode_crops(model, crops, *args)

    monkeypatch.setattr(training, "encode_crops", record_weight)
    overrides = {"iterations": 1, "crop_count": 1, "verifies_crop_gradient": False}
    run_training(create_model(), replace(PRESETS[preset], augmentation="none", **overrides))
    assert bool(weights[0].all()) == uses_all_pixels


def test_windowed_pixel_loss_is_local_and_weighted_by_its_area_fraction():
    model, after = create_model(), torch.rand(2, 3, 128, 128)
    steering = Steering(None, compute_noise_levels(0.1, 1), 7.0)
    crops = encode_crops(model, CropBatch(after, after, torch.ones(2, 1, 128, 128)), steering)
    latent = (crops.target + 0.1).requires_grad_()
    loss = compute_pixel_loss(model.codec, crops, latent, 32)
    loss.backward()
    assert (latent.grad != 0).sum() == 3 * 4 * 4
    assert loss.item() == pytest.approx(4 * 0.1**2 * 4**2 / (2 * 16**2), rel=1e-3)


@pytest.mark.parametrize("step_count", [3, 20])
def test_mean_shift_scales_with_strength_on_any_schedule(step_count):
    shift, levels = torch.tensor([0.5, -0.2, 0.0]).view(3, 1, 1), compute_noise_levels(0.1, 3)
    steering = Steering(torch.zeros(3, 2, 2), levels, 7.0, shift=shift)
    schedule = torch.linspace(levels[0], levels[-1], step_count + 1).tolist()

    def predict_noise(x, step):
        level = schedule[step]
        return (x - steering.denoise(create_model().denoise, x, level, 0, 0.5)) / level

    latent = torch.randn(1, 3, 4, 4)
    actual = integrate_euler(predict_noise, latent, schedule)
    torch.testing.assert_close(actual, latent + 0.5 * shift)


def test_only_the_paper_preset_omits_the_mean_shift():
    overrides = {"iterations": 1, "crop_count": 2, "verifies_crop_gradient": False}
    configs = {name: replace(x, augmentation="none", **overrides) for name, x in PRESETS.items()}
    shifts = {name: run_training(create_model(), x).steering.shift for name, x in configs.items()}
    assert shifts.pop("paper") is None
    for shift in shifts.values():
        torch.testing.assert_close(shift, torch.full((3, 1, 1), 0.1), rtol=0, atol=1e-3)


def test_linear_decoder_recovers_the_color_channels_and_ignores_the_other():
    latents = torch.randn(8, 4, 12, 12)
    images = F.interpolate(0.5 + latents[:, :3] / 5, scale_factor=8)
    decoder, difference = LinearDecoder.from_samples(latents, images), torch.randn(1, 4, 6, 6)
    actual = F.pixel_shuffle(decoder.decode_difference(difference), 2)
    expected = F.interpolate(difference[:, :3] / 5, scale_factor=2)
    assert compute_relative_error(actual, expected) < 0.01


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("levels", [0.3, 0.1], "contexts has the shape"),
        ("levels", [0.1, 0.2, 0.3, 0.4, 0.5], "levels is"),
        ("scale", float("nan"), "scale is nan"),
        ("refinements", 11, "refinements is 11"),
        ("use", "sometimes", "use is 'sometimes'"),
    ],
)
def test_invalid_stored_setting_is_rejected_by_name(cpu_result, key, value, message):
    stage = cpu_result.stage
    with pytest.raises(ValueError, match=message):
        SteeringStage.from_stored(
            stage.get_stored_settings() | {key: value}, stage.get_stored_tensors()
        )
