"""Placement of a language model on a GPU, and streamed training there."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, TokenizersBackend

import manifold_sae as ms
from manifold_sae.language.model import LanguageModel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")

TOKENS = list(range(40, 60))
OFFLOADING_MAP = {"model.embed_tokens": 0, "model.layers.0": 0, "model.rotary_emb": 0}
OFFLOADING_MAP |= dict.fromkeys(
    ["model.layers.1", "model.layers.2", "model.norm", "lm_head"], "cpu"
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    directory = tmp_path_factory.mktemp("llama")
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    TokenizersBackend(tokenizer_object=backend).save_pretrained(directory)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    torch.manual_seed(0)
    network = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=3, **sizes))
    network.bfloat16().save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize("device_map", [None, "auto", OFFLOADING_MAP])
@pytest.mark.parametrize("site", ["blocks.2.hook_resid_pre", "blocks.1.hook_resid_mid"])
@pytest.mark.parametrize("truncate", [False, True])
def test_placed_model_matches_cpu(llama, device_map, site, truncate):
    reference = LanguageModel(llama, device="cpu", site=site)
    model = LanguageModel(
        llama, None, "bfloat16", site=site, device_map=device_map, truncate=truncate
    )
    assert (model.device.type, model.origin) == ("cuda", reference.origin)
    actual, expected = (m.compute_activations([TOKENS])[0].x for m in (model, reference))
    assert (actual - expected).norm() < 0.02 * expected.norm()
    if not truncate:
        actual, expected = (m.compute_logits(TOKENS, expected[None]) for m in (model, reference))
        assert (actual.cpu() - expected).norm() < 0.02 * expected.norm()


def test_streamed_training_matches_cpu(llama):
    documents, fvus = torch.randint(256, (1000, 65)).tolist(), []
    for device in ("cuda", "cpu"):
        stream = ms.stream_activations(documents, llama, 1, buffer_size=8192, device=device)
        settings = {"samples": 50_000, "batch_size": 256, "device": device, "progress": False}
        fvus.append(ms.train(stream, "batchtopk", 128, 8, **settings).metadata["validation_fvu"])
    assert fvus[0] == pytest.approx(fvus[1], abs=0.02)
