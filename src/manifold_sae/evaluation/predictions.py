"""Preregistered gates and predictions, evaluated against the results of a run.

A study supplies its results as named numbers; this module is independent of what they measure.
"""

import hashlib
import operator
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from pydantic import Field, model_validator

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike, read_document, require_path, write_document
from manifold_sae.core.limits import parse_toml
from manifold_sae.core.spec import Spec
from manifold_sae.evaluation.correlations import Estimate

HISTORY_FILE = "plans.json"

Measures = Mapping[str, float | Estimate | None]
"""Results by name. An `Estimate` decides a claim only if its interval crosses no bound.

None marks a measure that the study defines, but that has no value in this run.
"""

_BOUNDS = {
    "above": (">", operator.gt),
    "at_least": ("≥", operator.ge),
    "below": ("<", operator.lt),
    "at_most": ("≤", operator.le),
}


class Claim(Spec):
    """The hypothesis that a measure lies within bounds. A gate is a claim that must hold."""

    name: str = Field(min_length=1)
    measure: str | tuple[str, ...] = Field(min_length=1)
    """Given several, the claim holds if it holds for any of them."""
    absolute: bool = False
    """Whether the bounds are on the measure's absolute value."""
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if not self.bounds:
            raise ValueError(f"'{self.name}' needs one of {', '.join(_BOUNDS)}")
        return self

    @property
    def bounds(self) -> dict[str, float]:
        return {key: bound for key in _BOUNDS if (bound := getattr(self, key)) is not None}

    @property
    def measures(self) -> list[str]:
        return [self.measure] if isinstance(self.measure, str) else list(self.measure)

    def __str__(self) -> str:
        names = " or ".join(f"|{name}|" if self.absolute else name for name in self.measures)
        bounds = (f"{_BOUNDS[key][0]} {bound:.12g}" for key, bound in self.bounds.items())
        return f"{names} {' and '.join(bounds)}"

    def evaluate_outcome(self, measures: Measures) -> dict[str, Any]:
        """Evaluate the claim. `outcome` is None, with a `note`, if `measures` do not decide it."""
        known = {_normalize_name(name): value for name, value in measures.items()}
        values = [known.get(_normalize_name(name)) for name in self.measures]
        outcomes = [None if value is None else self._is_within_bounds(value) for value in values]

        def explain_outcome(name: str, value: object) -> str:
            if value is not None:
                return f"the interval of {name} crosses a bound"
            if _normalize_name(name) in known:
                return f"{name} is undefined here"
            return _format_unknown_measure(name, measures)

        notes = [
            explain_outcome(name, value)
            for name, value, outcome in zip(self.measures, values, outcomes, strict=True)
            if outcome is None
        ]
        outcome = any(outcomes) or (None if notes else False)
        facts = {"name": self.name, "claim": str(self), "values": values}
        return facts | {"outcome": outcome, "note": "; ".join(notes)}

    def _is_within_bounds(self, value: float | Estimate) -> bool | None:
        ends = [value.low, value.high] if isinstance(value, Estimate) else [value, value]
        if self.absolute:
            ends = [max(0, ends[0], -ends[1]), max(map(abs, ends))]
        checks = [[_BOUNDS[key][1](end, b) for end in ends] for key, b in self.bounds.items()]
        return all(map(all, checks)) or (None if all(map(any, checks)) else False)


class Prediction(Claim):
    """A claim with an optional forecast probability."""

    probability: float | None = Field(default=None, ge=0, le=1)
    """If None, the prediction is excluded from the Brier score."""

    def __str__(self) -> str:
        suffix = "" if self.probability is None else f" (p = {self.probability:.12g})"
        return super().__str__() + suffix


class Claims(Spec):
    """The contents of a plan file."""

    gates: tuple[Claim, ...] = ()
    predictions: tuple[Prediction, ...] = ()

    @model_validator(mode="after")
    def _validate_unique_names(self) -> Self:
        for claims in (self.gates, self.predictions):
            names = [claim.name for claim in claims]
            if duplicates := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"two entries are named '{duplicates[0]}'")
        return self


@dataclass(frozen=True)
class Plan:
    """The claims of a plan file, with its name and hash. The default plan is empty."""

    claims: Claims = field(default_factory=Claims)
    file: str | None = None
    sha256: str | None = None

    @classmethod
    def from_file(cls, path: PathLike | None) -> Self:
        """Read a plan.

        Args:
            path: A TOML file, or None for the empty plan.

        Returns:
            The validated plan.
        """
        if path is None:
            return cls()
        file = require_path(path)
        content = file.read_bytes()
        try:
            data = parse_toml(content.decode("utf-8-sig"), file)
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise UserError(f"{file} is truncated or is not TOML in UTF-8: {error}") from None
        return cls(Claims.parse(data, file), file.name, hashlib.sha256(content).hexdigest())

    def evaluate_claims(
        self,
        measures: Measures,
        default_gates: Sequence[Claim] = (),
        history: Sequence[dict[str, Any]] = (),
    ) -> dict[str, Any]:
        """Evaluate every gate and prediction. A gate without an outcome fails.

        Args:
            measures: The results of the run.
            default_gates: Gates that apply unless the file has one of the same name.
            history: The verdicts of earlier runs on the same data, oldest first.

        Returns:
            The verdict as JSON data, with failed gates first.
        """
        claims = {gate.name: gate for gate in (*default_gates, *self.claims.gates)}
        known = set(map(_normalize_name, measures))
        for gate in self.claims.gates:
            if unknown := [name for name in gate.measures if _normalize_name(name) not in known]:
                problem = _format_unknown_measure(unknown[0], measures)
                raise UserError(f"{self.file}: gate '{gate.name}': {problem}")
        gates = [gate.evaluate_outcome(measures) for gate in claims.values()]
        predictions: list[dict[str, Any]] = [
            prediction.evaluate_outcome(measures) | {"probability": prediction.probability}
            for prediction in self.claims.predictions
        ]
        verdict: dict[str, Any] = {
            "passed": all(gate["outcome"] for gate in gates),
            "file": self.file,
            "sha256": self.sha256,
            "gates": sorted(gates, key=lambda gate: bool(gate["outcome"])),
            "predictions": predictions,
            "brier": compute_brier_score((p["probability"], p["outcome"]) for p in predictions),
            "withdrawn": [],
        }
        for part in ("gates", "predictions"):
            first = {e["name"]: e for run in reversed(history) for e in run[part]}
            initial_names = {entry["name"] for run in history[:1] for entry in run[part]}
            for entry in verdict[part]:
                original = first.pop(entry["name"], entry)
                if original["claim"] != entry["claim"]:
                    previous = {key: original[key] for key in ("claim", "values", "outcome")}
                    entry |= {"status": "recalibrated", "original": previous}
                else:
                    is_late = history and entry["name"] not in initial_names
                    entry["status"] = "added after a run" if is_late else "as planned"
            verdict["withdrawn"] += first.values()
        return verdict


def compute_brier_score(forecasts: Iterable[tuple[float | None, bool | None]]) -> float | None:
    """Average (probability − outcome)² over the forecasts that have both, or return None."""
    errors = [(p - y) ** 2 for p, y in forecasts if p is not None and y is not None]
    return fmean(errors) if errors else None


def read_history(directory: Path) -> list[dict[str, Any]]:
    """Read the verdicts of earlier runs.

    Args:
        directory: The output directory.

    Returns:
        The verdicts, oldest first.
    """
    path = directory / HISTORY_FILE
    return read_document(path, "plans")["runs"] if path.exists() else []


def append_verdict(
    directory: Path, history: Sequence[dict[str, Any]], verdict: dict[str, Any]
) -> None:
    """Append a verdict to the history file, unless it equals the last one.

    Args:
        directory: The output directory.
        history: The result of `read_history`.
        verdict: The verdict of this run.
    """
    runs = list(history)
    if not runs or runs[-1] != runs[-1] | verdict:
        runs.append(verdict | {"time": datetime.now(UTC).isoformat(timespec="microseconds")})
    write_document(directory / HISTORY_FILE, "plans", {"runs": runs})


def _normalize_name(name: str) -> str:
    return name.replace(", ", ",")


def _format_unknown_measure(name: str, measures: Measures) -> str:
    matches = get_close_matches(name, measures, n=1, cutoff=0.85)
    return f"{name} was not measured" + (f" (did you mean {matches[0]}?)" if matches else "")
