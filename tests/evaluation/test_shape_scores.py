import json

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.stats import ortho_group

import manifold_sae as ms
from manifold_sae.evaluation import examine
from manifold_sae.evaluation.controls import Controls
from manifold_sae.evaluation.gains import GAIN_SCORES
from manifold_sae.evaluation.group_reconstruction import GroupReconstruction
from manifold_sae.evaluation.shape import SHAPE_SCORES, ShapeComparison, ShapeReference
from manifold_sae.evaluation.usage import compute_point_matthews, compute_regime_scores

WEEK = {"kind": "circle", "harmonics": [0.68, 0.2, 0.12], "offset": 0.5}
UNIVERSAL_SCORES = {"recovery", "detection", "isolation", "coordinates", "alignment"}


def sample_firings(shape, **spec):
    world = ms.load_world({"d": 12, "manifolds": [{"shape": shape, "rate": 0.3} | spec]}, seed=100)
    return world.sample(6000).manifolds[0]


def build_reconstruction(truth, values, rows):
    """Build latents with decoder `rows` (in the true frame) and `values` on the true firings."""
    codes = np.zeros((truth.height, len(rows)))
    codes[truth.rows.numpy()] = values
    decoder = np.asarray(rows) @ truth.manifold.frame.double().numpy()
    return GroupReconstruction(truth, np.arange(len(rows)), scipy.sparse.csr_array(codes), decoder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "spec", "applies"),
    [
        ("circle", {}, {"topology", "curvature", "circularity"}),
        (WEEK, {"points": 7}, {"topology", "circularity", "point_matthews", "gain_contrast"}),
        ("sphere", {"std": 0}, {"topology", "curvature", "sphericity", "gain_contrast"}),
        ("torus", {}, {"topology", "curvature", "gain_contrast"}),
        ({"kind": "disk", "offset": 0.5}, {}, set()),
        ("helix", {"std": 0}, {"curvature", "gain_contrast"}),
    ],
    ids=["circle", "weekdays", "sphere", "torus", "disk", "helix"],
)
def test_each_score_decreases_with_noise_from_oracle_to_null(shape, spec, applies):
    controls = Controls(sample_firings(shape, **spec))
    oracle, light, heavy, null = *map(controls.oracle, (0, 0.15, 1.0)), controls.null()
    assert set(oracle) == UNIVERSAL_SCORES | applies
    for name in oracle:
        assert oracle[name] >= 0.95 and null[name] <= 0.1, name
        assert oracle[name] >= light[name] > heavy[name], name


@pytest.fixture(scope="module")
def world():
    return ms.load_world("tiny", seed=100)


@pytest.fixture(scope="module")
def examination(world):
    return examine(world.oracle_sae(), world, 10_000)


@pytest.mark.slow
def test_oracle_has_high_shape_scores_and_unit_normal_gain(examination, world):
    scores = examination.scores()
    json.dumps(scores.to_dict(), allow_nan=False)
    for name in ("alignment", "topology", "betti_right", "curvature", "circularity", "sphericity"):
        assert scores.summary[name] > 0.9 and scores.summary[f"{name}_best_grouping"] > 0.9
    circle, _, arc = scores.manifolds
    assert circle["regime"] == "spanned" and circle["betti"] == [1, 1, 0]
    assert (arc["tangent_gain"], arc["normal_gain"]) == pytest.approx((1, 1), abs=0.02)
    assert arc["topology"] is None and "no loop" in arc["not_applicable"]["topology"]
    assert scores.summary["not_applicable"]["point_matthews"] == "the manifold is continuous"
    assert examination.diagrams(1).found.betti == examination.diagrams(1).truth.betti == (1, 0, 1)


@pytest.mark.slow
def test_disabling_geometry_leaves_other_scores_unchanged(examination):
    slow = {*SHAPE_SCORES, *GAIN_SCORES, "not_applicable", "discovered", "best_grouping"}
    pairs = zip(
        examination.scores().manifolds, examination.scores(geometry=False).manifolds, strict=True
    )
    for full, quick in pairs:
        assert all(quick[name] == value for name, value in full.items() if name not in slow)
        assert quick["alignment"] is None and "off" in quick["not_applicable"]["alignment"]


@pytest.mark.slow
def test_scores_are_invariant_to_rotation_and_scale(examination, world):
    rotation = torch.from_numpy(ortho_group.rvs(world.d, random_state=0)).float()
    # Noise is drawn along the axes, so it would not rotate with the world.
    spec = world.spec.replace(noise=0.0)
    tensors = world.distribution.get_tensors()
    larger = type(world.distribution)(**tensors | {n: 50 * tensors[n] for n in ("means", "stds")})
    original = ms.World(spec, world.seed, world.distribution, world.dictionary, world.bias)
    transformed = ms.World(
        spec, world.seed, larger, world.dictionary @ rotation, 50 * world.bias @ rotation
    )
    before, after = (ms.evaluate(w.oracle_sae(), w, 5000).summary for w in (original, transformed))
    del before["not_applicable"], after["not_applicable"]
    assert after == pytest.approx(before, abs=2e-3)


def test_too_few_firings_give_null_score_with_reason(world):
    scores = ms.evaluate(world.oracle_sae(), world, 30)
    json.dumps(scores.to_dict(), allow_nan=False)
    assert "use more samples" in scores.manifolds[0]["not_applicable"]["topology"]


def test_semicircle_line_and_empty_group_have_zero_circle_scores():
    truth = sample_firings("circle")
    t, reference = truth.in_frame.numpy(), ShapeReference(truth)
    for values, rows in (
        (t * (t[:, :1] > 0), np.eye(2)),
        (t[:, :1], [[1, 0]]),
        (t[:, :0], np.eye(0, 2)),
    ):
        scores = ShapeComparison(
            build_reconstruction(truth, values, rows), reference
        ).compute_scores()
        assert scores["topology"] == scores["circularity"] == 0 and not scores["betti_right"]
        assert scores["alignment"] < 0.8  # a diameter keeps about 0.7 of the distances' order


def test_point_matthews_equals_fraction_of_detected_points():
    truth = sample_firings("circle", points=32)
    values = truth.in_frame.numpy() * (truth.points.numpy() < 0.3)
    assert compute_point_matthews(build_reconstruction(truth, values, np.eye(2))) == pytest.approx(
        2 / 32
    )


@pytest.mark.parametrize(
    ("latents", "width", "regime"),
    [(4, np.pi / 2, "spanned"), (16, np.pi / 8, "tiled"), (16, np.pi / 2, "diluted")],
)
def test_regime_is_classified_from_tuning_curves(latents, width, regime):
    truth, centers = sample_firings("circle"), np.arange(latents) * 2 * np.pi / latents
    values = (np.cos(truth.points.numpy() - centers) - np.cos(width)).clip(min=0)
    group = build_reconstruction(truth, values, np.c_[np.cos(centers), np.sin(centers)])
    assert compute_regime_scores(group, r2=0.9)["regime"] == regime
