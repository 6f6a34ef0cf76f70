"""Labels and one-line descriptions of the reported scores. docs/scores.md defines them."""

from typing import Literal, NamedTuple


class Score(NamedTuple):
    key: str
    label: str
    meaning: str
    better: Literal["higher", "lower"] | None = "higher"
    """The preferred direction. If it is "higher", the maximum is 1."""
    digits: int = 3


RECOVERY = Score(
    "recovery", "Recovery", "The least of detection, isolation and coordinates: the headline."
)
ISOLATION = Score(
    "isolation", "Isolation", "The latents decode to this manifold and to nothing else."
)
PER_MANIFOLD = (
    RECOVERY,
    Score(
        "detection", "Detection", "The latents fire when the manifold is present, and only then."
    ),
    ISOLATION,
    Score("coordinates", "Coordinates", "The decoded point is at the right place on the manifold."),
    Score("r2", "R²", "Variance of the manifold explained, counting only rows where it is on."),
)
SHAPE = (
    Score("alignment", "Alignment", "Decoded distances rank as the true geodesic distances do."),
    Score("topology", "Topology", "The decoded cloud has the true loops and voids."),
    Score("curvature", "Curvature", "The decoded cloud bends as much as the manifold does."),
    Score("circularity", "Circularity", "Circles come out round."),
    Score("sphericity", "Sphericity", "Spheres come out round."),
    Score("point_matthews", "Point Matthews", "The points of discrete manifolds are told apart."),
    Score(
        "gain_contrast",
        "Gain contrast",
        "1 if it follows nudges only along the manifold; 0 if it models the whole subspace.",
        None,
    ),
)
REGIME = Score(
    "regime",
    "Regime",
    "Spanned: a few broad latents. Tiled: narrow ones, few at a time. Diluted: many at once.",
    None,
)
LATENTS = Score("latents", "Latents", "The number of latents matched to a manifold.", None, 0)
OVER_MANIFOLDS = (
    Score("detection_rate", "Detection rate", "The share of manifolds with recovery above 0.5."),
    LATENTS._replace(key="latents_per_manifold", digits=1),
)
SCALAR_FEATURES = (
    Score("feature_f1", "Feature F1", "How well one latent detects each true scalar feature."),
    Score("f1", "Latent F1", "How well each latent detects its nearest true scalar feature."),
    Score("mcc", "MCC", "Mean |cosine| of decoder rows with true directions, matched one to one."),
    Score(
        "uniqueness", "Uniqueness", "The share of latents that do not duplicate another's feature."
    ),
)
RECONSTRUCTION = (
    Score(
        "explained_variance", "Explained variance", "Of the whole input, about its mean: 1 − FVU."
    ),
    Score("l0", "L0", "Non-zero code entries per sample.", None, 1),
    Score("dead_fraction", "Dead latents", "The share of latents that never fired.", "lower"),
    Score("shrinkage", "Shrinkage", "The output's norm over the input's; 1 is unbiased.", None),
)
LANGUAGE = (
    Score("clean_loss", "Clean loss", "Of the next token, in nats, with the model as it is.", None),
    Score("spliced_loss", "Spliced loss", "With the reconstruction for the layer.", "lower"),
    Score("zero_loss", "Zero-ablated loss", "With zeros for the layer.", None),
    Score("loss_recovered", "Loss recovered", "From 0, the zero-ablated loss, to 1, the clean."),
    Score("kl", "KL", "From the clean predictions to the spliced ones, in nats.", "lower"),
)
LABEL_FREE = (
    "Without labels",
    "The better of the own and the discovered groups, for each SAE: what a user gets.",
)
GROUPINGS = {
    "own": ("Own group", "One of the SAE's own groups per manifold."),
    "discovered": (
        "Discovered group",
        "One group per manifold, after discovery links the latents.",
    ),
    "best": ("Best grouping", "Latents gathered with the true labels: what the SAE holds at best."),
}
CURVES = {"fvu": "Unexplained variance (FVU)", "l0": "L0", "dead_fraction": "Dead latents"}
MEASURES = (
    Score("kind", "Shape", ""),
    Score("latents", "Latents", "", digits=0),
    Score("rate", "Rate", "The share of rows on which the group is on."),
    Score("points", "Points", "Separate clusters, if the shape is discrete.", digits=0),
    Score("span", "Span", "The dimension of the subspace that holds it.", digits=0),
    Score("intrinsic_dim", "Dimension", "Its number of free coordinates.", digits=0),
    Score("betti", "Betti", "Its pieces, loops and voids."),
    Score("separability", "Separability", "In bits; high if it cannot be split in two.", digits=2),
    Score("mixture_index", "Mixture", "Low if it is no mixture of simpler features.", digits=2),
    Score("order", "Order", "How far its directions are from forming a tree.", digits=2),
    Score("order_null", "Null", "The order of a parent's random, exclusive children.", digits=2),
    Score("shape_gain", "Gain", "Of the best shape over a Gaussian, in nats a row.", digits=2),
)
