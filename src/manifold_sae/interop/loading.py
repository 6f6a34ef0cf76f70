"""Loading of an SAE from a path or a URL, in any supported format."""

import os
import re
from pathlib import Path, PurePosixPath

from manifold_sae.core.errors import UserError
from manifold_sae.core.extras import format_error_line, import_optional
from manifold_sae.core.files import PathLike, read_document, require_path
from manifold_sae.interop import checkpoint, pretrained, saelens, sparsify
from manifold_sae.saes import SAE
from manifold_sae.saes.base import SPEC_FILE, WEIGHTS_FILE, read_sae
from manifold_sae.saes.checks import check_external_sae
from manifold_sae.saes.progress import add_run_metadata
from manifold_sae.sources.shards import ORIGIN_KEYS

# The native format comes first: sparsify's weight file has the same name as the native one.
_READERS = {
    SPEC_FILE: read_sae,
    saelens.WEIGHTS_FILE: saelens.read_saelens,
    sparsify.WEIGHTS_FILE: sparsify.read_sparsify,
}
_FILES = sorted({SPEC_FILE, WEIGHTS_FILE, *saelens.FILES, *sparsify.FILES})
# One slash is enough, because pathlib turns two into one.
_HUB_URL = re.compile(r"hf://?(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<directory>.*))?")


def load_sae(path: SAE | PathLike) -> SAE:
    """Load an SAE, and check that it conforms to the SAE interface.

    Args:
        path: A run directory, a saved SAE, a SAELens or sparsify directory, or a TopK .pt file.
            `hf://owner/name/directory` downloads from a Hugging Face repository, and
            `hf://owner/name@revision/directory` pins its revision. `saelens://RELEASE/ID`
            downloads an SAE of SAELens's registry. No other form uses the network. An SAE object
            is returned unchanged.

    Returns:
        The SAE.
    """
    if isinstance(path, SAE):
        return path
    sae = _read_sae(path)
    check_external_sae(sae)
    return sae


def _read_sae(path: PathLike) -> SAE:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"an SAE or its path is needed, not a {type(path).__name__}")
    if str(path).startswith(pretrained.URL_PREFIX):
        return pretrained.load_pretrained_sae(str(path))
    location = _download_from_hub(str(path)) if str(path).startswith("hf:/") else require_path(path)
    if location.is_file() and location.suffix.lower() in checkpoint.SUFFIXES:
        return checkpoint.read_checkpoint(location)
    if location.is_file() and location.name in _FILES:
        location = location.parent
    for marker, read in _READERS.items():
        if (location / marker).exists():
            return _add_run_origin(read(location), location / "run.json")
    children = {file.parent.name for name in _READERS for file in location.glob(f"*/{name}")}
    if names := ", ".join(sorted(children)):
        raise UserError(f"{path} holds SAEs in subdirectories; name one of them: {names}")
    raise UserError(
        f"{path} holds no SAE: expected a .pt file or a directory with {' or '.join(_READERS)}"
    )


def _add_run_origin(sae: SAE, record_path: Path) -> SAE:
    """Add the metadata that an older run directory stores only in its record, `record_path`."""
    if not record_path.is_file():
        return sae
    record = read_document(record_path, "run")
    add_run_metadata(sae, record)
    source = record.get("source", {})
    if origin := {key: source[key] for key in ORIGIN_KEYS if key in source}:
        sae.metadata.setdefault("source", origin)
    return sae


def _download_from_hub(url: str) -> Path:
    parts = _HUB_URL.fullmatch(url)
    if not parts:
        raise UserError(f"{url} should have the form hf://owner/name/directory")
    snapshot_download = import_optional("huggingface_hub", "hub").snapshot_download
    directory = PurePosixPath(parts["directory"] or "")
    patterns = [str(directory / name) for name in _FILES]
    patterns += [str(parent / sparsify.RUN_CONFIG_FILE) for parent in directory.parents[:2]]
    try:
        root = snapshot_download(parts["repo"], revision=parts["revision"], allow_patterns=patterns)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot download {url}: {format_error_line(error)}") from None
    return Path(root, directory)
