"""Preset worlds. A test pins the hash of each, because a change invalidates published scores."""

import math
from collections.abc import Callable
from typing import Any

from manifold_sae.core.errors import build_unknown_name_error
from manifold_sae.worlds.spec import ManifoldSpec, WorldSpec

_SpecData = dict[str, Any]


def _make_circle(*harmonics: float, offset: float = 0.0) -> _SpecData:
    return {"kind": "circle", "harmonics": harmonics, "offset": offset}


_BASE_MANIFOLDS: list[_SpecData] = [
    {"name": "circle", "shape": "circle", "rate": 0.12},
    {"name": "bent circle", "shape": _make_circle(0.7, 0.3), "rate": 0.08},
    {
        "name": "weekdays",
        "shape": _make_circle(0.68, 0.2, 0.12, offset=0.5),
        "points": 7,
        "rate": 0.06,
        "parent": 0,
    },
    {
        "name": "months",
        "shape": _make_circle(0.45, 0.3, 0.15, 0.1, offset=0.5),
        "points": 12,
        "rate": 0.04,
        "parent": 0,
    },
    {"name": "uneven circle", "shape": "circle", "density": {"concentration": 1}, "rate": 0.03},
    {"name": "sphere", "shape": "sphere", "rate": 0.10},
    {
        "name": "dotted sphere",
        "shape": {"kind": "sphere", "offset": 0.3},
        "points": 64,
        "rate": 0.04,
    },
    {"name": "torus", "shape": "torus", "rate": 0.07},
    {
        "name": "arc",
        "shape": {"kind": "interval", "harmonics": (0.7, 0.3), "offset": 0.5},
        "rate": 0.06,
    },
    {"name": "disk", "shape": {"kind": "disk", "offset": 0.5}, "rate": 0.05},
    {
        "name": "simplex",
        "shape": {"kind": "simplex", "vertices": 4, "offset": 0.5},
        "rate": 0.04,
        "parent": 1,
    },
    {"name": "hyperbolic disk", "shape": "hyperbolic_disk", "rate": 0.03},
]


def _replicate_manifolds(manifolds: list[_SpecData], count: int, **changes: Any) -> list[_SpecData]:
    """Replicate `manifolds` `count` times, offsetting the parent indices by 2 for each copy."""
    return [
        manifold
        | changes
        | ({"name": f"{manifold['name']} {copy + 1}"} if count > 1 else {})
        | ({"parent": manifold["parent"] + 2 * copy} if "parent" in manifold else {})
        for copy in range(count)
        for manifold in manifolds
    ]


_QUICK: _SpecData = {
    "d": 128,
    "noise": 0.05,
    "bias_norm": 0.5,
    "scalars": {"count": 384, "rates": {"max": 0.2, "min": 0.003}, "means": (5, 4), "std": 0.5},
    "trees": {"roots": 6, "branching": 3, "depth": 2},
    "correlation": {"rank": 8, "scale": 0.15},
    "manifolds": _replicate_manifolds(_BASE_MANIFOLDS, 1, magnitude=6, std=0.6),
    "defaults": {"width": 512, "l0": 8},
}
_SMALL: _SpecData = _QUICK | {
    "d": 256,
    "scalars": _QUICK["scalars"] | {"count": 2048},
    "trees": _QUICK["trees"] | {"roots": 24},
    "manifolds": _replicate_manifolds(_BASE_MANIFOLDS, 2, magnitude=6, std=0.6),
    "defaults": {"width": 1024, "l0": 20},
}
_TINY: _SpecData = _QUICK | {
    "d": 48,
    "scalars": {"count": 32, "rates": {"max": 0.15, "min": 0.03}},
    "trees": {"roots": 2, "branching": 2, "depth": 1},
    "correlation": {"rank": 2, "scale": 0.15},
    "manifolds": [_BASE_MANIFOLDS[0], _BASE_MANIFOLDS[5], _BASE_MANIFOLDS[8]],
    "defaults": {"width": 64, "l0": 3},
}
_SYNTHSAEBENCH: _SpecData = {
    "d": 768,
    "bias_norm": 0.5,
    "scalars": {
        "count": 16_384,
        "rates": {"max": 0.4, "min": 5e-4},
        "means": (5, 4),
        "std": 0.5,
        "std_spread": 0.5,
    },
    "trees": {"roots": 128, "branching": 4, "depth": 3},
    "correlation": {"rank": 25, "scale": 0.1},
    "orthogonalisation": {"steps": 100, "rate": 3e-4},
    "defaults": {"width": 4096, "l0": 25},
}
_MANIFOLD_12K: _SpecData = _SYNTHSAEBENCH | {
    "scalars": _SYNTHSAEBENCH["scalars"] | {"count": 12_000},
    "manifolds": [
        {"shape": shape, "points": points, "tangent_noise": 0.05, "magnitude": (15, 25), "std": 1}
        for shape, points in [("circle", 32)] * 6 + [("sphere", 64)] * 2 + [("torus", 64)] * 2
    ],
    "manifold_rates": {"max": 0.2, "min": 0.02},
    "defaults": {"width": 4096, "l0": 28},
}
_MANIFOLD_16K: _SpecData = _SYNTHSAEBENCH | {
    "manifolds": _replicate_manifolds(_BASE_MANIFOLDS, 8, rate=None, magnitude=(5, 10)),
    "manifold_rates": {"max": 0.1, "min": 0.002, "shuffled": True},
    "defaults": {"width": 4096, "l0": 32},
}
_ZOO_KINDS = ["circle", "disk", "sphere", "ring_torus", "mobius", "swiss_roll", "helix"]
_ZOO: _SpecData = {
    "d": 128,
    "active": 4,
    "manifolds": [
        {"shape": kind, "rate": 4 / 128, "magnitude": 1, "std": 0}
        for kind in ["interval"] * 64 + (_ZOO_KINDS * 10)[:64]
    ],
    "defaults": {"width": 1024, "l0": 16},
}

_FIXED_PRESETS = {
    "tiny": _TINY,
    "quick": _QUICK,
    "small": _SMALL,
    "synthsaebench-16k": _SYNTHSAEBENCH,
    "manifold-12k": _MANIFOLD_12K,
    "manifold-16k": _MANIFOLD_16K,
    "zoo": _ZOO,
}
SCALES = {"quick": _QUICK, "small": _SMALL, "full": _MANIFOLD_16K}


def _remove_hierarchy(base: _SpecData) -> _SpecData:
    return {"trees": None, "manifolds": [m | {"parent": None} for m in base["manifolds"]]}


def _assign_parents(base: _SpecData) -> _SpecData:
    """Assign roots in order of rate, so that few manifolds are capped at their parent's rate."""
    unassigned = [m for m in base["manifolds"] if "parent" not in m]
    unassigned.sort(key=lambda manifold: -(manifold["rate"] or 0))
    roots = {m["name"]: index % base["trees"]["roots"] for index, m in enumerate(unassigned)}
    return {"manifolds": [{"parent": roots.get(m["name"])} | m for m in base["manifolds"]]}


def _copy_magnitudes(base: _SpecData, manifolds: list[_SpecData]) -> list[_SpecData]:
    """Return `manifolds` with the magnitude and std of the first manifold of `base`."""
    first = base["manifolds"][0]
    return [m | {"magnitude": first["magnitude"], "std": first.get("std")} for m in manifolds]


def _make_compositional(base: _SpecData) -> _SpecData:
    circles: list[_SpecData] = [
        {"name": "first summand", "shape": "circle", "rate": 0.12},
        {"name": "second summand", "shape": "circle", "rate": 0.12},
        {"name": "product", "shape": "torus", "rate": 0.08},
        {"name": "coupled", "shape": "torus", "coupling": 0.8, "rate": 0.08},
    ]
    copy_count = len(base["manifolds"]) // len(_BASE_MANIFOLDS)
    return {"manifolds": _replicate_manifolds(_copy_magnitudes(base, circles), copy_count)}


def _make_calendar(base: _SpecData) -> _SpecData:
    """Place dates under root 0 (time), whose first two children are cyclical and linear time."""
    cyclical, linear = base["trees"]["roots"], base["trees"]["roots"] + 1
    dates = [
        _BASE_MANIFOLDS[2] | {"parent": cyclical, "rate": 0.02},
        _BASE_MANIFOLDS[3] | {"parent": cyclical, "rate": 0.015},
        _BASE_MANIFOLDS[8] | {"name": "years", "parent": linear, "rate": 0.015},
    ]
    return {"manifolds": _copy_magnitudes(base, dates)}


def _concentrate_angles(base: _SpecData) -> _SpecData:
    """Give each angle of the circles, spheres and tori a von Mises concentration of 3."""
    concentrations = {"circle": 3, "sphere": 3, "torus": 6}  # a torus's circles have radius 1/√2
    kinds = (ManifoldSpec.parse(manifold).shape.kind for manifold in base["manifolds"])
    return {
        "manifolds": [
            m | {"density": {"concentration": concentrations[kind]}}
            if kind in concentrations
            else m
            for m, kind in zip(base["manifolds"], kinds, strict=True)
        ]
    }


def _overlap_pairs(base: _SpecData) -> _SpecData:
    """Pair each manifold with the next one of equal span, at a cosine of 0.5."""
    unpaired_names: dict[int, str] = {}
    manifolds = []
    for manifold in base["manifolds"]:
        span, changes = ManifoldSpec.parse(manifold).shape.span, {}
        if span in unpaired_names:
            changes = {"overlaps": {"manifold": unpaired_names.pop(span), "cosine": 0.5}}
        else:
            unpaired_names[span] = manifold["name"]
        manifolds.append(manifold | changes)
    return {"manifolds": manifolds}


# The output of `python -m benchmarks realistic fit`: `fit_world` on GPT-2's layer 7, with `quick`.
_GPT2_FIT: _SpecData = _QUICK | {
    "d": 768,
    "noise": 0.141,
    "scalars": {
        "count": 2048,
        "rates": {"max": 0.0531, "min": 0.00332, "exponent": 0.4},
        "means": (3.23, 3.23),
        "std": 0,
        "log_std": 0.182,
        "clusters": {"size": 32, "cosine": 0.226, "subspaces": {"fraction": 0.555, "rank": 8}},
    },
    "orthogonalisation": None,
    "spectrum": {
        "variances": (1.0, 0.795, 0.336, 0.148, 0.0651, 0.0323, 0.0309, 0.0296, 0.028, 0.0273)
    },
    "defaults": {"width": 1024, "l0": 20},
}

_VARIATIONS: dict[str, Callable[[_SpecData], _SpecData]] = {
    "linear": lambda base: {"manifolds": []},
    "manifolds": _remove_hierarchy,
    "superposed": lambda base: _remove_hierarchy(base) | {"superposition": 0.3},
    "hierarchical": _assign_parents,
    "compositional": _make_compositional,
    "calendar": _make_calendar,
    "anisotropic": lambda base: {"spectrum": {"exponent": 1}},
    "clustered": lambda base: {
        "scalars": base["scalars"] | {"clusters": {"size": 10, "cosine": 0.45}}
    },
    "lopsided": _concentrate_angles,
    "overlapping": _overlap_pairs,
    "realistic": lambda base: _GPT2_FIT | {"manifolds": base["manifolds"]},
}

PRESETS = (*_FIXED_PRESETS, *_VARIATIONS)


_RARE_OFFSET, _RARE_RADIUS = 0.85, 0.35  # about those of distilgpt2's weekdays and months
_RARE_MAGNITUDE = math.hypot(_RARE_OFFSET, _RARE_RADIUS)


def _make_planting(
    manifolds: list[_SpecData], copy_count: int, magnitude: float, rates: tuple[float, float]
) -> _SpecData:
    shapes = [{k: v for k, v in m.items() if k not in ("parent", "rate")} for m in manifolds]
    return {
        "scalars": {"count": 48},
        "manifolds": _replicate_manifolds(shapes, copy_count, magnitude=magnitude),
        "manifold_rates": {"min": rates[0], "max": rates[1], "shuffled": True},
    }


_RINGS_ON_CONES = [
    ring | {"shape": ring["shape"] | {"offset": (_RARE_OFFSET / _RARE_MAGNITUDE) ** 2}}
    for ring in _BASE_MANIFOLDS[2:4]
]
PLANTING_PRESETS = {
    "strong": _make_planting(_BASE_MANIFOLDS, 1, 0.5, (0.005, 0.03)),
    "faint": _make_planting(_BASE_MANIFOLDS, 1, 0.3, (0.005, 0.03)),
    "rare": _make_planting(_RINGS_ON_CONES, 6, _RARE_MAGNITUDE, (0.0005, 0.002)),
}
"""The data of each preset `PlantingSpec`."""


def is_preset(name: str) -> bool:
    """Check whether a name denotes a preset.

    Args:
        name: A case-insensitive name. A `:scale` suffix is ignored.

    Returns:
        Whether it is in `PRESETS`.
    """
    return name.lower().partition(":")[0] in PRESETS


def get_preset(name: str) -> WorldSpec:
    """Return the spec of a preset.

    Args:
        name: One of `PRESETS`, case-insensitive. A variation accepts a scale, as in `linear:small`;
            the default is `quick`.

    Returns:
        The spec.
    """
    name = name.lower()
    if name in _FIXED_PRESETS:
        return WorldSpec.parse(_FIXED_PRESETS[name] | {"name": name})
    variation, _, scale = name.partition(":")
    if variation not in _VARIATIONS:
        raise build_unknown_name_error("world", name, PRESETS)
    if scale and scale not in SCALES:
        raise build_unknown_name_error("scale", scale, SCALES)
    base = SCALES[scale or "quick"]
    return WorldSpec.parse(base | _VARIATIONS[variation](base) | {"name": name})
