"""Exclusion of special tokens and attention sinks, and its effect on readers of the shards."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

import manifold_sae as ms
from manifold_sae.language import collection
from manifold_sae.language.model import LanguageModel
from manifold_sae.language.prompting import encode_template
from manifold_sae.language.splicing import compute_spliced_loss
from manifold_sae.language.tokens import find_mentions, read_contexts, read_windows
from manifold_sae.sources.recognition import select_scoring_rows

LICENSE_TEXT = (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8")
SINK_TEXT = "11 engineers met on Monday to sign it."
GAPPED_TEXTS = ["ab</s></s>cd Monday ef", "</s></s></s>ghi", "j</s>", "klmn"]


def read_rows(shards):
    return shards.take(torch.arange(len(shards)))


def compute_hidden_states(model, tokens):
    output = model.network.base_model(torch.tensor([tokens]), output_hidden_states=True)
    return output.hidden_states[model.layer][0]


def compute_rank_one_fraction(x):
    """Return the fraction of the variance that the best rank-1 reconstruction explains."""
    variances = torch.linalg.svdvals(x - x.mean(0)).square()
    return float(variances[0] / variances.sum())


@pytest.fixture(scope="module")
def byte_model(save_tiny_model):
    return LanguageModel(save_tiny_model("llama"), 1, device="cpu")


@pytest.mark.pitfall("attention sink")
def test_collect_excludes_sink_at_repeated_first_token(smollm, tmp_path):
    texts = [" ".join(LICENSE_TEXT.split())[:500], SINK_TEXT]
    shards = ms.collect(texts, smollm, out=tmp_path)
    first, second = (compute_hidden_states(smollm, smollm.tokenizer(t).input_ids) for t in texts)
    assert second[1].norm() == pytest.approx(27_844, rel=0.01)
    expected = torch.cat([first[1:], second[2:]])
    torch.testing.assert_close(read_rows(shards), expected, atol=1e-2, rtol=1e-3)
    assert compute_rank_one_fraction(torch.cat([expected, second[1:2]])) > 0.99
    assert compute_rank_one_fraction(read_rows(shards)) < 0.2
    counts = {"first_tokens": 2, "special_tokens": 0, "attention_sinks": 1}
    assert shards.state["excluded"] == counts
    assert "1 attention sinks" in collection.describe_exclusions(shards)
    with pytest.raises(ms.UserError, match="attention sink"):
        encode_template(smollm, "1{} engineers", ["1"], bos=False)


@pytest.mark.pitfall("reported FVU")
def test_reported_fvu_excludes_attention_sinks(open_smollm, tmp_path):
    model = open_smollm(layer=18)
    texts = [line for line in LICENSE_TEXT.splitlines() if line]
    texts[3] = f"\n\n{texts[3]}"  # two newline tokens: the second is a sink
    shards = ms.collect(texts, model, out=tmp_path)
    sae = ms.train(shards, "batchtopk", 64, 8, samples=20_000, batch_size=64, progress=False)
    x = torch.cat(
        [compute_hidden_states(model, ids)[1:] for ids in model.tokenizer(texts).input_ids]
    )
    is_ordinary = x.norm(dim=1) < 5 * x.norm(dim=1).median()
    assert 0 < int((~is_ordinary).sum()) == shards.state["excluded"]["attention_sinks"]
    selection = select_scoring_rows(sae.metadata, shards).rows
    x = x[is_ordinary][selection.get_parent_indices(torch.arange(len(selection)))]
    expected = float((sae(x) - x).square().sum() / (x - x.mean(0)).square().sum())
    assert ms.evaluate(sae, shards, tokens=0).standard["fvu"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    "site", ["blocks.14.hook_mlp_out", "blocks.29.hook_resid_post", "model.norm"]
)
def test_collect_excludes_sink_at_sites_without_outlier_norm(smollm, open_smollm, tmp_path, site):
    shards = ms.collect([SINK_TEXT], open_smollm(site=site), out=tmp_path)
    token_count = len(smollm.tokenizer(SINK_TEXT).input_ids)
    assert shards.read_numbers("position").tolist() == list(range(2, token_count))


@pytest.mark.pitfall("special tokens")
def test_collect_excludes_special_tokens_inside_document(smollm, tmp_path):
    text = "It was good.<|endoftext|>The next day it rained<file_sep> on us."
    shards = ms.collect([text], smollm, out=tmp_path)
    tokens = smollm.tokenizer(text).input_ids
    hidden_states = compute_hidden_states(smollm, tokens)
    positions = [i for i, token in enumerate(tokens) if i and token not in (0, 5)]
    torch.testing.assert_close(read_rows(shards), hidden_states[positions], atol=1e-2, rtol=1e-3)
    assert compute_rank_one_fraction(hidden_states[1:]) > 0.98
    assert shards.state["excluded"]["special_tokens"] == 2


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("bos", [None, True])
@pytest.mark.pitfall("doubled BOS")
def test_collect_does_not_duplicate_leading_bos(save_tiny_model, tmp_path, adds_bos, bos):
    model = LanguageModel(save_tiny_model("llama", adds_bos), 1)
    shards = ms.collect(["<s>abc<s>de", "<s><s>fg"], model, out=tmp_path, bos=bos, context=4)
    expected = [[0, *model.tokenizer.convert_tokens_to_ids(list(s))] for s in ("abc", "de", "fg")]
    assert sorted(window.tokens for window in read_windows(shards, 4, key=0)) == expected
    rows = torch.cat([compute_hidden_states(model, tokens)[1:] for tokens in expected])
    torch.testing.assert_close(read_rows(shards), rows, atol=1e-4, rtol=1e-4)
    assert shards.origin["bos"] == (adds_bos or bool(bos))


def test_chat_template_keeps_single_bos_and_non_special_tokens(smollm, tmp_path):
    chat = [{"role": "user", "content": "Hello there."}]
    text = smollm.tokenizer.apply_chat_template(chat, tokenize=False)
    shards = ms.collect([text], smollm, out=tmp_path, bos=True)
    (window,) = read_windows(shards, 128, key=0)
    assert window.tokens == smollm.tokenizer(text).input_ids
    assert shards.read_numbers("token").tolist() == [token for token in window.tokens if token > 2]


def test_bos_false_overrides_tokenizer_default(save_tiny_model, tmp_path):
    shards = ms.collect(["abc"], save_tiny_model("llama", True), 1, out=tmp_path, bos=False)
    assert (shards.read_texts("text"), shards.origin["bos"]) == (["b", "c"], False)


def test_windows_and_contexts_include_excluded_tokens(byte_model, tmp_path):
    shards = ms.collect(GAPPED_TEXTS, byte_model, out=tmp_path)
    expected = [byte_model.tokenizer(GAPPED_TEXTS[i]).input_ids for i in (0, 1, 3)]
    assert sorted(window.tokens for window in read_windows(shards, 128, 0)) == sorted(expected)
    rows, _ = find_mentions(shards, ["cd", "gh", "ghi", "lmn"], len(shards))
    assert read_contexts(shards, rows) == [
        ("ab</s></s>c", "d", " Mon"),
        ("</s></s></s>gh", "i", ""),
    ]


@pytest.mark.parametrize("row_limit", [2, 13, 14, 17])
def test_token_limit_counts_only_collected_rows(byte_model, tmp_path, row_limit):
    expected = ms.collect(GAPPED_TEXTS, byte_model, out=tmp_path / "all", context=8)
    shards = ms.collect(
        GAPPED_TEXTS, byte_model, out=tmp_path / "some", context=8, tokens=row_limit
    )
    torch.testing.assert_close(read_rows(shards), read_rows(expected)[:row_limit])


def test_spliced_loss_replaces_only_collected_positions(smollm, tmp_path):
    text = "11 engineers left.<|endoftext|>Then it rained all day."
    shards = ms.collect([text], smollm, out=tmp_path)
    sae = ms.train(read_rows(shards), "topk", 4, 1, samples=64, batch_size=8, progress=False)
    sae.metadata = {}
    tokens = torch.tensor(smollm.tokenizer(text).input_ids)
    positions = [i for i in range(2, len(tokens) - 1) if tokens[i] != 0]

    def splice_reconstruction(_, arguments):
        arguments[0][0, positions] = sae(arguments[0][0, positions])

    with smollm.network.model.layers[14].register_forward_pre_hook(splice_reconstruction):
        logits = smollm.network(tokens[None]).logits[0]
    expected = float(cross_entropy(logits[positions], tokens[1:][positions]))
    losses = compute_spliced_loss(sae, shards, model=smollm)
    assert (losses["spliced_loss"], losses["tokens"]) == (
        pytest.approx(expected, abs=1e-3),
        len(positions),
    )


def collect_until_interrupted(texts, model, output_directory):
    def iterate_texts():
        yield from texts
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ms.collect(iterate_texts(), model, out=output_directory)


def test_resumed_collection_matches_rows_and_exclusion_counts(smollm, tmp_path, monkeypatch):
    monkeypatch.setattr(collection, "_SORT_BUFFER_TOKENS", 1)
    texts = [SINK_TEXT, "It ends<|endoftext|> here.", "the the cat"]
    expected = ms.collect(texts, smollm, out=tmp_path / "plain")
    collect_until_interrupted(texts[:2], smollm, tmp_path / "resumed")
    resumed = ms.collect(texts, smollm, out=tmp_path / "resumed")
    assert torch.equal(read_rows(resumed), read_rows(expected))
    assert resumed.state == expected.state


def test_collect_resumes_unfinished_version_1_output(gpt2, tmp_path):
    examples = Path(__file__).parents[1] / "formats/version-1"
    directory = shutil.copytree(examples / "activations", tmp_path / "rows")
    manifest = json.loads((directory / "manifest.json").read_text())
    (directory / "manifest.json").write_text(json.dumps(manifest | {"finished": False}))
    texts = (examples / "text.txt").read_text(encoding="utf-8").splitlines()
    texts.append("So<|endoftext|> it went on.")
    resumed = ms.collect(texts, gpt2, out=directory)
    expected = ms.collect(texts, gpt2, out=tmp_path / "new")
    torch.testing.assert_close(read_rows(resumed), read_rows(expected), atol=1e-3, rtol=1e-3)
    rows = torch.arange(len(expected))
    assert read_contexts(resumed, rows) == read_contexts(expected, rows)
    tokens = sorted(window.tokens for window in read_windows(resumed, 128, 0))
    assert tokens == sorted(gpt2.tokenizer(texts).input_ids)
    assert resumed.origin.items() < expected.origin.items()


def test_legacy_record_uses_tokenizer_default_bos(save_tiny_model, tmp_path):
    model = LanguageModel(save_tiny_model("llama", adds_bos=True), 1)
    ms.collect(["abc"], model, out=tmp_path)
    record = json.loads((tmp_path / "activations.json").read_text()) | {"bos": False}
    del record["tokenizer_bos"], record["weights_checksum"]
    (tmp_path / "activations.json").write_text(json.dumps(record))
    shard_path = tmp_path / "shard-00000.safetensors"
    tensors = {name: t.clone() for name, t in load_file(shard_path).items() if "skip" not in name}
    save_file(tensors, shard_path)
    assert ms.collect(["abc"], model, out=tmp_path).origin["bos"] is True
    with pytest.raises(ms.UserError, match="different activations"):
        ms.collect(["abc"], model, out=tmp_path, bos=False)
