"""The optimizer of an SAE. It also applies structural edits, to keep its state consistent."""

import torch
from torch import Tensor

from manifold_sae.ops.adam import AdamState, apply_adam_step
from manifold_sae.ops.layers import defer_gradients
from manifold_sae.ops.select import Reduce, reduce_identity
from manifold_sae.saes import SAE, Edit

_BETAS = (0.9, 0.99)


class RowwiseAdam:
    """Adam with one second moment per row. Decoder rows keep unit norm; `b_dec` is one row."""

    def __init__(self, sae: SAE) -> None:
        self.sae = sae
        self.parameters = {name: p for name, p in sae.named_parameters() if p.requires_grad}
        self.states = {
            name: AdamState.create_zeros(_view_as_rows(name, p.detach()))
            for name, p in self.parameters.items()
        }

    def step(self, loss: Tensor, lr: float | Tensor, reduce: Reduce) -> None:
        """Backpropagate `loss`, average the gradients with `reduce`, and update the weights."""
        # All-reduce needs dense gradients.
        lazy = [p for p in self.parameters.values() if p.ndim == 2 and reduce is reduce_identity]
        with defer_gradients(lazy) as deferred:
            loss.backward()
        for name, parameter in self.parameters.items():
            dense, parameter.grad = parameter.grad, None
            terms = deferred.get(parameter, [])
            sparse = terms[0] if terms else None
            for other in terms[1:]:
                dense = other.to_dense() if dense is None else dense + other.to_dense()
            if dense is not None:
                dense = reduce(_view_as_rows(name, dense))
            elif sparse is None:
                continue
            rows = _view_as_rows(name, parameter.detach())
            has_unit_rows = name == self.sae.unit_norm_parameter
            apply_adam_step(rows, self.states[name], dense, sparse, lr, _BETAS, has_unit_rows)

    @torch.no_grad()
    def apply_edit(self, edit: Edit) -> None:
        """Write the rows and buffers of `edit` into the SAE, and reset those rows' state."""
        for name, rows in edit.rows.items():
            getattr(self.sae, name)[edit.latents] = rows
            for moment in self.states.get(name, ()):
                moment[edit.latents] = 0
        for name, value in edit.buffers.items():
            getattr(self.sae, name).copy_(value)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state tensors by name, without copying them."""
        return {
            f"{name}.{field}": tensor
            for name, state in self.states.items()
            for field, tensor in state._asdict().items()
        }


def _view_as_rows(name: str, tensor: Tensor) -> Tensor:
    return tensor.reshape(1 if name == "b_dec" or not tensor.ndim else len(tensor), -1)
