"""Reproducible randomness. Random numbers are drawn on the CPU, so all devices get the same."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def fork_rng(seed: int) -> Iterator[None]:
    """Seed the global CPU generator, which kornia and torch.nn use, and restore it on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
