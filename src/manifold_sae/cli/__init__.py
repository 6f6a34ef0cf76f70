"""The `msae` command. Commands import lazily, so that `--help` does not import torch."""

import atexit
import gc
import sys

from manifold_sae.cli.app import app

__all__ = ["main"]


def main() -> None:
    """Run the command line."""
    # Full garbage collections scan a million imported objects, costing a second at start and exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(_skip_final_collection)
    app(prog_name="msae")


def _skip_final_collection() -> None:
    # Triton's nanobind extension reports each object that survives shutdown as a leak.
    if "triton" not in sys.modules:
        gc.freeze()
