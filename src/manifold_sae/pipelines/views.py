"""The arrays that a report plots, keyed by paths such as `manifolds/3/own/cloud`."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse
import torch
from sklearn.manifold import TSNE
from torch import Tensor
from torch.nn.functional import normalize

from manifold_sae.core.seeds import create_generator
from manifold_sae.evaluation import Examination, Scores
from manifold_sae.evaluation.group_reconstruction import GroupReconstruction
from manifold_sae.geometry import Homology
from manifold_sae.geometry.cloud import compute_principal_scores
from manifold_sae.manifolds.projection import compute_view_matrix
from manifold_sae.saes import SAE

_MAX_POINTS, _MIN_POINTS, _TOTAL_POINTS = 600, 200, 20_000
_TUNING_BINS, _MAX_TUNING_CURVES = 24, 12
_MAX_MAP_LATENTS = 1024
_PERPLEXITY = 8.0


def compute_point_count(cloud_count: int) -> int:
    """Return the number of points to plot in each of `cloud_count` point clouds."""
    return max(_MIN_POINTS, min(_MAX_POINTS, _TOTAL_POINTS // max(cloud_count, 1)))


def build_manifold_views(examination: Examination, scores: Scores) -> dict[str, Tensor]:
    """Project each manifold's first firings, true and decoded, divided by the true magnitude.

    Args:
        examination: The matching of the SAE's latents to the true manifolds.
        scores: Its scores. Persistence diagrams are included where topology was scored.

    Returns:
        Arrays keyed by `manifolds/INDEX/PART/NAME`. A cloud has shape [points, 3], and is NaN where
        the latents missed a firing.
    """
    views: dict[str, Tensor] = {}
    count = compute_point_count(len(examination.own))
    for index, truth in enumerate(examination.test.manifolds):
        shape = truth.manifold.shape
        axes, color = compute_view_matrix(shape), shape.color_coordinate(truth.points)
        true_arrays = {
            "cloud": truth.embedded[:count] @ axes,
            "colour": color[:count],
            "cyclic": torch.tensor(shape.cyclic),
        }
        arrays = prefix_keys("truth", true_arrays)
        for grouping, matches in examination.groupings.items():
            _, group = matches[index]
            arrays |= prefix_keys(grouping, _build_decoded_view(group, axes, color, count))
            if scores.manifolds[index]["topology"] is not None:
                found, true_homology = examination.compute_diagrams(index, grouping)
                arrays |= prefix_keys(grouping, build_diagram_views(found))
                arrays |= prefix_keys("truth", build_diagram_views(true_homology))
        views |= prefix_keys(f"manifolds/{index}", arrays)
    return views


def prefix_keys(path: str, arrays: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy `arrays`, with `path/` before each key."""
    return {f"{path}/{name}": array.clone() for name, array in arrays.items()}


def _build_decoded_view(
    group: GroupReconstruction, axes: Tensor, color: Tensor, count: int
) -> dict[str, Tensor]:
    magnitudes = group.truth.magnitudes[:, None]
    cloud = (group.in_frame.float() / magnitudes) @ axes
    cloud[~group.found] = torch.nan
    codes = scipy.sparse.csr_array(group.true_firing_codes.multiply(1 / magnitudes.numpy()))
    return {"cloud": cloud[:count]} | compute_tuning_curves(codes, group.latents, color)


def build_diagram_views(homology: Homology | None) -> dict[str, Tensor]:
    """Return the persistence diagrams `h1` and `h2`, or nothing if `homology` is None."""
    if homology is None:
        return {}
    return {f"h{degree}": torch.tensor(homology.diagrams[degree]).float() for degree in (1, 2)}


def compute_tuning_curves(
    codes: scipy.sparse.csr_array, latents: np.ndarray, coordinate: Tensor
) -> dict[str, Tensor]:
    """Average the strongest latents' values in equal bins of a coordinate.

    Args:
        codes: The values of `latents`, of shape [n, k].
        latents: Latent indices, of shape [k].
        coordinate: Values in [0, 1], of shape [n].

    Returns:
        `tuning`, of shape [curves, bins] and NaN in an empty bin; `tuned`, the latent of each
        curve; and `latents`.
    """
    strongest = np.argsort(-codes.power(2).sum(0), kind="stable")[:_MAX_TUNING_CURVES]
    # The offset keeps rounding from splitting a discrete point that lies on a bin edge.
    bins = (coordinate * _TUNING_BINS + 1e-3).long().clamp(0, _TUNING_BINS - 1)
    values = torch.from_numpy(codes[:, strongest].toarray()).float()
    sums = torch.zeros(_TUNING_BINS, len(strongest)).index_add_(0, bins, values)
    return {
        "tuning": sums.T / torch.bincount(bins, minlength=_TUNING_BINS),
        "tuned": torch.from_numpy(latents[strongest]),
        "latents": torch.from_numpy(latents),
    }


def build_decoder_map(sae: SAE, preferred: Sequence[np.ndarray]) -> dict[str, Tensor]:
    """Embed the decoder's directions in 2-D by PCA and t-SNE.

    Args:
        sae: The SAE. If it is wide, its latents are subsampled.
        preferred: Arrays of latent indices that the subsample includes first.

    Returns:
        `map/pca` and `map/tsne`, of shape [m, 2], and `map/latents`, of shape [m]. Empty if there
        are too few latents or dimensions.
    """
    priority = torch.rand(sae.width, generator=create_generator(0, "map"))
    for members in preferred:
        priority[members] += 1
    latents = priority.argsort(descending=True)[:_MAX_MAP_LATENTS].sort().values
    if len(latents) <= _PERPLEXITY or sae.d_in < 2:
        return {}
    rows = normalize(sae.W_dec.detach().cpu()[latents].float()).numpy()
    # The distance ignores sign, since a direction and its opposite span the same subspace.
    distances = np.sqrt((1 - np.square(rows @ rows.T)).clip(0))
    tsne = TSNE(
        perplexity=_PERPLEXITY,
        learning_rate=len(rows) / 10,  # the default overshoots on a few dozen points
        metric="precomputed",
        init="random",
        max_iter=400,
        random_state=0,
    )
    embeddings = {"pca": compute_principal_scores(rows, 2), "tsne": tsne.fit_transform(distances)}
    arrays = {name: torch.from_numpy(xy).float() for name, xy in embeddings.items()}
    return prefix_keys("map", arrays | {"latents": latents})
