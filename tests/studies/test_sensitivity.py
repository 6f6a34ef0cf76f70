"""Tests of the sensitivity study: its plantings, its statements, and one small run."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import manifold_sae as ms
from manifold_sae.report.study_figures import draw_study
from manifold_sae.report.study_sensitivity import build_grid_table
from manifold_sae.studies.catalogue import sensitivity
from manifold_sae.studies.design import PlantedInputs
from manifold_sae.studies.detection_limits import describe_limits, estimate_cell
from manifold_sae.studies.sensitivity_plantings import Condition, list_conditions, pack_conditions
from manifold_sae.studies.summary import StudyResults
from manifold_sae.worlds.spec import Placement

SCORES_BY_SYMBOL = {"#": [0.9, 0.8, 0.4], ".": [0.6, 0.1, 0.2], "?": [0.9, None, None], " ": []}


@pytest.mark.parametrize(("d", "width", "l0"), [(768, 2048, 32), (768, 2048, 4), (64, 96, 16)])
def test_plantings_hold_each_condition_once_within_the_limits(d, width, l0):
    shapes = {name: Placement.parse({"shape": name}) for name in ("circle", "torus")}
    conditions = list_conditions(shapes, (0.2, 0.4, 0.9, 1.3), (0.0005, 0.005, 0.015))
    plantings = pack_conditions(conditions, shapes, d, width, l0)
    planted = [(m.shape.span, m.magnitude, m.rate) for p in plantings for m in p.manifolds]
    assert sorted(planted) == sorted((shapes[s].shape.span, m, r) for s, m, r in conditions)
    assert len(plantings) <= 4
    for manifolds in (planting.manifolds for planting in plantings):
        assert sum(m.rate * m.magnitude**2 for m in manifolds) <= 0.05
        assert sum(m.rate * m.shape.span for m in manifolds) <= 0.05 * l0
        assert sum(m.shape.span for m in manifolds) <= min(d / 2, width / 4)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ((".##", "..."), "circles of magnitude ≥ 0.4 at rates ≥ 2% are found (4 of 6 trials)."),
        (("###", "??#"), "≥ 0.2 at rates ≥ 2% or of magnitude ≥ 0.8 at rates ≥ 0.5% are found (8"),
        (("#.#", "..."), "(2 of 3 trials). The weakest found is magnitude 0.2 at rate 2%."),
        (("##.", ".#."), "in 3 of 6 cells, but not at the highest magnitude and rate"),
        (("...", "..."), "not found at any scored magnitude (up to 0.8) and rate (up to 2%)."),
        (("...", "???"), "(up to 2%). 3 of 6 cells have too few test rows."),
        (("???", "???"), "fire too rarely in the test rows"),
        (("###", "## "), "no result yet"),
    ],
)
def test_statement_claims_only_what_the_cells_support(rows, expected):
    points = [(magnitude, rate) for rate, magnitude in product((0.02, 0.005), (0.2, 0.4, 0.8))]
    cells = [estimate_cell(pd.Series(SCORES_BY_SYMBOL[s], dtype=float)) for s in "".join(rows)]
    assert expected in describe_limits("circles", dict(zip(points, cells, strict=True)))


def test_label_free_scores_use_one_grouping_for_each_run():
    conditions = [Condition("circle", 0.2, 0.01), Condition("circle", 0.4, 0.01)]
    manifolds = pd.DataFrame(
        {
            "run": [*"aabb"],
            "manifold": [condition.name for condition in conditions] * 2,
            "recovery": [0.9, 0.1, 0.6, 0.0],
            "recovery_discovered": [0.2, 0.3, 0.4, 0.8],
        }
    )
    runs = manifolds.groupby("run").mean(numeric_only=True).reset_index()
    results = StudyResults(runs, manifolds.assign(world="w", arch="x", seed=0), None, Path())
    trials = sensitivity.tabulate_trials(results, conditions)
    assert trials["recovery_label_free"].tolist() == [0.9, 0.1, 0.4, 0.8]
    assert trials["magnitude"].tolist() == [0.2, 0.4] * 2


@pytest.mark.parametrize("scale", ["quick", "small", "full"])
def test_design_uses_the_settings_and_a_new_planting_for_each_seed(background, scale):
    settings = {"width": 256, "l0": 12, "samples": 5000}
    inputs = PlantedInputs({"x": str(background)}, None, ["grouped"], settings)
    entries = sensitivity.build_design(scale, inputs).list_entries()
    assert {entry.labels["arch"] for entry in entries} == {"grouped", "oracle"}
    assert all(entry.trial.data.seed == entry.labels["seed"] >= 100 for entry in entries)
    config = entries[0].trial.sae
    assert (config.sae.width, config.sae.l0, config.training.samples) == (256, 12, 5000)


@pytest.mark.slow
def test_study_finds_strong_circles_but_not_faint_ones(
    in_process, background, tmp_path, monkeypatch
):
    monkeypatch.setitem(sensitivity._MAGNITUDES, "quick", (0.02, 1.0))
    monkeypatch.setitem(sensitivity._RATES, "quick", (0.0005, 0.045))
    monkeypatch.setattr(  # one planting, although the SAE has a single block
        sensitivity, "pack_conditions", lambda *args: pack_conditions(*args[:3], width=64, l0=8)
    )
    (tmp_path / "shapes.toml").write_text('manifolds = [{name = "loop", shape = "circle"}]')
    options = {
        "activations": background,
        "archs": ["grouped"],
        "plant": tmp_path / "shapes.toml",
        "settings": {"width": 2, "l0": 0.09, "sizes": [2], "samples": 25_000, "batch_size": 256},
        "out": tmp_path / "out",
        "progress": False,
    }
    findings = ms.study("sensitivity", **options)
    (grid,) = findings["sensitivity"]
    for measure in ("recovery", "isolation", "oracle"):
        statuses = [cell["status"] for cell in grid[measure]["cells"]]
        assert statuses == ["too few rows", "missed", "too few rows", "found"]
        assert grid[measure]["limits"] == [{"magnitude": 1.0, "rate": 0.045}]
    statement = grid["recovery"]["statement"]
    assert statement.startswith("With grouped on rows.npy, shapes like 'loop' of magnitude ≥ 1 at")
    manifolds = pd.read_csv(tmp_path / "out/manifolds.csv").set_index(["arch", "manifold"])
    by_seed = manifolds["recovery"].sort_index()["grouped", "loop, magnitude 1, rate 0.045"]
    assert grid["recovery"]["weakest"] == {"magnitude": 1.0, "rate": 0.045}
    assert grid["recovery"]["cells"][3]["value"] == pytest.approx(np.mean(by_seed))
    _, frequent, rare = build_grid_table(grid)
    assert (frequent[0], frequent[2][0], rare[1]) == ("4.5%", "*", "too few rows")
    assert "at rates ≥ 4.5% are found" in ms.write_report(tmp_path / "out").read_text("utf-8")
    name, figure = next(draw_study(findings))
    assert name == "sensitivity-1"
    assert figure.axes[0].images[0].get_array()[0, 1] == pytest.approx(np.mean(by_seed))
