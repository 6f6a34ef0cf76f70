import pytest
from matplotlib.image import imread

import manifold_sae as ms

pytestmark = pytest.mark.slow

GRIDS = {"shapes", "tuning", "persistence"}


@pytest.mark.parametrize(
    ("directory", "names"),
    [
        ("bench_directory", GRIDS | {"scores", "training", "directions-topk"}),
        ("discovery_directory", GRIDS | {"directions"}),
    ],
)
def test_write_figures_writes_color_pdf_and_png(request, directory, names):
    paths = ms.write_figures(request.getfixturevalue(directory))
    assert {path.name for path in paths} == {
        f"{n}.{kind}" for n in names for kind in ("pdf", "png")
    }
    for path in paths:
        if path.suffix == ".pdf":
            assert path.read_bytes().startswith(b"%PDF")
        else:
            pixels = imread(path)
            assert abs(pixels[..., 0] - pixels[..., 2]).max() > 0.3
