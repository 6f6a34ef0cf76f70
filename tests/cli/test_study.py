import json
from pathlib import Path

import pandas as pd
import pytest

from manifold_sae.studies import engine, workers

SWEEP_ERRORS = {
    "seed = 3": "did you mean 'seeds'",
    "seeds = []": "seeds: List should have at least 1 item",
    "seeds = [1, 1]": "lists a value twice",
    "archs = ['topj']": "did you mean 'topk'",
    "worlds = ['quik']": "did you mean 'quick'",
    "worlds = ['gone.npy']": "gone.npy: no such file",
    "grid.sampels = [8]": "did you mean 'samples'",
    "grid.l0 = 8": "grid.l0: Input should be a valid list",
    "grid.seed = [1]": "list `seeds` at the top",
    "grid.world.nosie = [1]": "did you mean 'noise'",
    "grid.l0 = [1]\narchs.topk.l0 = 2": "which the sweep varies",
    "seeds = [": "is not TOML",
}
COMMAND_ERRORS = {
    "leaderbord": "did you mean 'leaderboard'",
    "gone.toml": "no such file",
    "scaling --scale huge": "unknown scale",
    "scaling --shard 2/2": "from 0 to n − 1",
    "scaling --workers 0": "workers",
    "scaling --world quick": "--sae",
    "leaderboard --sae gone": "no such file",
    "leaderboard --sae RUN --world quick": "takes 48 dimensions",
    "scaling --sae RUN": "a world for each seed",
}
USER_MODULE = """
from manifold_sae.saes.topk import TopK

class Mine(TopK):
    arch = "studied_topk"
    trainable = True
"""


@pytest.mark.parametrize("text", SWEEP_ERRORS)
def test_invalid_sweep_fails_before_any_run(msae, text):
    Path("s.toml").write_text(text)
    assert SWEEP_ERRORS[text] in msae("study s.toml", code=2).stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize("line", COMMAND_ERRORS)
@pytest.mark.slow
def test_invalid_study_option_fails_before_any_run(msae, run, line):
    assert COMMAND_ERRORS[line] in msae(f"study {line}".replace("RUN", run), code=2).stderr
    assert not Path("runs").exists()


@pytest.mark.slow
def test_study_trains_imported_architecture_and_exits_1_on_failed_run(msae):
    Path("studied.py").write_text(USER_MODULE)
    Path("s.toml").write_text(
        "worlds = ['tiny']\nseeds = [0]\narchs.topk.lr = 1e38\n"
        "settings.samples = 5000\nscoring = {samples = 1000, discover = false}\n"
    )
    line = "study s.toml --import studied.py --arch studied_topk --workers 1 --json"
    result = msae(line, code=1)
    (section,) = json.loads(result.stdout)["sections"]
    assert [row["arch"] for row in section["rows"]] == ["studied_topk"]
    assert "Failed: world tiny, arch topk, seed 0: " in result.stderr
    assert "studied_topk" in Path("runs/study-s/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_study_prints_paired_differences(msae, monkeypatch, set_threads):
    monkeypatch.setattr(
        engine, "run_locally", lambda jobs, _: ((j, workers.run_job(j)) for j in jobs)
    )
    Path("s.toml").write_text(
        "worlds = ['tiny']\nseeds = [0, 1]\narchs = ['oracle', 'frozen-random']\n"
        "scoring = {samples = 300, discover = false}\n"
    )
    output = msae("study s.toml --out out --workers 1").stdout
    recoveries = pd.read_csv("out/runs.csv").groupby("arch")["recovery"].mean()
    expected = recoveries["oracle"] - recoveries["frozen-random"]
    (line,) = (line for line in output.splitlines() if line.startswith("oracle − frozen-random"))
    assert f"{expected:+.3f} [" in line
    stored = pd.read_csv("out/differences.csv").set_index("score").loc["recovery"]
    assert (stored["baseline"], stored["mean"]) == ("oracle", pytest.approx(-expected))
