"""The likelihood of a cloud as a shape's linear image, with random magnitude and noise.

A row is r·m_j + noise, where m_j is the image of one of the shape's nodes and r is normal with mean
1. The density is therefore a mixture of Gaussians, each elongated along its ray: a generative
topographic map (Bishop, Svensén and Williams, 1998) whose basis is the shape's embedding. All
clouds in this module have RMS norm 1.
"""

from dataclasses import dataclass

import numpy as np

from manifold_sae.geometry.cloud import Array

NOISE_FLOOR = 0.03
"""The minimum noise standard deviation, which keeps exact data from favoring a finer mesh."""

_MAX_EM_ITERATIONS = 14
_EM_TOLERANCE = 0.01  # as a fraction of the gain over the null density
_OUTLIER_FRACTION = 0.02


@dataclass(frozen=True, eq=False)
class NodeMixture:
    """A Gaussian mixture with one component per mesh node."""

    means: Array
    """[nodes, r]: the component means."""
    weights: Array
    noise_variance: float
    magnitude_variance: float

    @property
    def free_weight_count(self) -> int:
        """The approximate number of learned weights: those clearly above the minimum weight."""
        return int((self.weights > 1.5 * self.weights.min()).sum())

    def compute_log_density(self, rows: Array, null_log_density: Array) -> Array:
        """Compute each row's log density, [n], with 2% outliers that follow the null density."""
        return self.compute_posterior(rows, null_log_density)[1]

    def compute_posterior(self, rows: Array, null_log_density: Array) -> tuple[Array, Array]:
        """Compute the responsibilities, [n, nodes], and the log density of each row, [n]."""
        joint = self.compute_log_joint(rows) + np.float32(np.log1p(-_OUTLIER_FRACTION))
        outlier = null_log_density + np.log(_OUTLIER_FRACTION)
        max_log = np.maximum(joint.max(1), outlier).astype(np.float32)
        joint -= max_log[:, None]
        np.exp(np.maximum(joint, -40, out=joint), out=joint)  # denormal numbers are slow
        total = joint.sum(1) + np.exp(outlier - max_log)
        joint /= total.astype(np.float32)[:, None]
        return joint, max_log + np.log(total)

    def compute_log_joint(self, rows: Array) -> Array:
        """Compute the joint log density of each row and node, [n, nodes], in float32."""
        noise, norms = self.noise_variance, (self.means**2).sum(1)
        radial_variance = noise + self.magnitude_variance * norms
        constant = np.log(self.weights) - 0.5 * (
            norms / noise
            + np.log(radial_variance / noise)
            + rows.shape[1] * np.log(2 * np.pi * noise)
        )
        # Each term is linear in (row, ‖row‖², 1) or the square of a linear term, so two matrix
        # products suffice.
        features = np.c_[rows, (rows**2).sum(1), np.ones(len(rows))].astype(np.float32)
        isotropic = np.c_[self.means / noise, np.full(len(norms), -0.5 / noise), constant]
        radial = np.c_[self.means, np.zeros(len(norms)), -norms]
        radial *= np.sqrt(0.5 * self.magnitude_variance / (noise * radial_variance))[:, None]
        radial_term = (features @ radial.T.astype(np.float32)) ** 2
        return features @ isotropic.T.astype(np.float32) + radial_term

    def estimate_magnitudes(self, rows: Array, nodes: np.ndarray) -> Array:
        """Compute the posterior mean of each row's magnitude r given its node, [n]."""
        means, variance = self.means[nodes], self.magnitude_variance
        excess = ((rows - means) * means).sum(1)
        return 1 + variance * excess / (self.noise_variance + variance * (means**2).sum(1))


def fit_mixture(
    rows: Array,
    null_log_density: Array,
    basis: Array,
    initial_nodes: np.ndarray,
    learn_weights: bool,
) -> NodeMixture:
    """Fit a mixture whose means are linear in `basis`, by expectation maximization.

    Args:
        rows: The points, [n, r].
        null_log_density: The log density of each row under the outlier model, [n].
        basis: The features of each node, [nodes, k].
        initial_nodes: Each row's initial node index, [n].
        learn_weights: Whether to fit the mixture weights, which are otherwise uniform.

    Returns:
        The fitted mixture.
    """
    responsibilities: Array = np.eye(len(basis), dtype=np.float32)[initial_nodes]
    previous_gain = -np.inf
    for _ in range(_MAX_EM_ITERATIONS):
        mixture = _maximize_likelihood(rows, basis, responsibilities, learn_weights)
        responsibilities, log_density = mixture.compute_posterior(rows, null_log_density)
        gain = np.mean(log_density - null_log_density)
        if gain - previous_gain < _EM_TOLERANCE * abs(gain):
            break
        previous_gain = gain
    return _maximize_likelihood(rows, basis, responsibilities, learn_weights)


def _maximize_likelihood(
    rows: Array, basis: Array, responsibilities: Array, learn_weights: bool
) -> NodeMixture:
    rows_float32, dim = rows.astype(np.float32), rows.shape[1]
    counts = responsibilities.sum(0).astype(float)
    sums = (responsibilities.T @ rows_float32).astype(float)
    gram = (basis.T * counts) @ basis
    # The ridge term prevents a curve from oscillating between discrete points.
    means = basis @ np.linalg.solve(gram + 1e-4 * len(rows) * np.eye(len(gram)), basis.T @ sums)

    lengths = np.linalg.norm(means, axis=1).clip(min=1e-9)
    radial = rows_float32 @ (means.T / lengths).astype(np.float32) - lengths.astype(np.float32)
    mass = counts.sum()
    radial_variance = float(np.vdot(responsibilities, radial * radial)) / mass
    power = counts @ lengths**2 / mass
    total = (responsibilities.sum(1) @ (rows**2).sum(1) - 2 * np.vdot(sums, means)) / mass + power
    noise = min(total / dim, (total - radial_variance) / (dim - 1)) if dim > 1 else total
    noise = max(float(noise), NOISE_FLOOR**2)

    weights = counts + 0.1 * counts.mean() if learn_weights else np.ones(len(basis))
    magnitude_variance = max(radial_variance - noise, 0) / power
    return NodeMixture(means, weights / weights.sum(), noise, magnitude_variance)
