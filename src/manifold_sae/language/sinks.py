"""The norm threshold above which a position of the residual stream is an attention sink.

The threshold comes from a fixed text, not from the corpus. Whether a position is a sink then
depends only on its own window: not on corpus size, batching, or where a run was interrupted.
"""

from torch import Tensor

from manifold_sae.sources.outliers import NormLimit, compute_distances, compute_norm_limit

REFERENCE_TEXT = (
    "When the ferry reached the island on Tuesday, 14 March, most of its 230 passengers were "
    'still asleep. "We should have left an hour earlier," the captain said, but nobody answered '
    "her. Prices in the harbour shops had risen by 3.5% since 2019, and a loaf of bread now cost "
    "$4.20.\n\nA prime number has exactly two divisors. To test one, write:\n"
    "    return all(n % k for k in range(2, n))\n"
    "Why does this take so long? Il pleut depuis ce matin, et les enfants jouent dans la cuisine."
)

# Early layers of SmolLM2 put some ordinary tokens at over 15 times the median distance, too
# rarely for a short text to show. In its middle layers, sinks lie beyond 100 times.
_MIN_DISTANCE_RATIO = 20.0
_MIN_CENTER_NORM_RATIO = 4.0  # applies if the tokenizer maps the whole text to one token


def compute_sink_limit(x: Tensor) -> NormLimit:
    """Compute the threshold from the activations `x`, [n, d], on `REFERENCE_TEXT`.

    `x` must exclude position 0.
    """
    center, limit = compute_norm_limit(x)
    median_distance = float(compute_distances(x, center).median())
    min_limit = max(
        _MIN_DISTANCE_RATIO * median_distance, _MIN_CENTER_NORM_RATIO * float(center.norm())
    )
    return NormLimit(center, max(limit, min_limit))
