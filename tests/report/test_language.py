import pytest
import torch

import manifold_sae as ms
from manifold_sae.language.concepts import CONCEPTS, Prompt

pytestmark = pytest.mark.slow


@pytest.mark.network
def test_steering_page_renders_result(open_report, markup, tmp_path):
    sae = ms.train(torch.randn(64, 768), "batchtopk", 32, samples=1, progress=False)
    prompt = Prompt(text="Today is {}. Tomorrow is")
    days = CONCEPTS["weekdays"].replace(name=markup, prompts=[prompt], examples=["It was {}"])
    ms.steer(sae, days.replace(words=days.words[:4]), layer=7, out=tmp_path, progress=False)
    page = open_report(tmp_path)
    assert markup in page.locator("h1").inner_text()
    assert "picked with the words" in page.locator(".warning").inner_text()
    assert page.locator("#answers .xtick text").first.text_content() == "Monday"
