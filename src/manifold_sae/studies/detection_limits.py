"""The detection limits of one shape, from its scores at each magnitude and rate."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import pandas as pd

from manifold_sae.evaluation.intervals import estimate_mean

FOUND_THRESHOLD = 0.5
FOUND, MISSED, TOO_FEW_ROWS, NOT_RUN = "found", "missed", "too few rows", "not run"

Point = tuple[float, float]
"""A magnitude and a rate."""


def estimate_cell(scores: pd.Series) -> dict[str, Any]:
    """Summarize one condition's `scores`, which are NaN where it fired too rarely to score.

    Returns:
        The mean and its interval, the number of scored seeds as `n`, the number above
        `FOUND_THRESHOLD` as `found`, and `status`.
    """
    estimate, count = estimate_mean(scores), int(scores.count())
    if scores.empty:
        status = NOT_RUN
    elif count <= len(scores) / 2:
        status = TOO_FEW_ROWS
    else:
        status = FOUND if estimate["value"] > FOUND_THRESHOLD else MISSED
    found_count = int((scores > FOUND_THRESHOLD).sum())
    return estimate | {"n": count, "found": found_count, "status": status}


def find_limits(cells: Mapping[Point, dict[str, Any]]) -> list[Point]:
    """Return the minimal points from which every cell of no lower magnitude and rate is found."""
    bounds = [
        point
        for point in cells
        if all(cell["status"] == FOUND for at, cell in cells.items() if _dominates(at, point))
    ]
    return sorted(p for p in bounds if not any(q != p and _dominates(p, q) for q in bounds))


def find_weakest(cells: Mapping[Point, dict[str, Any]]) -> Point | None:
    """Return the found point of the lowest magnitude, and among those of the lowest rate."""
    return min((point for point, cell in cells.items() if cell["status"] == FOUND), default=None)


def describe_limits(subject: str, cells: Mapping[Point, dict[str, Any]]) -> str:
    """State in a sentence or two where the shapes are found.

    Args:
        subject: The shapes' name, in the plural.
        cells: The `estimate_cell` of each point.

    Returns:
        Text that starts with `subject`, and claims only what the scored cells support.
    """
    statuses = {cell["status"] for cell in cells.values()}
    if NOT_RUN in statuses:
        return f"{subject} have no result yet, since some runs are not finished."
    if statuses == {TOO_FEW_ROWS}:
        return f"{subject} fire too rarely in the test rows to be scored; use a larger background."
    if (weakest := find_weakest(cells)) is None:
        scored = [point for point, cell in cells.items() if cell["status"] == MISSED]
        magnitude, rate = map(max, zip(*scored, strict=True))
        text = (
            f"{subject} are not found at any scored magnitude (up to {magnitude:g}) and rate (up "
            f"to {format_rate(rate)})."
        )
        unscored = f" {len(cells) - len(scored)} of {len(cells)} cells have too few test rows."
        return text + unscored * (TOO_FEW_ROWS in statuses)
    limits = find_limits(cells)
    covered = [point for point in cells if any(_dominates(point, limit) for limit in limits)]
    minimum = f"magnitude {weakest[0]:g} at rate {format_rate(weakest[1])}"
    if not limits:
        count = sum(cell["status"] == FOUND for cell in cells.values())
        return (
            f"{subject} are found in {count} of {len(cells)} cells, but not at the highest "
            f"magnitude and rate, so there is no limit to state. The weakest found is {minimum}."
        )
    ranges = " or ".join(f"of magnitude ≥ {m:g} at rates ≥ {format_rate(r)}" for m, r in limits)
    found_count, count = (sum(cells[point][key] for point in covered) for key in ("found", "n"))
    text = f"{subject} {ranges} are found ({found_count} of {count} trials)."
    return text if weakest in covered else f"{text} The weakest found is {minimum}."


def estimate_cells(
    table: pd.DataFrame, score: str, magnitudes: Sequence[float], rates: Sequence[float]
) -> dict[Point, dict[str, Any]]:
    """Apply `estimate_cell` to the column `score` of `table`, at each magnitude and rate."""
    return {
        (m, r): estimate_cell(table[score][(table["magnitude"] == m) & (table["rate"] == r)])
        for m, r in product(magnitudes, rates)
    }


def format_rate(rate: float) -> str:
    return f"{100 * rate:g}%"


def _dominates(point: Point, other: Point) -> bool:
    return point[0] >= other[0] and point[1] >= other[1]
