import json
from pathlib import Path

import numpy as np
import pytest
import torch

import manifold_sae as ms
from manifold_sae.saes import SAESpec


@pytest.fixture
def sae(msae, monkeypatch):
    """Save rows as `x.npy`, and an SAE with one two-latent group as `sae`."""
    monkeypatch.setenv("MSAE_CACHE", "cache")
    np.save("x.npy", x := ms.load_world("tiny").sample(400).x)
    sae = SAESpec(arch="topk", d_in=x.shape[1], width=16, l0=4).build().requires_grad_(False)
    sae.initialise(x, torch.Generator().manual_seed(0))
    sae.groups[1] = 0
    sae.save("sae")
    return sae


def test_page_writes_each_named_page(msae, sae):
    output = json.loads(msae("page sae x.npy 3 group-0 --json").stdout)
    index = ms.index_latents(sae, "x.npy")
    assert output["index"] == str(index.directory)
    assert output["pages"] == [index.build_page(3).to_dict(), index.build_page(group=0).to_dict()]
    paths = sorted(Path().glob("runs/pages-sae-x-*/*"))
    assert [path.name for path in paths] == ["group-0.html", "latent-3.html"]


@pytest.mark.slow
def test_page_takes_groups_from_a_discovery(msae, sae):
    discovery = ms.discover(sae, "x.npy")
    discovery.save("found")
    output = json.loads(msae("page sae x.npy group-0 --groups found --out pages --json").stdout)
    assert output["pages"][0]["threshold"] == discovery.features[0].threshold > 0
    assert "has no family 2" in msae("page sae x.npy family-2 --groups found", 2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("16", "latents 0 to 15"),
        ("group-1", "not a label"),
        ("family-1", "--groups DIR"),
        ("circle", "NAME must be"),
        ("1 --samples 0", "samples=0"),
        ("1 --cache x.npy", "is a file"),
    ],
)
def test_page_rejects_invalid_input_before_encoding(msae, sae, arguments, message):
    assert message in msae(f"page sae x.npy {arguments}", 2).stderr
    assert not Path("cache").exists()
