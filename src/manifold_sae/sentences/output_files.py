"""Reading and writing of a decomposition's output directory."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from manifold_sae.core.csv_output import write_csv
from manifold_sae.core.errors import UserError
from manifold_sae.core.files import (
    PathLike,
    read_document,
    read_json,
    write_atomically,
    write_document,
    write_text,
)
from manifold_sae.core.seeds import create_generator
from manifold_sae.core.serialization import to_jsonable
from manifold_sae.evaluation.predictions import Plan, read_history
from manifold_sae.saes import SAE
from manifold_sae.sentences.row_metrics import AtomActivations, compute_gain_curves, get_atom_labels
from manifold_sae.sentences.tables import TEXT_COLUMN

KIND = "decomposition"
RECORD_FILE = f"{KIND}.json"
ROWS_FILE, ATOMS_FILE, ACTIVATIONS_FILE = "rows.csv", "atoms.csv", "activations.npz"
SUMMARY_FILE, VIEWS_FILE = "summary.json", "views.json"

_MAX_SAMPLED_ROWS = 2000
_EXTREME_ROW_COUNT = 100
_MAX_LISTED_ATOMS = 64
_MAX_TEXT_LENGTH = 600


def read_plan_history(path: Path, plan: Plan) -> list[dict[str, Any]]:
    """Read the verdicts in `path`, and those of the same plan file in sibling directories.

    Siblings count only if they have the same SAE and embeddings. A changed gate is therefore
    reported as changed even in a new output directory.
    """
    identity, runs = read_document(path / RECORD_FILE, KIND), read_history(path)
    for record in path.resolve().parent.glob(f"*/{RECORD_FILE}") if plan.file else ():
        with suppress(UserError, OSError):  # a corrupt sibling must not fail this run
            sibling = read_document(record, KIND)
            if all(sibling.get(key) == identity[key] for key in ("sae", "embeddings")):
                runs += [run for run in read_history(record.parent) if run["file"] == plan.file]
    return [run for _, run in sorted({run["time"]: run for run in runs}.items())]


def write_tables(
    path: Path, rows: pd.DataFrame, atoms: pd.DataFrame, activations: scipy.sparse.csr_array
) -> None:
    """Write the row and atom tables as CSV, and `activations`, [rows, atoms], as NPZ."""
    write_csv(path / ROWS_FILE, rows)
    top_rows = [" ".join(map(str, top)) for top in atoms["top_rows"]]
    write_csv(path / ATOMS_FILE, atoms.assign(top_rows=top_rows).drop(columns="top_activations"))
    with write_atomically(path / ACTIVATIONS_FILE) as temporary, temporary.open("wb") as file:
        scipy.sparse.save_npz(file, activations, compressed=False)


def write_summary(path: Path, summary: dict[str, Any]) -> None:
    write_document(path / SUMMARY_FILE, f"{KIND}-summary", summary)


def read_summary(path: Path) -> dict[str, Any]:
    """Read a decomposition's summary.

    Args:
        path: The output directory of `decompose`.

    Returns:
        The stored `Decomposition.summary`.
    """
    return read_document(path / SUMMARY_FILE, f"{KIND}-summary")


def write_views(
    path: Path,
    sae: SAE,
    x: Tensor,
    rows: pd.DataFrame,
    atoms: pd.DataFrame,
    numbers: pd.DataFrame,
    discovery: PathLike | None,
) -> None:
    """Write the report's plot data: all atoms, a sample of scored rows, and cosine extremes."""
    sample = torch.randperm(len(rows), generator=create_generator(0, "drawn")).numpy()
    if "row_status" in rows:
        sample = sample[rows["row_status"].to_numpy()[sample] == "scored"]
    sample = sample[:_MAX_SAMPLED_ROWS]
    by_cosine = rows["cosine"].sort_values(na_position="first").index
    extremes = np.r_[by_cosine[:_EXTREME_ROW_COUNT], by_cosine[-_EXTREME_ROW_COUNT:]]
    plotted = np.union1d(sample, extremes)
    text_rows = sorted({*plotted.tolist(), *(row for top in atoms["top_rows"] for row in top)})
    texts = rows[TEXT_COLUMN].iloc[text_rows] if TEXT_COLUMN in rows else pd.Series()
    columns = atoms.drop(columns=["share", "status", "mean_activation"]).astype(object)
    columns["top_activations"] = [[float(f"{a:.3g}") for a in top] for top in atoms.top_activations]
    views = {
        "rows": plotted,
        "sampled": np.isin(plotted, sample),
        "numbers": numbers.iloc[plotted].to_dict("list"),
        "curves": _build_curve_records(sae, x[plotted].to(sae.device)),
        "texts": {
            r: t[:_MAX_TEXT_LENGTH] + "…" * (len(t) > _MAX_TEXT_LENGTH) for r, t in texts.items()
        },
        "atoms": columns.where(columns.notna(), None).to_dict("list"),
        "discovery": discovery and _format_relative_path(Path(discovery).expanduser(), path),
    }
    write_text(path / VIEWS_FILE, json.dumps(to_jsonable(views), separators=(",", ":")))


def read_views(path: Path) -> dict[str, Any]:
    """Read the plot data of a decomposition's report.

    Args:
        path: The output directory of `decompose`.

    Returns:
        The JSON data that `write_views` stored.
    """
    return read_json(path / VIEWS_FILE)


def _format_relative_path(target: Path, start: Path) -> str:
    return Path(os.path.relpath(target.resolve(), start.resolve())).as_posix()


@torch.no_grad()
def _build_curve_records(sae: SAE, x: Tensor) -> list[dict[str, Any]]:
    """List each row's leading atoms in m90 order, their cumulative gains, and the total gain."""
    codes = sae.encode(x)
    firings = AtomActivations.from_codes(sae, codes)
    order, gains = (tensor.cpu() for tensor in compute_gain_curves(sae, x, codes, firings))
    counts = torch.bincount(firings.rows, minlength=len(x)).tolist()
    labels = torch.from_numpy(get_atom_labels(sae))[firings.atoms.cpu()[order]].split(counts)
    return [
        {
            "atoms": row_labels[:_MAX_LISTED_ATOMS],
            "gains": gain[1 : len(row_labels) + 1][:_MAX_LISTED_ATOMS],
            "full": gain[-1],
        }
        for row_labels, gain in zip(labels, gains.round(decimals=3), strict=True)
    ]
