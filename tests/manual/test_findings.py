"""The findings page matches the committed results."""

import shutil
from pathlib import Path

import pytest

import manifold_sae as ms
from benchmarks.findings import render_page
from manifold_sae.evaluation.predictions import Plan
from manifold_sae.report.study import read_findings
from manifold_sae.studies.catalogue import predictions

ROOT = Path(__file__).parents[2]


def test_findings_page_matches_results():
    text, figures = render_page()
    assert text == (ROOT / "docs/findings.md").read_text("utf-8"), (
        "run `python -m benchmarks findings`"
    )
    assert {*figures} == {path.stem for path in ROOT.glob("docs/findings/*.png")}


def test_stored_verdicts_match_the_current_plan(tmp_path):
    directory = ROOT / "results/predictions"
    assert read_findings(directory)["plan"]["sha256"] == Plan.from_file(predictions.PLAN).sha256
    assert ms.write_report(directory, tmp_path / "page.html").read_text("utf-8").count(">refuted<")


@pytest.mark.slow
def test_write_figures_writes_two_files_per_section(tmp_path):
    directory = shutil.copytree(ROOT / "results/predictions", tmp_path / "study")
    paths = ms.write_figures(directory)
    assert len(paths) == 2 * len(read_findings(directory)["sections"])
    assert (directory / "figures/1-own-groups.pdf").read_bytes().startswith(b"%PDF")
