import signal

import pytest
import torch

from manifold_sae.core.console import defer_interrupt
from manifold_sae.core.errors import UserError
from manifold_sae.core.resources import require_memory, resolve_device
from manifold_sae.core.seeds import create_generator, derive_seed
from manifold_sae.core.spec import Spec
from manifold_sae.core.tensors import as_float32, hash_tensors


class Inner(Spec):
    rate: float = 0.5


class Outer(Spec):
    width: int
    inner: Inner = Inner()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"widht": 1}, "a.toml: unknown key 'widht'; did you mean 'width'?"),
        ({"width": 1, "inner": {"Rate": 1}}, "inner: unknown key 'Rate'; did you mean 'rate'?"),
        ({"width": "wide"}, "width: .*got 'wide'"),
        ({"width": 1, "inner": {"rate": float("nan")}}, "inner.rate: .*finite"),
        ({}, "width: Field required"),
    ],
)
def test_spec_parse_reports_first_error(data, message):
    with pytest.raises(UserError, match=message):
        Outer.parse(data, "a.toml")


def test_spec_round_trips_and_digest_ignores_defaults():
    spec = Outer(width=3, inner=Inner(rate=0.25))
    assert Outer.parse(spec.to_dict()) == spec
    assert spec.replace(inner={"rate": 0.5}).digest() == Outer(width=3).digest() != spec.digest()
    with pytest.raises(UserError):
        spec.replace(width=1.5)


def test_derived_seeds_are_distinct_and_deterministic():
    labels = [(0,), (1,), (0, "a"), (0, "b"), (0, "a", 1), (-1, "a"), (2**70,)]
    seeds = {derive_seed(*name) for name in labels}
    assert len(seeds) == len(labels)
    assert all(0 <= seed < 2**63 for seed in seeds)
    assert torch.equal(*(torch.rand(3, generator=create_generator(0, "a")) for _ in range(2)))


def test_as_float32_accepts_finite_values_whose_sum_overflows():
    assert as_float32(torch.full((9,), 3e38)).isfinite().all()


def test_hash_tensors_depends_on_names_and_values_but_not_order():
    one, two = torch.ones(2), torch.full((2,), 2.0)
    assert hash_tensors({"a": one, "b": two}) == hash_tensors({"b": two, "a": one})
    assert len({hash_tensors({"a": one}), hash_tensors({"b": one}), hash_tensors({"a": two})}) == 3


def test_unavailable_device_and_excessive_memory_are_rejected():
    assert resolve_device("CPU") == torch.device("cpu")
    for name in ("gpu", "cuda:99"):
        with pytest.raises(UserError, match=f"cannot use device '{name}'"):
            resolve_device(name)
    with pytest.raises(UserError, match="this job needs at least 1,000,000 GB"):
        require_memory(10**15, "this job")


@pytest.mark.parametrize("device", ["mps", "MPS:0", "xpu", "meta", torch.device("meta")])
def test_resolve_device_rejects_types_other_than_cpu_and_cuda(device):
    with pytest.raises(UserError, match=f"cannot use device '{device}': .* 'cpu' or 'cuda'"):
        resolve_device(device)


@pytest.mark.parametrize(("signal_count", "is_completion_expected"), [(1, True), (2, False)])
def test_defer_interrupt_defers_only_first_sigint(
    interruptible, signal_count, is_completion_expected
):
    is_completed = False
    with pytest.raises(KeyboardInterrupt), defer_interrupt() as interrupted:
        for _ in range(signal_count):
            signal.raise_signal(signal.SIGINT)
        is_completed = interrupted.is_set()
    assert is_completed == is_completion_expected
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
