"""SAEs that SAELens saved have the same outputs after import."""

import json

import pytest
import sae_lens
import torch
from sae_lens import registry
from sae_lens.training.activation_scaler import ActivationScaler
from safetensors.torch import load_file, save_file

import manifold_sae as ms

RESCALED = {"rescale_acts_by_decoder_norm": True}
INFERENCE = [
    ("standard", {}),
    ("gated", {}),
    ("jumprelu", {}),
    ("topk", {"k": 5}),
    ("topk", {"k": 5} | RESCALED),
    ("abstopk", {"k": 5} | RESCALED),
    ("topk_bsf", {"k": 2, "block_size": 3}),
    ("topk_bsf", {"k": 2, "block_size": 3} | RESCALED),
    ("jumprelu_bsf", {"block_size": 4}),
]
TRAINING = {
    "standard": {},
    "gated": {},
    "jumprelu": {},
    "topk": {"k": 5},
    "abstopk": {"k": 5},
    "batchtopk": {"k": 5},
    "matryoshka_batchtopk": {"k": 5, "matryoshka_widths": [6, 24]},
    "topk_bsf": {"k": 2, "block_size": 3},
    "batchtopk_bsf": {"k": 2, "block_size": 3},
    "jumprelu_bsf": {"block_size": 4},
}
UNSUPPORTED = sorted(
    registry.SAE_CLASS_REGISTRY.keys() - {name for name, _ in INFERENCE} - {"manifold_sae"}
)


def compute_outputs(sae, x):
    codes = sae.encode(x)
    return codes, sae.decode(codes)


def edit_config(directory, **changes):
    path = directory / "cfg.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(directory, **changes):
    path = directory / "sae_weights.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


@pytest.mark.slow
@pytest.mark.parametrize("normalization", ["none", "constant_norm_rescale", "layer_norm"])
@pytest.mark.parametrize("subtract", [True, False])
@pytest.mark.parametrize(("name", "config"), INFERENCE)
def test_inference_sae_round_trips_through_import_save_and_export(
    make_saelens_sae, assert_outputs, x, tmp_path, name, config, subtract, normalization
):
    reference = make_saelens_sae(
        name, apply_b_dec_to_input=subtract, normalize_activations=normalization, **config
    )
    reference.save_model(tmp_path / "saelens")
    imported = ms.load_sae(tmp_path / "saelens")
    assert_outputs(imported, x, *compute_outputs(reference, x))
    assert not imported.trainable
    assert torch.equal(imported.groups, getattr(reference, "latent_block_ids", torch.arange(24)))

    imported.save(tmp_path / "imported")
    assert_outputs(ms.load_sae(tmp_path / "imported"), x, *compute_outputs(reference, x))

    exported = sae_lens.SAE.load_from_disk(ms.export_sae(imported, tmp_path / "exported"))
    assert type(exported).__module__.startswith("sae_lens")
    assert_outputs(imported, x, *compute_outputs(exported, x))


@pytest.mark.parametrize(
    "normalization", ["none", "expected_average_only_in", "covariance_whitening"]
)
@pytest.mark.parametrize("name", TRAINING)
def test_imported_checkpoint_accepts_unnormalized_inputs(
    make_saelens_sae, assert_outputs, x, tmp_path, name, normalization
):
    training = make_saelens_sae(
        name, training=True, normalize_activations=normalization, **TRAINING[name]
    )
    scaler = ActivationScaler()
    if normalization == "expected_average_only_in":
        scaler.estimate_scaling_factor(12, iter([x]), 1)
    if normalization == "covariance_whitening":
        scaler.estimate_whitening(12, iter([x]), 1)
    training.save_model(tmp_path / "checkpoint")
    scaler.save(str(tmp_path / "checkpoint" / "activation_scaler.json"))
    training.save_inference_model(tmp_path / "final")
    codes, scaled = compute_outputs(
        sae_lens.SAE.load_from_disk(tmp_path / "final"), scaler.scale(x)
    )
    assert_outputs(ms.load_sae(tmp_path / "checkpoint"), x, codes, scaler.unscale(scaled))


def test_missing_scaling_factor_warns(make_saelens_sae, assert_outputs, x, tmp_path):
    reference = make_saelens_sae("standard", normalize_activations="expected_average_only_in")
    reference.save_model(tmp_path)
    with pytest.warns(UserWarning, match="activation_scaler.json"):
        assert_outputs(ms.load_sae(tmp_path), x, *compute_outputs(reference, x))


@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("standard", {"normalize_activations": False}),
        ("standard", {"apply_b_dec_to_input": False, "normalize_activations": "layer_norm"}),
        ("gated", {"architecture": "gated", "sae_lens_version": "3.11.0"}),
        ("jumprelu", {"architecture": "jumprelu", "activation_fn_str": "relu"}),
        ("standard", {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 4}}),
        ("standard", {"activation_fn": "topk", "activation_fn_kwargs": {"k": 4, "signed": True}}),
    ],
)
def test_config_before_version_6_matches_saelens(
    make_saelens_sae, assert_outputs, x, tmp_path, name, old
):
    make_saelens_sae(name).save_model(tmp_path)
    hook = "blocks.7.hook_resid_pre"
    config = {"d_in": 12, "d_sae": 24, "dtype": "torch.float32", "hook_point": hook} | old
    (tmp_path / "cfg.json").write_text(json.dumps(config))
    edit_weights(tmp_path, scaling_factor=torch.ones(24))
    imported = ms.load_sae(tmp_path)
    assert_outputs(imported, x, *compute_outputs(sae_lens.SAE.load_from_disk(tmp_path), x))
    assert imported.metadata["hook_name"] == hook


def test_log_threshold_checkpoint_matches_saelens(make_saelens_sae, assert_outputs, x, tmp_path):
    reference = make_saelens_sae("jumprelu", training=True)
    reference.save_model(tmp_path)
    edit_weights(tmp_path, threshold=None, log_threshold=reference.threshold.log())
    assert_outputs(
        ms.load_sae(tmp_path), x, *compute_outputs(sae_lens.TrainingSAE.load_from_disk(tmp_path), x)
    )


def test_negative_threshold_is_clamped_to_zero(make_saelens_sae, assert_outputs, x, tmp_path):
    reference = make_saelens_sae("jumprelu")
    reference.threshold.neg_()
    reference.save_model(tmp_path)
    assert_outputs(ms.load_sae(tmp_path), x, *compute_outputs(reference, x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_weights_of_any_dtype_are_converted_to_float32(
    make_saelens_sae, assert_outputs, x, tmp_path, dtype
):
    reference = make_saelens_sae("jumprelu").to(dtype)
    reference.save_model(tmp_path)
    assert_outputs(ms.load_sae(tmp_path), x, *compute_outputs(reference.float(), x))


def test_row_normalization_preserves_leading_dimensions(
    make_saelens_sae, assert_outputs, x, tmp_path
):
    reference, x = (
        make_saelens_sae("jumprelu", normalize_activations="layer_norm"),
        x.view(4, 50, 12),
    )
    reference.save_model(tmp_path)
    assert_outputs(ms.load_sae(tmp_path), x, *compute_outputs(reference, x))


CENTERED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}


@pytest.mark.pitfall("centred residuals")
@pytest.mark.parametrize("normalization", ["none", "constant_norm_rescale"])
@pytest.mark.parametrize(
    ("config", "is_centered"),
    [
        ({"metadata": CENTERED | {"hook_name": "blocks.7.hook_resid_pre"}}, True),
        ({"hook_point": "blocks.7.hook_resid_pre", "model_name": "gpt2-small"}, True),
        ({"hook_name": "blocks.7.hook_resid_pre", "model_name": "gpt2-small"}, False),
        (CENTERED | {"hook_name": "blocks.7.mlp.hook_post"}, False),
        (CENTERED | {"hook_name": "blocks.7.hook_resid_pre", "model_name": "gemma-2b"}, False),
    ],
)
def test_inputs_are_centered_if_training_inputs_were_centered(
    make_saelens_sae, assert_outputs, x, tmp_path, normalization, config, is_centered
):
    reference = make_saelens_sae("standard", normalize_activations=normalization)
    reference.save_model(tmp_path / "saelens")
    config = config | {"d_in": 12, "d_sae": 24, "normalize_activations": normalization}
    (tmp_path / "saelens/cfg.json").write_text(json.dumps(config))
    imported, uncentered = ms.load_sae(tmp_path / "saelens"), x + 3
    imported.save(tmp_path / "saved")
    mean = uncentered.mean(-1, keepdim=True) * is_centered
    codes, reconstruction = compute_outputs(reference, uncentered - mean)
    for directory in (
        tmp_path / "saelens",
        tmp_path / "saved",
        ms.export_sae(imported, tmp_path / "out"),
    ):
        assert_outputs(ms.load_sae(directory), uncentered, codes, reconstruction + mean)


def test_metadata_round_trips_through_import_and_export(make_saelens_sae, tmp_path):
    reference = make_saelens_sae("standard")
    reference.cfg.metadata.hook_name = "blocks.3.hook_resid_post"
    reference.save_model(tmp_path / "saelens")
    ms.load_sae(tmp_path / "saelens").save(tmp_path / "imported")
    exported = ms.export_sae(ms.load_sae(tmp_path / "imported"), tmp_path / "exported")
    assert (
        sae_lens.SAE.load_from_disk(exported).cfg.metadata.hook_name == "blocks.3.hook_resid_post"
    )


def test_hook_z_sae_is_flattened_on_import_and_reshaped_on_export(
    make_saelens_sae, assert_outputs, x, tmp_path
):
    reference, heads = make_saelens_sae("standard", reshape_activations="hook_z"), x.view(-1, 3, 4)
    reference.cfg.metadata.hook_name = "blocks.3.attn.hook_z"
    reference.save_model(tmp_path / "saelens")
    imported = ms.load_sae(tmp_path / "saelens")
    for other in (
        reference,
        sae_lens.SAE.load_from_disk(ms.export_sae(imported, tmp_path / "exported")),
    ):
        assert_outputs(imported, x, other.encode(heads), other(heads).flatten(1))


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_architecture_raises_error_with_its_name(tmp_path, name):
    cls, config_class = registry.get_sae_class(name)
    sizes = {"d_in": 16, "d_sae": 512} | ({"d_out": 16} if "transcoder" in name else {})
    cls(config_class(**sizes, apply_b_dec_to_input=False)).save_model(tmp_path)
    with pytest.raises(ms.UserError, match=f"cannot import SAELens's '{name}'"):
        ms.load_sae(tmp_path)


@pytest.mark.parametrize(
    ("weights", "config", "message"),
    [
        ({"b_enc": None}, {}, "no tensor 'b_enc'"),
        ({"W_skip": torch.zeros(2)}, {}, "unknown tensors: W_skip"),
        ({"W_enc": torch.zeros(24, 12)}, {}, r"'W_enc' has shape \(24, 12\)"),
        ({"b_dec": torch.full((12,), torch.nan)}, {}, "'b_dec' holds NaN"),
        ({}, {"k": 25}, "exceed the width"),
        ({}, {"k": None}, "topk needs k"),
        ({}, {"normalize_activations": "rms"}, "rms"),
        ({}, {"architecture": "topk_bsf", "block_size": 5}, "blocks of 5"),
    ],
)
def test_invalid_weights_or_config_raise_user_error(
    make_saelens_sae, tmp_path, weights, config, message
):
    make_saelens_sae("topk", k=3).save_model(tmp_path)
    edit_weights(tmp_path, **weights)
    edit_config(tmp_path, **config)
    with pytest.raises(ms.UserError, match=message):
        ms.load_sae(tmp_path)


@pytest.mark.parametrize("name", ["cfg.json", "sae_weights.safetensors"])
def test_truncated_file_raises_error_with_its_name(make_saelens_sae, tmp_path, name):
    make_saelens_sae("standard").save_model(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(ms.UserError, match=f"{name} is truncated"):
        ms.load_sae(tmp_path)
