"""Validation and conversion of input arrays, and tensor file I/O."""

import errno
import hashlib
import mmap
import pickle
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import require_path, write_atomically
from manifold_sae.core.resources import require_memory

_READ_ERRORS = (
    *(ValueError, EOFError, RuntimeError, OSError, LookupError, MemoryError),
    *(SafetensorError, zipfile.BadZipFile, zlib.error, struct.error),
)


def as_array(data: Any, name: str = "the data") -> np.ndarray:
    """Convert array-like data to a NumPy array, without a copy if possible.

    Args:
        data: An array, a CPU tensor, a DataFrame or a sequence of rows.
        name: The input's name, for error messages.

    Returns:
        An array of the same shape.
    """
    if isinstance(data, list | tuple):  # NumPy rejects bfloat16 and requires_grad tensors
        data = [as_float32(x, name).cpu() if isinstance(x, Tensor) else x for x in data]
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise UserError(f"{name} has masked values; remove the rows that contain them")
    try:
        array = np.asarray(data)
    except ValueError:
        raise UserError(f"{name} is ragged: all rows must have the same length") from None
    if array.dtype == object and not array.ndim:
        raise UserError(f"{name} must be a dense array or a tensor, not a {type(data).__name__}")
    if array.dtype == object:  # for example, a DataFrame with nullable columns
        with suppress(TypeError, ValueError):
            return array.astype(np.float64)
    return array


def require_real(data: np.ndarray | Tensor, name: str) -> None:
    """Raise `UserError` unless `data` is dense and has a real dtype."""
    if isinstance(data, Tensor):
        if data.layout != torch.strided or data.is_nested:
            raise UserError(f"{name} must be a dense tensor, not a sparse or nested one")
        is_real = not data.is_complex()
    else:
        is_real = np.can_cast(data.dtype, np.longdouble)  # also accepts JAX's bfloat16
    if not is_real:
        hint = "; NumPy files do not preserve bfloat16, so save float32" * (data.dtype == "V2")
        raise UserError(f"{name} must contain real numbers, not {data.dtype}{hint}")


def as_float32(data: Any, name: str = "the data") -> Tensor:
    """Convert array-like data to float32, and check that it is finite.

    Args:
        data: A tensor or array of any real dtype, byte order and memory layout.
        name: The input's name, for error messages.

    Returns:
        A detached float32 tensor of the same shape, on the same device.
    """
    data = data if isinstance(data, Tensor) else as_array(data, name)
    require_real(data, name)
    if not isinstance(data, Tensor):
        if not (data.dtype == np.float32 and data.flags.carray):
            require_memory(4 * data.size, f"{name} as float32")
        # PyTorch converts float16 several times faster than NumPy does.
        dtype = np.float16 if data.dtype == np.float16 else np.float32
        with np.errstate(over="ignore"):
            data = torch.from_numpy(np.require(data, dtype, ["C", "W"]))
    tensor: Tensor = data.detach().to(torch.float32)
    # A finite sum implies finite terms, and is much faster than an elementwise check.
    if not tensor.sum().isfinite() and not tensor.isfinite().all():
        raise UserError(f"{name} holds NaN or infinite values")
    return tensor


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file atomically.

    Args:
        path: The destination.
        tensors: Tensors by name, on any device.
    """
    content = save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def translate_read_errors(path: Path, kind: str) -> Iterator[None]:
    """Convert the exceptions of array loaders, which vary for a truncated file, to `UserError`.

    Args:
        path: The file that the block reads.
        kind: Its expected format, such as "a .npy array", for the error message.
    """
    require_path(path).open("rb").close()  # raise the original OSError, which loaders wrap
    try:
        yield
    except UserError:
        raise
    except _READ_ERRORS as error:
        if _is_out_of_memory(error, path):
            raise UserError(
                f"{path} has {path.stat().st_size / 1e9:,.1f} GB, more than this process may map "
                "into memory; raise any ulimit, or split it into a directory of .npy files"
            ) from None
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            raise
        reason = str(error).split(". ")[0]
        raise UserError(f"{path} is truncated or is not {kind}: {reason}") from None


def _is_out_of_memory(error: BaseException, path: Path) -> bool:
    if isinstance(error, RuntimeError) and path.stat().st_size:
        # PyTorch reports a failed mmap without its errno, so repeat the loaders' two mappings.
        try:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY).close()
        except OSError as mmap_error:
            error = mmap_error
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Memory-map a safetensors file.

    Args:
        path: The file.

    Returns:
        CPU tensors by name.
    """
    with translate_read_errors(path, "a safetensors file"):
        return load_file(require_path(path))


def read_pickled(path: Path) -> Any:
    """Memory-map a `torch.save` file that contains only tensors, arrays and primitive values.

    Args:
        path: The file, in PyTorch's zip format.

    Returns:
        The saved object, with tensors on the CPU.
    """
    allow_numpy = torch.serialization.safe_globals(_list_numpy_globals())
    with translate_read_errors(path, "a torch.save file"), allow_numpy:
        if not zipfile.is_zipfile(path):
            raise ValueError(
                "it is not a file of plain tensors in a zip archive (PyTorch cannot safely load "
                "its format from before 1.6, so save such a file again with torch.save's defaults)"
            )
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            unsafe_names = []
            with suppress(pickle.UnpicklingError):  # an opcode that PyTorch does not support
                unsafe_names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
            if not unsafe_names:
                raise ValueError("it is not a file of plain tensors") from None
            raise UserError(
                f"{path} is refused: it contains non-tensor objects "
                f"({', '.join(unsafe_names[:3])}), and loading it could run code"
            ) from None


def _list_numpy_globals() -> list[Any]:
    """List the pickle globals of NumPy scalars and numeric arrays, under NumPy 1 and 2 names."""
    constructors: list[Any] = [example.__reduce__()[0] for example in (np.float64(0), np.zeros(0))]
    modules = ("numpy.core.multiarray", "numpy._core.multiarray")
    aliases = [(func, f"{module}.{func.__name__}") for func in constructors for module in modules]
    return [*aliases, np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "efdbBhHiIlLqQ?")]


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Hash the names and bytes of tensors, independently of their order.

    Args:
        tensors: Tensors by name, on any device.

    Returns:
        16 hexadecimal digits.
    """
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(tensors[name].detach().cpu().contiguous().numpy().data)
    return hasher.hexdigest()[:16]
