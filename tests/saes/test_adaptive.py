import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

import manifold_sae as ms
from manifold_sae.ops import Codes
from manifold_sae.ops.frames import orthonormalize_groups
from manifold_sae.saes.adaptive import gradient, histogram
from manifold_sae.saes.adaptive.pruning import prune_ancestors
from manifold_sae.saes.dictionary import UsedLatents
from manifold_sae.saes.frames import sort_by_group


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


def test_valley_separates_false_from_true_firings(rng):
    true_firings, false_firings = rng.normal(5, 0.5, 20_000), 2 + rng.exponential(0.15, 4000)
    assert 2.4 < histogram.find_valley(torch.tensor([*true_firings, *false_firings]), 2) < 3.6
    assert histogram.find_valley(torch.tensor(true_firings), 2) == 2


def test_second_mode_is_absent_from_a_falling_histogram(rng):
    def has_second_mode(*parts):
        sizes = torch.from_numpy(np.concatenate(parts))
        return histogram.has_second_mode(histogram.build_histogram(sizes, 1, 5))

    weak_firings = 1 + rng.exponential(0.6, 12_000)
    assert has_second_mode(weak_firings, rng.normal(4, 0.8, 8000))
    assert not has_second_mode(weak_firings)


def test_ancestor_removal_orthogonalizes_child_and_keeps_antipodal_rows(rng):
    parent, child = torch.eye(768)[:2]
    decoder = normalize(torch.stack([parent, parent + child, -parent]))
    rates, signed = torch.tensor([0.2, 0.05, 0.1]), torch.zeros(3, dtype=torch.bool)
    used = UsedLatents.from_mask(torch.arange(3), rates > 0)
    for index in range(4):
        prune_ancestors(decoder, used, rates, signed, rates > 0, index, "float32")
    assert_close(decoder, torch.stack([parent, child, -parent]))


def test_ancestor_removal_projects_scalar_out_of_group_span():
    axes = torch.eye(32)
    decoder = torch.cat([axes[:4], normalize(axes[:5].sum(0, keepdim=True))])
    rates, groups = torch.tensor([0.1] * 4 + [0.01]), torch.tensor([0, 0, 0, 0, 4])
    used = UsedLatents.from_mask(groups, rates > 0)
    for index in range(4):
        prune_ancestors(decoder, used, rates, groups == 0, rates > 0, index, "float32")
    assert_close(decoder, axes[:5])


def test_orthonormalization_changes_groups_but_not_scalars(rng):
    decoder = normalize(torch.randn(5, 40))
    scalar = decoder[1].clone()
    for _ in range(5):
        orthonormalize_groups(decoder, *sort_by_group(torch.tensor([0, 1, 0, 0, 4])))
    assert_close(decoder[[0, 2, 3]] @ decoder[[0, 2, 3]].T, torch.eye(3), atol=2e-4, rtol=0)
    assert decoder[1].equal(scalar)


@pytest.mark.parametrize("nesting", [0.0, 0.6])
def test_sparse_gradient_matches_dense_reference(nesting, rng):
    dense = torch.randn(30, 12) * (torch.rand(30, 12) < 0.3)
    decoder, u = torch.randn(12, 7, requires_grad=True), torch.randn(30, 7)
    codes, tiers, rows = Codes.from_dense(dense), torch.arange(12) % 4, decoder.detach()
    residual = u - dense @ rows
    targets = gradient.compute_targets(codes, residual, rows, tiers, torch.tensor(nesting))
    sparse_leaks = gradient.compute_leaks(codes, u, rows)
    gradient.build_surrogate_loss(decoder, codes, targets, tiers, u, sparse_leaks).backward()
    leaks = (u @ rows.T - dense) * (dense != 0)
    for latent, tier in enumerate(tiers):
        rarer = (dense * (tiers > tier)) @ rows
        target = residual + nesting * (rarer - rarer.mean(0))
        expected = leaks[:, latent] @ u - dense[:, latent] @ target
        assert_close(decoder.grad[latent], expected, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_adaptive_recovers_features_and_leaves_unused_rows_zero():
    world = ms.load_world("tiny")
    sae = ms.train(world, samples=400_000, batch_size=512, progress=False)
    scores = ms.evaluate(sae, world, 10_000, geometry=False, discover=False)
    assert sae.arch == "adaptive"
    assert scores.summary["recovery"] > 0.85
    assert scores.summary["rank_right"] == 1
    assert scores.standard["feature_f1"] > 0.85
    assert not sae.W_dec.any(1).all()


@pytest.mark.slow
def test_whitening_recovers_the_manifolds_of_an_anisotropic_world():
    world = ms.load_world({"extends": "tiny", "spectrum": {"exponent": 1}})
    sae = ms.train(world, samples=200_000, batch_size=512, progress=False)
    assert ms.evaluate(sae, world, 5000, geometry=False, discover=False).summary["isolation"] > 0.9
    assert_close(normalize(sae.W_dec @ sae.whitening), sae.encoder, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_half_of_the_true_l0_keeps_the_true_dictionary():
    world = ms.load_world("tiny")
    sae = ms.train(world, l0=1.3, samples=200_000, batch_size=512, progress=False)
    scores = ms.evaluate(sae, world, 5000, geometry=False, discover=False)
    assert scores.standard["l0"] == pytest.approx(1.3, rel=0.05)
    assert scores.standard["mcc"] > 0.9
    assert scores.summary["rank_right"] == 1


@pytest.mark.slow
def test_adaptive_forms_no_groups_without_manifolds():
    world = ms.load_world({"extends": "tiny", "manifolds": []})
    sae = ms.train(world, samples=300_000, batch_size=512, progress=False)
    assert sae.groups.bincount().max() == 1


@pytest.mark.slow
def test_short_run_with_constant_columns_uses_full_width(rng):
    x = np.hstack([np.zeros((4000, 16)), rng.normal(size=(4000, 48))])
    sae = ms.train(x, width=256, l0=8, samples=5120, progress=False)
    assert sae.encode(x).count_firings().count_nonzero() > 200


def test_adaptive_rejects_revise_false():
    with pytest.raises(ms.UserError, match="needs revise=true"):
        ms.train("tiny", revise=False)


@pytest.mark.slow
def test_manifolds_under_parents_get_pinned_groups():
    manifolds = [
        {"shape": shape, "rate": 0.07, "parent": index, "magnitude": 6}
        for index, shape in enumerate(["circle", "sphere"])
    ]
    world = ms.load_world({"extends": "tiny", "d": 96, "manifolds": manifolds})
    sae = ms.train(world, width=96, l0=4, samples=200_000, batch_size=512, progress=False)
    assert sae.worth.isinf().any()
    assert ms.evaluate(sae, world, 5000, geometry=False, discover=False).summary["isolation"] > 0.9
