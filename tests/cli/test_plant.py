"""Tests of `--plant`, and of the planting on which a run is scored by default."""

import json
from pathlib import Path

import numpy as np
import pytest

import manifold_sae as ms
from manifold_sae.cli.options import build_output_path
from manifold_sae.pipelines.training_source import resolve_source

TRAIN = "--arch topk --width 32 --l0 4 --samples 1024 --batch-size 256"
EVAL = "--samples 400 --no-geometry --no-discover --json"
PLANTING = 'manifolds = [{shape = "circle", rate = 0.2}]\n'


@pytest.fixture(autouse=True)
def write_inputs(msae):
    for seed, name in enumerate(("x.npy", "other.npy")):
        np.save(name, np.random.default_rng(seed).normal(size=(2000, 16)))
    Path("mine.toml").write_text(PLANTING)


@pytest.mark.slow
def test_eval_defaults_to_the_planting_and_seed_of_the_run(msae):
    msae(f"train x.npy --plant faint --world-seed 3 {TRAIN} --out run")
    world = ms.plant("x.npy", "faint", seed=3)
    world.save("saved")
    expected = ms.evaluate("run", world, 400, geometry=False, discover=False).to_dict()
    for source in ("x.npy", "saved"):
        assert json.loads(msae(f"eval run {source} {EVAL}").stdout) == expected
    assert "give those activations" in msae("eval run", 2).stderr
    assert "SOURCE has other rows" in msae("discover run other.npy", 2).stderr
    assert "has no planted features" in msae(f"eval run x.npy --plant none {EVAL}").stderr
    for arguments, difference in {
        ("x.npy", 4, None): "has world seed 4",
        ("x.npy", None, "strong"): "has another planting, 'strong'",
        ("other.npy", None, "faint"): "has another background",
    }.items():
        (warning,) = resolve_source("run", *arguments).warnings
        assert difference in warning

    Path("x.npy").rename("moved.npy")
    assert "is no longer at" in msae("eval run saved", 2).stderr
    assert resolve_source("run", "moved.npy", None, "saved").source.identity() == world.identity()


@pytest.mark.parametrize("name", ["mine", "strong"])
def test_run_on_a_custom_planting_requires_its_spec(msae, name):
    Path(f"{name}.toml").write_text(PLANTING)
    msae(f"train x.npy --plant {name}.toml {TRAIN} --out run")
    assert "give its spec with --plant TOML" in msae("eval run x.npy", 2).stderr
    assert resolve_source("run", "x.npy", None, f"{name}.toml").warnings == []


@pytest.mark.slow
def test_bench_plants_and_scores_in_one_command(msae):
    msae(f"bench x.npy --plant mine.toml {TRAIN} --test-samples 400 --no-geometry --no-discover")
    (path,) = Path("runs").glob("bench-x-mine-*/results.json")
    saes = json.loads(path.read_bytes())["saes"]
    assert [each["kind"] for each in saes["oracle"]["scores"]["manifolds"]] == ["circle"]
    assert saes["topk"]["scores"]["summary"]["recovery_discovered"] is None


def test_default_output_paths_distinguish_plantings():
    paths = [build_output_path("x.npy", plant=p) for p in (None, "strong", "rare", "mine.toml")]
    Path("mine.toml").write_text(PLANTING.replace("0.2", "0.1"))
    assert len({*paths, build_output_path("x.npy", plant="mine.toml")}) == 5
    assert paths[:2] == [Path("runs/x"), Path("runs/x-strong")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench --plant strong", "needs a background"),
        ("bench strong", "needs a background"),
        ("train gone.npy --plant strong", "no such file"),
        ("train x.npy --plant gone.toml", "no such file"),
        ("train x.npy --plant stronk", "did you mean 'strong'"),
        ("study sensitivity", "requires --activations"),
        ("study sensitivity --activations gone.npy", "no such file"),
        ("study sensitivity --activations x.npy --arch topj", "did you mean 'topk'"),
        ("study sensitivity --activations x.npy --width 0", "width"),
        ("study leaderboard --plant strong", "--plant applies only to"),
        ("study scaling --activations x.npy --l0 4", "setting l0 applies only to"),
    ],
)
def test_invalid_planting_option_fails_before_any_output(msae, line, message):
    assert message in msae(line, 2).stderr
    assert not Path("runs").exists()
