"""The spectrum, direction clusters and log-normal magnitudes, and the presets that use them."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.nn.functional import normalize

import manifold_sae as ms
from manifold_sae.evaluation import examine
from manifold_sae.evaluation.controls import Controls
from manifold_sae.pipelines.views import build_manifold_views
from manifold_sae.studies.dictionary_metrics import compute_dictionary_metrics
from manifold_sae.worlds.anisotropy import Anisotropy
from manifold_sae.worlds.spec import Spectrum

HARDER_PRESETS = ("anisotropic", "clustered", "lopsided", "overlapping", "realistic")
ANISOTROPIC_TINY = {"extends": "tiny", "spectrum": {"exponent": 2}}


@pytest.fixture(scope="module")
def anisotropic():
    return ms.load_world(ANISOTROPIC_TINY)


def compute_matrix(spectrum, d):
    return Anisotropy.from_spectrum(spectrum, d).transform_rows(torch.eye(d))


@pytest.mark.parametrize("d", [1, 2, 7, 48])
def test_matrix_has_requested_singular_values_and_exact_inverse(d):
    spectrum = Spectrum(exponent=1)
    matrix, expected = compute_matrix(spectrum, d), 1 / torch.arange(1.0, d + 1)
    torch.testing.assert_close(matrix @ matrix.T, torch.diag(expected / expected.mean()))
    inverse = Anisotropy.from_spectrum(spectrum, d).compute_inverse()
    torch.testing.assert_close(matrix @ inverse, torch.eye(d))


def test_spectrum_variances_are_interpolated_as_power_law():
    variances = compute_matrix(Spectrum(variances=(16, 4, 4)), 16).square().sum(1)
    expected = 16 / torch.arange(1.0, 17).clamp(max=4)
    torch.testing.assert_close(variances, expected / expected.mean())


def test_spectrum_multiplies_whole_row_including_noise_and_bias(anisotropic):
    plain, matrix = ms.load_world("tiny"), compute_matrix(anisotropic.spec.spectrum, 48)
    batch, plain_batch = anisotropic.sample(500), plain.sample(500)
    torch.testing.assert_close(batch.x, plain_batch.x @ matrix, atol=1e-4, rtol=0)
    for firings, plain_firings in zip(batch.manifolds, plain_batch.manifolds, strict=True):
        expected = plain_firings.contribution @ matrix
        torch.testing.assert_close(firings.contribution, expected, atol=1e-4, rtol=0)
    assert (matrix.square().sum(0) < 2.5).all()  # the principal axes are not coordinate axes


def test_clusters_have_requested_size_and_cosine():
    spec = {"d": 1024, "scalars": {"count": 103, "clusters": {"size": 10, "cosine": 0.45}}}
    directions = ms.load_world(spec).directions
    cosines = directions @ directions.T
    torch.testing.assert_close(cosines.diagonal(), torch.ones(103))
    assert sorted((cosines > 0.25).sum(1).tolist()) == [10] * 70 + [11] * 33
    pairs = cosines[tuple(torch.triu_indices(103, 103, 1))]
    assert pairs[pairs > 0.25].mean() == pytest.approx(0.45, abs=0.005)
    assert pairs[pairs < 0.25].mean() == pytest.approx(0, abs=0.005)


def test_cluster_subspaces_have_requested_fraction_rank_and_energy():
    subspaces = {"fraction": 0.5, "rank": 4, "energy": 0.8}
    clusters = {"size": 50, "cosine": 0.6, "subspaces": subspaces}
    directions = ms.load_world(
        {"d": 2048, "scalars": {"count": 200, "clusters": clusters}}
    ).directions
    memberships = (directions @ directions.T > 0.15).unique(dim=0)
    assert memberships.sum(1).tolist() == [50] * 4
    # The energy in the center and the subspace; without one, in the center and 4 of 50 members.
    energies = [torch.linalg.svdvals(directions[m])[:5].square().sum() / 50 for m in memberships]
    expected = [0.6 + 0.4 * 5 / 50] * 2 + [0.6 + 0.4 * (0.8 + 0.2 * 5 / 50)] * 2
    assert sorted(map(float, energies)) == pytest.approx(expected, abs=0.02)


def test_log_std_gives_log_normal_magnitudes_that_children_inherit():
    scalars = {"count": 3, "rates": {"max": 0.5, "min": 0.1}, "means": (4, 4), "std": 0}
    spec = {
        "d": 4,
        "scalars": scalars | {"log_std": 0.5},
        "trees": {"roots": 1, "branching": 2, "depth": 1},
        "manifolds": [{"shape": "circle", "rate": 0.5, "std": 0, "log_std": 0.8}],
    }
    batch = ms.load_world(spec).sample(20_000)
    parent, child, _ = batch.scalars.to_dense().T
    for values, mean, log_std in [
        (parent[parent > 0], 4, 0.5),
        ((child / parent)[child > 0], 1, 0.5),
        (batch.manifolds[0].magnitudes, 6, 0.8),
    ]:
        expected = stats.lognorm(log_std, scale=mean * math.exp(-(log_std**2) / 2))
        assert stats.kstest(values.numpy(), expected.cdf).pvalue > 0.01


def test_lopsided_angles_have_von_mises_concentration_three():
    manifolds = ms.load_world("lopsided").sample(30_000).manifolds
    for index in (0, 1, 4, 7):
        resultants = np.abs(np.exp(1j * manifolds[index].points.numpy()).mean(0))
        assert resultants == pytest.approx(special.i1(3) / special.i0(3), abs=0.025)
    assert manifolds[5].points.mean(0).norm() == pytest.approx(1 / math.tanh(3) - 1 / 3, abs=0.02)


@pytest.mark.parametrize(("name", "pair_count"), [("overlapping", 5), ("overlapping:small", 12)])
def test_overlapping_frames_meet_at_cosine_one_half(name, pair_count):
    manifolds = {manifold.name: manifold for manifold in ms.load_world(name).manifolds}
    paired = [manifold for manifold in manifolds.values() if manifold.spec.overlaps]
    assert len({manifold.spec.overlaps.manifold for manifold in paired}) == pair_count
    for manifold in paired:
        other = manifolds[manifold.spec.overlaps.manifold]
        cosines = torch.linalg.svdvals(manifold.frame @ other.frame.T)
        assert cosines.tolist() == pytest.approx([0.5] * len(cosines), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", HARDER_PRESETS)
def test_oracle_scores_near_one_and_another_worlds_oracle_near_zero(name):
    world = ms.load_world(name)
    scores = ms.evaluate(world.oracle_sae(), world, 3000, geometry=False, discover=False)
    assert scores.summary["isolation"] > 0.99
    assert scores.summary["recovery"] > 0.95
    assert scores.standard["feature_f1_weighted"] > 0.98
    null = ms.evaluate(
        ms.load_world(name, seed=1).oracle_sae(), world, 1000, geometry=False, discover=False
    )
    assert null.summary["isolation"] < 0.05


def test_anisotropic_isolation_and_r2_equal_dense_computation(anisotropic):
    sae = anisotropic.oracle_sae()
    sae.W_dec += 0.1 * torch.randn(sae.W_dec.shape, generator=torch.Generator().manual_seed(0))
    examination = examine(sae, anisotropic, 2000, discover=False)
    scores = examination.scores(geometry=False)
    for (_, group), entry in zip(examination.own, scores.manifolds, strict=True):
        truth, t = group.truth, group.truth.contribution
        errors = (torch.from_numpy(group.codes @ group.decoder) - t).square().sum(1)
        mean = truth.magnitude[:, None] * (truth.embedded.mean(0) @ truth.manifold.frame)
        expected_isolation = 1 - errors.sum() / (t - mean).square().sum()
        assert entry["isolation"] == pytest.approx(float(expected_isolation), abs=1e-4)
        assert entry["isolation"] < 0.8
        variance = (t[truth.rows] - t[truth.rows].mean(0)).square().sum()
        assert entry["r2"] == pytest.approx(
            float(1 - errors[truth.rows].sum() / variance), abs=1e-4
        )


@pytest.mark.slow
def test_controls_of_distorted_manifold_equal_those_of_undistorted_one():
    spec = {"d": 8, "manifolds": [{"shape": {"kind": "circle", "offset": 0.3}, "rate": 0.5}]}
    plain, distorted = (
        Controls(ms.load_world(spec | change).sample(700).manifolds[0]).oracle(0.0)
        for change in ({}, {"spectrum": {"exponent": 4}})
    )
    assert distorted == pytest.approx(plain, abs=1e-3)
    assert min(distorted.values()) > 0.97
    assert {"topology", "curvature", "circularity", "gain_contrast"} <= distorted.keys()


def test_anisotropic_views_and_dictionary_metrics_match_truth(anisotropic):
    sae = anisotropic.oracle_sae()
    examination = examine(sae, anisotropic, 2000, discover=False)
    views = build_manifold_views(examination, examination.scores(geometry=False))
    errors = views["manifolds/0/own/cloud"] - views["manifolds/0/truth/cloud"]
    assert errors.abs().max() < 0.05
    metrics = compute_dictionary_metrics(sae, anisotropic)
    assert (metrics["scalars_found"], metrics["manifolds_found"]) == (32, 3)
    assert metrics["absorption"] == 0
    for manifold in anisotropic.manifolds:
        cosines = manifold.compute_span_cosines(normalize(manifold.frame))
        torch.testing.assert_close(cosines, torch.ones_like(cosines))


def test_world_with_every_key_and_its_oracle_round_trip(tmp_path):
    world = ms.load_world(ANISOTROPIC_TINY | {"scalars": {"clusters": {}, "log_std": 0.3}})
    world.save(tmp_path / "world")
    loaded, x = ms.load_world(tmp_path / "world"), world.rows(5, 0, 300)
    assert loaded.identity() == world.identity()
    assert torch.equal(torch.cat([loaded.rows(5, *b) for b in [(0, 0), (0, 1), (1, 299)]]), x)
    oracle = world.oracle_sae()
    ms.check_sae(oracle, x)  # saves and loads it too
    expected = 3 * oracle(x) + 1
    oracle.fold(torch.ones(48), 3.0)
    torch.testing.assert_close(oracle(3 * x + 1), expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"spectrum": {"exponent": 6}}, "span a ratio of 1.22e\\+10 at d=48"),
        ({"spectrum": {"variances": [1, 0]}}, "spectrum.variances.1"),
        ({"spectrum": {}, "superposition": 0.3}, "excludes spectrum"),
        ({"scalars": {"clusters": {"cosine": 1}}}, "scalars.clusters.cosine"),
        ({"scalars": {"log_std": -1}}, "scalars.log_std"),
    ],
)
def test_invalid_keys_raise_user_error(changes, message):
    with pytest.raises(ms.UserError, match=message):
        ms.load_world({"extends": "tiny"} | changes)
