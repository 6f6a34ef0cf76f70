from types import SimpleNamespace

import pytest
import torch

import manifold_sae as ms


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("matching_pursuit", {"max_iterations": 3}),
        ("matching_pursuit", {"max_iterations": 3, "apply_b_dec_to_input": False}),
        ("befond", {"n_inference_steps": 2}),
        ("topk", {"k": 3, "training": True, "use_sparse_activations": True}),
        ("topk_bsf", {"k": 2, "block_size": 4, "rescale_acts_by_decoder_norm": True}),
    ],
)
def test_adapted_sae_matches_saelens_outputs(make_saelens_sae, assert_outputs, x, name, config):
    external = make_saelens_sae(name, **config)
    sae = ms.adapt(external)
    assert_outputs(sae, x, external.encode(x).to_dense(), external(x))
    assert torch.equal(sae.groups, getattr(external, "latent_block_ids", torch.arange(24)))


def test_adapted_sae_has_same_scores_as_original():
    world = ms.load_world("tiny")
    oracle = world.oracle_sae()
    external = SimpleNamespace(
        encode=lambda x: oracle.encode(x).to_dense().double(),
        decode=lambda codes: codes @ oracle.W_dec.double() + oracle.b_dec,
        W_dec=oracle.W_dec.double(),
    )
    adapted, original = (
        ms.evaluate(sae, world, 3000, geometry=False)
        for sae in (ms.adapt(external, groups=oracle.groups), oracle)
    )
    for key in ("l0", "fvu", "mcc", "f1"):
        assert adapted.standard[key] == pytest.approx(original.standard[key], rel=1e-4)
    assert adapted.summary["recovery"] == pytest.approx(original.summary["recovery"], abs=1e-4)


def test_adapt_accepts_bfloat16_sae(make_saelens_sae, x):
    external = make_saelens_sae("standard").to(torch.bfloat16)
    assert (ms.adapt(external)(x) - external(x)).norm() < 0.02 * external(x).norm()


def test_adapt_rejects_unsupported_objects(make_saelens_sae, tmp_path):
    external = make_saelens_sae("standard")
    parts = {"encode": external.encode, "decode": external.decode, "W_dec": external.W_dec}
    cases = [
        (torch.nn.Linear(2, 2), "has no encode, decode, W_dec"),
        (SimpleNamespace(**parts | {"encode": lambda x: (x, x)}), r"encode must give \[n, 24\]"),
        (SimpleNamespace(**parts | {"decode": lambda c: external.decode(c).relu()}), "affine"),
        (make_saelens_sae("standard", normalize_activations="layer_norm"), "use load_sae"),
    ]
    for other, message in cases:
        with pytest.raises(ms.UserError, match=message):
            ms.adapt(other)
    with pytest.raises(ms.UserError, match="24 integers"):
        ms.adapt(external, groups=[0, 1])
    for write in (ms.SAE.save, ms.export_sae):
        with pytest.raises(ms.UserError, match="cannot be saved"):
            write(ms.adapt(external), tmp_path)
