"""Tests of the local workers' device assignment, with a mocked GPU count and process pool."""

import warnings
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch

from manifold_sae.studies import workers


@pytest.fixture
def set_gpu_count(monkeypatch):
    def set_count(gpu_count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)

    return set_count


@pytest.fixture
def pool_devices(monkeypatch):
    """The devices of the jobs that each mocked pool received. The job named "crash" kills it."""
    devices_by_pool = []

    class RecordingPool:
        def __init__(self, *_, **__):
            self.devices = []
            devices_by_pool.append(self.devices)

        def submit(self, _function, job):
            self.devices.append(job.device)
            future = Future()
            if job.directory.name == "crash":
                future.set_exception(workers.BrokenProcessPool())
            else:
                future.set_result(None)
            return future

        def shutdown(self, **_):
            pass

    monkeypatch.setattr(workers, "ProcessPoolExecutor", RecordingPool)
    return devices_by_pool


def run_jobs(names, device, worker_count):
    jobs = [workers.Job({}, Path(), Path(name), device, 1, None, None) for name in names]
    return list(workers.run_locally(jobs, worker_count))


@pytest.mark.parametrize(
    ("gpu_count", "device", "expected"),
    [
        (2, None, ["cuda:0", "cuda:1", "cuda:0"]),
        (4, "cuda", ["cuda:0", "cuda:1", "cuda:2"]),
        (2, "cuda:1", ["cuda:1"] * 3),
        (2, "cpu", ["cpu"] * 3),
        (1, "cuda", ["cuda"] * 3),
        (0, None, [None] * 3),
    ],
)
def test_workers_take_gpus_in_round_robin_order(
    set_gpu_count, pool_devices, gpu_count, device, expected
):
    set_gpu_count(gpu_count)
    assert len(run_jobs("abcdefgh", device, worker_count=3)) == 8
    assert [set(devices) for devices in pool_devices] == [{each} for each in expected]


def test_replacement_worker_keeps_gpu_of_crashed_worker(set_gpu_count, pool_devices):
    set_gpu_count(2)
    run_jobs(["a", "crash", "b", "c"], "cuda", worker_count=2)
    assert pool_devices == [["cuda:0", "cuda:0"], ["cuda:1"], ["cuda:1"]]


@pytest.mark.parametrize(("device", "expected"), [(None, 4), ("cuda", 4), ("cuda:2", 1)])
def test_default_worker_count_is_one_per_gpu(set_gpu_count, monkeypatch, device, expected):
    set_gpu_count(4)
    monkeypatch.setattr(workers, "resolve_device", lambda _: torch.device("cuda"))
    assert workers.choose_worker_count(1, device) == expected


def test_local_run_restores_warning_filters(pool_devices):
    filters = list(warnings.filters)
    run_jobs("ab", "cpu", worker_count=1)
    assert warnings.filters == filters
