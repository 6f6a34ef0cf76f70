"""Analytic reference values, parsing, and user-defined manifolds."""

import math
from typing import ClassVar, Literal

import pytest
import torch
from scipy.special import ellipe
from torch.testing import assert_close

from manifold_sae.core.errors import UserError
from manifold_sae.core.seeds import create_generator
from manifold_sae.core.spec import Spec
from manifold_sae.manifolds import (
    KINDS,
    AnyManifold,
    Axis,
    Chart,
    Circle,
    Disk,
    HyperbolicDisk,
    Interval,
    Mobius,
    Product,
    RingTorus,
    Simplex,
    Sphere,
    SwissRoll,
    Torus,
    parse_manifold,
)


class ShapeSpec(Spec):
    shape: AnyManifold


@pytest.mark.parametrize(
    ("manifold", "extrinsic", "gaussian"),
    [
        (Circle(), 1, None),
        (Circle(offset=0.75), 2, None),
        (Circle(harmonics=(0.7, 0.3)), math.sqrt(0.7 + 16 * 0.3) / (0.7 + 4 * 0.3), None),
        (Interval(), 0, None),
        (Sphere(), 1, 1),
        (Sphere(dim=4), 1, None),
        (Torus(), math.sqrt(2), 0),
        (Disk(offset=0.5), 0, 0),
        (Simplex(), 0, None),
    ],
)
def test_constant_curvatures_match_theory(manifold, extrinsic, gaussian):
    points = manifold.sample(20, create_generator(0))
    assert manifold.curvature(points).numpy() == pytest.approx(extrinsic, abs=1e-4)
    if gaussian is not None:
        assert manifold.gaussian_curvature(points).numpy() == pytest.approx(gaussian, abs=1e-4)


def test_total_gaussian_curvature_satisfies_gauss_bonnet():
    curvature = RingTorus().gaussian_curvature(RingTorus().grid(987))
    assert curvature.abs().mean() > 1 and curvature.mean().abs() < 0.02
    assert SwissRoll().gaussian_curvature(SwissRoll().grid(50)).abs().max() < 1e-4


def test_interval_without_harmonics_embeds_linearly():
    spaced = Interval().embed(torch.linspace(0, 1, 11)[:, None])[:, 0]
    assert_close(spaced, torch.linspace(-(3**0.5), 3**0.5, 11))


def test_interval_endpoints_have_analytic_tangents_and_curvature():
    parabola = Interval(harmonics=(0.5, 0.5))  # (x, 2x² − 1)
    ends = torch.tensor([[0.0], [1.0]])
    assert_close(parabola.curvature(ends), torch.full((2,), 4 / 17**1.5))
    assert_close(
        parabola.tangents(ends)[:, 0].abs(),
        torch.tensor([[1.0, 4.0]] * 2) / 17**0.5,
        atol=1e-4,
        rtol=0,
    )


def test_harmonics_set_variance_fractions_and_preserve_metric():
    circle = Circle(harmonics=(0.68, 0.2, 0.12), offset=0.5)
    points = circle.grid(7)
    assert_close(points[:, 0], 2 * math.pi * torch.arange(7) / 7)
    fractions = torch.tensor([0.17, 0.17, 0.05, 0.05, 0.03, 0.03, 0.5])
    assert_close(circle.embed(points).square().mean(0), fractions)
    assert_close(
        circle.distance(points, points[0]), 2 * math.pi / 7 * torch.tensor([0, 1, 2, 3, 3, 2, 1])
    )


def test_hyperbolic_distance_satisfies_pythagorean_theorem():
    p, q = torch.diag(torch.tensor([1.2, 0.7]).sinh())
    assert HyperbolicDisk().distance(p, q).cosh() == pytest.approx(math.cosh(1.2) * math.cosh(0.7))


@pytest.mark.parametrize("manifold", [Sphere(), Sphere(dim=3), HyperbolicDisk(radius=3), Torus()])
def test_moves_follow_geodesics(manifold):
    points = manifold.move(
        manifold.nearest(torch.zeros(50, manifold.span)) * (1 if manifold.constant_norm else 0.1),
        torch.zeros(50, manifold.intrinsic_dim),
    )
    step = torch.nn.functional.normalize(
        torch.randn(50, manifold.intrinsic_dim, generator=create_generator(0))
    )
    assert_close(manifold.distance(points, manifold.move(points, step)), torch.ones(50))


def test_mesh_paths_match_known_geodesics():
    torus = RingTorus()
    outside, inside, opposite = torch.tensor([[0, 0], [0, math.pi], [math.pi, math.pi]])
    for p, q in ((outside, inside), (inside, opposite)):  # each path is half of a circular geodesic
        half_circle = math.pi / 2 * (torus.embed(p) - torus.embed(q)).norm()
        assert torus.distance(p, q).item() == pytest.approx(half_circle.item(), rel=0.03)


def test_mobius_wraparound_negates_lateral_coordinate():
    strip, start = Mobius(), torch.tensor([[2 * math.pi - 0.01, 0.4]])
    moved = strip.move(start, torch.tensor([[0.05, 0.0]]))
    assert moved[0, 0] < 0.1 and moved[0, 1] == pytest.approx(-0.4, abs=1e-3)


def test_torus_equals_product_of_circles():
    torus, product = Torus(), Product(factors=("circle", "circle"))
    assert torus.factors == product.factors and torus.betti == (1, 2, 1)
    assert torus.replace(dim=3).betti == (1, 3, 3)
    assert torus.factor_slices == (slice(0, 2), slice(2, 4))
    assert_close(torus.embed(torus.grid(64)), product.embed(product.grid(64)))
    assert [len(column.unique()) for column in torus.grid(64).T] == [8, 8]
    with pytest.raises(UserError, match="49 or 64"):
        torus.grid(60)


def test_any_manifold_field_serializes_kind_and_fields():
    data = {"kind": "product", "factors": [{"kind": "torus"}, {"kind": "sphere", "dim": 3}]}
    spec = ShapeSpec.parse({"shape": data})
    assert spec.model_dump(mode="json", exclude_defaults=True) == {"shape": data}
    assert ShapeSpec.parse(spec.to_dict()) == spec
    assert ShapeSpec(shape="circle").digest() != ShapeSpec(shape="sphere").digest()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("cirlce", "did you mean 'circle'"),
        ({"offset": 0.5}, "needs a 'kind'"),
        ({"kind": "circle", "harmonic": [1]}, "did you mean 'harmonics'"),
        ({"kind": "circle", "harmonics": [0.7, 0.7]}, "sum to 1"),
        ({"kind": "sphere", "offset": 1}, "offset"),
        ({"kind": "torus", "factors": ["sphere", "circle"]}, "use a product"),
    ],
)
def test_invalid_manifold_spec_reports_cause(data, message):
    with pytest.raises(UserError, match=message):
        parse_manifold(data)
    with pytest.raises(UserError, match=message):
        ShapeSpec.parse({"shape": data})


def test_constants_cached_in_inference_mode_still_allow_gradients():
    circle = Circle(harmonics=(0.9, 0.1))
    with torch.inference_mode():
        circle.embed(circle.grid(3))
    angle = torch.zeros(1, 1, requires_grad=True)
    circle.embed(angle)[0, 1].backward()
    assert angle.grad.item() == pytest.approx(math.sqrt(0.9))


def test_chart_subclass_derives_geometry_from_position():
    class Ellipse(Chart):
        kind: Literal["ellipse"] = "ellipse"
        aspect: float = 2.0

        betti: ClassVar = (1, 1, 0)
        axes: ClassVar = (Axis(0, 2 * math.pi, periodic=True),)

        def position(self, points):
            return torch.cat([self.aspect * points.cos(), points.sin()], dim=-1)

    try:
        ellipse = parse_manifold({"kind": "ellipse", "aspect": 3})
    finally:
        del KINDS["ellipse"]
    tip = torch.zeros(1, 1)
    scale = ellipse.embed(tip).norm().item() / 3
    assert ellipse.curvature(tip).item() == pytest.approx(3 / scale, rel=1e-3)
    assert ellipse.diameter == pytest.approx(scale * 6 * ellipe(8 / 9), rel=0.03)
