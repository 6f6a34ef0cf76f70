from pathlib import Path

import pytest

import manifold_sae as ms
from manifold_sae.evaluation.correlations import Estimate
from manifold_sae.evaluation.predictions import Claim, Claims, Plan, append_verdict, read_history

EXAMPLE = Path(__file__).parents[2] / "examples" / "sonar-plan.toml"


def build_plan(**parts):
    return Plan(Claims.parse(parts))


def test_example_plan_reproduces_published_verdict():
    measures = {
        "mean(cosine)": 0.734,
        "pooled(fvu)": 0.552,
        "pearson(cosine,tokens)": -0.781,
        "pearson(effective_atoms, tokens)": 0.1,  # these two are synthetic: one must exceed 0.3
        "pearson(effective_atoms, density)": -0.4,
        "fired_share": 0.714,
        "pearson(cosine, fabrication)": -0.127,
    }
    verdict = Plan.from_file(EXAMPLE).evaluate_claims(measures)
    assert [entry["outcome"] for entry in verdict["predictions"]] == [True, True, False, False]
    assert (verdict["passed"], verdict["brier"]) == (True, pytest.approx(0.1875))


@pytest.mark.parametrize(
    ("claim", "outcome"),
    [
        ({"measure": "a", "above": 1}, False),
        ({"measure": "a", "at_least": 1, "at_most": 1}, True),
        ({"measure": "b", "absolute": True, "above": 1, "below": 2}, False),
        ({"measure": ["none", "a"], "above": 0}, True),
        ({"measure": ["none", "a"], "below": 0}, None),
        ({"measure": "absent", "below": 0}, None),
    ],
)
def test_outcome_and_brier_score_follow_bounds(claim, outcome):
    predicted = build_plan(predictions=[claim | {"name": "p", "probability": 0.8}])
    verdict = predicted.evaluate_claims({"a": 1, "b": -3, "none": None})
    assert verdict["predictions"][0]["outcome"] is outcome
    assert verdict["brier"] == pytest.approx({True: 0.04, False: 0.64, None: None}[outcome])


def test_undefined_gate_fails_and_plan_overrides_default_gate():
    default_gates = [
        Claim(name="size", measure="a", below=0),
        Claim(name="b", measure="b", below=0),
    ]
    relaxed = build_plan(gates=[{"name": "size", "measure": "a", "below": 2}])
    gates = relaxed.evaluate_claims({"a": 1, "b": None}, default_gates)["gates"]
    assert [(gate["name"], gate["outcome"]) for gate in gates] == [("b", None), ("size", True)]


def test_history_records_plan_changes_after_a_run(tmp_path):
    def record_run(**probabilities):
        claim = {"measure": "a", "above": 0}
        predictions = [claim | {"name": n, "probability": p} for n, p in probabilities.items()]
        history = read_history(tmp_path)
        verdict = build_plan(predictions=predictions).evaluate_claims({"a": 1}, history=history)
        append_verdict(tmp_path, history, verdict)
        withdrawn = [f"without {entry['name']}" for entry in verdict["withdrawn"]]
        return [entry["status"] for entry in verdict["predictions"]] + withdrawn

    assert record_run(p=0.2, q=0.2) == record_run(p=0.2, q=0.2) == ["as planned", "as planned"]
    changed = ["recalibrated", "added after a run", "without q"]
    assert record_run(p=0.9, r=0.5) == record_run(p=0.9, r=0.5) == changed
    assert len(read_history(tmp_path)) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[[gates]", "not TOML"),
        ("[[gate]]", "did you mean 'gates'"),
        ('gates = [{name = "g", measure = "a"}]', "needs one of above"),
        ('predictions = [{name = "p", measure = "a", above = 0, probability = 55}]', "equal to 1"),
        ("gates = [" + '{name = "g", measure = "a", above = 0},' * 2 + "]", "two entries"),
    ],
)
def test_invalid_plan_file_raises_user_error(tmp_path, content, message):
    (tmp_path / "plan.toml").write_text(content, encoding="utf-8-sig")
    with pytest.raises(ms.UserError, match=message):
        Plan.from_file(tmp_path / "plan.toml")


@pytest.mark.parametrize(
    ("bounds", "low", "high", "outcome"),
    [
        ({"at_least": 1, "at_most": 2}, 1.1, 1.9, True),
        ({"at_least": 1, "at_most": 2}, 0.5, 1.5, None),
        ({"at_least": 1, "at_most": 2}, 0.5, 2.5, None),
        ({"at_least": 1, "at_most": 2}, 2.1, 2.5, False),
        ({"above": 1, "absolute": True}, -3, -2, True),
        ({"above": 1, "absolute": True}, -3, 3, None),
        ({"above": 1, "absolute": True}, -0.5, 0.5, False),
    ],
)
def test_interval_that_crosses_a_bound_has_no_outcome(bounds, low, high, outcome):
    claim = Claim(name="a", measure="x", **bounds)
    assert (
        claim.evaluate_outcome({"x": Estimate((low + high) / 2, low, high, 3)})["outcome"]
        is outcome
    )
