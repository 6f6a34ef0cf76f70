"""Loaders of array files, memory-mapped where the format allows it."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from torch import Tensor

from manifold_sae.core.errors import UserError, format_names
from manifold_sae.core.resources import require_memory
from manifold_sae.core.tensors import read_pickled, read_tensors, translate_read_errors

Array = np.ndarray | Tensor

_PREFERRED_NAMES = ("x", "activations", "embeddings")
_MAX_LISTED_NAMES = 12


def _read_npy(path: Path) -> Any:
    with translate_read_errors(path, "a .npy array"):
        return npy.open_memmap(path, mode="r")


def _read_npz(path: Path) -> Any:
    member = _find_npz_member(path)
    with translate_read_errors(path, "a .npz file"), zipfile.ZipFile(path) as archive:
        return npy.read_array(archive.open(member))


def _find_npz_member(path: Path) -> zipfile.ZipInfo:
    """Find the member with the activations from the array headers, without decompressing data."""
    members, ndims = {}, {}
    with translate_read_errors(path, "a .npz file"), zipfile.ZipFile(path) as archive:
        for member in (info for info in archive.infolist() if info.filename.endswith(".npy")):
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as file:
                is_v1 = npy.read_magic(file) == (1, 0)
                read_header = npy.read_array_header_1_0 if is_v1 else npy.read_array_header_2_0
                members[name], ndims[name] = member, len(read_header(file)[0])
    return members[_select_array_name(ndims, path)]


READERS: dict[str, Callable[[Path], Any]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".safetensors": read_tensors,
    ".pt": read_pickled,
    ".pth": read_pickled,
}


def open_arrays(paths: Sequence[Path]) -> list[Array]:
    """Return the activations in each of `paths`, memory-mapped for every format except .npz."""
    if npz_paths := [path for path in paths if path.suffix.lower() == ".npz"]:
        name = npz_paths[0] if len(npz_paths) == 1 else f"the .npz files of {npz_paths[0].parent}"
        size = sum(_find_npz_member(path).file_size for path in npz_paths)
        require_memory(size, f"unpacking {name} (a .npy file would be memory-mapped)")
    return [_open_array(path) for path in paths]


def _open_array(path: Path) -> Array:
    suffix = path.suffix.lower()
    if suffix not in READERS:
        raise UserError(f"{path}: unsupported suffix '{suffix}'; use one of {', '.join(READERS)}")
    content = READERS[suffix](path)
    if isinstance(content, Mapping):
        content = select_activations(content, path)
    if not isinstance(content, np.ndarray | Tensor):
        raise UserError(f"{path} holds a {type(content).__name__}, not an array")
    return content


def select_activations(arrays: Mapping[str, Any], origin: object) -> Any:
    """Select the array with a preferred name, or else the only one with at least two axes."""
    ndims = {name: getattr(arrays[name], "ndim", 0) for name in arrays}
    return arrays[_select_array_name(ndims, origin)]


def _select_array_name(ndims: Mapping[str, int], origin: object) -> str:
    names = [name for name in ndims if str(name).lower() in _PREFERRED_NAMES]
    names = names or [name for name in ndims if ndims[name] >= 2]
    if len(names) != 1:
        listed = format_names([*map(str, ndims)], _MAX_LISTED_NAMES)
        raise UserError(
            f"{origin} holds {listed or 'no arrays'}; "
            "expected exactly one matrix, or an array named 'activations'"
        )
    return names[0]
