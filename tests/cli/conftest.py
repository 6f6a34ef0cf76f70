import shlex

import pytest
from typer.testing import CliRunner

from manifold_sae.cli.app import app


def invoke_cli(line, code=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture
def msae(tmp_path, monkeypatch):
    """Return a function that runs a command line in an empty directory and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    return invoke_cli


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    directory = (tmp_path_factory.mktemp("cli") / "run").as_posix()
    invoke_cli(f"train tiny --samples 100000 --batch-size 256 --world-seed 3 --out {directory}")
    return directory
