"""The training progress and training data that an SAE's metadata records."""

from collections.abc import Mapping
from typing import Any

from manifold_sae.saes.base import SAE


def get_progress(sae: SAE) -> float | None:
    """Return the completed fraction of an unfinished run, or None for any other SAE."""
    planned_samples = sae.metadata.get("planned_samples")
    return sae.metadata["samples"] / planned_samples if planned_samples else None


def format_progress(progress: float) -> str:
    """Return `progress` as a percentage that never rounds up to 100%."""
    return f"{min(progress, 0.99):.0%}"


def describe_progress(sae: SAE) -> list[str]:
    """Return a warning if `sae` is from an unfinished run, or else an empty list."""
    if (progress := get_progress(sae)) is None:
        return []
    return [
        f"This SAE's run is unfinished: training stopped at {format_progress(progress)} "
        f"({sae.metadata['samples']:,} of {sae.metadata['planned_samples']:,} samples). "
        "Repeat the training command to resume it."
    ]


def add_run_metadata(sae: SAE, run_record: Mapping[str, Any]) -> None:
    """Add to `sae.metadata` what a version-1 run holds only in its `run.json`, `run_record`."""
    training, source = run_record.get("training", {}), run_record.get("source", {})
    if sae.metadata.get("samples", float("inf")) < training.get("samples", 0):
        sae.metadata.setdefault("planned_samples", training["samples"])
    if "rows" in source:
        identity = {key: source.get(key) for key in ("rows", "d", "digest")}
        sae.metadata.setdefault("training_data", {"source": identity})
