"""Loading and validation of a causal model's checkpoint and tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor, nn

from manifold_sae.core.errors import UserError
from manifold_sae.core.extras import format_error_line, import_optional
from manifold_sae.core.tensors import hash_tensors
from manifold_sae.sources.mapped_pages import create_page_releaser
from manifold_sae.sources.model_names import resolve_model_name

_MAX_LISTED_WEIGHTS = 3
_FINGERPRINT_SIZE = 256
_CHECKSUM_CHUNK_SIZE = 2**18
_MAX_RESIDENT_BYTES = 2**26  # the pages of a smaller checkpoint stay mapped


def load_network(name: str, **options: Any) -> Any:
    """Memory-map a causal model's checkpoint, passing `options` to `from_pretrained`.

    The modules are built for float32, but each weight has its stored dtype, so no value is copied
    or rounded. `place_network` makes the result runnable.

    Raises:
        UserError: If a weight is missing or has the wrong shape. Transformers would initialize it
            randomly.
    """
    # `dtype="auto"` would round the float32 tensors of a mixed checkpoint, and change its hashes.
    # No public option disables the cast, but a dtype plan of None for every weight does.
    with (
        _translate_load_errors(name) as transformers,
        patch.object(transformers.PreTrainedModel, "_get_dtype_plan", return_value={"*": None}),
    ):
        network, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
            resolve_model_name(name),
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    mismatched_names = [entry[0] for entry in loading_info["mismatched_keys"]]
    if names := sorted([*loading_info["missing_keys"], *mismatched_names]):
        raise UserError(
            f"the checkpoint of {name} is incomplete: {len(names)} of the weights of "
            f"{type(network).__name__} are missing or have another shape, such as "
            f"{', '.join(names[:_MAX_LISTED_WEIGHTS])}"
        )
    return network.eval().requires_grad_(False)


def load_tokenizer(name: str) -> Any:
    """Load a tokenizer that has a vocabulary and reports character offsets."""
    with _translate_load_errors(name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            resolve_model_name(name), trust_remote_code=False
        )
    if not tokenizer.is_fast:
        raise UserError(f"model='{name}' has no fast tokenizer, which character offsets require")
    # Without its files, Transformers builds a tokenizer that has only special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise UserError(f"the checkpoint of {name} is incomplete: it has no tokenizer vocabulary")
    return tokenizer


def iterate_parameters(network: Any) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the named parameters, and release the checkpoint's resident pages after each."""
    parameters = list(network.parameters())
    is_large = sum(parameter.nbytes for parameter in parameters) > _MAX_RESIDENT_BYTES
    release_pages = create_page_releaser(parameters) if is_large else lambda: None
    for item in network.named_parameters():
        yield item
        release_pages()


def fingerprint_weights(network: Any) -> str:
    """Hash the last values of every parameter, to distinguish two models with the same name."""
    weights = (w.flatten()[-_FINGERPRINT_SIZE:].clone() for _, w in iterate_parameters(network))
    return hash_tensors({str(i): _convert_for_hashing(w) for i, w in enumerate(weights)})


def compute_weights_checksum(network: Any) -> str:
    """Hash every value of the parameters."""
    checksum = xxhash.xxh3_128()
    for _, parameter in iterate_parameters(network):
        for chunk in parameter.flatten().split(_CHECKSUM_CHUNK_SIZE):
            checksum.update(_convert_for_hashing(chunk).numpy())
    return checksum.hexdigest()


def _convert_for_hashing(values: Tensor) -> Tensor:
    """Convert to float32 on the CPU, so that a hash does not depend on the stored dtype."""
    return (values.float() if values.is_floating_point() else values).detach().cpu().contiguous()


@contextmanager
def _translate_load_errors(name: str) -> Iterator[Any]:
    """Yield `transformers` with progress bars disabled, and raise load errors as `UserError`."""
    transformers = import_optional("transformers")
    had_progress_bar = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(
            f"cannot load the causal model '{name}': {format_error_line(error)}"
        ) from None
    finally:
        if had_progress_bar:
            transformers.logging.enable_progress_bar()
