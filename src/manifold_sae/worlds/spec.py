"""The spec of a world. docs/worlds.md explains each field."""

from typing import Annotated, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from manifold_sae.core.spec import Spec
from manifold_sae.manifolds import AnyManifold

Rate = Annotated[float, Field(gt=0, le=1)]
# Bounded so that the squares of a row's values do not overflow float32.
NonNegativeScale = Annotated[float, Field(ge=0, le=1e12)]
Magnitude = Annotated[float, Field(gt=0, le=1e12)]
# Omitted when 0, so that the hashes that identify a study's finished runs are stable.
LogStd = Annotated[float, Field(ge=0, le=2, exclude_if=lambda value: not value)]
MAX_DIRECTION_VALUES = 2**31
MAX_VARIANCE_RATIO = 1e8
"""The largest ratio of two variances of a spectrum at which float32 rows can still be whitened."""


class Zipf(Spec):
    """Rates that follow rank^−exponent, mapped affinely onto [min, max]."""

    max: Rate = 0.2
    min: Rate = 0.003
    exponent: PositiveFloat = 0.5
    shuffled: bool = False
    """Whether to assign the rates in random instead of descending order."""

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min={self.min} exceeds max={self.max}")
        return self


class Subspaces(Spec):
    """Random low-rank subspaces, each of which holds a part of the directions of one cluster."""

    fraction: float = Field(default=1.0, gt=0, le=1)
    """The fraction of the clusters that have a subspace."""
    rank: int = Field(default=8, ge=1, le=256)
    energy: float = Field(default=0.85, gt=0, le=1)
    """The fraction in the subspace of a direction's squared norm off its cluster's center."""


class Clusters(Spec):
    """A random partition of the scalars, in which each cluster's directions share a component."""

    size: int = Field(default=10, ge=2)
    """The number of scalars in a cluster. A remainder is spread evenly over the clusters."""
    cosine: float = Field(default=0.45, gt=0, lt=1)
    """The mean cosine of two directions in one cluster."""
    subspaces: Subspaces | None = Field(default=None, exclude_if=lambda value: value is None)


class Scalars(Spec):
    """Features that are one direction each, with magnitude relu(mean + std·N(0, 1))."""

    count: NonNegativeInt = 0
    rates: Zipf = Zipf()
    means: tuple[Magnitude, Magnitude] = (5.0, 4.0)
    """The mean magnitudes of the first and last features. The others are interpolated linearly."""
    std: NonNegativeScale = 0.5
    std_spread: NonNegativeScale = 0.0
    """The spread of the per-feature std, which is |N(std, std_spread²)|."""
    log_std: LogStd = 0.0
    """The std of the logarithm of a log-normal factor on each magnitude. The factor has mean 1."""
    clusters: Clusters | None = Field(default=None, exclude_if=lambda value: value is None)


class Trees(Spec):
    """A forest over the first scalars, numbered breadth-first. A child requires its parent."""

    roots: PositiveInt
    branching: int = Field(ge=2, le=MAX_DIRECTION_VALUES)
    depth: int = Field(ge=1, le=64)
    exclusive: bool = True
    """Whether at most one scalar child of a parent fires."""
    compensated: bool = True
    """Whether to raise the children's conditional rates, to approximate their marginal rates."""
    scaled: bool = True
    """Whether to multiply a child by its parent's magnitude divided by the parent's mean."""


class Correlation(Spec):
    """A Gaussian copula over all nodes, with factors scale·N(0, 1)."""

    rank: int = Field(ge=1, le=4096)
    scale: NonNegativeFloat


class Orthogonalisation(Spec):
    """Adam steps that reduce the pairwise cosines of the scalar directions."""

    steps: int = Field(default=100, ge=1, le=100_000)
    rate: PositiveFloat = 3e-4


class Spectrum(Spec):
    """One matrix that multiplies every row, given by its factor on the variance along each axis.

    The factors are scaled to a mean of 1.
    """

    exponent: float = Field(default=0.0, ge=0, le=16)
    """The factor along axis k is proportional to k^−exponent."""
    variances: tuple[Magnitude, ...] = Field(default=(1.0, 1.0), min_length=2, max_length=2**16)
    """Further factors, at log-spaced ranks from 1 to d. Between those they follow a power law."""

    def compute_knot_variances(self, d: int) -> list[float]:
        """Compute the product of both factors at the ranks of `variances`, in `d` dimensions."""
        step = self.exponent / (len(self.variances) - 1)
        return [variance * d ** (-step * index) for index, variance in enumerate(self.variances)]


class Density(Spec):
    """A mixture of kernels exp(−concentration·chord²/2): von Mises on a circle or sphere."""

    concentration: float = Field(gt=0, le=100)
    modes: int = Field(default=1, ge=1, le=64)


class Follows(Spec):
    """A correlation of the first coordinate with the copula's shared factor of a scalar."""

    scalar: NonNegativeInt
    strength: float = Field(gt=0, le=1)


class Overlaps(Spec):
    """A rotation of a frame toward that of an earlier manifold with the same span."""

    manifold: str
    cosine: float = Field(gt=0, le=1)
    """The cosine of every principal angle between the two subspaces. At 1 they coincide."""


class Placement(Spec):
    """A manifold, and the distribution of points on it."""

    shape: AnyManifold
    points: int | None = Field(default=None, ge=2, le=4096)
    """The number of discrete points; continuous if not given."""
    smoothing: NonNegativeFloat = 0.0
    """The weight of each nearest discrete neighbor, relative to the point's own weight."""
    density: Density | None = None
    tangent_noise: NonNegativeFloat = 0.0
    """The std of Gaussian noise that moves the true point along the manifold."""
    normal_noise: NonNegativeFloat = 0.0
    """The std of noise normal to the manifold within its span, relative to the magnitude."""
    coupling: float = Field(default=0.0, ge=0, le=1)
    """For a product of two circles: the mean cosine of the difference of the angles."""
    follows: Follows | None = None

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        if self.smoothing and self.points is None:
            raise ValueError(f"smoothing={self.smoothing} requires discrete points; set points")
        if self.coupling:
            kinds = [factor.kind for factor in getattr(self.shape, "factors", ())]
            if kinds != ["circle", "circle"] or self.points is not None:
                raise ValueError(
                    f"coupling={self.coupling} needs a continuous product of 2 circles"
                )
        if self.points is not None:
            self.shape.grid(self.points)
        return self


class ManifoldSpec(Placement):
    """One manifold feature: a node, like a scalar, that contributes r·φ(z)·U."""

    name: str | None = None
    rate: Rate | None = None
    """The marginal firing rate, capped at the parent's. By default, taken from `manifold_rates`."""
    magnitude: Magnitude | tuple[Magnitude, Magnitude] = 6.0
    """The mean of r, or a range to draw that mean from."""
    std: NonNegativeScale | None = None
    """The std of r. By default, 10% of its mean."""
    log_std: LogStd = 0.0
    """The std of the logarithm of a log-normal factor on r. The factor has mean 1."""
    parent: NonNegativeInt | str | None = None
    """The index of a scalar, or the name of an earlier manifold."""
    # Omitted when None, so that the hashes that identify a study's finished runs are stable.
    overlaps: Overlaps | None = Field(default=None, exclude_if=lambda value: value is None)

    @property
    def has_constant_magnitude(self) -> bool:
        return self.std == 0 and not self.log_std

    @property
    def placement(self) -> Placement:
        return Placement(**{name: getattr(self, name) for name in Placement.model_fields})


class Defaults(Spec):
    """The default training hyperparameters for this world."""

    width: PositiveInt | None = None
    l0: PositiveFloat | None = None


class WorldSpec(Spec):
    """The spec of a world: x = Σ scalar features + Σ manifolds + bias + Gaussian noise."""

    name: str = "custom"
    d: int = Field(ge=1, le=2**16)
    noise: NonNegativeScale = 0.0
    """The std of the noise in each dimension."""
    bias_norm: NonNegativeScale = 0.0
    scalars: Scalars = Scalars()
    trees: Trees | None = None
    correlation: Correlation | None = None
    orthogonalisation: Orthogonalisation | None = None
    superposition: float | None = Field(default=None, gt=0, lt=1)
    """A target superposition. If given, it overrides `d` and `orthogonalisation`."""
    active: PositiveInt | None = None
    """If given, exactly this many nodes fire in each row, chosen in proportion to their rates."""
    manifolds: tuple[ManifoldSpec, ...] = Field(default=(), max_length=10_000)
    manifold_rates: Zipf = Zipf(max=0.1, min=0.02)
    spectrum: Spectrum | None = Field(default=None, exclude_if=lambda value: value is None)
    defaults: Defaults = Defaults()

    @property
    def manifold_names(self) -> list[str]:
        return [m.name or f"{m.shape.kind} {i + 1}" for i, m in enumerate(self.manifolds)]

    @property
    def manifold_spans(self) -> list[int]:
        return [manifold.shape.span for manifold in self.manifolds]

    @property
    def direction_count(self) -> int:
        """The number of rows of the dictionary."""
        return self.scalars.count + sum(self.manifold_spans)

    @model_validator(mode="after")
    def _validate_geometry(self) -> Self:
        if self.superposition and (self.spectrum or self.scalars.clusters):
            raise ValueError(
                f"superposition={self.superposition} excludes spectrum and scalars.clusters, "
                "which change the cosines"
            )
        variances = self.spectrum.compute_knot_variances(self.d) if self.spectrum else [1]
        if (ratio := max(variances) / max(min(variances), 1e-300)) > MAX_VARIANCE_RATIO:
            raise ValueError(
                f"the variances of spectrum span a ratio of {ratio:.3g} at d={self.d}; "
                f"float32 rows allow at most {MAX_VARIANCE_RATIO:.0e}"
            )
        return self

    @model_validator(mode="after")
    def _validate_nodes(self) -> Self:
        count, names = self.scalars.count, self.manifold_names
        if not count + len(names):
            raise ValueError(
                "scalars.count=0 and manifolds=[]: need at least one scalar or manifold"
            )
        directions = self.direction_count
        if directions * self.d > MAX_DIRECTION_VALUES:
            raise ValueError(f"{directions:,} directions × d={self.d} exceeds the limit of 2³¹")
        if self.trees and self.trees.roots > count:
            raise ValueError(f"trees.roots={self.trees.roots} exceeds scalars.count={count}")
        if self.active is not None:
            if self.active > count + len(names):
                raise ValueError(f"active={self.active} exceeds the {count + len(names)} nodes")
            if self.trees or self.correlation or any(m.parent is not None for m in self.manifolds):
                raise ValueError(f"active={self.active} excludes trees, parents and correlation")
        for i, (name, manifold) in enumerate(zip(names, self.manifolds, strict=True)):
            parent, follows = manifold.parent, manifold.follows
            if name in names[:i]:
                raise ValueError(f"two manifolds are named '{name}'")
            if manifold.shape.span > self.d:
                raise ValueError(f"'{name}' spans {manifold.shape.span} dimensions, but d={self.d}")
            if parent is not None and parent not in (
                names[:i] if isinstance(parent, str) else range(count)
            ):
                raise ValueError(f"'{name}': parent={parent!r} is no scalar or earlier manifold")
            if manifold.overlaps:
                spans = {names[j]: self.manifolds[j].shape.span for j in range(i)}
                if spans.get(manifold.overlaps.manifold) != manifold.shape.span:
                    raise ValueError(
                        f"'{name}' has overlaps.manifold='{manifold.overlaps.manifold}', "
                        "which is not an earlier manifold of its span"
                    )
                if self.superposition or 2 * manifold.shape.span > self.d:
                    raise ValueError(
                        f"'{name}' sets overlaps, which requires d >= {2 * manifold.shape.span} "
                        f"(got d={self.d}) and no superposition target"
                    )
            if follows and not (
                self.correlation and self.correlation.scale and follows.scalar < count
            ):
                raise ValueError(
                    f"follows.scalar={follows.scalar} of '{name}' requires an existing scalar "
                    "and correlation.scale > 0"
                )
        return self
