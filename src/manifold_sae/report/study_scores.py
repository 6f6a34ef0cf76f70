"""Labels and descriptions of the scores in a study's report."""

from manifold_sae.report import glossary
from manifold_sae.report.glossary import Score

_STUDY_SCORES = (
    Score(
        "recovery_label_free", "Label-free", "Recovery, by the better of own and discovered groups."
    ),
    Score("isolation_label_free", "Isolation: label-free", "With own or discovered groups."),
    Score("recovery_discovered", "Discovered", "Recovery, with the groups that discovery finds."),
    Score("isolation_discovered", "Isolation: discovered", "With the groups that discovery finds."),
    Score("recovery_oracle", "Oracle", "Recovery with the true frame: the limit of detection."),
    Score("recovery_best_grouping", "Best grouping", "Recovery, with latents grouped by labels."),
    Score("measured_l0", "Measured L0", "Non-zero code entries per test row.", None, 1),
    Score("fvu", "FVU", "The share of the input's variance that is unexplained.", "lower"),
    Score("features_found", "Features found", "With a live latent of their own.", None, 0),
    Score("scalars_found", "Scalars found", "With a live latent at |cosine| ≥ 0.9.", None, 0),
    Score("manifolds_found", "Manifolds found", "With a live latent of their own.", None, 1),
    Score("latents_in_span", "Latents per manifold", "Live latents within its span.", None, 1),
    Score("latents_per_manifold", "Latents in a group", "Those matched to a manifold.", None, 1),
    Score("latents_per_scalar", "Latents per scalar", "Above 1, features are split.", None, 2),
    Score("absorption", "Absorption", "Parents' firings that only other latents carry.", "lower"),
    Score("frequent_f1", "F1, frequent scalars", "The quarter that fires most."),
    Score("rare_f1", "F1, rare scalars", "The quarter that fires least."),
    Score("shared_firings", "Shared firings", "By latents that the other run has too."),
    Score("shared_sizes", "Shared group sizes", "1 if both have groups of the same sizes."),
    Score("grouped_share", "Grouped", "Latents in the SAE's groups, or linked by discovery."),
    Score("group_size", "Group size", "The mean over those groups.", None, 1),
    Score("alike_share", "Alike", "Latents whose cosine with another is above chance."),
    Score("opposite_share", "Opposite", "Latents whose cosine with another is below chance."),
    Score("nested_share", "Nested", "Latents that fire only with a commoner one."),
    Score("overlap", "Overlap", "The largest |cosine| with another latent, over chance.", None, 2),
    Score("rate_spread", "Spread of rates", "The standard deviation of log₁₀ rate.", None, 2),
    Score("value_spread", "Spread of values", "A latent's deviation over its mean.", None, 2),
    Score("named_rightly", "Named rightly", "Held-out runs whose world was told.", "higher", 2),
    Score("distance", "Distance", "In units of the spread over the worlds.", None, 2),
    Score("beta", "β", "A lone manifold's loss falls as latents^−β.", None, 2),
    Score("predicted_exponent", "Predicted exponent", "min(1, (1 + β) / (1 + α)).", None, 2),
)
_GLOSSARY_SCORES = (
    *glossary.PER_MANIFOLD,
    *glossary.SHAPE,
    glossary.LATENTS,
    *glossary.SCALAR_FEATURES,
    *glossary.RECONSTRUCTION,
)
_SCORES = {score.key: score for score in (*_GLOSSARY_SCORES, *_STUDY_SCORES)}
_SUFFIX_LABELS = {
    "_exponent": "exponent",
    "_halfway": "halfway",
    "_best_grouping": "best grouping",
    "_parent_seen": "parent seen",
    "_parent_hidden": "parent hidden",
}


def describe_score(key: str) -> Score:
    """Return the label and format of the score `key`, which may have a known suffix."""
    for suffix, label in _SUFFIX_LABELS.items():
        if key.endswith(suffix) and key not in _SCORES:
            return Score(
                key, f"{describe_score(key.removesuffix(suffix)).label}: {label}", "", None, 2
            )
    return _SCORES.get(key, Score(key, key, ""))
