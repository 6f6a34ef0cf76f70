"""Discovery's order and gate tests, applied to the candidates of a search."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster.hierarchy import linkage

from manifold_sae.geometry.cloud import Array, compute_principal_axes, compute_typical_size
from manifold_sae.grouping import order_test
from manifold_sae.grouping.evidence import Candidate, FeatureTest
from manifold_sae.grouping.gate_test import BINS_PER_UNIT, LONG_NORM, NormHistograms
from manifold_sae.grouping.group_output import GroupOutput
from manifold_sae.saes.adaptive.encoded_sample import EncodedSample
from manifold_sae.saes.adaptive.patches import build_mean_weights, compute_thinness
from manifold_sae.saes.adaptive.subspaces import MAX_GATE

_BLOCK_ROWS = 8192
_MAX_GATE_P_VALUE = 0.01
_MIN_SIGNAL_FRACTION = 0.3
_MIN_OFF_FRACTION = 0.8
_MIN_COFIRING_RATIO = 0.5  # above discovery's, since a faint shape's noise makes long rows too
_MIN_CURVE_PATCHES, _MIN_CURVE_THINNESS, _MAX_ELLIPSE_ERROR_RATIO = 12, 0.98, 0.25
_RECTANGLE_SPAN, _RECTANGLE_GAP = 3, 0.7
_MAX_ARC_AXIS_FRACTION, _ARC_RESOLUTION = 0.76, 1.5


class GroupTest:
    """The tests, on the rows of one sample."""

    def __init__(self, sample: EncodedSample) -> None:
        x = sample.residual[:_BLOCK_ROWS] + sample.codes[:_BLOCK_ROWS] @ sample.atoms
        mean = x.mean(0)
        variances, axes = compute_principal_axes(x - mean)
        self.sample, self.test = sample, FeatureTest(sample.atoms, mean, variances, axes, seed=0)
        self.row_variance = variances @ np.square(axes @ self.test.whitening).sum(1)

    def is_ordered(self, candidate: Candidate, min_thinness: float, min_z_score: float) -> bool:
        """Check whether the patches are thin, and form a smooth curve or fail to form a tree."""
        if (thinness := compute_thinness(candidate)) <= min_thinness:
            return False
        weights = build_mean_weights(candidate)
        if _is_smooth_curve(weights @ candidate.gates[0].cloud[: weights.shape[1]], thinness):
            return True
        return self._compute_z_score(candidate, weights) > min_z_score

    def _compute_z_score(self, candidate: Candidate, weights: Array) -> float:
        """Compute how far the patches' mean activations are from a tree of scalar features.

        Patches of a few rows are mostly noise, which dilutes the four-point gap. The allowance for
        fitted patches is therefore scaled by the fraction of their variance that is signal.
        """
        sample, rows, output = self.sample, candidate.patch_rows, candidate.gates[0]
        means = weights @ sample.residual[rows] + weights @ sample.codes[rows] @ sample.atoms
        means = (means - self.test.mean) @ self.test.whitening
        counts, rate = np.bincount(candidate.patch_labels), len(output.rows) / len(sample)
        # A short arc needs finer patches. They would split the varying magnitudes of a tree too,
        # but its root holds more of the energy.
        is_wide = np.square(output.cloud[:, 0]).sum() < _MAX_ARC_AXIS_FRACTION * output.energy
        is_arc = is_wide and len(output.latents) > 1
        resolution = _ARC_RESOLUTION if is_arc else order_test.RESOLUTION
        norms = np.linalg.norm(output.cloud, axis=1)
        long_count = int((norms > LONG_NORM * compute_typical_size(norms)).sum())
        d = self.test.select_null_dimension(output.cloud, rate, long_count, _MIN_COFIRING_RATIO)
        order = order_test.compute_order_statistic(means, counts, rate, d, False, 0, resolution)
        variance = counts @ np.square(means - counts @ means / len(rows)).sum(1) + 1e-12
        signal = max(1 - self.row_variance * (len(counts) - 1) / variance, _MIN_SIGNAL_FRACTION)
        excess_gap = order.gap - max(order.null_gap, signal * order_test.BLEND_GAP)
        gap_z_score = excess_gap / (order_test.BLEND_GAP_STD * signal**0.5)
        obtuseness_z_score = order_test.compute_obtuseness_z_score(order.obtuseness)
        # A parent's two independent children form a rectangle, which has a gap. A manifold in as
        # few dimensions has a larger one, or obtuse angles.
        if output.span <= _RECTANGLE_SPAN and order.gap < signal * _RECTANGLE_GAP:
            return obtuseness_z_score
        # A few patches in few dimensions have a gap by chance. The surrogates' spread shows that.
        return min(max(gap_z_score, obtuseness_z_score), order.z_score)

    def find_gates(self, outputs: Sequence[GroupOutput]) -> list[float | None]:
        """Find the norm that separates each output's firings from noise, if there is one."""
        if not outputs:
            return []
        sample = self.sample
        filters = [self.test.build_filter(output, len(sample)) for output in outputs]
        # With this term, the histograms read the residual in place of the rows.
        filters = [
            f._replace(interference=f.interference - sample.atoms @ f.weights) for f in filters
        ]
        histograms = NormHistograms(filters, sample.means)
        for start in range(0, len(sample), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            histograms.add_rows(sample.residual[rows], sample.codes[rows])
        results = zip(outputs, histograms.counts, histograms.compute_p_values(), strict=True)
        return [
            _find_relative_gate(counts) * compute_typical_size(np.linalg.norm(output.cloud, axis=1))
            if p_value < _MAX_GATE_P_VALUE or _is_mostly_off(counts)
            else None
            for output, counts, p_value in results
        ]


def _is_smooth_curve(centers: Array, thinness: float) -> bool:
    """Check whether `centers` form an unbroken curve that a parent and its child cannot trace.

    In a plane, that is an arc of an ellipse around zero: a whitened circle. The order test misses
    curves with few rows or a short dense part, since it merges patches that its noise obscures.
    """
    if len(centers) < _MIN_CURVE_PATCHES:
        return False
    gap, size = linkage(centers, "single")[:, 2].max(), np.linalg.norm(centers.std(0))
    if centers.shape[1] > 2:
        return bool(thinness > _MIN_CURVE_THINNESS and gap < size / 2)
    if gap > size:
        return False
    line_error, conic_error = (
        (terms @ np.linalg.lstsq(terms, np.ones(len(terms)))[0]).std()
        for terms in (centers, np.c_[np.square(centers), centers.prod(1)])
    )
    return bool(conic_error < _MAX_ELLIPSE_ERROR_RATIO * line_error)


def _is_mostly_off(counts: Array) -> bool:
    """A disk's norms have no valley, but unlike dense variation, it is near zero in most rows."""
    return bool(
        counts[: round(MAX_GATE / 2 * BINS_PER_UNIT)].sum() > _MIN_OFF_FRACTION * counts.sum()
    )


def _find_relative_gate(counts: Array) -> float:
    """Find where the mode at zero falls to twice the histogram's minimum, in typical norms."""
    peak = counts[: BINS_PER_UNIT // 2].argmax()
    slope = counts[peak:BINS_PER_UNIT]
    foot = peak + np.argmax(slope <= 2 * slope.min() + np.sqrt(slope.min()) + 3)
    return float(min((foot + 0.5) / BINS_PER_UNIT, MAX_GATE))
