"""Tests of the HTML that Jupyter displays, with markup in names and an inactive manifold."""

import pytest
import torch

import manifold_sae as ms

pytestmark = pytest.mark.slow


@pytest.fixture
def render_html(page):
    def render_text(value):
        page.set_content(value._repr_html_())
        return " ".join(page.inner_text("body").split())

    return render_text


def list_image_states(page):
    return page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")


def test_world_html_shows_names_and_images(render_html, page, world, markup):
    assert render_html(world).count(markup) == 2
    assert list_image_states(page) == [True, True]
    assert "manifolds 0" in render_html(ms.load_world("linear"))
    assert "Showing 22 of 128 manifolds" in render_html(ms.load_world("zoo"))


def test_sae_html_counts_groups_by_size(render_html):
    text = render_html(ms.load_world("tiny").oracle_sae())
    assert "single latents 32 groups of 2 1 groups of 3 2" in text


def test_scores_html_shows_only_applicable_scores(render_html, world, markup):
    scores = ms.evaluate(world.oracle_sae(), world, 2000, geometry=False)
    recovery, text = f"{scores.manifolds[0]['recovery']:.3f}", render_html(scores)
    assert f"{markup} {recovery}" in text
    assert "fired too rarely" in text
    assert repr(scores).startswith(f"Scores(recovery={recovery}, ")

    unlabelled = ms.evaluate(world.oracle_sae(), torch.randn(100, world.d))
    assert "explained_variance" in render_html(unlabelled)
    assert "recovery" not in render_html(unlabelled) + repr(unlabelled)


def test_discovery_html_shows_features_and_images(render_html, page, discovery_directory):
    text = render_html(ms.load_discovery(discovery_directory))
    assert ": circle 2 latents" in text
    assert ": none of these 3 latents, on in 0.0%" in text
    assert list_image_states(page) == [True, True]
