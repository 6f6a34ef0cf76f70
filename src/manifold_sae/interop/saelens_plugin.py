"""A SAELens class for the generic export format, registered on import. Requires `sae-lens`."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from sae_lens import SAE, SAEConfig, register_sae_class
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.interop import generic
from manifold_sae.saes import SAESpec

_PREFIX = "inner."


@dataclass
class ManifoldSAEConfig(SAEConfig):
    spec: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def architecture(cls) -> str:
        return generic.ARCHITECTURE


class ManifoldSAE(SAE[ManifoldSAEConfig]):
    """A wrapper of an SAE of this package, `inner`."""

    def initialize_weights(self) -> None:
        if self.cfg.dtype != "float32":
            raise UserError(f"dtype={self.cfg.dtype} is unsupported: this SAE needs float32")
        self.inner = SAESpec.parse(self.cfg.spec).build()
        self._scale: Tensor | None = None
        self._shift: Tensor | None = None

    @property
    def W_dec(self) -> Tensor:
        return self.inner.W_dec

    @property
    def b_dec(self) -> Tensor:
        return self.inner.b_dec

    def encode(self, x: Tensor) -> Tensor:
        codes = self.inner.encode(self.hook_sae_input(self.reshape_fn_in(x)))
        # As in SAELens's own classes, each row's normalization is stored for the next `decode`.
        self._scale, self._shift = codes.scale, codes.shift
        return self.hook_sae_acts_post(codes.to_dense())

    def decode(self, feature_acts: Tensor) -> Tensor:
        out = self.hook_sae_recons(feature_acts @ self.W_dec + self.b_dec)
        if self._scale is not None:
            out = out * self._scale.reshape(*out.shape[:-1], 1)
        if self._shift is not None:
            out = out + self._shift.reshape(*out.shape[:-1], 1)
        return self.reshape_fn_out(out, self.d_head)

    def process_state_dict_for_loading(self, state_dict: dict[str, Tensor]) -> None:
        state = generic.unpack_state(state_dict, self.inner)
        state_dict.clear()
        state_dict.update({_PREFIX + name: tensor for name, tensor in state.items()})

    def process_state_dict_for_saving(self, state_dict: dict[str, Tensor]) -> None:
        state_dict.clear()
        state_dict.update(generic.pack_state(self.inner.state_dict()))

    def _reject_folding(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("SAELens's fold methods would change this SAE's encoder")

    fold_W_dec_norm = fold_and_get_W_dec_norm = _reject_folding
    fold_activation_norm_scaling_factor = fold_activation_whitening = _reject_folding


register_sae_class(generic.ARCHITECTURE, ManifoldSAE, ManifoldSAEConfig)
