"""Measures time and peak memory."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from devkit.graph import Node, call_function
from devkit.server import Server

POLL_INTERVAL_SECONDS = 0.02


@dataclass
class Measurement:
    seconds: float = 0.0
    peak_bytes: int = 0
    start_bytes: int = 0


def read_clock(*_dependencies: object, **_salt: object) -> float:
    """Return a time in seconds, after this process's queued GPU work has completed.

    As a node, it runs after `_dependencies`, and again for each new `_salt`.
    """
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def measure_usage(process_id: int | None = None) -> Iterator[Measurement]:
    """Measure the RAM of `process_id`. By default, measure this process's GPU memory or its RAM."""
    process, is_done = psutil.Process(process_id), threading.Event()
    uses_gpu = process_id is None and torch.cuda.is_available()
    if uses_gpu:
        torch.cuda.reset_peak_memory_stats()
    read_bytes = torch.cuda.max_memory_allocated if uses_gpu else lambda: process.memory_info().rss
    measurement = Measurement(peak_bytes=read_bytes(), start_bytes=read_bytes())

    def poll_memory() -> None:
        while not is_done.wait(POLL_INTERVAL_SECONDS):
            measurement.peak_bytes = max(measurement.peak_bytes, read_bytes())

    if not uses_gpu:  # CUDA's allocator records its own peak
        threading.Thread(target=poll_memory).start()
    start_time = read_clock()
    try:
        yield measurement
    finally:
        measurement.seconds = read_clock() - start_time
        is_done.set()
        measurement.peak_bytes = max(measurement.peak_bytes, read_bytes())


def time_workflow(server: Server, output: Node, *inputs: Node) -> Measurement:
    """Measure `output` from the client. `inputs` are computed first, and stay cached."""
    cached = [call_function("devkit.exchange:pass_through", each) for each in inputs]
    if cached:
        server.run_nodes(*cached)
    with measure_usage(server.process.pid) as measurement:
        server.run_nodes(call_function("devkit.exchange:pass_through", output), *cached)
    return measurement


def time_node(server: Server, build_node: Callable[..., Node], *inputs: Node) -> float:
    """Return the seconds that `build_node(*inputs)` executes for, excluding HTTP and queueing."""
    start_time = call_function("benchmarks.meter:read_clock", *inputs, salt=uuid.uuid4().hex)
    delayed = (call_function("devkit.exchange:pass_through", each, start_time) for each in inputs)
    end_time = call_function("benchmarks.meter:read_clock", build_node(*delayed))
    start, end = server.fetch_values(start_time, end_time)
    return float(end - start)
