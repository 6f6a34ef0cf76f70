import numpy as np
import pytest
import scipy.stats

from manifold_sae.evaluation.correlations import estimate_pearson, estimate_spearman


def sample_confounded_pair(kind, n, rng):
    """Return two variables and their confounder."""
    z, a, b = rng.standard_normal((3, n))
    x, y = z + a, z + a + b
    if kind == "heteroscedastic":
        y = z + a + b * np.abs(a) * 2
    return x, (y > 1.5).astype(float) if kind == "binary" else y, z


def test_estimates_match_scipy_and_partial_correlation_formula():
    x, y, z = sample_confounded_pair("binary", 200, np.random.default_rng(0))
    assert estimate_pearson(x, y).value == pytest.approx(scipy.stats.pearsonr(x, y).statistic)
    assert estimate_spearman(x, y).value == pytest.approx(scipy.stats.spearmanr(x, y).statistic)
    (_, xy, xz), (_, _, yz), _ = np.corrcoef([x, y, z])
    partial = (xy - xz * yz) / np.sqrt((1 - xz**2) * (1 - yz**2))
    assert estimate_pearson(x + 1e6, y, z).value == pytest.approx(partial)
    x[:50] = np.nan
    assert estimate_pearson(x, y) == estimate_pearson(x[50:], y[50:])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["normal", "heteroscedastic", "binary"])
@pytest.mark.parametrize(
    "estimate",
    [
        lambda x, y, z: estimate_pearson(x, y),
        lambda x, y, z: estimate_spearman(x, y),
        estimate_pearson,
    ],
)
def test_confidence_intervals_have_nominal_coverage(kind, estimate):
    rng = np.random.default_rng(1)
    truth = estimate(*sample_confounded_pair(kind, 100_000, rng)).value
    estimates = [estimate(*sample_confounded_pair(kind, 150, rng)) for _ in range(600)]
    assert 0.92 <= np.mean([result.low < truth < result.high for result in estimates]) <= 0.98


def test_estimate_is_none_for_degenerate_inputs():
    x = np.arange(10.0)
    assert (
        estimate_pearson(x, 0 * x + 0.1)
        is estimate_spearman(x, 0 * x)
        is estimate_pearson(x[:4], x[:4])
        is None
    )
    assert estimate_pearson(x, x**2, given=3 * x) is None
    assert estimate_spearman(x, -(x**3))[:3] == pytest.approx((-1, -1, -1))
