"""Warnings about the validity of a decomposition's metrics."""

from collections.abc import Iterator
from typing import Any

from manifold_sae.sentences.density import MAX_POOL_SIZE, NEIGHBOR_COUNT


def list_warnings(summary: dict[str, Any]) -> list[str]:
    """List the warnings about the metrics, the input and collinear predictors in `summary`."""
    collinearity = map(_format_collinearity_warning, summary["collinear"])
    return [*_generate_metric_warnings(summary), *_generate_input_warnings(summary), *collinearity]


def _generate_metric_warnings(summary: dict[str, Any]) -> Iterator[str]:
    n, fvu = summary["rows"], summary["fvu"]["data_mean"]
    if fvu is not None and fvu > 1:
        yield (
            f"FVU is {fvu:.3g}: the SAE does worse than the mean of these rows. "
            "Was it trained on this encoder's embeddings, normalised in the same way?"
        )
    selection = summary["selection"]
    if selection["split"] == "validation":
        yield (
            f"The SAE was trained on these rows, so the summary is of their "
            f"{selection['selected_rows']:,} validation rows: see the column row_status."
        )
    if undefined := selection["selected_rows"] - summary["distributions"]["m90"]["n"]:
        yield f"Rows without an m90, as their code does no better than the bias: {undefined:,}."
    if n <= NEIGHBOR_COUNT:
        yield (
            f"With fewer than {NEIGHBOR_COUNT} other rows, "
            "density is the mean cosine to all of them."
        )
    if n > MAX_POOL_SIZE:
        yield f"Density takes its neighbours from a random {MAX_POOL_SIZE:,} of the rows."


def _generate_input_warnings(summary: dict[str, Any]) -> Iterator[str]:
    metadata, pair = summary["input"], summary["pair"]
    counts = metadata | metadata.get("join", {})
    counts["unpaired"] = pair and summary["selection"]["selected_rows"] - pair["all"]["n"]
    labels = {
        "cut": "Sentences cut at the encoder's limit",
        "skipped": "Rows that were not embedded, having no text",
        "duplicate_texts": "Rows that repeat an earlier text, which raises density",
        "missing": "Sentences missing from the table",
        "duplicate": "Duplicate texts in the table",
        "unused": "Rows of the table that match no sentence",
        "differing": "Rows whose text in the table is not the one embedded",
        "unpaired": "Rows whose partner has no text",
    }
    yield from (f"{text}: {counts[key]:,}." for key, text in labels.items() if counts.get(key))


def _format_collinearity_warning(pair: dict[str, Any]) -> str:
    return (
        "{a} and {b} are too collinear to tell apart (Pearson {pearson:+.2f}, Spearman "
        "{spearman:+.2f}): a link with one may belong to the other."
    ).format(**pair)
