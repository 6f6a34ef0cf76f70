"""The result type of evaluation. A score that does not apply is None, with a recorded reason."""

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from manifold_sae.core.html_cards import format_truncation_note, render_card

_HEADLINE_KEYS = (
    "recovery",
    "recovery_discovered",
    "recovery_best_grouping",
    "feature_f1",
    "explained_variance",
    "l0",
    "dead_fraction",
    "loss_recovered",
)
_COLUMNS = ("name", "recovery", "detection", "isolation", "coordinates", "latents")
_MAX_TABLE_ROWS = 24


class NotApplicable(NamedTuple):
    """A placeholder for a score that does not apply."""

    reason: str


def attach_reasons(scores: dict[str, Any]) -> dict[str, Any]:
    """Replace each `NotApplicable` with None, and record its reason.

    Args:
        scores: Values by name.

    Returns:
        A copy of `scores`, with the reasons by name under `not_applicable`.
    """
    reasons = {name: s.reason for name, s in scores.items() if isinstance(s, NotApplicable)}
    all_reasons = scores.get("not_applicable", {}) | reasons
    return scores | dict.fromkeys(reasons) | {"not_applicable": all_reasons}


@dataclass(frozen=True)
class Scores:
    """The result of `evaluate`. docs/scores.md defines every key."""

    samples: int
    standard: dict[str, Any]
    manifolds: list[dict[str, Any]]
    summary: dict[str, Any]
    warnings: list[str] = field(default_factory=list)
    language: dict[str, Any] | None = None
    """A model's losses, for activations that `collect` wrote."""
    rows: dict[str, Any] | None = None
    """For stored activations: the `split` that was scored, and the excluded `outlier_rows`."""
    training_progress: float | None = None
    """The completed fraction of the SAE's run, if that is unfinished."""

    def to_dict(self) -> dict[str, Any]:
        """Convert the scores to JSON data.

        Returns:
            A deep copy of the fields, by name.
        """
        return copy.deepcopy(vars(self))

    def __repr__(self) -> str:
        values = "".join(f"{key}={v:z.3f}, " for key, v in self._get_headline_scores().items())
        split = f", split={self.rows['split']!r}" if self.rows else ""
        return f"Scores({values}samples={self.samples}{split})"

    def _repr_html_(self) -> str:
        rows = [
            {key: entry[key] for key in _COLUMNS}
            | ({"discovered": entry["discovered"]["recovery"]} if entry.get("discovered") else {})
            | {"best grouping": entry["best_grouping"]["recovery"]}
            for entry in self.manifolds[:_MAX_TABLE_ROWS]
        ]
        notes = format_truncation_note(len(rows), len(self.manifolds), "manifolds") + self.warnings
        return render_card(
            f"Scores on {self.samples:,} rows", self._get_headline_scores(), rows=rows, notes=notes
        )

    def _get_headline_scores(self) -> dict[str, float]:
        scores = self.standard | self.summary | (self.language or {})
        return {key: scores[key] for key in _HEADLINE_KEYS if scores.get(key) is not None}
