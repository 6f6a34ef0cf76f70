"""Every supported input format gives the same rows, and invalid input reports its cause."""

import sys

import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.sparse
import torch
from safetensors.torch import save_file

import manifold_sae as ms
from manifold_sae.saes import SAESpec
from manifold_sae.sources import open_activations
from manifold_sae.worlds import open_source

REFERENCE = torch.arange(120.0).view(24, 5)  # exact in every type below
WRITERS = {
    ".npy": lambda path, x: np.save(path, np.asarray(x)),
    ".npz": lambda path, x: np.savez_compressed(path, np.asarray(x)),
    ".safetensors": lambda path, x: save_file({"hidden": x}, path),
    ".pt": lambda path, x: torch.save(x, path),
}
ARRAYS = {
    **{
        kind: REFERENCE.numpy().astype(kind)
        for kind in ("f2", "f8", "i1", "u2", "i8", ">f4", ">i2")
    },
    "fortran": np.asfortranarray(REFERENCE.numpy()),
    "sequences": REFERENCE.numpy().reshape(4, 6, 5),
    "fortran sequences": np.asfortranarray(REFERENCE.numpy().reshape(2, 3, 4, 5)),
    "reversed view": REFERENCE.numpy()[::-1].copy()[::-1],
}
TENSORS = {
    **{
        name: REFERENCE.to(getattr(torch, name))
        for name in ("float16", "bfloat16", "float64", "int32", "uint8", "uint16")
    },
    "sequences": REFERENCE.view(4, 6, 5),
    "transposed": REFERENCE.T.contiguous().T,
    "with gradient": REFERENCE.clone().requires_grad_(),
}


def assert_matches_reference(source):
    assert open_source(source).identity() == open_activations(source).identity()
    source, reference = open_activations(source), open_activations(REFERENCE)
    rows = source.rows(3, 10, 40)
    assert rows.dtype == torch.float32
    assert not rows.requires_grad
    assert torch.equal(rows, reference.rows(3, 10, 40))
    assert source.identity() == reference.identity()


@pytest.mark.parametrize("kind", ARRAYS)
def test_array_dtypes_and_layouts_give_reference_rows(tmp_path, kind):
    assert_matches_reference(ARRAYS[kind])
    for suffix in (".npy", ".npz"):
        WRITERS[suffix](tmp_path / f"x{suffix}", ARRAYS[kind])
        assert_matches_reference(tmp_path / f"x{suffix}")


@pytest.mark.parametrize("kind", TENSORS)
def test_tensor_dtypes_and_layouts_give_reference_rows(tmp_path, kind):
    assert_matches_reference(TENSORS[kind])
    WRITERS[".pt"](tmp_path / "x.pt", TENSORS[kind])
    assert_matches_reference(tmp_path / "x.pt")
    WRITERS[".safetensors"](tmp_path / "x.safetensors", TENSORS[kind].contiguous())
    assert_matches_reference(tmp_path / "x.safetensors")


@pytest.mark.parametrize("suffix", WRITERS)
def test_path_may_contain_spaces_and_uppercase_suffix(tmp_path, suffix):
    WRITERS[suffix](tmp_path / f"x{suffix}", REFERENCE)
    assert_matches_reference(
        str((tmp_path / f"x{suffix}").rename(tmp_path / f"My Läyer 7{suffix.upper()}"))
    )


def test_directory_files_are_concatenated_in_natural_order(tmp_path):
    parts = REFERENCE.split([5, 0, 12, 7])
    for number, suffix, part in zip((1, 2, 10, 11), WRITERS, parts, strict=True):
        WRITERS[suffix](tmp_path / f"shard {number}{suffix}", part)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "._shard 1.npy").touch()
    assert_matches_reference(tmp_path)


def test_array_is_selected_by_name_or_as_only_matrix(tmp_path):
    np.savez(tmp_path / "a.npz", tokens=np.zeros((4, 6)), Activations=REFERENCE.numpy())
    torch.save({"layer": 7, "labels": torch.zeros(24), "resid": REFERENCE}, tmp_path / "b.pt")
    assert_matches_reference(tmp_path / "a.npz")
    assert_matches_reference(tmp_path / "b.pt")
    np.savez(tmp_path / "c.npz", first=REFERENCE.numpy(), second=REFERENCE.numpy())
    with pytest.raises(ms.UserError, match="holds first, second; expected exactly one matrix"):
        open_source(tmp_path / "c.npz")


def test_python_containers_give_reference_rows(tmp_path):
    np.savez(tmp_path / "a.npz", labels=np.array([{}] * 24), resid=REFERENCE.numpy())
    assert_matches_reference(tmp_path / "a.npz")  # the labels are never unpickled
    assert_matches_reference({"resid": REFERENCE, "layer": 7})
    assert_matches_reference(list(REFERENCE.bfloat16().requires_grad_()))
    assert_matches_reference(REFERENCE.tolist())
    assert_matches_reference(pd.DataFrame(REFERENCE.numpy()).astype("Float64"))
    np.save(tmp_path / "head.npy", REFERENCE[:9].numpy())
    torch.save(REFERENCE[9:], tmp_path / "tail.pt")
    assert_matches_reference([tmp_path / "head.npy", str(tmp_path / "tail.pt")])


@pytest.mark.parametrize("content", [REFERENCE, REFERENCE.numpy()], ids=["tensor", "array"])
def test_torch_zip_format_is_read_and_legacy_format_is_rejected(tmp_path, content):
    torch.save(content, tmp_path / "x.pth")
    assert_matches_reference(tmp_path / "x.pth")
    torch.save(content, tmp_path / "legacy.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(ms.UserError, match="cannot safely load its format from before 1\\.6"):
        open_source(tmp_path / "legacy.pth")


def test_rows_are_copies_and_each_epoch_is_complete():
    data = REFERENCE.clone()
    rows = open_source(data).rows(0, 24, 24)
    assert torch.equal(rows[rows[:, 0].argsort()], REFERENCE)
    rows.zero_()
    assert torch.equal(data, REFERENCE)


def test_split_parts_are_disjoint():
    head, tail = open_source(REFERENCE).split(4)
    assert torch.equal(head.rows(0, 0, 100).unique(dim=0), REFERENCE[:20])
    assert torch.equal(tail.rows(0, 0, 100).unique(dim=0), REFERENCE[20:])
    with pytest.raises(ms.UserError, match="cannot hold out"):
        tail.split(4)


def test_one_changed_value_changes_the_identity():
    changed = REFERENCE.clone()
    changed[17, 3] += 1
    assert open_source(changed).identity() != open_source(REFERENCE).identity()


@pytest.mark.parametrize("suffix", [".npy", ".safetensors", ".pt"])
@pytest.mark.slow
def test_opening_file_does_not_load_it_into_memory(tmp_path, suffix):
    WRITERS[suffix](tmp_path / f"x{suffix}", torch.ones(2**16, 256))  # 64 MB
    open_source(REFERENCE).rows(0, 0, 4)
    before = psutil.Process().memory_info().rss
    source = open_source(tmp_path / f"x{suffix}")
    assert source.rows(0, 0, 4).all()
    assert psutil.Process().memory_info().rss - before < 24e6


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("byte_count", [0, 1, 20, -30])
def test_truncated_file_error_names_path(tmp_path, suffix, byte_count):
    path = tmp_path / f"x{suffix}"
    WRITERS[suffix](path, REFERENCE)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(ms.UserError, match=rf"x\{suffix} is truncated"):
        open_source(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((0, 5)), "is empty"),
        (np.zeros((5, 0)), "is empty"),
        (np.zeros(5), r"shape \(5,\); expected \[rows, d\]"),
        (None, "not a NoneType"),
        (np.full((3, 2), np.nan), "NaN"),
        (np.full((3, 2), 1e300), "infinite"),
        (np.zeros((3, 2), complex), "real numbers"),
        (torch.zeros(3, 2, dtype=torch.complex64), "real numbers"),
        ([["a", "b"]], "real numbers"),
        ([[1.0, 2.0], [3.0]], "rows must have the same length"),
        (scipy.sparse.eye_array(3).tocsr(), "dense array or a tensor, not a csr_array"),
        (np.ma.masked_equal(np.eye(3), 0), "masked values"),
        ("", "is empty"),
        (torch.eye(3).to_sparse(), "dense tensor"),
        (np.zeros((2, 2**18 + 1), "i1"), "may be transposed"),
    ],
)
@pytest.mark.parametrize("open_reader", [open_activations, open_source])
def test_invalid_data_reports_cause(open_reader, data, message):
    with pytest.raises(ms.UserError, match=message):
        open_reader(data).rows(0, 0, 3)


def test_invalid_shard_error_names_path(tmp_path):
    np.save(tmp_path / "0.npy", REFERENCE.numpy())
    np.save(tmp_path / "1.npy", np.full((2, 5), np.inf))
    with pytest.raises(ms.UserError, match=r"1\.npy holds NaN or infinite"):
        open_source(tmp_path).rows(0, 0, 26)
    np.save(tmp_path / "1.npy", np.zeros((2, 6)))
    with pytest.raises(ms.UserError, match=r"1\.npy has 6 dimensions, but .*0\.npy has 5"):
        open_source(tmp_path)


@pytest.mark.parametrize("open_reader", [open_activations, open_source])
def test_paths_without_activations_report_cause(open_reader, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "x.csv").touch()
    torch.save([REFERENCE], tmp_path / "list.pt")
    torch.save(np.random.default_rng(0), tmp_path / "object.pt")
    np.save(tmp_path / "object.npy", np.array([[{}]]))
    np.save(tmp_path / "bfloat16.npy", np.zeros((3, 2), "V2"))
    SAESpec(arch="dictionary", d_in=5, width=8, l0=1).build().save(tmp_path / "sae")
    messages = {
        "absent.npy": "no such file",
        "empty": "contains no world and no .npy",
        "x.csv": "unsupported suffix",
        "list.pt": "holds a list",
        "object.pt": "could run code",
        "object.npy": "Python objects",
        "bfloat16.npy": "do not preserve bfloat16",
        "sae": "holds an SAE",
    }
    for name, message in messages.items():
        with pytest.raises(ms.UserError, match=message):
            open_reader(tmp_path / name)


@pytest.mark.skipif(sys.platform != "linux", reason="the resource limits are Linux-specific")
@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
@pytest.mark.parametrize(("limit", "usage"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_failed_mmap_reports_memory_limit(tmp_path, suffix, limit, usage):
    WRITERS[suffix](tmp_path / f"x{suffix}", torch.ones(2**16, 256))  # 64 MB
    process, limit = psutil.Process(), getattr(psutil, limit)
    original = process.rlimit(limit)
    with pytest.raises(ms.UserError, match="more than this process may map"):
        process.rlimit(limit, (getattr(process.memory_info(), usage) + 2**25, original[1]))
        try:
            open_activations(tmp_path / f"x{suffix}")
        finally:
            process.rlimit(limit, original)
