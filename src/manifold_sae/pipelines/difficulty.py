"""The difficulty study: per-sentence reconstruction quality of TopK SAEs of several widths.

It measures the rank agreement of per-sentence cosines between SAEs and the growth of m90 with
width; how well a probe predicts sentence length from the residual; and which correlations with
difficulty remain after controlling for length.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations_with_replacement, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.stats
import torch
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import SplineTransformer
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike, lock_output_directory, write_document
from manifold_sae.core.seeds import derive_seed
from manifold_sae.core.serialization import to_jsonable
from manifold_sae.evaluation.correlations import Estimate, estimate_pearson, estimate_spearman
from manifold_sae.evaluation.intervals import estimate_mean
from manifold_sae.pipelines.run_config import RunConfig
from manifold_sae.sentences import decompose
from manifold_sae.sentences.corpus import Corpus, open_as_embeddings
from manifold_sae.sentences.decomposition import open_corpus
from manifold_sae.sentences.row_metrics import compute_row_cosines
from manifold_sae.sentences.statistics import (
    LENGTH_COLUMNS,
    ROW_METRIC_COLUMNS,
    find_length_column,
    find_numeric_columns,
)
from manifold_sae.sentences.tables import TEXT_COLUMN, add_word_counts
from manifold_sae.sources import ArraySource, Source
from manifold_sae.sources.migration import migrate_source_identity, predates_splits
from manifold_sae.sources.recognition import describe_outliers
from manifold_sae.sources.scan import find_shared_rows
from manifold_sae.sources.splits import MIN_SPLIT_ROWS, split_rows
from manifold_sae.sources.subset import RowSubset
from manifold_sae.training.loggers import LoggerNames, parse_logger_names
from manifold_sae.worlds import open_source

KIND = "difficulty"
RECORD_FILE, FINDINGS_FILE = f"{KIND}.json", "findings.json"
SCALING_MEASURES = (
    "pooled(fvu)",
    "mean(cosine)",
    "mean(m90)",
    "mean(effective_atoms)",
    "fired_share",
)

_EXPANSION_FACTORS = (2, 4, 8, 16, 32)
_MIN_ROWS, _MAX_PROBE_ROWS, _PCA_ROWS = 100, 10_000, 50_000
_DIFFICULTY_METRICS = ("cosine", "m90")
_BOOTSTRAP_RESAMPLES = 1000


class _RunResult(NamedTuple):
    measures: dict[str, float | None]
    numbers: pd.DataFrame
    probe_errors: dict[str, np.ndarray]


def study_difficulty(
    training: Any,
    held_out: Any,
    table: Any = None,
    *,
    out: PathLike,
    widths: Sequence[int] | None = None,
    seeds: Sequence[int] = (100, 101, 102),
    join: str | None = None,
    column: str | None = None,
    pair: Any = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    log: LoggerNames = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train a TopK SAE for each width and seed, and analyze its errors on held-out sentences.

    Training uses all rows of `training` except outliers and rows that are also in `held_out`. If
    too few remain, it holds out its usual validation split, and the findings describe those rows.
    Repeating the call resumes it.

    Args:
        training: The training embeddings, of shape [n, d].
        held_out: The embeddings to decompose, of shape [m, d]. They need text.
        table: Sentences and other columns to join to `held_out`.
        out: The output directory.
        widths: The SAE widths. Defaults to 2, 4, 8, 16 and 32 times d.
        seeds: The training seeds.
        join: How to join `table`: "row" or "text".
        column: The name of the text column of `table`.
        pair: A second set of embeddings, of shape [m, d], aligned with `held_out` by row.
        device: The training device. Defaults to a CUDA GPU if there is one.
        progress: Whether to show progress bars.
        log: The loggers of each run, as for `train`.
        **settings: Settings of `train`, such as `l0` and `samples`.

    Returns:
        The content of `findings.json`.
    """
    log = parse_logger_names(log)
    source, corpus = open_source(training), open_corpus(held_out, table, join, column, None)
    paired = None if pair is None else Corpus.from_embeddings(pair)
    corpus.check_compatibility(source.d, paired)
    length_column, lengths = _read_lengths(corpus)
    is_earlier_study = predates_splits(out, KIND)
    shared_indices, training_rows = _find_held_out_rows(source, corpus), source
    is_separated = False
    if isinstance(source, ArraySource) and not is_earlier_study:
        is_separated = len(source) - len(shared_indices) >= MIN_SPLIT_ROWS
        if is_separated:
            settings = {"validation_fraction": 0} | settings
        if is_separated and len(shared_indices):
            training_rows = RowSubset(source, shared_indices, invert=True)
    widths = sorted(set(widths or (source.d * factor for factor in _EXPANSION_FACTORS)))
    seeds = sorted(set(seeds))
    configs = {
        (width, seed): RunConfig.from_settings(
            source, "topk", settings | {"width": width, "seed": seed}
        )
        for width, seed in product(widths, seeds)
    }
    if len(l0_values := {config.sae.l0 for config in configs.values()}) != 1:
        raise UserError(
            f"seeds={seeds} and widths={widths} give l0 values {l0_values}; the study needs at "
            "least one seed, and one l0 that is valid for every width"
        )
    identity = corpus.identity() | {
        "training": source.identity(),
        "pair": paired and paired.identity(),
        "runs": [config.digest() for config in configs.values()],
    }
    if not is_earlier_study:
        identity["split"] = {"shared_rows": len(shared_indices)}

    def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
        return migrate_source_identity(record, source, "training")

    runs: dict[int, list[_RunResult]] = {width: [] for width in widths}
    with lock_output_directory(out, KIND, identity, migrate_record=migrate_record) as directory:
        for (width, seed), config in configs.items():
            run_directory = directory / f"width-{width}-seed-{seed}"
            sae = config.train(training_rows, run_directory, device, progress, log=log)
            result = decompose(sae, corpus, pair=paired)
            if not any(runs.values()):  # every run scores the same rows
                probe = _Probe(np.where(result.is_scored, lengths, np.nan))
            errors = probe.compute_sae_errors(corpus.x, sae(corpus.x[probe.rows]).cpu())
            numbers = result.numbers[result.is_scored].reindex(result.rows.index)
            runs[width].append(_RunResult(result.measures, numbers, errors))
        if isinstance(training_rows, ArraySource):
            spec = config.training
            split = split_rows(training_rows, spec.validation_fraction, spec.exclude_outliers)
            training_rows = split.training
        k, spline = int(l0_values.pop() or 0), _build_length_basis(lengths)
        pca_cosines = _compute_pca_cosines(training_rows, corpus.x, k)
        findings = {
            "rows": int(result.is_scored.sum()),
            "length": length_column,
            "l0": k,
            "seeds": seeds,
            "widths": [
                _summarize_width(width, each, length_column) for width, each in runs.items()
            ],
            "m90_exponent": _fit_m90_exponent(runs),
            "agreement": _compute_agreement(runs, pca_cosines, spline),
            "probes": probe.summarize_runs(corpus.x, runs),
            "links": _correlate_columns(runs, spline),
            "warnings": _describe_training_rows(sae.metadata, len(shared_indices), is_separated)
            + result.summary["warnings"],
        }
        write_document(directory / FINDINGS_FILE, f"{KIND}-findings", to_jsonable(findings))
    return to_jsonable(findings)


def _read_lengths(corpus: Corpus) -> tuple[str, np.ndarray]:
    """Return the name of the length column and its values, NaN where not positive."""
    numbers, _ = find_numeric_columns(add_word_counts(corpus.table))
    name = find_length_column(numbers)
    lengths = numbers[name].where(numbers[name] > 0) if name else pd.Series()
    if name is None or lengths.count() < _MIN_ROWS or lengths.nunique() < 2:
        raise UserError(
            f"held_out has {lengths.count()} sentences with text, of {lengths.nunique()} "
            f"distinct lengths; expected at least {_MIN_ROWS}, of 2 lengths or more. Pass "
            "the output of `embed`, or a table"
        )
    return name, lengths.to_numpy()


def _find_held_out_rows(training: Source, corpus: Corpus) -> np.ndarray:
    """Return the indices of the rows of `training` with the values or text of a held-out row."""
    if not isinstance(training, ArraySource):
        return np.zeros(0, np.int64)
    indices = find_shared_rows(training, corpus.x)
    if (embeddings := open_as_embeddings(training)) and TEXT_COLUMN in corpus.table:
        has_same_text = pd.Series(embeddings.read_texts(TEXT_COLUMN)).isin(
            corpus.table[TEXT_COLUMN]
        )
        indices = np.union1d(indices, np.flatnonzero(has_same_text))
    return indices


def _describe_training_rows(
    metadata: dict[str, Any], shared_count: int, is_separated: bool
) -> list[str]:
    """Return the warnings about the outliers and the held-out rows in the training set."""
    outliers = describe_outliers(metadata.get("outlier_rows", 0))
    warnings = [f"Training set: {message}" for message in outliers]
    if shared_count:
        outcome = ", and were excluded from it" if is_separated else ""
        warnings.append(
            f"Held-out sentences that are also in the training set{outcome}: {shared_count:,}."
        )
    return warnings


def _merge_estimates(estimates: Iterable[Estimate | None]) -> dict[str, float] | None:
    """Average the estimates of several seeds, with an interval that contains all of theirs."""
    if not (known := list(filter(None, estimates))):
        return None
    values, lows, highs, _ = zip(*known, strict=True)
    return {"value": float(np.mean(values)), "low": min(lows), "high": max(highs)}


def _summarize_width(width: int, runs: list[_RunResult], length: str) -> dict[str, Any]:
    means = {name: estimate_mean(run.measures[name] for run in runs) for name in SCALING_MEASURES}
    pairs = [run.numbers[["cosine", length]].to_numpy().T for run in runs]
    correlation = _merge_estimates(estimate_pearson(*pair) for pair in pairs)
    return {"width": width, "cosine_length": correlation} | means


def _fit_m90_exponent(runs: dict[int, list[_RunResult]]) -> dict[str, float] | None:
    """Fit b in mean m90 ∝ width^b for each seed, and return the mean with its interval."""
    if len(runs) < 2:
        return None
    means = np.array([[run.measures["mean(m90)"] for run in each] for each in runs.values()], float)
    return estimate_mean(scipy.stats.linregress(np.log([*runs]), np.log(m)).slope for m in means.T)


def _build_length_basis(lengths: np.ndarray) -> np.ndarray:
    """Build a cubic spline basis in log length, which also controls for nonlinear effects."""
    known = np.isfinite(lengths)
    basis = SplineTransformer(include_bias=False).fit_transform(np.log(lengths[known, None]))
    controls = np.full((len(lengths), basis.shape[1]), np.nan)
    controls[known] = basis
    return controls


def _compute_pca_cosines(source: Source, x: Tensor, k: int) -> np.ndarray:
    """Return each row's cosine with its rank-`k` PCA reconstruction, a dictionary-free control."""
    sample = source.rows(derive_seed(0, "difficulty"), 0, _PCA_ROWS).cpu()
    mean, axes = sample.mean(0), torch.linalg.eigh(sample.T.cov()).eigenvectors[:, -k:]
    return compute_row_cosines(x, mean + (x - mean) @ axes @ axes.T).numpy()


def _compute_agreement(
    runs: dict[int, list[_RunResult]], pca: np.ndarray, spline: np.ndarray
) -> list[dict[str, Any]]:
    """Correlate per-sentence cosines between SAEs. Two seeds of one width give the upper bound."""
    cosines: dict[int | str, list[np.ndarray]] = {
        width: [run.numbers["cosine"].to_numpy() for run in each] for width, each in runs.items()
    }
    cosines["PCA"], table = [pca], []
    for a, b in combinations_with_replacement(cosines, 2):
        # Runs with the same seed share their row order, so each is paired with the next seed.
        pairs = zip(cosines[a], (cosines[b] * len(cosines[a]) * 2)[1:], strict=False)
        if distinct := [(u, v) for u, v in pairs if u is not v]:
            spearman = _merge_estimates(estimate_spearman(u, v) for u, v in distinct)
            partial = _merge_estimates(estimate_pearson(u, v, spline) for u, v in distinct)
            table.append({"a": a, "b": b, "spearman": spearman, "given_length": partial})
    return table


class _Probe:
    """Ridge regression for log length, scored by five-fold cross-validation.

    It is fitted on held-out rows, since an SAE's residuals on its training rows are smaller.
    """

    def __init__(self, lengths: np.ndarray) -> None:
        self._rng = np.random.default_rng(0)
        self.rows = self._rng.permutation(np.flatnonzero(np.isfinite(lengths)))[:_MAX_PROBE_ROWS]
        self._target = np.log(lengths[self.rows])

    def compute_errors(self, features: Tensor) -> np.ndarray:
        data = features.double().numpy()
        data = data / (data.std(0).mean() or 1)
        ridge = RidgeCV(np.logspace(-2, 7, 19))
        return (cross_val_predict(ridge, data, self._target, cv=KFold(5)) - self._target) ** 2

    def compute_sae_errors(self, x: Tensor, decoded: Tensor) -> dict[str, np.ndarray]:
        residual = x[self.rows] - decoded
        return {
            "reconstruction": self.compute_errors(decoded),
            "residual": self.compute_errors(residual),
            "residual_norm": self.compute_errors(residual.norm(dim=1, keepdim=True)),
        }

    def summarize_runs(self, x: Tensor, runs: dict[int, list[_RunResult]]) -> dict[str, Any]:
        def score_width(each: list[_RunResult]) -> dict[str, Any]:
            names = each[0].probe_errors
            return {
                n: self._estimate_r2(np.mean([r.probe_errors[n] for r in each], 0)) for n in names
            }

        return {
            "embedding": self._estimate_r2(self.compute_errors(x[self.rows])),
            "shuffled": self._estimate_r2(self.compute_errors(x[self._rng.permutation(self.rows)])),
            "widths": [{"width": width} | score_width(each) for width, each in runs.items()],
        }

    def _estimate_r2(self, errors: np.ndarray) -> dict[str, float]:
        """Estimate R² from squared `errors`, with a bootstrap interval over the sentences."""
        shape = (_BOOTSTRAP_RESAMPLES, len(errors))
        indices = np.random.default_rng(0).integers(len(errors), size=shape)
        resampled = 1 - errors[indices].mean(1) / self._target[indices].var(1)
        low, high = np.quantile(resampled, [0.025, 0.975])
        return {"value": 1 - errors.mean() / self._target.var(), "low": low, "high": high}


def _correlate_columns(
    runs: dict[int, list[_RunResult]], spline: np.ndarray
) -> list[dict[str, Any]]:
    """Correlate each difficulty metric with each user column, raw and controlled for length."""
    links, excluded = [], {*ROW_METRIC_COLUMNS, "fvu_bias", "atoms", *LENGTH_COLUMNS}
    for (width, each), metric in product(runs.items(), _DIFFICULTY_METRICS):
        for name in (name for name in each[0].numbers if name not in excluded):
            pairs = [run.numbers[[metric, name]].to_numpy().T for run in each]
            raw = _merge_estimates(estimate_pearson(u, v) for u, v in pairs)
            partial = _merge_estimates(estimate_pearson(u, v, spline) for u, v in pairs)
            estimates = {"pearson": raw, "given_length": partial}
            verdict = {"verdict": _classify_correlation(raw, partial)}
            links.append({"width": width, "a": metric, "b": name} | estimates | verdict)
    return links


def _classify_correlation(raw: dict[str, float] | None, partial: dict[str, float] | None) -> str:
    before, after = ((e["low"] > 0) - (e["high"] < 0) if e else 0 for e in (raw, partial))
    if not before:
        return "appears" if after else "no link"
    return {1: "survives", 0: "does not survive", -1: "reverses"}[before * after]
