"""Tests of sweeps and the leaderboard on planted worlds, and of ranking by label-free recovery."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import manifold_sae as ms
from manifold_sae.studies.catalogue.registry import PLANTED_STUDIES, STUDIES
from manifold_sae.studies.design import PlantedInputs, build_sweep_design
from manifold_sae.studies.summary import StudyResults
from manifold_sae.studies.sweep import Sweep
from manifold_sae.training import Trainer

PLANTING = {"name": "ring", "manifolds": [{"shape": "circle", "rate": 0.2, "magnitude": 1.5}]}
SWEEP = {
    "archs": ["topk"],
    "seeds": [1],
    "settings": {"samples": 8192, "batch_size": 256, "width": 16, "l0": 2},
    "scoring": {"samples": 1000},
}


def run_study(out, **fields):
    return ms.study(SWEEP | fields, out=out, progress=False)


@pytest.mark.slow
def test_planted_run_matches_plant_train_and_evaluate(in_process, background, tmp_path):
    archs = ["frozen-random", "topk", "oracle"]
    findings = run_study(tmp_path, worlds=[str(background)], plant=PLANTING, archs=archs)
    world = ms.plant(background, PLANTING, seed=1)
    sae = ms.train(world, "topk", seed=1, progress=False, **SWEEP["settings"])
    expected = ms.evaluate(sae, world, 1000, geometry=False).summary
    runs = pd.read_csv(tmp_path / "runs.csv").set_index("arch")
    for score in ("isolation", "isolation_discovered", "isolation_best_grouping"):
        assert runs.loc["topk", score] == pytest.approx(expected[score], abs=1e-9)
    assert runs.loc["oracle", "recovery_label_free"] > 0.9
    assert runs.loc["frozen-random", "recovery_label_free"] < 0.05
    assert findings["sections"][0]["rows"][0]["arch"] == "oracle"
    manifolds = pd.read_csv(tmp_path / "manifolds.csv").set_index("arch")
    assert manifolds["recovery_discovered"].equals(runs["recovery_discovered"])
    written = sum(path.stat().st_size for path in tmp_path.rglob("*"))
    assert written < background.stat().st_size / 5

    supplied = {"mine": tmp_path / "runs" / runs.loc["topk", "run"]}
    sweep = SWEEP | {"worlds": [str(background)], "plant": PLANTING}
    assert ms.study(sweep, out=tmp_path, saes=supplied, dry_run=True)["to_do"] == 1
    with pytest.raises(ms.UserError, match="none of the study's worlds"):
        ms.study(sweep | {"world_seed": 2}, out=tmp_path, saes=supplied, dry_run=True)


def test_grid_varies_the_planting(background, tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "rare"\nscalars.count = 2\n')
    grid = {"plant.manifolds.magnitude": [0.25, 0.75], "plant": ["faint", "mine.toml"]}
    sweep = Sweep.parse({"worlds": {"x": str(background)}, "seeds": [3, 4], "grid": grid})
    entries = sweep.list_entries(tmp_path)
    assert len({entry.trial.key for entry in entries}) == 8
    assert entries[-1].title == (
        "world x, plant.manifolds.magnitude 0.75, plant mine.toml, arch adaptive, seed 4"
    )
    data = entries[-1].trial.data
    assert {manifold.magnitude for manifold in data.planting.manifolds} == {0.75}
    assert (data.planting.scalars.count, data.seed, data.open().seed) == (2, 4, 4)


def test_plant_leaves_the_worlds_of_a_sweep_unchanged(background):
    (alone,) = Sweep.parse(SWEEP | {"worlds": ["tiny"]}).list_entries()
    fields = {"worlds": ["tiny", str(background)], "plant": "strong"}
    synthetic, planted = Sweep.parse(SWEEP | fields).list_entries()
    assert synthetic.trial.key == alone.trial.key
    assert planted.trial.data.planting.name == "strong"


@pytest.mark.parametrize(
    ("rows", "fields", "message"),
    [
        (np.ones((500, 16)), {"plant": "strong"}, "constant"),
        (np.eye(16), {"plant": "strong"}, "has 16 rows"),
        (np.eye(16), {"plant": "strnog"}, "did you mean 'strong'"),
        (np.eye(16), {"grid": {"plant.scalars.count": [1]}}, "`plant` is not set"),
        (np.eye(16), {"grid": {"plant": [3]}}, "expected a preset"),
        (np.eye(16), {"plant": "rare", "grid": {"plant": ["faint"]}}, "both set"),
        (None, {"plant": "strong"}, "only worlds: tiny"),
        (None, {"grid": {"plant": ["strong"]}}, "'tiny' is a world"),
    ],
)
def test_invalid_planting_fails_before_any_run(tmp_path, rows, fields, message):
    if rows is not None:
        np.save(tmp_path / "x.npy", rows)
    worlds = ["tiny" if rows is None else str(tmp_path / "x.npy")]
    with pytest.raises(ms.UserError, match=message):
        run_study(tmp_path / "out", worlds=worlds, **fields)
    assert not (tmp_path / "out").exists()


def test_saved_worlds_of_different_seeds_get_different_runs(background, tmp_path):
    for seed in (0, 1):
        ms.plant(background, PLANTING, seed).save(tmp_path / f"planted-{seed}")
        ms.load_world("tiny", seed).save(tmp_path / f"tiny-{seed}")
    entries = Sweep.parse(SWEEP | {"worlds": [*map(str, tmp_path.iterdir())]}).list_entries()
    assert len({entry.trial.key for entry in entries}) == 4


@pytest.mark.slow
def test_run_on_a_saved_world_is_reused_under_its_earlier_key(tmp_path):
    ms.load_world("tiny", 5).save(tmp_path / "world")
    sweep = SWEEP | {"worlds": [str(tmp_path / "world")], "scoring": {"samples": 200}}
    trial = Sweep.parse(sweep).list_entries()[0].trial
    earlier = trial.replace(data=trial.data.replace(seed=0))
    earlier.execute(earlier.get_directory(tmp_path / "out"), "cpu")
    assert ms.study(sweep, out=tmp_path / "out", dry_run=True)["to_do"] == 0
    ms.load_world("tiny", 6).save(tmp_path / "other")
    other = sweep | {"worlds": [str(tmp_path / "other")]}
    assert ms.study(other, out=tmp_path / "out", dry_run=True)["to_do"] == 1


@pytest.mark.slow
def test_run_without_discovered_scores_is_scored_again(in_process, tmp_path, monkeypatch):
    fields = {"worlds": ["tiny"], "seeds": [0, 1]}
    first = run_study(tmp_path, **fields, scoring={"samples": 1000, "discover": False})
    assert "recovery_label_free" not in first["sections"][0]["scores"]
    before = pd.read_csv(tmp_path / "runs.csv")
    monkeypatch.setattr(Trainer, "advance", lambda _: pytest.fail("a run was trained again"))
    partial = ms.study(SWEEP | fields, out=tmp_path, shard="0/2", progress=False)
    assert sum("discovered groups are missing" in text for text in partial["warnings"]) == 1
    assert run_study(tmp_path, **fields)["warnings"] == first["warnings"]
    after = pd.read_csv(tmp_path / "runs.csv")
    assert after["recovery_discovered"].notna().all()
    assert after[["run", "recovery", "fvu"]].equals(before[["run", "recovery", "fvu"]])
    results = [json.loads(path.read_bytes()) for path in tmp_path.glob("runs/*/result.json")]
    assert [result["discover"] for result in results] == [True, True]


@pytest.mark.parametrize(
    ("last_score", "sweep_order", "leaderboard_order"), [(0.9, "cab", "cab"), (None, "abc", "bac")]
)
def test_ranking_uses_label_free_recovery_only_if_every_run_has_it(
    last_score, sweep_order, leaderboard_order
):
    runs = pd.DataFrame(
        {
            "arch": [*"abcc"],
            "recovery": [0.2, 0.3, 0.1, 0.1],
            "recovery_label_free": [0.5, 0.3, 0.9, last_score],
        }
    ).assign(world="w", seed=0, l0=8, measured_l0=8.0, width=64, trained_on=1000)
    results = StudyResults(runs, pd.DataFrame(), pd.DataFrame(), Path())
    (sweep,) = build_sweep_design(Sweep()).summarize(results)
    (leaderboard,) = STUDIES["leaderboard"]("quick").summarize(results)
    assert "".join(row["arch"] for row in sweep.rows) == sweep_order
    assert "".join(row["arch"] for row in leaderboard.rows) == leaderboard_order
    assert ("Ranked by label-free recovery" in leaderboard.note) == (last_score is not None)


def test_leaderboard_plants_in_activations_and_takes_saved_worlds(background, tmp_path):
    ms.plant(background, "faint", seed=2).save(tmp_path)
    inputs = PlantedInputs({"x": str(background), "saved": str(tmp_path)}, None, [], {"width": 96})
    entries = PLANTED_STUDIES["leaderboard"]("quick", inputs).list_entries()
    assert len(entries) == 2 * 11 * 3
    assert {(entry.labels["world"], entry.trial.data.seed) for entry in entries} == {
        ("x with strong", 0),
        ("saved", 2),
    }
    trained, control = entries[0].trial.sae.sae, entries[-1].trial.sae
    assert (trained.width, trained.l0) == (control.width, control.l0) == (96, 16)
    assert control.arch == "frozen-random"
