"""Execution of trials in local processes or on the workers of a Dask scheduler."""

import multiprocessing
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import psutil
import torch
from joblib import cpu_count
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor
from threadpoolctl import threadpool_limits

from manifold_sae.core.console import defer_interrupt
from manifold_sae.core.errors import UserError
from manifold_sae.core.extras import format_error_line, import_optional
from manifold_sae.core.files import is_disk_full
from manifold_sae.core.resources import resolve_device
from manifold_sae.pipelines.run_config import RunConfig
from manifold_sae.saes import SAE
from manifold_sae.saes.base import ARCHITECTURES, get_architecture
from manifold_sae.studies import parent_watchdog
from manifold_sae.studies.trial import Trial
from manifold_sae.training.loggers import LoggerNames

_BYTES_PER_WORKER = 1.5e9
_IDLE_TIMEOUT = 60  # seconds, after which an idle worker exits and frees its memory
_CONNECT_TIMEOUT = 10  # seconds
_job_lock = threading.Lock()  # a Dask worker may have threads, and thread limits are shared

Setup = Callable[[], None] | None
Outcomes = Generator[tuple["Job", str | None], None, None]
"""Each job in order of completion, with its failure message or None."""


@dataclass(frozen=True)
class Job:
    """The arguments that are serialized to a worker."""

    trial: dict[str, Any]
    """The unparsed trial, since a user-defined manifold cannot be parsed before `setup` runs."""
    study_directory: Path
    directory: Path
    device: str | None
    threads: int
    architecture: type[SAE] | None
    setup: Setup
    log: LoggerNames = None

    @classmethod
    def from_trial(
        cls,
        trial: Trial,
        study_directory: Path,
        device: str | None,
        threads: int,
        setup: Setup,
        log: LoggerNames = None,
    ) -> Self:
        """Build the job that executes `trial` in its subdirectory of `study_directory`."""
        arch = get_architecture(trial.sae.sae.arch) if isinstance(trial.sae, RunConfig) else None
        if arch and setup and arch.__module__ != "__main__":
            arch = None  # its module may not be importable in the worker until `setup` has run
        directory = trial.get_directory(study_directory)
        return cls(trial.to_dict(), study_directory, directory, device, threads, arch, setup, log)


def run_job(job: Job) -> str | None:
    """Run `job`, and return None or a failure message: one line, then a traceback for a bug.

    A full disk raises an exception, since every other job would fail too.
    """
    try:
        if not job.study_directory.is_dir():
            raise UserError(
                f"the worker cannot access {job.study_directory}; use a shared file system"
            )
        with _job_lock:
            if job.setup:
                job.setup()
            if job.architecture:  # a class from a script or notebook is not registered here
                ARCHITECTURES[job.architecture.arch.lower()] = job.architecture
            # Rounding depends on the thread count, and training amplifies the differences.
            torch.set_num_threads(job.threads)
            if (device := resolve_device(job.device)).type == "cuda":
                torch.cuda.set_device(device)  # Triton launches kernels on the current device
            with threadpool_limits(job.threads):
                Trial.parse(job.trial).execute(job.directory, job.device, job.log)
    except UserError as error:
        return format_error_line(error)
    except Exception as error:
        if is_disk_full(error):
            raise
        return f"{type(error).__name__}: {format_error_line(error)}\n\n{traceback.format_exc()}"
    return None


def list_worker_devices(device: str | None) -> list[str | None]:
    """List every CUDA GPU if `device` is None or "cuda" and there are several, else `device`."""
    is_any_gpu = device is None or str(device).lower() == "cuda"
    gpu_count = torch.cuda.device_count() if is_any_gpu and torch.cuda.is_available() else 0
    return [f"cuda:{index}" for index in range(gpu_count)] if gpu_count > 1 else [device]


def choose_worker_count(threads: int, device: str | None) -> int:
    """Return one worker per GPU, or as many as the CPU cores and available memory allow."""
    if resolve_device(device).type != "cpu":
        return len(list_worker_devices(device))
    by_memory = int(psutil.virtual_memory().available / _BYTES_PER_WORKER)
    return max(1, min(cpu_count() // threads, by_memory))


def run_locally(jobs: Sequence[Job], worker_count: int) -> Outcomes:
    """Run `jobs` in `worker_count` local processes, which take the GPUs in round-robin order.

    Each worker has a separate pool, so that a worker that dies fails only its own job.
    """
    pending = deque(jobs)
    running: dict[Future[str | None], tuple[Job, int, ProcessPoolExecutor]] = {}
    pools: list[ProcessPoolExecutor] = []
    worker_end, parent_end = multiprocessing.Pipe(duplex=False)
    watchdog = {"initializer": parent_watchdog.start_watchdog, "initargs": (worker_end,)}

    def submit_next_job(worker_index: int, pool: ProcessPoolExecutor | None = None) -> None:
        if not pending:
            return
        job = pending.popleft()
        devices = list_worker_devices(job.device)
        job = replace(job, device=devices[worker_index % len(devices)])
        limits = {"NUMBA_NUM_THREADS": str(job.threads), "OMP_NUM_THREADS": str(job.threads)}
        with defer_interrupt(), parent_watchdog.block_sigint():
            if pool is None:
                pool = ProcessPoolExecutor(1, timeout=_IDLE_TIMEOUT, env=limits, **watchdog)
                pools.append(pool)
            running[pool.submit(run_job, job)] = job, worker_index, pool

    with warnings.catch_warnings(), parent_end, worker_end:
        # Between jobs, loky replaces a worker whose memory has grown. The warning is harmless.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning)
        try:
            for worker_index in range(worker_count):
                submit_next_job(worker_index)
            while running:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    job, worker_index, pool = running.pop(future)
                    try:
                        failure = future.result()
                        submit_next_job(worker_index, pool)
                    except BrokenProcessPool as error:
                        failure = f"the worker process died, possibly out of memory\n\n{error}"
                        submit_next_job(worker_index)
                    yield job, failure
        finally:
            try:
                if running:
                    parent_end.close()
                    wait(running)  # until the workers have saved, or a second Ctrl-C
            finally:
                for pool in pools:
                    pool.shutdown(kill_workers=True)


def run_on_dask(jobs: Sequence[Job], address: str) -> Outcomes:
    """Run `jobs` on a Dask cluster. If a worker dies, another worker resumes its job."""
    distributed = import_optional("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot reach a Dask scheduler at {address}: {format_error_line(error)}"
        ) from None
    with client:
        futures = {
            client.submit(run_job, job, pure=False, priority=-index): job
            for index, job in enumerate(jobs)
        }
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                failure = future.result()
            except Exception as error:  # the job killed several workers, or the scheduler stopped
                if is_disk_full(error):
                    raise
                failure = f"{type(error).__name__}: {format_error_line(error)}"
            yield futures[future], failure
