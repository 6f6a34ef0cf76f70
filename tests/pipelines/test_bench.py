import shutil

import numpy as np
import pytest
import torch

import manifold_sae as ms
from manifold_sae.core.files import read_document, write_document
from manifold_sae.core.tensors import read_tensors
from manifold_sae.pipelines.bench import rank_runs
from manifold_sae.report.contents import read_comparison
from manifold_sae.sources import ArraySource
from manifold_sae.sources.splits import split_rows

pytestmark = pytest.mark.slow

FAST_SETTINGS = {"samples": 4096, "test_samples": 2000, "geometry": False, "progress": False}


@pytest.fixture(scope="module")
def bench_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bench")
    return directory, ms.bench("tiny", ["topk"], out=directory, **FAST_SETTINGS)


def read_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("[!.]*")}


def test_bench_results_match_train_and_evaluate(bench_output):
    directory, results = bench_output
    sae = ms.train("tiny", "topk", samples=4096, progress=False)
    assert torch.equal(ms.load_sae(directory / "topk").W_dec, sae.W_dec)
    scores = ms.evaluate(sae, "tiny", 2000, geometry=False)
    assert results["saes"]["topk"]["scores"]["summary"] == scores.summary
    assert results["saes"]["oracle"]["scores"]["summary"]["recovery"] > 0.95
    assert read_document(directory / "results.json", "results") == results


def test_null_model_has_width_and_l0_of_first_run(bench_output):
    null, trained = (bench_output[1]["saes"][name] for name in ("frozen-random", "topk"))
    assert (null["spec"]["width"], null["trained_on"]) == (trained["spec"]["width"], 0)
    assert null["scores"]["standard"]["l0"] == pytest.approx(trained["spec"]["l0"], rel=0.05)
    assert null["scores"]["summary"]["recovery"] < 0.05
    assert null["scores"]["warnings"] == []


def test_ranking_uses_label_free_scores_and_omits_controls():
    def build_scorecard(own, recovery, isolation):
        label_free = {"recovery_label_free": recovery, "isolation_label_free": isolation}
        return {"scores": {"summary": {"recovery": own} | label_free}}

    scorecards = {
        "grouped": build_scorecard(0.6, 0.6, 0.7),
        "tied": build_scorecard(0.6, 0.6, 0.8),
        "scalar": build_scorecard(0.1, 0.8, 0.8),
        "earlier": {"scores": {"summary": {"recovery": 0.9}}},
        "frozen-random": build_scorecard(1, 1, 1),
        "oracle": build_scorecard(1, 1, 1),
    }
    assert rank_runs(scorecards) == ["scalar", "tied", "grouped"]


def remove_discovered_scores(scorecard):
    scores = scorecard["scores"]
    for entry in scores["manifolds"]:
        del entry["discovered"]
    suffixes = ("_discovered", "_label_free")
    scores["summary"] = {k: v for k, v in scores["summary"].items() if not k.endswith(suffixes)}


@pytest.mark.parametrize("is_loadable", [True, False])
def test_resumed_bench_rescores_earlier_run_or_leaves_it_unranked(
    bench_output, tmp_path, is_loadable
):
    directory = shutil.copytree(bench_output[0], tmp_path / "bench")
    earlier = shutil.copytree(directory / "topk", directory / "earlier")
    results = read_document(directory / "results.json", "results")
    scorecard = read_document(earlier / "scores.json", "scores")
    remove_discovered_scores(scorecard)
    write_document(earlier / "scores.json", "scores", scorecard)
    results["saes"]["earlier"] = scorecard
    write_document(directory / "results.json", "results", results)
    if not is_loadable:
        run = read_document(earlier / "run.json", "run")
        write_document(earlier / "run.json", "run", run | {"sae": run["sae"] | {"arch": "mine"}})

    results = ms.bench("tiny", ["topk"], out=directory, **FAST_SETTINGS)
    assert ("earlier" in results["ranking"]) == is_loadable
    assert (results["saes"]["earlier"] == results["saes"]["topk"]) == is_loadable
    warnings = read_comparison(directory).warnings
    assert any(text.startswith("earlier: not ranked") for text in warnings) != is_loadable


def test_oracle_clouds_match_true_clouds(bench_output):
    views = read_tensors(bench_output[0] / "oracle" / "views.safetensors")
    for index in range(3):
        truth, decoded = (views[f"manifolds/{index}/{part}/cloud"] for part in ("truth", "own"))
        assert truth.std(0).max() > 0.3
        assert (truth - decoded).norm(dim=1).median() < 0.05


def test_second_call_adds_runs_without_repeating_finished_ones(bench_output):
    directory, _ = bench_output
    before = read_mtimes(directory / "topk")
    ms.bench("tiny", ["topk"], out=directory, **FAST_SETTINGS)
    results = ms.bench(
        "tiny", {"pairs": {"arch": "grouped", "sizes": [2]}}, out=directory, **FAST_SETTINGS
    )
    assert read_mtimes(directory / "topk") == before
    assert set(results["saes"]) == {"topk", "pairs", "frozen-random", "oracle"}
    assert set(results["ranking"]) == {"topk", "pairs"}
    assert results["saes"]["pairs"]["spec"]["options"]["sizes"] == [2]


@pytest.mark.parametrize(
    ("source", "change"),
    [("linear", {}), ("tiny", {"test_samples": 500}), ("tiny", {"seed": 1})],
)
def test_different_job_is_rejected_without_modifying_directory(bench_output, source, change):
    directory, _ = bench_output
    before = read_mtimes(directory)
    with pytest.raises(ms.UserError, match="holds a different"):
        ms.bench(source, ["topk"], out=directory, **FAST_SETTINGS | change)
    assert read_mtimes(directory) == before


@pytest.mark.parametrize(
    ("archs", "message"),
    [
        (["topk", "gruped"], "did you mean 'grouped'"),
        ({"topk": {}, "grouped": {"size": 2}}, "did you mean 'sizes'"),
        ({"../up": {"arch": "topk"}}, "invalid run name"),
        ({"oracle": {"arch": "topk"}}, "invalid run name"),
        ({"frozen-random": {"arch": "topk"}}, "reserved names"),
        ([], "at least one"),
    ],
)
def test_invalid_run_fails_before_any_training(tmp_path, archs, message):
    with pytest.raises(ms.UserError, match=message):
        ms.bench("tiny", archs, out=tmp_path / "out", **FAST_SETTINGS)
    assert not (tmp_path / "out").exists()


def test_bench_scores_stored_rows_on_validation_split(tmp_path):
    x = np.random.default_rng(0).standard_normal((1000, 8), dtype=np.float32)
    results = ms.bench(x, ["topk"], out=tmp_path, width=8, **FAST_SETTINGS)
    sae, scores = ms.load_sae(tmp_path / "topk"), results["saes"]["topk"]["scores"]
    assert list(results["saes"]) == ["topk"]
    validation = x[split_rows(ArraySource.from_data(x)).validation_indices]
    assert (scores["rows"]["split"], scores["samples"]) == ("validation", len(validation))
    assert sae.metadata["training_rows"] == 1000 - len(validation)
    assert scores["standard"]["fvu"] == pytest.approx(ms.evaluate(sae, validation).standard["fvu"])
    assert scores["standard"]["mcc"] is None
    report = ms.write_report(tmp_path).read_text("utf-8")
    assert '<th scope="row">Split</th><td>validation</td>' in report
    assert '<th scope="row">Outlier rows excluded</th><td>0</td>' in report
