"""The test that a set of latents represents a multi-dimensional feature.

The SAE only proposes a subspace and patches of rows. Two null hypotheses are then tested on the
activations, and both must be rejected, so the p-value is the larger of the two.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, islice
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse
from scipy.special import ndtr, ndtri

from manifold_sae.geometry.cloud import (
    Array,
    Indices,
    compute_typical_size,
    derive_sklearn_seed,
    suppress_convergence_warnings,
)
from manifold_sae.grouping.cofiring import estimate_effective_dimension
from manifold_sae.grouping.gate_test import LONG_NORM, GateFilter, NormHistograms
from manifold_sae.grouping.group_output import GroupOutput
from manifold_sae.grouping.order_test import compute_order_statistic

_RIDGE = 0.25  # of the mean variance; whitening must not amplify directions that are nearly empty
_MAX_PATCH_ROWS, _MAX_PATCHES = 3000, 24
_MAX_GATE_AXES, _MIN_GATE_AXIS_ENERGY = 12, 0.02
_MAX_SUBTRACTED_OVERLAP = 0.25  # a latent that overlaps the subspace more may share the feature
_MIN_EXPECTED_COFIRINGS, _MIN_COFIRING_RATIO, _COFIRING_DIMENSION = 10, 0.15, 16
_MAX_COFIRING_RATE = 0.2
_CHUNK_VALUES = 2**26


class Evidence(NamedTuple):
    """The result of the test for one candidate."""

    gate_p_value: float
    """Against dense variation: the activations have a separate mode where it is active."""
    order: float
    """The four-point gap of its patches' mean activations, relative to their variance."""
    order_null: float
    """That gap for a tree of scalar features."""
    obtuseness: float
    """How often a patch lies between two others, which none does in a tree."""
    order_z_score: float

    @property
    def order_p_value(self) -> float:
        return min(2 * float(ndtr(-self.order_z_score)), 1.0)  # the better of two statistics

    @property
    def p_value(self) -> float:
        return max(self.gate_p_value, self.order_p_value)

    @property
    def strength(self) -> float:
        """The z-score of `p_value`, which ranks features even if that underflows."""
        return min(self.order_z_score, -float(ndtri(self.gate_p_value / 2)))


@dataclass(frozen=True, eq=False)
class Candidate:
    """A hypothesis to test: latents that indicate a feature, and patches of its rows."""

    gates: tuple[GroupOutput, ...]
    """Alternative outputs on the rows where it is active. Other latents count as interference."""
    patch_rows: Indices
    patch_labels: Indices
    """The patch of each of `patch_rows`, numbered consecutively from 0."""
    is_fitted: bool

    @classmethod
    def from_output(cls, output: GroupOutput, seed: int, rows_per_patch: int = 12) -> Self:
        """Divide the active rows of a group into patches, by k-means on their directions."""
        from sklearn.cluster import KMeans  # slow to import

        cloud = output.cloud[:_MAX_PATCH_ROWS]
        count = min(max(len(cloud) // rows_per_patch, 1), _MAX_PATCHES)
        random_state = derive_sklearn_seed(seed, "patches")
        model = KMeans(count, n_init=1, max_iter=20, random_state=random_state)
        with suppress_convergence_warnings():
            labels = model.fit_predict(cloud / np.linalg.norm(cloud, axis=1, keepdims=True))
        labels = np.unique(labels, return_inverse=True)[1]
        return cls((output,), output.rows[:_MAX_PATCH_ROWS], labels, is_fitted=True)


class FeatureTest:
    """The test, for one dictionary and one distribution of activations.

    Args:
        decoder: The decoder rows, [width, d].
        mean: The mean of the activations, [d].
        variances: The non-zero eigenvalues of their covariance, [rank].
        axes: Its eigenvectors, [rank, d].
        seed: The random seed.
    """

    def __init__(self, decoder: Array, mean: Array, variances: Array, axes: Array, seed: int):
        regularized = variances + _RIDGE * variances.sum() / len(mean)
        self.decoder, self.mean, self.seed = decoder, mean.astype(np.float32), seed
        self.whitening = (axes.T / np.sqrt(regularized)).astype(np.float32)
        whitened = decoder @ self.whitening
        self.directions = whitened / np.linalg.norm(whitened, axis=1, keepdims=True).clip(1e-30)
        spectrum = variances / regularized
        participation_ratio = spectrum.sum() ** 2 / np.square(spectrum).sum()
        self.d = min(float(participation_ratio), estimate_effective_dimension(whitened))

    def compute_evidence(
        self,
        candidates: Sequence[Candidate],
        codes: scipy.sparse.csr_array,
        read_blocks: Callable[[], Iterable[Array]],
    ) -> list[Evidence]:
        """Test candidates on n rows.

        Args:
            candidates: The hypotheses. Their row indices refer to `codes`.
            codes: The codes of the rows, [n, width].
            read_blocks: Returns the activations in consecutive blocks, [rows, d], on each call.

        Returns:
            The evidence for each candidate.
        """
        chunk_size = _CHUNK_VALUES // (_MAX_PATCHES * max(len(self.decoder) // 2, len(self.mean)))
        return [
            evidence
            for chunk in batched(candidates, max(chunk_size, 1))
            for evidence in self._test_chunk(chunk, codes, read_blocks())
        ]

    def _test_chunk(
        self,
        candidates: Sequence[Candidate],
        codes: scipy.sparse.csr_array,
        blocks: Iterable[Array],
    ) -> Iterator[Evidence]:
        row_count, gates = codes.shape[0], [gate for each in candidates for gate in each.gates]
        histograms = NormHistograms([self.build_filter(g, row_count) for g in gates], codes.mean(0))
        indicators = [_build_membership(candidate, row_count) for candidate in candidates]
        membership = scipy.sparse.vstack(indicators, format="csc")
        sums, start = np.zeros((membership.shape[0], len(self.mean)), np.float32), 0
        for block in blocks:
            rows, x = slice(start, start + len(block)), block - self.mean
            sums += membership[:, rows] @ x
            histograms.add_rows(x, codes[rows])
            start += len(block)

        gate_results = zip(histograms.compute_p_values(), histograms.count_long_rows(), strict=True)
        patch_sums = np.split(sums, np.cumsum([each.shape[0] for each in indicators])[:-1])
        for candidate, patch_sum in zip(candidates, patch_sums, strict=True):
            p_values, long_counts = zip(*islice(gate_results, len(candidate.gates)), strict=True)
            counts, cloud = np.bincount(candidate.patch_labels), candidate.gates[0].cloud
            means, rate = patch_sum @ self.whitening / counts[:, None], len(cloud) / row_count
            d = self.d
            if candidate.is_fitted:
                d = self.select_null_dimension(cloud, rate, long_counts[0])
            order = compute_order_statistic(means, counts, rate, d, candidate.is_fitted, self.seed)
            yield Evidence(min(len(p_values) * min(p_values), 1.0), *order)

    def select_null_dimension(
        self, cloud: Array, rate: float, long_count: int, min_ratio: float = _MIN_COFIRING_RATIO
    ) -> float:
        """Select the dimension in which the null hypothesis draws the scalars' directions.

        A row holds one point of a manifold, but any number of independent scalars, which may share
        a small subspace. They are suspected if the `long_count` rows of high norm exceed
        `min_ratio` times the number that their sums would give.
        """
        sums = cloud + np.roll(cloud, 1, 0)
        limit = LONG_NORM * compute_typical_size(np.linalg.norm(cloud, axis=1))
        # At higher rates, the typical norm is already that of several firings.
        expected = min(rate, _MAX_COFIRING_RATE) / 2 * (np.linalg.norm(sums, axis=1) > limit).sum()
        may_cofire = expected > _MIN_EXPECTED_COFIRINGS and long_count > min_ratio * expected
        return min(self.d, _COFIRING_DIMENSION) if may_cofire else self.d

    def build_filter(self, gate: GroupOutput, row_count: int) -> GateFilter:
        """Build the generalized least squares estimate of a row's coordinates along `gate.axes`."""
        energies = np.square(gate.cloud).sum(0)
        count = min((energies >= _MIN_GATE_AXIS_ENERGY * energies.max()).sum(), _MAX_GATE_AXES)
        axes = gate.axes[:count].astype(np.float32) @ self.whitening
        size = compute_typical_size(np.linalg.norm(gate.cloud, axis=1))
        filters = self.whitening @ np.linalg.pinv(axes) / size
        overlaps = np.square(self.directions @ np.linalg.qr(axes.T).Q).sum(1)
        overlaps[gate.latents] = 1
        interference = self.decoder @ filters * (overlaps < _MAX_SUBTRACTED_OVERLAP)[:, None]
        return GateFilter(filters, interference, gate.cloud[:, :count].sum(0) / row_count / size)


def compute_q_values(evidence: Sequence[Evidence]) -> list[float]:
    """Compute the Benjamini–Hochberg q-value of each of the candidates that were tested."""
    from scipy.stats import false_discovery_control  # slow to import

    return false_discovery_control([each.p_value for each in evidence]).tolist()


def _build_membership(candidate: Candidate, row_count: int) -> scipy.sparse.coo_array:
    """Build the indicator of each patch's rows, [patches, row_count]."""
    labels = candidate.patch_labels
    entries = np.ones(len(labels), np.float32), (labels, candidate.patch_rows)
    return scipy.sparse.coo_array(entries, (labels.max() + 1, row_count))
