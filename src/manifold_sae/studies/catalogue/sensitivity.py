"""The sensitivity study: recovery of shapes in a user's activations, by magnitude and rate."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import pandas as pd

from manifold_sae.core.errors import UserError
from manifold_sae.pipelines.bench import ORACLE
from manifold_sae.studies import detection_limits as limits
from manifold_sae.studies.catalogue.scales import build_planted_sweep, resolve_sizes
from manifold_sae.studies.design import Design, PlantedInputs
from manifold_sae.studies.sensitivity_plantings import Condition, list_conditions, pack_conditions
from manifold_sae.studies.summary import (
    LABEL_FREE,
    Section,
    StudyResults,
    select_rows,
    summarize_scores,
)
from manifold_sae.worlds import World, open_source
from manifold_sae.worlds.loading import load_planting_spec
from manifold_sae.worlds.planting_spec import PlantingSpec
from manifold_sae.worlds.spec import Placement

_DEFAULT_ARCH = "batchtopk"
_ISOLATION, _ORACLE_SCORE = "isolation_label_free", "recovery_oracle"
_CIRCLE, _RING = "circle", "weekday ring"
_MAGNITUDES = {
    "quick": (0.2, 0.3, 0.4, 0.6, 0.9),
    "small": (0.1, 0.2, 0.3, 0.4, 0.6, 0.9, 1.3),
    "full": (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 0.9, 1.3),
}
_RATES = {
    "quick": (0.0005, 0.0015, 0.005, 0.015),
    "small": (0.0005, 0.0015, 0.005, 0.015),
    "full": (0.00015, 0.0005, 0.0015, 0.005, 0.015),
}


def build_design(scale: str, inputs: PlantedInputs) -> Design:
    """Build the sensitivity study at `scale`, for the backgrounds and architectures of `inputs`."""
    shapes = _load_shapes(inputs.planting)
    conditions = list_conditions(shapes, _MAGNITUDES[scale], _RATES[scale])
    archs = [arch for arch in dict.fromkeys(inputs.archs) if arch != ORACLE] or [_DEFAULT_ARCH]
    sweeps = {}
    for name, path in inputs.backgrounds.items():
        if isinstance(source := open_source(path), World):
            raise UserError(f"--activations {path} is a world; sensitivity needs stored rows")
        defaults = PlantingSpec.parse({"scalars": {"count": 1}}).to_world_spec(source.d).defaults
        width, l0 = resolve_sizes(source.d, defaults, inputs.settings)
        plantings = pack_conditions(conditions, shapes, source.d, width, l0)
        sweeps[name] = build_planted_sweep(
            scale,
            inputs.settings,
            worlds={name: path},
            archs=[*archs, ORACLE],
            grid={"plant": [planting.to_dict() for planting in plantings]},
        )
    summary = _SensitivitySummary(scale, conditions, list(sweeps), archs, inputs.planting is None)
    question = "How strong and how frequent must a shape be, to be found in these activations?"
    return Design(question, sweeps, summary.build_sections, conclude=summary.build_grids)


def _load_shapes(planting: str | None) -> dict[str, Placement]:
    """Return the distinct shapes of `planting` by name, or by default a circle and a ring."""
    if planting is None:
        ring = load_planting_spec("rare").manifolds[0].placement
        return {_CIRCLE: Placement.parse({"shape": "circle"}), _RING: ring}
    shapes: dict[str, Placement] = {}
    for number, manifold in enumerate(load_planting_spec(planting).manifolds, start=1):
        if (placement := manifold.placement.replace(follows=None)) not in shapes.values():
            shapes[manifold.name or f"{manifold.shape.kind} {number}"] = placement
    if not shapes:
        raise UserError(f"--plant {planting} has no manifolds to test")
    return shapes


def tabulate_trials(results: StudyResults, conditions: list[Condition]) -> pd.DataFrame:
    """Return a row for each planted manifold of each run, with its condition.

    A label-free score uses the discovered groups if they have the higher mean in that run, and
    else the SAE's own. A choice for each manifold would use the labels.
    """
    scores = [name + suffix for name in ("recovery", "isolation") for suffix in ("", "_discovered")]
    means = results.runs.set_index("run").reindex(columns=scores).astype(float)
    values = results.manifolds.reindex(columns=[*scores, "recovery_best_grouping"]).astype(float)
    for own in ("recovery", "isolation"):
        discovered = f"{own}_discovered"
        is_better = results.manifolds["run"].map(means[discovered] > means[own])
        values[f"{own}_label_free"] = values[discovered].where(is_better, values[own]).clip(lower=0)
    trials = results.manifolds[["world", "arch", "seed", "manifold"]].join(values)
    by_name = pd.DataFrame(conditions, index=[condition.name for condition in conditions])
    return trials.join(by_name, on="manifold")


@dataclass(frozen=True)
class _SensitivitySummary:
    scale: str
    conditions: list[Condition]
    backgrounds: list[str]
    archs: list[str]
    has_default_shapes: bool

    def _iterate_tables(
        self, results: StudyResults
    ) -> Iterator[tuple[dict[str, str], pd.DataFrame, pd.DataFrame]]:
        """Yield the labels, the SAE's trials and the oracle's, by background, SAE and shape."""
        trials = tabulate_trials(results, self.conditions)
        shapes = dict.fromkeys(condition.shape for condition in self.conditions)
        for world, arch, shape in product(self.backgrounds, self.archs, shapes):
            tables = (select_rows(trials, world=world, arch=a, shape=shape) for a in (arch, ORACLE))
            yield {"world": world, "arch": arch, "shape": shape}, next(tables), next(tables)

    def build_sections(self, results: StudyResults) -> Iterator[Section]:
        """Yield the curves of recovery against magnitude, with one series for each rate."""
        for labels, trials, oracle in self._iterate_tables(results):
            keys = ["seed", "manifold"]
            ceiling = oracle.set_index(keys)["recovery"].rename(_ORACLE_SCORE)
            table = trials.join(ceiling, on=keys).sort_values(["rate", "magnitude"])
            table["arch"] = [f"rate {limits.format_rate(rate)}" for rate in table["rate"]]
            scores = (LABEL_FREE, _ISOLATION, "recovery_best_grouping", _ORACLE_SCORE)
            title = "Curves: {shape}, {arch} on {world}".format_map(labels)
            yield summarize_scores(table, title, "magnitude", scores)

    def build_grids(self, results: StudyResults) -> dict[str, Any]:
        """Return the findings' `sensitivity`: the cells and limits of each shape and SAE."""
        axes = _MAGNITUDES[self.scale], _RATES[self.scale]
        grids = []
        for labels, trials, oracle in self._iterate_tables(results):
            shape = labels["shape"]
            subject = f"{shape}s" if self.has_default_shapes else f"shapes like '{shape}'"
            sources = {
                "recovery": ("With {arch} on {world}".format_map(labels), trials, LABEL_FREE),
                "isolation": ("By isolation alone", trials, _ISOLATION),
                "oracle": ("With the oracle", oracle, "recovery"),
            }
            runs = select_rows(results.runs, world=labels["world"], arch=labels["arch"])
            sizes = runs[["width", "measured_l0", "trained_on"]].astype(float).mean().to_dict()
            grid = labels | sizes | {"magnitudes": axes[0], "rates": axes[1]}
            for key, (context, table, score) in sources.items():
                cells = limits.estimate_cells(table, score, *axes)
                weakest = limits.find_weakest(cells)
                grid[key] = {
                    "statement": f"{context}, {limits.describe_limits(subject, cells)}",
                    "limits": [_label_point(point) for point in limits.find_limits(cells)],
                    "weakest": weakest and _label_point(weakest),
                    "cells": [_label_point(point) | cell for point, cell in cells.items()],
                }
            grids.append(grid)
        return {"sensitivity": grids}


def _label_point(point: limits.Point) -> dict[str, float]:
    return {"magnitude": point[0], "rate": point[1]}
