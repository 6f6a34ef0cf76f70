"""Steering: moving a group's coordinate between words, and scoring the model's answers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from manifold_sae.core.console import show_progress
from manifold_sae.core.errors import UserError
from manifold_sae.discovery import Discovery
from manifold_sae.geometry.cloud import Array, Indices, create_rng
from manifold_sae.language.concepts import Concept
from manifold_sae.language.groups import (
    MIN_EXPLAINED_VARIANCE,
    MIN_RECALL,
    EncodedMentions,
    find_candidate_groups,
)
from manifold_sae.language.model import LanguageModel
from manifold_sae.language.prompting import PromptTask, encode_template
from manifold_sae.language.splines import SteeringSpline
from manifold_sae.saes import SAE

_AMPLIFICATION = 1.5
_RANKS = (1, 2, 3, 4, 6, 8, 16)
_MAX_PAIRS_PER_PROMPT = 132  # all ordered pairs of 12 months


class SteeringTrial(NamedTuple):
    """One intervention on the activation of a source word."""

    method: str
    test: str
    target: int
    delta: Array
    """[d]: the vector that is added to the activation."""


class SteeringResult(NamedTuple):
    """The model's response to one trial."""

    prompt: str
    target: int
    implied_word: int | None
    """The index of the word for which the model's answer would be correct."""
    success: bool
    top1_success: bool
    """Whether the trial also succeeds over the whole vocabulary."""


def run_steering(
    sae: SAE,
    model: LanguageModel,
    concept: Concept,
    discovery: Discovery | None = None,
    baseline: SAE | None = None,
    bos: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, Any]:
    """Steer between the words of a concept, with the SAE's group and with control methods.

    Args:
        sae: The SAE whose group is steered.
        model: The model, hooked at the SAE's site.
        concept: The words, example templates and prompts.
        discovery: A discovery in `sae`. Without one, the SAE's own groups are the candidates.
        baseline: The SAE whose best scalar latents are a control; by default, `sae`.
        bos: Whether each prompt starts with the BOS token.
        seed: The seed of the pair sample and of the random control.
        progress: Whether to show a progress bar.

    Returns:
        The success rates, under the keys that docs/language.md defines.
    """
    examples = [encode_template(model, text, concept.words, bos) for text in concept.examples]
    x = torch.cat([example.x for example in examples]).numpy()
    words = np.tile(np.arange(len(concept.words)), len(examples))
    mentions = EncodedMentions(sae, x, words)
    name, latents = _select_group(sae, discovery, mentions)
    baseline_mentions = mentions if baseline is None else EncodedMentions(baseline, x, words)
    baseline_latents = baseline_mentions.select_latents(len(latents))
    splines = {
        "group": SteeringSpline.from_latents(mentions, latents, concept.cyclic),
        "scalars": SteeringSpline.from_latents(baseline_mentions, baseline_latents, concept.cyclic),
        "span": SteeringSpline(mentions.compute_means(x), concept.cyclic),
    }
    experiment = _SteeringExperiment(concept, splines, seed)
    tasks = [PromptTask(model, concept, prompt, bos) for prompt in concept.prompts]
    batches = [(task, *pair) for task in tasks for pair in _sample_pairs(task, seed).items()]
    if not batches:
        raise UserError(
            f"{model.name} answers no prompt of concept='{concept.name}' correctly for at least "
            "2 words, so there is no pair to steer between; provide other prompts"
        )
    results: dict[tuple[str, str], list[SteeringResult]] = defaultdict(list)
    with show_progress("steering", len(batches), visible=progress) as update_progress:
        for completed, (task, source, targets) in enumerate(batches, 1):
            for trial, result in experiment.run_trials(task, source, targets):
                results[trial.method, trial.test].append(result)
            update_progress(completed, "")
    return {
        "concept": concept.name,
        "words": list(concept.words),
        "group": {
            "name": name,
            "latents": latents.tolist(),
            "rank": len(splines["group"].axes),
            "share": mentions.compute_explained_variance(latents),
        },
        "baseline": (baseline or sae).arch,
    } | _summarize_results(results, tasks, len(concept.words))


def _select_group(
    sae: SAE, discovery: Discovery | None, mentions: EncodedMentions
) -> tuple[str | None, Indices]:
    """Return the name and latents of the group that explains the most variance between words.

    If no group qualifies, the name is None and the latents are selected greedily.
    """
    candidates = [
        (mentions.compute_explained_variance(group.latents), group)
        for group in find_candidate_groups(sae, discovery)
        if mentions.compute_word_recalls(group).mean() >= MIN_RECALL
    ]
    if qualified := [pair for pair in candidates if pair[0] > MIN_EXPLAINED_VARIANCE]:
        _, group = max(qualified, key=lambda pair: pair[0])
        return group.name, group.latents
    return None, mentions.select_latents(2 * len(mentions.word_indices))


def _sample_pairs(task: PromptTask, seed: int) -> dict[int, list[int]]:
    """Sample target words for each source word, among those that the model answers correctly."""
    pairs = [(a, b) for a in task.correct_words for b in task.correct_words if a != b]
    targets = defaultdict(list)
    for index in sorted(create_rng(seed, "pairs").permutation(len(pairs))[:_MAX_PAIRS_PER_PROMPT]):
        source, target = pairs[index]
        targets[source].append(target)
    return targets


@dataclass(frozen=True, eq=False)
class _SteeringExperiment:
    concept: Concept
    splines: dict[str, SteeringSpline]
    seed: int

    def run_trials(
        self, task: PromptTask, source: int, targets: list[int]
    ) -> Iterator[tuple[SteeringTrial, SteeringResult]]:
        """Run every trial from the word `source` to each of `targets`, in one batch."""
        trials = list(self._generate_trials(task, source, targets))
        deltas = torch.from_numpy(np.stack([trial.delta for trial in trials])).float()
        word_by_answer = {answer: word for word, answer in enumerate(task.expected_answers)}
        logits, is_top1 = task.compute_answer_logits(source, task.encoded.x[source] + deltas)
        for trial, top2, top1 in zip(trials, logits.topk(2).indices.tolist(), is_top1, strict=True):
            if trial.test == "midpoints":
                endpoints = (trial.target, self._get_next_word(trial.target))
                success = set(top2) == {task.expected_answers[word] for word in endpoints}
            else:
                success = top2[0] == task.expected_answers[trial.target]
            implied_word, top1_success = word_by_answer.get(top2[0]), success and bool(top1)
            result = SteeringResult(
                task.prompt.text, trial.target, implied_word, success, top1_success
            )
            yield trial, result

    def _generate_trials(
        self, task: PromptTask, source: int, targets: list[int]
    ) -> Iterator[SteeringTrial]:
        states = task.encoded.x.numpy()
        x, patches = states[source], states[targets] - states[source]
        spline_deltas = {
            method: spline.compute_deltas(x, spline.means[targets])
            for method, spline in (self.splines | self._truncated_splines).items()
        }
        # The random control has the norm of the group's delta, so that scale does not confound it.
        random = patches @ self._random_basis.T @ self._random_basis
        random *= _compute_norms(spline_deltas["group"]) / _compute_norms(random).clip(min=1e-30)
        for method, deltas in ({"patch": patches, "random": random} | spline_deltas).items():
            for target, delta in zip(targets, deltas, strict=True):
                yield SteeringTrial(method, "pairs", target, delta)
                if method == "random" or method in self.splines:
                    yield SteeringTrial(method, "amplified", target, _AMPLIFICATION * delta)
        # A midpoint lies between two consecutive words, neither of which is the source.
        midpoint_targets = [
            t for t in targets if self._get_next_word(t) in set(task.correct_words) - {source, t}
        ]
        for method, spline in self.splines.items():
            for target in targets:
                held_out = self._held_out_splines[method][target]
                delta = held_out.compute_deltas(x, held_out.means[target])[0]
                yield SteeringTrial(method, "left_out", target, delta)
            for target in midpoint_targets:
                delta = spline.compute_deltas(x, spline.interpolate_point(target + 0.5))[0]
                yield SteeringTrial(method, "midpoints", target, delta)

    def _get_next_word(self, word: int) -> int:
        return (word + 1) % len(self.concept.words) if self.concept.cyclic else word + 1

    @cached_property
    def _truncated_splines(self) -> dict[str, SteeringSpline]:
        group = self.splines["group"]
        return {f"rank {r}": replace(group, rank=r) for r in _RANKS if r < len(group.axes)}

    @cached_property
    def _held_out_splines(self) -> dict[str, list[SteeringSpline]]:
        return {
            method: [spline.hold_out_word(word) for word in range(len(self.concept.words))]
            for method, spline in self.splines.items()
        }

    @cached_property
    def _random_basis(self) -> Array:
        rank, d = self.splines["group"].axes.shape
        return np.linalg.qr(create_rng(self.seed, "subspace").standard_normal((d, rank)))[0].T


def _compute_norms(rows: Array) -> Array:
    return np.linalg.norm(rows, axis=1, keepdims=True)


def _compute_rate(successes: list[bool]) -> float | None:
    return float(np.mean(successes)) if successes else None


def _summarize_results(
    results: dict[tuple[str, str], list[SteeringResult]], tasks: list[PromptTask], word_count: int
) -> dict[str, Any]:
    """Aggregate `results`, keyed by (method, test), into success rates and a confusion matrix."""

    def compute_success_rate(method: str, test: str = "pairs") -> float | None:
        return _compute_rate([result.success for result in results.get((method, test), [])])

    group_results = results["group", "pairs"]
    confusion = np.zeros((word_count, word_count), int)
    for result in group_results:
        if result.implied_word is not None:
            confusion[result.target, result.implied_word] += 1
    prompts = []
    for task in tasks:
        successes = [r.success for r in group_results if r.prompt == task.prompt.text]
        counts = {"known": len(task.correct_words), "pairs": len(successes)}
        prompts.append(task.prompt.to_dict() | counts | {"success": _compute_rate(successes)})
    return {
        "pairs": len(group_results),
        "methods": {
            method: {
                "success": compute_success_rate(method),
                "outright": _compute_rate([r.top1_success for r in results[method, "pairs"]]),
                "amplified": compute_success_rate(method, "amplified"),
                "left_out": compute_success_rate(method, "left_out"),
                "midpoints": compute_success_rate(method, "midpoints"),
            }
            for method in ("group", "random", "scalars", "span", "patch")
        },
        "ranks": {
            method.removeprefix("rank "): compute_success_rate(method)
            for method, _ in results
            if method.startswith("rank ")
        },
        "prompts": prompts,
        "answers": confusion.tolist(),
    }
