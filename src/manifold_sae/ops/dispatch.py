"""Dispatch between an operation's PyTorch reference and its Numba or Triton kernel."""

import os
import pkgutil
import threading
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numba
import torch
from torch import Tensor

from manifold_sae.ops import cuda

# These flags allow vectorized reductions, and preserve the semantics of NaN and infinity.
_FASTMATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}
_OPTIONS = {"fastmath": _FASTMATH_FLAGS, "error_model": "numpy", "nogil": True}
_thread_state = threading.local()  # Numba's thread count is thread-local too


def _compile_cached(function: Callable[..., Any], **options: bool) -> Callable[..., Any]:
    try:
        return numba.njit(cache=True, **options, **_OPTIONS)(function)
    except RuntimeError:  # neither the package directory nor the user's cache is writable
        return numba.njit(**options, **_OPTIONS)(function)


def compile_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a helper for kernels. Inlining avoids reference counting of its array arguments.

    Args:
        function: A function that Numba supports.

    Returns:
        The compiled function.
    """
    return _compile_cached(function, forceinline=True)


def compile_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a parallel kernel that runs on torch's thread pool.

    Args:
        function: A function of NumPy arrays that writes its results into some of them.

    Returns:
        A launcher that accepts CPU tensors for those arrays.
    """
    compiled = _compile_cached(function, parallel=True)

    @wraps(function)
    def launch_kernel(*arguments: Any) -> None:
        if getattr(_thread_state, "threads", None) != torch.get_num_threads():
            _sync_thread_count()
        compiled(*[_to_numpy(a) if isinstance(a, Tensor) else a for a in arguments])

    return launch_kernel


def _to_numpy(tensor: Tensor) -> Any:
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()


def _sync_thread_count() -> None:
    _thread_state.threads = threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    # Numba and torch share OpenMP's pool, and Numba resizes it when it first starts.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


@cache
def load_cuda_kernels() -> bool:
    """Register the Triton kernels, unless Triton is absent or `MSAE_TRITON` is 0."""
    if os.environ.get("MSAE_TRITON") == "0" or not find_spec("triton"):
        return False
    for module in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}."):
        import_module(module.name)
    return True


class DispatchedOp[**P, R]:
    """An operation with a portable `reference` implementation, and kernels for some devices.

    The device of the first argument selects the implementation.
    """

    def __init__(self, reference: Callable[P, R]) -> None:
        self.reference = reference
        self._kernels: dict[str, Callable[P, R]] = {}
        self.__doc__ = reference.__doc__

    def on_cpu(self, kernel: Callable[P, R]) -> Callable[P, R]:
        """Register `kernel` as the CPU implementation."""
        self._kernels["cpu"] = kernel
        return kernel

    def on_cuda(self, kernel: Callable[P, R]) -> Callable[P, R]:
        """Register `kernel` as the CUDA implementation."""
        self._kernels["cuda"] = kernel
        return kernel

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first_argument: Any = args[0]
        device = first_argument.device.type
        if device == "cuda" and not load_cuda_kernels():
            return self.reference(*args, **kwargs)
        return self._kernels.get(device, self.reference)(*args, **kwargs)
