"""Tests of the atlas: its page, its terminal list and its print figures."""

import itertools
import re
import shutil
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch

import manifold_sae as ms
from manifold_sae.cli.printing import print_discovery
from manifold_sae.core.files import read_document, write_document
from manifold_sae.pipelines.exploration import save_discovery
from manifold_sae.report.atlas import read_atlas
from manifold_sae.report.atlas_figures import draw_atlas_pictures
from manifold_sae.report.figures import STYLE
from manifold_sae.sources import Shards, write_shards

pytestmark = pytest.mark.slow

TRACES = "id => document.getElementById(id).data"
BOXES = "nodes => nodes.map(node => node.getBoundingClientRect().toJSON())"
STORED_DISCOVERY = Path(__file__).parents[1] / "formats" / "version-1" / "discovery"
WORDS = ["<img src=x>", *(f"{letter}-day" for letter in "bcdefghijkl")]


@pytest.fixture(scope="module")
def token_directory(tmp_path_factory, markup):
    """Each of `WORDS` is an arc of one circle, and all other rows have the token "."."""
    directory = tmp_path_factory.mktemp("tokens")
    manifold = {"shape": {"kind": "circle", "offset": 0.5}, "rate": 0.3}
    world = ms.load_world({"extends": "tiny", "manifolds": [manifold]})
    batch, tokens = world.sample(4000), torch.full((4000,), 12)
    circle = batch.manifolds[0]
    tokens[circle.rows] = (11.999 * circle.manifold.shape.color_coordinate(circle.points)).long()
    provenance = {"kind": "tokens", "model": markup, "layer": 0}
    with write_shards(directory / "rows", provenance) as writer:
        texts = {
            "text": [f" {[*WORDS, markup][token]}" for token in tokens],
            "opening": [""] * 4000,
        }
        writer.add(batch.x, {}, token=tokens, position=torch.arange(4000) % 10 + 1, **texts)
        writer.finish()
    source, concepts = Shards(directory / "rows"), [[*WORDS, WORDS[0]]]
    save_discovery(directory / "found", world.oracle_sae(), source, None, 0, False, concepts)
    return directory / "found"


@pytest.fixture
def crowded_directory(tmp_path):
    """A discovery in the unranked format, with a family of 60 tokens and a concept of 50 words."""
    directory, rng = (
        shutil.copytree(STORED_DISCOVERY, tmp_path / "stored"),
        np.random.default_rng(0),
    )

    def build_picture(count, axis_count):
        means = (rng.normal(size=(count, axis_count)) ** 3).tolist()
        contexts = [["before", f" word{index}", " after"] for index in range(count)]
        return {"means": means, "points": means, "words": list(range(count)), "contexts": contexts}

    summary, words = read_summary(directory), [f"word{index}" for index in range(60)]
    family = {"gate": 4, "latents": [4, 5], "rate": 0.01, "tokens": words}
    summary["families"] = [family, family | {"gate": 5, "tokens": ["unplotted"]}]
    probe = {"concept": "../$a_{$", "cyclic": True, "mentions": 50, "listed": 50}
    group = {"name": "family 4", "p": 0.5}
    summary["probes"] = [probe | {"words": words[:50], "activations": None, "group": group}]
    group_labels = {"tokens": [" first", " second"], "contexts": [["a", " first", ""]] * 600}
    pictures = {
        "probes": [build_picture(50, 2)],
        "families": [build_picture(60, 4)],
        "features": [group_labels] * 2,
    }
    write_document(directory / "summary.json", "summary", summary)
    write_document(directory / "pictures.json", "pictures", pictures)
    return directory


def read_summary(directory):
    return read_document(directory / "summary.json", "summary")


def show_card(page, selector):
    card = page.locator(selector).first
    card.scroll_into_view_if_needed()
    card.locator("svg").wait_for()
    return card


def count_intersections(boxes):
    """Count the intersecting pairs among (left, bottom, right, top) boxes."""
    return sum(
        a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
        for a, b in itertools.combinations(boxes, 2)
    )


def test_atlas_of_a_world_separates_supported_features(open_report, discovery_directory):
    page = open_report(discovery_directory)
    assert page.locator("#ranked h3 bdi").all_inner_texts() == ["circle"]
    assert "q = " in page.inner_text("#ranked .badges")
    assert page.locator("#unranked .card").count() == 1
    assert not page.locator("#unranked .card").is_visible()

    card = show_card(page, "#ranked .card")
    assert card.locator("circle").count() > 100
    card.locator(".inspect").click()
    plotted = page.evaluate(TRACES, "viewer")[1]
    assert np.hypot(plotted["x"], plotted["y"]).mean() == pytest.approx(1, abs=0.05)
    assert len(page.evaluate(TRACES, "tuning")) == 2
    page.keyboard.press("Escape")

    page.click("#unsupported summary")
    assert "not supported" in page.inner_text("#unranked .badges")
    page.click("#unranked .inspect")
    assert "never active" in page.inner_text("#verdict")


def test_empty_atlas_points_to_the_sensitivity_study(open_report, tmp_path, capsys):
    world = ms.load_world({"extends": "tiny", "manifolds": []})
    print_discovery(save_discovery(tmp_path, world.oracle_sae(), world, 2000, 0, False))
    page = open_report(tmp_path)
    assert page.inner_text("h2") == "No supported features"
    for text in (page.inner_text("#features"), capsys.readouterr().out):
        assert "msae study sensitivity" in text


def test_contexts_follow_the_coordinate_and_markup_stays_text(open_report, token_directory, markup):
    assert read_summary(token_directory)["probes"][0]["group"]["neighbours"] == 1
    page = open_report(token_directory)
    for selector in ("[id^=group].card", "[id^=family].card", "#concept-0"):
        page.evaluate("document.querySelectorAll('details').forEach(node => node.open = true)")
        card = show_card(page, selector)
        assert set(card.locator("svg text").all_text_contents()) >= set(WORDS)
        indices = [WORDS.index(text.strip()) for text in card.locator("li mark").all_inner_texts()]
        steps = np.diff(indices) % 12
        assert len(indices) == 7
        assert steps.max() <= 3 or (-steps % 12).max() <= 3
    badges = page.inner_text("#duplicates .badges")  # the group and the family are one circle
    assert f"duplicate of {read_summary(token_directory)['ranked'][0]}" in badges
    assert "not supported" not in page.inner_text("main")
    card = show_card(page, "#ranked .card")
    card.locator(".inspect").click()
    assert markup in page.inner_text("#inspector-contexts")
    assert not page.locator("img").count()


def test_terminal_prints_the_ranking_of_the_page(open_report, token_directory, capsys):
    summary = read_summary(token_directory)
    print_discovery(summary)
    lines = [line for line in capsys.readouterr().out.splitlines() if line[:1].isdigit()][1:]
    cards = open_report(token_directory).locator("#ranked .card").all()
    assert cards
    for name, line, card in zip(summary["ranked"], lines, cards, strict=True):
        assert card.get_attribute("id") == name.replace(" ", "-")
        assert name in line
        assert " · ".join(card.locator("h3 bdi").all_inner_texts()) in line


def test_links_to_feature_pages_are_relative_to_the_report(token_directory, tmp_path):
    report = ms.write_report(token_directory, tmp_path / "elsewhere" / "atlas.html")
    links = re.findall(r'href="([^"]+)">Feature page', report.read_text("utf-8"))
    assert len(links) == len(read_summary(token_directory)["ranked"]) > 0
    assert all((report.parent / unquote(link)).is_file() for link in links)


def test_search_filters_cards_by_token_name_and_latent(open_report, crowded_directory):
    page = open_report(crowded_directory)
    assert "without q-values" in page.inner_text(".warning")
    for query, expected in {
        "SEC": ["group-1", "group-3"],
        '"sec"': [],
        "unplot": ["family-5"],
        "group 3": ["group-3"],
        "#5": ["group-3", "family-4", "family-5"],
        "word3 word59": ["family-4"],
    }.items():
        page.fill("#search", query)
        cards = page.locator("#features .card:visible")
        assert cards.evaluate_all("cards => cards.map(card => card.id)") == expected
    page.fill("#search", "word59")  # beyond the 40 tokens that are labeled by default
    assert show_card(page, "#family-4").locator("text[font-weight]").text_content() == "word59"
    page.fill("#search", "sec")
    page.click("#concept-0 a")
    assert page.locator("#family-4").is_visible()


def test_page_labels_do_not_intersect_and_export_as_svg(open_report, crowded_directory):
    page = open_report(crowded_directory)
    for selector in ("#concept-0", "#family-4"):
        card = show_card(page, selector)
        if selector == "#family-4":
            card.locator("select").select_option("3, 4")
        boxes = card.locator("svg text").evaluate_all(BOXES)
        assert len(boxes) > 8
        assert not count_intersections(
            [b["left"], b["top"], b["right"], b["bottom"]] for b in boxes
        )
    with page.expect_download() as download:
        card.locator(".save").click()
    assert download.value.suggested_filename == "family-4.svg"
    exported = "".join(ElementTree.parse(download.value.path()).getroot().itertext())
    assert exported == "".join(card.locator("svg text").all_text_contents())


def test_print_labels_do_not_intersect(crowded_directory, token_directory):
    with matplotlib.rc_context(STYLE):
        crowded = dict(draw_atlas_pictures(read_atlas(crowded_directory)))
        ring = list(draw_atlas_pictures(read_atlas(token_directory)))[-1][1]
    assert list(crowded) == ["shapes", "concept-1-a_"]
    assert {text.get_text() for text in ring.axes[0].texts} >= set(WORDS)
    for figure in (*crowded.values(), ring):
        boxes = [text.get_window_extent() for axes in figure.axes for text in axes.texts]
        assert len(boxes) > 10
        assert not count_intersections(box.extents for box in boxes)
        assert all(figure.bbox.contains(*box.min) & figure.bbox.contains(*box.max) for box in boxes)


def test_failed_candidates_are_printed_in_a_separate_marked_figure(discovery_directory, tmp_path):
    directory = shutil.copytree(discovery_directory, tmp_path / "copy")
    write_document(directory / "summary.json", "summary", read_summary(directory) | {"ranked": []})
    ((name, figure),) = draw_atlas_pictures(read_atlas(directory))
    assert name == "unsupported"
    assert [axes.texts[1].get_text().endswith("not supported") for axes in figure.axes] == [True]
