"""The step with fixed shapes, which a GPU replays as a CUDA graph."""

import gc
import weakref
from concurrent.futures import Future

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import manifold_sae as ms
from manifold_sae.core.errors import TrainingDiverged
from manifold_sae.ops import above
from manifold_sae.ops.codes import Capacity
from manifold_sae.ops.frames import orthonormalize_groups
from manifold_sae.ops.graphs import capture_graph
from manifold_sae.ops.select import reduce_identity, update_batch_threshold
from manifold_sae.saes import SAESpec, Step
from manifold_sae.saes.base import list_trainable_architectures
from manifold_sae.saes.relu import ReLU
from manifold_sae.sources import ArraySource
from manifold_sae.sources.device import PrefetchedSource, ResidentSource, move_to_device
from manifold_sae.training import TrainSpec, graph
from manifold_sae.training.optimizer import RowwiseAdam
from manifold_sae.training.trainer import Trainer

CPU = torch.device("cpu")
ARCHITECTURES = [(arch, {}) for arch in list_trainable_architectures()] + [("grouped", {"keep": 2})]


def build_trainer(arch, device, step_count=6, **options):
    source = ArraySource.from_data(
        torch.randn(2000, 16, generator=torch.Generator().manual_seed(0))
    )
    spec = TrainSpec(precision="float32", batch_size=64, samples=64 * step_count)
    sae = SAESpec(arch=arch, d_in=16, width=48, l0=4, options=options)
    trainer = Trainer(sae, spec, source, device)
    trainer._review_interval = step_count + 1
    add_structure(trainer.sae)
    return trainer


def add_structure(sae):
    """Add what reviews would learn: a group or a unit, and a path of three nodes."""
    if hasattr(sae, "kinds"):
        sae.groups[2:6], sae.kinds[2:6] = 2, 1
        assert sae.options.shapes[1].span == 4
    if hasattr(sae, "parents"):
        sae.parents[1], sae.parents[2:6] = 0, 1
    if sae.arch == "adaptive":
        sae.groups[2:6], sae.signed[2:6] = 2, True


def train_to_end(trainer):
    return [trainer.advance() for _ in range(trainer.step, trainer.spec.steps)]


@pytest.mark.parametrize(("arch", "options"), ARCHITECTURES)
def test_step_reads_no_value_and_has_no_data_dependent_shape(monkeypatch, arch, options):
    """Either one raises on the meta device, whose tensors have no values."""
    # Only this reference differs from its kernel in reading values.
    monkeypatch.setattr(orthonormalize_groups, "reference", lambda *_: None)
    trainer = build_trainer(arch, CPU, **options)
    sae, x = trainer.sae, torch.empty(64, 16, device="meta")
    assert sae.has_static_shapes
    sae.cached_structure = tree_map_only(torch.Tensor, lambda t: t.to("meta"), sae.read_structure())
    sae.to("meta").capacity = Capacity(512, x.new_zeros((), dtype=torch.int64))
    sae.constrain_weights(Step(0, 0.0))
    outcome = sae.train_step(x, Step(0, 0.0))
    RowwiseAdam(sae).step(sum(outcome.losses.values()), x.new_zeros(()), reduce_identity)
    assert outcome.codes.count_firings().shape == (48,)


class HostReadRecorder(TorchFunctionMode):
    """Lists the calls that make the host wait for a GPU."""

    NAMES = frozenset(
        [
            "item",
            "tolist",
            "cpu",
            "__bool__",
            "__float__",
            "__int__",
            "__index__",
            "nonzero",
            "unique",
            "bincount",
        ]
    )

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in self.NAMES and args[0].device.type == "cuda":
            self.calls.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("arch", list_trainable_architectures())
def test_trainer_does_not_wait_for_the_device_between_log_records(cuda, monkeypatch, arch):
    monkeypatch.setattr(orthonormalize_groups, "reference", lambda *_: None)
    trainer = build_trainer(arch, cuda, step_count=2000)
    trainer.advance()
    with HostReadRecorder() as recorder:
        assert [trainer.advance() for _ in range(4)] == [None] * 4
    assert recorder.calls == []


def test_static_shapes_are_not_inherited():
    assert ReLU.has_static_shapes
    assert not type("Custom", (ReLU,), {}).has_static_shapes


def select_by_histogram(scores, bias, per_row, hint, reduce, costs):
    update_batch_threshold(scores, bias, costs, per_row, threshold := torch.zeros(()))
    return above(scores, threshold - bias), threshold


@pytest.mark.parametrize(("arch", "options"), ARCHITECTURES)
def test_padding_does_not_change_training(cuda, monkeypatch, arch, options):
    padded, plain = (build_trainer(arch, device, **options) for device in (cuda, CPU))
    # The CPU's own batch threshold differs by an entry or two.
    monkeypatch.setattr("manifold_sae.saes.batchtopk.select_batch_topk", select_by_histogram)
    for actual, expected in zip(train_to_end(padded), train_to_end(plain), strict=True):
        assert actual == pytest.approx(expected, rel=1e-3)
    assert padded._graph is not None
    assert_close(padded.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-3, check_device=False)


@pytest.mark.parametrize("arch", ["jumprelu", "matryoshka", "grouped", "hierarchical", "adaptive"])
def test_overflow_repeats_the_steps_with_a_larger_capacity(cuda, monkeypatch, arch):
    monkeypatch.setattr("manifold_sae.training.trainer._LOG_RECORD_COUNT", 2)
    monkeypatch.setattr(graph, "_MIN_CAPACITY", 1)
    expected, actual = build_trainer(arch, cuda), build_trainer(arch, cuda)
    expected._graph._resize(64 * 48)
    actual._graph._resize(8)
    assert train_to_end(actual)[-1] == pytest.approx(train_to_end(expected)[-1], rel=1e-4)
    assert actual._graph.capacity.entry_count > 64 * 4
    assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)


def test_graph_is_captured_again_after_a_structural_edit(cuda):
    trainer = build_trainer("adaptive", cuda)
    trainer.advance()
    trainer.state_dict()["sae.gates"][8:] = torch.inf
    trainer._firings.zero_()
    train_to_end(trainer)
    assert trainer._firings[:8].any()
    assert not trainer._firings[8:].any()
    assert len(trainer._graph._structure.order) == 8


def test_a_non_finite_loss_stops_the_run_before_its_state_is_read(cuda, monkeypatch):
    monkeypatch.setattr("manifold_sae.training.trainer._LOG_RECORD_COUNT", 1)
    trainer = build_trainer("batchtopk", cuda)
    trainer.loader.get_batch(1)[0] = torch.nan
    for _ in range(3):
        trainer.advance()
    with pytest.raises(TrainingDiverged, match="from 0 to 2"):
        trainer.state_dict()


def test_a_trainer_is_freed_without_the_garbage_collector(cuda):
    trainer = build_trainer("topk", cuda)
    train_to_end(trainer)
    reference = weakref.ref(trainer)
    del trainer
    assert reference() is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")
def test_capture_succeeds_while_an_earlier_graph_is_cyclic_garbage(cuda):
    counter = torch.zeros((), device=cuda)
    replays = [capture_graph(lambda: counter.add_(1), cuda)]

    def increment_after_allocations():
        cycle = [replays.pop()]
        cycle.append(cycle)
        del cycle
        containers = [[] for _ in range(10 * gc.get_threshold()[0])]
        counter.add_(len(containers) > 0)

    capture_graph(increment_after_allocations, cuda)()
    assert counter == 1
    assert gc.isenabled()


@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_batch_threshold_selects_the_requested_count(scale):
    scores = torch.randn(512, 1000, generator=torch.Generator().manual_seed(0)) * scale
    update_batch_threshold(scores, torch.zeros(1000), None, 12.5, threshold := torch.zeros(()))
    assert above(scores, threshold).l0 == pytest.approx(12.5, rel=0.003)


@pytest.mark.parametrize(("row_count", "kind"), [(10, PrefetchedSource), (999, ResidentSource)])
def test_device_source_gives_the_stored_rows(cuda, row_count, kind):
    stored = ArraySource.from_data(torch.randn(100, 8).half())
    source = move_to_device(stored, cuda, row_count)
    assert type(source) is kind
    if kind is PrefetchedSource and not torch.cuda.is_available():
        source._executor.submit = lambda read, indices: build_future(read(indices))
    for key, start in [(1, 0), (1, 60), (1, 120), (2, 0), (1, 180), (1, 30)]:
        rows = source.rows(key, start, 60)
        assert rows.device == cuda
        assert torch.equal(rows.cpu(), stored.rows(key, start, 60))


def build_future(result):
    """The fake device is local to a thread."""
    (future := Future()).set_result(result)
    return future


def test_training_on_the_device_reaches_the_requested_l0(cuda):
    world = ms.load_world("tiny")
    sae = ms.train(world, "batchtopk", l0=3, samples=20 * 256, batch_size=256, device=cuda)
    assert sae.encode(world.sample(4000).x).l0 == pytest.approx(3, rel=0.05)
