import pytest
import torch

import manifold_sae as ms


@pytest.fixture(scope="session")
def tiny_world():
    return ms.load_world("tiny")


@pytest.fixture(scope="session")
def short_run():
    """Settings for 100 steps, which include one resampling of dead latents."""
    return {"samples": 25_600, "batch_size": 256, "l0": 4, "width": 40} | {
        "device": "cpu",
        "progress": False,
    }


@pytest.fixture
def assert_same_weights():
    def assert_equal(actual, expected):
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)

    return assert_equal
