"""Collection from token IDs and conversations, and at several sites."""

import json
from unittest.mock import patch

import datasets
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import manifold_sae as ms
from manifold_sae.cli.app import app
from manifold_sae.language import collection
from manifold_sae.language.model import LanguageModel

TEXTS = ["<s>Monday’s café 🥞 is open.", "It rained.</s>Then not."]
TEMPLATE = (
    "{% for m in messages %}{% if 'name' in m %}{{ raise_exception('no names') }}{% endif %}"
    "<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
)
CHAT = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Yes."}]
SITES = [2, "blocks.0.hook_mlp_out", "model.layers.1", "layers.1.mlp.up_proj"]
CORPUS = [f"Day {day} was{' very' * (day % 3)} dry." for day in range(30)]


def assert_same_shards(actual, expected):
    rows = torch.arange(len(expected))
    assert len(actual) == len(expected)
    torch.testing.assert_close(actual.take(rows), expected.take(rows), atol=1e-4, rtol=1e-4)
    for name in ("token", "position", "document"):
        assert torch.equal(actual.read_numbers(name), expected.read_numbers(name))
    for name in ("text", "opening"):
        assert actual.read_texts(name) == expected.read_texts(name)
    assert actual.state["excluded"] == expected.state["excluded"]


@pytest.fixture(scope="module")
def model(save_tiny_model):
    return LanguageModel(save_tiny_model("llama", adds_bos=True), 1, device="cpu")


@pytest.fixture
def collect(model, tmp_path_factory):
    def collect_text(text, out=None, **settings):
        out = out or tmp_path_factory.mktemp("rows")
        return ms.collect(text, model, out=out, progress=False, **settings)

    return collect_text


def test_token_ids_in_every_container_match_text(model, collect, tmp_path):
    ids = model.tokenizer(TEXTS, add_special_tokens=False).input_ids
    padded = {"input_ids": [[9, 9, *row] for row in ids]}
    padded["attention_mask"] = [[0, 0] + [1] * len(row) for row in ids]
    datasets.Dataset.from_dict(padded).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in ids))
    expected = collect(TEXTS, context=16)
    containers = [ids, [*map(torch.tensor, ids)], pd.read_parquet(tmp_path / "a.parquet")]
    containers += [datasets.Dataset.from_dict(padded), tmp_path / "a.parquet", tmp_path / "a.jsonl"]
    for container in containers:
        assert_same_shards(collect(container, context=16), expected)
    actual = collect([{"tokens": row} for row in ids], column="tokens", context=16)
    assert_same_shards(actual, expected)


def test_resume_rejects_changed_token_ids(collect):
    shards = collect(torch.tensor([[5, 6, 7], [8, 9, 10]]))
    assert len(collect([[5, 6, 7], [8, 9, 10]], shards.directory)) == 6
    with pytest.raises(ms.UserError, match="other text"):
        collect([[5, 6, 7], [8, 9, 11]], shards.directory)


def test_messages_match_rendered_chat_template(model, collect):
    with patch.object(model.tokenizer, "chat_template", TEMPLATE):
        actual = collect([{"messages": [message | {"name": None} for message in CHAT]}])
        with pytest.raises(ms.UserError, match=r"text 2: the chat template .* no names"):
            collect([CHAT, [CHAT[0] | {"name": "A"}]])
    assert_same_shards(actual, collect(["<s>user: Hello?</s><s>assistant: Yes.</s>"]))
    assert "".join(actual.read_texts("text")) == "user: Hello?assistant: Yes."


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([5, 258], "text 1: token ID 258 is out of range: .* IDs 0 to 257"),
        ([5, -100], "token ID -100 is out of range"),
        ([5, 6.0], "not a list of float and int"),
        ([[5, 6]], "not a list of list"),
        ({"input_ids": "[5, 6]"}, "'input_ids' should hold a list"),
        ({"input_ids": [5, 6], "attention_mask": [1]}, "attention_mask must have 2 values"),
        (CHAT, "has no chat template"),
        ([{"from": "human", "value": "Hi"}], r"needs a 'role' .* \['from', 'value'\]"),
    ],
)
def test_collect_rejects_invalid_document(collect, document, message):
    with pytest.raises(ms.UserError, match=message):
        collect([document])


@pytest.mark.parametrize("tokens", [None, 100])
def test_collect_sites_matches_separate_collections_in_one_pass(model, tmp_path, tokens):
    settings = {"tokens": tokens, "progress": False}
    results = ms.collect_sites(CORPUS, model.name, SITES, out=tmp_path / "all", **settings)
    assert results[2].directory == results["model.layers.1"].directory == tmp_path / "all/layer-2"
    for site in SITES[1:]:
        expected = ms.collect(CORPUS, model.name, site=site, out=tmp_path / site, **settings)
        assert_same_shards(results[site], expected)
        assert (results[site].provenance, results[site].state) == (
            expected.provenance,
            expected.state,
        )
    shapes = []
    with model.network.model.embed_tokens.register_forward_hook(
        lambda *call: shapes.append(call[-1].shape)
    ):
        ms.collect_sites(CORPUS, model, SITES, out=tmp_path / "counted", **settings)
    assert sum(shape[0] > 2 for shape in shapes) == 1  # probes have at most 2 sequences


def test_collect_sites_resumes_sites_from_different_documents(model, tmp_path, monkeypatch):
    monkeypatch.setattr(collection, "_SORT_BUFFER_TOKENS", 50)

    def iterate_until_interrupt(count):
        yield from CORPUS[:count]
        raise KeyboardInterrupt

    options = {"out": tmp_path / "resumed", "progress": False}
    ms.collect_sites(CORPUS, model, [3], **options)
    for count, sites in [(20, [1]), (10, [2])]:
        with pytest.raises(KeyboardInterrupt):
            ms.collect_sites(iterate_until_interrupt(count), model, sites, **options)
    with pytest.raises(ms.UserError, match="layer-2' was collected from other text"):
        ms.collect_sites(CORPUS[1:], model, [1, 2], **options)
    actual = ms.collect_sites(CORPUS, model, range(4), **options)
    expected = ms.collect_sites(CORPUS, model, range(4), out=tmp_path / "plain", progress=False)
    for layer in range(4):
        assert_same_shards(actual[layer], expected[layer])
        assert actual[layer].state == expected[layer].state


@pytest.mark.parametrize(
    ("sites", "message"),
    [([], "non-empty list"), ("model.norm", "non-empty list"), ([1, 9], "layer=9 is out of range")],
)
def test_collect_sites_rejects_invalid_sites(model, tmp_path, sites, message):
    with pytest.raises(ms.UserError, match=message):
        ms.collect_sites(CORPUS, model.name, sites, out=tmp_path)


def test_collect_command_writes_a_directory_for_each_site(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("\n".join(CORPUS))
    line = f"collect a.txt --model {model.name} --layer 1 --site blocks.1.hook_mlp_out --out rows"
    result = CliRunner().invoke(app, f"{line} --device-map auto", catch_exceptions=False)
    assert "Activations: rows/layer-1" in result.stdout
    assert "Activations: rows/blocks.1.hook_mlp_out" in result.stdout
