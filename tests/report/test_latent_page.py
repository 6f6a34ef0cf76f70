import pytest
import torch

import manifold_sae as ms
from manifold_sae.sources import write_shards

pytestmark = pytest.mark.slow


def test_group_page_is_offline_and_shows_tokens_as_text(page, world, markup, tmp_path):
    sae, x = world.oracle_sae(), world.sample(600).x
    tokens, positions = torch.arange(600) % 3, torch.arange(600) % 30 + 1
    texts = [(markup, " $a$\n", "w" * 80)[token] for token in tokens]
    with write_shards(tmp_path / "rows", {"kind": "tokens"}) as writer:
        writer.add(x, {}, token=tokens, position=positions, text=texts, opening=[""] * 600)
        writer.finish()
    index = ms.index_latents(sae, tmp_path / "rows", cache_directory=tmp_path, progress=False)
    circle = sae.groups[(sae.groups.bincount()[sae.groups] > 1).nonzero()[0, 0]]
    content = index.build_page(group=circle)
    page.goto(content.save(tmp_path / "page.html").as_uri())
    assert page.inner_text("h1") == f"Group {circle}"
    assert markup in page.inner_text("body")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True]
    assert page.locator("script").count() == 0
    strongest = page.locator(f"[title='row {content.top[0].row}'] + div [style*='700']").first
    assert float(strongest.get_attribute("title")) == pytest.approx(content.top[0].activation, 0.01)
