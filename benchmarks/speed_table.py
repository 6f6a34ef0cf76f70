"""CPU time and memory of every command and architecture, at a small and a large size.

Each job runs on one thread, in Python and on the command line. Its time is CPU seconds, including
child processes, so the machine need not be idle. Linux only.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import REPOSITORY_ROOT
from benchmarks.speed_jobs import ARCHS, COMMANDS, JOBS, SIZES, write_inputs
from benchmarks.tables import print_tables
from benchmarks.timing import format_comparison, format_duration

THREAD_POOLS = ("OMP", "MKL", "OPENBLAS", "NUMBA", "RAYON")
ENVIRONMENT = os.environ | {f"{pool}_NUM_THREADS": "1" for pool in THREAD_POOLS}
ENVIRONMENT |= {"NUMBA_DEBUG_CACHE": "1", "CUDA_VISIBLE_DEVICES": ""}
ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
# Jobs run in their input directories, so the import paths must be absolute.
IMPORT_PATHS = [REPOSITORY_ROOT, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
ENVIRONMENT["PYTHONPATH"] = os.pathsep.join(str(Path(path).resolve()) for path in IMPORT_PATHS)
SUFFIXES = {"sample": ".npy", "report": ".html"}


def prepare_inputs(store, size):
    directory = store.work_directory / size
    if not (directory / "x.npy").exists():
        directory.mkdir(parents=True, exist_ok=True)
        write_inputs(directory, size)
    return directory


def run_measurement(arguments, directory, output_path=None):
    """Return the result of speed_process.py. Repeat a run that compiled kernels."""
    command = [sys.executable, "-m", "benchmarks.speed_process", *arguments]
    for _ in range(2):
        if output_path and output_path.is_dir():
            shutil.rmtree(output_path)
        elif output_path:
            output_path.unlink(missing_ok=True)
        process = subprocess.run(
            command, cwd=directory, env=ENVIRONMENT, text=True, capture_output=True
        )
        if process.returncode:
            raise RuntimeError(
                f"arguments={arguments} exited with code {process.returncode}:\n{process.stderr}"
            )
        if "data saved to" not in process.stdout:
            return json.loads(process.stdout.splitlines()[-1])
    raise RuntimeError(f"arguments={arguments} compiles kernels on every run")


def prepare_dependencies(store, job):
    for size in SIZES:
        for name in JOBS[job].list_dependencies():
            if not (prepare_inputs(store, size) / name).exists():
                time_command(store, name, size)
        prepare_inputs(store, size)


def time_command(store, job, size):
    prepare_dependencies(store, job)
    line = JOBS[job].command_line.format(n=JOBS[job].sizes[SIZES.index(size)]).replace("@", "")
    output_path = prepare_inputs(store, size) / (job + SUFFIXES.get(job, ""))
    line += "" if job.startswith("eval") else f" --out {output_path.name}"
    return run_measurement(
        ["python", "-m", "manifold_sae.cli", *line.split()], output_path.parent, output_path
    )


def time_python(store, job):
    prepare_dependencies(store, job)
    return run_measurement(["job", job], store.work_directory)


def time_startup(arguments):
    return run_measurement(["python", *arguments], REPOSITORY_ROOT)


def tabulate_startup(store):
    """Time a new process that only imports."""
    yield "process", "time", "peak memory"
    ours = "import manifold_sae as ms; ms.load_world, ms.train, ms.evaluate, ms.discover"
    for label, arguments in {
        "`msae --help`": ["-m", "manifold_sae.cli", "--help"],
        "`import torch`": ["-c", "import torch"],
        "ours, ready to train, evaluate and discover": ["-c", ours],
        "`import sae_lens`": ["-c", "import sae_lens"],
        "`import sparsify`": ["-c", "import sparsify"],
    }.items():
        cost = store.get_timing(time_startup, thread_count=1, arguments=arguments)
        yield label, format_duration(cost["seconds"]), f"{cost['peak']:.2f} GB"


HEADER = "command line, s", "peak, GB", "Python, s", "growth"


def generate_cells(store, job):
    command_costs = [
        store.get_timing(time_command, store, thread_count=1, job=job, size=size) for size in SIZES
    ]
    python_costs = store.get_timing(time_python, store, thread_count=1, job=job)

    def format_sizes(values, digits):
        return " → ".join(f"{value:.{digits}f}" for value in values)

    yield format_sizes([cost["seconds"] for cost in command_costs], 1)
    yield f"{max(cost['peak'] for cost in command_costs):.1f}"
    yield format_sizes(python_costs["seconds"], 2)
    yield f"{python_costs['seconds'][1] / python_costs['seconds'][0]:.1f}×"
    yield "; ".join(
        f"{peer} "
        + " → ".join(
            format_comparison(*pair)[1] for pair in zip(python_costs["seconds"], times, strict=True)
        )
        for peer, times in python_costs["peers"].items()
    )


def tabulate_commands(store):
    """Time each command, small → large."""
    yield "job", "size", *HEADER, "peer's time over ours"
    for name, job in COMMANDS.items():
        small, large = (n if isinstance(n, str) else f"{n:,}" for n in job.sizes)
        yield name, f"{job.unit}: {small} → {large}", *generate_cells(store, name)


def tabulate_architectures(store):
    """Time training on an array, small → large."""
    yield "architecture", *HEADER, "peer's time over ours"
    for arch in ARCHS:
        yield arch, *generate_cells(store, arch)


def run_benchmark(parser, arguments):
    tables = (tabulate_startup, tabulate_architectures, tabulate_commands)
    print_tables(tables, parser, arguments, "speed_table")
