"""The search for groups, on samples whose features and dictionary are known."""

import numpy as np
import pytest
import scipy.sparse
import torch

from manifold_sae.geometry.cloud import normalize_rows
from manifold_sae.manifolds import Circle, Disk, Interval, Sphere
from manifold_sae.saes.adaptive.acceptance import GroupTest, _is_smooth_curve
from manifold_sae.saes.adaptive.encoded_sample import EncodedSample
from manifold_sae.saes.adaptive.parents import find_parent_rows
from manifold_sae.saes.adaptive.patches import _label_components, build_candidate
from manifold_sae.saes.adaptive.search import _MAX_PARENTS_WITHOUT_GROUP, _add_fragment, find_groups
from manifold_sae.saes.adaptive.subspaces import fit_axes

D, ROW_COUNT, FIRING_COUNT, MAGNITUDE, NOISE = 96, 8000, 600, 8, 0.2
WEEKDAYS = Circle(harmonics=(0.68, 0.2, 0.12), offset=0.5)
ARC = Interval(harmonics=(0.7, 0.3), offset=0.5)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sample_shape(shape, rng):
    points = shape.embed(shape.sample(FIRING_COUNT, torch.Generator().manual_seed(0))).numpy()
    return MAGNITUDE * points * rng.normal(1, 0.1, (FIRING_COUNT, 1))


def search(points, atoms, rng, labels=None, without=()):
    """Search rows that begin with `points`, coded by projection on orthonormal `atoms`."""
    x = rng.normal(0, NOISE, (ROW_COUNT, D))
    x[: len(points), : points.shape[1]] += points
    atoms = np.pad(atoms, ((0, 0), (0, D - atoms.shape[1]))).astype(np.float32)
    x = rng.permutation(x).astype(np.float32)
    codes = x @ atoms.T
    codes[np.abs(codes) < 6 * NOISE] = 0
    sample = EncodedSample(scipy.sparse.csr_array(codes), x - codes @ atoms, atoms)
    return find_groups(sample, np.arange(len(atoms)) if labels is None else labels, without)


def compute_energy_in_leading_axes(group, count):
    return np.square(group.output.axes[:, :count]).sum()


@pytest.mark.parametrize("shape", [Circle(), Sphere(), Disk(offset=0.5), WEEKDAYS])
def test_one_latent_is_completed_to_the_span_of_its_manifold(shape, rng):
    points = sample_shape(shape, rng)
    (group,) = search(points, points[:1] / np.linalg.norm(points[0]), rng)
    assert group.output.span == shape.span
    assert compute_energy_in_leading_axes(group, shape.span) > 0.97 * shape.span
    assert 0 < group.gate < 0.7 * MAGNITUDE


def test_without_complete_leaves_a_single_latent(rng):
    assert not search(sample_shape(Circle(), rng), np.eye(2)[:1], rng, without=["complete"])


@pytest.mark.parametrize("child_count", [3, 7, 12])
def test_parent_with_exclusive_children_is_no_group(child_count, rng):
    children = np.eye(child_count)[rng.integers(child_count, size=FIRING_COUNT)]
    points = np.c_[np.ones(FIRING_COUNT), children] * rng.normal(6, 0.6, (FIRING_COUNT, 1))
    assert not search(points, np.eye(child_count + 1)[:1], rng)


@pytest.mark.parametrize(
    ("gaps", "expected_sizes"),
    [
        ([10, 10, 10, 52, 10, 10], [3, 4]),  # one wide gap between adjacent patches
        ([10, 10, 10, 10, 10, 10, 52], [8]),  # it would cut off an eighth of the rows
        ([52, 52, 52, 52], [5]),
        ([55, 61, 65, 66], [5]),  # a discrete ring whose gaps straddle the limit of 63 degrees
        ([55, 61, 85, 60], [2, 3]),
    ],
)
def test_patches_are_split_only_at_gaps_that_stand_out(gaps, expected_sizes):
    angles = np.radians(np.cumsum([0, *gaps]))
    centers, fractions = (
        np.c_[np.cos(angles), np.sin(angles)],
        np.full(len(angles), 1 / len(angles)),
    )
    assert sorted(np.bincount(_label_components(centers, fractions))) == expected_sizes


def test_rejected_subspaces_that_share_a_latent_are_tried_together_once():
    fragments = [{1, 2}, {2, 3, 4}, {8, 9}]
    assert np.array_equal(_add_fragment(fragments, {2, 5}), [[2, 3, 4, 5]])
    assert _add_fragment(fragments, {2, 5}) == _add_fragment(fragments, {6, 7}) == []


def test_arc_keeps_the_latents_at_its_ends(rng):
    points = sample_shape(ARC, rng)
    ends_and_middle = points[points[:, points.var(0).argmax()].argsort()[[0, -1, len(points) // 2]]]
    left, _, right = np.linalg.svd(ends_and_middle)
    (group,) = search(points, left @ right, rng)
    assert group.output.span == 3
    assert len(group.output.rows) > 0.95 * FIRING_COUNT


def test_group_on_part_of_a_ring_is_extended_to_all_of_it(rng):
    angles = 2 * np.pi / 12 * rng.integers(12, size=2 * FIRING_COUNT)
    harmonics = enumerate(np.sqrt([0.225, 0.15, 0.075, 0.05]), 1)
    waves = [size * wave(k * angles) for k, size in harmonics for wave in (np.cos, np.sin)]
    points = MAGNITUDE * np.c_[np.full(len(angles), 0.5**0.5), *waves]
    is_held = angles < 0.9 * np.pi  # by a group; one latent holds the mean of the other months
    span = np.linalg.svd(points[is_held], full_matrices=False).Vh[:5]
    mean = points[~is_held].mean(0)
    atoms = np.pad(np.r_[span, [mean / np.linalg.norm(mean)]], ((0, 0), (0, D - 9)))
    x, codes = rng.normal(0, NOISE, (ROW_COUNT, D)), np.zeros((ROW_COUNT, 6))
    x[: len(points), :9] += points
    codes[: len(points)] = points @ atoms[:, :9].T * (is_held[:, None] == (np.arange(6) < 5))
    order = rng.permutation(ROW_COUNT)
    codes, x, atoms = (each.astype(np.float32) for each in (codes[order], x[order], atoms))
    sample = EncodedSample(scipy.sparse.csr_array(codes), x - codes @ atoms, atoms)
    (group,) = find_groups(sample, np.array([0, 0, 0, 0, 0, 5]), ["merge"])
    assert len(group.output.rows) > 0.98 * len(points)


def test_curve_is_smooth_only_if_unbroken_and_thin():
    angles = np.linspace(0, np.pi, 24)
    centers = np.c_[np.cos(angles), np.cos(2 * angles) / 2, np.ones(24)]
    assert _is_smooth_curve(centers, thinness=0.99)
    assert not _is_smooth_curve(centers, thinness=0.95)
    assert not _is_smooth_curve(np.delete(centers, range(8, 16), 0), thinness=0.99)


@pytest.mark.parametrize(("size", "is_restored"), [(2, True), (6, False)])
def test_offset_that_another_latent_holds_is_restored_unless_that_is_a_parent(
    size, is_restored, rng
):
    rows, atoms = np.arange(FIRING_COUNT), np.eye(4, D, dtype=np.float32)
    codes = np.zeros((ROW_COUNT, 4), np.float32)
    codes[rows, :3], codes[rows, 3] = sample_shape(Circle(offset=0.8), rng), size
    residual = rng.normal(0, NOISE, (ROW_COUNT, D)).astype(np.float32)
    sample = EncodedSample(scipy.sparse.csr_array(codes), residual, atoms)
    axes = fit_axes(sample, rows, np.arange(3))
    expected = size**2 / (size**2 + 0.8 * MAGNITUDE**2) * is_restored
    assert len(axes) == 3
    assert np.square(axes[:, 3]).sum() == pytest.approx(expected, abs=0.01)


def test_offset_that_a_frequent_latent_holds_is_restored_without_that_latents_mean(rng):
    rows, atoms, leak = np.arange(FIRING_COUNT), np.eye(4, D, dtype=np.float32), 3
    codes = np.zeros((ROW_COUNT, 4), np.float32)
    codes[:, 3] = rng.random(ROW_COUNT) < 0.4
    codes[rows, :3] = sample_shape(Circle(offset=0.8), rng)
    codes[rows, 3] += leak
    residual = rng.normal(0, NOISE, (ROW_COUNT, D)).astype(np.float32)
    sample = EncodedSample(scipy.sparse.csr_array(codes), residual, atoms, has_weak_firings=True)
    expected = leak**2 / (leak**2 + 0.8 * MAGNITUDE**2)
    overlap = np.square(fit_axes(sample, rows, np.arange(3))[:, 3]).sum()
    assert overlap == pytest.approx(expected, abs=0.01)


def test_noise_alone_is_no_group(rng):
    assert not search(np.zeros((1, 8)), np.eye(8), rng)


def test_group_loses_a_scalar_feature_that_it_holds(rng):
    points = np.zeros((FIRING_COUNT + 300, 3))
    points[:FIRING_COUNT, :2], points[FIRING_COUNT:, 2] = sample_shape(Circle(), rng), MAGNITUDE
    rotation = np.linalg.qr(rng.normal(size=(3, 3))).Q
    (group,) = search(points, rotation, rng, labels=np.zeros(3, int))
    assert group.output.span == 2
    assert compute_energy_in_leading_axes(group, 2) > 1.95


def test_atoms_that_mix_two_segments_are_replaced_by_the_segments(rng):
    points = np.eye(2)[rng.integers(2, size=FIRING_COUNT)] * rng.uniform(-12, 12, (FIRING_COUNT, 1))
    groups = search(points, np.array([[1, 1], [1, -1]]) / np.sqrt(2), rng)
    axes = np.abs([group.output.axes[0, :2] for group in groups])
    assert axes[axes[:, 0].argsort()] == pytest.approx(np.eye(2)[::-1], abs=0.02)


def build_parent_sample(rng, shape):
    """Code a parent, three exclusive children and a manifold by atoms that mix them all."""
    parent_count, span = 2500, 4 + shape.span
    x = rng.normal(0, NOISE, (4 * parent_count, D))
    x[:parent_count, 0] += rng.normal(6, 0.6, parent_count)
    x[np.arange(parent_count), rng.integers(1, 4, parent_count)] += rng.normal(6, 0.6, parent_count)
    points = shape.sample(parent_count, torch.Generator().manual_seed(0))
    is_on = rng.random((parent_count, 1)) < 0.7
    sizes = is_on * rng.normal(MAGNITUDE, 0.8, (parent_count, 1))
    x[:parent_count, 4:span] += sizes * shape.embed(points).numpy()
    mixing = np.linalg.qr(np.eye(span) + 0.25 * rng.normal(size=(span, span))).Q
    atoms, x = np.pad(mixing, ((0, 0), (0, D - span))), rng.permutation(x)
    atoms, x = atoms.astype(np.float32), x.astype(np.float32)
    codes = x @ atoms.T
    codes[np.abs(codes) < 6 * NOISE] = 0
    return EncodedSample(scipy.sparse.csr_array(codes), x - codes @ atoms, atoms)


@pytest.mark.parametrize("shape", [Circle(), Sphere(), Disk(offset=0.5)])
def test_manifold_is_separated_from_its_parent_and_siblings(shape, rng):
    sample = build_parent_sample(rng, shape)
    (group,) = find_groups(sample, np.arange(len(sample.atoms)))
    assert group.output.span == shape.span
    assert compute_energy_in_leading_axes(group, 4) < 0.03
    assert len(group.output.rows) == pytest.approx(0.7 * 2500, rel=0.05)


def test_search_stops_after_many_parents_without_a_group(rng, monkeypatch):
    parents = iter([np.arange(FIRING_COUNT)] * 1000)
    monkeypatch.setattr("manifold_sae.saes.adaptive.search.find_parent_rows", lambda _: parents)
    assert not search(8 * np.ones((FIRING_COUNT, 1)), np.eye(2), rng)
    assert len(list(parents)) == 1000 - _MAX_PARENTS_WITHOUT_GROUP


def test_parent_rows_are_found_once(rng):
    (rows,) = find_parent_rows(build_parent_sample(rng, Sphere()))
    assert len(rows) == pytest.approx(2500, rel=0.03)


def test_independent_scalars_in_a_small_subspace_are_no_group(rng):
    directions = rng.standard_normal((20, 8))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    magnitudes = rng.normal(MAGNITUDE, 0.8, (ROW_COUNT, len(directions)))
    points = (magnitudes * (rng.random(magnitudes.shape) < 0.01)) @ directions
    assert not search(points, np.eye(8), rng, labels=np.zeros(8, int))


def test_tight_clusters_in_random_directions_are_not_ordered(rng):
    atoms = normalize_rows(rng.standard_normal((100, 48), np.float32))
    codes = 7 * np.eye(len(atoms), dtype=np.float32)[rng.integers(len(atoms), size=5000)]
    residual = rng.normal(0, 0.25, (len(codes), 48)).astype(np.float32)
    sample = EncodedSample(scipy.sparse.csr_array(codes), residual, atoms)
    test, subsets = GroupTest(sample), np.arange(len(atoms)).reshape(-1, 5)
    candidates = [build_candidate(sample.compute_output(latents)) for latents in subsets]
    assert not any(test.is_ordered(each, min_thinness=0.7, min_z_score=3) for each in candidates)
