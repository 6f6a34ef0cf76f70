"""Streaming of a world's sample to a .npy file in constant memory."""

import io
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from numpy.lib.format import write_array_header_1_0

from manifold_sae.core.console import show_progress
from manifold_sae.core.errors import UserError
from manifold_sae.core.files import write_atomically
from manifold_sae.core.seeds import derive_seed
from manifold_sae.worlds import World


def write_sample(world: World, row_count: int, seed: int, path: Path) -> None:
    """Write `row_count` rows of `world`, chosen by `seed`. An existing file must be identical.

    They equal `world.sample(row_count, seed).x`, except that a planted world gives training rows.
    """
    if row_count < 1:
        raise UserError(f"cannot sample --rows {row_count}; expected at least 1")
    if path.suffix.lower() != ".npy":
        raise UserError(f"--out {path} should end in .npy")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_name(f".{path.name}.lock")
    chunks = _iterate_chunks(world, row_count, seed)
    with FileLock(lock):
        try:
            if not path.exists():
                _write_chunks(path, 4 * row_count * world.d, chunks)
            elif not _has_content(path, chunks):
                raise UserError(f"--out {path} already holds different data; choose another path")
        finally:
            with suppress(OSError):  # Windows cannot delete an open file
                lock.unlink()


def _iterate_chunks(world: World, row_count: int, seed: int) -> Iterator[bytes]:
    header = io.BytesIO()
    layout = {"descr": "<f4", "fortran_order": False, "shape": (row_count, world.d)}
    write_array_header_1_0(header, layout)
    yield header.getvalue()
    for x in world.stream(derive_seed(seed, "sample"), row_count):
        yield x.numpy().astype("<f4", copy=False).tobytes()


def _write_chunks(path: Path, byte_count: int, chunks: Iterator[bytes]) -> None:
    if byte_count > (free := shutil.disk_usage(path.parent).free):
        raise UserError(
            f"{path} needs {byte_count / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free"
        )
    with (
        show_progress("sampling", byte_count) as show,
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        for chunk in chunks:
            file.write(chunk)
            show(file.tell(), "")


def _has_content(path: Path, chunks: Iterator[bytes]) -> bool:
    with path.open("rb") as file:
        return all(file.read(len(chunk)) == chunk for chunk in chunks) and not file.read(1)
