"""Loading of `saelens://RELEASE/ID` through SAELens's own registry and loaders."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from safetensors import SafetensorError

from manifold_sae.core.errors import UserError, format_names, match_name
from manifold_sae.core.extras import format_error_line, import_optional
from manifold_sae.core.limits import require_shallow
from manifold_sae.core.resources import require_memory
from manifold_sae.core.serialization import to_jsonable
from manifold_sae.core.tensors import read_pickled
from manifold_sae.interop import saelens
from manifold_sae.interop.weights import WeightReader
from manifold_sae.saes import SAE

# One slash is enough, because pathlib turns two into one.
URL_PREFIX = "saelens:/"

# The loaders of these architectures have the architecture's name.
_UNSUPPORTED_LOADERS = ("temporal", "befond")
_LOADER_ERRORS = (
    *(OSError, ValueError, RuntimeError, LookupError, TypeError, EOFError),
    *(SafetensorError, zipfile.BadZipFile),
)


def load_pretrained_sae(url: str) -> SAE:
    """Download an SAE of SAELens's registry, and convert it to an `Imported` SAE.

    Args:
        url: `saelens://RELEASE/ID`. The ID may contain slashes.

    Returns:
        The SAE, whose metadata has SAELens's keys and `saelens_url`.
    """
    release, sae_id = _resolve_url(url)
    url = f"saelens://{release.release}/{sae_id}"
    if architecture := find_unsupported_architecture(release):
        saelens.require_supported_architecture(architecture, url)
    reference, metadata = _load_with_saelens(release.release, sae_id, url)
    require_shallow(metadata, url)
    metadata = to_jsonable(metadata) | {"saelens_url": url}
    # The dictionary_learning loader removes the owner from the model's name.
    if metadata.get("model_name") in (None, release.model.rpartition("/")[2]):
        metadata["model_name"] = release.model
    config = reference.cfg.to_dict() | {"metadata": metadata}
    return saelens.convert_saelens(config, WeightReader(reference.state_dict(), url))


def get_releases() -> dict[str, Any]:
    """Return the installed SAELens's `PretrainedSAELookup` for each release name."""
    module = import_optional("sae_lens.loading.pretrained_saes_directory", "saelens")
    return module.get_pretrained_saes_directory()


def find_unsupported_architecture(release: Any) -> str | None:
    """Return the architecture of `release` if the registry alone shows that it is unsupported."""
    if "transcoder" in f"{release.release} {release.conversion_func}":
        return "transcoder"
    return release.conversion_func if release.conversion_func in _UNSUPPORTED_LOADERS else None


def _resolve_url(url: str) -> tuple[Any, str]:
    """Return the registry's release and the SAE ID that `url` names."""
    name, _, sae_id = url.removeprefix(URL_PREFIX).strip("/").partition("/")
    if not name:
        raise UserError(f"{url} should have the form saelens://RELEASE/ID")
    releases = get_releases()
    release = releases[match_name("SAELens release", name, releases)]
    if not sae_id:
        sae_ids = format_names(list(release.saes_map))
        raise UserError(f"{url} has no SAE ID; append one of: {sae_ids}")
    return release, match_name(f"SAE ID of {release.release}:", sae_id, release.saes_map)


def _load_with_saelens(release_name: str, sae_id: str, url: str) -> tuple[Any, dict[str, Any]]:
    """Return SAELens's SAE and its stored metadata. The config is checked before the weights."""
    from sae_lens import SAE as SAELensSAE
    from sae_lens.loading import pretrained_sae_loaders as loaders

    with _translate_loader_errors(url), _restrict_unpickling(loaders), warnings.catch_warnings():
        # This warning is about loading a TransformerLens model. The metadata keeps the arguments.
        warnings.filterwarnings("ignore", r"\s*This SAE has non-empty model_from_pretrained_kwargs")
        config = loaders.load_sae_config_from_huggingface(release_name, sae_id)
        saelens.require_supported_architecture(config["architecture"], url)
        # Two float32 matrices. SAELens's copy of them may be a file mapping.
        require_memory(8 * config["d_in"] * config["d_sae"], f"loading {url}")
        reference, config, _ = SAELensSAE.from_pretrained_with_cfg_and_sparsity(
            release_name, sae_id
        )
    return reference, config.get("metadata", {})


@contextmanager
def _restrict_unpickling(loaders: Any) -> Iterator[None]:
    """Replace `torch.load` with `read_pickled` in the module `loaders` only.

    SAELens does not pass `weights_only`, so TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 would let a file run
    code, and it accepts the format from before PyTorch 1.6.
    """
    attributes = vars(torch) | {"load": lambda path, **_: read_pickled(Path(path))}
    with patch.object(loaders, "torch", SimpleNamespace(**attributes)):
        yield


@contextmanager
def _translate_loader_errors(url: str) -> Iterator[None]:
    """Convert the exceptions of a failed download or of an invalid file to `UserError`."""
    try:
        yield
    except UserError:
        raise
    except _LOADER_ERRORS as error:
        reason = f"{type(error).__name__}: {format_error_line(error)}"
        raise UserError(f"SAELens cannot load {url}: {reason}") from error
