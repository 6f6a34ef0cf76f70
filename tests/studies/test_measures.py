"""Tests of the study metrics on SAEs with known defects."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import normalize

import manifold_sae as ms
from manifold_sae.ops import Codes
from manifold_sae.studies.catalogue import hypotheses, tiling
from manifold_sae.studies.catalogue.dynamics import find_halfway_progress
from manifold_sae.studies.dictionary_metrics import compute_absorption, compute_dictionary_metrics
from manifold_sae.studies.extras import (
    STAGES,
    create_curve_observer,
    read_curves,
    score_hidden_parents,
)
from manifold_sae.studies.label_free_metrics import STATISTICS, compute_label_free_metrics
from manifold_sae.training.trainer import Trainer

CHILD = {"shape": "circle", "rate": 0.1, "parent": 0}


@pytest.fixture(scope="module")
def world():
    return ms.load_world({"extends": "tiny", "d": 128, "manifolds": [CHILD]})


def test_oracle_has_no_splitting_or_absorption(world):
    metrics = compute_dictionary_metrics(world.oracle_sae(), world)
    assert (metrics["latents_per_scalar"], metrics["features_found"]) == (1, 33)
    assert metrics["absorption"] < 0.01


def test_absorption_equals_fraction_of_absorbed_parent_firings(world):
    truth, parents = world.sample(4000).scalars, world.distribution.parents
    values, decoder = truth.to_dense(), world.directions.clone()
    assert compute_absorption(truth, decoder, truth, world) == 0
    child = int((parents == 0).nonzero()[0])
    is_absorbed, firings = values[:, child] > 0, values[:, :2].count_nonzero()
    decoder[child] += decoder[0]
    values[is_absorbed, 0] = 0
    metrics = compute_absorption(Codes.from_dense(values), decoder, truth, world)
    assert metrics == pytest.approx(float(is_absorbed.sum() / firings), abs=0.01) and metrics > 0.2


def test_duplicate_latent_counts_as_splitting(world, monkeypatch):
    sae, codes = world.oracle_sae(), world.oracle_sae().encode
    monkeypatch.setattr(sae, "encode", codes)
    sae.W_dec.data[20:28] = normalize(sae.W_dec.data[10:18] + 0.01)
    assert compute_dictionary_metrics(sae, world)["latents_per_scalar"] == 32 / 24


def test_hidden_parent_reduces_recovery_only_for_parent_gated_sae(world, monkeypatch):
    sae = world.oracle_sae()
    seen = ms.evaluate(sae, world, 4000, geometry=False).manifolds
    ungated = score_hidden_parents(sae, world, seen, 4000, 0)
    assert min(ungated.values()) > 0.95
    encode = sae.encode

    def encode_gated(x):
        dense = encode(x).to_dense()
        dense[dense[:, 0] == 0, 32:] = 0
        return Codes.from_dense(dense)

    monkeypatch.setattr(sae, "encode", encode_gated)
    assert score_hidden_parents(sae, world, seen, 4000, 0)["recovery_parent_hidden"] < 0.05


def test_label_free_metrics_detect_groups_and_nesting_only_if_present(world):
    metrics = compute_label_free_metrics(world.oracle_sae(), world)
    assert (metrics["grouped_share"], metrics["group_size"]) == (2 / 34, 2)
    assert metrics["nested_share"] >= 3 / 34
    flat_world = ms.load_world({"extends": "tiny", "d": 128, "manifolds": [], "trees": False})
    metrics = compute_label_free_metrics(flat_world.oracle_sae(), flat_world)
    assert [metrics[name] for name in ("grouped_share", "nested_share", "alike_share")] == [0, 0, 0]
    assert metrics["overlap"] == pytest.approx(0.9, abs=0.15)
    assert metrics["value_spread"] == pytest.approx(0.11, abs=0.03)


@pytest.mark.slow
@pytest.mark.usefixtures("small_calibration")
def test_curve_observer_preserves_weights_and_resumes_exactly(world, tmp_path, monkeypatch):
    monkeypatch.setattr("manifold_sae.studies.extras.METRIC_ROWS", 500)
    settings = {"arch": "topk", "samples": 12_800, "batch_size": 256, "progress": False}

    def train_with_curves(name):
        directory = tmp_path / name
        observer = create_curve_observer(directory, world)
        return ms.train(world, out=directory, observer=observer, checkpoint_seconds=0, **settings)

    assert torch.equal(train_with_curves("whole").W_dec, ms.train(world, **settings).W_dec)
    advance = Trainer.advance
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "advance", lambda self: advance(self) if self.step < 20 else 1 / 0)
        train_with_curves("broken")
    train_with_curves("broken")
    uninterrupted = read_curves(tmp_path / "whole")
    assert uninterrupted == read_curves(tmp_path / "broken")
    assert [point["progress"] for point in uninterrupted] == list(STAGES)
    assert uninterrupted[-1]["fvu"] < uninterrupted[0]["fvu"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0, 0.2, 0.6, 0.8], 0.625), ([0.8, 0.1, 0.2, 0.8], 0.125), ([0, 0, 0, 0], np.nan)],
)
def test_halfway_progress_is_first_crossing(values, expected):
    curve = pd.DataFrame({"progress": [0.25, 0.5, 0.75, 1], "score": values})
    assert find_halfway_progress(curve, "score") == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(("separation", "minimum", "maximum"), [(10, 1, 1), (0, 0.08, 0.35)])
@pytest.mark.slow
def test_world_classification_accuracy_depends_on_separation(separation, minimum, maximum):
    rng = np.random.default_rng(0)
    centroids = separation * rng.normal(size=(5, len(STATISTICS)))
    values = np.tile(centroids, (20, 1)) + rng.normal(size=(100, len(STATISTICS)))
    runs = pd.DataFrame(values, columns=STATISTICS)
    runs = runs.assign(arch="a", world=list("abcde") * 20, seed=np.arange(100) // 5)
    (row,) = hypotheses.score_world_classification(runs).rows
    assert minimum <= row["estimates"]["named_rightly"]["value"] <= maximum


def test_predicted_exponent_is_capped_at_one():
    assert tiling.predict_exponent(np.array([2, 1, 1 / 3])) == pytest.approx([1, 1, 2 / 3])


@pytest.mark.parametrize("cosine", [0.3, 0.9, 1])
def test_overlapping_manifolds_have_requested_principal_angles(cosine):
    overlapping = {"shape": "sphere", "overlaps": {"manifold": "sphere 1", "cosine": cosine}}
    first, second = ms.load_world(
        {"d": 16, "manifolds": [{"shape": "sphere"}, overlapping]}
    ).manifolds
    assert torch.allclose(second.frame @ second.frame.T, torch.eye(3), atol=1e-5)
    angles = torch.linalg.svdvals(first.frame @ second.frame.T)
    assert angles.tolist() == pytest.approx([cosine] * 3, abs=1e-5)
    with pytest.raises(ms.UserError, match="earlier manifold of its span"):
        ms.load_world(
            {"d": 16, "manifolds": [{"shape": "circle", "name": "sphere 1"}, overlapping]}
        )
