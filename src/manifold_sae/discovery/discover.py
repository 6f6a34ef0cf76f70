"""Manifold discovery: propose groups of latents and families of tokens, test them and rank them."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.discovery.families import Family, build_token_candidates, find_families
from manifold_sae.discovery.feature import Feature
from manifold_sae.discovery.replication import Footprint, find_duplicates, match_footprints
from manifold_sae.discovery.result import Discovery, hash_decoder
from manifold_sae.discovery.sample import DiscoverySample
from manifold_sae.geometry.cloud import Array, Indices
from manifold_sae.grouping.cofiring import estimate_interference_threshold
from manifold_sae.grouping.evidence import Candidate, Evidence, FeatureTest, compute_q_values
from manifold_sae.grouping.group_output import GroupOutput
from manifold_sae.grouping.linking import MIN_FIRINGS, link
from manifold_sae.saes import SAE
from manifold_sae.worlds import World

DEFAULT_FDR = 0.05
_MAX_CLOUD_ROWS = 3000


class _Analysis(NamedTuple):
    """One SAE's own groups, significant linked groups and families."""

    footprints: dict[Feature, Footprint]
    tested_count: int

    def list_significant(self) -> list[Footprint]:
        """List the footprints of the significant features, the best supported first."""
        features = sorted(self.footprints, key=lambda feature: -feature.strength)
        return [self.footprints[feature] for feature in features if feature.is_significant]


def discover(
    sae: SAE,
    x: Any,
    samples: int | None = None,
    *,
    seed: int = 0,
    progress: bool = False,
    fdr: float = DEFAULT_FDR,
    replicate: SAE | None = None,
) -> Discovery:
    """Find the multi-dimensional features of an SAE without labels, each with a q-value.

    The SAE's existing groups are unchanged; only ungrouped latents are linked. For activations that
    `collect` wrote, it also finds families of tokens.

    Args:
        sae: The SAE to analyze.
        x: Activations, [n, d], as a tensor, an array, a file or a directory; or a world, whose
            ground truth is not read.
        samples: The number of rows. By default, 200,000 of a world, or the stored rows without
            outliers, up to 2,000,000.
        seed: The random seed.
        progress: Whether to show a progress bar.
        fdr: The false discovery rate, which is the largest q-value of a significant feature.
        replicate: A second SAE of the same activations, in which each feature is searched for.

    Returns:
        Each latent's group, and the features with their evidence.
    """
    _validate_arguments(sae, fdr, replicate)
    sample = DiscoverySample(sae, x, samples, seed)
    analysis = _analyze_sae(sae, sample, fdr, seed, progress)
    duplicates = find_duplicates(analysis.list_significant(), len(sample))
    features = [replace(f, duplicate_of=duplicates.get(f.name)) for f in analysis.footprints]
    if replicate is not None:
        targets = _analyze_sae(replicate, sample, fdr, seed, progress).list_significant()
        matches = match_footprints([*analysis.footprints.values()], targets, len(sample))
        features = [replace(f, replication=m) for f, m in zip(features, matches, strict=True)]
    groups = sae.groups.cpu().clone()
    by_label = {f.label: f for f in features if not isinstance(f, Family)}
    for label, feature in by_label.items():
        groups[feature.latents] = label
    return Discovery(
        groups,
        dict(sorted(by_label.items())),
        sample.requested_count,
        seed,
        hash_decoder(sae),
        families={f.label: f for f in features if isinstance(f, Family)},
        outlier_rows=sample.outlier_count,
        fdr=fdr,
        tested_count=analysis.tested_count,
        replicate_digest=None if replicate is None else hash_decoder(replicate),
    )


def discover_groups(sae: SAE, world: World, samples: int, *, seed: int = 0) -> Tensor:
    """Compute `discover(sae, world, samples).groups`, at no cost if no latent can be linked."""
    if len(_partition_latents(sae)[1]) < 2:
        return sae.groups.cpu()
    return discover(sae, world, samples, seed=seed).groups


def check_fdr(fdr: float) -> None:
    """Raise a `UserError` unless the false discovery rate `fdr` is between 0 and 1."""
    if not 0 < fdr < 1:
        raise UserError(f"fdr={fdr} must be between 0 and 1, such as {DEFAULT_FDR}")


def _validate_arguments(sae: SAE, fdr: float, replicate: SAE | None) -> None:
    check_fdr(fdr)
    if not isinstance(sae, SAE):
        raise UserError(f"sae must be an SAE, got {type(sae).__name__}; see load_sae")
    if replicate is None:
        return
    if not isinstance(replicate, SAE):
        raise UserError(f"replicate must be an SAE, got {type(replicate).__name__}; see load_sae")
    replicate.check_width(sae.W_dec.shape[1])
    if hash_decoder(replicate) == hash_decoder(sae):
        raise UserError("replicate has the same decoder as sae; train it with another seed")


def _partition_latents(sae: SAE) -> tuple[list[Indices], Indices]:
    """Return the latents of each group of two or more, and the ungrouped latents."""
    groups = sae.groups.cpu().numpy()
    labels, inverse, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    existing = [np.flatnonzero(groups == label) for label in labels[sizes > 1]]
    return existing, np.flatnonzero(sizes[inverse] == 1)


def _analyze_sae(
    sae: SAE, sample: DiscoverySample, fdr: float, seed: int, visible: bool
) -> _Analysis:
    """Link latents on the first half of the rows, and test their groups on the second half."""
    codes, half = sample.encode(sae, visible), len(sample) // 2
    decoder, (existing, singles) = sae.W_dec.detach().cpu().numpy(), _partition_latents(sae)
    linked = [singles[members] for members in link(codes[:half, singles], decoder[singles], seed)]
    held_out = codes[half:].tocsc()
    outputs = [_find_active_output(held_out, decoder, latents) for latents in existing + linked]
    groups = [_build_feature(sae, sample, held_out, *output, seed) for output in outputs]
    group_candidates = {
        feature: Candidate.from_output(output, seed)
        for feature, (output, _) in zip(groups, outputs, strict=True)
        if len(output.rows) >= MIN_FIRINGS and len(sample.moments.variances)
    }
    families, family_candidates = [], []
    if sample.tokens is not None:
        families = find_families(sae, codes, sample.tokens, sample.rows, sample.weights, seed)
        family_candidates = [*build_token_candidates(families, codes, decoder, sample.tokens)]

    # The patches of a family are not fitted to the rows, so all rows can test it.
    batches = {half: [*group_candidates.values()], 0: family_candidates}
    evidence = _test_candidates(batches, sample, codes, decoder, seed)
    results = {
        feature: replace(feature, test=test, q_value=q_value, is_significant=q_value <= fdr)
        for feature, test, q_value in zip(
            [*group_candidates, *families], evidence, compute_q_values(evidence), strict=True
        )
    }
    active_rows = [output.rows + half for output, _ in outputs]
    active_rows += [candidate.gates[0].rows for candidate in family_candidates]
    footprints, rejectable = {}, set(groups[len(existing) :])
    for untested, rows in zip(groups + families, active_rows, strict=True):
        feature = results.get(untested, untested)
        if feature.is_significant or untested not in rejectable:
            footprints[feature] = _build_footprint(feature, rows[rows >= half], decoder)
    return _Analysis(footprints, len(evidence))


def _test_candidates(
    batches: dict[int, list[Candidate]],
    sample: DiscoverySample,
    codes: scipy.sparse.csr_array,
    decoder: Array,
    seed: int,
) -> list[Evidence]:
    """Test each list of candidates on the rows of `sample` from its key on."""
    if not any(batches.values()):
        return []
    mean, variances, axes = (part.numpy() for part in sample.moments)
    test, evidence = FeatureTest(decoder, mean, variances, axes, seed), []
    for start, candidates in batches.items():
        read_blocks = partial(sample.read_blocks, start)
        evidence += test.compute_evidence(candidates, codes[start:], read_blocks)
    return evidence


def _find_active_output(
    codes: scipy.sparse.csc_array, decoder: Array, latents: Indices
) -> tuple[GroupOutput, float]:
    """Decode `latents` where their norm exceeds that of interference, and return that threshold."""
    output = GroupOutput.from_codes(codes, decoder, latents)
    norms = np.linalg.norm(output.cloud, axis=1)
    active = norms > (threshold := estimate_interference_threshold(norms))
    return GroupOutput(latents, output.rows[active], output.cloud[active], output.axes), threshold


def _build_feature(
    sae: SAE,
    sample: DiscoverySample,
    held_out: scipy.sparse.csc_array,
    output: GroupOutput,
    threshold: float,
    seed: int,
) -> Feature:
    """Build an untested feature from its `output` on the last rows of `sample`."""
    rows, weights = sample.rows[-held_out.shape[0] :], sample.weights[-held_out.shape[0] :]
    selected = output.rows[:_MAX_CLOUD_ROWS]
    return Feature(
        label=int(sae.groups[output.latents].min()),
        latents=output.latents,
        axes=output.axes,
        cloud=output.cloud[:_MAX_CLOUD_ROWS].copy(),
        activations=held_out[:, output.latents].tocsr()[selected].toarray(),
        center=np.zeros(output.span, np.float32),
        rate=float(weights[output.rows].sum() / weights.sum()),
        threshold=threshold,
        seed=seed,
        sae=sae,
        rows=rows[selected],
    )


def _build_footprint(feature: Feature, rows: Indices, decoder: Array) -> Footprint:
    points = feature.means if isinstance(feature, Family) else feature.cloud
    centered = points - points.sum(0) / max(len(points), 1)
    factors = np.linalg.qr(centered, "r") @ feature.axes
    return Footprint(feature.name, rows, factors, decoder[feature.latents])
