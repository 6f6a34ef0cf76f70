"""A watchdog that makes local workers save and exit when their parent process stops.

A worker imports this module first, so it must not import torch.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from typing import Any


def start_watchdog(connection: Any) -> None:
    """Start a thread that raises SIGTERM in this worker when the parent closes `connection`."""

    def terminate_on_close() -> None:
        with suppress(EOFError, OSError):
            connection.recv()
        signal.raise_signal(signal.SIGTERM)  # training defers SIGTERM until it has saved

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles Ctrl-C
    threading.Thread(target=terminate_on_close, daemon=True).start()


@contextmanager
def block_sigint() -> Iterator[None]:
    """Block SIGINT, so that new child processes ignore it before they call `start_watchdog`."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # its first start would unblock SIGINT
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
