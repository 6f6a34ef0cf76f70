from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    TokenizersBackend,
)

import manifold_sae as ms
from manifold_sae.language.model import LanguageModel

DOWNLOADING_FIXTURES = {"gpt2", "smollm", "toy_directory"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test of this directory that depends on a downloaded model or tokenizer."""
    for item in items:
        if item.path.parent == Path(__file__).parent and DOWNLOADING_FIXTURES & {
            *item.fixturenames
        }:
            item.add_marker(pytest.mark.network)
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def gpt2():
    return LanguageModel("openai-community/gpt2", 7, device="cpu")


@pytest.fixture(scope="session")
def smollm():
    return LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct", 14, device="cpu")


@pytest.fixture(scope="session")
def open_smollm(smollm):
    """Return a function that hooks the session's SmolLM2 network at another layer or site."""

    def open_model(**options):
        with patch.multiple(
            "manifold_sae.language.model",
            load_network=lambda _: smollm.network,
            load_tokenizer=lambda _: smollm.tokenizer,
        ):
            return LanguageModel(smollm.name, device="cpu", **options)

    return open_model


@pytest.fixture(scope="session")
def save_tiny_model(tmp_path_factory):
    """Return a function that saves a random model of a given type, with a byte tokenizer."""

    def save_model(model_type, adds_bos=False, seed=0, **options):
        directory = tmp_path_factory.mktemp(model_type)
        tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        if adds_bos:
            backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
        tokenizer = TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
        sizes |= {"vocab_size": len(tokens), "bos_token_id": 0, "eos_token_id": 1}
        config = AutoConfig.for_model(model_type, initializer_range=0.3, **sizes | options)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            AutoModelForCausalLM.from_config(config).save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        return str(directory)

    return save_model


@pytest.fixture(scope="session")
def toy_directory(tmp_path_factory):
    """The directory of a random 16-dimensional Llama with GPT-2's tokenizer."""
    directory = tmp_path_factory.mktemp("toy")
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=3, initializer_range=0.3, **sizes
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def toy_model(toy_directory):
    return LanguageModel(str(toy_directory), 1, device="cpu")


@pytest.fixture(scope="session")
def texts():
    return [f"On day {day} it rained{' and' * (day % 3)} more." for day in range(500)]


@pytest.fixture(scope="session")
def shards(toy_model, texts, tmp_path_factory):
    return ms.collect(texts, toy_model, out=tmp_path_factory.mktemp("shards"), progress=False)


@pytest.fixture(scope="session")
def build_identity_sae():
    """Return a function that builds a lossless SAE, with latents for ± each basis vector."""

    def build_sae(d):
        sae = ms.train(torch.randn(64, d), "relu", 2 * d, samples=1, progress=False)
        rows = torch.cat([torch.eye(d), -torch.eye(d)])
        for weights, value in {
            sae.W_dec: rows,
            sae.encoder: rows,
            sae.b_enc: 0,
            sae.b_dec: 0,
        }.items():
            weights[:] = value
        return sae

    return build_sae
