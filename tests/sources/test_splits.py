"""Validation rows are disjoint from training rows, which are recognized by value."""

import numpy as np
import pytest
import torch

import manifold_sae as ms
from manifold_sae.sources import Shards, open_activations, scan, write_shards
from manifold_sae.sources.recognition import record_training_data, select_scoring_rows
from manifold_sae.sources.splits import split_rows


def make_rows(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 4)).astype("f4")


def read_all_rows(source):
    return source.take(torch.arange(len(source))).numpy()


def record_split(x):
    split = split_rows(open_activations(x))
    return split, {"training_data": record_training_data(split, exclude_outliers=True)}


@pytest.mark.parametrize(
    ("row_count", "expected_count"), [(19, 0), (20, 4), (1000, 200), (30_000, 4096), (50_000, 5000)]
)
def test_split_partitions_the_rows(row_count, expected_count):
    x = make_rows(row_count)
    split = split_rows(open_activations(x))
    assert len(split.validation) == expected_count
    assert np.array_equal(read_all_rows(split.validation), x[split.validation_indices])
    assert np.array_equal(read_all_rows(split.training), np.delete(x, split.validation_indices, 0))


def test_validation_covers_sorted_topics_in_contiguous_blocks():
    indices = split_rows(open_activations(make_rows(12_800))).validation_indices
    assert np.bincount(indices // 1280).tolist() == [256] * 10
    assert (np.diff(indices) > 1).sum() == 9


def test_validation_takes_whole_sequences():
    indices = split_rows(open_activations(make_rows(300, 17))).validation_indices
    assert np.unique(indices // 17, return_counts=True)[1].tolist() == [17] * 60


def test_validation_takes_whole_documents(tmp_path):
    documents = np.repeat(np.arange(100), np.random.default_rng(0).integers(10, 90, 100))
    with write_shards(tmp_path, {}) as writer:
        writer.add(torch.tensor(make_rows(len(documents))), {}, document=torch.tensor(documents))
        writer.finish()
    indices = split_rows(Shards(tmp_path)).validation_indices
    assert len(set(documents[indices])) == 20
    assert not set(documents[indices]) & set(np.delete(documents, indices))


def test_duplicate_rows_stay_in_one_split():
    indices = split_rows(open_activations(np.tile(make_rows(1000), (4, 1)))).validation_indices
    assert set(np.unique(indices % 1000, return_counts=True)[1]) == {4}
    assert len(indices) == pytest.approx(800, rel=0.3)


def test_frequent_rows_are_in_both_splits_and_not_counted_as_seen():
    x, unseen = make_rows(3000), make_rows(3000, seed=1)
    x[::2] = unseen[::2] = 0
    split, metadata = record_split(x)
    assert (split.validation_indices % 2 == 0).mean() == 0.5
    assert len(select_scoring_rows(metadata, open_activations(unseen)).rows) == 3000


def test_training_rows_are_recognized_in_reordered_and_extended_copies():
    x, unseen = make_rows(2000), make_rows(500, seed=1)
    split, metadata = record_split(x)
    validation = x[split.validation_indices]
    for data, expected_split, expected_rows in [
        (x.astype("f8").reshape(100, 20, 4), "validation", validation),
        (x[::-1], "unseen", validation[::-1]),
        (np.concatenate([x, unseen]), "unseen", np.concatenate([validation, unseen])),
        (unseen, "unseen", unseen),
        (read_all_rows(split.training)[:50], "in_sample", read_all_rows(split.training)[:50]),
    ]:
        selection = select_scoring_rows(metadata, open_activations(data))
        assert selection.split == expected_split
        assert np.array_equal(read_all_rows(selection.rows), expected_rows)


def test_overlap_with_large_data_is_estimated_from_a_bounded_record(monkeypatch):
    monkeypatch.setattr(scan, "_MAX_SAMPLED_ROWS", 8000)
    monkeypatch.setattr(scan, "_CHUNK_VALUES", 4000)
    x = make_rows(50_000)
    split, metadata = record_split(x)
    assert len(split.source.scan.sampled_indices) == 8000
    assert len(str(metadata)) < 25_000
    selection = select_scoring_rows(metadata, open_activations(x[:-1]))
    assert selection.training_fraction == pytest.approx(0.9, abs=0.02)
    assert selection.split == "unseen"
    assert np.isin(selection.get_indices(), split.validation_indices).all()


def test_corrupt_training_record_is_rejected():
    x = make_rows(100)
    _, metadata = record_split(x)
    metadata["training_data"]["validation_steps"] = "AAAA"
    with pytest.raises(ms.UserError, match="training_data is damaged"):
        select_scoring_rows(metadata, open_activations(x))
