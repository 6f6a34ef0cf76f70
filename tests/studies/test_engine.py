"""Tests of the study engine. Every execution mode must write byte-identical results."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import manifold_sae as ms
from manifold_sae.studies.trial import Trial

pytestmark = pytest.mark.slow

SWEEP = {
    "worlds": ["tiny"],
    "archs": ["topk", "batchtopk"],
    "seeds": [0, 1],
    "settings": {"samples": 12_000, "batch_size": 256},
    "grid": {"l0": [2, 4]},
    "scoring": {"samples": 1000, "discover": False},
}
OUTPUTS = ("findings.json", "runs.csv", "manifolds.csv", "summary.csv", "differences.csv")


def read_outputs(directory):
    return {name: (directory / name).read_bytes() for name in OUTPUTS}


def read_result_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("runs/*/result.json")}


def run_study(out, sweep=SWEEP, **options):
    return ms.study(sweep, out=out, progress=False, **options)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Run the sweep in worker processes. The first process exits, which fails one run."""
    directory = tmp_path_factory.mktemp("local")
    marker = tmp_path_factory.mktemp("mark") / "died"

    def exit_once():
        if not marker.exists():
            marker.touch()
            os._exit(9)

    first = run_study(directory, workers=1, setup=exit_once)
    return directory, first


@pytest.fixture
def reference(local, in_process):
    run_study(local[0])
    return local[0]


def test_worker_crash_fails_one_run_and_next_call_retries_it(local, in_process):
    directory, first = local
    assert (first["runs"], first["finished"]) == (8, 7)
    assert "process died" in first["failures"][0]["reason"]
    before = read_result_mtimes(directory)
    again = run_study(directory)
    assert (again["finished"], again["failures"]) == (8, [])
    assert before.items() <= read_result_mtimes(directory).items()
    assert not list((directory / "failures").iterdir())


def test_run_scores_match_train_and_evaluate(reference, set_threads):
    set_threads(1)
    world = ms.load_world("tiny", seed=1)
    sae = ms.train(world, "batchtopk", l0=4, seed=1, progress=False, **SWEEP["settings"])
    expected = ms.evaluate(sae, world, 1000, geometry=False)
    runs = pd.read_csv(reference / "runs.csv").set_index(["arch", "l0", "seed"])
    row = runs.loc["batchtopk", 4, 1]
    assert row["fvu"] == pytest.approx(expected.standard["fvu"], abs=1e-12)
    assert row["isolation"] == pytest.approx(expected.summary["isolation"], abs=1e-12)


def test_dask_matches_local_results_after_worker_is_killed(reference, tmp_path):
    out, pid_file = tmp_path / "study", tmp_path / "held"

    def pause_one_run():
        """Pause one worker during a run's training, after saving a checkpoint."""
        from manifold_sae.training import run as training

        def advance_or_pause(trainer, original=training.Trainer.advance):
            position = trainer.sae.arch, trainer.sae.l0, trainer.spec.seed, trainer.step
            if position == ("topk", 4, 0, 20) and not pid_file.exists():
                training._write_checkpoint(trainer, paused)
                pid_file.write_text(str(os.getpid()))
                time.sleep(120)
            return original(trainer)

        training.Trainer.advance = advance_or_pause

    runs = pd.read_csv(reference / "runs.csv").set_index(["arch", "l0", "seed"])
    paused = out / "runs" / runs.loc["topk", 4, 0]["run"]
    cluster = LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", local_directory=tmp_path
    )
    command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
    command += ["--host=127.0.0.1", "--nthreads=1", "--no-nanny", "--no-dashboard"]
    command += ["--dashboard-address=127.0.0.1:0"]
    processes = [subprocess.Popen([*command, f"--local-directory={tmp_path}"]) for _ in range(2)]
    with ThreadPoolExecutor(1) as background, cluster:
        try:
            with Client(cluster, set_as_default=False) as client:
                client.wait_for_workers(2, timeout=300)
            study = background.submit(
                run_study, out, scheduler=cluster.scheduler_address, setup=pause_one_run
            )
            while not study.done() and not (pid_file.exists() and pid_file.read_text()):
                time.sleep(0.05)
            (paused_worker,) = (each for each in processes if each.pid == int(pid_file.read_text()))
            assert (paused / "checkpoint.safetensors").exists()
            paused_worker.kill()
            assert study.result(timeout=300)["failures"] == []
        finally:
            for process in processes:
                process.kill()
                process.wait()
    assert read_outputs(out) == read_outputs(reference)


def test_merged_shards_match_unsharded_results(reference, tmp_path):
    finished_counts = [
        run_study(tmp_path / str(index), shard=f"{index}/3")["finished"] for index in range(3)
    ]
    assert finished_counts == [3, 3, 2]
    for index in "12":
        shutil.copytree(tmp_path / index / "runs", tmp_path / "0" / "runs", dirs_exist_ok=True)
    before = read_result_mtimes(tmp_path / "0")
    run_study(tmp_path / "0")
    assert read_result_mtimes(tmp_path / "0") == before
    assert read_outputs(tmp_path / "0") == read_outputs(reference)


def test_concurrent_shards_share_output_directory(reference, tmp_path):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda index: run_study(tmp_path, shard=f"{index}/4"), range(4)))
    assert read_outputs(tmp_path) == read_outputs(reference)


def test_extended_sweep_reuses_runs_and_isolates_failures(reference, tmp_path):
    out = shutil.copytree(reference, tmp_path / "study")
    before = read_result_mtimes(out)
    archs = {"wild": {"arch": "topk", "lr": 1e38}, "topk": {}, "batchtopk": {}, "relu": {}}
    findings = run_study(out, SWEEP | {"archs": archs, "seeds": [0]})
    assert before.items() <= read_result_mtimes(out).items()
    assert (findings["runs"], findings["finished"]) == (8, 6)
    assert all("not finite" in failure["reason"] for failure in findings["failures"])
    assert set(pd.read_csv(out / "summary.csv")["arch"]) == {"topk", "batchtopk", "relu"}
    pairs = pd.read_csv(out / "differences.csv")[["arch", "baseline"]].drop_duplicates()
    assert len(pairs) == 3


def test_user_entries_persist_across_calls(reference, tmp_path):
    out, sweep = tmp_path / "study", SWEEP | {"seeds": [0], "grid": {}, "archs": ["topk"]}
    supplied_path = next(
        reference / "runs" / row.run
        for row in pd.read_csv(reference / "runs.csv").itertuples()
        if row.seed == 0
    )
    run_study(out, sweep, archs=["relu"], saes={"=mine": supplied_path})
    assert run_study(out, sweep)["finished"] == 3
    runs = pd.read_csv(out / "runs.csv").set_index("arch")
    assert list(runs.index) == ["topk", "relu", "'=mine"]
    assert runs.loc["'=mine", "fvu"] == pd.read_csv(reference / "runs.csv")["fvu"][0]
    longer = run_study(out, sweep | {"settings": {"samples": 13_000}})
    assert [row["arch"] for row in longer["sections"][0]["rows"]] == ["topk", "=mine"]
    with pytest.raises(ms.UserError, match="none of the study's worlds: tiny with world seed 5"):
        run_study(out, sweep | {"world_seed": 5}, saes={"mine": supplied_path})


def test_stored_activations_get_the_label_free_scores(in_process, tmp_path):
    np.save(tmp_path / "x.npy", ms.load_world("tiny").sample(3000).x.numpy())
    (tmp_path / "s.toml").write_text(
        'worlds = ["x.npy"]\narchs = ["topk"]\nseeds = [0]\n[settings]\nsamples = 4000\n'
    )
    (section,) = run_study(tmp_path / "out", tmp_path / "s.toml")["sections"]
    assert section["scores"] == ["explained_variance", "measured_l0", "dead_fraction"]
    assert section["rows"][0]["estimates"]["measured_l0"]["low"] is None


def test_dry_run_reports_cost_and_writes_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Trial, "execute", None)
    plan = ms.study("leaderboard", "full", out=tmp_path / "out", dry_run=True)
    assert f"{plan['runs']} runs to do: roughly" in capsys.readouterr().err
    assert plan["core_seconds"] > 3600
    assert not (tmp_path / "out").exists()


def test_study_rejects_directory_of_another_job(reference, tmp_path):
    Path(tmp_path, "notes.txt").touch()
    with pytest.raises(ms.UserError, match="already holds other files"):
        run_study(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    with pytest.raises(ms.UserError, match="a different study"):
        ms.study("scaling", out=reference, progress=False)


def test_study_rejects_unsupported_or_conflicting_activations(tmp_path):
    with pytest.raises(ms.UserError, match="does not support --activations"):
        ms.study("ablations", out=tmp_path, activations={"a": tmp_path}, dry_run=True)
    with pytest.raises(ms.UserError, match="'quick' is already a world"):
        ms.study("dynamics", out=tmp_path, activations={"quick": tmp_path}, dry_run=True)
