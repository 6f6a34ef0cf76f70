"""The oracle SAE: the true dictionary, with the best known label-free encoder."""

import torch
from torch import Tensor

from manifold_sae.saes import SAE, SAESpec
from manifold_sae.saes.whitened_dictionary import WhitenedDictionary
from manifold_sae.worlds.directions import compute_node_ids
from manifold_sae.worlds.spec import WorldSpec

_PURSUIT_ROUNDS = 6
_MIN_MAGNITUDE_FRACTION = 0.1
_NOISE_MARGIN = 5.0


@torch.no_grad()
def build_oracle_sae(
    spec: WorldSpec,
    dictionary: Tensor,
    bias: Tensor,
    means: Tensor,
    l0: float,
    whitening: Tensor | None = None,
) -> SAE:
    """Build an SAE whose groups fire above both the noise and 10% of their mean magnitude.

    Args:
        spec: The world's spec.
        dictionary: The true directions, [width, d].
        bias: The true bias, [d].
        means: The mean magnitude of each node, [nodes].
        l0: The true mean number of non-zero code entries per row.
        whitening: For a world with a `spectrum`, the inverse of its matrix, [d, d].

    Returns:
        A frozen SAE on the device of `dictionary`.
    """
    width, d = dictionary.shape
    options = {"rounds": _PURSUIT_ROUNDS}
    l0 = min(max(l0, 1), width)
    sae = SAESpec(arch="dictionary", d_in=d, width=width, l0=l0, options=options).build()
    groups = compute_node_ids(spec)
    sizes = torch.bincount(groups)[groups]
    noise = spec.noise * (sizes.sqrt() + _NOISE_MARGIN)
    state = {
        "W_dec": dictionary if whitening is None else dictionary @ whitening,
        "groups": groups,
        "signed": groups >= spec.scalars.count,
        "threshold": torch.maximum(noise, _MIN_MAGNITUDE_FRACTION * means.cpu()[groups]),
    }
    if whitening is not None:
        sae = sae.spec.replace(arch=WhitenedDictionary.arch).build()
        state = {f"pursuit.{name}": tensor for name, tensor in state.items()}
        state |= {"W_dec": dictionary, "groups": groups, "whitening": whitening}
    sae.load_state_dict(sae.state_dict() | state | {"b_dec": bias})
    return sae.to(dictionary.device).requires_grad_(False).eval()
