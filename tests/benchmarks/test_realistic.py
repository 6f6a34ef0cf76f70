"""The preset `realistic` and its stored measurements."""

import re

import pytest

import manifold_sae as ms
from benchmarks.__main__ import main
from benchmarks.store import MeasurementStore
from manifold_sae.worlds import get_preset


def test_preset_equals_stored_output_of_fit():
    fit = MeasurementStore("realistic", "stored").get_scores({"measured": "fit"}, pytest.fail)
    expected = fit["spec"] | {"name": "realistic", "manifolds": get_preset("quick").manifolds}
    assert get_preset("realistic") == ms.WorldSpec.parse(expected)


def test_stored_distance_is_at_most_half_that_of_nearest_study_world(capsys):
    main(["realistic", "--stored"])
    distances = dict(re.findall(r"batchtopk \| (\w+) \| ([\d.]+) ±", capsys.readouterr().out))
    assert float(distances["hierarchical"]) == pytest.approx(3.4, abs=0.05)
    assert float(distances["realistic"]) <= float(distances["hierarchical"]) / 2
