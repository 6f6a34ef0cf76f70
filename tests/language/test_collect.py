import gzip
import json
from pathlib import Path

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import manifold_sae as ms
from manifold_sae.language import collection
from manifold_sae.language.tokens import find_mentions, read_contexts, read_windows

SENTENCES = ["On Monday the café served 1,995 crêpes 🥞 to 40 guests in 1995.", "It rained.", "A b"]


def read_rows(shards):
    return shards.take(torch.arange(len(shards)))


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize("fixture_name", ["gpt2", "smollm"])
@pytest.mark.pitfall("first token")
def test_collect_matches_transformers_hidden_states(fixture_name, request, tmp_path):
    model = request.getfixturevalue(fixture_name)
    name = model.name
    shards = ms.collect(SENTENCES, model, out=tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(name)
    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    encodings = [tokenizer(text, return_tensors="pt") for text in SENTENCES]
    states = [
        network(**inputs, output_hidden_states=True).hidden_states[model.layer][0]
        for inputs in encodings
    ]
    expected = torch.cat([x[1:] for x in states])
    torch.testing.assert_close(read_rows(shards), expected, atol=1e-3, rtol=1e-4)
    if "gpt2" in name:
        assert states[0][0].norm() > 10 * read_rows(shards).norm(dim=1).max()
    assert torch.equal(
        shards.read_numbers("token"), torch.cat([e.input_ids[0, 1:] for e in encodings])
    )


def test_collect_skips_blocks_after_site(toy_model, tmp_path):
    calls = []
    with toy_model.network.model.layers[toy_model.layer].register_forward_hook(
        lambda *_: calls.append(1)
    ):
        ms.collect(SENTENCES, toy_model, out=tmp_path)
    assert not calls


def test_bfloat16_collection_approximates_float32_at_half_size(
    toy_model, toy_directory, texts, shards, tmp_path
):
    bfloat16_shards = ms.collect(
        texts, str(toy_directory), toy_model.layer, out=tmp_path, precision="bfloat16"
    )
    error = (read_rows(bfloat16_shards) - read_rows(shards)).norm() / read_rows(shards).norm()
    assert 0 < error < 0.02
    float32_size = next(shards.directory.glob("shard*")).stat().st_size
    assert float32_size - next(tmp_path.glob("shard*")).stat().st_size >= 2 * 16 * len(shards) - 64


def test_collect_resumes_after_interrupt_and_rejects_changed_text(
    toy_model, texts, shards, tmp_path, monkeypatch
):
    monkeypatch.setattr(collection, "_SORT_BUFFER_TOKENS", 500)

    def iterate_until_interrupt():
        yield from texts[:300]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ms.collect(iterate_until_interrupt(), toy_model, out=tmp_path)
    with pytest.raises(ms.UserError, match="unfinished"):
        ms.train(tmp_path)
    with pytest.raises(ms.UserError, match="other text"):
        ms.collect(texts[1:], toy_model, out=tmp_path)
    resumed = ms.collect(texts, toy_model, out=tmp_path)
    torch.testing.assert_close(read_rows(resumed), read_rows(shards))
    assert torch.equal(resumed.read_numbers("document"), shards.read_numbers("document"))
    with pytest.raises(ms.UserError, match="other text"):
        ms.collect([*texts, "One more."], toy_model, out=tmp_path)


def test_resume_accepts_trailing_document_without_rows(toy_model, tmp_path, monkeypatch):
    monkeypatch.setattr(collection, "_SORT_BUFFER_TOKENS", 1)
    for _ in range(2):
        assert len(ms.collect(["It rained.", "Yes"], toy_model, out=tmp_path, progress=False)) == 3


def test_collect_stops_infinite_iterator_at_token_limit(toy_model, tmp_path):
    infinite_texts = iter(lambda: "It goes on and on.", None)
    assert len(ms.collect(infinite_texts, toy_model, out=tmp_path, tokens=103)) == 103


@pytest.mark.parametrize("bos", [False, True])
def test_windows_cover_all_tokens_of_long_document(toy_model, tmp_path, bos):
    text = " ".join(f"w{number}" for number in range(11))
    shards = ms.collect([text], toy_model, out=tmp_path, context=6, bos=bos)
    actual = [window.tokens for window in read_windows(shards, 6, key=0)]
    assert max(map(len, actual)) == 6
    tokens = [token for window in actual for token in window[bos:]]
    assert sorted(tokens) == sorted(toy_model.tokenizer(text).input_ids)


def test_find_mentions_matches_whole_words_with_contexts(toy_model, tmp_path):
    shards = ms.collect(SENTENCES, toy_model, out=tmp_path)
    rows, words = find_mentions(shards, ["crêpes", "995", "1995", "rain", "Monday"], len(shards))
    assert words.tolist() == [4, 0, 2]
    assert read_contexts(shards, rows)[0][:2] == ("On", " Monday")
    assert read_contexts(shards, rows)[2][1:] == (" 1995", ".")


def test_all_input_formats_produce_identical_rows(toy_model, tmp_path):
    lines = "\n\n".join(json.dumps({"text": text}) for text in SENTENCES)
    (tmp_path / "directory").mkdir()
    (tmp_path / "directory/a.txt").write_text("\r\n".join(SENTENCES), encoding="utf-8-sig")
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    dataset = datasets.Dataset.from_dict({"text": SENTENCES})
    dataset.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    expected = read_rows(ms.collect(SENTENCES, toy_model, out=tmp_path / "list"))
    for name in ("directory", "a.jsonl.gz", "a.parquet", "saved"):
        actual = ms.collect(tmp_path / name, toy_model, out=tmp_path / f"from {name}")
        assert torch.equal(read_rows(actual), expected)


@pytest.mark.pitfall("other activations")
def test_evaluate_rejects_mismatched_layer_or_model(toy_directory, texts, shards, tmp_path):
    settings = {"samples": 1000, "batch_size": 100, "progress": False}
    sae = ms.train(shards, "topk", 16, 4, out=tmp_path / "run", **settings)
    other = ms.collect(texts[:50], str(toy_directory), 2, out=tmp_path / "other")
    for variant in (sae, ms.load_sae(tmp_path / "run")):
        assert not ms.evaluate(variant, shards, tokens=0).warnings
        with pytest.raises(ms.UserError, match="trained on layer 1, not 2"):
            ms.evaluate(variant, other, tokens=0)
    sae.metadata = {"hook_name": "blocks.2.hook_resid_post"}
    with pytest.raises(ms.UserError, match="trained on layer 3"):
        ms.evaluate(sae, other, tokens=0)
    sae.metadata = {"source": {"model": "gpt2", "weights": "0"}}
    with pytest.raises(ms.UserError, match="trained on gpt2"):
        ms.evaluate(sae, other, tokens=0)


def test_collect_streams_hub_dataset(toy_model, tmp_path, monkeypatch):
    def load_dataset(name, subset, streaming):
        assert (name, subset, streaming) == ("owner/name", "en", True)
        return {"test": [{"body": "It rained."}]}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    settings = {"subset": "en", "split": "test", "column": "body"}
    shards = ms.collect([Path("hf://datasets/owner/name")], toy_model, out=tmp_path, **settings)
    assert "".join(shards.read_texts("text")) == " rained."


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "Fine."}\n{"text"', "line 2 is truncated"),
        ("a.jsonl", b'{"texts": "Fine."}', "did you mean 'texts'"),
        ("a.jsonl", b'{"text": 4}', "should hold text"),
        ("a.txt", "café au lait".encode("latin-1"), "not UTF-8"),
        ("a.txt", b"\n \nword\n", "no document of two"),
        ("a.txt.gz", b"plain", "not gzip"),
        ("a.pdf", b"%PDF", "no text that can be read"),
    ],
)
def test_collect_rejects_invalid_text_file(toy_model, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ms.UserError, match=message):
        ms.collect(tmp_path / name, toy_model, out=tmp_path / "out")


def test_collect_rejects_invalid_layer_or_model(toy_directory, tmp_path):
    with pytest.raises(ms.UserError, match=r"layer=4 is out of range: .* layers 0 to 3"):
        ms.collect(SENTENCES, str(toy_directory), 4, out=tmp_path / "out")
    with pytest.raises(ms.UserError, match="cannot load the causal model"):
        ms.collect(SENTENCES, str(tmp_path), out=tmp_path / "out")
