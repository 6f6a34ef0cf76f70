"""The tables of the sensitivity study, shared by its page, its figure and the terminal."""

from typing import Any

from manifold_sae.report.table import Rows, format_value
from manifold_sae.studies.detection_limits import FOUND, FOUND_THRESHOLD, MISSED, format_rate

Grid = dict[str, Any]
"""An item of the findings' `sensitivity`."""

MEASURES = {"recovery": "Recovery", "isolation": "Isolation", "oracle": "Oracle's recovery"}
"""The title of each heat map of a grid, by its key."""
DEFINITIONS = (
    f"A shape is found if its mean label-free recovery is above {FOUND_THRESHOLD}. Isolation "
    "weighs a false firing by its size, while recovery counts each one. The oracle knows the "
    "shape's subspace, so it shows the limit of detection. A trial is one cell under one seed. "
    "Magnitudes are fractions of the rows' centered RMS norm."
)
TABLE_LEGEND = f"Cells give recovery / isolation / oracle, and * marks found. {DEFINITIONS}"


def format_title(grid: Grid) -> str:
    """Format the shape, the SAE and the background of `grid`."""
    title = "{shape}: {arch} on {world}".format_map(grid)
    if grid["width"] is None:
        return title
    sizes = "width {width:,.0f}, L0 {measured_l0:.0f}, {trained_on:,.0f} samples".format_map(grid)
    return f"{title} ({sizes})"


def arrange_cells(grid: Grid, measure: str) -> dict[str, list[dict[str, Any]]]:
    """Return the cells of `measure` by the label of their rate, from the highest rate down."""
    return {
        format_rate(rate): [cell for cell in grid[measure]["cells"] if cell["rate"] == rate]
        for rate in reversed(grid["rates"])
    }


def is_scored(cell: dict[str, Any]) -> bool:
    """Check whether `cell` has a mean to show."""
    return cell["status"] in (FOUND, MISSED)


def format_mean(cell: dict[str, Any]) -> str:
    """Format the mean of `cell`, or the reason why it has none."""
    return format_value(cell["value"], 2) if is_scored(cell) else cell["status"]


def build_grid_table(grid: Grid) -> Rows:
    """Format `grid` with a row for each rate and a column for each magnitude."""

    def format_cells(*cells: dict[str, Any]) -> str:
        if not is_scored(cells[0]):
            return format_mean(cells[0])
        return "*" * (cells[0]["status"] == FOUND) + "/".join(map(format_mean, cells))

    tables = [arrange_cells(grid, measure) for measure in MEASURES]
    return [["rate \\ magnitude", *(f"{magnitude:g}" for magnitude in grid["magnitudes"])]] + [
        [rate, *map(format_cells, *(table[rate] for table in tables))] for rate in tables[0]
    ]
