from unittest.mock import patch

import pytest

import manifold_sae as ms
from manifold_sae.core.files import read_document
from manifold_sae.training.trainer import Trainer


@pytest.mark.slow
def test_replicate_adds_a_second_seed_to_a_finished_exploration(save_tiny_model, tmp_path):
    texts, model = ["The quick brown fox jumps over the lazy dog."] * 20, save_tiny_model("gpt2")
    settings = {"arch": "grouped", "width": 12, "l0": 3, "samples": 1024, "batch_size": 256}
    settings |= {"seed": 4, "concepts": [], "out": tmp_path, "progress": False}

    def list_replications(**options):
        summary = ms.explore(texts, model, 1, **settings, **options)
        return [record["replication"] for record in summary["features"]]

    assert set(list_replications()) == {None}
    modified = (tmp_path / "sae" / "sae.safetensors").stat().st_mtime_ns
    replications = list_replications(replicate=True)
    assert all(replications)
    assert (tmp_path / "sae" / "sae.safetensors").stat().st_mtime_ns == modified
    first, second = (read_document(tmp_path / n / "run.json", "run") for n in ("sae", "replicate"))
    assert second == first | {"training": first["training"] | {"seed": 5}}
    with patch.object(Trainer, "advance", pytest.fail):
        assert list_replications(replicate=True) == replications
