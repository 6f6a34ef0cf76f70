"""The consistency study: five worlds from one spec, and five training seeds on one world."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from manifold_sae.core.tensors import read_tensors
from manifold_sae.saes.base import WEIGHTS_FILE
from manifold_sae.studies.catalogue.scales import build_sweep, list_seeds
from manifold_sae.studies.design import Design
from manifold_sae.studies.dictionary_metrics import ALIGNMENT_THRESHOLD
from manifold_sae.studies.summary import Section, StudyResults, summarize_scores
from manifold_sae.studies.trial import RUNS_DIRECTORY, read_result

_WORLDS, _SEEDS = "five worlds", "five seeds"
_SAMPLES = {"quick": 300_000}


class LearnedDictionary(NamedTuple):
    """The unit decoder rows, group labels and firing counts of a run's live latents."""

    decoder: Tensor
    groups: Tensor
    firings: Tensor

    @classmethod
    def from_run(cls, results: StudyResults, run: str) -> Self:
        """Read the weights of `run` as tensors, so that a user's module need not be imported."""
        directory = results.directory / RUNS_DIRECTORY / run
        tensors = read_tensors(directory / WEIGHTS_FILE)
        firings = torch.tensor(read_result(directory)["census"]["firings"])
        alive = firings > 0
        return cls(normalize(tensors["W_dec"][alive]), tensors["groups"][alive], firings[alive])


def build_design(scale: str) -> Design:
    """Build the consistency study at `scale`."""
    seed_list, samples = list_seeds(5), _SAMPLES.get(scale)
    sweeps = {
        _WORLDS: build_sweep(scale, samples, seeds=seed_list),
        _SEEDS: build_sweep(scale, samples, seeds=seed_list, world_seed=seed_list[0]),
    }
    return Design("Does an SAE learn the same thing every time?", sweeps, _summarize_results)


def compute_shared_firings(a: LearnedDictionary, b: LearnedDictionary) -> float | None:
    """Return the fraction of `a`'s firings whose latent lies in the span of one group of `b`.

    Spans are compared because a group's rows are an arbitrary basis of its subspace.
    """
    if not len(a.decoder):
        return None
    nearest = torch.zeros(len(a.decoder))
    for group in b.groups.unique():
        basis = torch.linalg.qr(b.decoder[b.groups == group].T).Q
        nearest = nearest.maximum((a.decoder @ basis).norm(dim=1))
    return float(a.firings[nearest >= ALIGNMENT_THRESHOLD].sum() / a.firings.sum())


def compute_shared_sizes(a: LearnedDictionary, b: LearnedDictionary) -> float | None:
    """Return the Jaccard index of the two multisets of group sizes, excluding singletons."""
    first, second = (
        Counter(size for size in each.groups.bincount().tolist() if size > 1) for each in (a, b)
    )
    return (first & second).total() / (first | second).total() if first or second else None


def _compare_run_pairs(results: StudyResults) -> Iterator[dict[str, Any]]:
    for (part, arch), table in results.runs.groupby(["part", "arch"], sort=False):
        runs = [LearnedDictionary.from_run(results, run) for run in table["run"]]
        following = runs[1:] + runs[:1] * (len(runs) > 2)
        for a, b in zip(runs, following, strict=False):
            scores = {
                "shared_firings": compute_shared_firings(a, b),
                "shared_sizes": compute_shared_sizes(a, b),
            }
            yield {"part": part, "arch": arch} | scores


def _summarize_results(results: StudyResults) -> Iterator[Section]:
    note = "Five worlds share a recipe and differ in their directions. Five seeds share one world."
    yield summarize_scores(results.runs, "Scores", "part", note=note)
    if pairs := list(_compare_run_pairs(results)):
        note = (
            "No labels are used. Each run is set against the next, so pairs share runs and the "
            "intervals are approximate. Different worlds have no directions in common, which "
            "makes them the null for shared firings."
        )
        scores = ("shared_firings", "shared_sizes")
        yield summarize_scores(pd.DataFrame(pairs), "Agreement between runs", "part", scores, note)
    for part, table in results.manifolds.groupby("part", sort=False):
        recoveries = ("recovery", "recovery_discovered", "recovery_best_grouping")
        yield summarize_scores(table, f"By manifold: {part}", "manifold", recoveries)
