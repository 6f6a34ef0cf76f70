"""`check_sae`: the conformance checks that the trainer, the scores and the exporters rely on."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.tensors import as_float32
from manifold_sae.saes import SAE
from manifold_sae.saes.base import read_sae
from manifold_sae.saes.checks import (
    BORDERLINE_FRACTION,
    are_rows_close,
    check_inference,
    report_conformance_error,
    require_condition,
    sample_noise,
)
from manifold_sae.training.run import build_sae_spec
from manifold_sae.training.spec import TrainSpec
from manifold_sae.training.trainer import Trainer
from manifold_sae.worlds import load_world, open_source

_TRAIN_SPEC = TrainSpec(samples=256 * 256, batch_size=256, precision="float32")
_WIDTH, _L0, _L0_TOLERANCE = 64, 4, 0.05
_TEST_ROWS = 16_384
_SCALE, _OFFSET = 50.0, 1000.0
_MAX_FVU = 0.8
_INFERENCE_ROWS = 256


def check_sae(sae: SAE | type[SAE] | str, x: Any = None, **options: Any) -> None:
    """Check that an architecture or a trained SAE conforms to the SAE interface.

    An architecture is trained for a few seconds and checked in full. A trained SAE gets the checks
    that need no training.

    Args:
        sae: A trained SAE, or an architecture as a class or a name.
        x: [n, d] inputs for a trained SAE. The default is Gaussian noise.
        **options: The options of an architecture.

    Raises:
        UserError: Names the first check that fails.
    """
    name = sae if isinstance(sae, str) else getattr(sae, "arch", None)
    if not isinstance(name, str):
        raise UserError(f"check_sae takes an SAE, a subclass with `arch`, or a name: {sae!r:.60}")
    has_invalid_arguments = bool(options) if isinstance(sae, SAE) else x is not None
    if has_invalid_arguments:
        raise UserError("check_sae takes `x` with a trained SAE, and options with an architecture")
    with report_conformance_error(name):
        if isinstance(sae, SAE):
            rows = sample_noise(sae, _INFERENCE_ROWS) if x is None else as_float32(x, "the input")
            _check_trained_sae(sae, rows)
        else:
            _check_training(sae, options)


@torch.no_grad()
def _check_trained_sae(sae: SAE, x: Tensor) -> None:
    x = torch.atleast_2d(x).flatten(0, -2)[:_INFERENCE_ROWS]
    check_inference(sae, x)
    if sae.arch == "adapted":  # an adapted SAE cannot be saved
        return
    dense = sae.encode(x).to_dense()
    with tempfile.TemporaryDirectory() as directory:
        sae.save(directory)
        loaded = read_sae(Path(directory)).to(sae.device)
    require_condition(
        torch.equal(loaded.encode(x).to_dense(), dense) and torch.equal(loaded.groups, sae.groups),
        "saving and loading must change nothing; keep all state in parameters and buffers",
    )


def _check_training(arch: type[SAE] | str, options: dict[str, Any]) -> None:
    world = load_world("tiny", seed=0)
    spec, cpu = build_sae_spec(world, arch, _WIDTH, _L0, options), torch.device("cpu")
    # Far from mean 0 and variance 1, to expose any tensor that `fold` does not rescale.
    x = world.sample(_TEST_ROWS, seed=0).x * _SCALE + _OFFSET
    source = open_source(world.sample(_TRAIN_SPEC.samples, seed=1).x * _SCALE + _OFFSET)

    trainer = Trainer(spec, _TRAIN_SPEC, source, cpu)
    while trainer.step < _TRAIN_SPEC.steps // 2:
        trainer.advance()
    checkpoint = {name: tensor.clone() for name, tensor in trainer.state_dict().items()}
    resumed = Trainer(spec, _TRAIN_SPEC, source, cpu)
    resumed.load_state_dict(checkpoint)
    for run in (trainer, resumed):
        while not run.is_done:
            run.advance()
    state = resumed.state_dict()
    require_condition(
        all(torch.equal(tensor, state[name]) for name, tensor in trainer.state_dict().items()),
        "a resumed run must repeat a plain one; keep all state in parameters and buffers, and "
        "draw random numbers only from the generators that you are given",
    )

    sae = trainer.export()
    _check_trained_sae(sae, x)
    codes = sae.encode(x)
    fvu = float((sae.decode(codes) - x).square().mean() / x.var(0).mean())
    require_condition(fvu < _MAX_FVU, f"training must lower the error, but FVU is {fvu:.2f}")
    min_l0_ratio = 0 if sae.l0_is_ceiling else 1 - _L0_TOLERANCE
    require_condition(
        min_l0_ratio <= codes.l0 / _L0 <= 1 + _L0_TOLERANCE,
        f"L0 must be within {_L0_TOLERANCE:.0%} of the {_L0} asked for, but it is {codes.l0:.2f}",
    )
    _check_fold(sae, x[:256])


def _check_fold(sae: SAE, x: Tensor) -> None:
    """Check that `fold` preserves the reconstruction. Modifies `sae`."""
    before, mean, scale = sae(x), sae.input_mean.clone(), float(sae.input_scale)
    sae.fold(-mean / scale, 1 / scale)
    require_condition(
        are_rows_close(sae((x - mean) / scale), (before - mean) / scale, BORDERLINE_FRACTION),
        "the data's scale and offset must not matter; list every tensor that scales with the "
        "input in `in_input_units`",
    )
