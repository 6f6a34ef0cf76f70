"""`encode`, `decode` and `forward` are differentiable in the input and in the parameters."""

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

import manifold_sae as ms
from manifold_sae.interop.imported import Imported
from manifold_sae.manifolds import KINDS, parse_manifold
from manifold_sae.saes import SAESpec, units
from manifold_sae.saes.base import ARCHITECTURES

D, WIDTH, STEP = 12, 24, 2e-3
BUILT_IN = sorted(
    name
    for name, cls in ARCHITECTURES.items()
    if cls.__module__.startswith("manifold_sae.") and name != "adapted"
)


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.fixture
def x():
    return torch.randn(200, D, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def build_sae(arch, **options):
    """Build an SAE with random, coherent weights, and two groups of four where it allows them."""
    if arch in ("parametric", "hierarchical"):
        options = {"shapes": [{"kind": "circle", "harmonics": (0.6, 0.4)}]}
    sae = SAESpec(arch=arch, d_in=D, width=WIDTH, l0=4, options=options).build()
    for module in (sae, getattr(sae, "pursuit", sae)):
        for parameter in module.parameters(recurse=False):
            parameter.normal_(std=0.3)
        module.W_dec.copy_(normalize(module.W_dec))
        if hasattr(module, "threshold"):
            module.threshold.fill_(0.8)
        if hasattr(module, "signed") or hasattr(module, "kinds"):
            for start in (0, 4):
                module.groups[start : start + 4] = start
                module.W_dec[start : start + 4] = torch.linalg.qr(torch.randn(D, 4)).Q.T
        if hasattr(module, "signed"):
            module.signed[:8] = True
    if hasattr(sae, "kinds"):
        sae.kinds[:8] = 0
    if hasattr(sae, "parents"):
        sae.parents[9] = 10
    return sae.requires_grad_(True)


def assert_matches_finite_difference(compute_rows, tensor):
    """Compare directional derivatives in `tensor`, on the rows that cross no threshold."""
    direction, original = torch.randn_like(tensor), tensor.detach().clone()
    with torch.no_grad():
        outputs = []
        for step in (-STEP, STEP, 0):
            tensor.copy_(original + step * direction)
            outputs.append(compute_rows())
    before, after, center = outputs
    differences = (after - before) / (2 * STEP)
    scale = differences.norm(dim=1).median()
    is_smooth = (after + before - 2 * center).norm(dim=1) / STEP <= 0.05 * scale
    assert is_smooth.float().mean() > 0.6
    # These weights add the rows' derivatives without cancellation.
    weights = differences * is_smooth[:, None]
    (gradient,) = torch.autograd.grad(
        (compute_rows() * weights).sum(), tensor, allow_unused=True, materialize_grads=True
    )
    expected = float(weights.square().sum())
    assert float((gradient * direction).sum()) == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "options"),
    [
        *((arch, {}) for arch in BUILT_IN),
        ("grouped", {"keep": 2}),
        (Imported.arch, {"rule": "groupmax", "k": 4, "normalise": "layer_norm"}),
        (Imported.arch, {"block_size": 2, "normalise": "constant_norm_rescale", "centre": True}),
    ],
)
def test_gradients_match_finite_differences(arch, options, x, monkeypatch):
    # In float32, the rounding of a unit's search for the nearest point exceeds STEP's effect.
    project = units.project_to_cone
    monkeypatch.setattr(units, "project_to_cone", lambda shape, y: project(shape, y.double()).to(y))
    sae = build_sae(arch, **options)
    with torch.no_grad():
        expected = sae(x)
    x.requires_grad_()
    assert torch.equal(sae(x), expected)
    assert sae.encode(x).l0 > 1
    for tensor in (x, *sae.parameters()):
        assert_matches_finite_difference(lambda: sae(x), tensor)
    assert_matches_finite_difference(lambda: sae.encode(x).to_dense(), x)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "product"])
def test_cone_projection_gradient_matches_finite_differences(kind):
    shape = parse_manifold({"kind": kind, "offset": 0.4})
    y = shape.embed(shape.sample(100)) + 0.1 * torch.randn(100, shape.span)
    y = y.double().requires_grad_()
    assert_matches_finite_difference(lambda: units.project_to_cone(shape, y), y)


def test_decode_gives_gradients_to_inactive_dense_codes(x):
    sae = build_sae("topk")
    codes = sae.encode(x).to_dense().detach().requires_grad_()
    assert_close(sae.decode(codes), sae(x))
    sae.decode(codes).sum().backward()
    assert_close(codes.grad, sae.W_dec.sum(1).expand_as(codes))
    (gradient,) = torch.autograd.grad(sae.decode_group(codes, 3).sum(), codes)
    assert_close(gradient[0], sae.W_dec.sum(1) * (torch.arange(WIDTH) == 3))


def test_gradient_reaches_chunked_half_precision_input(monkeypatch):
    sae, x = build_sae("relu"), torch.randn(3, 200, D).bfloat16().requires_grad_()
    (expected,) = torch.autograd.grad(sae(x).sum(), x)
    monkeypatch.setattr("manifold_sae.saes.base._CPU_CHUNK_SIZE", 1)
    assert_close(torch.autograd.grad(sae(x).sum(), x)[0], expected)
    assert expected.any(-1).all()


def test_second_derivatives_match_dense_reference(x):
    sae, x = build_sae("relu"), x.requires_grad_()
    inputs = (x, *sae.parameters())

    def differentiate_twice(output):
        gradients = torch.autograd.grad(output.square().mean(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)

    dense = ((x - sae.b_dec) @ sae.W_enc + sae.b_enc).relu() @ sae.W_dec + sae.b_dec
    assert_close(differentiate_twice(sae(x)), differentiate_twice(dense), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("arch", ["adaptive", "parametric"])
def test_unsupported_second_derivative_is_rejected(arch, x):
    with pytest.raises(ms.UserError, match="create_graph"):
        torch.autograd.grad(build_sae(arch)(x.requires_grad_()).sum(), x, create_graph=True)


def test_loaded_sae_records_no_graph(x, tmp_path):
    build_sae("topk").save(tmp_path)
    sae = ms.load_sae(tmp_path)
    assert sae(x).numpy().shape == x.shape
    assert sae.encode(x).to_dense().numpy().shape == (len(x), WIDTH)


@pytest.mark.slow
def test_evaluation_of_unfrozen_sae_records_no_graph(x):
    sae, saved = build_sae("topk"), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        scores = ms.evaluate(sae, x, discover=False)
    assert not saved
    assert scores.to_dict() == ms.evaluate(sae.requires_grad_(False), x, discover=False).to_dict()
