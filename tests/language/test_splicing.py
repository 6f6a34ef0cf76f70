import pytest
import torch
from torch.nn.functional import cross_entropy

import manifold_sae as ms
from manifold_sae.language.splicing import compute_spliced_loss
from manifold_sae.sources.recognition import select_scoring_rows

TEXTS = ["The bank said on Friday that its profits had risen sharply.", "It is a small world."]


def compute_reference_loss(model, edit):
    """Compute the mean loss with a hook on the full network, without skipping or batching."""
    losses = []

    def apply_edit(_, arguments):
        stream = arguments[0]
        return (torch.cat([stream[:, :1], edit(stream[:, 1:])], 1), *arguments[1:])

    with model.network.transformer.h[model.layer].register_forward_pre_hook(apply_edit):
        for text in TEXTS:
            tokens = model.tokenizer(text, return_tensors="pt").input_ids
            logits = model.network(tokens).logits[0, 1:-1]
            losses.append(cross_entropy(logits, tokens[0, 2:], reduction="none"))
    return float(torch.cat(losses).mean())


def test_spliced_losses_match_reference_hook(gpt2, tmp_path):
    shards = ms.collect(TEXTS, gpt2, out=tmp_path)
    sae = ms.train(shards, "batchtopk", 8, 2, samples=1000, batch_size=50, progress=False)
    losses = compute_spliced_loss(sae, shards, model=gpt2)
    edits = {"clean": lambda x: x, "spliced": sae, "zero": torch.zeros_like}
    for name, edit in edits.items():
        assert losses[f"{name}_loss"] == pytest.approx(compute_reference_loss(gpt2, edit), abs=1e-3)
    assert losses["clean_loss"] < losses["spliced_loss"] < losses["zero_loss"]


def test_identity_sae_adds_no_loss(build_identity_sae, shards):
    losses = ms.evaluate(build_identity_sae(16), shards.directory, tokens=100).language
    assert (losses["loss_added"], losses["kl"]) == pytest.approx((0, 0), abs=1e-4)
    assert 100 <= losses["tokens"] < 110
    assert ms.evaluate(build_identity_sae(16), shards, tokens=0).language is None


def test_spliced_loss_rejects_mismatched_model(build_identity_sae, shards, gpt2):
    with pytest.raises(ms.UserError, match="no longer the model"):
        compute_spliced_loss(build_identity_sae(16), shards, model=gpt2)


def test_spliced_loss_scores_only_validation_rows(toy_model, shards):
    sae = ms.train(shards, "topk", 16, 4, samples=1000, batch_size=100, progress=False)
    selection = select_scoring_rows(sae.metadata, shards).rows
    documents = shards.read_numbers(
        "document", selection.get_parent_indices(torch.arange(len(selection)))
    )
    assert len(selection) < len(shards) / 5
    expected = len(documents) - len(documents.unique())  # a window's last row has no target
    actual = compute_spliced_loss(sae, shards, model=toy_model)["tokens"]
    assert abs(actual - expected) <= len(documents.unique())
