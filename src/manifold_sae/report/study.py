"""The page and tables of a study."""

from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

from manifold_sae.core.files import read_document
from manifold_sae.report import study_sensitivity
from manifold_sae.report.study_scores import describe_score
from manifold_sae.report.table import Page, Rows, format_interval
from manifold_sae.studies.engine import FINDINGS_FILE, FINDINGS_KIND, RECORD_FILE

VERDICTS = {True: "supported", False: "refuted", None: "undecided"}
DIFFERENCES_NOTE = "Differences, paired by seed. * marks a 95% interval that excludes 0."

_MAX_FULLY_PAIRED_ARCHS = 4


def read_findings(directory: Path) -> dict[str, Any]:
    """Read `findings.json` from a study's output `directory`."""
    return read_document(directory / FINDINGS_FILE, FINDINGS_KIND)


def build_section_table(section: dict[str, Any]) -> Rows:
    """Format one section of a study.

    Args:
        section: An item of the findings' `sections`.

    Returns:
        A header, and a row for each architecture and level.
    """
    scores, x = section["scores"], section["x"]
    return [_build_header(section)] + [
        [row["arch"], *([format_level(row["x"])] if x else []), str(row["n"])]
        + [format_cell(row, score) for score in scores]
        for row in section["rows"]
    ]


def build_difference_table(section: dict[str, Any]) -> Rows:
    """Format the paired differences of one section, as the earlier row minus the later one.

    Args:
        section: An item of the findings' `sections`.

    Returns:
        A header and a row for each pair and level, or no rows without pairs. A level with more
        than four architectures lists only the pairs of consecutive rows.
    """
    scores, x = section["scores"], section["x"]
    by_level: dict[Any, dict[tuple[str, str], dict[str, Any]]] = {}
    for each in section.get("differences", ()):  # absent from the findings of earlier releases
        pairs = by_level.setdefault(each["x"], {})
        pairs[each["arch"], each["baseline"]] = each
        pairs[each["baseline"], each["arch"]] = _negate_estimates(each)
    rows = []
    for level, pairs in by_level.items():
        paired = {arch for arch, _ in pairs}
        archs = [r["arch"] for r in section["rows"] if r["x"] == level and r["arch"] in paired]
        is_small = len(archs) <= _MAX_FULLY_PAIRED_ARCHS
        for pair in combinations(archs, 2) if is_small else pairwise(archs):
            if row := pairs.get(pair):
                labels = [" − ".join(pair), *([format_level(level)] if x else []), str(row["n"])]
                rows.append(labels + [_format_difference(row, score) for score in scores])
    return [_build_header(section), *rows] if rows else []


def _build_header(section: dict[str, Any]) -> list[str]:
    labels = (describe_score(score).label for score in section["scores"])
    return ["", *([section["x"]] if section["x"] else []), "n", *labels]


def _negate_estimates(row: dict[str, Any]) -> dict[str, Any]:
    sources = {"value": "value", "low": "high", "high": "low"}
    estimates = {
        score: each | {key: each[source] and -each[source] for key, source in sources.items()}
        for score, each in row["estimates"].items()
    }
    return row | {"estimates": estimates}


def _format_difference(row: dict[str, Any], score: str) -> str:
    estimate = row["estimates"][score]
    excludes_zero = (estimate["low"] or 0) * (estimate["high"] or 0) > 0
    return "*" * excludes_zero + format_cell(row, score, "+")


def build_verdict_table(plan: dict[str, Any]) -> Rows:
    """Format the verdicts on a study's predictions.

    Args:
        plan: The findings' `plan`.

    Returns:
        A header, and a row for each prediction.
    """

    def format_observed(value: list[float] | None) -> str:
        if value is None:
            return "not measured"
        return format_interval(dict(zip(("value", "low", "high"), value, strict=False)), 2, "")

    return [["Prediction", "Verdict", "Measured", "Claim"]] + [
        [each["name"], VERDICTS[each["outcome"]], format_observed(each["values"][0]), each["claim"]]
        for each in plan["predictions"]
    ]


def describe_missing_runs(findings: dict[str, Any]) -> list[str]:
    """Describe the failed and pending runs, which the tables exclude.

    Args:
        findings: The return value of `study`.

    Returns:
        A line for each failed run, and one for all pending runs.
    """
    lines = [f"Failed: {each['title']}: {each['reason']}" for each in findings["failures"]]
    if (pending_count := findings["runs"] - findings["finished"] - len(lines)) > 0:
        lines.append(
            f"{pending_count} of {findings['runs']} runs are not done yet, and are left out."
        )
    return lines


def _build_study_page(directory: Path) -> Page:
    findings = read_findings(directory)
    sections = [
        section
        | {
            "table": build_section_table(section),
            "difference_table": build_difference_table(section),
            "panels": [*map(describe_score, section["scores"])],
        }
        for section in findings["sections"]
    ]
    archs = dict.fromkeys(row["arch"] for section in sections for row in section["rows"])
    plotted = [section | {"differences": []} for section in findings["sections"]]
    data = {"sections": plotted, "archs": [*archs]}
    missing_runs = describe_missing_runs(findings)
    context = {"findings": findings, "sections": sections, "missing_runs": missing_runs}
    context["differences_note"] = DIFFERENCES_NOTE
    verdicts = build_verdict_table(findings["plan"]) if "plan" in findings else None
    return "study.html", data, context | {"verdicts": verdicts, "sensitivity": study_sensitivity}


def format_cell(row: dict[str, Any], score: str, sign: str = "") -> str:
    """Format the estimate of `score` in `row`, with its count if some runs lack the score."""
    estimate = row["estimates"][score]
    count_note = f" (n {estimate['n']})" if 0 < estimate["n"] < row["n"] else ""
    return format_interval(estimate, describe_score(score).digits, sign) + count_note


def format_level(value: str | float | None) -> str:
    """Format a `value` of a section's x axis."""
    return "–" if value is None else value if isinstance(value, str) else f"{value:.10g}"


PAGES = {RECORD_FILE: _build_study_page}
