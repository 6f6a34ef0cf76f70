"""A runner of jobs under memory and CPU time limits, which prints the result of each.

Standard input is JSON that maps each job, an `msae` command or a Python expression, to its CPU time
limit in seconds.
"""

import json
import resource
import shlex
import signal
import sys

import numpy as np
import psutil
import torch
from typer.testing import CliRunner

import manifold_sae as ms
from manifold_sae.cli.app import app
from manifold_sae.geometry import homology
from manifold_sae.language.texts import DocumentReader
from manifold_sae.saes import SAESpec

MEMORY_LIMIT_BYTES = 600 * 10**6


class CpuTimeout(BaseException):
    """A CPU timeout. It derives from `BaseException` so that the package does not catch it."""


def raise_timeout(*_):
    raise CpuTimeout


def build_wide_sae():
    sae = SAESpec(arch="topk", d_in=4, width=2**16, l0=4).build().requires_grad_(False)
    sae.initialise(torch.randn(64, 4), torch.Generator().manual_seed(0))
    return sae


def run_job(line):
    if line.startswith("msae"):
        result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
        return f"exit {result.exit_code}: {result.stderr}"
    names = {
        "ms": ms,
        "np": np,
        "torch": torch,
        "DocumentReader": DocumentReader,
        "homology": homology,
    }
    return f"returned {eval(line, names | {'build_wide_sae': build_wide_sae})}"


def main():
    torch.set_num_threads(1)
    # Load libraries and compiled kernels first, so that the limits apply only to the jobs.
    for name in ms.__all__:
        getattr(ms, name)
    ms.evaluate(ms.train("tiny", "topk", samples=2048, out="sae"), "tiny", 1000, geometry=False)
    ms.train(np.eye(48), "topk", samples=1)
    homology(np.random.default_rng(0).normal(size=(200, 3)), 10)
    signal.signal(signal.SIGPROF, raise_timeout)
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    for line, seconds in json.load(sys.stdin).items():
        resource.setrlimit(
            resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY_LIMIT_BYTES, hard)
        )
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            result = run_job(line)
        except (Exception, CpuTimeout) as error:
            result = f"{type(error).__name__}: {error}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([line, result]), flush=True)


if __name__ == "__main__":
    main()
