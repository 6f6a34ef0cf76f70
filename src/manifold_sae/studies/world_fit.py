"""Fitting of a synthetic world to stored activations, by the statistics of a probe SAE."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from scipy.optimize import lsq_linear

from manifold_sae.core.console import show_progress
from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike
from manifold_sae.core.spec import Spec
from manifold_sae.sources import ArraySource, Source
from manifold_sae.sources.moments import estimate_moments
from manifold_sae.sources.splits import split_rows
from manifold_sae.studies.dictionary_metrics import METRIC_ROWS
from manifold_sae.studies.label_free_metrics import compute_code_statistics, read_held_out_rows
from manifold_sae.training import train
from manifold_sae.worlds import WorldSpec, load_world, open_source
from manifold_sae.worlds.candidates import CandidateBuilder, WorldParameters
from manifold_sae.worlds.loading import load_world_spec

TOLERANCES = {
    "grouped_share": 0.1,
    "group_size": 1.0,
    "alike_share": 0.08,
    "opposite_share": 0.1,
    "nested_share": 0.025,
    "overlap": 0.25,
    "rate_spread": 0.1,
    "value_spread": 0.1,
    "fvu": 0.04,
}
"""The fitted statistics, each with the difference that counts as an error of 1."""

# The search is on the logarithms of the parameters. One step multiplies each by its `_STEP`.
_START = WorldParameters(0.5, 0.27, 0.45, 10, 0.35, 0.12)
_STEP = WorldParameters(1.4, 1.3, 1.4, 1.4, 1.4, 1.6)
_MIN = WorldParameters(0.05, 0.01, 0.02, 2, 0.05, 0.005)
_MAX = WorldParameters(3, 0.9, 1, 24, 1.5, 0.6)
_MAX_STEP_COUNT, _DAMPING = 1.5, 0.7
_PROBE_BATCH_SIZE = 256
_DEFAULT_WIDTH, _DEFAULT_L0 = 1024, 20

type _BaseWorld = WorldSpec | Mapping[str, Any] | PathLike


class WorldFit(NamedTuple):
    """A fitted world, and the probe SAE's statistics on the activations and on that world."""

    spec: WorldSpec
    target: dict[str, float]
    achieved: dict[str, float]


class FitSettings(Spec):
    """The settings of `fit_world`."""

    width: PositiveInt | None = None
    l0: PositiveFloat | None = None
    samples: PositiveInt = 256_000
    candidates: PositiveInt = 12
    seed: int = 0
    device: str | None = None


def fit_world(
    activations: Any, base: _BaseWorld = "quick", *, progress: bool = True, **settings: Any
) -> WorldSpec:
    """Fit an anisotropic, clustered world with log-normal magnitudes to stored activations.

    The world has their dimension and covariance spectrum. Its other parameters are searched, so
    that a BatchTopK probe SAE has the same label-free statistics on both.

    Args:
        activations: [n, d] rows, in any form that `train` accepts. Outliers are excluded.
        base: The preset or spec whose manifolds, trees, copula and bias the world keeps.
        progress: Whether to show a progress bar.
        **settings: The probe's `width` (1,024, at most 8·d), `l0` (20, at most d/4), `samples`
            (256,000) and `device`; `candidates`, the number of worlds to probe (12); and `seed`.

    Returns:
        The spec of the nearest candidate, for `load_world`. Its `defaults` are the probe's.
    """
    return compute_world_fit(activations, base, settings, progress).spec


def compute_world_fit(
    activations: Any, base: _BaseWorld, settings: Mapping[str, Any], progress: bool = True
) -> WorldFit:
    """Compute `fit_world`, and return the statistics too."""
    parsed, source = FitSettings.parse(settings, "the fit's settings"), open_source(activations)
    base_spec, seed, candidates = _load_base_spec(base, source.d), parsed.seed, parsed.candidates
    width = parsed.width or min(_DEFAULT_WIDTH, 8 * source.d)
    l0 = parsed.l0 or max(1, min(_DEFAULT_L0, source.d // 4, width))
    training = parsed.model_dump(include={"samples", "seed", "device"})

    def run_probe(rows: Source, max_row_count: int) -> tuple[dict[str, float], int]:
        sae = train(
            rows, "batchtopk", width, l0, batch_size=_PROBE_BATCH_SIZE, progress=False, **training
        )
        x = read_held_out_rows(sae, rows, max_row_count).to(sae.device)
        statistics = compute_code_statistics(sae, x)
        statistics["fvu"] = float((sae(x) - x).square().sum() / (x - x.mean(0)).square().sum())
        return {name: v for name, v in statistics.items() if v is not None}, len(x)

    with show_progress("fitting", candidates + 1, visible=progress) as show:
        target, row_count = run_probe(source, METRIC_ROWS)
        if target.keys() != TOLERANCES.keys():
            raise UserError(
                f"the probe's latents fire too rarely in the {row_count:,} held-out rows to be "
                f"measured; give more activations, or a width below {width}"
            )
        inliers = split_rows(source).training if isinstance(source, ArraySource) else source
        builder = CandidateBuilder(base_spec, estimate_moments(inliers).variances, width, l0, seed)
        fits: list[WorldFit] = []

        def compute_errors(steps: np.ndarray) -> np.ndarray:
            show(len(fits) + 1, "")
            spec = builder.build_spec(WorldParameters(*(_START * np.power(_STEP, steps)).tolist()))
            achieved = run_probe(load_world(spec, seed), row_count)[0]
            fits.append(WorldFit(spec, target, achieved))
            return np.array([(achieved.get(n, 0) - target[n]) / t for n, t in TOLERANCES.items()])

        lower, upper = (np.log(np.divide(bound, _START)) / np.log(_STEP) for bound in (_MIN, _MAX))
        best_index = minimize_noisy_errors(compute_errors, lower, upper, candidates)
        show(candidates + 1, "")
    return fits[best_index]


def _load_base_spec(base: _BaseWorld, d: int) -> WorldSpec:
    if (spec := load_world_spec(base)) is None:
        raise UserError(f"base={base} must be a preset or a spec, not a saved world")
    changes = {"name": "fitted", "d": d, "superposition": None, "orthogonalisation": None}
    return WorldSpec.parse(spec.to_dict() | changes | {"active": None}, f"base '{spec.name}'")


def minimize_noisy_errors(
    compute_errors: Callable[[np.ndarray], np.ndarray],
    lower: np.ndarray,
    upper: np.ndarray,
    call_count: int,
) -> int:
    """Minimize the norm of a noisy, costly vector function by damped Gauss–Newton steps.

    The first calls are at the origin and one unit along each axis. After them, the Jacobian is a
    regression on all calls so far, weighted by proximity, so each step takes one call.

    Args:
        compute_errors: Maps a point, [parameters], to its errors, [statistics].
        lower: The lower bounds, [parameters], which are negative.
        upper: The upper bounds, [parameters], which are at least 1.
        call_count: The number of calls.

    Returns:
        The index of the call with the least error.
    """
    identity = np.eye(len(lower))
    points = np.vstack([np.zeros(len(lower)), identity])[:call_count]
    errors = np.array([compute_errors(point) for point in points])
    while True:
        best_index = int(np.linalg.norm(errors, axis=1).argmin())
        if len(points) == call_count:
            return best_index
        center = points[best_index]
        offsets = points - center
        weights = 1 / np.sqrt(1 + np.square(offsets).sum(1, keepdims=True))
        design = np.column_stack([np.ones(len(points)), offsets])
        coefficients = np.linalg.lstsq(weights * design, weights * errors)[0]
        step = lsq_linear(
            np.vstack([coefficients[1:].T, _DAMPING * identity]),
            np.concatenate([-coefficients[0], np.zeros(len(lower))]),
            [(bound - center).clip(-_MAX_STEP_COUNT, _MAX_STEP_COUNT) for bound in (lower, upper)],
        ).x
        points = np.vstack([points, center + step])
        errors = np.vstack([errors, compute_errors(points[-1])])
