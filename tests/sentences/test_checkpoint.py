import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import manifold_sae as ms


def compute_reference_outputs(content, x):
    state = {name: tensor.float() for name, tensor in content["state_dict_bf16"].items()}
    u = (torch.as_tensor(x) - content["x_mean"]) / content["scale"] - state["b_pre"]
    top = (u @ state["W_enc"] + state["b_enc"]).topk(content["k"])
    codes = torch.zeros(len(x), content["n_feats"]).scatter(1, top.indices, top.values.relu())
    return codes, (codes @ state["W_dec"] + state["b_pre"]) * content["scale"] + content["x_mean"]


@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize("naming", ["matrices", "linear layers"])
def test_loaded_sae_matches_reference_forward_pass(content, save_checkpoint, x, naming, square):
    state = content["state_dict_bf16"]
    if square:
        d = content["n_feats"] = content["d_in"]
        state.update(
            W_enc=state["W_enc"][:, :d], b_enc=state["b_enc"][:d], W_dec=state["W_dec"][:d]
        )
    codes, decoded = compute_reference_outputs(content, x)
    if naming == "linear layers":
        state["encoder.weight"], state["decoder.weight"] = (
            state.pop("W_enc").T,
            state.pop("W_dec").T,
        )
        state["encoder.bias"] = state.pop("b_enc")
    sae = ms.load_sae(save_checkpoint(content))
    torch.testing.assert_close(sae.encode(x).to_dense(), codes, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(sae(x), decoded)
    torch.testing.assert_close(sae(x[7:8]), decoded[7:8])


def test_load_sae_infers_matrix_orientation_from_shape(content, save_checkpoint, x):
    _, decoded = compute_reference_outputs(content, x)
    state = content["state_dict_bf16"]
    state.update(W_enc=state["W_enc"].T, W_dec=state["W_dec"].T)
    torch.testing.assert_close(ms.load_sae(save_checkpoint(content))(x), decoded)


def test_checkpoint_with_numpy_values_survives_save_load(content, save_checkpoint, x, tmp_path):
    _, decoded = compute_reference_outputs(content, x)
    content |= {"x_mean": content["x_mean"].numpy(), "scale": np.float32(0.02), "k": np.int64(6)}
    content["final_metrics"] |= {"l0": np.float64(6), "loss": torch.tensor(0.25)}
    ms.load_sae(save_checkpoint(content)).save(tmp_path / "ours")
    sae = ms.load_sae(tmp_path / "ours")
    torch.testing.assert_close(sae(x), decoded)
    assert sae.metadata["final_metrics"] == {"fvu": 0.5, "dead": None, "l0": 6, "loss": 0.25}


@pytest.mark.parametrize("container", ["zip", "legacy", "pickle", "object array"])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_load_sae_rejects_executable_pickle(content, save_checkpoint, tmp_path, container):
    class FileCreatingPayload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    content["final_metrics"] = (
        np.array([FileCreatingPayload()]) if container == "object array" else FileCreatingPayload()
    )
    path = save_checkpoint(content, _use_new_zipfile_serialization=container != "legacy")
    if container == "pickle":
        path.write_bytes(pickle.dumps(FileCreatingPayload()))
    with pytest.raises(ms.UserError, match=r"is refused|not a file of plain tensors"):
        ms.load_sae(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.pop("scale"), "lacks scale, and holds state_dict_bf16, d_in"),
        (lambda c: c.update(scale=0.0), "one positive number"),
        (lambda c: c.update(scale=torch.ones(24)), "one positive number"),
        (lambda c: c.update(k=0), "'k' should be a positive whole number"),
        (lambda c: c.update(k=97), "cannot exceed the width"),
        (lambda c: c.update(n_feats=95), "'W_enc' has shape"),
        (lambda c: c.update(x_mean=torch.zeros(3)), "'x_mean' has shape"),
        (lambda c: c["state_dict_bf16"].update(gate=torch.ones(1)), "are W_enc, b_enc.* gate;"),
        (lambda c: c["state_dict_bf16"].pop("W_dec"), "should be .*W_dec or decoder.weight"),
        (lambda c: c["state_dict_bf16"]["b_pre"].fill_(torch.nan), "'b_pre' holds NaN"),
    ],
)
def test_load_sae_rejects_invalid_checkpoint_fields(content, save_checkpoint, change, message):
    change(content)
    with pytest.raises(ms.UserError, match=message):
        ms.load_sae(save_checkpoint(content))


@pytest.mark.parametrize("byte_count", [0, 3, 5000])
def test_load_sae_rejects_truncated_checkpoint(checkpoint, byte_count):
    checkpoint.write_bytes(checkpoint.read_bytes()[:byte_count])
    with pytest.raises(ms.UserError, match="is truncated"):
        ms.load_sae(checkpoint)
