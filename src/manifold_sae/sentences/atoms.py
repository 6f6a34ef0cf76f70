"""Per-atom statistics: firing frequency, top rows and keywords."""

from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.feature_extraction.text import CountVectorizer

from manifold_sae.discovery import Discovery
from manifold_sae.saes import SAE

_MIN_UNIVERSAL_FRACTION = 0.9
_TOP_ROW_COUNT = 5

_KEYWORD_ROW_COUNT = 20
_KEYWORD_COUNT = 4


def build_atom_table(
    sae: SAE,
    activations: scipy.sparse.csr_array,
    texts: pd.Series | None,
    discovery: Discovery | None,
) -> pd.DataFrame:
    """Build a table with one row per column of `activations`, [rows, atoms]."""
    row_count = activations.shape[0]
    groups = sae.groups.cpu()
    labels, first_latents, sizes = np.unique(groups, return_index=True, return_counts=True)
    by_atom = activations.tocsc()
    firing_counts = np.diff(by_atom.indptr)
    top_entries = [
        start + np.argsort(-by_atom.data[start:stop], kind="stable")[:_KEYWORD_ROW_COUNT]
        for start, stop in pairwise(by_atom.indptr)
    ]
    is_universal = firing_counts >= _MIN_UNIVERSAL_FRACTION * row_count
    status = np.where(is_universal, "near-universal", "observed")
    atoms = pd.DataFrame(
        {
            "atom": labels,
            "latents": sizes,
            "firings": firing_counts,
            "share": firing_counts / row_count,
            "status": np.where(firing_counts > 0, status, f"unobserved in {row_count:,} sentences"),
            "mean_activation": by_atom.sum(0) / np.where(firing_counts > 0, firing_counts, np.nan),
            "top_rows": [by_atom.indices[top[:_TOP_ROW_COUNT]].tolist() for top in top_entries],
            "top_activations": [by_atom.data[top[:_TOP_ROW_COUNT]].tolist() for top in top_entries],
        }
    )
    if texts is not None:
        atoms["words"] = _find_keywords(texts, [by_atom.indices[top] for top in top_entries])
    if discovery is not None:
        manifolds = pd.Series(discovery.groups.numpy()[first_latents], dtype="Int64")
        atoms["manifold"] = manifolds.where(manifolds.isin(discovery.features))
        atoms["shape"] = atoms["manifold"].map({g: f.kind for g, f in discovery.features.items()})
    return atoms


def _find_keywords(texts: pd.Series, row_sets: list[np.ndarray]) -> list[str]:
    """Find each row set's most overrepresented words, among those in at least 2 of its rows."""
    vectorizer, occurrences = CountVectorizer(binary=True), None
    with suppress(ValueError):  # the vocabulary is empty
        occurrences = scipy.sparse.csr_array(vectorizer.fit_transform(texts))
    if occurrences is None:
        return [""] * len(row_sets)
    vocabulary, rates = vectorizer.get_feature_names_out(), occurrences.mean(0)
    sizes = np.array([len(rows) for rows in row_sets])
    csr_data = (np.ones(sizes.sum()), np.concatenate(row_sets), np.r_[0, sizes.cumsum()])
    counts = scipy.sparse.csr_array(csr_data, shape=(len(row_sets), len(texts))) @ occurrences
    counts.sort_indices()
    words = []
    for size, (start, stop) in zip(sizes, pairwise(counts.indptr), strict=True):
        observed, word_ids = counts.data[start:stop], counts.indices[start:stop]
        expected = size * rates[word_ids]
        # Poisson's log-likelihood ratio, for an excess only.
        log_ratios = observed * np.log(observed / expected) - observed + expected
        log_ratios *= (observed > expected) & (observed > 1)
        best = np.argsort(-log_ratios, kind="stable")[:_KEYWORD_COUNT]
        significant = best[log_ratios[best] > np.log(len(rates)) / 2]
        words.append(" ".join(vocabulary[word_ids[significant]]))
    return words


def summarize_atoms(atoms: pd.DataFrame, row_count: int) -> dict[str, Any]:
    """Count the observed, unobserved and near-universal atoms among `row_count` inputs."""
    fired = int((atoms["firings"] > 0).sum())
    mean_fraction = atoms["share"].mean()
    return {
        "count": len(atoms),
        "fired": fired,
        "fired_share": fired / len(atoms),
        "fired_share_if_even": 1 - (1 - mean_fraction) ** row_count,
        "unobserved": len(atoms) - fired,
        "unobserved_rate_below": 1 - 0.05 ** (1 / row_count),
        "near_universal": atoms["atom"][atoms["status"] == "near-universal"].tolist(),
        "largest_share": atoms["share"].max(),
    }
