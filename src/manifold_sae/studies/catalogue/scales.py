"""The worlds, seeds and training budgets that the studies share at each scale."""

from typing import Any, cast

from manifold_sae.studies.sweep import Sweep
from manifold_sae.studies.trial import build_run_config
from manifold_sae.worlds import get_preset
from manifold_sae.worlds.spec import Defaults

BASE_WORLD = {"quick": "quick", "small": "small", "full": "manifold-16k"}
DEFAULT_ARCHS = ["batchtopk", "adaptive"]
"""A standard SAE, and a manifold-aware one."""

_FIRST_SEED = 100  # the architectures' defaults were tuned on lower ones
_SEED_COUNTS = {"quick": 3, "small": 3, "full": 5}
_TRAINING = {
    "quick": {"samples": 200_000, "batch_size": 512},
    "small": {"samples": 1_000_000},
    "full": {"samples": 200_000_000},
}
_TEST_ROWS = {"quick": 10_000, "small": 50_000, "full": 100_000}
_PLANTED_SAMPLES = {"quick": 1_000_000, "small": 5_000_000, "full": 100_000_000}
_PLANTED_TEST_ROWS = {"quick": 50_000, "small": 100_000, "full": 200_000}


def list_seeds(count: int) -> list[int]:
    return list(range(_FIRST_SEED, _FIRST_SEED + count))


def build_sweep(scale: str, samples: int | None = None, **fields: Any) -> Sweep:
    """Build a sweep with the world, seeds and budget of `scale`, overridden by `fields`."""
    base = {
        "worlds": [BASE_WORLD[scale]],
        "archs": DEFAULT_ARCHS,
        "seeds": list_seeds(_SEED_COUNTS[scale]),
        "settings": _TRAINING[scale] | ({"samples": samples} if samples else {}),
        "scoring": {"samples": _TEST_ROWS[scale], "geometry": scale == "full"},
    }
    return Sweep.parse(base | fields)


def build_planted_sweep(scale: str, settings: dict[str, Any], **fields: Any) -> Sweep:
    """Build a sweep for planted activations, whose rare features need more rows than a world's."""
    settings = {"samples": _PLANTED_SAMPLES[scale]} | settings
    scoring = {"samples": _PLANTED_TEST_ROWS[scale]}
    return build_sweep(scale, settings=settings, scoring=scoring, **fields)


def resolve_sizes(d: int, defaults: Defaults, settings: dict[str, Any]) -> tuple[int, float]:
    """Return the width and L0 of a run with `settings`, on a world with `d` and `defaults`."""
    sizes = defaults.to_dict() | {key: settings[key] for key in ("width", "l0") if key in settings}
    spec = build_run_config(d, "batchtopk", sizes).sae
    return spec.width, cast(float, spec.l0)


def build_real_sweep(scale: str, **fields: Any) -> Sweep:
    """Build a sweep for stored activations, with the width and L0 of the world of `scale`."""
    base = build_sweep(scale, **fields)
    defaults = get_preset(BASE_WORLD[scale]).defaults.to_dict()
    return base.replace(settings=defaults | base.settings, scoring=base.scoring.replace(tokens=0))
