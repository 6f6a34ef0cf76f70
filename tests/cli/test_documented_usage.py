"""Tests of the defaults and settings that the manual documents."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import manifold_sae as ms
from manifold_sae.ops import top_per_row
from manifold_sae.saes.base import ARCHITECTURES
from manifold_sae.training import run as training_run

TRAIN_OPTIONS = "--arch topk --samples 2048 --batch-size 256"


@pytest.mark.pitfall("default source")
@pytest.mark.slow
def test_eval_defaults_to_the_preset_and_seed_of_the_run(msae):
    msae(f"train linear {TRAIN_OPTIONS} --world-seed 3 --out run")
    options = "--samples 2000 --no-geometry --json"
    scores = json.loads(msae(f"eval run {options}").stdout)
    assert scores == json.loads(msae(f"eval run linear --world-seed 3 {options}").stdout)
    assert scores["manifolds"] == []
    msae("discover run --samples 500 --out found")
    assert json.loads(Path("found/summary.json").read_text())["source"] == "linear"


@pytest.mark.pitfall("default source")
@pytest.mark.parametrize("command", ["eval", "discover"])
def test_source_is_required_unless_the_run_used_a_preset(msae, command):
    np.save("x.npy", np.random.default_rng(0).normal(size=(300, 8)))
    Path("world.toml").write_text('extends = "tiny"\nname = "tiny"\nnoise = 0.5\n')
    msae(f"train x.npy {TRAIN_OPTIONS} --out stored")
    msae(f"train world.toml {TRAIN_OPTIONS} --out custom")
    ms.load_sae("custom").save("saved")
    for name, reason in {"stored": "300 stored rows", "custom": "custom", "saved": "run"}.items():
        message = msae(f"{command} {name}", 2).stderr
        assert message.startswith(f"Error: SOURCE is required: {name} ")
        assert reason in message.split(name, 1)[1]


@pytest.mark.pitfall("set checkpoint_seconds")
def test_checkpoint_seconds_is_settable_and_excluded_from_run_identity(msae, monkeypatch):
    steps = []
    monkeypatch.setattr(
        training_run, "_write_checkpoint", lambda trainer, _: steps.append(trainer.step)
    )
    msae(f"train tiny {TRAIN_OPTIONS} --set checkpoint_seconds=0 --out run")
    assert steps == list(range(1, 9))
    msae(f"train tiny {TRAIN_OPTIONS} --set checkpoint_seconds=10 --out run")
    assert "checkpoint_seconds" in msae("train tiny --set checkpoint_seconds=soon", 2).stderr


def get_pair_labels(sae):
    return torch.arange(sae.width) // 2


@pytest.mark.pitfall("override groups")
@pytest.mark.parametrize(
    "override", [property(get_pair_labels), get_pair_labels, [0, 0, 1, 1, 2, 2, 3, 3]]
)
def test_groups_can_be_overridden(tmp_path, monkeypatch, override):
    monkeypatch.setitem(ARCHITECTURES, "pairs", None)  # so that the class is unregistered after

    class Pairs(ms.LinearSAE):
        arch = "pairs"
        groups = override

        def code(self, u):
            return self.preactivations(u, top_per_row(self.scores(u), self.b_enc, int(self.l0)))

    ms.train("tiny", Pairs, 8, 2, samples=2048, batch_size=256, out=tmp_path, progress=False)
    sae = ms.load_sae(tmp_path)
    assert sae.groups.tolist() == sae.state_dict()["groups"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    codes = sae.encode(ms.load_world("tiny").sample(16).x)
    expected = codes.to_dense()[:, 2:4] @ sae.W_dec[2:4]
    torch.testing.assert_close(sae.decode_group(codes, 1), expected)
    assert ms.evaluate(sae, "tiny", samples=500, geometry=False).standard["l0"] == 2
