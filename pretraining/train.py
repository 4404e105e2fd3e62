"""Pretrains the detail hypernetwork for a fixed wall-clock time."""

import argparse
import math
import os
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import save_file

from vdc.models.detail_hypernetwork import DetailHypernetwork

from .edits import SOURCE_PX
from .images import ImageSource
from .losses import RESNET_FILE, PerceptualLoss
from .replay_buffer import CHUNK_SIZE, ReplayBuffer
from .trainer import Trainer

PEAK_LEARNING_RATE = 2e-3
DECAY_PHASE_COUNT = 16
# (end as a fraction of the time, fraction of the peak rate): warmup, plateau and linear decay.
# The rate is piecewise constant because a CUDA graph fixes it at capture.
PHASES = (
    (0.005, 0.1),
    (0.015, 0.4),
    (0.1, 1.0),
    (0.25, 1.0),
    *(
        (0.25 + 0.72 * (index + 1) / DECAY_PHASE_COUNT, 1 - (index + 0.7) / DECAY_PHASE_COUNT)
        for index in range(DECAY_PHASE_COUNT)
    ),
    (1.0, 0.005),
)
STEPS_PER_REFILL = 4


def capture_graph(run_step: Callable[[], None]) -> Callable[[], None]:
    """Return a function that replays the CUDA kernels of `run_step`."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        run_step()
    return graph.replay


def train_model(options: argparse.Namespace, buffer: ReplayBuffer, deadline: float) -> None:
    """Train until `time.monotonic()` reaches `deadline`, saving the weights after each phase."""
    is_cuda = options.device.type == "cuda"
    if is_cuda:
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
    torch.manual_seed(0)
    model = DetailHypernetwork().to(options.device)
    trainer = Trainer(model, PerceptualLoss(options.data / RESNET_FILE).to(options.device))

    def run_step() -> None:
        trainer.run_step(*buffer.sample_batch(options.batch_size))

    buffer.receive_chunks(timeout_s=None)
    trainer.set_learning_rate(0.0)
    for _ in range(2):  # selects cuDNN's algorithms and allocates the optimizers' state
        run_step()
    start = time.monotonic()
    print(f"Training for {deadline - start:.0f} s", flush=True)
    for end_fraction, rate_fraction in PHASES:
        phase_end, step_count = start + end_fraction * (deadline - start), 0
        if end_fraction < 1 and time.monotonic() >= phase_end:
            continue
        trainer.set_learning_rate(PEAK_LEARNING_RATE * rate_fraction)
        trainer.loss_sums.zero_()
        run_phase_step = capture_graph(run_step) if is_cuda else run_step
        while step_count == 0 or time.monotonic() < phase_end:
            for _ in range(STEPS_PER_REFILL):
                run_phase_step()
            step_count += STEPS_PER_REFILL
            buffer.receive_chunks()
        pixel_loss, distance = (trainer.loss_sums / step_count).tolist()
        if not math.isfinite(pixel_loss):
            raise FloatingPointError(f"The pixel loss is {pixel_loss} at rate {rate_fraction}")
        save_file({key: value.half() for key, value in model.state_dict().items()}, options.output)
        print(
            f"{time.monotonic() - start:.0f} s: {step_count} steps, "
            f"{-10 * pixel_loss / math.log(10):.2f} dB, perceptual distance {distance:.4f}, "
            f"{buffer.received_chunk_count * CHUNK_SIZE} edits synthesized",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory that pretraining.prepare wrote")
    parser.add_argument("output", type=Path, help=".safetensors file to write")
    parser.add_argument("--seconds", type=float, default=365, help="time limit, setup included")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batch-size", type=int, default=48, help="edits per step")
    parser.add_argument("--buffer-chunks", type=int, default=4096, help="3 MB of memory each")
    parser.add_argument("--workers", type=int, default=max(1, (os.cpu_count() or 1) - 1))
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    source = ImageSource(options.data, SOURCE_PX)
    buffer = ReplayBuffer(source, options.buffer_chunks, options.workers, options.device)
    with closing(buffer):
        train_model(options, buffer, deadline)


if __name__ == "__main__":
    main()
