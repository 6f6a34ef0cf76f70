"""Study metrics and the Jupyter card of a planted world."""

import pytest
import torch
from torch.nn.functional import normalize

import manifold_sae as ms
from manifold_sae.saes import SAESpec
from manifold_sae.studies.dictionary_metrics import compute_dictionary_metrics
from manifold_sae.studies.extras import score_hidden_parents
from manifold_sae.studies.label_free_metrics import compute_label_free_metrics

PLANTING = {
    "scalars": {"count": 3, "rates": {"min": 0.05, "max": 0.2}, "magnitude": 2},
    "manifolds": [{"shape": "circle", "rate": 0.1, "magnitude": 2, "parent": 0}],
}


@pytest.fixture(scope="module")
def world():
    return ms.plant(torch.randn(3000, 64, generator=torch.Generator().manual_seed(0)), PLANTING)


def test_metrics_read_each_test_row_once(world, monkeypatch):
    sae, inputs = world.oracle_sae(), []
    encode = sae.encode
    monkeypatch.setattr(sae, "encode", lambda x: inputs.append(x) or encode(x))
    metrics = compute_dictionary_metrics(sae, world)
    compute_label_free_metrics(sae, world)
    assert (metrics["scalars_found"], metrics["manifolds_found"]) == (3, 1)
    expected = world.get_split("test").rows(0, 0, len(world.background.splits["test"]))
    assert len(inputs) == 2
    for x in inputs:
        torch.testing.assert_close(x[:, 0].sort().values, expected[:, 0].sort().values)


def test_background_latent_near_planted_direction_is_not_counted_as_split(world):
    oracle, sae = world.oracle_sae(), SAESpec(arch="least_squares", d_in=64, width=4).build()
    background_axis = torch.linalg.svd(world.dictionary).Vh[-1]
    state = {
        "W_dec": torch.cat([world.directions, normalize(world.directions[:1] + background_axis)]),
        "encoder": torch.cat([oracle.encoder[:3], background_axis[None]]),
        "threshold": torch.cat([oracle.threshold[:3], torch.ones(1)]),
        "b_dec": world.bias,
    }
    sae.load_state_dict(sae.state_dict() | state)
    metrics = compute_dictionary_metrics(sae, world)
    assert metrics["firings"][3] > 50
    assert metrics["latents_per_scalar"] == 1


def test_hidden_parents_keep_background(world):
    hidden = world.hide_scalars(torch.tensor([0]))
    batch = world.sample(200)
    expected = batch.x - batch.scalars.to_dense()[:, :1] * world.directions[0]
    torch.testing.assert_close(hidden.sample(200).x, expected, atol=1e-4, rtol=0)
    sae = world.oracle_sae()
    seen = ms.evaluate(sae, world, 1000, geometry=False, discover=False).manifolds
    scores = score_hidden_parents(sae, world, seen, 1000, 0)
    assert scores["detection_parent_seen"] > 0.95
    assert scores["detection_parent_hidden"] > 0.95


def test_card_describes_background_instead_of_noise(world):
    card = world._repr_html_()
    assert "Planted world: custom" in card
    assert f"{len(world.background.splits['training']):,}" in card
    assert "noise" not in card
