"""Baseline densities without manifold structure, against which a shape fit is compared."""

import numpy as np

from manifold_sae.geometry.cloud import Array, derive_sklearn_seed, suppress_convergence_warnings
from manifold_sae.geometry.density import NOISE_FLOOR, fit_mixture

_BANDWIDTHS = (0.04, 0.08, 0.16, 0.32)
_RAY_COUNT = 4


def compute_gaussian_log_density(train_rows: Array, test_rows: Array) -> Array:
    """Fit a Gaussian to `train_rows`, and return the log density of `test_rows`, [n]."""
    from scipy.stats import multivariate_normal

    covariance = np.atleast_2d(np.cov(train_rows.T)) + NOISE_FLOOR**2 * np.eye(train_rows.shape[1])
    return np.atleast_1d(multivariate_normal(train_rows.mean(0), covariance).logpdf(test_rows))


def compute_ray_log_density(train_rows: Array, test_rows: Array, seed: int) -> Array:
    """Fit four rays to `train_rows`, and return the log density of `test_rows`, [n].

    The magnitude and noise are modelled as for a shape, so the two differ only in their nodes.
    """
    from sklearn.cluster import KMeans

    model = KMeans(_RAY_COUNT, n_init=2, random_state=derive_sklearn_seed(seed, "rays"))
    with suppress_convergence_warnings():
        labels = model.fit_predict(train_rows)
    train_null, test_null = (
        compute_gaussian_log_density(train_rows, rows) for rows in (train_rows, test_rows)
    )
    mixture = fit_mixture(train_rows, train_null, np.eye(_RAY_COUNT), labels, learn_weights=True)
    return mixture.compute_log_density(test_rows, test_null)


def compute_mixture_log_density(
    train_rows: Array, test_rows: Array, min_std: float, seed: int
) -> Array:
    """Fit a Gaussian mixture to `train_rows`, and return the log density of `test_rows`, [n].

    Its gain over one Gaussian estimates how much structure the cloud has at scales above `min_std`.
    """
    from sklearn.mixture import GaussianMixture

    component_count = min(8, len(train_rows) // 30)
    model = GaussianMixture(
        component_count,
        reg_covar=min_std**2,
        max_iter=15,
        random_state=derive_sklearn_seed(seed, "mixture"),
    )
    with suppress_convergence_warnings():
        return model.fit(train_rows).score_samples(test_rows)


def compute_independent_log_density(
    train_rows: Array, test_rows: Array, min_std: float, seed: int
) -> Array:
    """Fit independent components to `train_rows`, and return the log density of `test_rows`, [n].

    This models a sum of independent scalar features, each with a kernel density estimate whose
    bandwidth is at least `min_std`.
    """
    from sklearn.decomposition import FastICA

    random_state = derive_sklearn_seed(seed, "ica")
    model = FastICA(whiten="unit-variance", max_iter=50, random_state=random_state)
    with suppress_convergence_warnings():
        sources = model.fit_transform(train_rows)
    floors = min_std * np.linalg.norm(model.components_, axis=1)
    total = np.full(len(test_rows), np.linalg.slogdet(model.components_).logabsdet)
    for train, test, floor in zip(sources.T, model.transform(test_rows).T, floors, strict=True):
        counts, edges = np.histogram(train, 96)
        centers, weights = (
            ((edges[1:] + edges[:-1]) / 2)[counts > 0],
            counts[counts > 0] / len(train),
        )
        squares = np.square(test[:, None] - centers, dtype=np.float32)
        nearest = squares.min(1)
        squares -= nearest[:, None]
        log_densities = [
            np.log(np.exp((squares / (-2 * variance)).clip(min=-40)) @ weights)
            - (nearest / variance + np.log(2 * np.pi * variance)) / 2
            for variance in {float(max(scale, floor)) ** 2 for scale in _BANDWIDTHS}
        ]
        # Selecting the bandwidth on the test rows can only strengthen this baseline.
        total += max(log_densities, key=np.mean)
    return total
