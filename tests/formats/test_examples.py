"""Files of earlier format versions load, and files of a newer version are rejected."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import manifold_sae as ms
from manifold_sae.sources import Shards
from manifold_sae.studies import engine, workers
from manifold_sae.training import Trainer, read_metrics

EXAMPLES = Path(__file__).parent / "version-1"
SAES = ["sae", *sorted(f"architectures/{p.name}" for p in EXAMPLES.glob("architectures/*/"))]
BENCH = {"width": 8, "l0": 3, "samples": 4096, "test_samples": 500, "progress": False}


@pytest.fixture(autouse=True)
def use_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "examples"))


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}


def test_stored_world_loads_and_samples():
    world = ms.load_world("world")
    assert (world.name, world.d, world.distribution.parents.tolist()) == (
        "example",
        8,
        [-1, 0, 0, -1],
    )
    (circle,) = world.sample(4000).manifolds
    assert len(circle.points.unique()) == 7
    assert len(circle.rows) / 4000 == pytest.approx(0.3, abs=0.03)
    assert_close(world.sample(16).x, load_file("architectures/topk_outputs.safetensors")["x"])


@pytest.mark.parametrize("name", SAES)
def test_stored_sae_reproduces_its_outputs(name):
    sae, outputs = ms.load_sae(name), load_file(f"{name}_outputs.safetensors")
    assert torch.equal(sae.groups, load_file(f"{name}/sae.safetensors")["groups"])
    assert outputs["codes"].any()
    assert_close(sae.encode(outputs["x"]).to_dense(), outputs["codes"], atol=1e-4, rtol=1e-4)
    assert_close(sae(outputs["x"]), outputs["decoded"], atol=1e-4, rtol=1e-4)


def test_stored_unwhitened_adaptive_sae_keeps_its_tensors_and_spec():
    sae = ms.load_sae("architectures/adaptive")
    sae.save("copy")
    stored = load_file("architectures/adaptive/sae.safetensors")
    assert_close(load_file("copy/sae.safetensors"), stored, atol=0, rtol=0)
    assert (
        read_json("copy/sae.json")["spec"] == read_json("architectures/adaptive/sae.json")["spec"]
    )


def test_load_sae_rejects_weights_that_mismatch_the_spec():
    shutil.copy("run/sae.safetensors", "sae")
    with pytest.raises(ms.UserError, match=r"the weights do not fit sae\.json"):
        ms.load_sae("sae")


@pytest.mark.parametrize("name", ["run", "adaptive_run"])
def test_stored_run_resumes(name):
    before, record = read_metrics(name), read_json(f"{name}/run.json")
    assert ms.load_sae(name).metadata["samples"] == 3 * 1024
    shape = [record["sae"][key] for key in ("arch", "width", "l0")]
    sae = ms.train("world", *shape, out=name, progress=False, **record["training"])
    assert sae.metadata["samples"] == 6 * 1024
    *start, last = read_metrics(name)
    assert start[:3] == before
    assert last["fvu"] < before[-1]["fvu"]


@pytest.mark.network
def test_stored_activations_load_without_recollection():
    shards, before = Shards("activations"), read_files("activations")
    assert shards.read_texts("text") == [",", " naïve", "ly", ".", " Tuesday", "."]
    assert shards.read_numbers("document").tolist() == [0, 0, 0, 0, 1, 1]
    x = load_file("activations/shard-00000.safetensors")["x"]
    assert torch.equal(shards.take(torch.arange(6)), x)
    text = Path("text.txt").read_text(encoding="utf-8").splitlines()
    ms.collect(text, "openai-community/gpt2", 7, out="activations", progress=False)
    assert read_files("activations") == before


@pytest.mark.network
def test_stored_embeddings_load_without_recomputation():
    embeddings, before = ms.Embeddings("embeddings"), read_files("embeddings")
    assert embeddings.table["text"].tolist() == ["The cat sat.", "Bonjour, 東京.", "A dog ran."]
    assert embeddings.table["id"].tolist() == ["007", "009", "010"]
    assert (embeddings.table.index.tolist(), embeddings.skipped, embeddings.cut) == (
        [0, 2, 3],
        1,
        0,
    )
    assert_close(embeddings.x.norm(dim=1), torch.ones(3))
    ms.embed("table.csv", out="embeddings", progress=False)
    assert read_files("embeddings") == before


def test_stored_bench_repeats_no_training(monkeypatch):
    monkeypatch.setattr(Trainer, "advance", pytest.fail)
    before = read_json("bench/results.json")
    after = ms.bench("world", ["topk"], out="bench", **BENCH)
    assert after["ranking"] == ["topk"]  # which needs the scores of its discovered groups
    for name, scorecard in before["saes"].items():
        expected, summary = (s["scores"]["summary"] for s in (scorecard, after["saes"][name]))
        assert after["saes"][name]["spec"] == scorecard["spec"]
        for key in ("recovery", "isolation", "isolation_best_grouping"):
            assert summary[key] == pytest.approx(expected[key], abs=1e-4)


def test_stored_study_gains_discovered_scores_without_training(monkeypatch, set_threads):
    monkeypatch.setattr(
        engine, "run_locally", lambda jobs, _: ((j, workers.run_job(j)) for j in jobs)
    )
    monkeypatch.setattr(Trainer, "advance", lambda _: pytest.fail("a run was trained again"))
    before = read_files("study/runs")
    findings = ms.study("sweep.toml", out="study", progress=False)
    assert (findings["runs"], findings["finished"], findings["failures"]) == (2, 2, [])
    after = read_files("study/runs")
    assert {path.name for path in after if after[path] != before.get(path)} == {"result.json"}
    for path in Path("study/runs").glob("*/result.json"):
        old, new = (json.loads(files[path])["scores"]["summary"] for files in (before, after))
        for score in ("recovery", "isolation", "recovery_best_grouping"):
            assert new[score] == pytest.approx(old[score], abs=1e-4)
        assert new["recovery_label_free"] == max(new["recovery"], new["recovery_discovered"])
    monkeypatch.setattr(engine, "run_locally", lambda *_: pytest.fail("a run was repeated"))
    assert ms.study("sweep.toml", out="study", progress=False) == findings


def test_stored_discovery_computes_coordinates_of_new_rows():
    discovery, x = (
        ms.load_discovery("discovery", ms.load_sae("sae")),
        ms.load_world("world").sample(9).x,
    )
    records = read_json("discovery/summary.json")["features"]
    assert records
    for record in records:
        feature = discovery.features[record["group"]]
        assert feature.rate == record["rate"]
        assert len(feature.coordinates(x)) == 9


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("run", "topk"),
        ("bench", "oracle"),
        ("evaluation", "grouped"),
        ("discovery", "group 1"),
        ("decomposition", "Sentence 11."),
        ("study", "grouped"),
    ],
)
def test_stored_results_render_a_report(name, expected_text):
    assert expected_text in ms.write_report(name).read_text(encoding="utf-8")


def run_bench():
    ms.bench("world", ["topk"], out="bench", **BENCH)


def run_study():
    ms.study("sweep.toml", out="study", progress=False)


def run_decompose():
    ms.decompose("sae", torch.eye(8), out="decomposition")


def create_report_writer(name):
    return lambda: ms.write_report(name)


READERS = {
    "world/world.json": lambda: ms.load_world("world"),
    "sae/sae.json": lambda: ms.load_sae("sae"),
    "run/run.json": lambda: ms.train("tiny", out="run"),
    "activations/activations.json": lambda: ms.train("activations"),
    "activations/manifest.json": lambda: ms.train("activations"),
    "embeddings/activations.json": lambda: ms.Embeddings("embeddings"),
    "bench/bench.json": run_bench,
    "bench/results.json": create_report_writer("bench"),
    "bench/topk/scores.json": run_bench,
    "evaluation/scores.json": create_report_writer("evaluation"),
    "discovery/discovery.json": lambda: ms.load_discovery("discovery"),
    "discovery/features.json": lambda: ms.load_discovery("discovery"),
    "discovery/summary.json": create_report_writer("discovery"),
    "discovery/pictures.json": create_report_writer("discovery"),
    "decomposition/decomposition.json": run_decompose,
    "decomposition/summary.json": create_report_writer("decomposition"),
    "study/study.json": run_study,
    "study/findings.json": create_report_writer("study"),
    "study/runs/topk-*/result.json": run_study,
}


@pytest.mark.parametrize("pattern", READERS)
def test_newer_format_version_is_rejected_without_modifying_files(pattern):
    (path,) = Path().glob(pattern)
    path.write_text(json.dumps(read_json(path) | {"version": 99}))
    before = read_files(".")
    with pytest.raises(ms.UserError, match=rf"{path.name} has format version 99.*upgrade"):
        READERS[pattern]()
    assert read_files(".") == before
