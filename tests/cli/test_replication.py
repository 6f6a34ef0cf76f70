import json
from pathlib import Path

import pytest

import manifold_sae as ms

pytestmark = pytest.mark.slow


def test_discover_marks_the_features_that_return_in_a_second_sae(msae):
    """The second SAE is the oracle with the latents of one manifold disabled."""
    world = ms.load_world("tiny")
    world.oracle_sae().save("first")
    second = world.oracle_sae()
    label = int(second.groups.mode().values)
    second.W_dec.data[second.groups == label] = 0
    second.save("second")

    command = "discover first tiny --samples 6000 --fdr 0.01 --out found"
    output = msae(f"{command} --replicate second").stdout
    assert "false discovery rate of 1%. Replicated in the second SAE:" in output
    (line,) = (line for line in output.splitlines() if "not replicated" in line)
    assert f"group {label} " in line
    records = json.loads(Path("found/summary.json").read_text())["features"]
    returns = {record["group"]: record["replication"]["returns"] for record in records}
    assert (returns[label], returns[32]) == (False, True)  # group 32 is the circle
    page = Path("found/report.html").read_text("utf-8")
    assert page.count(">replicated<") == sum(returns.values())

    ms.load_world("tiny", 1).oracle_sae().save("unrelated")
    assert "different discovery" in msae(f"{command} --replicate unrelated", 2).stderr
    command = command.replace("found", "other")
    assert "The second SAE explains" in msae(f"{command} --replicate unrelated").stderr
    assert "The second SAE explains" in Path("other/report.html").read_text("utf-8")
    assert "same decoder" in msae(f"{command} --replicate first", 2).stderr
    assert "no such file" in msae(f"{command} --replicate missing", 2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--fdr 5", "between 0 and 1"), ("--replicate --sae other", "--replicate OTHER_SAE")],
)
def test_explore_rejects_invalid_options_before_collecting(msae, arguments, message):
    Path("text.txt").write_text("Some words.")
    assert message in msae(f"explore text.txt {arguments} --out x", 2).stderr
    assert not Path("x").exists()
