"""A group of latents, with its measurements on held-out rows."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.discovery.description import Description
from manifold_sae.discovery.replication import Replication
from manifold_sae.geometry import Homology, Order, ShapeFit
from manifold_sae.geometry.cloud import Array, Indices
from manifold_sae.grouping.evidence import Evidence
from manifold_sae.manifolds import Manifold
from manifold_sae.ops import Codes
from manifold_sae.saes import SAE

NO_SHAPE = "none of these"


@dataclass(frozen=True, eq=False, kw_only=True)
class Feature:
    """A group of latents. Its shape and measures are computed on first use."""

    label: int
    latents: Indices
    axes: Array
    """[r, d], orthonormal: the uncentered principal axes of the group's output."""
    cloud: Array
    """[rows, r]: that output along `axes`, on up to 3,000 held-out rows where it is active."""
    activations: Array
    """[rows, latents]: the codes on the same rows."""
    center: Array
    """[r]: the origin of `cloud` along `axes`. It is zero except in a family."""
    rate: float
    """The fraction of rows on which the feature is active."""
    threshold: float
    """The output norm above which the feature is active. Smaller outputs are interference."""
    seed: int
    sae: SAE | None = field(repr=False)
    test: Evidence | None = None
    """None if the feature was active on fewer than 20 rows, or was saved without a test."""
    q_value: float | None = None
    is_significant: bool = False
    """Whether `q_value` is at most the discovery's false discovery rate."""
    duplicate_of: str | None = None
    """The name of a better supported feature with mostly the same rows and directions."""
    replication: Replication | None = None
    stored_order: Order | None = field(default=None, repr=False)
    """The four-point test of a feature that was saved without `test`."""
    saved: Description | None = field(default=None, repr=False)
    rows: Indices | None = field(default=None, repr=False)
    """For stored activations, the index of each row of `cloud`."""

    def __repr__(self) -> str:
        return f"Feature({self.kind}, latents={self.latents.tolist()}, rate={self.rate:.3g})"

    @property
    def name(self) -> str:
        return f"group {self.label}"

    @property
    def strength(self) -> float:
        """The score by which features are ranked: the z-score of the test's p-value."""
        return self.test.strength if self.test else -math.inf

    @cached_property
    def description(self) -> Description:
        obtuseness = self.test.obtuseness if self.test else 0.0
        arguments = self.cloud, self.is_significant, self.seed, obtuseness
        return self.saved or Description.from_cloud(*arguments)

    @property
    def fit(self) -> ShapeFit:
        """The shape fit, with its reason and its gain over a Gaussian."""
        return self.description.fit

    @property
    def shape(self) -> Manifold | None:
        """The likeliest manifold, with its fitted harmonics and offset; None if none fits."""
        return self.fit.manifold

    @property
    def kind(self) -> str:
        return self.shape.kind if self.shape else NO_SHAPE

    @property
    def homology(self) -> Homology | None:
        """The persistence diagrams from which `betti` is computed."""
        return self.description.homology

    @property
    def span(self) -> int | None:
        return self.description.measures["span"]

    @property
    def intrinsic_dim(self) -> int | None:
        return self.description.measures["intrinsic_dim"]

    @property
    def betti(self) -> tuple[int, int, int] | None:
        return self.homology.betti if self.homology else None

    @property
    def separability(self) -> float | None:
        """The separability index, in bits. It is high for an irreducible feature."""
        return self.description.measures["separability"]

    @property
    def mixture_index(self) -> float | None:
        """The ε-mixture index. It is low for an irreducible feature."""
        return self.description.measures["mixture_index"]

    @property
    def evidence(self) -> dict[str, Any]:
        """The statistics of `test` and of the shape fit."""
        return self._describe_test() | {"shape_gain": self.fit.gain, "shape_z": self.fit.z}

    def active(self, x: Any) -> Tensor:
        """Test on which rows the feature is active.

        Args:
            x: Activations, [..., d].

        Returns:
            A boolean mask, [...].
        """
        return self._test_gate(self._encode(x))

    def project(self, x: Any) -> Tensor:
        """Compute the group's decoded output, in the basis `axes`, relative to `center`.

        Args:
            x: Activations, [..., d].

        Returns:
            The output, [..., r].
        """
        return self._project_codes(self._encode(x))

    def coordinates(self, x: Any) -> Tensor:
        """Estimate each row's point on `shape`, up to the shape's symmetries.

        Args:
            x: Activations, [..., d].

        Returns:
            The points, [..., point_dim], or the result of `project` if `shape` is None. They are
            zero where the feature is inactive.
        """
        codes = self._encode(x)
        values, active = self._project_codes(codes), self._test_gate(codes)
        if self.shape is None:
            return values * active[..., None]
        points = values.new_zeros(*active.shape, self.shape.point_dim)
        if active.any():
            points[active] = self.fit.coordinates(values[active])
        return points

    def embed(self, point: Any) -> Tensor:
        """Compute the feature's contribution to an activation, at its mean magnitude.

        Args:
            point: Coordinates as `coordinates` returns them, [..., point_dim].

        Returns:
            The contribution, [..., d].
        """
        if self.shape is not None:
            values = self.fit.embed(point)
        else:
            values = torch.atleast_1d(torch.as_tensor(point, dtype=torch.float32, device="cpu"))
            if values.shape[-1] != len(self.axes):
                raise UserError(
                    f"point must have {len(self.axes)} coordinates; got shape={tuple(values.shape)}"
                )
        return values @ torch.from_numpy(self.axes).float()

    def to_dict(self, describe: bool = True) -> dict[str, Any]:
        """Return a summary as JSON data. An undefined measure is None, and has a reason.

        Args:
            describe: Whether to include the shape and the measures, which may have to be computed.
        """
        summary = {
            "name": self.name,
            "latents": self.latents.tolist(),
            "rate": self.rate,
            "q_value": self.q_value,
            "significant": self.is_significant,
            "duplicate_of": self.duplicate_of,
            "replication": self.replication.to_dict() if self.replication else None,
        }
        if not describe:
            return summary | {"kind": None, "shape": None, "evidence": self._describe_test()}
        return summary | {
            "kind": self.kind,
            "shape": self.shape.to_dict() if self.shape else None,
            "reason": self.fit.reason,
            "points": self.fit.clusters,
            **self.description.measures,
            "evidence": self.evidence,
            "not_applicable": self.description.reasons,
        }

    def _describe_test(self) -> dict[str, Any]:
        names = (
            "order",
            "order_null",
            "obtuseness",
            "order_p_value",
            "gate_p_value",
            "p_value",
            "strength",
        )
        fields = {name: getattr(self.test, name, None) for name in names}
        fields |= {"rows": len(self.cloud), "ordered": self.is_significant}
        if order := self.stored_order:
            fields |= {"order": order.value, "order_null": order.null, "ordered": order.passed}
        return fields

    def _encode(self, x: Any) -> Codes:
        return self._require_sae().encode(x).to_input_units()

    def _require_sae(self) -> SAE:
        if self.sae is None:
            raise UserError("sae=None, but encoding needs the SAE; use load_discovery(path, sae)")
        return self.sae

    def _decode_along(self, codes: Codes, latents: Indices, axes: Array) -> Tensor:
        rows = self._require_sae().W_dec.detach()[latents].cpu().numpy() @ axes.T
        values = codes.to_scipy()[:, latents] @ rows
        return torch.from_numpy(values).float().reshape(*codes.shape[:-1], len(axes))

    def _project_codes(self, codes: Codes) -> Tensor:
        return self._decode_along(codes, self.latents, self.axes) - torch.from_numpy(self.center)

    def _test_gate(self, codes: Codes) -> Tensor:
        return self._project_codes(codes).norm(dim=-1) > self.threshold
