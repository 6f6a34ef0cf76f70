"""The pages and tables of a decomposition and of the difficulty study."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from manifold_sae.core.files import read_document
from manifold_sae.pipelines import difficulty
from manifold_sae.report import worst_sentences
from manifold_sae.report.table import Page, Rows, format_interval, format_value
from manifold_sae.sentences import output_files
from manifold_sae.sentences.statistics import ROW_METRIC_COLUMNS

_MIN_DISCOVERY_ROWS = 10_000
_STATISTICS = ("mean", "sd", "min", "p05", "p25", "median", "p75", "p95", "max")
_BASELINES = {"data_mean": "the mean of these rows", "decoder_bias": "the decoder bias"}
_PAIRS = {"all": "all pairs", "changed": "pairs that differ", "shuffled": "shuffled pairs"}
_MEANINGS = {
    "cosine": "Between a sentence's embedding and its reconstruction.",
    "cosine_normalized": "The same in the SAE's input space, where the training mean is removed.",
    "fvu": "Squared error over squared distance from these rows' mean; fvu_bias, from the bias.",
    "l0": "Non-zero entries in the code. An atom is a group of them, often of one.",
    "m90": "The fewest atoms, largest contribution first, that give 90% of the whole code's gain.",
    "entropy": "Of the atoms' shares of the activation, in nats. effective_atoms is e to that.",
    "density": "Mean cosine to the 20 nearest other sentences.",
}


def _format_number(value: float | None) -> str:
    if value is not None and value % 1 == 0:
        return format_value(value, 0)
    return format_value(value, 3 if abs(value or 0) < 10 else 1)


def _format_observed(entry: dict[str, Any]) -> str:
    return ", ".join("–" if value is None else f"{value:.4g}" for value in entry["values"])


def _format_remarks(entry: dict[str, Any]) -> str:
    """Format why `entry` has no outcome, and how it differs from the original plan."""
    status = entry["status"] if entry["status"] != "as planned" else ""
    if original := entry.get("original"):
        outcome = {True: "held", False: "did not hold", None: "had no outcome"}[original["outcome"]]
        status += f" from {original['claim']}, which {outcome}"
    return "; ".join(filter(None, (status, entry["note"])))


def _build_plan_tables(plan: dict[str, Any]) -> dict[str, Rows]:
    def build_rows(entries: list[dict[str, Any]], outcomes: dict[bool | None, str]) -> Rows:
        return [
            [outcomes[e["outcome"]], e["name"], e["claim"], _format_observed(e), _format_remarks(e)]
            for e in entries
        ]

    return {
        "Gate": build_rows(plan["gates"], {True: "passed", False: "FAILED", None: "FAILED"}),
        "Prediction": build_rows(plan["predictions"], {True: "true", False: "false", None: "open"}),
    }


def _list_plan_notes(plan: dict[str, Any]) -> list[str]:
    notes = [f"Withdrawn after a run: {e['name']} ({e['claim']})" for e in plan["withdrawn"]]
    if plan["brier"] is not None:
        is_revised = any(entry["status"] != "as planned" for entry in plan["predictions"])
        caveat = "; not a forecast's, as predictions changed after a run" * is_revised
        notes.append(f"Brier score: {plan['brier']:.4f} (always saying 0.5 gives 0.25){caveat}")
    return notes + [f"Plan: {plan['file']}, SHA-256 {plan['sha256']}"] * bool(plan["file"])


def format_plan_lines(plan: dict[str, Any]) -> list[str]:
    """Format the outcomes of a plan for a terminal.

    Args:
        plan: The `plan` of a decomposition's summary.

    Returns:
        A line for each gate, prediction and note.
    """
    lines = [
        f"{kind} {outcome}: {name}: {claim}; found {found}" + f" ({remarks})" * bool(remarks)
        for kind, rows in _build_plan_tables(plan).items()
        for outcome, name, claim, found, remarks in rows
    ]
    return lines + _list_plan_notes(plan)


def _build_distribution_table(
    distributions: dict[str, dict[str, float]], statistics: tuple[str, ...]
) -> Rows:
    keys = ("n", *statistics)
    return [
        ["", *keys],
        *([name, *(_format_number(s[k]) for k in keys)] for name, s in distributions.items()),
    ]


def _build_fit_table(summary: dict[str, Any]) -> Rows:
    stored = summary["final_metrics"]
    stored = stored if isinstance(stored, dict) else {"final_metrics": stored} if stored else {}
    selection_rows = []
    if selection := summary.get("selection"):
        selection_rows = [
            ["Split", selection["split"].replace("_", "-")],
            ["Rows scored", format_value(selection["selected_rows"], 0)],
            ["Outlier rows excluded", format_value(selection["outlier_rows"], 0)],
        ]
    return [
        *selection_rows,
        *([f"FVU against {_BASELINES[k]}", format_value(v, 3)] for k, v in summary["fvu"].items()),
        *(
            [
                f"The checkpoint's own {k}",
                _format_number(v) if isinstance(v, float) else json.dumps(v)[:80],
            ]
            for k, v in stored.items()
        ),
    ]


def _build_correlation_table(pairs: list[dict[str, Any]], length: str | None) -> Rows:
    controls = [*filter(None, [length]), "density"]
    rows = [["", "Pearson", "Spearman", *(f"given {name}" for name in controls), "n"]]
    for pair in pairs:
        estimates = [pair["pearson"], pair["spearman"], *map(pair["partial"].get, controls)]
        count = format_value(pair["pearson"] and pair["pearson"]["n"], 0)
        rows.append([f"{pair['a']} · {pair['b']}", *map(format_interval, estimates), count])
    return rows


def _build_jaccard_table(summary: dict[str, Any]) -> Rows:
    distributions = {f"Jaccard, {label}": summary["pair"][key] for key, label in _PAIRS.items()}
    return _build_distribution_table(distributions, ("mean", "p25", "median", "p75"))


def build_decomposition_tables(summary: dict[str, Any]) -> list[Rows]:
    """Format the main results of a decomposition for a terminal.

    Args:
        summary: The decomposition's summary.

    Returns:
        Tables, each a list of rows of cells.
    """
    atoms, distributions = summary["atoms"], summary["distributions"]
    counts = [
        [f"Atoms that fired, of {atoms['count']:,}", f"{atoms['fired']:,}"],
        [f"Unobserved in {summary['rows']:,} sentences", f"{atoms['unobserved']:,}"],
        ["Near-universal", f"{len(atoms['near_universal']):,}"],
    ]
    main_pairs = [
        pair
        for pair in summary["correlations"]
        if pair["a"] in ("cosine", "m90") and pair["b"] in ("m90", "density", summary["length"])
    ]
    return [
        _build_fit_table(summary) + counts,
        _build_distribution_table(
            {n: distributions[n] for n in (*ROW_METRIC_COLUMNS, "density")},
            ("mean", "min", "median", "max"),
        ),
        [row[:-1] for row in _build_correlation_table(main_pairs, summary["length"])],
        *([_build_jaccard_table(summary)] if summary["pair"] else []),
    ]


def _build_decomposition_page(path: Path) -> Page:
    summary, views = output_files.read_summary(path), output_files.read_views(path)
    by_metric: dict[str, list[dict[str, Any]]] = {}
    for pair in summary["correlations"]:
        if pair["pearson"]:
            by_metric.setdefault(pair["a"], []).append(pair)
    groups = {
        name: [[name, *list(rows[0])[1:]]]
        + [[str(label), *map(_format_number, values)] for label, *values in map(dict.values, rows)]
        for name, rows in summary["groups"].items()
    }
    context = {
        "summary": summary,
        "worst": worst_sentences.list_worst_sentences(summary, views),
        "reason": worst_sentences.describe_predictors(worst_sentences.find_predictors(summary)),
        "plan": _build_plan_tables(summary["plan"]),
        "plan_notes": _list_plan_notes(summary["plan"]),
        "fit": _build_fit_table(summary),
        "distributions": _build_distribution_table(summary["distributions"], _STATISTICS),
        "meanings": _MEANINGS,
        "groups": groups,
        "correlations": {
            a: _build_correlation_table(b, summary["length"]) for a, b in by_metric.items()
        },
        "jaccard": summary["pair"] and _build_jaccard_table(summary),
        "drawn": len(views["rows"]),
        "linked": "manifold" in views["atoms"],
        "discovery": views["discovery"] and f"./{quote(views['discovery'])}/report.html",
        "can_discover": summary["rows"] >= _MIN_DISCOVERY_ROWS,
    }
    # A list of pairs, since JavaScript objects reorder integer-like keys.
    columns = list(views.pop("numbers").items())
    script_data = {"columns": columns, "n": summary["rows"], "length": summary["length"]}
    return "decomposition.html", views | script_data, context


def build_difficulty_tables(findings: dict[str, Any]) -> dict[str, Rows]:
    """Format the findings of a difficulty study.

    Args:
        findings: The return value of `study_difficulty`.

    Returns:
        Rows of cells, by table name.
    """
    probes, agreement = findings["probes"], findings["agreement"]
    scaling = [["width", *difficulty.SCALING_MEASURES, f"pearson(cosine, {findings['length']})"]]
    for row in findings["widths"]:
        means = (
            format_interval(row[k], 1 if "atoms" in k or "m90" in k else 3, "")
            for k in scaling[0][1:-1]
        )
        scaling.append([f"{row['width']:,}", *means, format_interval(row["cosine_length"])])
    parts = ("reconstruction", "residual", "residual_norm")
    return {
        "scaling": scaling,
        "exponent": [["b, in m90 ∝ width^b", format_interval(findings["m90_exponent"], 3)]],
        "agreement": [["cosines of", "Spearman", "Pearson, given length"]]
        + [
            [
                f"{p['a']} · {p['b']}",
                format_interval(p["spearman"]),
                format_interval(p["given_length"]),
            ]
            for p in agreement
        ],
        "probes": [["R² of log length", *(part.replace("_", " ") for part in parts)]]
        + [
            [f"{r['width']:,}", *(format_interval(r[k], 2, "") for k in parts)]
            for r in probes["widths"]
        ],
        "controls": [
            ["R² from the whole embedding", format_interval(probes["embedding"], 2, "")],
            ["R² with shuffled lengths", format_interval(probes["shuffled"], 2, "")],
        ],
        "links": [["", "width", "Pearson", "given length", "verdict"]]
        + [
            [
                f"{link['a']} · {link['b']}",
                f"{link['width']:,}",
                format_interval(link["pearson"], 3),
                format_interval(link["given_length"], 3),  # a verdict may turn on the third digit
                link["verdict"],
            ]
            for link in sorted(findings["links"], key=lambda link: (link["a"], link["b"]))
        ],
    }


def _build_difficulty_page(path: Path) -> Page:
    findings = read_document(path / difficulty.FINDINGS_FILE, f"{difficulty.KIND}-findings")
    data = {key: findings[key] for key in ("widths", "probes")}
    context = {"findings": findings, "tables": build_difficulty_tables(findings)}
    return "difficulty.html", data, context


PAGES: dict[str, Callable[[Path], Page]] = {
    output_files.RECORD_FILE: _build_decomposition_page,
    difficulty.RECORD_FILE: _build_difficulty_page,
}
