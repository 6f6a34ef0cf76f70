"""The built-in studies by name."""

from collections.abc import Callable

from manifold_sae.studies.catalogue import (
    ablations,
    consistency,
    dynamics,
    hypotheses,
    leaderboard,
    predictions,
    scaling,
    sensitivity,
)
from manifold_sae.studies.design import Design, PlantedInputs

STUDIES: dict[str, Callable[[str], Design]] = {
    "hypotheses": hypotheses.build_design,
    "dynamics": dynamics.build_design,
    "scaling": scaling.build_design,
    "ablations": ablations.build_design,
    "consistency": consistency.build_design,
    "predictions": predictions.build_design,
    "leaderboard": leaderboard.build_design,
}
PLANTED_STUDIES: dict[str, Callable[[str, PlantedInputs], Design]] = {
    "leaderboard": leaderboard.build_planted_design,
    "sensitivity": sensitivity.build_design,
}
"""The studies that plant features in the activations of `--activations`."""
