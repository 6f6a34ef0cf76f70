"""The plantings of the sensitivity study: each shape at each magnitude and rate, in few worlds."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

from manifold_sae.worlds.planting_spec import PlantedManifold, PlantingSpec
from manifold_sae.worlds.spec import Placement

MAX_LOAD = 0.05
"""The limit on one planting's share of the background's variance, and of the SAE's L0."""


class Condition(NamedTuple):
    """One shape at one magnitude and firing rate."""

    shape: str
    magnitude: float
    rate: float

    @property
    def name(self) -> str:
        return f"{self.shape}, magnitude {self.magnitude:g}, rate {self.rate:g}"


def list_conditions(
    shapes: Mapping[str, Placement], magnitudes: Sequence[float], rates: Sequence[float]
) -> list[Condition]:
    return [Condition(*values) for values in product(shapes, magnitudes, rates)]


def pack_conditions(
    conditions: Sequence[Condition], shapes: Mapping[str, Placement], d: int, width: int, l0: float
) -> list[PlantingSpec]:
    """Distribute `conditions` over few plantings, by first-fit decreasing.

    A planting stays within `MAX_LOAD`, and its spans sum to at most d / 2 and width / 4. A
    condition that exceeds a limit by itself is planted alone.

    Args:
        conditions: The manifolds to plant.
        shapes: The geometry of each shape that `conditions` names.
        d: The dimension of the background.
        width: The SAE's number of latents.
        l0: The SAE's target L0.

    Returns:
        Plantings that together hold each condition once, as a manifold with its `name`.
    """
    max_span = min(d / 2, width / 4)

    def compute_load(members: list[Condition]) -> float:
        """Return the largest ratio of the members' variance, L0 or span to its limit."""
        spans = [shapes[each.shape].shape.span for each in members]
        variance = sum(each.rate * each.magnitude**2 for each in members)
        entries = sum(each.rate * span for each, span in zip(members, spans, strict=True))
        return max(variance / MAX_LOAD, entries / (MAX_LOAD * l0), sum(spans) / max_span)

    groups: list[list[Condition]] = []
    for condition in sorted(conditions, key=lambda each: -compute_load([each])):
        group = next((each for each in groups if compute_load([*each, condition]) <= 1), None)
        if group is None:
            groups.append(group := [])
        group.append(condition)
    return [
        PlantingSpec(
            name=f"planting {number}",
            manifolds=tuple(_build_manifold(each, shapes[each.shape]) for each in sorted(group)),
        )
        for number, group in enumerate(groups, start=1)
    ]


def _build_manifold(condition: Condition, placement: Placement) -> PlantedManifold:
    fields = {"name": condition.name, "magnitude": condition.magnitude, "rate": condition.rate}
    return PlantedManifold.parse(placement.to_dict() | fields)
