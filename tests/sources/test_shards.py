"""Shards restore the written rows, for any batching and after any interruption."""

import signal

import pytest
import torch

import manifold_sae as ms
from manifold_sae.sources import Shards, open_activations, shards, write_shards

X = torch.arange(120.0).view(30, 4)
TEXTS = [["", "naïve 東京 🙂", "a\nb\x00"][row % 3] * (row % 4) for row in range(30)]
PROVENANCE = {"model": "m", "layer": 3}


def write_rows(directory, stop=None, dtype=torch.float32):
    with write_shards(directory, PROVENANCE, shard_bytes=100) as writer:
        for start in range(writer.state.get("next", 0), len(X), 3):
            if start == stop:
                raise KeyboardInterrupt
            rows = slice(start, start + 3)
            numbers = torch.arange(30)[rows]
            writer.add(X[rows].to(dtype), {"next": start + 3}, row=numbers, text=TEXTS[rows])
        writer.finish()


def assert_rows_restored(directory):
    source = open_activations(directory)
    assert isinstance(source, Shards)
    assert (source.provenance, source.state) == (PROVENANCE, {"next": 30})
    assert source.columns == ["row", "text"]
    assert torch.equal(source.take(torch.arange(len(source))), X)
    assert source.read_texts("text") == TEXTS
    _, tail = source.split(20)
    indices = torch.tensor([19, 0, 7, 7])
    assert torch.equal(tail.read_numbers("row", indices), indices + 10)
    assert tail.read_texts("text", indices) == [TEXTS[row + 10] for row in indices]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_and_columns_round_trip(tmp_path, dtype):
    write_rows(tmp_path, dtype=dtype)
    assert len(list(tmp_path.glob("shard-*"))) > 1
    assert_rows_restored(tmp_path)


@pytest.mark.parametrize("stop", [0, 3, 9, 27])
def test_interrupted_write_is_rejected_until_resumed(tmp_path, stop):
    with pytest.raises(KeyboardInterrupt):
        write_rows(tmp_path, stop)
    with pytest.raises(ms.UserError, match="unfinished"):
        open_activations(tmp_path)
    with write_shards(tmp_path, PROVENANCE) as writer:
        assert writer.rows == stop
    write_rows(tmp_path)
    assert_rows_restored(tmp_path)


def test_sigint_during_flush_commits_rows(tmp_path, monkeypatch, interruptible):
    def write_with_sigint(*arguments, write_tensors=shards.write_tensors):
        signal.raise_signal(signal.SIGINT)
        write_tensors(*arguments)

    monkeypatch.setattr(shards, "write_tensors", write_with_sigint)
    with pytest.raises(KeyboardInterrupt):
        write_rows(tmp_path)
    assert shards.Manifest.from_directory(tmp_path).rows == (9,)


def test_flush_interval_commits_partial_shard(tmp_path, monkeypatch):
    with write_shards(tmp_path, PROVENANCE) as writer:
        writer.add(X[:2], {})
        assert shards.Manifest.from_directory(tmp_path).rows == ()
        monkeypatch.setattr(shards, "_FLUSH_INTERVAL_SECONDS", -1)
        writer.add(X[2:5], {})
        assert shards.Manifest.from_directory(tmp_path).rows == (5,)


def test_crash_before_manifest_update_duplicates_no_rows(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("no space left")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(shards, "write_document", raise_disk_full)
        write_rows(tmp_path)
    write_rows(tmp_path)
    assert_rows_restored(tmp_path)


def test_mismatched_provenance_and_corrupt_shards_are_rejected(tmp_path):
    write_rows(tmp_path)
    with pytest.raises(ms.UserError, match="layer is 3 there and 4 here"):
        write_shards(tmp_path, PROVENANCE | {"layer": 4}).__enter__()
    first, *_, last = sorted(tmp_path.glob("shard-*"))
    last.write_bytes(first.read_bytes())
    with pytest.raises(ms.UserError, match="does not contain the 3 rows"):
        Shards(tmp_path)
    first.write_bytes(first.read_bytes()[:-5])
    with pytest.raises(ms.UserError, match="truncated"):
        Shards(tmp_path)
