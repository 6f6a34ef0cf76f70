"""Size and nesting limits on input files. docs/limits.md lists them, and those of spec fields."""

import re
import tomllib
from collections.abc import Mapping
from typing import Any

from manifold_sae.core.errors import UserError

MAX_DEPTH = 64
MAX_TOML_LENGTH, MAX_LINE_LENGTH, MAX_SENTENCE_LENGTH = 2**22, 2**26, 2**20  # in characters
MAX_ACTIVATION_DIM = 2**18  # dimensions of stored activations
MAX_COLUMNS = 4096

# tomllib's time and memory are quadratic in the number of parts of a dotted key, so deep keys are
# rejected before parsing. Its only limit, the recursion limit (1,000 parts), is not configurable
# and is too high: 120 kB of such keys take 250 MB.
_DEEP_KEY_PATTERN = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"[^".\n]*+"|'[^'.\n]*+')[ \t]*+){{{MAX_DEPTH}}}"""
)


def to_count(number: float, name: str) -> int:
    """Convert an integral number, such as the float 1e6, to an int.

    Args:
        number: The value.
        name: The parameter's name, for the error message.

    Returns:
        The value as an int.

    Raises:
        UserError: If `number` is not an integer.
    """
    if number % 1 != 0:
        raise UserError(f"{name} should be a whole number, not {number}")
    return int(number)


def build_depth_error(name: object) -> UserError:
    """Build the error for the input `name` that is nested deeper than `MAX_DEPTH`."""
    return UserError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels")


def require_shallow(data: Any, name: object, max_depth: int = MAX_DEPTH) -> None:
    """Raise `UserError` if `data` is nested deeper than `max_depth`.

    Args:
        data: Parsed JSON or TOML. Each mapping, list or tuple counts as one level.
        name: The input's name, for the error message.
        max_depth: The maximum number of levels.
    """
    if isinstance(data, Mapping | list | tuple):
        if not max_depth:
            raise build_depth_error(name)
        for item in data.values() if isinstance(data, Mapping) else data:
            require_shallow(item, name, max_depth - 1)


def parse_toml(text: str, name: object) -> dict[str, Any]:
    """Parse TOML, enforcing `MAX_TOML_LENGTH` and `MAX_DEPTH`.

    Args:
        text: The TOML document.
        name: The input's name, for error messages.

    Returns:
        The top-level table.
    """
    if len(text) > MAX_TOML_LENGTH:
        raise UserError(f"{name} is longer than the limit of {MAX_TOML_LENGTH:,} characters")
    if _DEEP_KEY_PATTERN.search(text):
        raise build_depth_error(name)
    try:
        data = tomllib.loads(text)
    except RecursionError:
        raise build_depth_error(name) from None
    require_shallow(data, name)
    return data
