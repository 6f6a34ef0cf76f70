import numpy as np
import pytest
import torch

from manifold_sae.grouping import ActivationStatistics
from manifold_sae.grouping.candidates import (
    find_containments,
)
from manifold_sae.ops import Codes

ROW_COUNT, WIDTH = 10_000, 7


@pytest.fixture
def statistics():
    """Group (0, 1) fires with latent 2, latents 3 and 4 overlap by half, and 5 contains 6."""
    row_ranges = [(0, 100)] * 3 + [(200, 300), (250, 350), (1000, 3000), (1000, 1200)]
    dense = torch.zeros(ROW_COUNT, WIDTH)
    for latent, (start, stop) in enumerate(row_ranges):
        dense[start:stop, latent] = 1
    groups = torch.tensor([0, 0, 2, 3, 4, 5, 6])
    residual = torch.full_like(dense, 0.25)
    return ActivationStatistics(Codes.from_dense(dense), residual, torch.eye(WIDTH), groups)


def test_containment_is_one_for_child_of_more_frequent_parent(statistics):
    pairs = find_containments(statistics)
    assert (pairs.first.tolist(), pairs.second.tolist()) == ([6], [5])
    assert pairs.value == pytest.approx([1], abs=1e-3)


def test_outputs_include_residual_within_span(statistics):
    latents = np.array([6])
    output = statistics.compute_output(latents)
    expected = np.tile(1.25 * np.eye(WIDTH)[6], (200, 1))
    assert output.cloud @ output.axes == pytest.approx(expected)
    assert np.matmul(*statistics.compute_strong_output(latents)) == pytest.approx(expected)
