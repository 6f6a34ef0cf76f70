"""Per-row reconstruction and sparsity metrics."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from manifold_sae.core.console import show_progress
from manifold_sae.ops import Codes, CsrIndices, sparse_matmul
from manifold_sae.ops.codes import compute_offsets, expand_ranges
from manifold_sae.saes import SAE

_GAIN_FRACTION = 0.9
_CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True, eq=False)
class AtomActivations:
    """The active (row, atom) pairs of a batch, sorted by row. An atom is a group of latents."""

    rows: Tensor
    atoms: Tensor
    """Indices into the result of `get_atom_labels`."""
    activations: Tensor
    codes: Codes
    """One row per firing, which decodes to that firing's contribution."""

    @classmethod
    def from_codes(cls, sae: SAE, codes: Codes) -> "AtomActivations":
        """Group the entries of `codes` by atom; an activation is the norm of an atom's entries."""
        atoms = sae.groups.unique(return_inverse=True)[1][codes.columns]
        keys, order = (codes.rows * sae.width + atoms).sort(stable=True)
        keys, sizes = keys.unique_consecutive(return_counts=True)
        pattern = CsrIndices(compute_offsets(sizes), codes.columns[order], sae.width)
        squares = codes.values[order].double().square()
        norms = squares.new_zeros(len(keys)).index_add_(0, pattern.rows, squares).sqrt()
        scaled = Codes(pattern, codes.to_input_units().values[order])
        return cls(keys // sae.width, keys % sae.width, norms, scaled)

    def decode_firings(self, sae: SAE, indices: Tensor) -> Tensor:
        """Decode the firings at `indices`, [m], to their contributions, [m, d]."""
        offsets = self.codes.pattern.offsets
        sizes = offsets[indices + 1] - offsets[indices]
        entries, _ = expand_ranges(offsets[indices], sizes)
        pattern = CsrIndices(compute_offsets(sizes), self.codes.columns[entries], sae.width)
        return sparse_matmul(Codes(pattern, self.codes.values[entries]), sae.W_dec)

    def to_scipy(self, row_count: int, atom_count: int) -> scipy.sparse.csr_array:
        pattern = CsrIndices.from_coo(self.rows, self.atoms, row_count, atom_count)
        return Codes(pattern, self.activations.float()).to_scipy()


def get_atom_labels(sae: SAE) -> np.ndarray:
    """Return the distinct group labels of `sae` in ascending order, [atoms]."""
    return sae.groups.unique().cpu().numpy()


@dataclass(frozen=True, eq=False)
class RowMetrics:
    """The metrics of a corpus that depend on the SAE."""

    table: pd.DataFrame
    activations: scipy.sparse.csr_array
    """[rows, atoms]"""
    fvu: dict[str, float]
    """The pooled FVU against each baseline."""
    nonfinite_rows: int
    nondeterministic_rows: int
    """The number of rows whose codes differed between two encodings."""


@torch.no_grad()
def compute_row_metrics(
    sae: SAE, x: Tensor, progress: bool = False, scored: np.ndarray | None = None
) -> RowMetrics:
    """Compute all metrics that depend on the SAE, in bounded memory.

    Args:
        sae: The SAE that encodes `x`.
        x: The embeddings, [n, d].
        progress: Whether to show a progress bar.
        scored: The row indices that define the data mean and the pooled FVU; by default, all.

    Returns:
        A table with one row per row of `x`, the atom activations and the pooled values.
    """
    scored = np.arange(len(x)) if scored is None else scored
    chunks = torch.from_numpy(scored).split(max(1, _CHUNK_ELEMENTS // x.shape[1]))
    sums = [x[indices].double().sum(0) for indices in chunks]
    mean = torch.stack(sums).sum(0).to(sae.device) / len(scored)
    parts, activations, atom_count = [], [], len(get_atom_labels(sae))
    with show_progress("decomposing", len(x), visible=progress) as update_progress:
        for completed, chunk in _iterate_chunks(sae, x):
            codes = sae.encode(chunk)
            firings = AtomActivations.from_codes(sae, codes)
            columns = _compute_reconstruction_metrics(sae, chunk, codes, mean)
            columns |= _compute_sparsity_metrics(sae, chunk, codes, firings)
            columns["is_nondeterministic"] = _find_differing_rows(codes, sae.encode(chunk))
            parts.append(pd.DataFrame({k: v.cpu().numpy() for k, v in columns.items()}))
            activations.append(firings.to_scipy(len(chunk), atom_count))
            update_progress(completed, "")
    table = pd.concat(parts, ignore_index=True)
    error, pooled = table.pop("error"), {}
    for position, name, baseline in ((2, "fvu", "data_mean"), (3, "fvu_bias", "decoder_bias")):
        total = table.pop(baseline)
        table.insert(position, name, error / total.where(total > 0))
        pooled[baseline] = error[scored].sum(skipna=False) / (total[scored].sum() or np.nan)
    nonfinite_rows = int((~np.isfinite(error)).sum())
    nondeterministic_rows = int(table.pop("is_nondeterministic").sum())
    table = table.replace([np.inf, -np.inf], np.nan)
    stacked = scipy.sparse.vstack(activations, format="csr")
    return RowMetrics(table, stacked, pooled, nonfinite_rows, nondeterministic_rows)


@torch.no_grad()
def encode_atoms(sae: SAE, x: Tensor) -> scipy.sparse.csr_array:
    """Encode `x`, [n, d], to atom activations, [n, atoms]."""
    atom_count = len(get_atom_labels(sae))
    parts = [
        AtomActivations.from_codes(sae, sae.encode(chunk)).to_scipy(len(chunk), atom_count)
        for _, chunk in _iterate_chunks(sae, x)
    ]
    return scipy.sparse.vstack(parts, format="csr")


def _iterate_chunks(sae: SAE, x: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield each chunk's end index, and the chunk on the SAE's device."""
    size = max(1, _CHUNK_ELEMENTS // x.shape[1])
    for start in range(0, len(x), size):
        yield min(start + size, len(x)), x[start : start + size].to(sae.device)


def compute_row_cosines(a: Tensor, b: Tensor) -> Tensor:
    """Compute the cosine similarity of corresponding rows.

    Args:
        a: Rows, [n, d].
        b: Rows, [n, d].

    Returns:
        The cosines, [n], with NaN where either row is zero.
    """
    return ((a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1))).clamp(-1, 1)


def _to_input_units(vector: Tensor, codes: Codes) -> Tensor:
    """Undo the SAE's per-row normalization, if it has one, on `vector`, [d]."""
    scaled = vector if codes.scale is None else vector * codes.scale[:, None]
    return scaled if codes.shift is None else scaled + codes.shift[:, None]


def _compute_reconstruction_metrics(
    sae: SAE, x: Tensor, codes: Codes, mean: Tensor
) -> dict[str, Tensor]:
    x, decoded = x.double(), sae.decode(codes).double()
    origin = _to_input_units(sae.input_mean, codes)  # a cosine is scale-invariant
    return {
        "cosine": compute_row_cosines(x, decoded),
        "cosine_normalized": compute_row_cosines(x - origin, decoded - origin),
        "error": (x - decoded).square().sum(1),
        "data_mean": (x - mean).square().sum(1),
        "decoder_bias": (x - _to_input_units(sae.b_dec, codes)).square().sum(1),
    }


def _compute_sparsity_metrics(
    sae: SAE, x: Tensor, codes: Codes, firings: AtomActivations
) -> dict[str, Tensor]:
    def sum_by_row(values: Tensor) -> Tensor:
        return values.new_zeros(len(x)).index_add_(0, firings.rows, values)

    atoms = torch.bincount(firings.rows, minlength=len(x))
    fractions = firings.activations / sum_by_row(firings.activations)[firings.rows]
    entropy = sum_by_row(torch.special.entr(fractions)).masked_fill(atoms == 0, torch.nan)
    _, gains = compute_gain_curves(sae, x, codes, firings)
    full = gains[:, -1:]
    m90 = (gains >= _GAIN_FRACTION * full).byte().argmax(1)
    return {
        "l0": codes.pattern.offsets.diff(),
        "atoms": atoms,
        "m90": m90.double().masked_fill(~(full[:, 0] > 0), torch.nan),
        "entropy": entropy,
        "effective_atoms": entropy.exp(),
    }


def compute_gain_curves(
    sae: SAE, x: Tensor, codes: Codes, firings: AtomActivations
) -> tuple[Tensor, Tensor]:
    """Compute the reconstruction gain as each row's atoms are added, largest first.

    Returns:
        The firing indices, sorted by row and then by descending contribution norm; and the gains,
        [n, max_atoms + 1]. Column m is the fraction of the bias's squared error that the first m
        atoms remove.
    """
    chunks = torch.arange(len(firings.rows), device=x.device).split(len(x))
    norms = torch.cat([firings.decode_firings(sae, chunk).norm(dim=1) for chunk in chunks])
    order = norms.argsort(descending=True, stable=True)
    order = order[firings.rows[order].argsort(stable=True)]
    counts = torch.bincount(firings.rows, minlength=len(x))
    starts = compute_offsets(counts)[:-1]
    residual = x - _to_input_units(sae.b_dec, codes)
    baseline = residual.double().square().sum(1, keepdim=True)
    steps = baseline.new_zeros(len(x), int(counts.max()) + 1)
    for rank in range(steps.shape[1] - 1):
        rows = (counts > rank).nonzero()[:, 0]
        contribution = firings.decode_firings(sae, order[starts[rows] + rank])
        before = residual.index_select(0, rows)
        # ‖r‖² − ‖r − c‖², written to avoid catastrophic cancellation.
        steps[rows, rank + 1] = before.mul_(2).sub_(contribution).mul_(contribution).sum(1).double()
        residual.index_add_(0, rows, contribution, alpha=-1)
    return order, steps.cumsum(1) / baseline


def _find_differing_rows(first: Codes, second: Codes) -> Tensor:
    """Return a mask, [n], of the rows whose codes are not bitwise equal."""
    a, b = (c.with_values(c.values.view(torch.int32)).to_scipy() for c in (first, second))
    return torch.from_numpy((a != b).sum(1) > 0)


def compute_jaccard(first: scipy.sparse.csr_array, second: scipy.sparse.csr_array) -> np.ndarray:
    """Compute the Jaccard index of each row's two sets of active atoms; 1 if both are empty."""
    a, b = first.astype(bool), second.astype(bool)
    intersection = a.multiply(b).sum(1)
    union = a.sum(1) + b.sum(1) - intersection
    return np.divide(intersection, union, out=np.ones(len(union)), where=union > 0)
