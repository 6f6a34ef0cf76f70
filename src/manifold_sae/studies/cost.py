"""An approximate CPU cost model for study runs."""

from manifold_sae.pipelines.run_config import RunConfig
from manifold_sae.studies.trial import Trial

# Seconds on one Zen 5 core, fitted to BatchTopK on `quick` and to docs/speed.md.
_PER_ROW, _PER_DIMENSION, _PER_WEIGHT = 4e-6, 1e-8, 1e-11
_ARCH_COST_FACTORS = {"adaptive": 6.0, "parametric": 3.0, "hierarchical": 3.0}
_SCORED_ROW_COST = 3.0  # in training rows
_DISCOVERY_COST = 6.0  # in training rows, for each scored row
_GEOMETRY_SECONDS = 20.0


def estimate_core_seconds(trial: Trial, is_trained: bool = False) -> float:
    """Estimate the core-seconds of `trial`, or only of its scoring. Other SAEs count as 0."""
    if not isinstance(trial.sae, RunConfig):
        return 0
    sae, scoring = trial.sae.sae, trial.scoring
    row_seconds = _PER_ROW + sae.d_in * (_PER_DIMENSION + sae.width * _PER_WEIGHT)
    row_count = (_SCORED_ROW_COST + _DISCOVERY_COST * scoring.discover) * scoring.samples
    row_count += 0 if is_trained else trial.sae.training.samples
    seconds = row_seconds * row_count * _ARCH_COST_FACTORS.get(sae.arch, 1)
    return seconds + _GEOMETRY_SECONDS * scoring.geometry


def format_duration(seconds: float) -> str:
    """Format `seconds` as core-minutes or core-hours."""
    if seconds < 5400:
        return f"{max(1, seconds / 60):.0f} core-minute" + "s" * (seconds >= 90)
    return f"{float(f'{seconds / 3600:.2g}'):,g} core-hours"
