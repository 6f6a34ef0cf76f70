"""Comparison of each per-row metric with a naive reference implementation."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import manifold_sae as ms
from manifold_sae.interop.imported import Imported
from manifold_sae.sentences import decompose, density, row_metrics


def compute_cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def compute_reference_density(x, row, pool=None):
    others = [compute_cosine(x[row], x[other]) for other in pool or range(len(x)) if other != row]
    return np.mean(sorted(others)[-20:])


def compute_reference_metrics(sae, x, row):
    codes = sae.encode(x[row : row + 1])
    code, groups = codes.to_dense()[0].double().numpy(), sae.groups.numpy()
    scale = 1 if codes.scale is None else codes.scale.item()
    shift = 0 if codes.shift is None else codes.shift.item()
    target, decoder = x[row].astype(float), sae.W_dec.detach().double().numpy()

    def decode_atoms(atoms):
        return (code * np.isin(groups, atoms) @ decoder + sae.b_dec.numpy()) * scale + shift

    def compute_error(atoms):
        return np.sum((target - decode_atoms(atoms)) ** 2)

    def normalize_vector(vector):
        return ((vector - shift) / scale - sae.input_mean.numpy()) / sae.input_scale.item()

    atoms = sorted(
        set(groups[code != 0]), key=lambda g: -np.linalg.norm(decode_atoms([g]) - decode_atoms([]))
    )
    gains = [compute_error([]) - compute_error(atoms[:m]) for m in range(len(atoms) + 1)]
    sufficient_counts = [m for m, gain in enumerate(gains) if gain >= 0.9 * gains[-1]]
    activations = [np.linalg.norm(code[groups == atom]) for atom in atoms]
    fractions = [activation / sum(activations) for activation in activations]
    entropy = -sum(fraction * math.log(fraction) for fraction in fractions) if atoms else math.nan
    return {
        "cosine": compute_cosine(target, decode_atoms(atoms)),
        "cosine_normalized": compute_cosine(
            normalize_vector(target), normalize_vector(decode_atoms(atoms))
        ),
        "fvu": compute_error(atoms) / np.sum((target - x.mean(0, dtype=float)) ** 2),
        "fvu_bias": compute_error(atoms) / compute_error([]),
        "l0": np.count_nonzero(code),
        "atoms": len(atoms),
        "m90": sufficient_counts[0] if gains[-1] > 0 else math.nan,
        "entropy": entropy,
        "effective_atoms": math.exp(entropy),
        "density": compute_reference_density(x.astype(float), row),
    }


def build_sae_variant(checkpoint, kind):
    sae = ms.load_sae(checkpoint)
    state = {name: sae.state_dict()[name] for name in ("encoder", "b_enc", "W_dec", "b_dec")}
    match kind:
        case "threshold":  # some rows have no atom
            sae = Imported.from_tensors(state | {"threshold": torch.full((96,), 1.2)}, Path())
        case "signed blocks":
            sae = Imported.from_tensors(state, Path(), rule="topk", k=3, block_size=4)
        case "scattered groups":
            sae.groups.copy_(7 * (torch.arange(96) % 13))
        case "overshooting":  # the gain peaks early, and may end below zero
            sae = Imported.from_tensors(state, Path(), rule="topk", k=28)
        case "layer norm":
            state |= {"encoder": 0.02 * state["encoder"], "W_dec": 50 * state["W_dec"]}
            sae = Imported.from_tensors(state, Path(), rule="topk", k=5, normalise="layer_norm")
    return sae


@pytest.mark.parametrize(
    "kind", ["topk", "threshold", "signed blocks", "scattered groups", "overshooting", "layer norm"]
)
def test_row_metrics_match_reference(checkpoint, x, kind, monkeypatch):
    monkeypatch.setattr(row_metrics, "_CHUNK_ELEMENTS", 24 * 25)
    monkeypatch.setattr(density, "_TILE_SIZE", 16)
    sae = build_sae_variant(checkpoint, kind)
    result = decompose(sae, x)
    expected = pd.DataFrame(
        [compute_reference_metrics(sae, x, row) for row in range(len(x))]
    ).astype(float)
    pd.testing.assert_frame_equal(result.numbers, expected, rtol=1e-4, atol=1e-6)
    assert expected["m90"].nunique() > 1
    assert expected["m90"].isna().any() or kind not in ("threshold", "overshooting")
    pooled = result.summary["fvu"]
    assert pooled["data_mean"] == pytest.approx(ms.evaluate(sae, x).standard["fvu"], rel=1e-4)
    errors = np.square(x - sae(x).numpy()).sum(1)
    assert pooled["decoder_bias"] == pytest.approx(
        errors.sum() / sum(errors / expected["fvu_bias"])
    )


def test_m90_of_orthogonal_atoms_matches_energy_ranking():
    identity = {"encoder": torch.eye(4), "W_dec": torch.eye(4)}
    energies = np.array([[91, 3, 3, 3], [5, 50, 41, 4], [25, 25, 25, 25], [11, 0, 89, 0]])
    rows = decompose(Imported.from_tensors(identity, Path()), np.sqrt(energies)).rows
    assert rows["m90"].tolist() == [1, 2, 4, 2]
    assert rows["effective_atoms"][2] == pytest.approx(4)


def test_row_metrics_are_independent_of_batch(checkpoint, x):
    columns = ["cosine", "cosine_normalized", "fvu_bias", "l0", "m90", "entropy"]
    all_rows, first_rows = (decompose(checkpoint, rows).rows[columns] for rows in (x, x[:3]))
    pd.testing.assert_frame_equal(all_rows[:3], first_rows)


def test_density_handles_duplicates_zero_rows_and_subsampling(x, monkeypatch):
    monkeypatch.setattr(density, "_TILE_SIZE", 16)
    cpu = torch.device("cpu")
    actual = density.compute_density(torch.tensor([[1.0, 0], [2, 0], [0, 0], [0, 3]]), cpu)
    np.testing.assert_allclose(actual, [0.5, 0.5, np.nan, 0])
    order = torch.randperm(len(x), generator=density.create_generator(0, "density"))
    expected = [compute_reference_density(x, row, order[:40].tolist()) for row in range(len(x))]
    np.testing.assert_allclose(
        density.compute_density(torch.tensor(x), cpu, pool_size=40), expected, rtol=1e-5
    )


def test_jaccard_and_atom_table_match_reference(checkpoint, x):
    sae, other = build_sae_variant(checkpoint, "threshold"), x.copy()
    other[20:] += 0.01 * np.random.default_rng(0).standard_normal(x[20:].shape, np.float32)
    result = decompose(sae, x, pair=other)
    codes = [sae.encode(rows).to_dense().numpy() for rows in (x, other)]
    sets = [(set(np.flatnonzero(a)), set(np.flatnonzero(b))) for a, b in zip(*codes, strict=True)]
    expected = [len(a & b) / len(a | b) if a | b else 1 for a, b in sets]
    np.testing.assert_allclose(result.rows["jaccard"], expected)
    pair = result.summary["pair"]
    assert (pair["changed"]["n"], pair["changed"]["mean"]) == (
        40,
        pytest.approx(np.mean(expected[20:])),
    )
    assert pair["shuffled"]["mean"] < pair["changed"]["mean"] / 2
    for atom, values in zip(result.atoms.itertuples(), codes[0].T, strict=True):
        assert atom.firings == np.count_nonzero(values)
        assert atom.top_rows == np.argsort(-values)[: min(5, atom.firings)].tolist()
        assert (atom.status == "unobserved in 60 sentences") == (not values.any())
