"""The worlds that several benchmarks use."""

from pathlib import Path

import manifold_sae as ms
from benchmarks.store import WORK_DIRECTORY
from manifold_sae.worlds import get_preset

PUBLISHED_WORLD, SEED, BATCH_SIZE = "synthsaebench-16k", 100, 1024


def load_cached_world(name=PUBLISHED_WORLD, seed=SEED):
    """Load a large preset, and build it only once. Presets never change, so commits share it."""
    directory = WORK_DIRECTORY / "worlds" / f"{Path(name).stem}-{seed}"
    if not (directory / "world.safetensors").exists():
        ms.load_world(name, seed).save(directory)
    return ms.load_world(directory)


def build_unorthogonalized_world(name=PUBLISHED_WORLD, **changes):
    """Build a preset without orthogonalization, which does not affect sampling or training time."""
    return ms.load_world(get_preset(name).replace(orthogonalisation=None, **changes), SEED)
