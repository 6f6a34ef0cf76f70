"""A full disk gives a one-line error from every writer, and the command can be run again."""

import shutil
import sys
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import manifold_sae as ms
from manifold_sae.cli.app import app
from manifold_sae.core import files

resource = pytest.importorskip("resource")

EXAMPLES = Path(__file__).parents[1] / "formats" / "version-1"
WRITERS = {
    "numpy": ("sample world -n 1000 --out new.npy", "new.npy"),
    "safetensors": ("world tiny --out new", "world.safetensors"),
    "the log": ("train world --arch topk --samples 4096 --out new", "metrics.jsonl"),
    "pandas": ("study sweep.toml --out study", "runs.csv"),
    "scipy": ("decompose sae x.npy --out new", "activations.npz"),
    "matplotlib's PDF": ("report run --figures", "*.pdf"),
    "matplotlib's PNG": ("report run --figures", "*.png"),
    "the report": ("report run", "report.html"),
}


@pytest.mark.slow
@pytest.mark.parametrize("writer", WRITERS)
def test_full_disk_error_names_file_and_retry_succeeds(writer, tmp_path, monkeypatch):
    command, name = WRITERS[writer]
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "examples"))
    np.save("x.npy", ms.load_world("world").sample(50).x.numpy())

    @contextmanager
    def limit_file_size(path, *rest, naming=files._attach_filename):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if fnmatch(path.name, name):
            resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        try:
            with naming(path, *rest):
                yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)  # which the limit would truncate
        patch.setattr(files, "_attach_filename", limit_file_size)
        result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 2
    assert fnmatch(result.stderr.splitlines()[-1], f"Error: *{name}: File too large. Make room*")
    assert not list(Path().rglob("*.partial"))
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
