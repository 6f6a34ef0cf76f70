from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import manifold_sae as ms
from manifold_sae.studies.catalogue.consistency import (
    LearnedDictionary,
    compute_shared_firings,
    compute_shared_sizes,
)
from manifold_sae.studies.catalogue.registry import STUDIES
from manifold_sae.studies.dictionary_metrics import compute_dictionary_metrics
from manifold_sae.studies.summary import StudyResults, fit_exponents, summarize_scores
from manifold_sae.studies.sweep import Sweep
from manifold_sae.studies.trial import Entry


@pytest.mark.parametrize("scale", ["quick", "small", "full"])
@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.slow
def test_entries_have_unique_labels_and_round_trip_through_dict(name, scale):
    entries = STUDIES[name](scale).list_entries()
    assert len({entry.title for entry in entries}) == len(entries)
    assert len({entry.labels["seed"] for entry in entries}) >= 3
    for entry in entries[::7]:
        assert Entry.parse(entry.to_dict()).trial.key == entry.trial.key


def test_predictions_are_undecided_without_runs():
    empty = StudyResults(pd.DataFrame(), pd.DataFrame(), pd.DataFrame(), Path())
    verdicts = STUDIES["predictions"]("quick").judge(empty)["predictions"]
    assert len(verdicts) == 29
    assert all(v["outcome"] is None and "undefined here" in v["note"] for v in verdicts)


@pytest.mark.slow
def test_predictions_share_run_keys_with_other_studies():
    def collect_keys(*names):
        return {
            entry.trial.key for name in names for entry in STUDIES[name]("small").list_entries()
        }

    assert (
        len(collect_keys("predictions") & collect_keys("hypotheses", "dynamics", "scaling")) == 33
    )


def test_ablations_share_one_baseline():
    entries = STUDIES["ablations"]("quick").list_entries()
    assert len({entry.trial.key for entry in entries}) == len(entries) // 2 + 2 * 3


def test_grid_varies_worlds_and_settings():
    grid = {"world": {"scalars": {"count": [16, 24]}}, "sizes": [[1], [2]]}
    entries = Sweep.parse({"worlds": "tiny", "archs": "grouped", "grid": grid}).list_entries()
    assert len(entries) == 12
    last = entries[-1]
    assert last.title == "world tiny, world.scalars.count 24, sizes [2], arch grouped, seed 2"
    assert (last.trial.data.origin.scalars.count, last.trial.data.seed) == (24, 2)
    assert (last.trial.sae.sae.options["sizes"], last.trial.sae.sae.width) == ([2], 64)


def test_summarize_scores_uses_student_t_interval():
    table = pd.DataFrame(
        {"arch": "a", "l0": 1, "recovery": [0.1, None, 0.2, 0.3], "feature_f1": None}
    )
    section = summarize_scores(table, "", "l0")
    assert section.scores == ["recovery"]
    half_width = 4.302653 * 0.1 / 3**0.5
    expected = {"value": 0.2, "low": 0.2 - half_width, "high": 0.2 + half_width, "n": 3}
    assert section.rows[0]["estimates"]["recovery"] == pytest.approx(expected, abs=1e-6)


def test_fit_exponents_recovers_power_law():
    widths = np.array([64, 128, 512])
    table = pd.DataFrame({"seed": 0, "width": widths, "a": 3 * widths**-0.7, "b": [0, 1, 2]})
    (fit,) = fit_exponents(table, "width", ["a", "b"], ["seed"]).itertuples()
    assert fit.a_exponent == pytest.approx(-0.7)
    assert np.isnan(fit.b_exponent)


@pytest.mark.slow
def test_dictionary_metrics_find_features_only_for_matching_oracle():
    world = ms.load_world("tiny")
    matching = compute_dictionary_metrics(world.oracle_sae(), world)
    assert matching["scalars_found"] == len(world.directions)
    assert matching["latents_in_span"] == np.mean([m.shape.span for m in world.manifolds])
    other = compute_dictionary_metrics(ms.load_world("tiny", seed=1).oracle_sae(), world)
    assert (other["scalars_found"], other["latents_in_span"]) == (0, 0)


def test_run_agreement_is_invariant_to_group_basis():
    axes, firings = torch.eye(6), torch.tensor([1, 1, 2])
    first = LearnedDictionary(axes[:3], torch.tensor([0, 0, 1]), firings)
    rotated = torch.stack([axes[0] + axes[1], axes[0] - axes[1]]) / 2**0.5
    second = LearnedDictionary(torch.cat([axes[5:], rotated]), torch.tensor([0, 4, 4]), firings)
    ungrouped = second._replace(groups=torch.arange(3))
    assert (compute_shared_firings(first, second), compute_shared_sizes(first, second)) == (0.5, 1)
    assert (compute_shared_firings(first, ungrouped), compute_shared_sizes(first, ungrouped)) == (
        0,
        0,
    )
    assert compute_shared_sizes(ungrouped, ungrouped) is None
