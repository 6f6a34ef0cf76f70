"""CUDA graphs: a sequence of kernels that is recorded once and launched with one call."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from manifold_sae.ops.dispatch import load_cuda_kernels


def supports_graphs(device: torch.device) -> bool:
    """Return whether `capture_graph` works on `device`."""
    return device.type == "cuda" and load_cuda_kernels()


def capture_graph(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Record the GPU operations of `function` without running them, and return their replay.

    `function` must have run before, so that its kernels are loaded.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    # The context empties the allocator's cache, whose blocks a capture can neither use nor free.
    capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    with _disable_garbage_collection(), torch.cuda.device(device), capture:
        function()
    return graph.replay


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Defer finalizers: destroying another graph or a Triton kernel invalidates a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
