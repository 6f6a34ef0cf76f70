"""The feature test, on data whose structure is known and codes that propose a plane."""

import numpy as np
import pytest
import scipy.sparse

from manifold_sae.grouping.evidence import Candidate, Evidence, FeatureTest, compute_q_values
from manifold_sae.grouping.gate_test import compute_gate_p_value
from manifold_sae.grouping.group_output import GroupOutput

ROWS, D = 12_000, 64


def compute_evidence(values, rng, *, noise=0.05, mixing=None, threshold=0.5):
    """Embed `values` in noise, and test the proposal of an SAE with one latent per half-axis."""
    rank = values.shape[1]
    x = noise * rng.standard_normal((ROWS, D))
    x[:, :rank] += values
    is_active = np.linalg.norm(x[:, :rank], axis=1, keepdims=True) > threshold
    codes = np.c_[x[:, :rank], -x[:, :rank]].clip(min=0) * is_active
    mixing = np.eye(D) if mixing is None else mixing
    x, decoder = (a.astype(np.float32) for a in (x @ mixing, np.r_[mixing[:rank], -mixing[:rank]]))
    codes = scipy.sparse.csr_array(codes.astype(np.float32))
    variances, axes = np.linalg.eigh(np.cov(x.T))
    output = GroupOutput.from_codes(codes.tocsc(), decoder, np.arange(2 * rank))
    test = FeatureTest(decoder, x.mean(0), variances, axes.T, seed=0)
    candidates = [Candidate.from_output(output, seed=0)]
    return test.compute_evidence(candidates, codes, lambda: np.array_split(x, 3))[0]


def gate_rows(values, rng, rate=0.05):
    return values * (rng.random((ROWS, 1)) < rate) * rng.normal(1, 0.1, (ROWS, 1))


def embed_angles(angles, offset=0.0):
    return np.c_[np.cos(angles), np.sin(angles), np.full(ROWS, offset)]


def sample_parent_and_child(rng):
    return gate_rows(np.c_[np.ones(ROWS), rng.lognormal(0, 0.3, ROWS)], rng)


def sample_low_rank_cluster(rng):
    directions = np.c_[np.full(32, 0.5), rng.standard_normal((32, 8)) / 8**0.5]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return (rng.random((ROWS, 32)) < 0.005) @ directions


FEATURES = {
    "circle": lambda rng: gate_rows(embed_angles(rng.uniform(0, 7, ROWS)), rng),
    "always on": lambda rng: embed_angles(rng.uniform(0, 2 * np.pi, ROWS)),
    "weekdays": lambda rng: gate_rows(embed_angles(rng.integers(7, size=ROWS) * 0.8976, 2), rng),
    "arc": lambda rng: gate_rows(embed_angles(rng.uniform(0, 2.5, ROWS)), rng),
}
DENSE_NULLS = {
    "Gaussian": lambda rng: 0.3 * rng.standard_normal((ROWS, 2)),
    "Student-t": lambda rng: 0.2 * rng.standard_t(3, (ROWS, 2)),
    "elliptical": lambda rng: 0.2 * rng.standard_normal((ROWS, 3)) * rng.lognormal(0, 1, (ROWS, 1)),
}
SCALAR_NULLS = {
    "one ray": lambda rng: gate_rows(np.c_[np.ones(ROWS), np.zeros((ROWS, 2))], rng),
    "five rays": lambda rng: gate_rows(np.eye(5)[rng.integers(5, size=ROWS)], rng),
    "siblings": lambda rng: gate_rows(np.c_[np.ones(ROWS), np.eye(6)[np.arange(ROWS) % 6]], rng),
    "child of varying magnitude": sample_parent_and_child,
    "independent scalars in a subspace": sample_low_rank_cluster,
}


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.parametrize("is_anisotropic", [False, True])
def test_features_are_significant(name, is_anisotropic):
    rng = np.random.default_rng(100)
    rotation = np.linalg.qr(rng.standard_normal((D, D))).Q
    mixing = rotation / np.sqrt(np.arange(1, D + 1)) if is_anisotropic else None
    assert compute_evidence(FEATURES[name](rng), rng, mixing=mixing).p_value < 1e-3


@pytest.mark.parametrize("name", DENSE_NULLS)
def test_gate_test_accepts_dense_variation_that_thresholding_makes_a_ring(name):
    rng = np.random.default_rng(100)
    evidence = compute_evidence(DENSE_NULLS[name](rng), rng)
    assert evidence.gate_p_value > 0.05


@pytest.mark.parametrize("name", SCALAR_NULLS)
def test_order_test_accepts_scalar_features_that_pass_the_gate_test(name):
    rng = np.random.default_rng(100)
    evidence = compute_evidence(SCALAR_NULLS[name](rng), rng)
    assert evidence.gate_p_value < 1e-6
    assert evidence.order_p_value > 0.05


def test_gate_p_value_is_conservative_for_a_flat_density():
    """A flat density is the boundary of the null hypothesis, where rejections are likeliest."""
    histograms = np.random.default_rng(100).poisson(200, (200, 20)).astype(float)
    assert np.mean([compute_gate_p_value(counts, 1) < 0.1 for counts in histograms]) <= 0.1


def test_q_values_follow_benjamini_hochberg():
    evidence = [Evidence(p, 1.0, 0.1, 0.1, 50.0) for p in (0.04, 0.001, 0.02, 0.9)]
    assert compute_q_values(evidence) == pytest.approx([0.16 / 3, 0.004, 0.04, 0.9])
    assert compute_q_values([]) == []
