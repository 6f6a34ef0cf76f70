"""Palette tests in CAM02-UCS, where a distance of about 1 is a just-noticeable difference."""

import numpy as np
import pytest
from colorspacious import cspace_convert
from matplotlib.colors import to_rgba_array

from manifold_sae.core.palette import BACKDROP, SERIES, ramp

MIN_DISTANCE = 8
VISIONS = [("protanomaly", 0), ("protanomaly", 100), ("deuteranomaly", 100), ("tritanomaly", 100)]


def compute_color_distances(colors, kind, severity):
    vision = {"name": "sRGB1+CVD", "cvd_type": kind, "severity": severity}
    simulated = cspace_convert(to_rgba_array(colors)[:, :3], vision, "sRGB1").clip(0, 1)
    coordinates = cspace_convert(simulated, "sRGB1", "CAM02-UCS")
    return np.linalg.norm(coordinates[:, None] - coordinates, axis=-1)


@pytest.mark.parametrize("vision", VISIONS)
def test_series_colors_are_pairwise_distinguishable(vision):
    colors = [*SERIES, BACKDROP]
    assert (
        compute_color_distances(colors, *vision)[np.triu_indices(len(colors), 1)].min()
        > MIN_DISTANCE
    )


@pytest.mark.parametrize("vision", VISIONS)
@pytest.mark.parametrize("cyclic", [False, True])
def test_distant_ramp_colors_and_backdrop_are_distinguishable(vision, cyclic):
    steps = np.arange(84)
    gaps = abs(steps[:, None] - steps)
    is_distant = (np.minimum(gaps, 84 - gaps) if cyclic else gaps) >= 12
    distance_matrix = compute_color_distances([*ramp(cyclic)(steps / 84), BACKDROP], *vision)
    assert distance_matrix[:-1, :-1][is_distant].min() > MIN_DISTANCE
    assert distance_matrix[-1, :-1].min() > MIN_DISTANCE


def test_simulation_detects_confusable_orange_and_green():
    pair = ["tab:orange", "tab:green"]
    assert (
        compute_color_distances(pair, "protanomaly", 100)[0, 1]
        < MIN_DISTANCE
        < compute_color_distances(pair, *VISIONS[0])[0, 1]
    )
