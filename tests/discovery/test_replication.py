import numpy as np

from manifold_sae.discovery.replication import Footprint, find_duplicates, match_footprints

BASIS = np.eye(6)


def build_footprint(name, rows, axes):
    return Footprint(name, np.array(rows), BASIS[axes], BASIS[axes])


PLANE = build_footprint("plane", range(10), [0, 1])
SAME_ROWS = build_footprint("same rows", range(10), [2, 3])
SIMILAR = build_footprint("similar", range(2, 10), [0, 1, 4])
SAME_AXES = build_footprint("same axes", range(10, 20), [0, 1])


def test_match_needs_both_rows_and_directions():
    (result,) = match_footprints([PLANE], [SAME_ROWS, SAME_AXES, SIMILAR], 20)
    assert result == ("similar", 0.8, 1.0) and result.returns
    for others in ([SAME_ROWS], [SAME_AXES], []):
        assert not match_footprints([PLANE], others, 20)[0].returns


def test_duplicates_refer_to_the_earlier_feature():
    assert find_duplicates([PLANE, SAME_ROWS, SAME_AXES, SIMILAR], 20) == {"similar": "plane"}
