"""Selects the classifier-free guidance scale of a trained model, on validation edits."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..selection.candidates import Candidate, select_candidate
from ..steering.sampling import integrate_euler
from .batches import Batch, BatchDataset
from .training import TrainingModule

GUIDANCE_SCALES = (1.0, 1.5, 2.0, 3.0, 5.0, 7.5)  # the last is the paper's
SAMPLING_STEPS = 4
MAX_SAMPLE_COUNT = 16
VALIDATION_FRACTION = 0.03  # of the edits
MAX_VALIDATION_EDITS = 64


def count_validation_edits(edit_count: int) -> int:
    """Return how many edits to exclude from training; 0 if there is only one."""
    if edit_count == 1:
        return 0
    return min(MAX_VALIDATION_EDITS, max(1, round(VALIDATION_FRACTION * edit_count)))


@torch.no_grad()
def select_guidance(module: TrainingModule, edits: Sequence[Sequence[Path]]) -> float:
    """Raise the scale through GUIDANCE_SCALES until the latent RMSE on `edits` stops falling."""
    dataset = BatchDataset(edits, seed=0, max_example_count=1, sample_indices=range(1))
    sample_count = min(MAX_SAMPLE_COUNT, sum(map(len, edits)))
    batches = [dataset[index].to(module.sigmas.device) for index in range(sample_count)]

    def compute_rmse(scale: float) -> float:
        residuals = (_sample_target(module, b, scale) - b.latents[:, -1] for b in batches)
        return float(torch.stack([each.square().mean().sqrt() for each in residuals]).mean())

    candidates: list[Candidate[float]] = []
    for scale in GUIDANCE_SCALES:
        candidates.append(Candidate(scale, compute_rmse(scale)))
        if select_candidate(candidates) is not candidates[-1]:
            break
    return select_candidate(candidates).value


def _sample_target(module: TrainingModule, batch: Batch, scale: float) -> Tensor:
    """Return the target cell's latent, as KSampler computes it with euler and simple."""
    timestep_count = len(module.sigmas)
    timesteps = [
        timestep_count - 1 - step * timestep_count // SAMPLING_STEPS
        for step in range(SAMPLING_STEPS)
    ]
    sigmas = [*module.sigmas[timesteps].tolist(), 0.0]

    def predict_noise(target: Tensor, step: int) -> Tensor:
        sigma, input_std = sigmas[step], (1 + sigmas[step] ** 2) ** 0.5
        cells = torch.cat([(batch.latents + sigma * batch.noise)[:, :-1], target[:, None]], 1)
        timestep = batch.time.new_full((1,), timesteps[step])

        def predict_branch(has_prompt: bool) -> Tensor:
            branch = batch._replace(has_prompt=torch.full_like(batch.has_prompt, has_prompt))
            return module.predict_velocity(branch, cells / input_std, timestep)

        velocity = predict_branch(True)
        if scale != 1:
            velocity = predict_branch(False).lerp(velocity, scale)
        return (target * sigma / input_std + velocity) / input_std

    return integrate_euler(predict_noise, batch.noise[:, -1] * sigmas[0], sigmas)
