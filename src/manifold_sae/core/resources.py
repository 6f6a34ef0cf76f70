"""Device selection, and memory checks that run before a job starts."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from manifold_sae.core.errors import UserError

_MIN_CHECKED_BYTES = 2**24  # bytes; below this, the check costs more than the job
_CGROUP_MEMBERSHIP_FILE, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CGROUP_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # versions 2 and 1


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Resolve a device name, and check that the device is usable.

    Args:
        name: A CPU or CUDA device, case-insensitive. None selects CUDA if it is available.

    Returns:
        The device.

    Raises:
        UserError: If the device has another type, such as `mps`, or is unavailable.
    """
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    normalized = str(name).lower()
    if normalized.partition(":")[0] not in ("cpu", "cuda"):
        raise UserError(f"cannot use device '{name}': the device type must be 'cpu' or 'cuda'")
    try:
        return torch.empty(0, device=normalized).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"cannot use device '{name}': {str(error).splitlines()[0]}") from None


def require_memory(size: float, job: str) -> None:
    """Raise `UserError` if a job cannot fit in the available memory.

    Args:
        size: A lower bound on the additional bytes required, so a job that fits is never rejected.
        job: The job's description, for the error message.
    """
    if size <= _MIN_CHECKED_BYTES:
        return
    available, limit_name = min(_iterate_available_memory())
    if size > available:
        raise UserError(
            f"{job} needs at least {_format_bytes(size)} of memory, "
            f"and {limit_name} leaves {_format_bytes(available)}"
        )


def _iterate_available_memory() -> Iterator[tuple[int, str]]:
    """Yield the available bytes and the name of each memory limit, ignoring other processes."""
    process = psutil.Process()
    usage = process.memory_info()
    private_bytes = usage.rss - getattr(usage, "shared", 0)  # file mappings can be paged out
    yield psutil.virtual_memory().total - private_bytes, "this machine"
    if sys.platform != "linux":
        return
    for limit in _read_cgroup_limits():
        yield limit - private_bytes, "the limit of this container or job (its cgroup)"
    limits = {"-v": (psutil.RLIMIT_AS, usage.vms), "-d": (psutil.RLIMIT_DATA, usage.data)}
    for flag, (kind, used_bytes) in limits.items():
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            yield limit - used_bytes, f"ulimit {flag}"


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and its ancestors, which schedulers set per job."""
    if not _CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for directory in (group, *group.parents) if controller in _CGROUP_LIMIT_FILES else ():
            with suppress(OSError, ValueError):  # not mounted, or "max"
                limit_file = _CGROUP_ROOT / controller / directory / _CGROUP_LIMIT_FILES[controller]
                yield int(limit_file.read_text())


def _format_bytes(size: float) -> str:
    megabytes = max(0, int(size) // 10**6)
    return f"{megabytes:,} MB" if megabytes < 10_000 else f"{megabytes // 1000:,} GB"
