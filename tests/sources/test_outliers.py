"""Outlier detection finds rows of extreme norm, and keeps ordinary heavy-tailed rows."""

import numpy as np
import pytest
import torch

import manifold_sae as ms
from manifold_sae.sources import open_activations
from manifold_sae.sources.outliers import compute_norm_limit

SHAPE, COLUMN = (20_000, 32), (20_000, 1)
ORDINARY = {
    "student-t coordinates": lambda rng: rng.standard_t(3, SHAPE),
    "student-t norms": lambda rng: rng.normal(size=SHAPE) * rng.standard_t(2, COLUMN),
    "log-normal norms": lambda rng: rng.normal(size=SHAPE) * rng.lognormal(0, 1, COLUMN),
    "nearly empty": lambda rng: rng.normal(size=SHAPE) * ((rng.random(COLUMN) < 0.05) + 0.001),
    "exactly empty": lambda rng: rng.normal(size=SHAPE) * (rng.random(COLUMN) < 0.005),
    "large offset": lambda rng: rng.normal(size=SHAPE) + 10_000,
    "constant": lambda rng: np.ones(SHAPE),
    "huge units": lambda rng: rng.normal(size=SHAPE) * 1e25,
    "quick": lambda rng: ms.load_world("quick").sample(20_000).x,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_data_has_no_outliers(name):
    assert open_activations(ORDINARY[name](np.random.default_rng(0))).scan.outliers.tolist() == []


@pytest.mark.parametrize("row_count", [100, 50_000])
@pytest.mark.parametrize("factor", [10, 200, 1e30])
def test_high_norm_rows_are_detected_despite_offset(row_count, factor):
    x = np.random.default_rng(0).normal(size=(row_count, 64))
    x[[3, 77]] *= factor
    assert open_activations(x + 1000).scan.outliers.tolist() == [3, 77]


def test_frequent_sinks_are_found_by_their_direction():
    x = torch.randn(4000, 64, generator=torch.Generator().manual_seed(0))
    x[::5, 7] += 100
    assert compute_norm_limit(x).find_outliers(x).nonzero()[:, 0].tolist() == [*range(0, 4000, 5)]


def test_high_norm_rows_at_position_zero_are_detected_in_short_sequences():
    x = np.random.default_rng(0).normal(size=(500, 8, 64))
    x[:, 0] *= 30
    assert open_activations(x).scan.outliers.tolist() == [*range(0, 4000, 8)]
