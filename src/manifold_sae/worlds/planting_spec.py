"""The spec of what is planted in real activations. docs/planted.md explains each field."""

from pydantic import Field

from manifold_sae.core.spec import Spec
from manifold_sae.worlds.spec import (
    Correlation,
    Defaults,
    Magnitude,
    ManifoldSpec,
    NonNegativeScale,
    Trees,
    WorldSpec,
    Zipf,
)

_MAX_DEFAULT_WIDTH, _MAX_DEFAULT_L0 = 2048, 32


class PlantedScalars(Spec):
    """Planted features that are one direction each."""

    count: int = Field(default=0, ge=0)
    rates: Zipf = Zipf(min=0.001, max=0.01)
    magnitude: Magnitude = 0.4
    std: NonNegativeScale | None = None
    """The std of the magnitude. By default, 10% of its mean."""


class PlantedManifold(ManifoldSpec):
    """A planted manifold."""

    magnitude: Magnitude | tuple[Magnitude, Magnitude] = 0.5


class PlantingSpec(Spec):
    """The features to plant. Magnitudes are fractions of the background's centered RMS norm."""

    name: str = "custom"
    scalars: PlantedScalars = PlantedScalars()
    manifolds: tuple[PlantedManifold, ...] = Field(default=(), max_length=10_000)
    manifold_rates: Zipf = Zipf(min=0.005, max=0.03, shuffled=True)
    trees: Trees | None = None
    correlation: Correlation | None = None
    defaults: Defaults = Defaults()

    def to_world_spec(self, d: int) -> WorldSpec:
        """Convert to the spec of a world of `d` dimensions, with the same relative magnitudes."""
        data, magnitude = self.to_dict(), self.scalars.magnitude
        data["scalars"] = {"std": magnitude / 10, "means": (magnitude, magnitude)} | data["scalars"]
        del data["scalars"]["magnitude"]
        sizes = {
            "width": min(_MAX_DEFAULT_WIDTH, 8 * d),
            "l0": min(_MAX_DEFAULT_L0, max(1, d // 4)),
        }
        data["defaults"] = sizes | data["defaults"]
        return WorldSpec.parse(data | {"d": d}, f"planting '{self.name}'")
