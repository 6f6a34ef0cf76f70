"""The scaling study: loss, features found and latents per manifold as functions of width."""

from collections.abc import Iterator

from manifold_sae.studies.catalogue import tiling
from manifold_sae.studies.catalogue.scales import BASE_WORLD, build_real_sweep, build_sweep
from manifold_sae.studies.design import REAL, Design
from manifold_sae.studies.summary import (
    Section,
    StudyResults,
    fit_exponents,
    select_rows,
    summarize_scores,
)
from manifold_sae.studies.sweep import Sweep

WIDTHS = "widths"
WITH_MANIFOLDS, WITHOUT_MANIFOLDS = "with manifolds", "without manifolds"

_WIDTHS = {
    "quick": [128, 256, 512],
    "small": [256, 512, 1024, 2048],
    "full": [1024, 2048, 4096, 8192, 16_384],
}
_FITTED_SCORES = ("fvu", "features_found", "latents_in_span")


def build_design(scale: str) -> Design:
    """Build the scaling study at `scale`."""
    sweeps = {WIDTHS: build_width_sweep(scale)} | tiling.build_sweeps(scale)
    real = build_real_sweep(scale, archs=["batchtopk"], grid={"width": _WIDTHS[scale]})
    question = "What does a wider SAE spend its latents on?"
    return Design(question, sweeps, _summarize_results, real=real)


def build_width_sweep(scale: str) -> Sweep:
    """Build the sweep over widths, on worlds with and without manifolds."""
    worlds = {WITH_MANIFOLDS: BASE_WORLD[scale], WITHOUT_MANIFOLDS: f"linear:{scale}"}
    return build_sweep(scale, worlds=worlds, grid={"width": _WIDTHS[scale]})


def _summarize_results(results: StudyResults) -> Iterator[Section]:
    runs = select_rows(results.runs, part=[WIDTHS, REAL])
    for world, table in runs.groupby("world", sort=False):
        yield summarize_scores(table, f"By width: {world}", "width", _FITTED_SCORES, axes="log-log")
    fits = fit_exponents(runs, "width", _FITTED_SCORES, by=["world", "arch", "seed"])
    note = (
        "The b of score ∝ width^b, fitted over all widths for each seed. Check the plots "
        "for a straight line: near the world's count of features, the scalars run out and the "
        "error may collapse, and neither is a power law."
    )
    scores = [f"{score}_exponent" for score in _FITTED_SCORES]
    yield summarize_scores(fits, "Exponents", "world", scores, note)
    yield from tiling.build_sections(results.runs)
