"""Computation of every score that applies to an SAE on a source."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import fmean
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.seeds import create_generator
from manifold_sae.discovery.discover import discover_groups
from manifold_sae.discovery.sample import MIN_ROWS
from manifold_sae.evaluation.encoded_split import (
    EncodedSplit,
    RunningTotals,
    derive_split_key,
    encode_split,
)
from manifold_sae.evaluation.gains import GAIN_SCORES, compute_gain_scores, probe_encoder
from manifold_sae.evaluation.group_reconstruction import GroupReconstruction
from manifold_sae.evaluation.matching import Match, Matcher
from manifold_sae.evaluation.recovery import compute_recovery_scores
from manifold_sae.evaluation.scores import NotApplicable, Scores, attach_reasons
from manifold_sae.evaluation.shape import SHAPE_SCORES, Diagrams, ShapeComparison, ShapeReference
from manifold_sae.evaluation.standard import (
    FEATURE_SCORES,
    compute_feature_scores,
    compute_label_free_scores,
)
from manifold_sae.evaluation.usage import compute_point_matthews, compute_regime_scores
from manifold_sae.saes import SAE
from manifold_sae.saes.least_squares import LeastSquares
from manifold_sae.saes.progress import describe_progress, get_progress
from manifold_sae.sources import ArraySource, Source
from manifold_sae.sources.recognition import METADATA_KEY, select_scoring_rows
from manifold_sae.worlds import World, open_source
from manifold_sae.worlds.planted import PlantedWorld

_SUMMARY_SCORES = (
    *("recovery", "detection", "isolation", "coordinates", "r2", "rank_right", "point_matthews"),
    *("alignment", "topology", "betti_right", "curvature", "circularity", "sphericity"),
    "gain_contrast",
)
_GEOMETRY_DISABLED = NotApplicable("the slow scores were switched off")
_MAX_PROBE_ROWS = 32_768
_DETECTION_THRESHOLD = 0.5
_MIN_LEAKED_FRACTION = 0.01  # of the test rows
_DISCOVERY_ROWS_PER_TEST_ROW = 2  # so that the default `samples` gives discovery's default

MatchedGroups = list[tuple[Match, GroupReconstruction]]
"""For each manifold, the groups that are assigned to it, and their output on the test split."""


def compute_scores(
    sae: SAE,
    world: Any,
    samples: int = 100_000,
    *,
    seed: int = 0,
    groups: Any = None,
    geometry: bool = True,
    discover: bool = True,
) -> Scores:
    """Score an SAE on a world, or compute the label-free scores on stored activations.

    For stored rows, outliers and the rows that trained `sae` are excluded; `Scores.rows` records
    which rows were scored.

    Args:
        sae: The SAE to score.
        world: A world, or anything that `open_source` accepts.
        samples: The number of test rows.
        seed: The seed of the test rows.
        groups: [width] integers that replace `sae.groups`.
        geometry: Whether to compute the slow scores.
        discover: Whether to also score the discovered groups, as in `examine`.

    Returns:
        The scores.
    """
    source = open_source(world)
    if isinstance(source, World):
        examination = examine(sae, source, samples, seed=seed, groups=groups, discover=discover)
        return examination.scores(geometry)
    _validate_arguments(sae, source, samples)
    selection = (
        select_scoring_rows(sae.metadata, source) if isinstance(source, ArraySource) else None
    )
    rows = selection.rows if selection else source
    batches = rows.stream(derive_split_key(seed, "test"), rows.distinct(samples))
    totals = RunningTotals.from_batches(sae, batches)
    unknown = dict.fromkeys(FEATURE_SCORES, NotApplicable("the true features are not known"))
    scores = _assemble_scores(sae, totals, unknown, [], "the true manifolds are not known")
    if selection is None:
        return scores
    warnings = scores.warnings + selection.get_warnings()
    return replace(scores, rows=selection.to_dict(), warnings=warnings)


@dataclass(frozen=True, eq=False)
class Examination:
    """An SAE's codes on a world's test split, with its groups matched to the manifolds."""

    sae: SAE
    world: World
    test: EncodedSplit
    own: MatchedGroups
    best: MatchedGroups
    discovered: MatchedGroups | NotApplicable
    seed: int = 0

    @property
    def groupings(self) -> dict[str, MatchedGroups]:
        """The matches by grouping: `own`, `discovered` unless discovery was skipped, and `best`."""
        groupings = {"own": self.own, "discovered": self.discovered, "best": self.best}
        return {name: each for name, each in groupings.items() if isinstance(each, list)}

    def scores(self, geometry: bool = True) -> Scores:
        """Compute the scores. `geometry=False` skips the slow ones: shape scores and gains."""
        manifolds = [self._score_manifold(index, geometry) for index in range(len(self.own))]
        features = compute_feature_scores(self.sae.W_dec.detach().cpu(), self.world, self.test)
        scores = _assemble_scores(
            self.sae, self.test.totals, features, manifolds, "the world has no manifolds"
        )
        return replace(scores, warnings=scores.warnings + _describe_leakage(self.sae, self.world))

    def diagrams(self, index: int, best_grouping: bool = False) -> Diagrams:
        """Compute the persistence diagrams of one manifold.

        Args:
            index: The manifold's index in the world.
            best_grouping: Whether to use the best grouping instead of the SAE's own groups.

        Returns:
            The diagrams: `.found` for the matched group, and `.truth`.
        """
        return self.compute_diagrams(index, "best" if best_grouping else "own")

    def compute_diagrams(self, index: int, grouping: str) -> Diagrams:
        """Compute the diagrams of manifold `index` for `grouping`, a key of `groupings`."""
        return self._comparisons[index][grouping].diagrams

    def _score_manifold(self, index: int, geometry: bool) -> dict[str, Any]:
        truth, freedom = self.test.manifolds[index], self.sae.freedom().cpu().numpy()
        generator = create_generator(self.seed, "evaluate", "nudges", index)
        if geometry:
            response = probe_encoder(self._encode_to_scipy, self._probe_rows, truth, generator)

        @cache
        def score_group(comparison: ShapeComparison) -> dict[str, Any]:
            group = comparison.group
            scores = compute_recovery_scores(group, freedom)
            scores |= compute_regime_scores(group, scores["r2"])
            scores["point_matthews"] = compute_point_matthews(group)
            if geometry:
                return scores | comparison.compute_scores() | compute_gain_scores(group, response)
            return scores | dict.fromkeys((*SHAPE_SCORES, *GAIN_SCORES), _GEOMETRY_DISABLED)

        entries = {
            name: attach_reasons(score_group(comparison) | self.groupings[name][index][0]._asdict())
            for name, comparison in self._comparisons[index].items()
        }
        identity = {"name": truth.manifold.name, "kind": truth.manifold.shape.kind}
        discovered = entries.get("discovered", self.discovered)
        others = {"discovered": discovered, "best_grouping": entries["best"]}
        return attach_reasons(identity | entries["own"] | others)

    @cached_property
    def _comparisons(self) -> list[dict[str, ShapeComparison]]:
        """Each manifold's comparisons by grouping. Groupings with the same latents share one."""

        def build_comparisons(index: int, reference: ShapeReference) -> dict[str, ShapeComparison]:
            groups = {name: matches[index][1] for name, matches in self.groupings.items()}
            by_latents = {tuple(g.latents): ShapeComparison(g, reference) for g in groups.values()}
            return {name: by_latents[tuple(group.latents)] for name, group in groups.items()}

        return [
            build_comparisons(index, ShapeReference(truth, self.seed))
            for index, truth in enumerate(self.test.manifolds)
        ]

    @cached_property
    def _probe_rows(self) -> Tensor:
        count = min(self.test.totals.row_count, _MAX_PROBE_ROWS)
        return self.world.get_split("test").rows(derive_split_key(self.seed, "test"), 0, count)

    def _encode_to_scipy(self, x: Tensor) -> scipy.sparse.csr_array:
        return self.sae.encode(x).to_input_units().to_scipy()


def examine(
    sae: SAE,
    world: World,
    samples: int = 100_000,
    *,
    seed: int = 0,
    groups: Any = None,
    discover: bool = True,
) -> Examination:
    """Encode a test split, and match the SAE's groups to the world's manifolds.

    Groups are matched on an independent selection split with half as many rows.

    Args:
        sae: The SAE to score.
        world: The ground truth.
        samples: The number of test rows.
        seed: The seed of both splits, and of discovery.
        groups: [width] integers that replace `sae.groups`. Discovery is then skipped.
        discover: Whether to also match the groups that discovery finds, without labels, in
            2·`samples` training rows.

    Returns:
        An object that computes scores and persistence diagrams.
    """
    _validate_arguments(sae, world, samples)
    world = world.to(torch.device("cpu"))
    own_labels = sae.grouping(groups).numpy()
    test = encode_split(sae, world, samples, seed, "test")
    if not world.manifolds:
        return Examination(sae, world, test, [], [], [], seed)
    decoder = sae.W_dec.detach().cpu().double().numpy()
    selection = encode_split(sae, world, -(-samples // 2), seed, "selection")

    def match_groups(labels: np.ndarray, is_greedy: bool = False) -> MatchedGroups:
        names, group_ids = np.unique(labels, return_inverse=True)
        matcher = Matcher(decoder, group_ids, selection)
        indices = range(len(test.manifolds))
        matches = (
            map(matcher.find_best_grouping, indices) if is_greedy else matcher.match_own_groups()
        )
        matched = []
        for index, match in enumerate(matches):
            latents = np.flatnonzero(np.isin(group_ids, match.groups))
            group = GroupReconstruction.from_split(test, index, decoder, latents)
            matched.append((match._replace(groups=names[match.groups].tolist()), group))
        return matched

    own, best = match_groups(own_labels), match_groups(own_labels, is_greedy=True)
    training = world.get_split("training")
    row_count = training.distinct(_DISCOVERY_ROWS_PER_TEST_ROW * samples)
    discovered: MatchedGroups | NotApplicable
    if not discover:
        discovered = NotApplicable("discovery was switched off")
    elif groups is not None:
        discovered = NotApplicable("groups were given, so discovery was skipped")
    elif row_count < MIN_ROWS:
        discovered = NotApplicable(f"discovery needs {MIN_ROWS} rows, but has {row_count}")
    else:
        discovered = match_groups(discover_groups(sae, training, row_count, seed=seed).numpy())
    return Examination(sae, world, test, own, best, discovered, seed)


def _validate_arguments(sae: SAE, source: Source, samples: int) -> None:
    sae.check_width(source.d)
    if samples < 1:
        raise UserError(f"samples must be at least 1, not {samples}")


def _describe_leakage(sae: SAE, world: World) -> list[str]:
    """Return a warning if `sae` was trained on the background of a planted world's test rows."""
    if not isinstance(world, PlantedWorld) or METADATA_KEY not in sae.metadata:
        return []
    fraction = select_scoring_rows(sae.metadata, world.background.splits["test"]).training_fraction
    if (fraction or 0) < _MIN_LEAKED_FRACTION:
        return []
    return [
        f"These figures are partly in-sample: the SAE was trained on stored rows that include "
        f"about {fraction:.0%} of the test rows' background. Train on the planted world, or on "
        "other rows, to hold them out."
    ]


def _assemble_scores(
    sae: SAE,
    totals: RunningTotals,
    features: dict[str, Any],
    manifolds: list[dict[str, Any]],
    absence_reason: str,
) -> Scores:
    standard = attach_reasons(compute_label_free_scores(totals) | features)
    scored = [entry for entry in manifolds if entry["recovery"] is not None]
    absent = NotApplicable("no manifold fired often enough" if manifolds else absence_reason)
    warnings = describe_progress(sae)
    if len(scored) < len(manifolds):
        warnings.append(
            f"{len(manifolds) - len(scored)} of {len(manifolds)} manifolds fired too rarely to "
            "score and are left out of the summary; use more samples, or a larger background"
        )
    # The oracle of a planted world omits the background, and the null model is untrained.
    is_control = isinstance(sae, LeastSquares) or sae.metadata.get("samples") == 0
    if (standard["fvu"] or 0) > 1 and not is_control:
        warnings.append(
            f"FVU is {standard['fvu']:.3g}, worse than predicting the mean: was the SAE trained "
            "on another layer, model or world?"
        )
    return Scores(
        totals.row_count,
        standard,
        manifolds,
        attach_reasons(_build_summary(scored, absent)),
        warnings,
        training_progress=get_progress(sae),
    )


def _build_summary(scored: list[dict[str, Any]], absent: NotApplicable) -> dict[str, Any]:
    """Average the manifolds' scores under each grouping, and add the label-free figures."""
    summary = _average_scores(scored, absent)
    for key in ("discovered", "best_grouping"):
        entries, reason = [entry[key] for entry in scored], absent
        if None in entries:
            entries, reason = [], NotApplicable(scored[0]["not_applicable"][key])
        summary |= {f"{name}_{key}": v for name, v in _average_scores(entries, reason).items()}
    # The maximum is over the two means: a choice for each manifold would use the labels.
    for name in ("recovery", "isolation"):
        discovered = summary[f"{name}_discovered"]
        is_skipped = isinstance(discovered, NotApplicable)
        summary[f"{name}_label_free"] = discovered if is_skipped else max(summary[name], discovered)
    return summary


def _average_scores(entries: list[dict[str, Any]], absent: NotApplicable) -> dict[str, Any]:
    """Average each score, clamped below at 0, over the manifolds to which it applies."""
    columns = {n: [max(0, e[n]) for e in entries if e[n] is not None] for n in _SUMMARY_SCORES}
    columns["detection_rate"] = [entry["recovery"] > _DETECTION_THRESHOLD for entry in entries]
    columns["latents_per_manifold"] = [entry["latents"] for entry in entries]

    def join_reasons(name: str) -> NotApplicable:
        reasons = dict.fromkeys(entry["not_applicable"][name] for entry in entries)
        return NotApplicable("; ".join(reasons)) if reasons else absent

    return {name: fmean(col) if col else join_reasons(name) for name, col in columns.items()}
