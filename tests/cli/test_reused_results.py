"""Stored results are reused only for identical inputs."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import manifold_sae as ms
from manifold_sae.core.files import write_document
from manifold_sae.manifolds.base import KINDS
from manifold_sae.saes.base import ARCHITECTURES
from manifold_sae.sources.migration import compute_partial_digest
from manifold_sae.studies import engine
from manifold_sae.studies.sweep import Sweep
from manifold_sae.studies.trial import Trial, read_result
from manifold_sae.worlds import open_source

pytestmark = pytest.mark.slow

USER_MODULE = """
import torch
import manifold_sae as ms
from manifold_sae.manifolds import Circle
from manifold_sae.ops import top_per_row

def get_k():
    return 4

class Mine(ms.LinearSAE):
    arch = "mine"

    def code(self, u):
        return self.preactivations(u, top_per_row(self.scores(u), self.b_enc, get_k()))

class Ring(Circle):
    kind: str = "ring"

    def plain_embed(self, points):
        return super().plain_embed(points) * 1.0
"""
BENCH = "--import mine --arch mine --samples 1024 --test-samples 300 --no-geometry"
SWEEP = {
    "worlds": ["tiny"],
    "archs": ["mine"],
    "seeds": [0],
    "settings": {"samples": 1024},
    "scoring": {"samples": 300},
}


@pytest.fixture
def write_module(msae, monkeypatch):
    """Write and import `mine.py` after one text replacement, as a new process would."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(engine, "run_locally", run_in_process)

    def write_and_import(old="", new=""):
        Path("mine.py").write_text(USER_MODULE.replace(old, new))
        sys.modules.pop("mine", None)
        __import__("mine")

    yield write_and_import
    for registry, name in ((sys.modules, "mine"), (ARCHITECTURES, "mine"), (KINDS, "ring")):
        registry.pop(name, None)


def run_in_process(jobs, _worker_count):
    for job in jobs:
        Trial.parse(job.trial).execute(job.directory, job.device)
        yield job, None


def update_json(path, remove=(), **changes):
    content = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({k: v for k, v in content.items() if k not in remove}))


def run_study(sweep=SWEEP, **options):
    """Return the measured L0 of each row of the study's table."""
    assert ms.study(sweep, out="study", progress=False, **options)["failures"] == []
    return pd.read_csv("study/runs.csv")["measured_l0"].round().tolist()


@pytest.fixture
def saelens_directory(msae):
    from sae_lens import TopKSAE, TopKSAEConfig

    sae = TopKSAE(TopKSAEConfig(d_in=48, d_sae=128, k=16))
    sae.save_model("exported")
    return "exported"


@pytest.mark.pitfall("changed SAE config")
@pytest.mark.parametrize("is_legacy", [False, True])
def test_eval_rejects_stored_scores_after_k_changes(msae, saelens_directory, is_legacy):
    command = f"eval {saelens_directory} tiny --samples 300 --no-geometry --json --out"
    assert json.loads(msae(f"{command} scores").stdout)["standard"]["l0"] == pytest.approx(16, 0.01)
    msae(f"{command} scores")
    if is_legacy:
        update_json("scores/evaluation.json", remove=["sae_fingerprint"])
    update_json("exported/cfg.json", k=2)
    assert "holds a different evaluation" in msae(f"{command} scores", 2).stderr
    assert json.loads(msae(f"{command} other").stdout)["standard"]["l0"] == pytest.approx(2, 0.01)
    update_json("exported/cfg.json", k=16)
    msae(f"{command} scores")


@pytest.mark.pitfall("changed SAE config")
def test_study_scores_a_supplied_sae_again_after_k_changes(write_module, saelens_directory):
    write_module()
    options = {"saes": {"theirs": saelens_directory}, "world": "tiny"}
    assert run_study(**options) == [4, 16]
    update_json("exported/cfg.json", k=2)
    assert run_study(**options) == [4, 2]


@pytest.mark.pitfall("edited architecture")
def test_bench_and_eval_refuse_results_of_an_edited_architecture(msae, write_module):
    write_module()
    evaluate = "eval bench/mine --import mine --samples 300 --no-geometry --out scores"
    for replacement in ("def get_k", "# A comment\ndef get_k"):
        write_module("def get_k", replacement)
        msae(f"bench tiny {BENCH} --out bench")
        msae(evaluate)
    write_module("return 4", "return 2")
    assert "architecture is" in msae(f"bench tiny {BENCH} --out bench", 2).stderr
    assert "sae_fingerprint is" in msae(evaluate, 2).stderr


@pytest.mark.pitfall("edited architecture")
def test_study_trains_an_edited_architecture_again(write_module):
    write_module()
    assert run_study() == [4]
    write_module("return 4", "return 2")
    assert run_study() == [2]
    write_module()
    assert run_study() == [4]
    assert len(list(Path("study/runs").iterdir())) == 2


def test_edited_manifold_gets_a_new_study_run(write_module):
    Path("world.toml").write_text('extends = "tiny"\n[[manifolds]]\nshape = {kind = "ring"}\n')
    sweep = SWEEP | {"worlds": ["world.toml"], "archs": ["topk"]}
    write_module()
    run_study(sweep)
    write_module("* 1.0", "* -1.0")
    run_study(sweep)
    assert len(list(Path("study/runs").iterdir())) == 2


def test_bench_refuses_results_of_an_edited_manifold(msae, write_module):
    Path("world.toml").write_text('extends = "tiny"\n[[manifolds]]\nshape = {kind = "ring"}\n')
    write_module()
    msae(f"bench world.toml {BENCH} --out bench")
    write_module("* 1.0", "* -1.0")
    assert "manifold_code is" in msae(f"bench world.toml {BENCH} --out bench", 2).stderr


def test_study_of_an_earlier_release_is_reused_until_its_code_changes(write_module, monkeypatch):
    np.save("x.npy", np.random.default_rng(0).normal(size=(1000, 16)))
    sweep = SWEEP | {"worlds": ["x.npy"]}
    write_module()
    (entry,) = Sweep.parse(sweep).list_entries()
    data = entry.trial.data
    origin = data.origin.replace(checksum=compute_partial_digest(open_source("x.npy")))
    earlier = entry.trial.replace(data=data.replace(origin=origin), code=None)
    earlier.execute(earlier.get_directory(Path("study")), "cpu")
    assert (
        read_result(earlier.get_directory(Path("study")))["scores"]["samples"] == 100
    )  # the last tenth
    update_json(earlier.get_directory(Path("study")) / "run.json", remove=["architecture"])
    write_document(Path("study/study.json"), "study", {"name": "sweep", "scale": None})

    with monkeypatch.context() as patch:
        patch.setattr(engine, "run_locally", lambda *_: pytest.fail("a run was repeated"))
        assert run_study(sweep) == [4]
    write_module("return 4", "return 2")
    assert run_study(sweep) == [2]
