"""A buffer of edits on the training device, which worker processes refill continuously."""

import math
import mmap
import multiprocessing
import os
from concurrent.futures import Future, ProcessPoolExecutor, wait
from itertools import count

import cv2
import numpy as np
import torch
from torch import Tensor

from .edits import EDIT_SHAPE, synthesize_edit
from .images import ImageSource
from .sampling import Sampler

CHUNK_SIZE = 8  # edits per worker task
SLOTS_PER_WORKER = 4

_worker_state: tuple[ImageSource, np.ndarray]


def _initialize_worker(source: ImageSource, slots: np.ndarray) -> None:
    global _worker_state
    _worker_state = source, slots
    cv2.setNumThreads(1)
    os.nice(10)


def _fill_slot(slot_index: int, seed: int) -> int:
    source, slots = _worker_state
    rng = Sampler(seed)
    for edit in slots[slot_index]:
        edit[:] = synthesize_edit(source, rng)
    return slot_index


class ReplayBuffer:
    """Holds the latest `chunk_count` chunks. Create it before initializing CUDA, since it forks."""

    def __init__(
        self, source: ImageSource, chunk_count: int, worker_count: int, device: torch.device
    ) -> None:
        shape = (worker_count * SLOTS_PER_WORKER, CHUNK_SIZE, *EDIT_SHAPE)
        self._slots = np.frombuffer(mmap.mmap(-1, math.prod(shape)), np.uint8).reshape(shape)
        self._executor = ProcessPoolExecutor(
            worker_count,
            multiprocessing.get_context("fork"),
            _initialize_worker,
            (source, self._slots),
        )
        self._seeds = count()
        self._pending = {self._submit_slot(index) for index in range(len(self._slots))}
        self._chunks = torch.empty(chunk_count, *shape[1:], dtype=torch.uint8, device=device)
        self._edit_count = torch.zeros((), device=device)  # a tensor, for CUDA graphs to read
        self.received_chunk_count = 0

    def receive_chunks(self, timeout_s: float | None = 0) -> None:
        """Copy finished chunks to the device, after waiting up to `timeout_s` for the rest."""
        finished, self._pending = wait(self._pending, timeout_s)
        for future in finished:
            slot_index = future.result()
            chunk = self._chunks[self.received_chunk_count % len(self._chunks)]
            chunk.copy_(torch.from_numpy(self._slots[slot_index]))
            self.received_chunk_count += 1
            self._pending.add(self._submit_slot(slot_index))
        self._edit_count.fill_(min(self.received_chunk_count, len(self._chunks)) * CHUNK_SIZE)

    def sample_batch(self, edit_count: int) -> tuple[Tensor, Tensor]:
        """Return randomly flipped befores and afters, each (crops, edits, 3, H, W) in [0, 1]."""
        uniform = torch.rand(3, edit_count, device=self._chunks.device)
        indices = (uniform[0] * self._edit_count).minimum(self._edit_count - 1).long()
        edits = self._chunks.flatten(0, 1)[indices]
        for axis, draws in ((3, uniform[1]), (4, uniform[2])):
            edits = torch.where(draws.view(-1, 1, 1, 1, 1, 1) < 0.5, edits.flip(axis), edits)
        befores, afters = (edits.permute(2, 1, 0, 3, 4, 5).contiguous() / 255).movedim(-1, -3)
        return befores, afters

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _submit_slot(self, slot_index: int) -> Future[int]:
        return self._executor.submit(_fill_slot, slot_index, next(self._seeds))
