"""An adapter that makes another library's SAE object scorable."""

from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.seeds import create_generator
from manifold_sae.core.serialization import to_jsonable
from manifold_sae.interop.saelens import has_centered_inputs
from manifold_sae.ops import Codes
from manifold_sae.saes import SAE, SAESpec
from manifold_sae.saes.checks import check_external_sae

_VALUE_CHUNK_SIZE = 2**22
_PROBE_VALUE = 256.0  # large, so that subtracting the decoded bias loses little precision
_NOT_AFFINE_MESSAGE = (
    "its decode is not one fixed affine map of the codes; "
    "if it is a SAELens SAE that normalizes each row, save it and use load_sae"
)


class Adapted(SAE):
    """An external object's encoder, followed by a copy of its decoder."""

    arch = "adapted"
    trainable = False
    compute_dtype: torch.dtype
    """The dtype in which the external object encodes."""
    _encode: Any

    def code_rows(self, x: Tensor) -> Codes:
        if not len(x):  # the external encoder may reject an empty batch
            return Codes.from_dense(x.new_zeros(0, self.width))
        shift = x.mean(1) if has_centered_inputs(self.metadata) else None
        # The external parameters may require grad, which must not unfreeze this SAE.
        needs_graph = x.requires_grad or self.W_dec.requires_grad
        with torch.set_grad_enabled(needs_graph and torch.is_grad_enabled()):
            dense = self._encode(x if shift is None else x - shift[:, None]).to(x)
            return replace(Codes.from_dense(dense), shift=shift)

    def state_dict(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError("an adapted SAE cannot be saved or exported; use its own library for that")


@torch.no_grad()
def adapt(live: Any, groups: Any = None) -> SAE:
    """Wrap another library's SAE object, so that it can be scored.

    Args:
        live: An object with `encode` ([n, d] to [n, width] tensors), `decode` (the reverse) and
            `W_dec` ([width, d]).
        groups: [width] integer group of each latent. The default is the blocks of a SAELens block
            SAE, and otherwise one group for each latent.

    Returns:
        An SAE that calls `live.encode`. It cannot be trained or saved.
    """
    prefix = f"cannot adapt a {type(live).__name__}"
    if missing := [name for name in ("encode", "decode", "W_dec") if not hasattr(live, name)]:
        raise UserError(f"{prefix}: it has no {', '.join(missing)}")
    decoder, (width, d) = live.W_dec, live.W_dec.shape

    def encode(x: Tensor) -> Tensor:
        codes = live.encode(x.to(decoder))
        if not isinstance(codes, Tensor) or codes.shape != (len(x), width):
            raise UserError(f"{prefix}: encode must give [n, {width}]")
        return codes.to_dense()

    sae = Adapted(SAESpec(arch=Adapted.arch, d_in=d, width=width)).to(decoder.device)
    sae._encode, sae.compute_dtype = encode, decoder.dtype
    metadata: Any = getattr(getattr(live, "cfg", None), "metadata", None)  # SAELens's location
    sae.metadata = to_jsonable(dict(metadata.items())) if hasattr(metadata, "items") else {}
    generator = create_generator(0, "adapt")
    codes = encode(torch.randn(8, d, generator=generator))
    codes = codes + torch.rand(8, width, generator=generator).to(codes)
    expected = live.decode(codes).float()
    try:
        _copy_decoder(live, sae)
    except AttributeError as error:  # from SAELens, if a normalizing decode has no preceding encode
        raise UserError(f"{prefix}: {_NOT_AFFINE_MESSAGE}") from error
    tolerance = max(1e-3, 4 * torch.finfo(decoder.dtype).eps)
    if (sae.decode(codes) - expected).norm() > tolerance * expected.norm():
        raise UserError(f"{prefix}: {_NOT_AFFINE_MESSAGE}")
    block_ids = getattr(live, "latent_block_ids", None)
    sae.groups.copy_(sae.grouping(block_ids if groups is None else groups))
    check_external_sae(sae.requires_grad_(False).eval())
    return sae


def _copy_decoder(live: Any, sae: SAE) -> None:
    """Copy the decoder by calling `decode`, since some classes rescale `W_dec` as they decode."""
    sae.b_dec.copy_(live.decode(live.W_dec.new_zeros(1, sae.width))[0])
    for latents in torch.arange(sae.width).split(max(1, _VALUE_CHUNK_SIZE // sae.width)):
        codes = live.W_dec.new_zeros(len(latents), sae.width)
        codes[torch.arange(len(latents)), latents] = _PROBE_VALUE
        sae.W_dec[latents] = (live.decode(codes).float() - sae.b_dec) / _PROBE_VALUE
