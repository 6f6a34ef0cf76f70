"""`msae world` and `msae sample` with --plant and --fit."""

import json

import numpy as np
import pytest
import torch

import manifold_sae as ms


@pytest.fixture
def rows_file(msae):
    np.save("rows.npy", ms.load_world("tiny").sample(2000).x.numpy())
    return "rows.npy"


def test_world_saves_planted_world(msae, rows_file):
    assert "training rows" in msae(f"world {rows_file} --plant faint").stdout
    expected = ms.plant(rows_file, "faint")
    assert ms.load_world("runs/world-rows-faint").identity() == expected.identity()


def test_sample_writes_planted_training_rows_and_warns_of_repeats(msae, rows_file):
    world = ms.plant(rows_file, "strong")
    row_count = len(world.background.splits["training"])
    result = msae(f"sample {rows_file} --plant strong -n {row_count + 1} --out x.npy")
    assert f"exceeds the {row_count:,} training rows" in result.stderr
    written = torch.from_numpy(np.load("x.npy"))[:row_count, 0]
    torch.testing.assert_close(
        written.sort().values, world.rows(0, 0, row_count)[:, 0].sort().values
    )


@pytest.mark.slow
def test_world_fit_saves_same_spec_as_fit_world(msae, rows_file):
    settings = {"width": 16, "l0": 3, "samples": 2048, "candidates": 1}
    flags = " ".join(f"--set {key}={value}" for key, value in settings.items())
    output = json.loads(msae(f"world tiny --fit {rows_file} {flags} --out fit --json").stdout)
    assert 0 < output["fit"]["activations"]["fvu"] < 1
    assert ms.load_world("fit").spec == ms.fit_world(rows_file, "tiny", progress=False, **settings)
    assert "not empty" in msae(f"world --fit {rows_file} --out fit", code=2).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("world --plant strong", "needs a background"),
        ("world --set width=8", "requires --fit"),
        ("world --fit rows.npy --plant strong", "excludes --plant"),
    ],
)
def test_conflicting_options_are_rejected(msae, line, message):
    assert message in msae(line, code=2).stderr
