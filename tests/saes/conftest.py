import pytest

from manifold_sae.saes.base import ARCHITECTURES


@pytest.fixture(autouse=True)
def restore_architecture_registry():
    before = dict(ARCHITECTURES)
    yield
    ARCHITECTURES.clear()
    ARCHITECTURES.update(before)
