import numpy as np
import pytest
import scipy.sparse
from scipy.stats import ortho_group

from manifold_sae.grouping import cofiring as cofiring_module
from manifold_sae.grouping.cofiring import (
    estimate_interference_threshold,
    find_correlated_pairs,
    find_decoder_neighbors,
)
from manifold_sae.grouping.group_output import GroupOutput
from manifold_sae.grouping.linking import link
from manifold_sae.manifolds import Circle

N, D = 20_000, 128
WEEK = Circle(harmonics=(0.68, 0.2, 0.12), offset=0.5)
YEAR = Circle(harmonics=(0.45, 0.3, 0.15, 0.1), offset=0.5)


class DictionaryBuilder:
    """A builder of the codes and decoder rows that an SAE would learn, one feature at a time."""

    def __init__(self, seed=100):
        self.rng, self.codes, self.rows = np.random.default_rng(seed), [], []

    def sample_gate(self, rate):
        return (self.rng.random(N) < rate) * self.rng.normal(5, 0.5, N)

    def sample_directions(self, count):
        rows = self.rng.normal(size=(count, D))
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    def sample_frame(self, count):
        return np.linalg.qr(self.sample_directions(count).T)[0].T

    def add_latents(self, codes, rows):
        first = sum(map(len, self.rows))
        self.codes.append(codes)
        self.rows.append(rows)
        return list(range(first, first + len(rows)))

    def add_half_axes(self, gate, points):
        values, frame = gate[:, None] * points, self.sample_frame(points.shape[1])
        return self.add_latents(np.c_[values, -values].clip(min=0), np.r_[frame, -frame])

    def add_circle(self, gate):
        angles = self.rng.uniform(0, 2 * np.pi, N)
        return self.add_half_axes(gate, np.c_[np.cos(angles), np.sin(angles)])

    def add_tiles(self, gate, rows):
        return self.add_latents(
            gate[:, None] * np.eye(len(rows))[self.rng.integers(len(rows), size=N)], rows
        )

    def add_discrete_manifold(self, gate, shape, count):
        return self.add_tiles(
            gate, shape.embed(shape.grid(count)).numpy() @ self.sample_frame(shape.span)
        )

    def link_latents(self, rotation=None, scale=1):
        codes, rows = scipy.sparse.csr_array(scale * np.hstack(self.codes)), np.vstack(self.rows)
        return [
            group.tolist() for group in link(codes, rows if rotation is None else rows @ rotation)
        ]


def test_link_groups_each_manifold_without_its_parent():
    builder = DictionaryBuilder()
    parent = builder.sample_gate(0.3)
    builder.add_latents(parent[:, None], builder.sample_directions(1))
    builder.add_latents(
        np.stack([builder.sample_gate(0.05) for _ in range(30)], 1), builder.sample_directions(30)
    )
    expected = [
        builder.add_circle(builder.sample_gate(0.1)),
        builder.add_circle(builder.sample_gate(0.4) * (parent > 0)),
        builder.add_discrete_manifold(builder.sample_gate(0.3) * (parent > 0), WEEK, 7),
        builder.add_discrete_manifold(builder.sample_gate(0.3) * (parent > 0), YEAR, 12),
        builder.add_half_axes(builder.sample_gate(0.1), builder.rng.uniform(-1, 1, (N, 1))),
    ]
    assert builder.link_latents() == expected
    assert builder.link_latents(ortho_group.rvs(D, random_state=0), scale=1000) == expected


@pytest.mark.parametrize("seed", [100, 101, 102])
def test_link_ignores_absorbed_correlated_and_split_scalars(seed):
    builder = DictionaryBuilder(seed)
    for children in (4, 7, 12):  # each child has absorbed its parent
        parent, *own = builder.sample_directions(children + 1)
        builder.add_tiles(builder.sample_gate(0.2), (parent + np.array(own)) / 2**0.5)
    together = builder.sample_gate(0.2) > 0
    builder.add_latents(
        np.stack([together * builder.sample_gate(0.7) for _ in range(4)], 1),
        builder.sample_directions(4),
    )
    total, fraction = (
        builder.sample_gate(0.1),
        builder.rng.random(N),
    )  # one feature, split over two latents
    builder.add_latents(
        np.c_[total * fraction, total * (1 - fraction)],
        builder.sample_directions(1).repeat(2, axis=0),
    )
    builder.add_tiles(builder.sample_gate(0.1), builder.sample_directions(1) * [[1], [-1]])
    assert builder.link_latents() == []


def test_link_adds_offset_latent_to_its_manifold():
    builder = DictionaryBuilder()
    gate = builder.sample_gate(0.1)
    latents = builder.add_circle(gate) + builder.add_latents(
        gate[:, None], builder.sample_directions(1)
    )
    assert builder.link_latents() == [latents]


def test_link_returns_no_groups_for_dead_latents():
    assert link(scipy.sparse.csr_array((100, 5)), np.eye(5)) == []


def test_chunked_pairs_match_dense_reference(monkeypatch):
    monkeypatch.setattr(cofiring_module, "_PAIR_CHUNK_SIZE", 7 * 40)
    rng = np.random.default_rng(0)
    codes, rows = (
        (rng.random((300, 40)) < 0.2) * rng.random((300, 40)),
        rng.normal(size=(40, 16)),
    )
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    for pairs, dense, mask in (
        (
            find_correlated_pairs(scipy.sparse.csc_array(codes), 0.1),
            r := np.corrcoef(codes.T),
            r > 0.1,
        ),
        (find_decoder_neighbors(rows, 0.4, max_neighbors=40), c := unit @ unit.T, abs(c) > 0.4),
    ):
        assert sorted(zip(pairs.first, pairs.second, strict=True)) == [
            tuple(pair) for pair in np.argwhere(np.triu(mask, 1))
        ]
        assert pairs.value == pytest.approx(dense[pairs.first, pairs.second], abs=1e-5)
    assert len(find_decoder_neighbors(rows, 0.0, max_neighbors=2).first) <= 2 * 40


def test_sum_of_group_outputs_equals_decoded_output():
    rng = np.random.default_rng(0)
    dense, rows = (
        (rng.random((200, 3)) < 0.4) * rng.normal(size=(200, 3)),
        rng.normal(size=(3, 9)),
    )
    a, b, c = (GroupOutput.from_latent(scipy.sparse.csc_array(dense), rows, i) for i in range(3))
    total = a + b + c
    assert total.cloud @ total.axes == pytest.approx((dense @ rows)[dense.any(1)], abs=1e-5)


def test_decoder_neighbors_are_the_nearest_of_either_row(monkeypatch):
    monkeypatch.setattr(cofiring_module, "_PAIR_CHUNK_SIZE", 7 * 40)
    rows = np.random.default_rng(0).normal(size=(40, 16))
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    magnitudes = abs(unit @ unit.T - np.eye(40))
    mask = (magnitudes >= np.sort(magnitudes)[:, [-3]]) & (magnitudes > 0.4)
    pairs = find_decoder_neighbors(rows, 0.4, max_neighbors=3)
    assert np.array_equal(np.c_[pairs.first, pairs.second], np.argwhere(np.triu(mask | mask.T)))


def test_sum_of_group_outputs_has_principal_axes_if_spans_intersect():
    rng = np.random.default_rng(0)
    codes = scipy.sparse.csc_array((rng.random((200, 6)) < 0.4) * rng.random((200, 6)))
    rows = rng.normal(size=(6, 4)) @ rng.normal(size=(4, 9))
    a, b, expected = (
        GroupOutput.from_codes(codes, rows, np.arange(*bounds))
        for bounds in ((0, 3), (3, 6), (0, 6))
    )
    total = a + b
    assert np.array_equal(total.rows, expected.rows)
    assert abs(total.axes @ expected.axes.T) == pytest.approx(np.eye(4), abs=1e-4)
    assert total.cloud @ total.axes == pytest.approx(expected.cloud @ expected.axes, abs=1e-4)


def test_link_ignores_latents_that_cancel_exactly():
    builder = DictionaryBuilder()
    gate = builder.sample_gate(0.1)
    builder.add_latents(np.c_[gate, gate], builder.sample_directions(1) * [[1], [-1]])
    assert builder.link_latents() == []


@pytest.mark.parametrize("split", [1, 3, 6])
def test_merge_statistics_match_dense_reference(split):
    rng = np.random.default_rng(0)
    dense = (rng.random((300, 7)) < 0.4) * rng.normal(1, 0.3, (300, 7))
    codes, rows = scipy.sparse.csc_array(dense), rng.normal(size=(7, 40))
    latent_sets = np.split(np.arange(7), [split])
    a, b = (GroupOutput.from_codes(codes, rows, latents) for latents in latent_sets)
    y, z = (dense[:, latents] @ rows[latents] for latents in latent_sets)

    def compute_variation(output):
        norms = np.linalg.norm(output[output.any(1)], axis=1)
        return norms**2 @ (np.log(norms) - np.average(np.log(norms), weights=norms**2)) ** 2

    gain = compute_variation(y) + compute_variation(z) - compute_variation(y + z)
    assert a.compute_merge_gain(b, *a.find_shared_rows(b)) == pytest.approx(gain, rel=1e-4)
    assert a.energy == pytest.approx(np.square(y).sum())
    overlap = np.square(y @ b.axes.T).sum() / np.square(y).sum()
    assert a.compute_span_overlap(b) == pytest.approx(overlap, rel=1e-4)
    assert a.offset == pytest.approx(y.sum(0) / np.linalg.norm(y.sum(0)), abs=1e-5)


def test_interference_threshold_removes_noise_and_keeps_solid_shape():
    rng = np.random.default_rng(0)
    true_norms, interference = rng.normal(6, 0.6, 3000), rng.exponential(0.4, 5000)
    limit = estimate_interference_threshold(np.r_[true_norms, interference])
    assert true_norms.min() > limit > np.quantile(interference, 0.95)
    assert estimate_interference_threshold(6 * np.sqrt(rng.random(3000))) < 1
