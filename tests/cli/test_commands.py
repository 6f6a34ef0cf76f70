import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import manifold_sae as ms
from manifold_sae.saes.base import ARCHITECTURES
from manifold_sae.training import Trainer

SCORING = "--samples 2000 --no-geometry"


def test_help_does_not_import_torch_or_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "manifold_sae.cli", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "bench" in process.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "numba", "rich.console"}


@pytest.mark.slow
def test_bench_compares_named_runs_and_writes_a_report(msae):
    result = msae(
        "bench tiny --arch topk --arch pairs=grouped --set pairs.sizes=[2] --set warmup=0.1 "
        "--width 16 --samples 2048 --test-samples 1000 --no-geometry --out 'my bench'"
    )
    first, second = json.loads(Path("my bench/results.json").read_text())["ranking"]
    assert {first, second} == {"topk", "pairs"}
    assert result.stdout.split()[:4] == [first, second, "frozen-random", "oracle"]
    assert f"without labels: 1. {first}, 2. {second}" in result.stdout
    assert "scoring" in result.stderr
    assert "scoring" not in result.stdout
    record = json.loads(Path("my bench/pairs/run.json").read_text())
    assert (record["sae"]["options"]["sizes"], record["training"]["warmup"]) == ([2], 0.1)
    assert Path("my bench/report.html").exists()


def test_world_json_matches_saved_world(msae):
    description = json.loads(msae("world tiny --world-seed 2 --json --out saved").stdout)
    assert description == ms.load_world("saved").describe() == ms.load_world("tiny", 2).describe()
    assert "sphere" in msae("world tiny").stdout
    assert ms.load_world("runs/world-tiny").seed == 0


def test_sample_file_matches_world_sample(msae, monkeypatch):
    monkeypatch.setattr(ms.World, "block", 64)
    for _ in range(2):
        msae("sample tiny -n 150 --seed 4 --world-seed 1 --out x.npy")
    assert np.array_equal(np.load("x.npy"), ms.load_world("tiny", 1).sample(150, seed=4).x)
    assert [path.name for path in Path().iterdir()] == ["x.npy"]


def test_default_output_directory_depends_on_settings(msae):
    output_paths = {
        msae(f"train tiny --samples 1024 --seed {seed}").stdout.split()[-1] for seed in (0, 1, 0)
    }
    assert len(output_paths) == len(list(Path("runs").iterdir())) == 2


@pytest.mark.slow
def test_train_exits_130_on_sigint_and_resumes_exactly(msae, monkeypatch, interruptible):
    advance = Trainer.advance

    def advance_with_sigint(trainer):
        if trainer.step == 3:
            signal.raise_signal(signal.SIGINT)
        return advance(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "advance", advance_with_sigint)
        assert "Interrupted" in msae("train tiny --samples 8192 --out run", code=130).stderr
    assert ms.load_sae("run").metadata["samples"] == 4096
    msae("train tiny --samples 8192 --out run")
    uninterrupted = ms.train("tiny", samples=8192, progress=False)
    assert torch.equal(ms.load_sae("run").W_dec, uninterrupted.W_dec)


@pytest.mark.slow
def test_eval_json_uses_training_world_seed(msae, run):
    printed = json.loads(msae(f"eval {run} tiny {SCORING} --json --out scored").stdout)
    scores = ms.evaluate(ms.load_sae(run), ms.load_world("tiny", 3), 2000, geometry=False)
    assert printed == json.loads(json.dumps(scores.to_dict()))
    assert Path("scored/report.html").exists()


@pytest.mark.slow
def test_eval_warns_on_mismatched_activations(msae, run):
    np.save("other.npy", np.random.default_rng(0).normal(5, 0.1, (100, 48)))
    result = msae(f"eval {run} other.npy")
    assert "Explained variance" in result.stdout
    assert "Warning: FVU" in result.stderr


@pytest.mark.slow
def test_discovered_groups_are_saved_reported_and_scored(msae):
    run = "scalar"  # `adaptive` may group the latents itself, and leave nothing to discover
    msae(f"train tiny --arch batchtopk --samples 200000 --batch-size 256 --out {run}")
    summary = json.loads(msae(f"discover {run} tiny --samples 20000 --out found --json").stdout)
    assert {f["group"] for f in summary["features"]} == set(ms.load_discovery("found").features)
    assert Path("found/report.html").exists()
    ungrouped, grouped = (
        json.loads(msae(f"eval {run} tiny {SCORING} --json {extra_options}").stdout)["summary"][
            "isolation"
        ]
        for extra_options in ("", "--groups found")
    )
    assert grouped > ungrouped + 0.2
    result = msae(f"discover {run} tiny --samples 5000 --out found", code=2)
    assert "holds a different discovery" in result.stderr


@pytest.mark.slow
def test_export_round_trip_preserves_reconstruction(msae, run):
    msae(f"export {run} --to saelens")
    x = ms.load_world("tiny", 3).sample(50).x
    assert torch.allclose(ms.load_sae("runs/run-saelens")(x), ms.load_sae(run)(x), atol=1e-4)


@pytest.mark.slow
def test_import_option_registers_user_architecture(msae, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_own_sae.py").write_text(
        "from manifold_sae.saes.topk import TopK\nclass Mine(TopK):\n    arch = 'my_own'\n"
    )
    assert (
        "import a user-defined architecture first"
        in msae("train tiny --arch my_own", code=2).stderr
    )
    try:
        msae("train tiny --import my_own_sae.py --arch my_own --samples 1024 --out run")
        assert "my_own" in msae(f"eval run tiny --import my_own_sae {SCORING}").stdout
    finally:
        ARCHITECTURES.pop("my_own", None)
        sys.modules.pop("my_own_sae", None)
