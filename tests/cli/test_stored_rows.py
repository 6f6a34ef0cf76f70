"""Scores on stored rows use held-out, outlier-free and current data, or are labeled otherwise."""

import json
import signal

import numpy as np
import pandas as pd
import pytest
import torch

import manifold_sae as ms
from manifold_sae.pipelines.difficulty import study_difficulty
from manifold_sae.saes.base import ARCHITECTURES
from manifold_sae.saes.topk import TopK

pytestmark = pytest.mark.slow

FAST = {"samples": 30_000, "batch_size": 256, "progress": False}
FAST_OPTIONS = "--samples 30000 --batch-size 256"


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def get_cell(output, label):
    (line,) = (line for line in output.splitlines() if line.strip().startswith(label))
    return line.split()[-1]


@pytest.mark.pitfall("outlier rows")
def test_outlier_rows_are_excluded_and_counted(msae):
    world = ms.load_world("tiny")
    clean, fresh = world.sample(6000).x, world.sample(4000, seed=1).x
    x, outliers = clean.clone(), clean.norm(dim=1).argsort()[3000:3005].sort().values
    x[outliers] *= 100
    np.save("x.npy", x.numpy())
    trained = msae(f"train x.npy --arch batchtopk --width 64 --l0 4 {FAST_OPTIONS} --out run")
    assert get_cell(trained.stdout, "Outlier rows excluded") == "5."

    settings = {"arch": "batchtopk", "width": 64, "l0": 4} | FAST
    expected_fvu = ms.evaluate(ms.train(clean, **settings), fresh).standard["fvu"]
    assert ms.evaluate("run", fresh).standard["fvu"] == pytest.approx(expected_fvu, abs=0.02)
    unfiltered = ms.train(x, exclude_outliers=False, **settings)
    assert ms.evaluate(unfiltered, fresh).standard["fvu"] > expected_fvu + 0.05
    assert ms.evaluate(unfiltered, x).rows["outlier_rows"] == 0

    oracle = world.oracle_sae()
    scores = ms.evaluate(oracle, x)
    expected = ms.evaluate(oracle, np.delete(clean.numpy(), outliers, 0))
    assert scores.standard["fvu"] == pytest.approx(expected.standard["fvu"], rel=1e-4)
    assert (scores.samples, scores.rows["outlier_rows"]) == (5995, 5)
    assert get_cell(msae("eval run x.npy").stdout, "Outlier rows excluded") == "5"

    discovery = ms.discover(oracle, x)
    assert (discovery.samples, discovery.to_dict()["outlier_rows"]) == (5995, 5)
    assert not any(np.isin(outliers, each.rows).any() for each in discovery.features.values())

    result = ms.decompose(oracle, x)
    assert result.rows.index[result.rows["row_status"] == "outlier"].tolist() == outliers.tolist()
    assert (len(result.rows), result.summary["selection"]["outlier_rows"]) == (6000, 5)
    assert result.summary["fvu"]["data_mean"] == pytest.approx(expected.standard["fvu"], rel=1e-3)
    assert not np.isin(outliers, result.atoms["top_rows"].sum()).any()


@pytest.mark.pitfall("changed data")
def test_change_to_every_second_row_of_a_large_file_is_refused(msae):
    x = np.lib.format.open_memmap("x.npy", "w+", "f2", (132_000, 512))  # 135 MB
    x[:4000] = make_noise(4000, 512)
    commands = [
        "train x.npy --arch topk --width 8 --l0 2 --samples 1024 --out run",
        "eval run x.npy --samples 1000 --out scores",
    ]
    for command in commands:
        msae(command)
    x[1:4000:2] = make_noise(2000, 512, seed=1)
    for command in commands:
        assert "source.digest" in msae(command, 2).stderr


@pytest.mark.pitfall("in-sample scores")
def test_eval_on_the_training_file_scores_the_validation_rows(msae):
    x = make_noise(500, 64)
    np.save("x.npy", x)
    torch.save(torch.tensor(x).double(), "copy.pt")
    output = msae("train x.npy --arch batchtopk --samples 100000 --batch-size 256 --out run").stdout
    metadata = ms.load_sae("run").metadata
    assert f"Training FVU {metadata['training_fvu']:.4f}, of 400 rows (in-sample)" in output
    assert f"Validation FVU {metadata['validation_fvu']:.4f}, of 100 rows" in output

    held_out_fvu = ms.evaluate("run", make_noise(5000, 64, seed=1)).standard["fvu"]
    assert metadata["training_fvu"] < held_out_fvu - 0.3
    msae("export run --out exported")
    for arguments in ("run x.npy", "run copy.pt", "exported x.npy"):
        scores = json.loads(msae(f"eval {arguments} --json").stdout)
        assert (scores["rows"]["split"], scores["samples"]) == ("validation", 100)
        assert scores["standard"]["fvu"] == pytest.approx(held_out_fvu, abs=0.03)
        assert scores["standard"]["fvu"] == pytest.approx(metadata["validation_fvu"], abs=1e-4)


def test_scores_without_validation_rows_are_labeled_in_sample(msae):
    np.save("x.npy", make_noise(200, 8))
    output = msae("train x.npy --arch topk --samples 2048 --set validation_fraction=0 --out run")
    assert "validation FVU is not measured" in output.stdout
    assert get_cell(msae("eval run x.npy").stdout, "Split") == "in-sample"
    summary = json.loads(msae("decompose run x.npy --out rows --json").stdout)
    assert summary["selection"]["split"] == "in_sample"
    assert "These figures are in-sample: 100% of the rows" in summary["warnings"][0]


@pytest.mark.pitfall("in-sample correlation")
def test_decompose_of_the_training_rows_has_the_held_out_correlation():
    rng = np.random.default_rng(0)
    topics, rates = rng.normal(size=(300, 96)), 1 / np.arange(1, 301)
    rows = topics[rng.choice(300, 2000, p=rates / rates.sum())] + 0.6 * rng.normal(size=(2000, 96))
    x, fresh = np.split(rows / np.linalg.norm(rows, axis=1, keepdims=True), 2)
    sae = ms.train(x, "topk", 512, 8, samples=60_000, batch_size=256, progress=False)
    result, name = ms.decompose(sae, x), "pearson(cosine, density)"
    held_out = ms.decompose(sae, fresh).measures[name]
    assert held_out > 0.5
    assert result.measures[name] == pytest.approx(held_out, abs=0.1)
    assert result.rows["row_status"].value_counts().to_dict() == {"training": 800, "scored": 200}
    in_sample = result.rows[result.rows["row_status"] == "training"]
    assert in_sample["cosine"].corr(in_sample["density"]) < 0


@pytest.mark.pitfall("held-out l0")
@pytest.mark.parametrize("arch", ["batchtopk", "adaptive"])
def test_l0_matches_target_on_new_rows_after_training_on_1000_rows(arch):
    world = ms.load_world("quick")
    sae = ms.train(world.sample(1000).x, arch, l0=32, **FAST)
    assert sae.encode(world.sample(4000, seed=1).x).l0 == pytest.approx(32, rel=0.08)


@pytest.mark.pitfall("unfinished run")
def test_eval_and_export_report_progress_of_unfinished_run(msae, interruptible):
    def raise_sigint(trainer, _):
        if trainer.step == 2:
            signal.raise_signal(signal.SIGINT)

    settings = {"samples": 6400, "batch_size": 64, "out": "run", "progress": False}
    with pytest.raises(KeyboardInterrupt):
        ms.train("tiny", "topk", observer=raise_sigint, **settings)
    scoring = "tiny --samples 500 --no-geometry"
    assert get_cell(msae(f"eval run {scoring}").stdout, "Unfinished run") == "2%"
    assert "stopped at 2% (128 of 6,400 samples)" in msae("export run --out exported").stdout
    assert json.loads(msae(f"eval exported {scoring} --json").stdout)["training_progress"] == 0.02
    ms.train("tiny", "topk", **settings)
    assert "nfinished" not in msae(f"eval run {scoring}").output


def test_edited_architecture_does_not_resume_the_old_run(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "edited", None)

    def train_edited(factor):
        class Edited(TopK):
            arch = "edited"

            def code(self, u):
                return super().code(factor * u)

        return ms.train("tiny", Edited, samples=1024, out=tmp_path, progress=False)

    assert torch.equal(train_edited(1).W_dec, train_edited(1).W_dec)
    with pytest.raises(ms.UserError, match=r"different run \(architecture"):
        train_edited(2)


def test_difficulty_excludes_held_out_rows_from_training(tmp_path):
    x = make_noise(500, 8)
    table = pd.DataFrame({"text": ["word " * (1 + row % 9) for row in range(150)]})
    settings = {"widths": [16], "seeds": [0], "l0": 2, "samples": 2048, "progress": False}
    findings = study_difficulty(x[:400], x[350:], table, out=tmp_path / "study", **settings)
    assert "and were excluded from it: 50." in findings["warnings"][0]
    metadata = ms.load_sae(tmp_path / "study" / "width-16-seed-0").metadata
    assert (metadata["training_rows"], metadata["validation_rows"]) == (350, 0)
    findings = study_difficulty(x[350:], x[350:], table, out=tmp_path / "same", **settings)
    metadata = ms.load_sae(tmp_path / "same" / "width-16-seed-0").metadata
    assert (findings["rows"], metadata["training_rows"]) == (30, 120)
    fvu = findings["widths"][0]["pooled(fvu)"]["value"]
    assert fvu == pytest.approx(metadata["validation_fvu"], abs=1e-4)
