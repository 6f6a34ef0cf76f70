import numpy as np
import pandas as pd
import pytest
import torch

D, WIDTH, K, ROWS = 24, 96, 6, 60


@pytest.fixture
def content():
    """The contents of a checkpoint, with nearly tied weights so that it reconstructs its input."""
    generator = torch.Generator().manual_seed(0)

    def sample_normal(*shape):
        return torch.randn(*shape, generator=generator)

    atoms = torch.nn.functional.normalize(sample_normal(WIDTH, D))
    state = {
        "W_enc": 0.5 * atoms.T + 0.02 * sample_normal(D, WIDTH),
        "b_enc": 0.05 * sample_normal(WIDTH),
        "W_dec": atoms * (1 + 0.3 * sample_normal(WIDTH, 1)),
        "b_pre": 0.2 * sample_normal(D),
    }
    return {
        "state_dict_bf16": {name: tensor.bfloat16() for name, tensor in state.items()}
        | {"steps_since_fire": torch.zeros(WIDTH, dtype=torch.long)},
        "d_in": D,
        "n_feats": WIDTH,
        "k": K,
        "batchtopk": True,
        "aux_k": 8,
        "x_mean": 0.03 * sample_normal(D),
        "scale": 0.02,
        "final_metrics": {"fvu": 0.5, "dead": float("nan")},
    }


@pytest.fixture
def save_checkpoint(tmp_path):
    def save_content(content, **options):
        torch.save(content, tmp_path / "sae.pt", **options)
        return tmp_path / "sae.pt"

    return save_content


@pytest.fixture
def checkpoint(content, save_checkpoint):
    return save_checkpoint(content)


@pytest.fixture
def x(content):
    noise = torch.randn(ROWS, D, generator=torch.Generator().manual_seed(1))
    return (content["x_mean"] + content["scale"] * noise).numpy()


@pytest.fixture
def table():
    rng = np.random.default_rng(2)
    words = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat"]
    return pd.DataFrame(
        {
            "id": [f"s{row:03}" for row in range(ROWS)],
            "text": [" ".join(rng.choice(words, 3 + row % 11)) for row in range(ROWS)],
            "chrf": rng.random(ROWS).round(3),
            "fabrication": rng.choice(["Yes", "no"], ROWS),
        }
    )


@pytest.fixture(scope="session")
def minilm(tmp_path_factory):
    """A tiny random model in sentence-transformers' format, with a 16-token limit."""
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizer

    directory = tmp_path_factory.mktemp("bert")
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat dog sat ran on a mat".split()  # noqa: SIM905
    vocabulary = {word: index for index, word in enumerate(words)}
    BertTokenizer(vocabulary, model_max_length=16).save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(words), hidden_size=D, **sizes)).save_pretrained(directory)
    SentenceTransformer(str(directory), device="cpu").save(
        str(directory / "st"), create_model_card=False
    )
    return str(directory / "st")
