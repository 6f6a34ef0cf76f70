import pytest
import torch
from torch.nn.functional import normalize

import manifold_sae as ms
from manifold_sae.grouping import ActivationStatistics
from manifold_sae.manifolds import KINDS, Circle, Disk, Interval, Sphere, Torus, parse_manifold
from manifold_sae.saes import Review, SAESpec, Step, units


def create_seeded_generator():
    return torch.Generator().manual_seed(0)


def build_identity_sae(arch, width, options=None, **tensors):
    sae = SAESpec(arch=arch, d_in=width, width=width, l0=1, options=options or {}).build()
    axes = {"W_dec": torch.eye(width), "encoder": torch.eye(width), "threshold": torch.tensor(1.0)}
    sae.load_state_dict(sae.state_dict() | axes | tensors)
    return sae


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "product"])
def test_unit_outputs_nearest_point_of_its_cone(kind):
    shape = parse_manifold({"kind": kind, "offset": 0.4})
    zeros = torch.zeros(shape.span, dtype=torch.int64)
    sae = build_identity_sae(
        "parametric", shape.span, {"shapes": [shape]}, groups=zeros, kinds=zeros
    )
    clean = 5 * shape.embed(shape.sample(64, create_seeded_generator()))
    noisy = clean + 0.2 * torch.randn(clean.shape, generator=create_seeded_generator())
    output = sae(noisy)
    assert ((output - noisy).norm(dim=1) <= (clean - noisy).norm(dim=1) + 0.02).all()
    assert (sae(output) - output).norm(dim=1).median() < 0.01
    assert sae.freedom().sum() == pytest.approx(shape.intrinsic_dim + 1)
    if shape.span > shape.intrinsic_dim + 1:
        assert (output - noisy).norm(dim=1).mean() > 0.1


@pytest.mark.parametrize(
    "shape",
    [
        Circle(),
        Sphere(),
        Torus(),
        Circle(harmonics=(0.6, 0.4)),
        Disk(offset=0.5),
        Interval(harmonics=(0.7, 0.3), offset=0.45),
    ],
    ids=lambda shape: shape.kind,
)
def test_fit_unit_recovers_shape_of_rotated_cloud(shape):
    generator = create_seeded_generator()
    frame = torch.linalg.qr(torch.randn(7, shape.span, generator=generator)).Q.T
    cloud = shape.embed(shape.sample(512, generator)) @ frame
    cloud += 0.03 * torch.randn(cloud.shape, generator=generator)
    fit = units.fit_unit(units.COMMON_SHAPES, cloud, generator)
    found = units.COMMON_SHAPES[fit.kind]
    assert (found.kind, found.span) == (shape.kind, shape.span)
    assert fit.error < 0.1
    assert (fit.frame @ frame.T).square().sum() == pytest.approx(shape.span, abs=0.02)


def test_fit_unit_has_high_error_on_noise_and_scalars():
    noise = torch.randn(512, 8, generator=create_seeded_generator())
    features = torch.eye(8)[torch.arange(512) % 2] + 0.03 * noise
    for cloud in (noise, features):
        assert (
            units.fit_unit(units.COMMON_SHAPES, normalize(cloud), create_seeded_generator()).error
            > 0.2
        )


@pytest.mark.slow
def test_training_finds_units_without_labels():
    """One run may miss a shape, and which run does depends on rounding, so three are pooled."""
    world = ms.load_world("tiny", seed=0)
    settings = {"samples": 300_000, "batch_size": 512, "progress": False}
    saes = [ms.train(world, "parametric", seed=seed, **settings) for seed in range(3)]
    scalars = ms.train(world, "parametric", revise=False, **settings)
    *found, control = (
        ms.evaluate(sae, world, 10_000, geometry=False, discover=False).summary["recovery"]
        for sae in (*saes, scalars)
    )
    assert max(found) > 0.6 and sum(found) / 3 > control + 0.3
    assert {"circle", "sphere"} <= {shape.kind for sae in saes for shape in sae.shapes().values()}
    ms.check_sae(saes[0], world.sample(256).x)


@pytest.mark.slow
def test_training_creates_no_units_without_manifolds():
    world = ms.load_world("tiny", seed=0).spec.replace(manifolds=())
    world = ms.load_world(world, seed=0)
    sae = ms.train(world, "parametric", l0=2, samples=200_000, batch_size=512, progress=False)
    assert sae.shapes() == {}


def test_node_is_active_only_if_all_ancestors_are():
    structure = {
        "parents": torch.tensor([-1, 0, 1, 1]),
        "groups": torch.tensor([0, 1, 2, 2]),
        "kinds": torch.tensor([-1, -1, 0, 0]),
    }
    sae = build_identity_sae("hierarchical", 4, **structure)
    x = torch.tensor([[2.0, 2, -3, 1], [2, 0, -3, 1], [0, 2, -3, 1]])
    assert sae(x).tolist() == [[2, 2, -3, 1], [2, 0, 0, 0], [0, 0, 0, 0]]


def test_masked_child_sends_gradient_to_inactive_parent():
    x = torch.tensor([[2.0, 0, 2], [2, 0, 0], [1.5, 4, 0]])
    gradients = []
    for parent in (0, -1):
        sae = build_identity_sae("hierarchical", 3, parents=torch.tensor([-1, parent, -1]))
        sum(sae.train_step(x, Step(0, 0.0)).losses.values()).backward()
        gradients.append(-float(sae.encoder.grad[0, 1]))
    assert gradients[0] > 1
    assert gradients[1] == 0


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        ({}, [-1, 0, 0, 1, -1, 4, -1]),
        ({"roots": 1}, [-1, 0, 0, 1, -1, -1, -1]),
        ({"depth": 1}, [-1, 0, 0, 0, -1, 4, -1]),
        ({"branching": 1}, [-1, 0, -1, 1, -1, 4, -1]),
    ],
)
def test_infer_forest_respects_tree_limits(tree, expected):
    is_active = torch.rand(8192, 7, generator=create_seeded_generator()) < torch.tensor(
        [0.4, 0.6, 0.3, 0.5, 0.2, 0.3, 0.1]
    )
    for child, parent in ((1, 0), (2, 0), (3, 1), (5, 4)):
        is_active[:, child] &= is_active[:, parent]
    sae, codes = (
        build_identity_sae("hierarchical", 7, {"tree": tree}),
        ms.Codes.from_dense(is_active.float()),
    )
    statistics = ActivationStatistics(codes, torch.zeros(8192, 7), sae.W_dec, sae.groups)
    assert sae.infer_forest(statistics).tolist() == expected


def test_revise_returns_forest_in_edit_without_modifying_parents():
    generator = create_seeded_generator()

    def sample_rows(count):
        is_active = torch.rand(count, 3, generator=generator) < torch.tensor([0.4, 0.5, 0.2])
        is_active[:, 1] &= is_active[:, 0]
        return 2.0 * is_active

    sae = build_identity_sae("hierarchical", 3).requires_grad_(False)
    edit = sae.revise(Review(0.5, torch.ones(3), sample_rows, generator, 100_000))
    assert sae.parents.tolist() == [-1, -1, -1]
    assert edit.buffers["parents"].tolist() == [-1, 0, -1]
    assert not len(edit.latents)
