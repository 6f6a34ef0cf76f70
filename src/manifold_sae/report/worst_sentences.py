"""The worst reconstructed sentences of a decomposition, and the measurements that explain them."""

from typing import Any, NamedTuple

from manifold_sae.report.table import format_interval
from manifold_sae.sentences.statistics import LENGTH_COLUMNS, ROW_METRIC_COLUMNS

_SENTENCE_COUNT, _MAX_PREDICTORS = 8, 3
_MIN_CORRELATION = 0.1
_NON_PREDICTORS = (*ROW_METRIC_COLUMNS, "jaccard", "pair_cosine")
_TAIL_LABELS = {  # by column, and whether the value is low
    ("density", True): "Isolated",
    ("density", False): "Crowded",
    **{(name, True): "Short" for name in LENGTH_COLUMNS},
    **{(name, False): "Long" for name in LENGTH_COLUMNS},
    ("l0", True): "Few atoms fired",
    ("m90", False): "Spread over many atoms",
}


class WorstSentence(NamedTuple):
    """A sentence of low cosine, with the ways in which it is unusual."""

    row: int
    text: str | None
    cosine: float | None
    reasons: list[tuple[str, str]]
    """Pairs of a label and the measurement behind it."""


def find_predictors(summary: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Find the properties of sentences that correlate with their cosine, the strongest first.

    Args:
        summary: The decomposition's summary.

    Returns:
        Spearman's correlation by column, where it is at least 0.1 in size and its interval excludes
        zero. Metrics of the code are omitted, and so is a second measure of length.
    """
    excluded = {*_NON_PREDICTORS, *LENGTH_COLUMNS} - {summary["length"]}
    estimates = [
        (pair["b"], estimate)
        for pair in summary["correlations"]
        if pair["a"] == "cosine"
        and pair["b"] not in excluded
        and (estimate := pair["spearman"])
        and abs(estimate["value"]) >= _MIN_CORRELATION
        and (estimate["low"] or 0) * (estimate["high"] or 0) > 0
    ]
    return dict(sorted(estimates, key=lambda item: -abs(item[1]["value"]))[:_MAX_PREDICTORS])


def describe_predictors(predictors: dict[str, dict[str, float]]) -> str:
    """State in one sentence which `predictors`, from `find_predictors`, go with a low cosine."""
    if not predictors:
        return "No measured property of the sentences clearly predicts a low cosine."
    parts = []
    for name, estimate in predictors.items():
        is_low = estimate["value"] > 0
        label = _TAIL_LABELS.get((name, is_low), f"{'low' if is_low else 'high'} in {name}")
        label = label.lower() if (name, is_low) in _TAIL_LABELS else label
        parts.append(f"{label} (cosine · {name}: Spearman {format_interval(estimate)})")
    return f"Poorly reconstructed sentences tend to be {', and '.join(parts)}."


def list_worst_sentences(summary: dict[str, Any], views: dict[str, Any]) -> list[WorstSentence]:
    """List the sentences of lowest cosine. An undefined cosine counts as the lowest.

    Args:
        summary: The decomposition's summary.
        views: Its plot data, which includes the rows of lowest cosine.

    Returns:
        Up to eight sentences, the worst first.
    """
    numbers, predictors = views["numbers"], find_predictors(summary)
    cosines = [-2 if cosine is None else cosine for cosine in numbers["cosine"]]
    tails = {name: estimate["value"] > 0 for name, estimate in predictors.items()}
    tails |= {"l0": True, "m90": False}
    sentences = []
    for index in sorted(range(len(cosines)), key=cosines.__getitem__)[:_SENTENCE_COUNT]:
        row, values = views["rows"][index], {name: numbers[name][index] for name in numbers}
        reasons = _list_reasons(values, tails, summary["distributions"])
        sentences.append(
            WorstSentence(row, views["texts"].get(str(row)), values["cosine"], reasons)
        )
    return sentences


def _list_reasons(
    values: dict[str, Any], tails: dict[str, bool], distributions: dict[str, dict[str, Any]]
) -> list[tuple[str, str]]:
    """Describe the `values` in the outer quartile that `tails` gives: the lower one if True."""
    reasons = []
    if values["cosine"] is None:
        reasons.append(("No cosine", "the embedding or its reconstruction is zero or not finite"))
    elif values["m90"] is None:
        reasons.append(("No gain", "its code does no better than the decoder bias"))
    for name, is_low in tails.items():
        value, quantiles = values[name], distributions[name]
        if value is None or quantiles["median"] is None or value == quantiles["median"]:
            continue
        if value <= quantiles["p25"] if is_low else value >= quantiles["p75"]:
            label = _TAIL_LABELS.get((name, is_low), "Low" if is_low else "High")
            reasons.append((label, f"{name} = {value:.4g}, median {quantiles['median']:.4g}"))
    return reasons
