"""The SAELens storage format for architectures that SAELens has no class for.

SAELens casts every tensor that it loads to one floating-point dtype, so tensors of other dtypes are
stored as bytes, which that cast preserves.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manifold_sae.core.tensors import read_tensors
from manifold_sae.saes import SAE, SAESpec
from manifold_sae.saes.base import load_weights

ARCHITECTURE = "manifold_sae"


def pack_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert each tensor of `state` that is not float32 to bytes."""
    return {
        name: tensor if tensor.dtype == torch.float32 else _view_as_bytes(tensor)
        for name, tensor in state.items()
    }


def unpack_state(packed: Mapping[str, Tensor], template: SAE) -> dict[str, Tensor]:
    """Invert `pack_state`, using the dtypes of the tensors of `template`."""
    state = dict(packed)
    for name, reference in template.state_dict().items():
        if reference.dtype != torch.float32 and name in state:
            state[name] = state[name].to(torch.uint8).view(reference.dtype)[..., 0]
    return state


def _view_as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.flatten().contiguous().view(torch.uint8)
    return flat.reshape(*tensor.shape, tensor.element_size())


def read_generic_sae(config: dict[str, Any], weights: Path) -> SAE:
    sae = SAESpec.parse(config.get("spec", {}), weights.parent).build()
    return load_weights(sae, unpack_state(read_tensors(weights), sae), weights.parent, "its config")
