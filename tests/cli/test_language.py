import json
import random
from pathlib import Path

import pytest

from manifold_sae.language.concepts import CONCEPTS

pytestmark = pytest.mark.slow

DAYS = f"""
words = {list(CONCEPTS["weekdays"].words)}
cyclic = true
prompts = [{{text = "Yesterday was {{}}. Today is"}}]
examples = ["It was held on {{}}", "Officials said {{}}"]
"""


def generate_sentences(count, seed):
    """Generate sentences with one date each, so that none reveals the order of the words."""
    choose = random.Random(seed).choice
    subjects = ["She", "The minister", "Our neighbour", "A witness", "The team", "He"]
    verbs = ["left", "spoke", "was arrested", "won again", "resigned", "came home", "paid"]
    date_phrases = [("on", "weekdays"), ("last", "weekdays"), ("in", "months"), ("last", "months")]
    return "".join(
        f"{choose(subjects)} {choose(verbs)} {word} {choose(CONCEPTS[name].words)}.\n"
        for word, name in date_phrases * (count // 4)
    )


@pytest.mark.extended
@pytest.mark.network
@pytest.mark.pitfall("report of explore")
def test_explore_finds_weekday_group_that_steers_gpt2(msae):
    Path("text.txt").write_text(generate_sentences(500, seed=0))
    Path("other.txt").write_text(generate_sentences(40, seed=1))
    Path("days.toml").write_text(DAYS)

    explored = msae(
        "explore text.txt --width 128 --l0 12 --samples 100000 --batch-size 256 --out x"
    )
    assert "weekdays" in explored.stdout
    days, months, years = json.loads(Path("x/discovery/summary.json").read_text())["probes"]
    for probe in (days, months):
        assert probe["group"]["precision"] > 0.8
        assert probe["group"]["p"] < 0.02
    assert "fewer than 4 of the words" in years["not_applicable"]["group"]

    msae("report x --figures")
    rebased = Path("x/report.html").read_bytes().replace(b'"discovery/pages/', b'"pages/')
    assert rebased == Path("x/discovery/report.html").read_bytes()
    assert Path("x/figures/directions.pdf").read_bytes().startswith(b"%PDF")

    assert "layer 7" in msae("collect other.txt --tokens 150 --out other").stdout
    losses = json.loads(msae("eval x/sae other --tokens 60 --json").stdout)["language"]
    assert losses["loss_recovered"] > 0.9

    steer = "steer x/sae --concept days.toml --groups x/discovery --out steered"
    result = json.loads(msae(f"{steer} --json").stdout)
    assert "steering.png" in msae("report steered --figures").stdout
    assert result["group"]["name"].startswith("family")
    assert (
        result["methods"]["group"]["success"] > 0.5 > 0.1 > result["methods"]["random"]["success"]
    )
    assert "trained on layer 7, not 3" in msae(f"{steer} --layer 3", 2).stderr


def test_invalid_arguments_fail_before_model_loads(msae, run):
    Path("text.txt").write_text("Some words.")
    for line, message in {
        "collect missing.txt": "no such file",
        "collect text.txt --precision int4": "precision",
        "explore text.txt --arch batchtop": "did you mean 'batchtopk'",
        "explore text.txt --set sampels=8": "did you mean 'samples'",
        "explore text.txt --concept month": "did you mean 'months'",
        f"steer {run}": "does not record its layer",
        f"discover {run} tiny --concept months": "`collect` wrote",
    }.items():
        assert message in msae(line, 2).stderr
    assert not list(Path().rglob("*.safetensors"))
