import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

import manifold_sae as ms
from manifold_sae.worlds.directions import compute_superposition

EVERY_OPTION = {
    "extends": "tiny",
    "manifolds": [
        {"shape": "circle", "points": 9, "smoothing": 0.3, "tangent_noise": 0.1, "rate": 0.5},
        {"shape": "sphere", "density": {"concentration": 8, "modes": 2}, "normal_noise": 0.1},
        {"shape": "torus", "coupling": 0.5, "follows": {"scalar": 0, "strength": 0.9}},
    ],
}


def test_row_equals_ground_truth_sum_plus_noise(quick):
    batch = quick.sample(2000)
    parts = sum(firings.contribution for firings in batch.manifolds)
    noise = batch.x - batch.scalars.to_dense() @ quick.directions - parts - quick.bias
    assert noise.std() == pytest.approx(0.05, rel=0.01)
    assert noise.mean(0).abs().max() < 5 * 0.05 / 2000**0.5
    for manifold, firings in zip(quick.manifolds, batch.manifolds, strict=True):
        active = firings.active
        expected = firings.magnitude[active, None] * manifold.shape.embed(firings.point[active])
        assert_close(firings.contribution[active], expected @ manifold.frame, atol=1e-4, rtol=1e-4)
        assert not firings.contribution[~active].any()


def test_directions_are_unit_and_frames_orthonormal_in_all_dimensions(quick):
    assert_close(quick.directions.norm(dim=1), torch.ones(384))
    for manifold in quick.manifolds:
        assert_close(manifold.frame @ manifold.frame.T, torch.eye(manifold.shape.span))
        assert manifold.frame.abs().max() < 0.5


def test_hierarchy_constraints_hold_in_every_row(quick, quick_batch):
    active, parents = quick_batch.scalars.to_dense() > 0, quick.distribution.parents[:384]
    assert active[:, parents[6:78]][active[:, 6:78]].all()
    assert active[:, 6:78].unflatten(1, (-1, 3)).sum(2).max() == 1
    weekdays, months = (firings.active for firings in quick_batch.manifolds[2:4])
    assert active[weekdays | months, 0].all()
    assert (weekdays & months & active[:, 6]).any()  # manifolds are not exclusive


def test_compensation_restores_marginal_child_rates():
    scalars = {"count": 14, "rates": {"max": 0.6, "min": 0.05}}
    trees = {"roots": 2, "branching": 2, "depth": 2, "exclusive": False}
    flat = ms.load_world({"d": 4, "scalars": scalars}).distribution.rates
    world = ms.load_world({"d": 4, "scalars": scalars, "trees": trees})
    assert_close(world.sample(50_000).scalars.count_firings() / 50_000, flat, atol=0.008, rtol=0)


@pytest.mark.parametrize("compensated", [True, False])
def test_manifold_rate_is_marginal_and_capped_at_parent_rate(compensated):
    world = ms.load_world(
        {
            "d": 8,
            "scalars": {"count": 3, "rates": {"max": 0.5, "min": 0.4}},
            "trees": {"roots": 1, "branching": 2, "depth": 1, "exclusive": False}
            | {"compensated": compensated},
            "manifolds": [
                {"shape": "circle", "rate": 0.15, "parent": 2, "name": "upper"},
                {"shape": "circle", "rate": 0.05, "parent": "upper"},
                {"shape": "circle", "rate": 0.9, "parent": "upper"},
            ],
        }
    )
    upper, rare, capped = (firings.active for firings in world.sample(40_000).manifolds)
    assert [upper.float().mean(), rare.float().mean()] == pytest.approx([0.15, 0.05], abs=0.006)
    assert torch.equal(upper, capped)


@pytest.mark.parametrize("name", ["quick", "zoo", EVERY_OPTION], ids=["quick", "zoo", "options"])
@pytest.mark.slow
def test_row_depends_only_on_key_and_index(set_threads, name):
    world = ms.load_world(name)
    set_threads(1)
    expected_rows = world.rows(5, 10**12, 1001)
    assert torch.equal(world.generate_batch(5, 10**12, 1001).x, expected_rows)
    chunks = [
        world.rows(5, 10**12 + offset, n) for offset, n in ((0, 1), (1, 0), (1, 333), (334, 667))
    ]
    assert_close(torch.cat(chunks), expected_rows)
    set_threads(2)
    assert torch.equal(world.rows(5, 10**12, 1001), expected_rows)


def test_samples_are_deterministic_and_depend_on_seeds():
    one, again, other = (ms.load_world("tiny", seed) for seed in (0, 0, 1))
    assert torch.equal(one.sample(50, seed=3).x, again.sample(50, seed=3).x)
    assert torch.cdist(one.sample(50, seed=3).x, one.sample(50, seed=4).x).min() > 0.1
    assert not torch.equal(one.dictionary, other.dictionary)
    assert one.identity() == again.identity() != other.identity()


def test_sample_accepts_zero_and_rejects_negative_or_excessive_count(quick):
    assert quick.sample(0).x.shape == (0, 128)
    with pytest.raises(ms.UserError, match="cannot sample -1"):
        quick.sample(-1)
    with pytest.raises(ms.UserError, match="GB of memory"):
        quick.sample(10**13)


def test_superposition_excludes_pairs_within_one_node():
    rows = torch.randn(50, 9, generator=torch.Generator().manual_seed(0))
    rows[1], node_ids = rows[0], torch.arange(50) // 2
    cosines = (normalize(rows) @ normalize(rows).T).abs() * (node_ids[:, None] != node_ids)
    assert compute_superposition(rows, node_ids) == pytest.approx(float(cosines.amax(1).mean()))


@pytest.mark.parametrize("level", [0.15, 0.5])
def test_target_superposition_is_reached(level):
    world = ms.load_world({"extends": "tiny", "superposition": level})
    assert world.superposition == pytest.approx(level, rel=0.03)
    assert world.sample(3).x.shape == (3, world.d)
    for manifold in world.manifolds:
        assert_close(manifold.frame @ manifold.frame.T, torch.eye(manifold.shape.span))


def test_unreachable_superposition_is_rejected():
    with pytest.raises(ms.UserError, match=r"0\.99 cannot be reached .* the nearest is"):
        ms.load_world({"d": 8, "scalars": {"count": 3}, "superposition": 0.99})


def test_describe_matches_sampled_statistics(quick, quick_batch):
    description = quick.describe(40_000)
    assert (description["true_l0"], description["superposition"]) == (
        quick_batch.l0,
        quick.superposition,
    )
    assert description["manifolds"][2]["rate"] == len(quick_batch.manifolds[2].rows) / 40_000
