"""One measurement of `speed_table`, printed as JSON. Imports are minimal, to limit overhead.

python -m benchmarks.speed_process python ARGUMENT...    the cost of a child Python process
python -m benchmarks.speed_process job NAME              a job in this process, then its peers
"""

import json
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import timing


def measure_process(*arguments):
    """Measure a child process. Its peak memory includes its parent's, so the parent is small."""
    subprocess.run([sys.executable, *arguments], check=True)
    cpu_seconds, peak_memory = timing.get_child_usage()
    return {"seconds": cpu_seconds, "peak": peak_memory}


def measure_job(name):
    from benchmarks.speed_jobs import JOBS, SIZES

    timing.read_clock = timing.get_cpu_seconds
    sizes = dict(zip(SIZES, JOBS[name].sizes, strict=True))

    def measure_size(size):
        with chdir(size), TemporaryDirectory() as directory:
            duration = timing.time_call(
                lambda: JOBS[name].function(sizes[size], Path(directory, "out"))
            )
        return duration, timing.get_peak_memory()

    _, small_peak = measure_size("small")
    first_call_seconds = timing.get_cpu_seconds()
    (small, _), (large, large_peak) = measure_size("small"), measure_size("large")

    from benchmarks.speed_peer_jobs import PEER_JOBS

    peers = {}
    for size in SIZES if name in PEER_JOBS else ():
        with chdir(size):
            for peer, duration in PEER_JOBS[name](sizes[size]).items():
                peers.setdefault(peer, []).append(duration)
    peaks = [small_peak, large_peak]
    return {"first": first_call_seconds, "seconds": [small, large], "peaks": peaks, "peers": peers}


if __name__ == "__main__":
    measure = {"python": measure_process, "job": measure_job}[sys.argv[1]]
    print("\n" + json.dumps(measure(*sys.argv[2:])))
