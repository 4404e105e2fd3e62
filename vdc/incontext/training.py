"""Trains a prompt model with the grid inpainting loss, in one or several processes."""

import io
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..errors import VDCError, require_finite
from ..serialization.atomic import replace_file
from .batches import Batch, BatchDataset
from .grid import join_cells, split_cells
from .lora import LoRA
from .model import PromptNetworks, build_conditioning_grid
from .stored_keys import restore_weights, store_weights

# Maps (noisy grids, timesteps, contexts, residual for the first layer's output) to the velocity.
type VelocityPredictor = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
WARMUP_FRACTION = 0.03


@dataclass(frozen=True)
class Schedule:
    step_count: int
    batch_size: int  # over all processes
    learning_rate: float
    max_example_count: int
    seed: int
    max_seconds: float | None = None

    def compute_progress(self, step: int, seconds: float) -> float:
        """Return the completed fraction of `step_count` or `max_seconds`, whichever is larger."""
        return max(step / self.step_count, seconds / (self.max_seconds or math.inf))

    def compute_learning_rate(self, progress: float) -> float:
        """Return the rate at `progress` in 0..1: a linear warm-up, then a cosine decay to 0."""
        warmup = math.floor(WARMUP_FRACTION * self.step_count) / self.step_count
        if progress < warmup:
            return self.learning_rate * progress / warmup
        return self.learning_rate * math.cos(math.pi / 2 * (progress - warmup) / (1 - warmup)) ** 2


class TrainingModule(nn.Module):
    """Holds all trainable parameters. `sigmas` is the noise level of each timestep."""

    def __init__(
        self, networks: PromptNetworks, lora: LoRA, unet: VelocityPredictor, sigmas: Tensor
    ) -> None:
        super().__init__()
        self.networks, self.lora, self._unet, self.sigmas = networks, lora, unet, sigmas

    def forward(self, batch: Batch) -> Tensor:
        """Return the mean squared error of the target cell's velocity."""
        latents, noise = batch.latents.float(), batch.noise + batch.offset_noise
        timesteps = (batch.time * len(self.sigmas)).long().clamp_max(len(self.sigmas) - 1)
        angles = self.sigmas[timesteps].atan().view(-1, 1, 1, 1, 1)
        noisy = angles.cos() * latents + angles.sin() * noise
        velocity = angles.cos() * noise - angles.sin() * latents
        return (self.predict_velocity(batch, noisy, timesteps) - velocity[:, -1]).square().mean()

    def predict_velocity(self, batch: Batch, noisy: Tensor, timesteps: Tensor) -> Tensor:
        """Map unit-variance `noisy` (batch, cells, channels, h, w) to the target's velocity."""
        encoder = self.networks.encoder
        prompts = encoder(batch.tokens.float(), batch.boxes)
        contexts = torch.where(batch.has_prompt[:, None, None], prompts, encoder.null_context)
        conditioning = build_conditioning_grid(batch.latents[:, :-1].float())
        residual = self.networks.input_projection(conditioning)
        velocity = self._unet(join_cells(noisy), timesteps, contexts, residual)
        return split_cells(velocity, noisy.shape[1] // 2)[:, -1].float()


class Trainer:
    """Resumes from `state_path` if it exists, and raises if it has other `run_settings`."""

    def __init__(
        self,
        module: TrainingModule,
        schedule: Schedule,
        state_path: Path,
        run_settings: dict[str, Any],
    ) -> None:
        self.step, self._elapsed_seconds = 0, 0.0
        self._module, self._schedule = module, schedule
        self._state_path, self._run_settings = state_path, run_settings
        self._optimizer = torch.optim.AdamW(
            module.parameters(), schedule.learning_rate, (0.9, 0.99), fused=True
        )
        self._rank, self._world_size = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self._load_state()

    def run_steps(self, edits: Sequence[Sequence[Path]], worker_count: int) -> Iterator[float]:
        """Train on the cache files in `edits`. Yields this process's loss after each step."""
        schedule, device = self._schedule, next(self._module.parameters()).device
        sample_indices = range(self._rank, schedule.batch_size, self._world_size)
        dataset: Any = BatchDataset(
            edits, schedule.seed, schedule.max_example_count, sample_indices
        )
        module: nn.Module = self._module
        if self._world_size > 1:
            module = nn.parallel.DistributedDataParallel(module)
        remaining_steps = range(self.step, schedule.step_count)
        start_time = time.monotonic() - self._elapsed_seconds
        for batch in DataLoader(dataset, None, sampler=remaining_steps, num_workers=worker_count):
            progress = schedule.compute_progress(self.step, self._elapsed_seconds)
            if progress >= 1:
                return
            self._optimizer.param_groups[0]["lr"] = schedule.compute_learning_rate(progress)
            with torch.autocast(device.type, torch.bfloat16, device.type == "cuda"):
                loss = module(batch.to(device))
            self._optimizer.zero_grad()
            loss.backward()
            gradient_norm = nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            remediation_hint = f"restart with a --learning-rate below {schedule.learning_rate}"
            require_finite(gradient_norm, "training", remediation_hint)
            self._optimizer.step()
            self.step += 1
            self._elapsed_seconds = self._broadcast_value(time.monotonic() - start_time)
            yield loss.item()

    def save_state(self) -> None:
        state = {
            "identity": self._run_settings,
            "done": self.step,
            "seconds": self._elapsed_seconds,
            "learner": store_weights(self._module.networks) | store_weights(self._module.lora),
            "optimiser": self._optimizer.state_dict(),
        }
        torch.save(state, buffer := io.BytesIO())
        replace_file(self._state_path, buffer.getvalue())

    def _load_state(self) -> None:
        state = None
        if self._rank == 0 and self._state_path.exists():
            state = torch.load(self._state_path, "cpu", weights_only=True)
        if (state := self._broadcast_value(state)) is None:  # machines may not share the file
            return
        saved = state["identity"]
        if differences := [
            f"{key} ({saved.get(key)}, now {value})"
            for key, value in self._run_settings.items()
            if saved.get(key) != value
        ]:
            raise VDCError(
                f"{self._state_path} is from a run that differs in {', '.join(differences)}: "
                "repeat that run's command, or choose another --out."
            )
        restore_weights(self._module.networks, state["learner"])
        restore_weights(self._module.lora, state["learner"])
        self._optimizer.load_state_dict(state["optimiser"])
        self.step, self._elapsed_seconds = state["done"], state.get("seconds", 0.0)

    def _broadcast_value(self, value: Any) -> Any:
        """Return rank 0's `value` in every process."""
        values = [value]
        if self._world_size > 1:
            dist.broadcast_object_list(values)
        return values[0]
