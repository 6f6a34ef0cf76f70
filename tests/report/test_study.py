from dataclasses import asdict, replace

import pandas as pd
import pytest

import manifold_sae as ms
from manifold_sae.core.files import write_document
from manifold_sae.core.serialization import to_jsonable
from manifold_sae.report.study import build_difference_table
from manifold_sae.studies import engine, summary, workers

pytestmark = pytest.mark.slow


def test_study_page_plots_scores_and_escapes_labels(
    open_report, markup, tmp_path, monkeypatch, set_threads
):
    monkeypatch.setattr(
        engine, "run_locally", lambda jobs, _: ((j, workers.run_job(j)) for j in jobs)
    )
    sweep = {
        "worlds": {markup: "tiny"},
        "archs": {markup: {"arch": "topk"}},
        "seeds": [0, 1],
        "settings": {"samples": 4000},
        "grid": {"l0": [2, 4]},
        "scoring": {"samples": 1000, "discover": False},
    }
    ms.study(sweep, out=tmp_path, shard="0/2", progress=False)
    page = open_report(tmp_path)
    page.wait_for_selector("#plot-0-0 .point")
    assert page.locator("#plot-0-0 .point").count() == 2
    assert page.inner_text("h2") == f"world {markup}"
    assert page.inner_text("#legend-0").endswith(markup)
    assert "2 of 4 runs are not done yet" in page.inner_text(".warning")
    assert page.locator("img").count() == 0


def build_ranked_section(archs):
    """Return a section in which each architecture beats the previous one by 0.1, 0.2 and 0.15."""
    runs = pd.DataFrame(
        {"arch": arch, "seed": seed, "recovery": seed + index * step}
        for index, arch in enumerate(archs)
        for seed, step in enumerate([0.1, 0.2, 0.15])
    )
    section = summary.summarize_scores(runs, "Scores")
    return to_jsonable(asdict(replace(section, rows=summary.rank_rows(section.rows, "recovery"))))


def test_difference_table_follows_the_order_of_the_rows():
    section = build_ranked_section("ab")
    assert build_difference_table(section)[1] == ["b − a", "3", "*+0.150 [+0.026, +0.274]"]
    section["rows"].reverse()
    assert build_difference_table(section)[1] == ["a − b", "3", "*-0.150 [-0.274, -0.026]"]
    del section["differences"]
    assert build_difference_table(section) == []


def test_difference_table_lists_consecutive_pairs_of_many_architectures():
    assert len(build_difference_table(build_ranked_section("abcd"))) == 1 + 6
    labels = [row[0] for row in build_difference_table(build_ranked_section("abcde"))[1:]]
    assert labels == ["e − d", "d − c", "c − b", "b − a"]


def test_study_page_shows_paired_differences(open_report, markup, tmp_path):
    findings = {"name": "sweep", "scale": None, "question": "", "runs": 6, "finished": 6}
    findings |= {"failures": [], "warnings": [], "sections": [build_ranked_section(["a", markup])]}
    write_document(tmp_path / engine.RECORD_FILE, engine.KIND, {})
    write_document(tmp_path / engine.FINDINGS_FILE, engine.FINDINGS_KIND, findings)
    cells = open_report(tmp_path).locator(".differences tbody tr > *").all_inner_texts()
    assert cells == [f"{markup} − a", "3", "*+0.150 [+0.026, +0.274]"]
