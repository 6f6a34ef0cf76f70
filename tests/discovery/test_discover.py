import json

import numpy as np
import pytest
import torch

import manifold_sae as ms
from benchmarks.null_datasets import build_dataset, build_null_sae
from manifold_sae.discovery import NO_SHAPE
from manifold_sae.saes import SAESpec

ROWS = 20_000


@pytest.fixture(scope="module")
def world():
    return ms.load_world("tiny", seed=100)


@pytest.fixture(scope="module")
def sae(world):
    """An SAE like a trained BatchTopK: half-axes for the circle and sphere, corners for the arc."""
    arc = world.manifolds[2]
    corners = arc.shape.embed(torch.tensor([[0.0], [0.5], [1.0]])) @ arc.frame
    corners[1] += corners[1] - (corners[0] + corners[2]) / 2  # where the end tangents meet
    basis = torch.cat([world.dictionary[:-3], torch.nn.functional.normalize(corners)])
    signed = slice(len(world.directions), -3)
    decoder, encoder = (torch.cat([w, -w[signed]]) for w in (basis, torch.linalg.pinv(basis).T))
    sae = SAESpec(arch="batchtopk", d_in=world.d, width=len(decoder), l0=4).build()
    state = {"W_dec": decoder, "encoder": encoder, "b_dec": world.bias}
    sae.load_state_dict(sae.state_dict() | state | {"threshold": torch.tensor(0.4)})
    return sae


@pytest.fixture(scope="module")
def discovery(sae, world):
    return ms.discover(sae, world.sample(ROWS).x)


@pytest.mark.slow
def test_discovered_groups_approach_isolation_of_best_grouping(world):
    sae = ms.train(world, "batchtopk", samples=600_000, batch_size=512, seed=100, progress=False)
    discovery = ms.discover(sae, world, ROWS)
    ungrouped = ms.evaluate(sae, world, ROWS, geometry=False, discover=False).summary
    grouped = ms.evaluate(sae, world, ROWS, groups=discovery.groups, geometry=False).summary
    assert ungrouped["isolation"] < 0.3
    assert grouped["isolation"] > ungrouped["isolation_best_grouping"] - 0.05 > 0.6


@pytest.mark.slow
def test_features_have_true_kind_dimension_and_betti_numbers(discovery, world):
    described = {f.kind: (f.span, f.intrinsic_dim, f.betti) for f in discovery.features.values()}
    shapes = [manifold.shape for manifold in world.manifolds]
    assert described == {s.kind: (s.span, s.intrinsic_dim, s.betti) for s in shapes}
    for label, feature in discovery.features.items():
        assert feature.latents.tolist() == (discovery.groups == label).nonzero()[:, 0].tolist()
        assert feature.evidence["ordered"] and feature.evidence["shape_z"] > 3.5


def test_coordinates_match_ground_truth_and_embed_inverts_them(discovery, world):
    circle = next(f for f in discovery.features.values() if f.kind == "circle")
    batch = world.sample(2000, seed=1)
    truth, points, active = batch.manifolds[0], circle.coordinates(batch.x), circle.active(batch.x)
    assert (active == truth.active).float().mean() > 0.97 and not points[~active].any()
    estimated, expected = points[active & truth.active], truth.point[active & truth.active]
    errors = circle.shape.distance(estimated, estimated[0]) - circle.shape.distance(
        expected, expected[0]
    )
    assert errors.abs().median() < 0.15
    errors = circle.embed(estimated) - truth.contribution[active & truth.active]
    assert errors.norm(dim=1).median() < 0.25 * 6
    assert torch.equal(circle.coordinates(batch.x.view(40, 50, -1)), points.view(40, 50, 1))
    assert circle.coordinates(batch.x[:0]).shape == (0, 1)


@pytest.mark.slow
def test_undertrained_sae_yields_no_false_manifolds(world):
    scalar_world = ms.load_world(world.spec.replace(manifolds=()), seed=100)
    sae = ms.train(scalar_world, "batchtopk", 40, 2, samples=300_000, seed=100, progress=False)
    discovery = ms.discover(sae, scalar_world, ROWS)
    assert discovery.features == {} and torch.equal(discovery.groups, sae.groups)


@pytest.mark.slow
def test_discover_preserves_existing_scalar_and_dead_groups(world, tmp_path):
    oracle = world.oracle_sae()
    spec = SAESpec(arch="topk", d_in=world.d, width=oracle.width, l0=4)
    sae = spec.build().requires_grad_(False)
    sae.load_state_dict(sae.state_dict() | sae.fresh_rows(world.dictionary))
    sae.groups[:] = oracle.groups
    sae.groups[10:13], sae.groups[20:22], sae.b_enc[20:22] = 10, 20, -1e3
    discovery = ms.discover(sae, world, 4000)
    assert torch.equal(discovery.groups, sae.groups)
    scalars, dead = discovery.features[10], discovery.features[20]
    assert scalars.kind == dead.kind == NO_SHAPE
    x = world.sample(500).x
    active = scalars.active(x)
    decoded = sae.decode_group(sae.encode(x), 10)
    torch.testing.assert_close(scalars.embed(scalars.coordinates(x))[active], decoded[active])
    assert dead.rate == 0 and "never active" in dead.to_dict()["not_applicable"]["span"]
    discovery.save(tmp_path)
    assert ms.load_discovery(tmp_path).to_dict() == discovery.to_dict()


@pytest.mark.slow
def test_save_load_restores_discovery(discovery, sae, world, tmp_path):
    discovery.save(tmp_path)
    discovery.save(tmp_path)
    loaded, x = ms.load_discovery(tmp_path, sae), world.sample(200).x
    assert torch.equal(loaded.groups, discovery.groups)
    assert loaded.to_dict() == json.loads(json.dumps(discovery.to_dict(), allow_nan=False))
    for label, feature in discovery.features.items():
        assert torch.equal(loaded.features[label].coordinates(x), feature.coordinates(x))
        diagrams = loaded.features[label].homology.diagrams, feature.homology.diagrams
        assert all(np.array_equal(a, b) for a, b in zip(*diagrams, strict=True))
    with pytest.raises(ms.UserError, match="needs the SAE"):
        ms.load_discovery(tmp_path).features[label].coordinates(x)
    with pytest.raises(ms.UserError, match="another SAE"):
        ms.load_discovery(tmp_path, world.oracle_sae())
    with pytest.raises(ms.UserError, match="different discovery"):
        ms.discover(sae, x).save(tmp_path)


def test_file_and_array_inputs_give_equal_groups(discovery, sae, world, tmp_path):
    np.save(tmp_path / "x.npy", world.sample(ROWS).x.numpy())
    from_file = ms.discover(sae, tmp_path / "x.npy", samples=10 * ROWS)
    assert from_file.samples == ROWS and torch.equal(from_file.groups, discovery.groups)


def test_invalid_input_raises_specific_user_error(sae, world, tmp_path):
    for x, message in (
        (torch.zeros(100, 7), "takes 48 dimensions"),
        (torch.zeros(5, world.d), "at least 40 samples"),
        (torch.full((100, world.d), torch.nan), "NaN"),
    ):
        with pytest.raises(ms.UserError, match=message):
            ms.discover(sae, x)
    with pytest.raises(ms.UserError, match="holds no discovery"):
        ms.load_discovery(tmp_path)
    assert ms.discover(sae, torch.ones(100, world.d)).features == {}


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["independent Student-t", "anisotropic Gaussian"])
def test_noise_yields_candidates_but_no_feature(dataset):
    x, width, l0 = build_dataset(dataset, seed=100)
    discovery = ms.discover(build_null_sae(x, width, l0, "trained", seed=100), x)
    assert discovery.tested_count > 0
    assert discovery.ranked == [] and discovery.grouped_share == 0


def test_ranking_orders_significant_features_and_fdr_limits_it(discovery, sae, world):
    q_values = [feature.q_value for feature in discovery.ranked]
    assert len(q_values) == 3 and q_values == sorted(q_values) and q_values[-1] <= 0.05
    strict = ms.discover(sae, world.sample(ROWS).x, fdr=q_values[-1] / 2)
    assert [f.name for f in strict.ranked] == [f.name for f in discovery.ranked[:-1]]
    assert strict.grouped_share < discovery.grouped_share


def test_features_return_in_the_oracle_but_not_in_a_random_sae(sae, world):
    x = world.sample(ROWS).x
    replicated = ms.discover(sae, x, replicate=world.oracle_sae())
    assert [feature.replication.returns for feature in replicated.ranked] == [True] * 3
    unrelated = ms.discover(sae, x, replicate=ms.build_random_sae(x, 64, 3))
    assert [feature.replication.returns for feature in unrelated.ranked] == [False] * 3
    with pytest.raises(ms.UserError, match="same decoder"):
        ms.discover(sae, x, replicate=sae)
    with pytest.raises(ms.UserError, match="fdr=5 must be between"):
        ms.discover(sae, x, fdr=5)


@pytest.mark.slow
def test_replication_can_be_added_to_a_saved_discovery_but_not_lost(
    discovery, sae, world, tmp_path
):
    discovery.save(tmp_path)
    replicated = ms.discover(sae, world.sample(ROWS).x, replicate=world.oracle_sae())
    replicated.save(tmp_path)
    with pytest.raises(ms.UserError, match=r"different discovery \(replicate is"):
        discovery.save(tmp_path)
    loaded = ms.load_discovery(tmp_path)
    assert loaded.is_replicated
    assert [f.replication for f in loaded.ranked] == [f.replication for f in replicated.ranked]


def test_own_group_is_untested_on_constant_rows(world):
    batch = world.sample(100)
    x = batch.x[batch.manifolds[0].active][:1].repeat(200, 1)
    discovery = ms.discover(world.oracle_sae(), x)
    assert max(feature.rate for feature in discovery.features.values()) == 1
    assert discovery.tested_count == 0 and discovery.ranked == []
