"""Replay of a training step as one CUDA graph, so that the host does not wait for the GPU.

A graph has fixed shapes, so codes are padded to a `Capacity`. A selection that needs more entries
is truncated, which the host detects only when it synchronizes. It then restores a snapshot and
repeats the steps with a larger capacity, so no truncated step has any effect.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from manifold_sae.core.errors import TrainingDiverged
from manifold_sae.ops.codes import Capacity
from manifold_sae.ops.graphs import capture_graph
from manifold_sae.saes import SAE, Step

type Metrics = dict[str, Tensor]

_CAPACITY_PER_DEMAND = 2
_MAX_CAPACITY_PER_DEMAND = 8
_MIN_CAPACITY = 4096
_STEPS_PER_SNAPSHOT = 256


class StepGraph:
    """Runs consecutive steps of an SAE that `has_static_shapes`.

    Args:
        sae: The SAE in training.
        state: Every tensor that a step changes.
        batch_size: The number of rows in a batch.
        prepare_step: Given a step's number, returns its batch, learning rate and `Step`.
        compute_step: Given those, updates `state` and returns scalar metrics.
    """

    def __init__(
        self,
        sae: SAE,
        state: Iterable[Tensor],
        batch_size: int,
        prepare_step: Callable[[int], tuple[Tensor, float, Step]],
        compute_step: Callable[[Tensor, Tensor, Step], Metrics],
    ) -> None:
        self._sae, self._prepare_step, self._compute_step = sae, prepare_step, compute_step
        self._x = torch.empty(batch_size, sae.d_in, device=sae.device)
        self._learning_rate, self._metric_sum = self._x.new_zeros(()), self._x.new_zeros(())
        self._peak_demand = self._x.new_zeros((), dtype=torch.int64)
        self._state = [tensor.detach() for tensor in state]
        self._snapshot = [torch.empty_like(tensor) for tensor in self._state]
        self._steps_since_snapshot: list[int] = []
        self._replay: Callable[[], None] | None = None
        self._metrics: Metrics = {}
        self._structure: Any = None
        self._resize(math.ceil(sae.l0 * batch_size))

    def run(self, number: int) -> None:
        """Queue step `number` on the device."""
        if not self._steps_since_snapshot:
            _copy_tensors(self._snapshot, self._state)
            self._peak_demand.zero_()
            self._metric_sum.zero_()
        self._steps_since_snapshot.append(number)
        if self._structure is None:
            self._structure = self._sae.read_structure()
        self._sae.capacity, self._sae.cached_structure = self.capacity, self._structure
        try:
            self._queue_step(number)
        finally:
            self._sae.capacity = self._sae.cached_structure = None

    def _queue_step(self, number: int) -> None:
        x, learning_rate, step = self._prepare_step(number)
        self._x.copy_(x)
        self._learning_rate.fill_(learning_rate)
        if not self._metrics:
            self._compute(step)
            return
        self._replay = self._replay or capture_graph(lambda: self._compute(step), self._x.device)
        self._replay()

    def _compute(self, step: Step) -> None:
        self._metrics = self._compute_step(self._x, self._learning_rate, step)
        self._metric_sum += torch.stack(list(self._metrics.values())).sum()

    def synchronize(self, state_will_change: bool = False) -> Metrics:
        """Wait for the queued steps, repeat them if they overflowed, and return the last metrics.

        Args:
            state_will_change: Whether the caller is about to edit the state, which makes the
                snapshot and the SAE's structure invalid.

        Raises:
            TrainingDiverged: If a loss was not finite.
        """
        metrics = self._confirm_steps(state_will_change)
        if state_will_change and self._structure is not None:
            self._structure, self._replay, self._metrics = None, None, {}
        return metrics

    def _confirm_steps(self, state_will_change: bool) -> Metrics:
        if not (numbers := self._steps_since_snapshot):
            return self._metrics
        while (demand := int(self._peak_demand)) > self.capacity.entry_count:
            _copy_tensors(self._state, self._snapshot)
            self._steps_since_snapshot = []
            self._resize(demand)
            for number in numbers:
                self.run(number)
        if not math.isfinite(float(self._metric_sum)):
            raise TrainingDiverged(
                f"the loss is not finite at a step from {numbers[0]} to {numbers[-1]}; "
                "try a lower lr"
            )
        metrics = self._metrics
        if state_will_change or len(numbers) >= _STEPS_PER_SNAPSHOT:
            self._steps_since_snapshot = []
            limit = max(_MAX_CAPACITY_PER_DEMAND * demand, _MIN_CAPACITY)
            if demand and self.capacity.entry_count > limit:
                self._resize(demand)
        return metrics

    def _resize(self, demand: int) -> None:
        entry_count = max(_CAPACITY_PER_DEMAND * demand, _MIN_CAPACITY)
        self.capacity = Capacity(entry_count, self._peak_demand)
        self._replay, self._metrics = None, {}


def _copy_tensors(destinations: list[Tensor], sources: list[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
