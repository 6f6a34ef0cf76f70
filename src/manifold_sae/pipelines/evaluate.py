"""The `evaluate` pipeline: input checks, scores, and the language model's losses."""

from dataclasses import replace
from typing import Any

from manifold_sae.core.files import PathLike
from manifold_sae.core.limits import to_count
from manifold_sae.evaluation import Scores, compute_scores
from manifold_sae.interop import load_sae
from manifold_sae.language.matching import check_activations
from manifold_sae.language.splicing import SPLICED_TOKENS, compute_spliced_loss
from manifold_sae.language.tokens import has_tokens
from manifold_sae.saes import SAE
from manifold_sae.saes.checks import QUICK_CHECK_ROWS, check_external_sae
from manifold_sae.sources.origin import Origin
from manifold_sae.worlds import open_source


def evaluate(
    sae: SAE | PathLike,
    world: Any,
    samples: int = 100_000,
    *,
    tokens: int = SPLICED_TOKENS,
    **options: Any,
) -> Scores:
    """Score an SAE on the test rows of a world or of stored activations.

    Args:
        sae: An SAE, or anything that `load_sae` accepts.
        world: A world, or stored activations of shape [n, d], which get only the label-free scores.
        samples: The number of test rows.
        tokens: The approximate number of tokens for the language model's losses, which apply to
            activations that `collect` wrote. 0 skips them.
        **options: `seed`; `groups`, integers of shape [width] that replace `sae.groups`;
            `geometry=False`, which skips the slow scores; and `discover=False`, which skips the
            scores of the discovered groups.

    Returns:
        The scores, with any warnings.
    """
    sae, source, samples = load_sae(sae), open_source(world), to_count(samples, "samples")
    warnings = check_activations(sae, Origin.from_record(source.origin))
    check_external_sae(sae, source.rows(0, 0, QUICK_CHECK_ROWS))
    scores = compute_scores(sae, source, samples, **options)
    scores = replace(scores, warnings=warnings + scores.warnings)
    if not has_tokens(source) or tokens <= 0:
        return scores
    losses = compute_spliced_loss(sae, source, min(tokens, samples), options.get("seed", 0))
    return replace(scores, language=losses)
