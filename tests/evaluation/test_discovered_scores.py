"""Scores of the discovered groups, the label-free headline, and the null model."""

import copy

import pytest
import torch

import manifold_sae as ms
from manifold_sae.discovery.discover import discover_groups
from manifold_sae.evaluation import evaluate as evaluation
from manifold_sae.pipelines.scorecard import Scoring
from manifold_sae.saes import SAESpec

SAMPLES = 3000
SKIPPED_KEYS = ("recovery_discovered", "isolation_discovered", "recovery_label_free")


@pytest.fixture(scope="module")
def world():
    manifolds = [{"shape": "circle", "rate": 0.2}, {"shape": "sphere", "rate": 0.2}]
    return ms.load_world({"extends": "tiny", "d": 64, "manifolds": manifolds}, seed=100)


@pytest.fixture(scope="module")
def sae(world):
    """A scalar SAE with one latent for each half-axis of a manifold."""
    basis, signed = world.dictionary, slice(len(world.directions), None)
    decoder, encoder = (torch.cat([w, -w[signed]]) for w in (basis, torch.linalg.pinv(basis).T))
    sae = SAESpec(arch="batchtopk", d_in=world.d, width=len(decoder), l0=4).build()
    state = {"W_dec": decoder, "encoder": encoder, "b_dec": world.bias}
    sae.load_state_dict(sae.state_dict() | state | {"threshold": torch.tensor(0.4)})
    return sae


def evaluate_fast(sae, world, samples=SAMPLES, **options):
    return ms.evaluate(sae, world, samples, geometry=False, **options)


@pytest.mark.slow
def test_discovered_scores_equal_evaluation_of_discovered_groups(sae, world):
    scores = evaluate_fast(sae, world, seed=3)
    groups = ms.discover(sae, world, 2 * SAMPLES, seed=3).groups
    regrouped = evaluate_fast(sae, world, seed=3, groups=groups)
    for name in ("recovery", "isolation"):
        assert scores.summary[name] < 0.3
        assert scores.summary[f"{name}_discovered"] == regrouped.summary[name] > 0.9
        assert scores.summary[f"{name}_label_free"] == regrouped.summary[name]
    for entry, expected in zip(scores.manifolds, regrouped.manifolds, strict=True):
        assert entry["discovered"]["groups"] == expected["groups"]
        assert entry["discovered"]["recovery"] == expected["recovery"]


def test_discover_groups_preserves_existing_groups_as_discover_does(sae, world):
    grouped = copy.deepcopy(sae)
    grouped.groups[1] = 0
    groups = discover_groups(grouped, world, SAMPLES)
    assert groups.equal(ms.discover(grouped, world, SAMPLES).groups)
    assert groups[1] == 0 and len(groups.unique()) == len(world.directions) + 1


def test_label_free_score_selects_one_grouping_for_all_manifolds(sae, world, monkeypatch):
    true_groups = torch.cat([world.node_ids, world.node_ids[len(world.directions) :]])
    singles = torch.arange(sae.width) + sae.width
    is_sphere = true_groups == true_groups.max()
    own = copy.deepcopy(sae)
    own.groups.copy_(true_groups.where(is_sphere, singles))
    discovered = singles.where(is_sphere, true_groups)
    monkeypatch.setattr(evaluation, "discover_groups", lambda *_, **__: discovered)
    scores = evaluate_fast(own, world)
    summary, (circle, sphere) = scores.summary, scores.manifolds
    assert min(circle["discovered"]["isolation"], sphere["isolation"]) > 0.9
    expected = max(summary["isolation"], summary["isolation_discovered"])
    assert summary["isolation_label_free"] == expected < 0.8


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"discover": False}, "switched off"), ({"groups": "own"}, "groups were given")],
)
def test_skipped_discovery_is_not_applicable_with_reason(sae, world, monkeypatch, options, reason):
    monkeypatch.delattr(evaluation, "discover_groups")
    options = options | ({"groups": sae.groups} if "groups" in options else {})
    scores = evaluate_fast(sae, world, **options)
    for key in SKIPPED_KEYS:
        assert scores.summary[key] is None
        assert reason in scores.summary["not_applicable"][key]
    assert scores.manifolds[0]["discovered"] is None
    assert reason in scores.manifolds[0]["not_applicable"]["discovered"]


def test_evaluation_with_too_few_rows_for_discovery_succeeds(sae, world):
    entry = evaluate_fast(sae, world, samples=10).manifolds[0]
    assert entry["not_applicable"]["discovered"] == "discovery needs 40 rows, but has 20"


def test_default_scoring_identity_omits_discover():
    assert list(Scoring().model_dump()) == ["samples", "seed", "geometry", "tokens"]
    assert Scoring(discover=False).to_dict()["discover"] is False


def test_random_sae_has_requested_l0_and_recovers_nothing(world):
    null = ms.build_random_sae(world, 128, 6, seed=100)
    scores = evaluate_fast(null, world)
    assert null.width == 128 and scores.standard["l0"] == pytest.approx(6, rel=0.05)
    assert scores.summary["recovery"] < 0.05
    assert scores.warnings == [] and scores.training_progress is None
    assert null.W_dec.equal(ms.build_random_sae(world, 128, 6, seed=100).W_dec)
    assert not null.W_dec.equal(ms.build_random_sae(world, 128, 6, seed=101).W_dec)
