"""Label-free statistics of a trained SAE, comparable between worlds and real models."""

import numpy as np
import scipy.sparse
from torch import Tensor
from torch.nn.functional import normalize

from manifold_sae.core.seeds import derive_seed
from manifold_sae.grouping.cofiring import filter_weak_firings
from manifold_sae.grouping.linking import MIN_FIRINGS, link
from manifold_sae.saes import SAE
from manifold_sae.saes.adaptive.pruning import compute_chance_cosine
from manifold_sae.sources import ArraySource, Source
from manifold_sae.sources.recognition import select_scoring_rows
from manifold_sae.studies.dictionary_metrics import METRIC_ROWS
from manifold_sae.worlds import World

STATISTICS = (
    "grouped_share",
    "group_size",
    "alike_share",
    "opposite_share",
    "nested_share",
    "overlap",
    "rate_spread",
    "value_spread",
)

_NESTING_THRESHOLD = 0.9
_LATENT_CHUNK_SIZE = 1024


def compute_label_free_metrics(sae: SAE, source: Source) -> dict[str, float | None]:
    """Compute each of `STATISTICS` on rows of `source` that did not train `sae`."""
    return compute_code_statistics(sae, read_held_out_rows(sae, source))


def read_held_out_rows(sae: SAE, source: Source, max_count: int = METRIC_ROWS) -> Tensor:
    """Read up to `max_count` distinct rows of `source`, held out from `sae` where possible."""
    if isinstance(source, ArraySource):
        source = select_scoring_rows(sae.metadata, source).rows
    elif isinstance(source, World):
        source = source.get_split("test")
    return source.rows(derive_seed(0, "fingerprint"), 0, source.distinct(max_count))


def compute_code_statistics(sae: SAE, x: Tensor) -> dict[str, float | None]:
    """Compute each of `STATISTICS` over the latents with `MIN_FIRINGS` firings in `x`, [n, d]."""
    codes = sae.encode(x).to_input_units().to_scipy()
    strong = abs(filter_weak_firings(codes))
    firings = np.diff(strong.indptr)
    live = np.flatnonzero(firings >= MIN_FIRINGS)
    if len(live) < 2:
        return dict.fromkeys(STATISTICS)
    strong, firings = strong[:, live], firings[live]
    rows = normalize(sae.W_dec.detach().cpu()[live]).numpy()
    sizes = _compute_group_sizes(codes[:, live], rows, sae.groups.cpu().numpy()[live])
    highest, lowest = _compute_extreme_cosines(rows)
    means = strong.sum(0) / firings
    variations = np.sqrt((strong.power(2).sum(0) / firings - means**2).clip(0)) / means
    values = (
        sizes.sum() / len(live),
        sizes.mean() if len(sizes) else 1,
        (highest > compute_chance_cosine(sae.d_in)).mean(),
        (lowest < -compute_chance_cosine(sae.d_in)).mean(),
        _compute_nested_fraction(strong, firings),
        np.maximum(highest, -lowest).mean() / np.sqrt(2 * np.log(len(live)) / sae.d_in),
        np.log10(firings).std(),
        np.median(variations),
    )
    return dict(zip(STATISTICS, map(float, values), strict=True))


def _compute_group_sizes(
    codes: scipy.sparse.sparray, rows: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Return the sizes of the SAE's groups and of those that `link` finds among its singletons."""
    sizes = np.bincount(groups)
    singletons = np.flatnonzero(sizes[groups] == 1)
    return np.array([*sizes[sizes > 1], *map(len, link(codes[:, singletons], rows[singletons]))])


def _compute_extreme_cosines(rows: np.ndarray) -> np.ndarray:
    """Return each row's highest and lowest cosine with another row, with shape [2, latents]."""
    extremes = []
    for start in range(0, len(rows), _LATENT_CHUNK_SIZE):
        cosines = rows[start : start + _LATENT_CHUNK_SIZE] @ rows.T
        np.fill_diagonal(cosines[:, start:], 0)
        extremes.append([cosines.max(1), cosines.min(1)])
    return np.concatenate(extremes, axis=1)


def _compute_nested_fraction(strong: scipy.sparse.sparray, firings: np.ndarray) -> float:
    """Return the fraction of latents that fire only with a more frequent, non-dense latent."""
    is_active = (strong != 0).astype(np.int32)
    cofirings = (is_active.T @ is_active).tocoo()
    child, parent = firings[cofirings.row], firings[cofirings.col]
    is_parent = (parent >= 1.5 * child) & (parent < is_active.shape[0] / 2)
    is_nested = is_parent & (cofirings.data >= _NESTING_THRESHOLD * child)
    return len(np.unique(cofirings.row[is_nested])) / len(firings)
