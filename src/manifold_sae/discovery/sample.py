"""The rows that discovery reads, in random order."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch

from manifold_sae.core.console import show_progress
from manifold_sae.core.errors import UserError
from manifold_sae.core.seeds import derive_seed
from manifold_sae.discovery.families import subsample_by_token
from manifold_sae.geometry.cloud import Array, Indices
from manifold_sae.grouping.linking import MIN_FIRINGS
from manifold_sae.saes import SAE
from manifold_sae.sources import ArraySource, Shards
from manifold_sae.sources.moments import Moments, estimate_moments
from manifold_sae.sources.recognition import find_excluded_outliers
from manifold_sae.sources.subset import RowSubset
from manifold_sae.worlds import open_source
from manifold_sae.worlds.planted import PlantedWorld

MIN_ROWS = 2 * MIN_FIRINGS
_DEFAULT_GENERATED_ROWS = 200_000
_MAX_STORED_ROWS = 2_000_000


class DiscoverySample:
    """A sample of activations without outliers, in which frequent tokens are thinned.

    Args:
        sae: The SAE, which gives the device and the outliers that its training excluded.
        x: Activations or a world.
        samples: The number of rows before thinning, or None for the default.
        seed: The random seed.

    Attributes:
        requested_count: The number of rows before thinning.
        rows: Each row's index in the user's data, [n].
        tokens: Each row's token ID, [n], or None.
        weights: The number of rows that each represents, [n].
    """

    def __init__(self, sae: SAE, x: Any, samples: int | None, seed: int) -> None:
        self.source = dataset = open_source(x)
        sae.check_width(dataset.d)
        self.key, self.outlier_count = derive_seed(seed, "discover"), 0
        if isinstance(dataset, ArraySource):
            outliers = find_excluded_outliers(sae.metadata, dataset)
            self.source = RowSubset(dataset, outliers, invert=True)
            self.outlier_count = len(outliers)
        default = _MAX_STORED_ROWS if isinstance(dataset, ArraySource) else _DEFAULT_GENERATED_ROWS
        self.requested_count = self.source.distinct(default if samples is None else samples)
        if self.requested_count < MIN_ROWS:
            raise UserError(
                f"discovery needs at least {MIN_ROWS} samples, got samples={self.requested_count}"
            )
        sae.check_room(self.requested_count)
        self.rows = self._get_row_indices(self.requested_count)
        self.weights = np.ones(len(self.rows))
        self.tokens: Indices | None = None
        if isinstance(dataset, Shards) and "token" in dataset.columns:
            self._thin_tokens(dataset)
        self.source = self.source.to(sae.device)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def moments(self) -> Moments:
        return estimate_moments(self.source)

    def read_blocks(self, start: int = 0) -> Iterator[Array]:
        """Read the rows from `start` on, in blocks of shape [rows, d]."""
        return (x.cpu().numpy() for x in self.source.stream(self.key, len(self) - start, start))

    def encode(self, sae: SAE, visible: bool) -> scipy.sparse.csr_array:
        """Encode all rows, giving [n, width]. `visible` shows a progress bar."""
        sae.check_room(len(self))
        codes, encoded_count = [], 0
        with show_progress("encoding", len(self), visible=visible) as update_progress:
            for x in self.source.stream(self.key, len(self)):
                codes.append(sae.encode(x).to_input_units().to_scipy())
                update_progress(encoded_count := encoded_count + len(x), "")
        return scipy.sparse.vstack(codes, format="csr")

    def _get_row_indices(self, count: int) -> Indices:
        source = self.source
        if isinstance(source, RowSubset):
            return source.get_parent_indices(source.get_stream_indices(self.key, 0, count)).numpy()
        if isinstance(source, PlantedWorld):
            return source.get_background_indices(self.key, 0, count).numpy()
        return np.arange(count)

    def _thin_tokens(self, shards: Shards) -> None:
        tokens = shards.read_numbers("token", torch.from_numpy(self.rows)).numpy()
        selected, weights = subsample_by_token(tokens)
        by_row = self.rows[selected].argsort()
        self.source = subset = RowSubset(shards, self.rows[selected][by_row])
        shuffled = by_row[subset.get_stream_indices(self.key, 0, len(subset)).numpy()]
        self.rows, self.tokens = self.rows[selected][shuffled], tokens[selected][shuffled]
        self.weights = weights[shuffled]
