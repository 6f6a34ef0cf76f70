"""The run directory: an interrupted run resumes to the same result as an uninterrupted one."""

import errno
import itertools
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import manifold_sae as ms
from manifold_sae.core.errors import TrainingDiverged
from manifold_sae.training import read_metrics

pytestmark = pytest.mark.slow

BLOCKING_TRAINING_SCRIPT = """
import json, sys, torch
import manifold_sae as ms

def wait_for_kill(trainer, line):
    if trainer.step == 7:
        print("waiting", flush=True)
        sys.stdin.read()

settings = json.loads(sys.argv[2])
torch.set_num_threads(int(sys.argv[3]))
ms.train("tiny", out=sys.argv[1], checkpoint_seconds=0, observer=wait_for_kill, **settings)
"""


def build_observer(step, action):
    return lambda trainer, line: action(trainer) if trainer.step == step else None


def send_sigint(_):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("step", [37, 50, 100])
@pytest.mark.parametrize("arch", ["topk", "batchtopk", "grouped"])
def test_sigint_writes_checkpoint_and_run_resumes_exactly(
    tiny_world, short_run, assert_same_weights, interruptible, tmp_path, arch, step
):
    uninterrupted = ms.train(tiny_world, arch, out=tmp_path / "uninterrupted", **short_run)
    with pytest.raises(KeyboardInterrupt):
        ms.train(
            tiny_world,
            arch,
            out=tmp_path / "run",
            observer=build_observer(step, send_sigint),
            **short_run,
        )
    steps = []
    resumed = ms.train(
        tiny_world,
        arch,
        out=tmp_path / "run",
        observer=lambda t, _: steps.append(t.step),
        **short_run,
    )
    assert steps == list(range(step + 1, 101))
    assert_same_weights(resumed, uninterrupted)
    assert read_metrics(tmp_path / "run") == read_metrics(tmp_path / "uninterrupted")


@pytest.mark.pitfall("resuming")
def test_concurrent_run_is_rejected_and_killed_run_resumes_exactly(
    tiny_world, short_run, assert_same_weights, tmp_path
):
    short_run = short_run | {"arch": "batchtopk"}
    arguments = [str(tmp_path / "run"), json.dumps(short_run), str(torch.get_num_threads())]
    command = [sys.executable, "-c", BLOCKING_TRAINING_SCRIPT, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        try:
            assert first.stdout.readline().strip() == b"waiting"
            with pytest.raises(ms.UserError, match="another command is writing"):
                ms.train(tiny_world, out=tmp_path / "run", **short_run)
        finally:
            first.kill()
    assert ms.load_sae(tmp_path / "run").metadata["samples"] == 6 * 256
    with (tmp_path / "run" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 8}\n{"step": 9, "sam')  # as a kill between checkpoints leaves it
    resumed = ms.train(tiny_world, out=tmp_path / "run", **short_run)
    assert_same_weights(resumed, ms.train(tiny_world, out=tmp_path / "uninterrupted", **short_run))
    assert read_metrics(tmp_path / "run") == read_metrics(tmp_path / "uninterrupted")


@pytest.mark.usefixtures("small_calibration")
def test_run_resumes_exactly_after_enospc_at_any_write(
    tiny_world, short_run, assert_same_weights, tmp_path, monkeypatch
):
    settings = short_run | {"arch": "batchtopk", "samples": 512, "checkpoint_seconds": 0}
    replace = Path.replace
    uninterrupted = ms.train(tiny_world, **settings)
    for failure_index in itertools.count():
        writes = itertools.count()

        def replace_or_fail(self, target, writes=writes, failure_index=failure_index):
            if next(writes) == failure_index:
                raise OSError(errno.ENOSPC, "No space left on device")
            return replace(self, target)

        monkeypatch.setattr(Path, "replace", replace_or_fail)
        try:
            ms.train(tiny_world, out=tmp_path / str(failure_index), **settings)
        except OSError:
            assert_same_weights(
                ms.train(tiny_world, out=tmp_path / str(failure_index), **settings), uninterrupted
            )
        else:
            break
    assert failure_index >= 7


def test_finished_run_is_reused_and_different_settings_are_rejected(
    tiny_world, short_run, assert_same_weights, tmp_path
):
    sae = ms.train(tiny_world, out=tmp_path, **short_run)
    files = {file.name: file.read_bytes() for file in tmp_path.glob("[!.]*")}
    assert files.keys() == {"run.json", "sae.json", "sae.safetensors", "metrics.jsonl"}
    assert_same_weights(ms.train(tiny_world, out=tmp_path, observer=pytest.fail, **short_run), sae)
    for source, change, message in [
        (tiny_world, {"seed": 1}, "training.seed is 0 there and 1 here"),
        (tiny_world, {"l0": 5}, "sae.l0"),
        (ms.load_world("tiny", seed=1), {}, "source.seed"),
    ]:
        with pytest.raises(ms.UserError, match=message):
            ms.train(source, out=tmp_path, **short_run | change)
    with pytest.raises(ms.UserError, match="different sae"):
        tiny_world.oracle_sae().save(tmp_path)
    assert files == {file.name: file.read_bytes() for file in tmp_path.glob("[!.]*")}


def test_checkpoint_accepts_unnormalized_inputs(tiny_world, short_run, interruptible, tmp_path):
    x = tiny_world.sample(8000).x * 50 + 300
    with pytest.raises(KeyboardInterrupt):
        ms.train(
            x,
            "batchtopk",  # it must reach `l0`, which for the default architecture is a ceiling
            out=tmp_path,
            observer=build_observer(70, send_sigint),
            validation_fraction=0,
            **short_run,
        )
    scores = ms.evaluate(ms.load_sae(tmp_path), x).standard
    assert scores["fvu"] == pytest.approx(read_metrics(tmp_path)[-1]["fvu"], abs=0.03)
    assert scores["l0"] == pytest.approx(4, rel=0.05)


@pytest.mark.pitfall("nan loss")
@pytest.mark.parametrize("step", [6, 10], ids=["midway", "in the last update"])
@pytest.mark.parametrize("tensor", ["W_dec", "b_dec", "encoder"])
@pytest.mark.usefixtures("small_calibration")
def test_nan_stops_run_and_preserves_last_finite_checkpoint(
    tiny_world, short_run, assert_same_weights, tmp_path, tensor, step
):
    arch = "adaptive" if tensor == "b_dec" else "batchtopk"
    settings = short_run | {"arch": arch, "samples": 2560, "checkpoint_seconds": 0}
    inject_nan = build_observer(
        step, lambda trainer: getattr(trainer.sae, tensor).detach().fill_(torch.nan)
    )
    with pytest.raises(TrainingDiverged, match=f"not finite at step {step}"):
        ms.train(tiny_world, out=tmp_path, observer=inject_nan, **settings)
    assert ms.load_sae(tmp_path).metadata["samples"] == (step - 1) * 256
    assert_same_weights(
        ms.train(tiny_world, out=tmp_path, **settings), ms.train(tiny_world, **settings)
    )
