"""The error for a missing extra includes its install command."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from manifold_sae.cli.app import app

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))[
    "project"
]
REQUIREMENTS_BY_COMMAND = {
    "collect text.txt": ("transformers", "language"),
    "embed text.txt": ("transformers", "sentences"),
    "eval hf://owner/name": ("huggingface_hub", "hub"),
    "eval saelens://release/id": ("sae_lens.loading.pretrained_saes_directory", "saelens"),
    "train tiny --log tensorboard": ("tensorboard", "tensorboard"),
    "train tiny --log wandb": ("wandb", "wandb"),
    "study sweep.toml --scheduler inproc://unused": ("distributed", "dask"),
}


@pytest.mark.parametrize("line", REQUIREMENTS_BY_COMMAND)
def test_missing_extra_error_lists_its_packages(line, tmp_path, monkeypatch):
    module, extra = REQUIREMENTS_BY_COMMAND[line]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    Path("text.txt").write_text("The cat sat.\n")
    Path("sweep.toml").write_text("worlds = ['tiny']\n")
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == 2
    reason, command = result.stderr.splitlines()[-1].split("; install it with: ")
    assert f"'{extra}' extra" in reason
    words = shlex.split(command)
    assert words[:4] == [sys.executable, "-m", "pip", "install"]
    expected_packages = {
        name for name in PROJECT["optional-dependencies"][extra] if PROJECT["name"] not in name
    }
    assert set(words[4:]) == expected_packages
