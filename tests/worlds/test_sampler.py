"""The kernel and the reference use different random numbers, so both are tested against theory."""

import numpy as np
import pytest
import scipy.stats
import torch
from torch.special import ndtr, ndtri

from manifold_sae.ops.random import derive_keys
from manifold_sae.worlds.distribution import FeatureDistribution
from manifold_sae.worlds.sampler import _can_fire, draw_firings

N = 40_000


@pytest.fixture(params=[draw_firings, draw_firings.reference], ids=["kernel", "reference"])
def sampler(request):
    def sample_dense(distribution, n=N, shared=None):
        shared = torch.randn(n, distribution.factors.shape[1]) if shared is None else shared
        return request.param(distribution, derive_keys(5, torch.arange(n)), shared).to_dense()

    return sample_dense


def make_distribution(rates, **overrides):
    nodes = len(rates)
    defaults = {
        "factors": torch.zeros(nodes, 0),
        "means": torch.full((nodes,), 5.0),
        "stds": torch.zeros(nodes),
        "parents": torch.full((nodes,), -1),
        "rivals": torch.full((nodes,), -1),
        "scaled": torch.zeros(nodes, dtype=torch.bool),
    }
    overrides = {name: torch.as_tensor(value) for name, value in overrides.items()}
    return FeatureDistribution(torch.as_tensor(rates), **defaults | overrides)


def assert_binomial(counts, rates, n=N):
    """Assert that no count has a binomial tail probability below 1e-6."""
    distribution = scipy.stats.binom(n, torch.as_tensor(rates).double().clamp(0, 1).numpy())
    assert distribution.cdf(counts.numpy()).min() > 1e-6
    assert distribution.sf(counts.numpy() - 1).min() > 1e-6


@pytest.mark.parametrize(("rank", "scale"), [(0, 0), (5, 0.2), (3, 2.0)])
@pytest.mark.slow
def test_marginal_rates_are_independent_of_correlation(sampler, rank, scale):
    rates = torch.cat([torch.tensor([0.0, 1.0, 0.999]), torch.logspace(-4, -0.1, 128)])
    rates = rates[torch.randperm(131)]
    factors = (scale * torch.randn(131, rank)).renorm(2, 0, 0.99**0.5)
    assert_binomial((sampler(make_distribution(rates, factors=factors)) > 0).sum(0), rates)


def test_nodes_are_conditionally_independent_given_factors(sampler):
    rates, factors = torch.logspace(-3, -0.3, 70), (0.3 * torch.randn(70, 5)).renorm(2, 0, 0.9)
    shared = 1.5 * torch.randn(5)
    probability = ndtr((factors @ shared - ndtri(1 - rates)) / (1 - factors.square().sum(1)).sqrt())
    active = (
        sampler(make_distribution(rates, factors=factors), shared=shared.repeat(N, 1)) > 0
    ).float()
    pairs = probability[:, None] * probability
    pairs.diagonal().copy_(probability)
    assert_binomial(active.T @ active, pairs)
    assert_binomial((active[1:] * active[:-1]).sum(0), probability**2, N - 1)  # and so are rows


@pytest.mark.parametrize("correlation", [0.64, -0.64])
def test_joint_firing_rate_matches_bivariate_gaussian(sampler, correlation):
    rates = torch.tensor([0.3, 0.1])
    active = sampler(make_distribution(rates, factors=[[0.8], [correlation / 0.8]])) > 0
    joint = scipy.stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]])
    assert_binomial(active.all(1).sum(), joint.cdf(ndtri(rates).numpy()))


def test_rare_node_keeps_rate_under_strong_correlation():
    slopes, intercepts = make_distribution([1e-7], factors=[[0.99**0.5]]).drive
    assert ndtr((intercepts / (1 + slopes[:, 0] ** 2).sqrt()).double()) == pytest.approx(1e-7, 1e-3)


def test_magnitudes_are_rectified_gaussians_and_zero_parent_disables_child(sampler):
    distribution = make_distribution([0.5, 1.0], means=[1.0, 4.0], stds=[2.0, 0.5], parents=[-1, 0])
    parent, child = sampler(distribution).T
    assert_binomial((parent > 0).sum(), 0.5 * scipy.stats.norm.cdf(0.5))
    assert torch.equal(parent > 0, child > 0)
    positive = scipy.stats.truncnorm(-0.5, torch.inf, loc=1, scale=2)
    assert scipy.stats.kstest(parent[parent > 0].numpy(), positive.cdf).pvalue > 1e-3
    assert scipy.stats.kstest(child[child > 0].numpy(), scipy.stats.norm(4, 0.5).cdf).pvalue > 1e-3


@pytest.mark.parametrize("has_parent", [True, False])
def test_exclusion_group_keeps_one_uniformly_chosen_node_and_its_children(sampler, has_parent):
    a, b, c, parent_rate = 0.9, 0.5, 0.2, 0.6 if has_parent else 1.0
    parent = 5 if has_parent else -1
    distribution = make_distribution(
        [a, 0.7, b, c, 1.0, 0.6],
        parents=[parent, parent, parent, parent, 0, -1],
        rivals=[3, -1, 3, 3, -1, -1],
    )
    active = sampler(distribution) > 0

    def compute_selection_rate(rate, p, q):
        return parent_rate * rate * (1 - (p + q) / 2 + p * q / 3)

    rates = [
        compute_selection_rate(a, b, c),
        parent_rate * 0.7,
        compute_selection_rate(b, a, c),
        compute_selection_rate(c, a, b),
        compute_selection_rate(a, b, c),
        0.6,
    ]
    assert_binomial(active.sum(0), rates)
    assert active[:, [0, 2, 3]].sum(1).max() == 1
    assert torch.equal(active[:, 4], active[:, 0])


def test_child_is_scaled_by_final_parent_value(sampler):
    distribution = make_distribution(
        [0.5, 1.0, 1.0, 1.0],
        means=[4.0, 2.0, 3.0, 7.0],
        stds=[0.5, 0, 0, 0],
        parents=[-1, 0, 1, 1],
        scaled=[False, True, True, False],
    )
    root, *others = sampler(distribution, 500).T
    torch.testing.assert_close(others, [root / 2, root * 3 / 4, 7.0 * (root > 0)])


def test_rows_exceeding_initial_capacity_are_complete(sampler):
    distribution = make_distribution([0.1] + [1.0] * 300, parents=[-1] + [0] * 300)
    assert set((sampler(distribution, 100) > 0).sum(1).tolist()) == {0, 301}


def test_empty_batch_gives_empty_codes(sampler):
    assert sampler(make_distribution([0.5, 0.5]), 0).shape == (0, 2)


def test_row_depends_only_on_its_key(sampler, set_threads):
    distribution = make_distribution(
        torch.rand(99) / 4, factors=0.2 * torch.randn(99, 3), stds=torch.rand(99)
    )
    shared, results = torch.randn(101, 3), []
    for threads, n in ((1, 101), (2, 101), (2, 37)):
        set_threads(threads)
        results.append(sampler(distribution, n, shared[:n]))
    assert torch.equal(results[0], results[1])
    torch.testing.assert_close(results[0][:37], results[2])


def test_can_fire_bound_has_no_false_negatives():
    probits = torch.cat([torch.linspace(-9, 3, 4001), torch.tensor([-1e4, 1e4])])
    highest = (torch.special.ndtr(probits.double()) * 2**16).clamp(max=2**16 - 1).long()
    for probit, leading in zip(probits.numpy(), highest.tolist(), strict=True):
        assert all(_can_fire(np.uint16(leading // part), probit) for part in (1, 2, 3, 1000))
    assert not _can_fire(np.uint16(2**16 // 100), np.float32(-3))
