"""The fit of a synthetic world to stored activations."""

import numpy as np
import pytest
import torch

import manifold_sae as ms
from manifold_sae.sources.moments import estimate_moments
from manifold_sae.studies.world_fit import TOLERANCES, compute_world_fit, minimize_noisy_errors
from manifold_sae.worlds import get_preset
from manifold_sae.worlds.candidates import CandidateBuilder, WorldParameters

PARAMETERS = WorldParameters(0.5, 0.1, 0.5, 6, 0.3, 0.2)


def build_candidate(variances):
    base = get_preset("tiny").replace(trees=None)
    return ms.load_world(CandidateBuilder(base, variances, 128, 12, 0).build_spec(PARAMETERS))


def test_candidate_has_requested_spectrum_l0_and_noise():
    expected = torch.arange(1.0, 49).double() ** -1.5
    world = build_candidate(expected)
    variances = estimate_moments(world).variances
    ratios = variances / variances.sum() / (expected / expected.sum())
    assert ratios.log().abs().max() < 0.25
    assert world.sample(4000).scalars.l0 == pytest.approx(0.5 * 12, rel=0.05)
    isotropic = ms.load_world(world.spec.replace(spectrum=None))
    total_variance = float(isotropic.sample(8000).x.var(0).sum())
    assert 48 * world.spec.noise**2 / total_variance == pytest.approx(0.2, rel=0.05)
    assert world.spec.manifolds == get_preset("tiny").manifolds


def test_candidate_approximates_rank_deficient_spectrum():
    variances = estimate_moments(build_candidate(torch.ones(8).double())).variances
    assert variances[:10].sum() / variances.sum() > 0.95


def test_search_finds_bounded_minimum_of_noisy_nonlinear_errors():
    rng, points = np.random.default_rng(0), []

    def compute_errors(point):
        points.append(point)
        x, y, z = point
        exact = np.array([x + y, x - y - 5 + 0.1 * (x - 2.5) ** 2, z + 4])
        return 3 * exact + rng.normal(0, 0.1, 3)

    index = minimize_noisy_errors(compute_errors, np.array([-5, -5, -1]), np.full(3, 5), 12)
    assert len(points) == 12
    assert points[index] == pytest.approx([2.5, -2.5, -1], abs=0.25)


@pytest.mark.slow
def test_fit_is_nearer_than_its_starting_point():
    source = {"extends": "tiny", "noise": 0.3, "spectrum": {"exponent": 0.5}}
    x, settings = ms.load_world(source).sample(8000).x, {"width": 32, "l0": 3, "samples": 10_000}
    start, fit = (compute_world_fit(x, "tiny", settings | {"candidates": n}, False) for n in (1, 9))

    def compute_error(result):
        return sum(
            ((result.achieved[k] - result.target[k]) / t) ** 2 for k, t in TOLERANCES.items()
        )

    assert compute_error(fit) < 0.5 * compute_error(start)
    assert (fit.spec.d, fit.spec.defaults.width, fit.spec.defaults.l0) == (48, 32, 3)


@pytest.mark.parametrize(
    ("x", "settings", "message"),
    [
        (torch.ones(500, 16), {}, "no variance"),
        (torch.eye(4).repeat(100, 1), {}, "'weekdays' spans 7 dimensions, but d=4"),
        (torch.eye(40), {"samples": 512, "width": 32}, "give more activations"),
        (torch.eye(40), {"candidates": 0}, "candidates"),
        (torch.eye(40), {"sample": 1}, "did you mean 'samples'"),
    ],
)
def test_unusable_input_raises_user_error(x, settings, message):
    with pytest.raises(ms.UserError, match=message):
        ms.fit_world(x, progress=False, **settings)
