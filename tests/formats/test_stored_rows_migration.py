"""Results on stored rows, written with the partial digest and no split, are still recognized."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch.testing import assert_close

import manifold_sae as ms
from manifold_sae.pipelines.difficulty import study_difficulty
from manifold_sae.pipelines.scorecard import Scoring, save_evaluation
from manifold_sae.studies import engine
from manifold_sae.training import Trainer
from manifold_sae.worlds import open_source

ROWS = "stored/rows.npy"
SETTINGS = {"l0": 3, "samples": 4096, "progress": False}


@pytest.fixture(autouse=True)
def use_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "version-1", tmp_path / "examples"))


def read_record(path):
    return json.loads(Path("stored", path).read_bytes())


def resume_run(source=ROWS):
    return ms.train(source, "batchtopk", 8, 3, samples=6 * 1024, out="stored/run", progress=False)


def test_unfinished_run_resumes_on_all_rows():
    with pytest.raises(ms.UserError, match=r"source\.digest"):
        resume_run(np.load(ROWS) + 1)
    sae, expected = resume_run(), ms.load_sae("stored/finished_run")
    assert (sae.metadata["training_rows"], sae.metadata["validation_rows"]) == (400, 0)
    assert_close(sae.state_dict(), expected.state_dict(), atol=0.02, rtol=0.02)
    assert read_record("run/run.json")["source"] == open_source(ROWS).identity()
    assert_close(resume_run().state_dict(), sae.state_dict(), atol=0, rtol=0)


def test_scores_report_unfinished_run_and_in_sample_split():
    scores = ms.evaluate("stored/run", ROWS)
    assert (scores.training_progress, scores.rows["split"]) == (0.5, "in_sample")
    assert ms.evaluate("stored/finished_run", ROWS).training_progress is None


def test_bench_repeats_no_work(monkeypatch):
    monkeypatch.setattr(Trainer, "advance", pytest.fail)
    expected = read_record("bench/results.json")["saes"]
    for _ in range(2):  # before and after the migration of its records
        results = ms.bench(
            ROWS, ["topk"], out="stored/bench", width=8, test_samples=500, **SETTINGS
        )
        assert results["saes"] == expected


def test_evaluation_is_reused():
    expected = read_record("evaluation/scores.json")["scores"]
    sae, scoring = ms.load_sae("sae"), Scoring(samples=300)
    assert (
        save_evaluation("stored/evaluation", sae, open_source(ROWS), scoring)["scores"] == expected
    )


def test_study_repeats_no_run(monkeypatch):
    monkeypatch.setattr(engine, "run_locally", lambda *_: pytest.fail("a run was repeated"))
    findings = ms.study("stored/sweep.toml", out="stored/study", progress=False)
    assert (findings["runs"], findings["finished"], findings["failures"]) == (1, 1, [])


def test_difficulty_repeats_no_training(monkeypatch):
    monkeypatch.setattr(Trainer, "advance", pytest.fail)
    record = read_record("difficulty/findings.json")
    held_out = np.load("stored/held_out.npy")
    sentences = ["word " * (1 + row % 7) for row in range(120)]
    settings = SETTINGS | {"out": "stored/difficulty", "widths": [8], "seeds": [0]}
    for _ in range(2):
        (scores,) = study_difficulty(ROWS, held_out, sentences, **settings)["widths"]
        expected_fvu = record["widths"][0]["pooled(fvu)"]["value"]
        assert scores["pooled(fvu)"]["value"] == pytest.approx(expected_fvu, abs=1e-4)
