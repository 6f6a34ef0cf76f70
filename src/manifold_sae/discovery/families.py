"""Families: sets of tokens that one latent gates, with the latents that distinguish them.

A language model's SAE reuses latents across concepts: one may mean "third" on Wednesday, March and
1953. No partition of the latents can represent that, so families overlap, and each applies only
where its gate is active. Finding them needs each row's token, but no word list and no order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import scipy.sparse
from torch import Tensor

from manifold_sae.discovery.feature import Feature
from manifold_sae.geometry.cloud import Array, Indices, compute_principal_axes
from manifold_sae.grouping.evidence import Candidate
from manifold_sae.grouping.group_output import GroupOutput
from manifold_sae.ops import Codes
from manifold_sae.saes import SAE

_MIN_TOKENS, _MIN_OCCURRENCES, _MAX_OCCURRENCES = 5, 8, 48
_UNTHINNED_ROWS, _MAX_PATCH_TOKENS = 60_000, 48
_MIN_GATE_RECALL = 0.8  # the fraction of a member token's occurrences on which the gate fires
_MIN_RELATIVE_STRENGTH = 0.5  # relative to the gate's mean on its strongest token
_MIN_COVERAGE, _MIN_RELIABILITY = 0.5, 0.5
_MIN_VARIANCE_FRACTION = 0.005  # of the between-token variance, for a latent to be a member
_MAX_TOKEN_JACCARD = 0.7
_MAX_AXES, _MAX_CLOUD_ROWS = 4, 200


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Family(Feature):
    """The tokens on which one gate fires, and the geometry of their mean outputs.

    Its `latents` are the gate and those whose means differ between the tokens, its `axes` are the
    leading principal axes of the means, and its `cloud` is a subsample of each token's rows.
    """

    gate: Indices
    """One latent, or one of the SAE's groups. `threshold` applies to the norm of its output."""
    tokens: Indices
    examples: Indices
    """[tokens]: the index of one example row per token."""
    means: Array
    """[tokens, r]: the latents' mean output on each token, along `axes`, relative to `center`."""
    coverage: float
    """The fraction of the gate's squared output that is on these tokens."""
    reliability: float
    """The correlation between the tokens' centered means in two halves of the rows."""
    flatness: float
    """The fraction of the between-token variance in the leading principal plane."""

    def __repr__(self) -> str:
        return f"Family(gate={self.label}, tokens={len(self.tokens)}, latents={len(self.latents)})"

    @property
    def name(self) -> str:
        return f"family {self.label}"

    def to_dict(self, describe: bool = False) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("coverage", "reliability", "flatness")}
        return {"gate": self.label} | super().to_dict(describe) | fields

    def _test_gate(self, codes: Codes) -> Tensor:
        rows = self._require_sae().W_dec.detach()[self.gate].cpu().numpy()
        output = self._decode_along(codes, self.gate, np.linalg.qr(rows.T).Q.T)
        return output.norm(dim=-1) > self.threshold


def subsample_by_token(tokens: Indices) -> tuple[Indices, Array]:
    """Select the first 60,000 rows, and the first 48 occurrences of each token.

    Args:
        tokens: Token IDs, [n].

    Returns:
        The sorted indices of the selected rows, and the number of rows that each represents.
    """
    _, token_indices, counts = np.unique(tokens, return_inverse=True, return_counts=True)
    by_token = token_indices.argsort(kind="stable")
    occurrence_ranks = np.arange(len(tokens)) - np.repeat(counts.cumsum() - counts, counts)
    selected = np.sort(
        by_token[(occurrence_ranks < _MAX_OCCURRENCES) | (by_token < _UNTHINNED_ROWS)]
    )
    return selected, (counts / np.bincount(token_indices[selected]))[token_indices[selected]]


def find_families(
    sae: SAE,
    codes: scipy.sparse.csr_array,
    tokens: Indices,
    rows: Indices,
    weights: Array,
    seed: int,
) -> list[Family]:
    """Find the families of tokens in a sample of codes.

    Args:
        sae: The SAE.
        codes: Its codes of n rows in random order, [n, width].
        tokens: Each row's token ID, [n].
        rows: Each row's index in the stored activations, [n].
        weights: The number of stored rows that each row represents, [n].
        seed: The seed of the families' shape fits.

    Returns:
        The untested families, in order of decreasing coverage.
    """
    decoder = sae.W_dec.detach().cpu().numpy()
    group_indices = np.unique(sae.groups.cpu().numpy(), return_inverse=True)[1]
    squared_norms = np.square(decoder).sum(1)
    gates = (codes.power(2) @ _build_one_hot(group_indices).multiply(squared_norms[:, None])).sqrt()
    token_ids, token_indices, counts = np.unique(tokens, return_inverse=True, return_counts=True)
    token_rows = _build_one_hot(token_indices).T.tocsr()
    common = np.flatnonzero(counts >= _MIN_OCCURRENCES)
    averaging = token_rows[common].multiply(1 / counts[common, None]).tocsr()
    means = (averaging @ gates).tocsc()
    has_recall = (averaging @ gates.sign() > _MIN_GATE_RECALL).tocsc()
    strengths, energies = means.multiply(has_recall).tocsc(), weights @ gates.power(2)
    totals = token_rows @ weights

    candidates = []
    for gate in np.flatnonzero(np.diff(strengths.indptr) >= _MIN_TOKENS):
        entries = slice(*strengths.indptr[gate : gate + 2])
        sizes = strengths.data[entries]
        is_strong = sizes > _MIN_RELATIVE_STRENGTH * sizes.max()
        members, sizes = common[strengths.indices[entries][is_strong]], sizes[is_strong]
        coverage = float(totals[members] @ sizes**2 / energies[gate])
        if len(members) >= _MIN_TOKENS and coverage >= _MIN_COVERAGE:
            threshold = _MIN_RELATIVE_STRENGTH * float(sizes.min())
            candidates.append((coverage, gate, members, threshold))

    families: list[Family] = []
    token_sets: list[set[int]] = []
    by_gate = gates.tocsc()
    for coverage, gate, members, threshold in sorted(candidates, key=itemgetter(0), reverse=True):
        member_tokens = set(members.tolist())
        overlaps = (_compute_jaccard(member_tokens, other) for other in token_sets)
        if max(overlaps, default=0) > _MAX_TOKEN_JACCARD:
            continue
        member_rows = _split_rows(token_rows[members])
        geometry = _compute_family_geometry(
            codes, decoder, squared_norms, group_indices, int(gate), member_rows
        )
        if geometry["reliability"] >= _MIN_RELIABILITY:
            gate_latents = np.flatnonzero(group_indices == gate)
            family = Family(
                label=int(gate_latents[0]),
                gate=gate_latents,
                seed=seed,
                sae=sae,
                threshold=threshold,
                tokens=token_ids[members],
                examples=rows[[indices[0] for indices in member_rows]],
                rate=float((weights @ (by_gate[:, [gate]] > threshold))[0] / weights.sum()),
                coverage=coverage,
                **geometry | {"rows": rows[geometry["rows"]]},
            )
            families.append(family)
            token_sets.append(member_tokens)
    return families


def build_token_candidates(
    families: Sequence[Family], codes: scipy.sparse.csr_array, decoder: Array, tokens: Indices
) -> Iterator[Candidate]:
    """Build the hypothesis that each family is a feature. Its commonest tokens are the patches.

    The gate test tries two directions: the tokens' mean reconstruction, which varies little between
    training seeds, and the gate's own, which is often more selective.

    Args:
        families: The families.
        codes: The codes, [n, width].
        decoder: The decoder rows, [width, d].
        tokens: Each row's token ID, [n].
    """
    token_rows, mean_code = _build_one_hot(tokens).T.tocsr(), codes.mean(0)
    for family in families:
        members = token_rows[family.tokens]
        by_count = sorted(_split_rows(members), key=len, reverse=True)
        patches = [rows[:_MAX_OCCURRENCES] for rows in by_count[:_MAX_PATCH_TOKENS]]
        labels = np.repeat(np.arange(len(patches)), [len(patch) for patch in patches])
        patch_rows = np.concatenate(patches)
        offset = (codes[patch_rows].mean(0) - mean_code) @ decoder
        norm, rows = np.linalg.norm(offset), np.sort(members.indices)
        cloud = np.full((len(rows), 1), norm)
        mean_output = GroupOutput(np.arange(len(decoder)), rows, cloud, offset[None] / norm)
        gate = GroupOutput.from_factors(
            family.gate, rows, codes[rows][:, family.gate], decoder[family.gate]
        )
        yield Candidate((mean_output, gate), patch_rows, labels, is_fitted=False)


def _compute_family_geometry(
    codes: scipy.sparse.csr_array,
    decoder: Array,
    squared_norms: Array,
    groups: Indices,
    gate: int,
    token_rows: list[Indices],
) -> dict[str, Any]:
    """Compute the geometric fields of a `Family`, given each token's row indices.

    Variances are covariances between two halves of the rows, which cancels the noise of contexts.
    """
    halves = [rows[half:_MAX_OCCURRENCES:2] for half in (0, 1) for rows in token_rows]
    sizes = np.array([len(rows) for rows in halves])
    sums = (
        _build_one_hot(np.repeat(np.arange(len(halves)), sizes)).T @ codes[np.concatenate(halves)]
    )
    half_means = (sums.toarray() / sizes[:, None].astype(np.float32)).reshape(
        2, len(token_rows), -1
    )
    first, second = half_means - half_means.mean(1, keepdims=True)
    variances = np.bincount(groups, (first * second).sum(0) * squared_norms)
    is_member = variances > _MIN_VARIANCE_FRACTION * variances.clip(min=0).sum()
    is_member[gate] = True
    latents = np.flatnonzero(is_member[groups])
    first, second = first[:, latents] @ decoder[latents], second[:, latents] @ decoder[latents]
    norm_product = np.linalg.norm(first) * np.linalg.norm(second)
    energies, axes = compute_principal_axes((first + second) / 2)
    axes = axes[:_MAX_AXES].astype(np.float32)
    selected = np.concatenate(
        [rows[: max(1, _MAX_CLOUD_ROWS // len(token_rows))] for rows in token_rows]
    )
    activations = codes[selected][:, latents].toarray()
    center = (half_means.mean((0, 1))[latents] @ decoder[latents] @ axes.T).astype(np.float32)
    return {
        "latents": latents,
        "axes": axes,
        "means": (first + second) / 2 @ axes.T,
        "rows": selected,
        "activations": activations,
        "center": center,
        "cloud": activations @ decoder[latents] @ axes.T - center,
        "reliability": float((first * second).sum() / norm_product) if norm_product else 0.0,
        "flatness": float(energies[:2].sum() / energies.sum()) if len(energies) else 0.0,
    }


def _split_rows(indicator: scipy.sparse.csr_array) -> list[Indices]:
    """List the sorted column indices of each row of `indicator`."""
    return np.split(indicator.sorted_indices().indices, indicator.indptr[1:-1])


def _build_one_hot(labels: Indices) -> scipy.sparse.csr_array:
    """Build the sparse one-hot encoding of `labels`, [len(labels), classes]."""
    ones = np.ones(len(labels), np.float32)
    return scipy.sparse.csr_array((ones, (np.arange(len(labels)), labels)))


def _compute_jaccard(first: set[int], second: set[int]) -> float:
    return len(first & second) / len(first | second)
