"""Imports of optional dependencies."""

import importlib
import shlex
import sys
from typing import Any

from manifold_sae.core.errors import UserError

# Mirrors pyproject.toml. Error messages list these requirements, because this project is not on
# PyPI and pip cannot resolve its extras by name.
EXTRAS = {
    "dask": ["dask[distributed]>=2027.1"],
    "hub": ["huggingface-hub>=2.10"],
    "language": ["accelerate>=1.16", "datasets>=5.3", "transformers>=5.23"],
    "saelens": ["sae-lens>=6.61"],
    "sentences": ["sentence-transformers>=6.4", "transformers>=5.23"],
    "tensorboard": ["tensorboard>=2.22"],
    "wandb": ["wandb>=0.32"],
}


def import_optional(module: str, extra: str = "language") -> Any:
    """Import a module that an extra provides.

    Args:
        module: The module's dotted name.
        extra: The key of `EXTRAS` that provides it.

    Returns:
        The module.

    Raises:
        UserError: If the import fails. The message contains the install command.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        command = shlex.join([sys.executable, "-m", "pip", "install", *EXTRAS[extra]])
        raise UserError(
            f"importing {module} requires the '{extra}' extra ({format_error_line(error)}); "
            f"install it with: {command}"
        ) from None


def format_error_line(error: Exception) -> str:
    """Format an exception's message as a single line.

    Args:
        error: Any exception.

    Returns:
        The message with whitespace collapsed, truncated to 300 characters.
    """
    return " ".join(str(error).split())[:300]
