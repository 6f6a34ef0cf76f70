"""A world of real rows with known features added."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numba import prange
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.resources import require_memory
from manifold_sae.core.seeds import derive_seed
from manifold_sae.core.serialization import hash_json
from manifold_sae.ops import Codes, CsrIndices
from manifold_sae.ops.dispatch import compile_kernel
from manifold_sae.ops.products import add_rows, spmm_add_
from manifold_sae.ops.random import derive_keys
from manifold_sae.saes import SAE
from manifold_sae.sources.moments import estimate_moments
from manifold_sae.worlds.background import Background
from manifold_sae.worlds.directions import build_colored_directions
from manifold_sae.worlds.distribution import FeatureDistribution
from manifold_sae.worlds.gates import build_distribution
from manifold_sae.worlds.planted_oracle import build_least_squares_sae, fit_thresholds_
from manifold_sae.worlds.planting_spec import PlantingSpec
from manifold_sae.worlds.spec import WorldSpec
from manifold_sae.worlds.world import ManifoldSample, World

_MAX_TABLE_ROWS, _MAX_TABLE_ENTRIES = 2**20, 2**23
_TABLE_CHUNK_SIZE = 2**16


class PlantedWorld(World):
    """Real rows plus planted features, which depend only on the seed and the row's index.

    `bias` is the background's mean, and the magnitudes in `spec` are relative to its RMS norm.
    """

    has_complete_truth: ClassVar[bool] = False

    def __init__(
        self,
        spec: WorldSpec,
        seed: int | None,
        distribution: FeatureDistribution,
        dictionary: Tensor,
        bias: Tensor,
        background: Background,
    ) -> None:
        super().__init__(spec, seed, distribution, dictionary, bias)
        self.background, self._split = background, background.splits["training"]
        self._is_training = True

    @property
    def origin(self) -> dict[str, Any]:
        return self.background.source.origin

    def get_split(self, name: str) -> Self:
        if self.background.splits[name] is self._split:
            return self  # a copy would build its own `_training_table`
        view = copy.copy(self)
        view._split, view._is_training = self.background.splits[name], name == "training"
        return view

    def distinct(self, wanted: int) -> int:
        return self._split.distinct(wanted)

    def to(self, device: torch.device) -> Self:
        return self

    def get_background_indices(self, key: int, start: int, count: int) -> Tensor:
        """Return the index in the background, [count], of each row of `rows(key, start, count)`."""
        return self._split.get_parent_indices(self._split.get_stream_indices(key, start, count))

    def rows(self, key: int, start: int, count: int) -> Tensor:
        if not self._is_training:
            return super().rows(key, start, count)
        indices = self.get_background_indices(key, start, count)
        x, table = self.background.source.take(indices).cpu(), self._training_table
        entries = (table.pattern.offsets, table.columns, table.values)
        _add_table_rows(indices % table.row_count, *entries, self.dictionary, x)
        return x

    @cached_property
    def _table_row_count(self) -> int:
        """The period, in background rows, with which the training rows' features repeat."""
        max_l0 = float(self.distribution.rates[self.node_ids].sum())
        return min(len(self.background.source), _MAX_TABLE_ROWS, int(_MAX_TABLE_ENTRIES / max_l0))

    @cached_property
    def _training_table(self) -> Codes:
        """The planted codes of one period. Sampling a row's code costs as much as reading it."""
        chunks = torch.arange(self._table_row_count).split(_TABLE_CHUNK_SIZE)
        return Codes.concatenate([self._merge_codes(*self._plant_at(chunk)) for chunk in chunks])

    def _generate_rows(
        self, key: int, start: int, count: int
    ) -> tuple[Tensor, Codes, list[ManifoldSample]]:
        indices = self.get_background_indices(key, start, count)
        x, features = self.background.source.take(indices).cpu(), self._plant_at(indices)
        return spmm_add_(self._merge_codes(*features), self.dictionary, x), *features

    def _plant_at(self, indices: Tensor) -> tuple[Codes, list[ManifoldSample]]:
        """Sample the features of this split's rows at `indices`, [n], of the background."""
        key = derive_seed(0, "plant", str(self.seed), int(self._is_training))
        positions = indices % self._table_row_count if self._is_training else indices
        return self._sample_features(derive_keys(key, positions))

    def _merge_codes(self, scalars: Codes, samples: list[ManifoldSample]) -> Codes:
        parts = list(self._iterate_codes(scalars, samples))
        rows, order = torch.cat([part.rows for part in parts]).sort(stable=True)
        columns = torch.cat([part.columns for part in parts])[order]
        pattern = CsrIndices.from_coo(rows, columns, scalars.row_count, len(self.dictionary))
        return Codes(pattern, torch.cat([part.values for part in parts])[order])

    def oracle_sae(self) -> SAE:
        """Build the SAE that applies generalized least squares to each true frame.

        Returns:
            A frozen SAE of the planted features alone, with thresholds from the selection rows.
        """
        moments = estimate_moments(self.get_split("training"))
        sae = build_least_squares_sae(
            self.dictionary, self.bias, self.node_ids, len(self.directions), moments
        )
        selection = self.get_split("selection")
        row_count = len(selection._split)
        require_memory(40 * row_count * len(self.distribution.means), "fitting the oracle")
        generated = (selection._generate_rows(0, *block) for block in self.blocks(row_count))
        batches = (
            (x, self._merge_codes(scalars, samples).to_dense()) for x, scalars, samples in generated
        )
        fit_thresholds_(sae, batches, self.distribution.means)
        return sae

    def describe(self, samples: int = 20_000) -> dict[str, Any]:
        row_counts = {f"{name}_rows": len(rows) for name, rows in self.background.splits.items()}
        return super().describe(samples) | {"background": self.origin | row_counts}

    def identity(self) -> dict[str, Any]:
        identity, background = super().identity(), self.background.source.identity()
        digest = hash_json([identity["digest"], background["digest"]])
        return identity | {"digest": digest, "background": background}

    def _build_record(self) -> dict[str, Any]:
        return super()._build_record() | {"background": self.background.to_record()}


@compile_kernel
def _add_table_rows(
    table_rows: np.ndarray,
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    dictionary: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in prange(len(out)):
        start, stop = offsets[table_rows[row]], offsets[table_rows[row] + 1]
        add_rows(out[row], columns[start:stop], values[start:stop], dictionary)


def build_planted_world(background: Background, planting: PlantingSpec, seed: int) -> PlantedWorld:
    """Draw directions from the covariance of the training rows, and scale by their RMS norm."""
    spec = planting.to_world_spec(background.source.d)
    moments = estimate_moments(background.splits["training"])
    if not (rank := len(moments.variances)):
        raise UserError("the background is constant, so planted magnitudes have no scale")
    for name, manifold in zip(spec.manifold_names, spec.manifolds, strict=True):
        if (span := manifold.shape.span * (2 if manifold.overlaps else 1)) > rank:
            raise UserError(f"'{name}' needs {span} dimensions, but the background has rank {rank}")
    dictionary = build_colored_directions(spec, seed, moments.compute_power(0.5))
    relative, norm = build_distribution(spec, seed), float(moments.variances.sum().sqrt())
    distribution = replace(relative, means=relative.means * norm, stds=relative.stds * norm)
    return PlantedWorld(spec, seed, distribution, dictionary, moments.mean.float(), background)
