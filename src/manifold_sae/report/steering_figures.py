"""The print figure of a steering result."""

import math
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from manifold_sae.core.files import read_document
from manifold_sae.pipelines.language import OUTCOMES_FILE

_MAX_TICK_LABELS = 13  # more labels overlap at this figure size


def draw_steering(directory: Path) -> Iterator[tuple[str, Figure]]:
    """Yield the named figure of success against rank, and of the answers for each target."""
    result = read_document(directory / OUTCOMES_FILE, "outcomes")
    successes = {int(rank): success for rank, success in result["ranks"].items()}
    successes[result["group"]["rank"]] = result["methods"]["group"]["success"]
    figure = Figure((5.5, 2.6), layout="constrained")
    curve, confusion = figure.subplots(1, 2)
    curve.plot(*zip(*sorted(successes.items()), strict=True), marker="o", markersize=3)
    curve.set(xlabel="rank", ylabel="success", ylim=(-0.03, 1.03))
    confusion.imshow(result["answers"], cmap="Blues")
    confusion.set(xlabel="taken for", ylabel="target")
    step = math.ceil(len(result["words"]) / _MAX_TICK_LABELS)
    ticks, words = range(0, len(result["words"]), step), result["words"][::step]
    confusion.set_xticks(ticks, words, rotation=90)
    confusion.set_yticks(ticks, words)
    yield "steering", figure
