"""The benchmark entry point and its measurement store. No test here asserts a timing."""

import json
import re
import subprocess
import sys

import pytest

from benchmarks import REPOSITORY_ROOT, store
from benchmarks.__main__ import BENCHMARKS, main
from benchmarks.store import MeasurementStore

STORED_FILES = sorted(store.STORE_DIRECTORY.glob("*.jsonl"))
STORED_BENCHMARKS = (
    *("adaptive", "baselines", "concept_groups", "discovery", "language corpus", "planted"),
    *("published", "speed", "speed_table"),
)
RUN_COMMANDS_SCRIPT = """
import sys
import benchmarks.speed_peer_jobs
from benchmarks.__main__ import main

for command in sys.argv[1:]:
    print(end="\\0")
    try:
        main(command.split())
    except SystemExit as exit:
        if exit.code:
            raise
"""
RUN = {"arch": "topk", "sizes": (1, 2)}


@pytest.fixture
def set_commit(tmp_path, monkeypatch):
    """Redirect the store to `tmp_path`, and return a function that sets the current commit."""
    monkeypatch.setattr(store, "STORE_DIRECTORY", tmp_path)
    monkeypatch.setattr(store, "WORK_DIRECTORY", tmp_path / "work")

    def set_current_commit(commit):
        monkeypatch.setattr(store, "get_commit", lambda: commit)

    set_current_commit("first")
    return set_current_commit


def get_score(mode, measured_score):
    return MeasurementStore("example", mode).get_scores(RUN, lambda: measured_score)


def test_store_measures_again_by_default_and_keeps_earlier_records(set_commit, tmp_path):
    assert [get_score("measure", 1), get_score("measure", 2)] == [1, 2]
    records = map(json.loads, (tmp_path / "example.jsonl").read_text().splitlines())
    assert [(r["commit"], r["scores"]) for r in records] == [("first", 1), ("first", 2)]


def test_store_measures_a_run_once_per_invocation(set_commit):
    measurements = MeasurementStore("example")
    assert measurements.get_scores(RUN, lambda: 1) == measurements.get_scores(RUN, pytest.fail)


def test_resume_reuses_only_measurements_of_the_current_commit(set_commit):
    assert [get_score("measure", 1), get_score("resume", 2)] == [1, 1]
    set_commit("second")
    assert get_score("resume", 3) == 3


@pytest.mark.parametrize("commit", ["first-dirty", "unknown"])
def test_resume_rejects_uncommitted_code(set_commit, commit):
    set_commit(commit)
    with pytest.raises(SystemExit, match=f"commit={commit}"):
        get_score("resume", 1)


def test_stored_mode_returns_the_latest_record_and_never_measures(set_commit):
    with pytest.raises(SystemExit, match="has no measurement"):
        get_score("stored", 0)
    get_score("measure", 1)
    get_score("measure", 2)
    set_commit("second")
    assert get_score("stored", 3) == 2


def test_work_directory_keeps_its_files_only_on_resume(set_commit):
    (MeasurementStore("example").work_directory / "sae").touch()
    assert (MeasurementStore("example", "resume").work_directory / "sae").exists()
    assert not (MeasurementStore("example").work_directory / "sae").exists()


def test_get_commit_ignores_measurements_and_marks_edited_code(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "REPOSITORY_ROOT", tmp_path)
    assert store.get_commit() == "unknown"
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    subprocess.run([*git, "commit", "--quiet", "--allow-empty", "--message=empty"], check=True)
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/speed.jsonl").touch()
    assert re.fullmatch("[0-9a-f]{12}", commit := store.get_commit())
    (tmp_path / "benchmarks/speed.py").touch()
    assert store.get_commit() == f"{commit}-dirty"


@pytest.mark.parametrize("path", STORED_FILES, ids=lambda path: path.stem)
def test_every_stored_measurement_has_a_commit(path):
    for record in map(json.loads, path.read_text("utf-8").splitlines()):
        assert re.fullmatch("[0-9a-f]{12}", record["commit"])


@pytest.fixture(scope="module")
def command_outputs():
    """Run the commands in one subprocess, since `adaptive` registers manifold kinds on import."""
    commands = [f"{name} --stored" for name in STORED_BENCHMARKS]
    commands += [f"{name} --help" for name in BENCHMARKS]
    arguments = [sys.executable, "-c", RUN_COMMANDS_SCRIPT, *commands]
    output = subprocess.check_output(arguments, cwd=REPOSITORY_ROOT, encoding="utf-8")
    return dict(zip(commands, output.split("\0")[1:], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", STORED_BENCHMARKS)
def test_stored_measurements_cover_every_table(command_outputs, name):
    assert "|---|" in command_outputs[f"{name} --stored"]
    assert re.search("Commits: [0-9a-f]{12}", command_outputs[f"{name} --stored"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "heading", "benchmarks"),
    [
        ("planted", "## Results", ["planted"]),
        ("adaptive", "## Results", ["adaptive", "concept_groups"]),
        ("speed", "## One step", ["speed", "speed_table"]),
    ],
)
def test_page_has_the_stored_tables(command_outputs, page, heading, benchmarks):
    text = (REPOSITORY_ROOT / "docs" / f"{page}.md").read_text("utf-8")
    results = text[text.index(heading) :].partition("## Where")[0]
    tables = re.findall(r"(?:^\|.*\n)+", results, re.MULTILINE)
    output = "".join(command_outputs[f"{name} --stored"] for name in benchmarks)
    assert tables
    assert [table for table in tables if table not in output] == []


@pytest.mark.slow
def test_every_benchmark_imports_and_prints_help(command_outputs):
    for name in BENCHMARKS:
        assert f"usage: python -m benchmarks {name} " in command_outputs[f"{name} --help"]


def test_unknown_table_is_rejected(capsys):
    with pytest.raises(SystemExit):
        main(["published", "parity", "papre"])
    assert "unknown tables=['papre']" in capsys.readouterr().err
