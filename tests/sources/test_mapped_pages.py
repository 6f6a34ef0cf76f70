"""The pages of a mapped file do not accumulate in resident memory."""

import copy
import sys

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file

from manifold_sae.sources import open_activations, stored

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="pages are released only on Linux")

WRITERS = {
    "x.npy": np.save,
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "sequences.npy": lambda path, x: np.save(path, x.reshape(-1, 16, 256)),
    "x.safetensors": lambda path, x: save_file({"x": torch.from_numpy(x)}, path),
    "x.pt": lambda path, x: torch.save(torch.from_numpy(x), path),
}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(stored, "_MAX_RESIDENT_BYTES", 2**20)
    monkeypatch.setattr(stored, "_REGION_BYTES", 2**22)


@pytest.fixture(scope="module")
def x():
    return np.random.default_rng(0).random((2**14, 256), "f4")  # 16 MB


def get_resident_bytes(path):
    return sum(
        mapping.rss for mapping in psutil.Process().memory_maps() if mapping.path == str(path)
    )


@pytest.mark.pitfall("mapped pages")
@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.slow
def test_reading_leaves_no_pages_resident(tmp_path, x, name):
    WRITERS[name](tmp_path / name, x)
    source = open_activations(tmp_path / name)
    assert source.identity() == open_activations(x).identity()
    for count in (0, 1, 200, len(x)):  # few rows are read from the file, and many from the mapping
        assert np.array_equal(
            source.rows(0, 0, count), x[source.get_stream_indices(0, 0, count).numpy()]
        )
    assert get_resident_bytes(tmp_path / name) < x.nbytes / 4


def test_replaced_file_does_not_change_the_rows(tmp_path, x):
    np.save(tmp_path / "x.npy", x)
    source = open_activations(tmp_path / "x.npy")
    expected = source.rows(0, 0, 50)
    (tmp_path / "x.npy").unlink()
    assert torch.equal(source.rows(0, 0, 50), expected)
    np.save(tmp_path / "x.npy", x + 1)
    assert torch.equal(source.rows(0, 0, 50), expected)


def test_deep_copy_keeps_its_values(tmp_path, x):
    np.save(tmp_path / "x.npy", x)
    source = open_activations(tmp_path / "x.npy")
    expected = source.rows(0, 0, len(x))
    copied = copy.deepcopy(source)
    assert all(torch.equal(copied.rows(0, 0, len(x)), expected) for _ in range(2))


@pytest.mark.slow
def test_copy_on_write_edits_are_kept(tmp_path, x):
    np.save(tmp_path / "x.npy", x)
    edited = np.load(tmp_path / "x.npy", mmap_mode="c")
    edited += 1
    assert open_activations(edited).identity() == open_activations(x + 1).identity()
    assert np.array_equal(edited, x + 1)
