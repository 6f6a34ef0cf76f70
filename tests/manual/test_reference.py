"""The manual documents every public name, option and command."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command

import manifold_sae as ms
from manifold_sae.cli.app import app
from manifold_sae.training import TrainSpec
from manifold_sae.worlds.presets import PRESETS
from manifold_sae.worlds.spec import ManifoldSpec

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("page", "pattern", "names"),
    [
        ("worlds", "`{}[`.]", [*ms.WorldSpec.model_fields, *ManifoldSpec.model_fields, *PRESETS]),
        ("training", "`{}`", TrainSpec.model_fields),
        ("cli", r"\| `msae {}\b", get_command(app).commands),
        ("api", r":: {}\b", ms.__all__),
    ],
    ids=["worlds", "training", "cli", "api"],
)
def test_page_documents_every_name(page, pattern, names):
    text = (ROOT / "docs" / f"{page}.md").read_text("utf-8")
    assert [name for name in names if not re.search(pattern.format(name), text)] == []


def test_notebooks_have_no_outputs():
    notebooks = [json.loads(path.read_bytes()) for path in ROOT.glob("docs/notebooks/*.ipynb")]
    assert notebooks
    assert not any(cell.get("outputs") for notebook in notebooks for cell in notebook["cells"])


def test_citation_version_matches_pyproject():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
