"""Stored measurements: JSON lines with the commit, the run's parameters and its scores."""

import json
import shutil
import subprocess
from functools import cached_property
from pathlib import Path

import torch

from benchmarks import REPOSITORY_ROOT

STORE_DIRECTORY = Path(__file__).resolve().parent
WORK_DIRECTORY = REPOSITORY_ROOT / "runs" / "benchmarks"
UNKNOWN_COMMIT, DIRTY_SUFFIX = "unknown", "-dirty"
_HARDWARE_KEYS = ("cpu", "threads")


def get_commit():
    """Return the hash of HEAD, with `-dirty` if the code differs, or `unknown` without Git."""
    if not (shutil.which("git") and (REPOSITORY_ROOT / ".git").exists()):
        return UNKNOWN_COMMIT

    def run_git(*arguments):
        command = ["git", "-C", REPOSITORY_ROOT, *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.strip()

    if not (commit := run_git("rev-parse", "HEAD")[:12]):
        return UNKNOWN_COMMIT
    is_dirty = run_git("status", "--porcelain", "--", "src", "benchmarks", ":!*.jsonl")
    return commit + DIRTY_SUFFIX if is_dirty else commit


def append_record(path, record):
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps(record), file=file)


class MeasurementStore:
    """The measurements of one benchmark, in NAME.jsonl. Lines are only appended.

    Args:
        name: The benchmark's name.
        mode: `measure` runs every measurement, `resume` reuses those of the current commit,
            `missing` reuses the latest of any commit, and `stored` reads the latest of any commit
            and hardware without measuring.
    """

    def __init__(self, name, mode="measure"):
        self.name, self.mode, self.commit = name, mode, get_commit()
        self.path = STORE_DIRECTORY / f"{name}.jsonl"
        self.used_commits = set()
        if mode == "resume" and self.commit.endswith((UNKNOWN_COMMIT, DIRTY_SUFFIX)):
            raise SystemExit(f"--resume requires committed code, but commit={self.commit}")
        is_reused = mode != "measure" and self.path.exists()
        lines = self.path.read_text("utf-8").splitlines() if is_reused else []
        self._records = {
            self._build_key(record["run"]): record
            for record in map(json.loads, lines)
            if mode != "resume" or record["commit"] == self.commit
        }

    @cached_property
    def work_directory(self):
        """The directory for trained SAEs and generated inputs. Only `resume` keeps its files."""
        directory = WORK_DIRECTORY / self.name / self.commit
        if self.mode == "measure" and directory.exists():
            shutil.rmtree(directory)
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def can_get_scores(self, run):
        """Return whether `run` is stored or may be measured."""
        return self.mode != "stored" or self._build_key(run) in self._records

    def get_scores(self, run, measure):
        """Return the scores of the parameters `run`, calling `measure()` at most once for them."""
        key = self._build_key(run)
        if not self.can_get_scores(run):
            raise SystemExit(f"{self.path.name} has no measurement for run={key}")
        if key not in self._records:
            record = {"commit": self.commit, "run": run, "scores": measure()}
            append_record(self.path, record)
            self._records[key] = json.loads(json.dumps(record))
        self.used_commits.add(self._records[key]["commit"])
        return self._records[key]["scores"]

    def get_timing(self, measure, *context, thread_count=None, **parameters):
        """Return `measure(*context, **parameters)`, keyed by hardware, name and `parameters`."""
        run = {
            "cpu": torch.cpu.get_capabilities()["cpu_name"],
            "threads": thread_count or torch.get_num_threads(),
            "measured": measure.__name__,
        }
        return self.get_scores(run | parameters, lambda: measure(*context, **parameters))

    def _build_key(self, run):
        ignored_keys = _HARDWARE_KEYS if self.mode == "stored" else ()
        return json.dumps({k: v for k, v in run.items() if k not in ignored_keys}, sort_keys=True)


def round_scores(scores):
    """Return the float entries of `scores`, rounded to four decimals."""
    return {name: round(value, 4) for name, value in scores.items() if isinstance(value, float)}
