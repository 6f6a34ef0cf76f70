import pandas as pd
import pytest
import torch

import manifold_sae as ms
from manifold_sae.pipelines.difficulty import study_difficulty
from manifold_sae.report.sentence_figures import draw_decomposition, draw_difficulty
from manifold_sae.sentences import decompose

pytestmark = pytest.mark.slow

TRACES = "id => document.getElementById(id).data"


@pytest.fixture
def data(markup):
    world = ms.load_world("tiny")
    texts = [f"={markup} item{row}x " + "word " * (row % 9) for row in range(120)]
    return world, world.sample(120).x, pd.DataFrame({"text": texts, markup: range(120), "7": 1})


def test_decomposition_page_searches_sentences_and_atoms(open_report, data, markup, tmp_path):
    world, x, table = data
    result = decompose(world.oracle_sae(), x, table, pair=x.flip(0), out=tmp_path)
    page, rows = open_report(tmp_path), result.rows
    assert page.inner_text("#sentence").startswith(f"#{rows['cosine'].idxmin()} ={markup}")
    page.select_option("#across", markup)
    assert page.evaluate(TRACES, "scatter")[0]["y"] == pytest.approx(rows["cosine"], abs=1e-4)

    row = rows["m90"].idxmax()
    page.fill("#sentence-query", f"ITEM{row}x")
    assert page.locator("#parts tr.highlighted").count() == rows["m90"][row]
    gains = page.evaluate(TRACES, "gain")[0]["y"]
    assert gains[-1] == pytest.approx(1 - rows["fvu_bias"][row], abs=1e-3)
    page.locator("#parts button").first.click()
    atom = result.atoms.set_index("atom").loc[int(page.input_value("#atom-query")[1:])]
    quoted = page.locator("#atom-list p").all_inner_texts()
    assert [text.split("item")[1].split("x")[0] for text in quoted] == list(map(str, atom.top_rows))

    page.fill("#atom-query", f"item{atom.top_rows[0]}x")
    quoting = sum(atom.top_rows[0] in top for top in result.atoms["top_rows"])
    assert page.inner_text("#atom-count") == f"{quoting} found."
    assert not page.locator("img").count()


def test_decomposition_page_opens_with_worst_sentences_and_reasons(open_report, data, tmp_path):
    world, x, table = data
    lengths = torch.arange(len(x)) % 9
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    x = x + noise * x.std() * lengths[:, None] / 4  # longer sentences are harder
    rows = decompose(world.oracle_sae(), x, table, out=tmp_path).rows
    page, worst = open_report(tmp_path), rows.nsmallest(8, "cosine")
    assert page.locator("#worst li").first.bounding_box()["y"] < page.viewport_size["height"]
    assert page.locator("#worst li p").all_text_contents() == worst["text"].tolist()
    assert "long (cosine · words: Spearman -0." in page.inner_text("#worst .reason")
    is_long = worst["words"] >= rows["words"].quantile(0.75)
    assert is_long.any()
    texts = page.locator("#worst li").all_inner_texts()
    assert ["Long words" in text for text in texts] == is_long.tolist()
    page.locator("#worst button").nth(1).click()
    assert page.inner_text("#sentence").startswith(f"#{worst.index[1]} ")


def test_difficulty_report_renders_single_width_and_seed(open_report, data, tmp_path):
    world, x, table = data
    settings = {"widths": [32], "seeds": [0], "samples": 2000, "batch_size": 200, "progress": False}
    findings = study_difficulty(world, x, table, out=tmp_path, **settings)
    plotted = open_report(tmp_path).evaluate(TRACES, "m90")[0]["y"]
    assert plotted == [pytest.approx(findings["widths"][0]["mean(m90)"]["value"], rel=1e-3)]
    (line,) = dict(draw_difficulty(tmp_path))["scaling"].axes[1].lines
    assert line.get_ydata() == pytest.approx(plotted, rel=1e-3)
    assert {path.stem for path in ms.write_figures(tmp_path)} == {"scaling", "probes"}


@pytest.mark.pitfall("figures of decompose")
def test_decomposition_figures_plot_its_rows(data, tmp_path):
    world, x, table = data
    rows = decompose(world.oracle_sae(), x, table, out=tmp_path).rows
    points = dict(draw_decomposition(tmp_path))["correlations"].axes[-1].collections[0]
    assert points.get_offsets().data == pytest.approx(
        rows[["m90", "cosine"]].astype(float).values, nan_ok=True
    )
    paths = ms.write_figures(tmp_path)
    assert [path.stem for path in paths[::2]] == ["distributions", "correlations", "usage"]
    assert {path.read_bytes()[:4] for path in paths} == {b"%PDF", b"\x89PNG"}
