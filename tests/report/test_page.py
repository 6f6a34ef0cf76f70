import shutil

import numpy as np
import pytest

import manifold_sae as ms
from manifold_sae.core.files import read_document, write_document
from manifold_sae.core.tensors import read_tensors, write_tensors
from manifold_sae.report.table import build_score_table

TRACES = "id => document.getElementById(id).data"
PAINTED = "canvas => canvas.width > 1 && canvas.getContext('2d').getImageData(0, 0, 256, 256).data.some(Boolean)"  # noqa: E501


@pytest.mark.slow
def test_controls_display_saved_results(open_report, bench_directory, markup):
    page = open_report(bench_directory)
    scores = read_document(bench_directory / "results.json", "results")["saes"]["topk"]["scores"]
    assert page.inner_text("h1") == f"topk on {markup}"
    assert f"{scores['summary']['recovery']:.3f}" in page.inner_text(".scores")
    assert "fired too rarely" in page.locator("p.warning").first.inner_text()

    heading = page.locator(".scores .part").first.locator("th").all_inner_texts()
    assert heading[0].startswith("Manifolds: without labels")
    assert heading[1:] == ["topk", "frozen-random", "oracle"]
    assert not page.locator(".highlighted.control").count()
    page.locator(".tile").nth(2).click()
    assert page.input_value("#grouping") == "discovered"
    views = read_tensors(bench_directory / "topk" / "views.safetensors")
    plotted = np.array(page.evaluate(TRACES, "viewer")[1]["x"], dtype=float)
    np.testing.assert_allclose(plotted, views["manifolds/0/discovered/cloud"][:, 0], atol=1e-3)

    tile = page.locator(".tile").nth(3)
    tile.click()
    page.wait_for_function(PAINTED, arg=tile.locator("canvas").element_handle())  # drawn lazily
    assert page.input_value("#grouping") == "best"
    cloud = views["manifolds/0/best/cloud"]
    plotted = np.array(page.evaluate(TRACES, "viewer")[1]["x"], dtype=float)
    np.testing.assert_allclose(plotted, cloud[:, 0], atol=1e-3)
    latents = scores["manifolds"][0]["best_grouping"]["latents"]
    assert len(page.evaluate(TRACES, "map-tsne")[2]["x"]) == latents
    true_loops = page.evaluate(TRACES, "persistence")[2]
    assert max(np.subtract(true_loops["y"], true_loops["x"])) > 1

    for control, index in (("#sae", 2), ("#grouping", 3), ("#manifold", 1)):
        page.select_option(control, index=index)
    page.select_option("#score", "Latents")
    assert page.locator("#heat td").nth(2).inner_text() == str(latents)
    page.locator("#training").scroll_into_view_if_needed()
    page.wait_for_selector("#curve-fvu .scatterlayer path", state="attached")
    assert not page.locator("img").count()


@pytest.mark.slow
def test_large_report_fits_viewport_and_draws_lazily(open_report, bench_directory, tmp_path):
    results = read_document(bench_directory / "results.json", "results")
    scorecard, views = (
        results["saes"]["topk"],
        read_tensors(bench_directory / "topk" / "views.safetensors"),
    )
    scorecard["scores"]["manifolds"] = scorecard["scores"]["manifolds"][:1] * 128
    results["source"]["manifolds"] = results["source"]["manifolds"][:1] * 128
    repeated_views = {
        name.replace("/0/", f"/{index}/"): array[:20].clone() if array.ndim else array.clone()
        for name, array in views.items()
        for index in range(128)
        if name.startswith("manifolds/0/")
    }
    results["saes"] = {f"run-{number}": scorecard for number in range(10)}
    write_tensors(tmp_path / "run-0" / "views.safetensors", repeated_views)
    for name in list(results["saes"])[1:]:
        shutil.copytree(tmp_path / "run-0", tmp_path / name)
    write_document(tmp_path / "results.json", "results", results)
    page = open_report(tmp_path)
    assert page.locator(".tile").count() == 128 * 31
    assert page.locator("#scores .scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
    assert page.locator(".shape:visible").count() == 1
    page.select_option("#kind", "every circle")
    last = page.locator(".tile canvas").last
    assert not last.evaluate(PAINTED)
    last.scroll_into_view_if_needed()
    page.wait_for_selector(".shape:last-child figure:last-child canvas[width='256']")
    assert last.evaluate(PAINTED)


@pytest.mark.parametrize("source", ["linear", np.random.default_rng(0).normal(size=(200, 8))])
@pytest.mark.slow
def test_report_without_manifolds_omits_recovery(open_report, tmp_path, source):
    ms.bench(source, ["topk"], out=tmp_path, width=16, samples=1024, test_samples=500)
    page = open_report(tmp_path)
    assert "Explained variance" in page.inner_text(".scores")
    assert "Recovery" not in page.inner_text(".scores")
    page.locator("#inspect").scroll_into_view_if_needed()
    page.wait_for_selector("#map-pca .point")


@pytest.mark.slow
def test_report_renders_scored_and_unscored_runs(open_report, bench_directory, tmp_path):
    assert open_report(bench_directory / "topk").locator(".tile").count() == 2 * 4
    ms.train("tiny", samples=2048, out=tmp_path, progress=False)
    assert "has not been scored" in open_report(tmp_path).inner_text("#scores")


@pytest.mark.slow
def test_write_report_overwrites_only_generated_reports(bench_directory, tmp_path):
    copy = shutil.copytree(bench_directory / "topk", tmp_path / "copy")
    assert ms.write_report(copy).read_bytes() == ms.write_report(copy).read_bytes()
    (copy / "report.html").write_text("mine")
    with pytest.raises(ms.UserError, match="already exists"):
        ms.write_report(copy)


def test_score_table_excludes_oracle_from_ranking_and_drops_empty_rows():
    columns = [(0.5, 0.2), (0.7, 0.3), (1.0, 0.0)]
    scores = [{"standard": {"f1": f1, "dead_fraction": dead, "mcc": None}} for f1, dead in columns]
    rows = [row for section in build_score_table(scores, ranked_count=2) for row in section.rows]
    best_flags = {score.key: [cell.is_best for cell in cells] for score, cells in rows}
    assert best_flags == {"f1": [False, True, False], "dead_fraction": [True, False, False]}
