"""Independent, labeled random streams derived from one seed."""

import hashlib

import torch


def derive_seed(seed: int, *labels: str | int) -> int:
    """Derive the seed of a labeled stream. Streams with different labels are independent.

    Args:
        seed: The root seed.
        labels: The stream's labels.

    Returns:
        A non-negative 63-bit integer.
    """
    name = "/".join(map(str, (seed, *labels)))
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) >> 1


def create_generator(seed: int, *labels: str | int) -> torch.Generator:
    """Create the generator of a labeled stream.

    Args:
        seed: The root seed.
        labels: The stream's labels.

    Returns:
        A CPU generator, so that results do not depend on the device.
    """
    return torch.Generator().manual_seed(derive_seed(seed, *labels))
