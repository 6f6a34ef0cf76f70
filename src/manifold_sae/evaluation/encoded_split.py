"""One pass of an SAE over a data split, which stores only sparse codes and running sums."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import scipy.sparse
import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.resources import require_memory
from manifold_sae.core.seeds import derive_seed
from manifold_sae.ops import Codes
from manifold_sae.saes import SAE
from manifold_sae.worlds import Firings, World

_MIN_NORM = 1e-6


@dataclass
class RunningTotals:
    """Running sums for the label-free scores."""

    firings: Tensor
    row_count: int = 0
    error: float = 0.0
    total_variance: float = 0.0
    """Σ‖x − mean‖², merged batch by batch to avoid cancellation under a large offset."""
    mean: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))
    norm_ratios: float = 0.0
    nonzero_rows: int = 0

    @classmethod
    def from_batches(cls, sae: SAE, batches: Iterable[Tensor] = ()) -> "RunningTotals":
        """Accumulate the totals of `sae` over `batches`, each [n, d]."""
        totals = cls(torch.zeros(sae.width, dtype=torch.int64))
        for x in batches:
            totals.add_batch(sae, x)
        return totals

    @torch.no_grad()
    def add_batch(self, sae: SAE, x: Tensor) -> Codes:
        """Accumulate `x`, [n, d], and return its codes in the input's units, on the CPU."""
        x = x.to(sae.device)
        codes = sae.encode(x)
        decoded = sae.decode(codes)
        norms = x.norm(dim=1)
        is_nonzero = norms > _MIN_NORM
        self.norm_ratios += float((decoded.norm(dim=1) / norms)[is_nonzero].double().sum())
        self.nonzero_rows += int(is_nonzero.sum())
        self.error += _sum_squares(decoded.sub_(x))
        batch_mean = x.mean(0)
        shift, total = batch_mean.cpu().double() - self.mean, self.row_count + len(x)
        self.total_variance += _sum_squares(x - batch_mean)
        self.total_variance += float(shift.square().sum()) * self.row_count * len(x) / total
        self.mean, self.row_count = self.mean + shift * len(x) / total, total
        if not math.isfinite(self.error + self.total_variance):
            raise UserError(
                "the squared error is not finite: the data or the SAE's weights hold values too "
                "large to square in float32 (past about 1e18); rescale them"
            )
        self.firings += codes.count_firings().cpu()
        return codes.to_input_units().cpu()


def _sum_squares(x: Tensor) -> float:
    return float(x.norm(dim=1).double().square().sum())


@dataclass(frozen=True, eq=False)
class EncodedSplit:
    """An SAE's codes on one split of a world, with the ground truth. All tensors are on the CPU."""

    totals: RunningTotals
    codes: Codes
    scalars: Codes
    manifolds: list[Firings]

    @cached_property
    def codes_csc(self) -> scipy.sparse.csc_array:
        return self.codes.to_scipy().astype("float64").tocsc()


def derive_split_key(seed: int, split: str) -> int:
    """Derive the key of the row stream of `split`, which is independent of the training stream."""
    return derive_seed(seed, "evaluate", split)


def encode_split(sae: SAE, world: World, samples: int, seed: int, split: str) -> EncodedSplit:
    """Encode `samples` rows of the named `split` of `world`, or all its rows if it has fewer."""
    world = world.get_split(split)
    sae.check_room(samples := world.distinct(samples))
    totals, key = RunningTotals.from_batches(sae), derive_split_key(seed, split)
    codes, scalars, manifolds = [], [], []
    for start, count in world.blocks(samples):
        batch = world.generate_batch(key, start, count)
        if not start:  # an entry has a value and a column, and concatenation makes a copy
            require_memory(24 * batch.l0 * samples, f"holding the truth of {samples:,} rows")
        codes.append(totals.add_batch(sae, batch.x))
        scalars.append(batch.scalars)
        manifolds.append(batch.manifolds)
    firings = [Firings.concatenate(parts) for parts in zip(*manifolds, strict=True)]
    return EncodedSplit(totals, Codes.concatenate(codes), Codes.concatenate(scalars), firings)
