import pytest
import torch
from datasets import Dataset
from sae_lens import CacheActivationsRunner, CacheActivationsRunnerConfig
from sae_lens.load_model import load_model

import manifold_sae as ms
from manifold_sae.sources import open_activations

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
HOOKS = {GPT2: ("transformer.h.1", 768), SMOLLM: ("model.layers.13", 576)}


@pytest.fixture(scope="module")
def write_cache():
    """Return a function that runs SAELens's cache runner, and returns its rows and their tokens."""
    models = {}

    def run_cache_runner(directory, sequences, model_name=GPT2, **options):
        hook_name, d = HOOKS[model_name]
        config = CacheActivationsRunnerConfig(
            dataset_path="in memory",
            model_name=model_name,
            model_class_name="AutoModelForCausalLM",
            model_from_pretrained_kwargs={"dtype": torch.float32},
            model_batch_size=2,
            hook_name=hook_name,
            d_in=d,
            training_tokens=8 * len(range(8)[slice(*options.get("seqpos_slice", (None,)))]),
            context_size=8,
            buffer_size_gb=1e-4,
            device="cpu",
            new_cached_activations_path=str(directory),
            **options,
        )

        def load_model_once(**arguments):
            if model_name not in models:
                models[model_name] = load_model(**arguments)
            return models[model_name]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sae_lens.cache_activations_runner.load_model", load_model_once)
            CacheActivationsRunner(config, override_dataset=Dataset.from_dict(sequences)).run()
        cached = Dataset.load_from_disk(directory).with_format("torch")[:]
        return cached[hook_name], cached["token_ids"]

    return run_cache_runner


def read_rows(source):
    return source.take(torch.arange(len(source)))


SEQUENCES = {"tokens": torch.arange(1000, 1128).view(16, 8).tolist()}


@pytest.mark.parametrize("prepend_bos", [False, True])
@pytest.mark.pitfall("cache files")
@pytest.mark.network
@pytest.mark.slow
def test_shuffled_cache_excludes_first_tokens(write_cache, tmp_path, prepend_bos):
    x, _ = write_cache(tmp_path, SEQUENCES, prepend_bos=prepend_bos, shuffle=True)
    assert len(list(tmp_path.glob("data*.arrow"))) > 1
    assert list(tmp_path.glob("cache*.arrow"))  # the permutation, which is not data
    source = open_activations(tmp_path)
    assert torch.equal(read_rows(source), x[:, 1:].flatten(0, 1))
    assert source.find_sequence_starts().tolist() == list(range(0, 7 * len(x), 7))
    assert source.origin["site"] == "transformer.h.1"


@pytest.mark.pitfall("cache files")
@pytest.mark.network
@pytest.mark.slow
def test_sliced_cache_keeps_all_rows(write_cache, tmp_path):
    x, _ = write_cache(tmp_path, SEQUENCES, seqpos_slice=(2, None))
    assert x.shape[1] == 6
    assert torch.equal(read_rows(open_activations(tmp_path)), x.flatten(0, 1))


@pytest.mark.pitfall("cache BOS")
@pytest.mark.network
@pytest.mark.slow
def test_bos_tokens_inside_sequences_are_excluded(write_cache, tmp_path):
    texts = [f"It rained {word}." for word in ("on us", "in the old town", "a lot")] * 9
    x, token_ids = write_cache(tmp_path, {"text": texts}, SMOLLM)
    assert (token_ids[:, 1:] == 1).any()
    source = open_activations(tmp_path)
    assert torch.equal(read_rows(source), x[token_ids != 1])
    sae = ms.train(source, "topk", 8, 2, samples=16, batch_size=8, progress=False)
    sae.metadata = {"hook_name": "blocks.14.hook_resid_post"}
    with pytest.raises(ms.UserError, match="trained on layer 15, not 14"):
        ms.evaluate(sae, source)


def test_text_dataset_and_corrupt_cache_are_rejected(tmp_path):
    Dataset.from_dict({"text": ["a b"]}).save_to_disk(tmp_path)
    with pytest.raises(ms.UserError, match="msae collect"):
        open_activations(tmp_path)
    next(tmp_path.glob("*.arrow")).write_bytes(b"junk")
    with pytest.raises(ms.UserError, match="not an Arrow file"):
        open_activations(tmp_path)
    next(tmp_path.glob("*.arrow")).unlink()
    with pytest.raises(ms.UserError, match="no such file"):
        open_activations(tmp_path)
