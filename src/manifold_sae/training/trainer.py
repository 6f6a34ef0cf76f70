"""The state and the step of the training loop, without any file access."""

import itertools
import math
import weakref
from typing import Any

import torch
from torch import Tensor

from manifold_sae.core.errors import TrainingDiverged, UserError
from manifold_sae.core.seeds import create_generator
from manifold_sae.ops.dense import resolve_precision
from manifold_sae.ops.graphs import supports_graphs
from manifold_sae.saes import SAE, Review, SAESpec, Step
from manifold_sae.sources import Source
from manifold_sae.sources.device import move_to_device
from manifold_sae.sources.splits import RowSplit
from manifold_sae.training.distributed import DistributedContext
from manifold_sae.training.export import count_calibration_rows, export_trained_sae
from manifold_sae.training.graph import Metrics, StepGraph
from manifold_sae.training.loader import NormalizedBatchLoader
from manifold_sae.training.optimizer import RowwiseAdam
from manifold_sae.training.spec import TrainSpec

_LOG_RECORD_COUNT = 200
_MAX_REVIEW_PROGRESS = 0.8  # a fraction of training: later edits would not converge
_FIRINGS_PER_REVIEW = 400  # of an average latent; a latent with none in that interval is dead
_MIN_STEPS_PER_REVIEW = 50


class Trainer:
    """Trains one SAE, one step at a time.

    Args:
        sae: The spec of the SAE to build.
        spec: The hyperparameters.
        source: The training rows.
        device: The device of the SAE and the batches.
        distributed: The process group. The default is a single process.
        split: The split whose training rows are `source`, if there is one.
    """

    def __init__(
        self,
        sae: SAESpec,
        spec: TrainSpec,
        source: Source,
        device: torch.device,
        distributed: DistributedContext | None = None,
        split: RowSplit | None = None,
    ) -> None:
        distributed = distributed or DistributedContext(device)
        self.spec, self.split = spec, split
        self.distributed, self.reduce = distributed, distributed.reduce
        self.sae = sae.build().to(device)
        if not self.sae.trainable:
            raise UserError(f"arch='{sae.arch}' can be loaded and scored, but not trained")
        if not spec.revise and self.sae.longest_review_gap < 1:
            raise UserError(f"arch='{sae.arch}' relies on structural edits and needs revise=true")
        self.sae.precision = resolve_precision(spec.precision, device, source.d)
        source = move_to_device(source, device, spec.samples // distributed.world_size)
        self.loader = NormalizedBatchLoader(source, spec.seed, spec.batch_size, device, distributed)
        with torch.no_grad():
            row_count = min(4096, count_calibration_rows(sae.width))
            initial_rows = self.loader.sample_auxiliary_rows(row_count, "initialise")
            self.sae.initialise(initial_rows, create_generator(spec.seed, "initialise"))
        self.optimizer = RowwiseAdam(self.sae)
        self.step = 0
        self._firings = torch.zeros(sae.width, device=device)
        self._dead_fraction = torch.zeros((), device=device)
        rows_per_review = _FIRINGS_PER_REVIEW * sae.width / self.sae.l0
        interval = max(_MIN_STEPS_PER_REVIEW, round(rows_per_review / spec.batch_size))
        gap = self.sae.longest_review_gap
        self._review_interval = min(interval, math.ceil(gap * spec.steps)) if gap < 1 else interval
        self._graph: StepGraph | None = None
        if self.sae.has_static_shapes and distributed.world_size == 1 and supports_graphs(device):
            state = self._get_tensors().values()
            trainer = weakref.proxy(self)  # a reference cycle would retain the GPU's memory
            self._graph = StepGraph(
                self.sae,
                state,
                spec.batch_size,
                lambda number: trainer._prepare_step(number),
                lambda x, lr, step: trainer._compute_step(x, lr, step),
            )

    @property
    def is_done(self) -> bool:
        return self.step >= self.spec.steps

    def advance(self) -> dict[str, Any] | None:
        """Run one training step. Return a log record on logged steps, and None on the others."""
        if self._graph is None:
            metrics = self._compute_step(*self._prepare_step(self.step))
        else:
            self._graph.run(self.step)
        self.step += 1
        is_logged = self.step % max(1, self.spec.steps // _LOG_RECORD_COUNT) == 0 or self.is_done
        is_reviewed = self.step % self._review_interval == 0
        if self._graph is not None and (is_logged or is_reviewed):
            metrics = self._graph.synchronize(state_will_change=is_reviewed)
        if is_reviewed:
            self._review_dictionary()
        if not is_logged:
            return None
        means = [self.reduce(value) for value in metrics.values()]
        dead_fraction, *values = torch.stack([self._dead_fraction, *means]).tolist()
        return {
            "step": self.step,
            "samples": self.step * self.spec.batch_size,
            "lr": self.spec.get_learning_rate(self.step - 1),
            "dead_fraction": dead_fraction,
        } | dict(zip(metrics, values, strict=True))

    def _prepare_step(self, number: int) -> tuple[Tensor, float, Step]:
        step = Step(number, number / self.spec.steps, self.reduce)
        self.sae.constrain_weights(step)
        return self.loader.get_batch(number), self.spec.get_learning_rate(number), step

    def _compute_step(self, x: Tensor, lr: float | Tensor, step: Step) -> Metrics:
        outcome = self.sae.train_step(x, step)
        first, *others = outcome.losses.values()
        loss = sum(others, first)
        if self._graph is None and not math.isfinite(float(self.reduce(loss.detach()))):
            raise TrainingDiverged(f"the loss is not finite at step {step.number}; try a lower lr")
        self.optimizer.step(loss, lr, self.reduce)
        firings = self.reduce(outcome.codes.count_firings() / len(x))
        self._firings += firings
        return {"fvu": outcome.error.detach() / self.sae.d_in, "l0": firings.sum()} | {
            f"loss/{name}": term.detach() for name, term in outcome.losses.items()
        }

    @torch.no_grad()
    def _review_dictionary(self) -> None:
        """Update the firing statistics, and apply the SAE's structural edit if it returns one."""
        self._require_finite_weights()
        firings = self._firings / self._review_interval
        self._firings.zero_()
        self._dead_fraction.copy_((firings == 0).float().mean())
        progress = self.step / self.spec.steps
        if not self.spec.revise or progress > _MAX_REVIEW_PROGRESS:
            return
        calls = itertools.count()

        def sample_rows(count: int) -> Tensor:
            return self.loader.sample_auxiliary_rows(count, "review", self.step, next(calls))

        generator = create_generator(self.spec.seed, "review", self.step)
        count_distinct = self.loader.auxiliary_source.distinct
        review = Review(
            progress, firings, sample_rows, generator, self.spec.samples, count_distinct
        )
        if (edit := self.sae.revise(review)) is not None:
            self.optimizer.apply_edit(edit)
        self.broadcast_state()  # GPU reductions are nondeterministic, so edits may differ by rank

    def broadcast_state(self) -> None:
        """Overwrite the state in every process with that of rank 0."""
        state = self.state_dict()
        self.distributed.broadcast(state.values())
        self.step = int(state["step"])

    def _require_finite_weights(self) -> None:
        """Check the weights, since the loss can stay finite: a NaN score passes no threshold."""
        if not all(weights.detach().sum().isfinite() for weights in self.sae.parameters()):
            raise TrainingDiverged(f"a weight is not finite at step {self.step}; try a lower lr")

    def state_dict(self) -> dict[str, Tensor]:
        """Return every tensor that the next step depends on, by name and without copying."""
        self._synchronize_graph()
        return self._get_tensors() | {"step": torch.tensor(self.step)}

    def _synchronize_graph(self) -> None:
        if self._graph is not None:
            self._graph.synchronize(state_will_change=True)

    def _get_tensors(self) -> dict[str, Tensor]:
        return (
            {f"sae.{name}": tensor for name, tensor in self.sae.state_dict().items()}
            | {f"optimiser.{name}": tensor for name, tensor in self.optimizer.state_dict().items()}
            | {"firings": self._firings, "dead_fraction": self._dead_fraction}
        )

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Copy a state dict, such as a checkpoint, into the trainer."""
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
        self.step = int(state["step"])

    def export(self) -> SAE:
        """Return a calibrated copy of the SAE in the input's units. Training is not affected."""
        self._synchronize_graph()
        self._require_finite_weights()
        return export_trained_sae(self.sae, self.loader, self.spec, self.step, self.split)
