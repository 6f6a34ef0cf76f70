"""The contexts and logit effects of latent pages, on tiny random models."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import manifold_sae as ms
from manifold_sae.latents import unembedding
from manifold_sae.sources import write_shards

pytestmark = pytest.mark.slow

TEXTS = [f"Row {index}: é {'ab' * (index % 5)}." for index in range(40)]
FINAL_NORMS = {"gpt2": "ln_f", "llama": "norm", "gemma": "norm"}


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("MSAE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def sae(build_identity_sae):
    sae = build_identity_sae(16)
    sae.groups[[0, 1, 16, 17]] = 0
    return sae


@pytest.fixture(scope="module")
def model_directory(save_tiny_model):
    return save_tiny_model("llama")


@pytest.fixture(scope="module")
def rows(model_directory, tmp_path_factory):
    return collect_rows(model_directory, tmp_path_factory.mktemp("rows"))


def collect_rows(model, directory, **site):
    site = site or {"layer": 1}
    return ms.collect(TEXTS, str(model), out=directory, device="cpu", progress=False, **site)


def compute_expected_logits(network, norm, direction):
    logits = network.lm_head(norm(torch.stack([1000 * direction, 0 * direction])))
    effects = logits[0] - logits[1]
    return effects - effects.mean()


@pytest.mark.parametrize("model_type", FINAL_NORMS)
@torch.no_grad()
def test_logit_effects_match_the_model(model_type, save_tiny_model, sae, tmp_path):
    directory = save_tiny_model(model_type)
    network = AutoModelForCausalLM.from_pretrained(directory)
    norm = getattr(network.base_model, FINAL_NORMS[model_type])
    for parameter in norm.parameters():
        parameter.normal_(generator=torch.Generator().manual_seed(0))
    network.save_pretrained(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.save_pretrained(tmp_path / "model")
    index = ms.index_latents(sae, collect_rows(tmp_path / "model", tmp_path / "rows"))
    logits, expected = (
        index.build_page(3).logits,
        compute_expected_logits(network, norm, sae.W_dec[3]),
    )
    for effects, largest in ((logits.promoted, True), (logits.suppressed, False)):
        values, tokens = expected.topk(len(effects), largest=largest)
        assert [value for _, value in effects] == pytest.approx(values.tolist(), abs=0.01)
        token = int(tokens[0])
        assert effects[0][0] in (tokenizer.decode(token), tokenizer.convert_ids_to_tokens(token))


@torch.no_grad()
def test_segment_effects_are_of_its_mean_minus_the_others(sae, rows, model_directory):
    page = ms.index_latents(sae, rows).build_page(group=0)
    network = AutoModelForCausalLM.from_pretrained(model_directory)
    outputs = sae.decode_group(sae.encode(rows.take(torch.arange(len(rows)))), 0)
    # The segments are twelve equal intervals of the first principal component.
    centered = outputs - outputs.mean(0)
    scores = centered @ torch.linalg.svd(centered, full_matrices=False).Vh[0]
    scores *= (scores * scores.abs()).sum().sign()
    labels = (12 * (scores - scores.min()) / (scores.max() - scores.min())).long().clamp(max=11)
    means = torch.stack([outputs[labels == label].mean(0) for label in labels.unique()])
    assert page.coordinate == "the first principal component"
    for segment, direction in zip(page.segments, means - means.mean(0), strict=True):
        expected = compute_expected_logits(network, network.model.norm, direction)
        assert segment.logits.promoted[0][1] == pytest.approx(float(expected.max()), abs=0.01)


def test_contexts_have_each_tokens_activation_and_stay_in_their_window(sae, rows):
    page = ms.index_latents(sae, rows).build_page(3)
    codes = sae.encode(rows.take(torch.arange(len(rows)))).to_dense()[:, 3]
    documents = rows.read_numbers("document")
    assert page.top[0].activation == codes.max()
    for example in [*page.top, *page.typical[-1]]:
        assert "".join(text for text, _ in example.spans) in TEXTS[documents[example.row]]
        assert [example.token] == rows.read_texts("text", torch.tensor([example.row]))
        values = [value for _, value in example.spans if value is not None]
        start = example.row - sum(v is not None for _, v in example.spans[: example.span_index])
        assert values == pytest.approx(codes[start : start + len(values)].tolist())
    token, count = page.tokens[0]
    tokens = rows.read_numbers("token")[codes > 0]
    assert count == tokens.bincount().max()
    assert token == rows.read_texts("text", (codes > 0).nonzero()[tokens == tokens.mode()[0], 0])[0]


def test_later_pages_do_not_load_the_model(sae, rows, monkeypatch):
    expected = ms.index_latents(sae, rows).build_page(3)
    monkeypatch.delattr(unembedding, "load_network")
    assert ms.index_latents(sae, rows).build_page(3) == expected
    assert expected.logits.promoted


def test_missing_or_replaced_model_gives_no_effects(
    sae, model_directory, save_tiny_model, tmp_path
):
    copy, other = (
        shutil.copytree(model_directory, tmp_path / "model"),
        save_tiny_model("llama", seed=1),
    )
    rows = collect_rows(copy, tmp_path / "rows")
    shutil.rmtree(copy)
    page = ms.index_latents(sae, rows).build_page(3)
    assert page.logits is None and page.top
    assert page.notes[0].startswith("No logit effects: cannot load")
    shutil.copytree(other, copy)
    assert "does not have the weights" in ms.index_latents(sae, rows).build_page(3).notes[0]
    with pytest.raises(ms.UserError, match="does not have the weights"):
        ms.index_latents(sae, rows, model=other).build_page(3)
    assert ms.index_latents(sae, rows, model=model_directory).build_page(3).logits.promoted


def test_site_outside_the_residual_stream_has_no_effects(sae, model_directory, tmp_path):
    rows = collect_rows(model_directory, tmp_path / "rows", site="blocks.1.attn.hook_z")
    page = ms.index_latents(sae, rows).build_page(3)
    assert page.logits is None
    assert "not added to the residual stream" in page.notes[0]


def test_family_segments_are_its_tokens_in_cyclic_order(build_identity_sae, tmp_path):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(30, (900,), generator=generator)
    is_member, angles = tokens < 7, 2 * torch.pi * (3 * tokens % 7) / 7
    x = 0.02 * torch.randn(900, 4, generator=generator)
    x[:, :3] += torch.stack([3 + 0 * angles, angles.cos(), angles.sin()], 1) * is_member[:, None]
    x[:, 3] += 3 * torch.randn(900, generator=generator)
    columns = {"text": [str(token) for token in tokens.tolist()], "opening": [""] * 900}
    with write_shards(tmp_path / "rows", {"kind": "tokens"}) as writer:
        writer.add(x, {}, token=tokens, position=torch.arange(900) + 1, **columns)
        writer.finish()
    sae = build_identity_sae(4)
    family = ms.discover(sae, tmp_path / "rows").families[0]
    page = ms.index_latents(sae, tmp_path / "rows").build_page(family)
    assert (page.name, page.active_count, page.is_cyclic) == ("family 0", is_member.sum(), True)
    assert page.top[0].activation == pytest.approx(float(x[:, 0].max()))
    ring_indices = torch.tensor([3 * int(segment.tokens[0][0]) for segment in page.segments])
    assert (ring_indices.diff() % 7).tolist() in ([1] * 6, [6] * 6)
