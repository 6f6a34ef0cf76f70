"""Time and memory measurement, and the formatting of durations."""

import multiprocessing
import re
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

read_clock = time.perf_counter
"""A process that measures CPU time sets this to `get_cpu_seconds`."""


def get_cpu_seconds():
    """Return the CPU time of this process and of its terminated children."""
    return time.process_time() + get_child_usage()[0]


def get_child_usage():
    """Return the CPU seconds and the peak memory in GB of this process's terminated children."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def get_peak_memory():
    """Return the peak memory in GB. `ru_maxrss` would include the parent's memory at the fork."""
    kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return int(kibibytes) * 1024 / 1e9


def time_call(function):
    start = read_clock()
    function()
    return read_clock() - start


def time_median_call(function, min_seconds=0.6):
    """Return the median duration over at least two calls and `min_seconds`, after a warm-up."""
    function()
    durations = []
    while len(durations) < 2 or sum(durations) < min_seconds:
        durations.append(time_call(function))
    return median(durations)


def time_async_call(function, synchronize, total_seconds=0.5):
    """Return the median duration of a call that may only queue its work, over three batches."""

    def time_batch(call_count):
        start = read_clock()
        for _ in range(call_count):
            function()
        synchronize()
        return (read_clock() - start) / call_count

    time_batch(2)
    call_count = max(1, round(total_seconds / 3 / time_batch(2)))
    return median(time_batch(call_count) for _ in range(3))


def run_in_subprocess(function, *arguments):
    """Return the result of `function` in a new process, and its peak memory in GB. Linux only."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call_with_peak_memory, function, *arguments).result()


def _call_with_peak_memory(function, *arguments):
    return function(*arguments), get_peak_memory()


def format_duration(seconds):
    number, unit = (seconds, "s") if seconds >= 1 else (1000 * seconds, "ms")
    return f"{number:,.{(number < 100) + (number < 1)}f} {unit}"


def format_comparison(our_seconds, peer_seconds):
    """Return two table cells: the peer's duration, and its ratio to ours."""
    ratio = peer_seconds / our_seconds
    return format_duration(peer_seconds), f"{ratio:.{0 if ratio > 20 else 1}f}×"
