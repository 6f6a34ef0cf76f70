"""Detection, isolation, coordinates and recovery: an oracle, nulls, and their definitions."""

import json

import pytest
import torch
from sklearn.metrics import matthews_corrcoef

import manifold_sae as ms
from manifold_sae.core.seeds import derive_seed
from manifold_sae.evaluation import compute_scores
from manifold_sae.saes import SAESpec

N = 6000
PARTS = ("recovery", "detection", "isolation", "coordinates")


@pytest.fixture(scope="module")
def world():
    shapes = ["circle", "torus", {"kind": "interval", "harmonics": [0.7, 0.3], "offset": 0.5}]
    manifolds = [{"shape": shape, "rate": 0.15} for shape in shapes]
    return ms.load_world({"extends": "tiny", "d": 64, "manifolds": manifolds})


def compute_fast_scores(sae, world, samples=N, **options):
    return ms.evaluate(sae, world, samples, geometry=False, discover=False, **options)


def wrap_oracle(oracle, transform):
    """Return the oracle, with `transform` applied to its dense codes."""

    class ExternalOracle:
        W_dec, decode = oracle.W_dec, oracle.decode

        def encode(self, x):
            return transform(oracle.encode(x).to_dense(), x)

    return ms.adapt(ExternalOracle(), groups=oracle.groups)


def sample_split(world, name, samples):
    return world.generate_batch(derive_seed(0, "evaluate", name), 0, samples)


def decode_groups(sae, codes, groups):
    return sum(
        (sae.decode_group(codes, group) for group in groups), torch.zeros(codes.row_count, 64)
    )


def compute_isolation(y, truth):
    t, mean = truth.contribution, truth.embedded.mean(0) @ truth.manifold.frame
    return float(1 - (y - t).square().sum() / (t - truth.magnitude[:, None] * mean).square().sum())


def compute_dense_scores(y, truth):
    shape, is_active, fired = truth.manifold.shape, truth.active, y.any(1)
    both = is_active & fired
    predicted = shape.nearest(y[both] @ truth.manifold.frame.T / truth.magnitude[both, None])
    constant = shape.distance(shape.grid(400)[:, None], truth.points[None]).mean(1).min()
    errors = shape.distance(predicted, truth.point[both])
    t = truth.contribution[is_active]
    parts = {
        "detection": matthews_corrcoef(is_active, fired),
        "isolation": compute_isolation(y, truth),
        "coordinates": float((1 - errors / constant).sum() / (is_active | fired).sum()),
    }
    r2 = float(1 - (y[is_active] - t).square().sum() / (t - t.mean(0)).square().sum())
    return parts | {"recovery": max(0, min(parts.values())), "r2": r2}


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "l0"), [("batchtopk", 4), ("grouped", 12)])
def test_sparse_scores_match_dense_definitions(world, arch, l0):
    sae = ms.train(world, arch, 64, l0, samples=30_000, batch_size=256, progress=False)
    scores, test, selection = (
        compute_fast_scores(sae, world),
        sample_split(world, "test", N),
        sample_split(world, "selection", N // 2),
    )
    codes, selection_codes = sae.encode(test.x), sae.encode(selection.x)
    parts = {g: sae.decode_group(selection_codes, g) for g in sae.groups.unique().tolist()}
    for entry, truth, selection_truth in zip(
        scores.manifolds, test.manifolds, selection.manifolds, strict=True
    ):
        for actual in (entry, entry["best_grouping"]):
            for key, value in compute_dense_scores(
                decode_groups(sae, codes, actual["groups"]), truth
            ).items():
                # The two implementations search different candidates for the best constant.
                tolerance = 0.01 if key in ("coordinates", "recovery") else 1e-4
                assert actual[key] == pytest.approx(value, abs=tolerance), key
        greedy, t = [], selection_truth.contribution
        variation = (
            (
                t
                - selection_truth.magnitude[:, None]
                * (selection_truth.embedded.mean(0) @ selection_truth.manifold.frame)
            )
            .square()
            .sum()
        )
        while True:
            gains = {g: (y * (2 * t - y)).sum() for g, y in parts.items() if g not in greedy}
            best = max(gains, key=gains.get)
            if gains[best] <= 0.002 * variation:
                break
            greedy.append(best)
            t = t - parts[best]
        assert entry["best_grouping"]["groups"] == greedy
    own = [group for entry in scores.manifolds for group in entry["groups"]]
    assert len(own) == len(set(own))
    floored = [max(0, entry["isolation"]) for entry in scores.manifolds]
    assert scores.summary["isolation"] == pytest.approx(sum(floored) / 3)


@pytest.mark.slow
def test_oracle_recovers_every_manifold_of_quick_preset():
    world = ms.load_world("quick")
    scores = compute_fast_scores(world.oracle_sae(), world)
    for node, (entry, manifold) in enumerate(zip(scores.manifolds, world.manifolds, strict=True)):
        assert entry["groups"] == entry["best_grouping"]["groups"] == [384 + node]
        assert min(entry[part] for part in PARTS) > 0.9
        assert entry["latents"] == entry["entries_per_firing"] == manifold.shape.span
        assert entry["rank_right"]
    assert scores.summary["isolation"] > 0.99
    assert scores.summary["detection_rate"] == 1


def test_oracle_scores_one_without_noise(world):
    clean = ms.load_world(world.spec.replace(noise=0))
    for entry in compute_fast_scores(clean.oracle_sae(), clean).manifolds:
        assert [entry[part] for part in PARTS] == pytest.approx([1] * 4, abs=0.005)


def test_shuffled_rows_score_near_zero(world, monkeypatch):
    # `adapt` and `evaluate` reject an encoder that depends on its batch; `compute_scores` does not.
    sae = wrap_oracle(world.oracle_sae(), lambda codes, _: codes)
    monkeypatch.setattr(sae, "_encode", lambda x, encode=sae._encode: encode(x).roll(1, 0))
    scores = compute_scores(sae, world, N, geometry=False, discover=False)
    for entry in scores.manifolds:
        assert max(entry[part] for part in PARTS) < 0.04
    assert scores.summary["recovery_best_grouping"] < 0.02


def test_untrained_sae_scores_near_zero(world):
    sae = SAESpec(arch="grouped", d_in=64, width=128, l0=8).build().requires_grad_(False)
    sae.initialise(world.sample(1000).x, torch.Generator().manual_seed(0))
    summary = compute_fast_scores(sae, world).summary
    assert max(summary["recovery"], summary["recovery_best_grouping"]) < 0.05


@pytest.mark.slow
def test_dense_projector_has_high_isolation_and_zero_recovery(world):
    inverse = torch.linalg.pinv(world.dictionary)
    sae = wrap_oracle(world.oracle_sae(), lambda _, x: (x - world.bias) @ inverse)
    for entry in compute_fast_scores(sae, world).manifolds:
        assert entry["isolation"] > 0.95
        assert entry["detection"] == entry["recovery"] == 0


def test_mean_point_detector_has_zero_isolation_and_coordinates(world):
    def zero_coordinates(codes, _):
        codes[:, -3:-1] = 0
        return codes

    arc = compute_fast_scores(wrap_oracle(world.oracle_sae(), zero_coordinates), world).manifolds[2]
    assert arc["detection"] > 0.99
    assert max(arc["isolation"], arc["coordinates"], arc["recovery"]) < 0.02


def test_halved_output_lowers_isolation_by_a_quarter(world):
    circle = compute_fast_scores(
        wrap_oracle(world.oracle_sae(), lambda codes, _: codes / 2), world
    ).manifolds[0]
    assert circle["recovery"] == circle["isolation"] == pytest.approx(0.75, abs=0.01)


def test_split_groups_lower_own_isolation_but_not_best_grouping(world):
    oracle = world.oracle_sae()
    circle = compute_fast_scores(
        oracle, world, groups=7 * torch.arange(oracle.width) - 9
    ).manifolds[0]
    assert circle["isolation"] == pytest.approx(0.5, abs=0.04)
    assert sorted(circle["best_grouping"]["groups"]) == [7 * 32 - 9, 7 * 33 - 9]
    assert circle["best_grouping"]["recovery"] > 0.97
    assert not circle["rank_right"]


def test_torus_is_matched_by_one_group_per_factor(world):
    oracle = world.oracle_sae()
    groups = oracle.groups.clone()
    groups[36:38] = 99
    torus = compute_fast_scores(oracle, world, groups=groups).manifolds[1]
    assert (torus["groups"], torus["by_factor"]) == ([33, 99], True)
    assert torus["recovery"] > 0.97


def test_group_is_matched_to_at_most_one_manifold(world):
    oracle = world.oracle_sae()
    scores = compute_fast_scores(oracle, world, groups=torch.zeros_like(oracle.groups))
    assert sum(len(entry["groups"]) for entry in scores.manifolds) == 1
    assert scores.summary["recovery"] == 0


def test_rare_manifold_has_null_scores_with_reason():
    manifolds = [{"shape": "circle", "rate": rate} for rate in (0.3, 1e-6)]
    world = ms.load_world({"d": 16, "manifolds": manifolds})
    scores = compute_fast_scores(world.oracle_sae(), world, 500)
    rare = scores.manifolds[1]
    assert rare["recovery"] is None
    assert "more samples" in rare["not_applicable"]["recovery"]
    assert scores.summary["recovery"] == scores.manifolds[0]["recovery"]
    assert scores.warnings
    json.dumps(scores.to_dict(), allow_nan=False)
