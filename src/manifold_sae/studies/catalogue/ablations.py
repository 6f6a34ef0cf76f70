"""The ablation study: circles among scalar features, with one factor varied at a time."""

from collections.abc import Iterator
from typing import Any

from manifold_sae.studies.catalogue.scales import build_sweep
from manifold_sae.studies.design import Design
from manifold_sae.studies.summary import Section, StudyResults, summarize_scores
from manifold_sae.worlds import get_preset
from manifold_sae.worlds.spec import ManifoldSpec

Change = dict[str, Any]

_CIRCLE_COUNTS = {"quick": 4, "small": 8, "full": 32}
_FIRING_RATE = 0.08
_SCORES = (
    "recovery",
    "recovery_discovered",
    "recovery_best_grouping",
    "latents_in_span",
    "feature_f1",
)


def _build_harmonic_circle(*harmonics: float) -> Change:
    return {"shape": {"kind": "circle", "harmonics": harmonics}}


# Each factor's note, and its levels. The empty change is the baseline, whose runs they all share.
_FACTORS: dict[str, tuple[str, dict[str, Change]]] = {
    "Number": (
        "The count of circles, relative to the baseline's.",
        {"×¼": {"times": 0.25}, "×1": {}, "×4": {"times": 4}},
    ),
    "Kind": (
        "The simplex has an offset of 0.5.",
        {
            "circle": {},
            "sphere": {"shape": "sphere"},
            "simplex": {"shape": {"kind": "simplex", "offset": 0.5}},
            "hyperbolic": {"shape": "hyperbolic_disk"},
            "torus": {"shape": "torus"},
        },
    ),
    "Span": (
        "The dimensions that a circle fills, by harmonics of equal variance.",
        {
            "2": {},
            "4": _build_harmonic_circle(0.5, 0.5),
            "8": _build_harmonic_circle(0.25, 0.25, 0.25, 0.25),
        },
    ),
    "Curvature": (
        "The share of variance in a second harmonic, which bends the circle out of its plane.",
        {
            "0": {},
            "0.05": _build_harmonic_circle(0.95, 0.05),
            "0.25": _build_harmonic_circle(0.75, 0.25),
        },
    ),
    "Density": (
        "The concentration of a von Mises density.",
        {"0": {}} | {str(k): {"density": {"concentration": k}} for k in (4, 16)},
    ),
    "Discretisation": (
        "The number of points on the circle.",
        {"continuous": {}} | {str(n): {"points": n} for n in (32, 7)},
    ),
    "Noise": (
        "Noise across the circle and within its plane, relative to its magnitude.",
        {"0": {}} | {str(std): {"normal_noise": std} for std in (0.1, 0.3)},
    ),
    "Overlap": (
        "The cosine between the planes of each pair of circles.",
        {"by chance": {}} | {str(cosine): {"cosine": cosine} for cosine in (0.5, 0.9)},
    ),
    "Dimension": (
        "The n of the sphere Sⁿ.",
        {"1": {}} | {str(n): {"shape": {"kind": "sphere", "dim": n}} for n in (2, 5, 10)},
    ),
}


def build_design(scale: str) -> Design:
    """Build the ablation study at `scale`."""
    sweeps = {}
    for factor, (_, levels) in _FACTORS.items():
        last_level = list(levels)[-1]
        worlds = {
            level: _build_world_spec(scale, **change)
            for level, change in levels.items()
            if scale != "quick" or not change or level == last_level
        }
        sweeps[factor] = build_sweep(scale, worlds=worlds)
    question = "Which properties of a manifold make it hard to recover?"
    return Design(question, sweeps, _summarize_results)


def _build_world_spec(
    scale: str, times: float = 1, cosine: float = 0, **change: Any
) -> dict[str, Any]:
    base, count = get_preset(f"linear:{scale}"), round(_CIRCLE_COUNTS[scale] * times)
    manifold = {"shape": "circle", "rate": _FIRING_RATE} | change
    # Add the manifolds' entries to the L0, or one with a large span would fail for lack of them.
    entries = count * _FIRING_RATE * ManifoldSpec.parse(manifold).shape.span
    manifolds = [manifold] * count
    for second in range(1, count, 2) if cosine else ():
        manifolds[second] = manifold | {
            "overlaps": {"manifold": f"circle {second}", "cosine": cosine}
        }
    return {
        "extends": base.name,
        "manifolds": manifolds,
        "defaults": {"l0": round((base.defaults.l0 or 0) + entries)},
    }


def _summarize_results(results: StudyResults) -> Iterator[Section]:
    for factor, table in results.runs.groupby("part", sort=False):
        levels = table.rename(columns={"world": "level"})
        yield summarize_scores(levels, factor, "level", _SCORES, _FACTORS[factor][0])
