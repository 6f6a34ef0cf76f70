"""The entry point that opens stored activations in any supported form."""

import os
from typing import Any

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import require_path
from manifold_sae.sources.cached import RECORD_FILE as CACHE_RECORD_FILE
from manifold_sae.sources.cached import open_cache
from manifold_sae.sources.shards import RECORD_FILE, Shards
from manifold_sae.sources.stored import ArraySource
from manifold_sae.sources.streamed import ActivationStream

_SAE_SPEC_FILE = "sae.json"


def open_activations(data: Any) -> ArraySource:
    """Open stored activations. Files are memory-mapped where their format allows it.

    Args:
        data: A tensor or array-like [..., d], a mapping that contains one, an array file, a list or
            directory of array files, a directory from `write_shards`, a SAELens activation cache,
            or an `ArraySource`, which is returned unchanged.

    Returns:
        A source with one row, [d], for each index of the leading axes.
    """
    if isinstance(data, ArraySource):
        return data
    if isinstance(data, ActivationStream):
        raise UserError("only `train` accepts a stream; use `collect` to store rows for this")
    if not isinstance(data, str | os.PathLike):
        return ArraySource.from_data(data)
    if data == "":  # from an unset shell variable; pathlib would interpret it as "."
        raise UserError("the path of the activations is empty")
    path = require_path(data)
    if (path / _SAE_SPEC_FILE).exists():  # its decoder would be mistaken for activations
        raise UserError(f"{path} holds an SAE, not a world or activations")
    if (path / RECORD_FILE).exists():
        return Shards(path)
    if (path / CACHE_RECORD_FILE).exists():
        return open_cache(path)
    return ArraySource.from_path(path)
