import json
import shutil
import sys

import pandas as pd
import pytest
import torch

import manifold_sae as ms
from manifold_sae.sentences import decompose, embed, embedding, encoders

pytestmark = pytest.mark.slow  # importing sentence-transformers takes seconds

TEXTS = ["the cat sat on a mat", "a dog", "the dog ran " * 30, "cat"]


@pytest.fixture(scope="module", params=["right", "left"])
def sonar(request, tmp_path_factory):
    """A tiny random encoder in SONAR's format, with left or right padding."""
    from transformers import M2M100Config, NllbTokenizer
    from transformers.models.m2m_100.modeling_m2m_100 import M2M100Encoder

    directory = tmp_path_factory.mktemp("sonar")
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *"▁acdeghmnorst"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = NllbTokenizer(vocabulary, model_max_length=40, padding_side=request.param)
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    M2M100Encoder(M2M100Config(vocab_size=len(tokenizer), d_model=8, **sizes)).save_pretrained(
        directory
    )
    return directory


@pytest.mark.pitfall("padding")
@pytest.mark.pitfall("cut sentences")
def test_sonar_embedding_equals_unbatched_mean_pooling(sonar, tmp_path):
    from transformers import AutoTokenizer
    from transformers.models.m2m_100.modeling_m2m_100 import M2M100Encoder

    embeddings = embed(TEXTS, sonar, language="fra_Latn", batch_size=3, out=tmp_path / "fr")
    tokenizer, network = AutoTokenizer.from_pretrained(sonar), M2M100Encoder.from_pretrained(sonar)
    for text, row, tokens in zip(TEXTS, embeddings.x, embeddings.table["tokens"], strict=True):
        pieces = tokenizer.tokenize(text)
        ids = tokenizer.convert_tokens_to_ids(["fra_Latn", *pieces[:38], "</s>"])
        torch.testing.assert_close(row, network(torch.tensor([ids])).last_hidden_state[0].mean(0))
        assert tokens == len(pieces) + 2
    assert embeddings.cut == 1
    assert not torch.allclose(embeddings.x, embed(TEXTS, sonar, out=tmp_path / "en").x)
    with pytest.raises(ms.UserError, match="did you mean 'fra_Latn'"):
        embed(TEXTS, sonar, language="fra_latn", out=tmp_path / "other")


@pytest.mark.pitfall("padding")
def test_left_padding_does_not_change_embeddings(minilm, tmp_path):
    settings = shutil.copytree(minilm, tmp_path / "left") / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"padding_side": "left"}))
    expected = embed(TEXTS, minilm, batch_size=1, out=tmp_path / "alone")
    torch.testing.assert_close(embed(TEXTS, tmp_path / "left", out=tmp_path / "out").x, expected.x)


def test_embed_matches_sentence_transformers_and_keeps_columns(minilm, tmp_path):
    from sentence_transformers import SentenceTransformer

    records = [{"text": text, "id": 2**60 + n, "tokens": ["a"]} for n, text in enumerate(TEXTS)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
    embeddings = embed(tmp_path / "t.jsonl", minilm, out=tmp_path / "out")
    expected = SentenceTransformer(minilm).encode(TEXTS, batch_size=1, convert_to_tensor=True)
    torch.testing.assert_close(embeddings.x, expected)
    assert embeddings.table["tokens"].tolist() == [8, 4, 92, 3]
    assert embeddings.table.iloc[1].tolist() == ["a dog", 4, 2**60 + 1, ["a"]]


def test_embed_resumes_after_interrupt_and_rejects_changed_input(minilm, tmp_path, monkeypatch):
    expected, batches = embed(TEXTS, minilm, out=tmp_path / "whole"), []
    encode = encoders.SentenceTransformerEncoder.encode

    def encode_with_interrupt(self, texts, batch_size):
        batches.append(texts)
        if len(batches) == 2:
            raise KeyboardInterrupt
        return encode(self, texts, batch_size)

    monkeypatch.setattr(embedding, "_CHUNK_SIZE", 2)
    monkeypatch.setattr(encoders.SentenceTransformerEncoder, "encode", encode_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        embed(TEXTS, minilm, out=tmp_path / "out")
    resumed = embed(TEXTS, minilm, out=tmp_path / "out")
    assert batches == [TEXTS[:2], TEXTS[2:], TEXTS[2:]]
    torch.testing.assert_close(resumed.x, expected.x)
    pd.testing.assert_frame_equal(resumed.table, expected.table)
    with pytest.raises(ms.UserError, match="holds a different"):
        embed(TEXTS[::-1], minilm, out=tmp_path / "out")


def test_table_join_counts_unmatched_rows(minilm, checkpoint, tmp_path):
    source = pd.DataFrame({"text": ["cat", "", "dog", "cat", "mat"], "id": list("abcde")})
    embeddings = embed(source, minilm, out=tmp_path / "out")
    scores = pd.DataFrame({"text": ["dog", "cat", "ran", "cat", "dog"], "score": [1, 2, 3, 4, 5]})
    result = decompose(checkpoint, embeddings, scores)
    assert result.rows["score"].fillna(0).tolist() == [2, 1, 4, 0]
    counts = {"by": "text", "missing": 1, "unused": 2, "duplicate": 2, "differing": 0}
    assert result.summary["input"]["join"] == counts
    assert "Sentences missing from the table: 1." in result.summary["warnings"]

    result = decompose(checkpoint, embeddings, scores, join="row")
    assert result.rows["score"].tolist() == [1, 3, 4, 5]
    assert result.summary["input"]["join"]["differing"] == 3
    assert "table_id" not in decompose(checkpoint, embeddings, source).rows
    array_rows = decompose(checkpoint, embeddings.x, TEXTS, model=minilm).rows
    assert (array_rows["tokens"].tolist(), array_rows["words"].tolist()) == (
        [8, 4, 92, 3],
        [6, 2, 90, 1],
    )


def test_embed_rejects_invalid_arguments(minilm, tmp_path, monkeypatch):
    def assert_rejected(message, text=TEXTS, model=minilm, **options):
        with pytest.raises(ms.UserError, match=message):
            embed(text, model, out=tmp_path / "out", **options)

    assert_rejected("name one with --column: it has 'line'", pd.DataFrame({"line": TEXTS}))
    assert_rejected("text column is empty", pd.DataFrame({"text": [" "], "id": [1]}))
    assert_rejected("takes no language code", language="fra_Latn")
    assert_rejected("at least 1", batch_size=0)
    assert_rejected("cannot load", model=tmp_path)
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert_rejected("pip install 'sentence-transformers")
    assert not (tmp_path / "out").exists()


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.pitfall("encoder prompt")
@pytest.mark.parametrize(
    ("prompts", "default_name", "prompt_name", "prompt_token_count"),
    [
        ({"document": "on a mat ", "query": "the "}, None, None, 3),
        ({"document": "on a mat ", "query": "the "}, "query", None, 3),
        ({"document": "on a mat ", "query": "the "}, None, "query", 1),
        ({"query": "the "}, "query", None, 0),
    ],
)
def test_embed_equals_encode_document_and_counts_prompt_tokens(
    minilm, tmp_path, prompts, default_name, prompt_name, prompt_token_count
):
    from sentence_transformers import SentenceTransformer

    model = shutil.copytree(minilm, tmp_path / "model")
    config = model / "config_sentence_transformers.json"
    update_json(config, prompts=prompts, default_prompt_name=default_name)
    texts = ["a dog", "cat " * 12, "cat " * 14]
    result = embed(texts, model, prompt_name=prompt_name, out=tmp_path / "out")
    expected = SentenceTransformer(str(model)).encode_document(texts, prompt_name=prompt_name)
    torch.testing.assert_close(result.x, torch.from_numpy(expected))
    assert (result.table["tokens"] - prompt_token_count).tolist() == [4, 14, 16]
    assert result.cut == {0: 0, 1: 1, 3: 2}[prompt_token_count]
    with pytest.raises(ms.UserError, match="did you mean 'query'"):
        embed(texts, model, prompt_name="querry", out=tmp_path / "other")


def change_last_embedding_row(model):
    from safetensors.torch import load_file, save_file

    weights = load_file(model / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][-1, 0] += 1
    save_file(weights, model / "changed.safetensors", {"format": "pt"})
    (model / "changed.safetensors").replace(model / "model.safetensors")


def add_normalization(model):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize

    saved = str(model.with_name("normalized"))
    SentenceTransformer(str(model)).append(Normalize()).save(saved, create_model_card=False)
    shutil.copytree(saved, model, dirs_exist_ok=True)


ENCODER_CHANGES = {
    "prompt": lambda model: update_json(
        model / "config_sentence_transformers.json", prompts={"document": "the "}
    ),
    "pooling": lambda model: update_json(model / "1_Pooling/config.json", pooling_mode="cls"),
    "length": lambda model: update_json(model / "tokenizer_config.json", model_max_length=8),
    "config": lambda model: update_json(model / "config.json", layer_norm_eps=0.1),
    "normalization": add_normalization,
    "weights": change_last_embedding_row,
}


@pytest.mark.parametrize("is_legacy", [False, True])
@pytest.mark.parametrize("change", ENCODER_CHANGES)
def test_embed_rejects_output_of_other_encoder_settings(minilm, tmp_path, change, is_legacy):
    model, output_directory = shutil.copytree(minilm, tmp_path / "model"), tmp_path / "out"
    expected = embed(TEXTS, model, out=output_directory).x
    if is_legacy:
        record = json.loads((output_directory / "activations.json").read_text())
        del record["prompt"], record["encoder"]
        (output_directory / "activations.json").write_text(json.dumps(record))
    assert torch.equal(embed(TEXTS, model, out=output_directory).x, expected)
    ENCODER_CHANGES[change](model)
    with pytest.raises(ms.UserError, match=r"holds (a different|embeddings from other)"):
        embed(TEXTS, model, out=output_directory)
