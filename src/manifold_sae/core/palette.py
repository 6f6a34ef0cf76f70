"""Colors that remain distinguishable under each type of color vision deficiency."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.colors import Colormap

# The Okabe-Ito palette, without its yellow, which has low contrast on white.
SERIES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
BACKDROP = "#d9dde3"


def ramp(cyclic: bool) -> "Colormap":
    """Build the colormap of a coordinate in [0, 1].

    Args:
        cyclic: Whether 0 and 1 are the same point.

    Returns:
        A cyclic dark-blue-light-orange colormap if `cyclic`, otherwise truncated viridis.
    """
    # Imported lazily: latent pages need only the constants, and this takes half a second.
    from matplotlib import colormaps
    from matplotlib.colors import LinearSegmentedColormap, ListedColormap

    if not cyclic:
        return ListedColormap(colormaps["viridis"].resampled(280)(range(256)))  # omits the yellow
    stops = ("#2a1a4a", "#2757b8", "#3fa9dd", "#a9d3b5", "#f0b429", "#c8501e", "#2a1a4a")
    return LinearSegmentedColormap.from_list("cycle", stops)
