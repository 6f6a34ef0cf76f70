"""Scorecards: one SAE's scores on one source, saved with the arrays for its report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from manifold_sae.core.files import PathLike, lock_output_directory, read_document, write_document
from manifold_sae.core.spec import Spec
from manifold_sae.core.tensors import hash_tensors, write_tensors
from manifold_sae.evaluation import examine
from manifold_sae.language.matching import check_activations
from manifold_sae.language.splicing import SPLICED_TOKENS
from manifold_sae.pipelines.evaluate import evaluate
from manifold_sae.pipelines.views import build_decoder_map, build_manifold_views
from manifold_sae.saes import SAE
from manifold_sae.saes.fingerprint import fingerprint_sae
from manifold_sae.sources import Source
from manifold_sae.sources.migration import migrate_source_identity
from manifold_sae.sources.origin import Origin
from manifold_sae.worlds import World

SCORES_FILE = "scores.json"
VIEWS_FILE = "views.safetensors"


class Scoring(Spec):
    """The arguments of `evaluate`."""

    samples: PositiveInt = 100_000
    seed: int = 0
    geometry: bool = True
    tokens: NonNegativeInt = SPLICED_TOKENS
    discover: bool = Field(default=True, exclude_if=lambda discover: discover)
    """Whether to score the discovered groups. Identities and hashes omit the default."""


def write_scorecard(
    directory: Path, sae: SAE, source: Source, scoring: Scoring, groups: Tensor | None = None
) -> None:
    """Score `sae`, and write its scorecard. The scores file is written last and marks completion.

    Args:
        directory: The output directory, which the caller has locked.
        sae: The SAE to score.
        source: A world or stored activations.
        scoring: The arguments of `evaluate`.
        groups: Integers of shape [width] that replace `sae.groups`.
    """
    if isinstance(source, World):
        warnings = check_activations(sae, Origin.from_record(source.origin))
        examination = examine(
            sae,
            source,
            scoring.samples,
            seed=scoring.seed,
            groups=groups,
            discover=scoring.discover,
        )
        scores = examination.scores(scoring.geometry)
        scores = replace(scores, warnings=warnings + scores.warnings)
        views, description = build_manifold_views(examination, scores), source.describe()
        matched = [group.latents for each in examination.groupings.values() for _, group in each]
    else:
        scores, views = evaluate(sae, source, **scoring.to_dict()), {}
        description, matched = {"d": source.d}, []
    write_tensors(directory / VIEWS_FILE, views | build_decoder_map(sae, matched))
    scorecard = {
        "source": description,
        "spec": sae.spec.to_dict(),
        "trained_on": sae.metadata.get("samples"),
        "regrouped": groups is not None,
        "scores": scores.to_dict(),
    }
    write_document(directory / SCORES_FILE, "scores", scorecard)


def save_evaluation(
    out: PathLike, sae: SAE, source: Source, scoring: Scoring, groups: Tensor | None = None
) -> dict[str, Any]:
    """Score `sae` into its own directory, or reuse the scores that are stored there.

    Args:
        out: The output directory.
        sae: The SAE to score.
        source: A world or stored activations.
        scoring: The arguments of `evaluate`.
        groups: Integers of shape [width] that replace `sae.groups`.

    Returns:
        The scorecard, as `read_scorecard` returns it.
    """
    identity = {
        "sae": hash_tensors(sae.state_dict()),
        "sae_fingerprint": fingerprint_sae(sae),
        "groups": None if groups is None else hash_tensors({"groups": groups}),
        "source": source.identity(),
        "scoring": scoring.to_dict(),
    }

    def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
        """Add the fingerprint to an earlier record, unless its scores have another spec."""
        directory = Path(out).expanduser()
        is_scored = (directory / SCORES_FILE).exists()
        if not is_scored or read_scorecard(directory)["spec"] == sae.spec.to_dict():
            record.setdefault("sae_fingerprint", identity["sae_fingerprint"])
        return migrate_source_identity(record, source)

    with lock_output_directory(
        out, "evaluation", identity, migrate_record=migrate_record
    ) as directory:
        if needs_scoring(directory, scoring):
            write_scorecard(directory, sae, source, scoring, groups)
        return read_scorecard(directory)


def needs_scoring(directory: Path, scoring: Scoring) -> bool:
    """Test whether `directory` has no scorecard, or one that lacks the discovered scores."""
    if not (directory / SCORES_FILE).exists():
        return True
    return lacks_discovered_scores(read_scorecard(directory)["scores"], scoring)


def lacks_discovered_scores(scores: dict[str, Any], scoring: Scoring) -> bool:
    """Test whether stored `scores` predate the discovered scores that `scoring` requests."""
    return scoring.discover and any("discovered" not in entry for entry in scores["manifolds"])


def read_scorecard(directory: Path) -> dict[str, Any]:
    """Read a stored scorecard.

    Args:
        directory: A directory that `write_scorecard` wrote.

    Returns:
        A dictionary with the keys `source`, `spec`, `trained_on`, `regrouped` and `scores`.
    """
    return read_document(directory / SCORES_FILE, "scores")
