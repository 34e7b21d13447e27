"""The device, the thread count and the denormal mode with which a network runs fastest."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from stable_baselines3.common.utils import get_device
from torch import nn

# Below this many multiplications per batch, the overhead of a second thread or of a GPU exceeds the gain.
SMALL_BATCH_MULTIPLICATIONS = 50_000_000


def is_small_network(network: nn.Module, rows_per_batch: int) -> bool:
    """Return whether a network has no convolution, and needs under `SMALL_BATCH_MULTIPLICATIONS` per batch.

    :param network: The network.
    :param rows_per_batch: The number of input vectors in one forward pass.
    """
    parameters = list(network.parameters())
    multiplication_count = sum(parameter.numel() for parameter in parameters) * rows_per_batch
    has_convolution = any(parameter.ndim > 2 for parameter in parameters)
    return multiplication_count < SMALL_BATCH_MULTIPLICATIONS and not has_convolution


def select_device(device: th.device | str, network: nn.Module, rows_per_batch: int) -> th.device:
    """Resolve a device as SB3's `get_device` does, except that "auto" keeps a small network on the CPU.

    :param device: The requested device.
    :param network: The network.
    :param rows_per_batch: The number of input vectors in one forward pass.
    """
    if device == "auto" and is_small_network(network, rows_per_batch):
        return get_device("cpu")
    return get_device(device)


@contextmanager
def limit_threads(network: nn.Module, rows_per_batch: int) -> Iterator[None]:
    """Limit torch to one thread inside the context if the network is small.

    :param network: The network.
    :param rows_per_batch: The number of input vectors in one forward pass.
    """
    thread_count = th.get_num_threads()
    if thread_count == 1 or not is_small_network(network, rows_per_batch):
        yield
        return
    th.set_num_threads(1)
    try:
        yield
    finally:
        th.set_num_threads(thread_count)


def is_flushing_denormals() -> bool:
    """Return whether this thread flushes denormal numbers to 0. torch has no getter for that mode."""
    return sys.float_info.min / 2 == 0


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Flush denormal numbers (below about 1e-38 in float32) to 0 inside the context.

    Adam's moment estimates for rare actions decay into that range, where a CPU is slow.
    """
    was_flushing = is_flushing_denormals()
    th.set_flush_denormal(True)
    try:
        yield
    finally:
        th.set_flush_denormal(was_flushing)
