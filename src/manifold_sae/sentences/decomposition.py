"""Decomposition of sentence embeddings into an SAE's atoms, with per-row metrics."""

import math
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike, lock_output_directory
from manifold_sae.core.resources import resolve_device
from manifold_sae.core.seeds import create_generator
from manifold_sae.core.serialization import to_jsonable
from manifold_sae.core.tensors import hash_tensors
from manifold_sae.discovery import Discovery, load_discovery
from manifold_sae.discovery.result import hash_decoder
from manifold_sae.evaluation.predictions import Claim, Plan, append_verdict
from manifold_sae.interop import load_sae
from manifold_sae.interop.origin import check_origin
from manifold_sae.saes import SAE
from manifold_sae.saes.fingerprint import fingerprint_sae
from manifold_sae.saes.progress import describe_progress
from manifold_sae.sentences import output_files, statistics, tables
from manifold_sae.sentences.atoms import build_atom_table, summarize_atoms
from manifold_sae.sentences.corpus import Corpus, count_duplicate_texts
from manifold_sae.sentences.density import compute_density
from manifold_sae.sentences.row_metrics import (
    compute_jaccard,
    compute_row_cosines,
    compute_row_metrics,
    encode_atoms,
)
from manifold_sae.sentences.tables import TEXT_COLUMN
from manifold_sae.sentences.warnings import list_warnings
from manifold_sae.sources.recognition import RowSelection, select_scoring_rows

_STATUS_COLUMN = "row_status"

_FINITE_GATE = Claim(name="finite", measure="nonfinite_rows", at_most=0)
_DETERMINISTIC_GATE = Claim(name="deterministic", measure="unrepeated_rows", at_most=0)
_L0_GATE = Claim(name="l0", measure="l0_deviation", at_most=0.1)

# A study decomposes one corpus with many SAEs, and density takes quadratic time.
_density_cache: WeakKeyDictionary[Corpus, np.ndarray] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Decomposition:
    """The result of `decompose`."""

    rows: pd.DataFrame
    """One row per input, in order: its metrics, then the columns of the input table."""
    atoms: pd.DataFrame
    """One row per atom: its firing count, top rows and keywords."""
    activations: scipy.sparse.csr_array
    """The norm of each atom's code entries, [rows, atoms]."""
    summary: dict[str, Any]
    """The statistics, verdicts and warnings that `summary.json` stores."""

    @property
    def passed(self) -> bool:
        """Whether every gate passed."""
        return self.summary["plan"]["passed"]

    @property
    def numbers(self) -> pd.DataFrame:
        """The numeric and boolean columns of `rows`, as floats."""
        return statistics.find_numeric_columns(self.rows[list(self.summary["distributions"])])[0]

    @property
    def is_scored(self) -> np.ndarray:
        """[rows]: whether the summary's statistics include each row."""
        if _STATUS_COLUMN not in self.rows:
            return np.ones(len(self.rows), bool)
        return (self.rows[_STATUS_COLUMN] == "scored").to_numpy()

    @property
    def measures(self) -> dict[str, float | None]:
        """The value of every measure that a gate or a prediction can name."""
        return statistics.flatten_measures(self.summary)

    def __repr__(self) -> str:
        return (
            f"Decomposition(rows={len(self.rows)}, atoms={len(self.atoms)}, passed={self.passed})"
        )


def decompose(
    sae: SAE | PathLike,
    embeddings: Any,
    table: Any = None,
    *,
    out: PathLike | None = None,
    join: str | None = None,
    column: str | None = None,
    model: str | None = None,
    pair: Any = None,
    plan: PathLike | None = None,
    discovery: Discovery | PathLike | None = None,
    device: str | torch.device | None = None,
    progress: bool = False,
) -> Decomposition:
    """Decompose embeddings into an SAE's atoms, and compute each row's metrics.

    Every input gets a row. The summary excludes outliers and, where possible, the rows that trained
    `sae`; the column `row_status` then marks the rows that it includes.

    Args:
        sae: An SAE, or anything that `load_sae` accepts.
        embeddings: The output of `embed`, a file of embeddings, a tensor or an array, [n, d].
        table: A file, a DataFrame or a list of sentences, to join to the embeddings.
        out: The output directory; by default, nothing is saved.
        join: "row" or "text"; by default, "text" if both sides have text.
        column: The column of `table` that contains the sentences.
        model: An encoder whose tokenizer counts each sentence's tokens.
        pair: A second set of embeddings, aligned with the first by input row.
        plan: A TOML file of gates and predictions. A failed gate raises nothing; read `passed`.
        discovery: A discovery in `sae`, which assigns atoms to manifolds.
        device: The device of the computation; by default, the SAE's, or for a path, a GPU if any.
        progress: Whether to show progress bars.

    Returns:
        The row table, the atom table, the activations, [n, atoms], and the summary.
    """
    loaded_plan = Plan.from_file(plan)
    if not isinstance(sae, SAE):
        sae = load_sae(sae).to(resolve_device(device))
    elif device is not None:
        sae = sae.to(resolve_device(device))
    corpus = open_corpus(embeddings, table, join, column, model)
    other = None if pair is None else Corpus.from_embeddings(pair)
    corpus.check_compatibility(sae.d_in, other)
    check_origin(sae, corpus.origin)
    loaded_discovery = _resolve_discovery(discovery, sae)
    if out is None:
        result = _compute_decomposition(sae, corpus, other, loaded_discovery, progress)
        return _evaluate_plan(result, loaded_plan, [])
    identity = corpus.identity() | {
        "sae": hash_tensors(dict(sae.named_parameters()) | dict(sae.named_buffers())),
        "options": sae.spec.options,
        "pair": other and hash_tensors({"x": other.x}),
    }
    fingerprint = {"sae_fingerprint": fingerprint_sae(sae)}
    with lock_output_directory(
        out, output_files.KIND, identity | fingerprint, migrate_record=lambda old: fingerprint | old
    ) as path:
        history = output_files.read_plan_history(path, loaded_plan)
        result = _compute_decomposition(sae, corpus, other, loaded_discovery, progress)
        result = _evaluate_plan(result, loaded_plan, history)
        append_verdict(path, history, result.summary["plan"])
        output_files.write_tables(path, result.rows, result.atoms, result.activations)
        discovery_path = None if isinstance(discovery, Discovery) else discovery
        output_files.write_views(
            path, sae, corpus.x, result.rows, result.atoms, result.numbers, discovery_path
        )
        output_files.write_summary(path, result.summary)
    return result


def open_corpus(
    embeddings: Any, table: Any, join: str | None, column: str | None, model: str | None
) -> Corpus:
    """Read embeddings into memory, and join a table to them.

    Args:
        embeddings: The output of `embed`, a file of embeddings, a tensor or an array, [n, d].
        table: A file, a DataFrame, a list of sentences, or None.
        join: "row", "text", or None for the default.
        column: The column of `table` that contains the sentences.
        model: An encoder whose tokenizer counts each sentence's tokens, or None.

    Returns:
        The embeddings with their table.
    """
    if table is None and (join or column):
        raise UserError(f"join={join!r} and column={column!r} apply to a table, and none was given")
    corpus = Corpus.from_embeddings(embeddings)
    corpus = corpus if table is None else corpus.join_table(table, join, column)
    return corpus if model is None else corpus.add_token_counts(model)


def _resolve_discovery(discovery: Discovery | PathLike | None, sae: SAE) -> Discovery | None:
    if not isinstance(discovery, Discovery):
        return None if discovery is None else load_discovery(discovery, sae)
    if discovery.decoder_digest != hash_decoder(sae):
        raise UserError("`discovery` was computed for another SAE: its decoder hash differs")
    return discovery


def _compute_decomposition(
    sae: SAE, corpus: Corpus, other: Corpus | None, discovery: Discovery | None, progress: bool
) -> Decomposition:
    selection = select_scoring_rows(sae.metadata, corpus.source)
    scored = selection.get_indices()
    metrics = compute_row_metrics(sae, corpus.x, progress, scored)
    table = tables.add_word_counts(corpus.table).reset_index(drop=True)
    if corpus not in _density_cache:
        _density_cache[corpus] = compute_density(corpus.x, sae.device, progress).numpy()
    computed = metrics.table.assign(density=_density_cache[corpus])
    texts = table.pop(TEXT_COLUMN) if TEXT_COLUMN in table else None
    lengths, _ = statistics.find_numeric_columns(table.filter(statistics.LENGTH_COLUMNS))
    computed, table = computed.join(lengths), table.drop(columns=lengths.columns)
    pair_summary = None
    if other is not None:
        columns, pair_summary = _compare_pairs(sae, corpus, other, metrics.activations, scored)
        computed = computed.join(columns)
    rows = tables.concat_columns(computed, table, reserved=["row", _STATUS_COLUMN])
    numbers, non_numeric = statistics.find_numeric_columns(rows)
    for name in ("m90", *lengths):  # nullable integers
        rows[name] = rows[name].convert_dtypes()
    numbers, labels = numbers.iloc[scored], rows[list(non_numeric)].iloc[scored]
    if len(scored) < len(rows):
        rows.insert(0, _STATUS_COLUMN, _get_row_statuses(selection))
    if texts is not None:
        rows.insert(0, TEXT_COLUMN, texts)
    rows.insert(0, "row", rows.index)

    activations = metrics.activations
    if len(selection.outlier_indices):  # they would be the top rows of every atom
        is_ordinary = (rows[_STATUS_COLUMN] != "outlier").to_numpy()
        activations = activations.multiply(is_ordinary[:, None]).tocsr()
        activations.eliminate_zeros()
    atoms = build_atom_table(sae, activations, texts, discovery)
    length = statistics.find_length_column(numbers)
    controls = [*filter(None, [length]), "density"]
    user_columns = [name for name in numbers if name not in computed]
    summary = {
        "rows": len(rows),
        "selection": selection.to_dict(),
        "sae": sae.spec.to_dict(),
        "input": corpus.metadata | {"duplicate_texts": count_duplicate_texts(rows)},
        "fvu": metrics.fvu,
        "final_metrics": sae.metadata.get("final_metrics"),
        "checks": {
            "nonfinite_rows": metrics.nonfinite_rows,
            "unrepeated_rows": metrics.nondeterministic_rows,
            "l0_deviation": _compute_l0_deviation(sae, numbers["l0"]),
        },
        "length": length,
        "distributions": {
            name: statistics.summarize_distribution(numbers[name]) for name in numbers
        },
        "groups": statistics.compute_group_means(numbers, labels),
        "correlations": statistics.compute_correlations(
            numbers.drop(columns=["fvu_bias", "atoms"]), controls
        ),
        "collinear": statistics.find_collinear_pairs(numbers[controls + user_columns]),
        "not_numeric": non_numeric,
        "atoms": summarize_atoms(atoms, len(rows)),
        "pair": pair_summary,
    }
    summary = to_jsonable(summary)
    summary["warnings"] = [
        *check_origin(sae, corpus.origin),
        *describe_progress(sae),
        *selection.get_warnings(),
        *list_warnings(summary),
    ]
    return Decomposition(rows, atoms, metrics.activations, summary)


def _get_row_statuses(selection: RowSelection) -> np.ndarray:
    """Return a label for each row of the source that says why it is scored or not."""
    # Beyond the hashes that an SAE records, new rows are indistinguishable from training rows.
    status = "training" if selection.split == "validation" else "possibly_training"
    statuses = np.full(len(selection.rows.parent), status, object)
    statuses[selection.get_indices()] = "scored"
    statuses[selection.outlier_indices] = "outlier"
    return statuses


def _compute_l0_deviation(sae: SAE, l0: pd.Series) -> float | None:
    """Compute the relative deviation of mean L0 from its target, beyond two standard errors."""
    if sae.spec.l0 is None:
        return None
    excess = l0.mean() - sae.l0
    gap = excess if sae.l0_is_ceiling else abs(excess)
    # A single row has no sample variance, so assume that of a Poisson count.
    error = l0.sem() if len(l0) > 1 else math.sqrt(sae.l0)
    return max(0, gap - 2 * error) / sae.l0


def _compare_pairs(
    sae: SAE, corpus: Corpus, other: Corpus, activations: scipy.sparse.csr_array, scored: np.ndarray
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Compute each pair's metrics, and Jaccard statistics of all, changed and shuffled pairs."""
    paired_indices = corpus.find_paired_rows(other)
    rows = np.flatnonzero(paired_indices >= 0)
    first, second = activations[rows], encode_atoms(sae, other.x)[paired_indices[rows]]
    chunks = (torch.from_numpy(side).split(4096) for side in (rows, paired_indices[rows]))
    cosines = torch.cat(
        [
            compute_row_cosines(corpus.x[a].double(), other.x[b].double())
            for a, b in zip(*chunks, strict=True)
        ]
    )
    jaccard = compute_jaccard(first, second)
    columns = pd.DataFrame({"jaccard": jaccard, "pair_cosine": cosines.numpy()}, rows)
    is_scored = np.isin(rows, scored)
    order = torch.randperm(len(rows), generator=create_generator(0, "unpaired")).numpy()
    order, scored_pairs = order[is_scored[order]], columns[is_scored]
    shuffled = compute_jaccard(first[order[1:]], second[order[:-1]])
    changed = scored_pairs["jaccard"][scored_pairs["pair_cosine"] < 1 - 1e-6]
    return columns, {
        "all": statistics.summarize_distribution(scored_pairs["jaccard"]),
        "changed": statistics.summarize_distribution(changed),
        "shuffled": statistics.summarize_distribution(pd.Series(shuffled)),
        "same_atoms": (scored_pairs["jaccard"] == 1).mean(),
    }


def _evaluate_plan(
    result: Decomposition, plan: Plan, history: list[dict[str, Any]]
) -> Decomposition:
    has_l0_target = result.summary["checks"]["l0_deviation"] is not None
    default_gates = [_FINITE_GATE, _DETERMINISTIC_GATE, *([_L0_GATE] if has_l0_target else [])]
    verdict = plan.evaluate_claims(result.measures, default_gates, history)
    return replace(result, summary={"plan": verdict} | result.summary)
