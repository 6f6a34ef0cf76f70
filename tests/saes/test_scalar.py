"""Sparse training steps against the papers' dense formulas, and the L0 controller."""

import pytest
import torch

import manifold_sae as ms
from manifold_sae.saes import SAESpec, Step
from manifold_sae.saes.penalised import Controller


def compute_error(sae, codes, x, frozen=False):
    weight, bias = (p.detach() if frozen else p for p in (sae.W_dec, sae.b_dec))
    return (codes @ weight + bias - x).square().sum(1).mean()


def compute_relu_loss(sae, s, x, weight):
    codes = (s + sae.b_enc).relu()
    return codes, compute_error(sae, codes, x) + weight * codes.sum(1).mean()


def compute_gated_loss(sae, s, x, weight):
    gates = (s + sae.b_enc).relu()
    codes = (gates > 0) * (s * sae.r_mag.exp() + sae.b_mag).relu()
    return codes, compute_error(sae, codes, x) + compute_error(
        sae, gates, x, True
    ) + weight * gates.sum(1).mean()


def compute_jumprelu_loss(sae, s, x, weight):
    margins = s + sae.b_enc - sae.threshold
    window = margins.abs() < 0.5
    gates = (margins > 0) + window * (margins - margins.detach())
    codes = (s + sae.b_enc) * gates
    return codes, compute_error(sae, codes, x) + weight * gates.sum(1).mean()


def compute_matryoshka_loss(sae, s, x, weight):
    codes = (s + sae.b_enc) * (s + sae.b_enc > sae.threshold)
    return codes, sum(
        compute_error(sae, codes * (torch.arange(64) < end), x) for end in (2, 8, 32, 64)
    ) / 4


@pytest.mark.parametrize(
    "formula",
    [compute_relu_loss, compute_gated_loss, compute_jumprelu_loss, compute_matryoshka_loss],
)
def test_codes_loss_and_gradients_match_dense_reference(formula):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(200, 16, generator=generator)
    sae = SAESpec(arch=formula.__name__.split("_")[1], d_in=16, width=64, l0=6).build()
    with torch.no_grad():
        sae.initialise(x, generator)
        assert sae.encode(x).l0 == pytest.approx(6, rel=0.02)
        for parameter in sae.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    outcome = sae.train_step(x, Step(0, 0.0))
    loss, weight = (
        sum(outcome.losses.values()),
        Controller(6).update_weight(torch.tensor(outcome.codes.l0)),
    )
    codes, expected = formula(sae, (x - sae.b_dec.detach()) @ sae.W_enc, x, weight)
    torch.testing.assert_close(sae.encode(x).to_dense(), codes)
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(total, list(sae.parameters())) for total in (loss, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("expected_weight", [-1.0, 0.0, 0.3, 40.0])
def test_controller_converges_on_first_order_lag_system(expected_weight):
    controller, l0 = Controller(8), torch.tensor(8.0)
    for _ in range(1500):
        weight = controller.update_weight(l0)
        l0 = l0.lerp(8 * (torch.tensor(expected_weight).asinh() - weight.asinh()).exp(), 0.05)
    assert float(l0) == pytest.approx(8, rel=1e-3)
    assert float(weight) == pytest.approx(expected_weight, rel=0.01, abs=0.01)


@pytest.mark.parametrize("arch", ["relu", "gated", "jumprelu"])
@pytest.mark.parametrize("l0", [2, 8])
@pytest.mark.slow
def test_controller_reaches_l0_before_calibration(arch, l0):
    log = []
    settings = {"l0": l0, "samples": 200_000, "batch_size": 512, "progress": False}
    world = ms.load_world("tiny", seed=0)
    sae = ms.train(world, arch, observer=lambda _, line: log.append(line["l0"]), **settings)
    assert sum(log[-20:]) / 20 == pytest.approx(l0, rel=0.1)
    assert sae.encode(world.sample(8192).x).l0 == pytest.approx(l0, rel=0.05)
