"""The standard scores against SAELens, an oracle and null models."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import sae_lens
import torch
from sae_lens.synthetic import FeatureDictionary, eval_sae_on_synthetic_data
from scipy.optimize import linear_sum_assignment

import manifold_sae as ms
from manifold_sae.evaluation import examine
from manifold_sae.evaluation.standard import _match_features
from manifold_sae.saes import SAESpec

N = 6000


@pytest.fixture(scope="module")
def world():
    return ms.load_world({"extends": "tiny", "manifolds": [], "noise": 0})


def compute_standard_scores(sae, source):
    return ms.evaluate(sae, source, N, geometry=False, discover=False).standard


def build_exact_sae(world, features, threshold=1.0):
    """Build one exact latent for each of `features`, which are linearly independent."""
    sae = SAESpec(arch="batchtopk", d_in=world.d, width=len(features), l0=1).build()
    weights = {
        "W_dec": world.dictionary[features],
        "encoder": torch.linalg.pinv(world.dictionary).T[features],
        "b_dec": world.bias,
        "threshold": torch.tensor(threshold),
    }
    sae.load_state_dict(sae.state_dict() | weights)
    return sae.requires_grad_(False)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "width"), [("batchtopk", 20), ("topk", 80), ("grouped", 40)])
def test_standard_scores_match_saelens(world, tmp_path, arch, width):
    sae = ms.train(world, arch, width, 4, samples=8000, batch_size=256, progress=False)
    if arch != "grouped":
        sae.b_enc[:3] = -1e3
    examination = examine(sae, world, N)
    actual = examination.scores(geometry=False).standard
    dictionary = FeatureDictionary(32, world.d, bias=True, initializer=None)
    dictionary.load_state_dict({"feature_vectors": world.directions, "bias": world.bias})
    replay = SimpleNamespace(sample=lambda n: examination.test.scalars.to_dense())
    exported = sae_lens.SAE.load_from_disk(ms.export_sae(sae, tmp_path))
    reference = eval_sae_on_synthetic_data(exported, dictionary, replay, N)
    expected = {
        "l0": reference.sae_l0,
        "dead_fraction": reference.dead_latents / width,
        "shrinkage": reference.shrinkage,
        "explained_variance": reference.explained_variance,
        "fvu": 1 - reference.explained_variance,
        "mcc": reference.mcc,
        "uniqueness": reference.uniqueness,
        "precision": reference.classification.precision,
        "recall": reference.classification.recall,
        "f1": reference.classification.f1_score,
    }
    assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=2e-4)


def test_oracle_has_perfect_standard_scores(world):
    scores = compute_standard_scores(world.oracle_sae(), world)
    keys = ("explained_variance", "shrinkage", "mcc", "uniqueness", "precision", "recall", "f1")
    for key in (*keys, "feature_f1", "feature_f1_weighted"):
        assert scores[key] == pytest.approx(1, abs=2e-3), key
    assert scores["dead_fraction"] == 0


def test_permuted_encoder_keeps_mcc_and_lowers_f1(world):
    sae = build_exact_sae(world, torch.arange(32))
    sae.encoder.copy_(sae.encoder.roll(9, 0))
    scores = compute_standard_scores(sae, world)
    assert scores["mcc"] == pytest.approx(1)
    assert max(scores["f1"], scores["feature_f1"]) < 0.1


def test_untrained_sae_scores_near_chance(world):
    sae = SAESpec(arch="topk", d_in=world.d, width=32, l0=2).build().requires_grad_(False)
    sae.initialise(world.sample(10).x, torch.Generator().manual_seed(0))
    scores = compute_standard_scores(sae, world)
    assert scores["mcc"] < 0.4
    assert scores["feature_f1"] < 0.25


def test_duplicate_latents_inflate_latent_f1_but_not_feature_f1(world):
    scores = compute_standard_scores(build_exact_sae(world, torch.arange(8).repeat(4)), world)
    assert (scores["f1"], scores["uniqueness"]) == pytest.approx((1, 0.25))
    assert 0.25 <= scores["feature_f1"] < 0.35


def test_dead_latents_lower_latent_f1_but_not_feature_f1(world):
    sae = build_exact_sae(world, torch.arange(32).repeat(2))
    sae.b_enc[32:] = -1e3
    sae.W_dec[32:] += 0.01
    scores = compute_standard_scores(sae, world)
    assert (scores["f1"], scores["dead_fraction"], scores["feature_f1"]) == (0.5, 0.5, 1)


def test_unmatched_features_score_zero_in_weighted_feature_f1(world):
    sae = build_exact_sae(world, torch.arange(16))
    examination = examine(sae, world, N)
    scores, counts = (
        examination.scores(geometry=False).standard,
        examination.test.scalars.count_firings(),
    )
    assert (scores["feature_f1"], scores["mcc"]) == pytest.approx((0.5, 1))
    assert scores["feature_f1_weighted"] == pytest.approx(float(counts[:16].sum() / counts.sum()))
    buckets = scores["feature_f1_by_rate"]
    assert (buckets[0]["feature_f1"], buckets[-1]["feature_f1"]) == (1, 0)


def test_latents_in_manifold_span_are_excluded():
    world = ms.load_world("tiny")
    scores = compute_standard_scores(world.oracle_sae(), world)
    assert (scores["uniqueness"], scores["mcc"]) == pytest.approx((1, 1))
    assert scores["f1"] > 0.99
    scores = compute_standard_scores(build_exact_sae(world, torch.arange(32, 37)), world)
    assert (scores["f1"], scores["feature_f1"]) == (None, 0)
    assert "nearer a manifold" in scores["not_applicable"]["f1"]


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.pitfall("offset")
def test_mean_predictor_has_zero_explained_variance(world, offset):
    x, sae = world.sample(N).x + offset, build_exact_sae(world, [0], threshold=1e9)
    sae.b_dec.copy_(x.mean(0))
    assert compute_standard_scores(sae, x)["explained_variance"] == pytest.approx(0, abs=1e-5)


def test_label_free_scores_are_pooled_over_blocks(world, monkeypatch):
    monkeypatch.setattr(ms.Source, "block", 70)
    x, sae = world.sample(1000).x, build_exact_sae(world, torch.arange(16))
    scores = ms.evaluate(sae, x.numpy())
    fvu = (sae(x) - x).square().sum() / (x - x.mean(0)).square().sum()
    assert scores.samples == 1000
    assert scores.standard["fvu"] == pytest.approx(float(fvu), rel=1e-5)
    assert scores.standard["l0"] == sae.encode(x).l0
    assert scores.standard["mcc"] is scores.summary["recovery"] is None
    assert "not known" in scores.standard["not_applicable"]["mcc"]
    json.dumps(scores.to_dict(), allow_nan=False)


@pytest.mark.pitfall("other activations")
def test_mismatched_data_raises_or_warns(world):
    sae = build_exact_sae(world, torch.arange(32))
    with pytest.raises(ms.UserError, match="takes 48 dimensions, but the data has 128"):
        ms.evaluate(sae, "quick")
    (warning,) = ms.evaluate(sae, world.sample(500).x.flip(1) + 3).warnings
    assert "another layer" in warning


def test_constant_data_has_null_fvu(world):
    scores = compute_standard_scores(world.oracle_sae(), torch.ones(5, world.d))
    assert scores["fvu"] is None
    assert "no variance" in scores["not_applicable"]["fvu"]


@pytest.mark.parametrize("shape", [(1, 1), (30, 300), (60, 200), (40, 40), (50, 20)])
def test_feature_matching_is_optimal(shape):
    for seed in range(20):
        cosines = np.random.default_rng(seed).random(shape)
        rows, columns = _match_features(cosines, cosines.argmax(1))
        assert len(set(rows)) == len(set(columns)) == min(shape)
        best = cosines[linear_sum_assignment(cosines, maximize=True)].sum()
        assert cosines[rows, columns].sum() == pytest.approx(best, abs=1e-9)


def test_float32_overflow_raises_user_error():
    world = ms.load_world("tiny")
    with pytest.raises(ms.UserError, match="too large to square"):
        ms.evaluate(world.oracle_sae(), 1e30 * world.sample(100).x)
