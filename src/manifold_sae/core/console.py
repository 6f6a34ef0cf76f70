"""Progress bars on standard error, and deferred handling of SIGINT and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress, TextColumn

# A signal is deferred only if it has its default handler.
_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


@contextmanager
def show_progress(
    label: str, total: int | None, done: int = 0, visible: bool = True
) -> Iterator[Callable[[int, str], None]]:
    """Show a progress bar on standard error.

    Args:
        label: The text before the bar.
        total: The number of work items, or None if unknown.
        done: The number of items already completed.
        visible: Whether to render the bar.

    Yields:
        A callback that takes the completed count and a status string.
    """
    _, *default_columns = Progress.get_default_columns()
    label_column = TextColumn(label, markup=False)
    status_column = TextColumn("{task.description}", markup=False)
    console = Console(stderr=True)
    columns = (label_column, *default_columns, status_column)
    bar = Progress(
        *columns, console=console, refresh_per_second=2, redirect_stdout=False, disable=not visible
    )
    with bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda count, status: bar.update(task, completed=count, description=status)


@contextmanager
def defer_interrupt() -> Iterator[threading.Event]:
    """Defer SIGINT (Ctrl-C) and SIGTERM until the block exits. A second SIGINT is not deferred.

    Yields:
        An event that either signal sets. Setting it explicitly is equivalent to SIGINT.
    """
    interrupted, is_terminated = threading.Event(), False
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = _DEFAULT_HANDLERS if is_main_thread else {}
    signals = [number for number in handlers if signal.getsignal(number) is handlers[number]]

    def handle_signal(number: int, _: object) -> None:
        nonlocal is_terminated
        interrupted.set()
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        else:
            is_terminated = True

    try:
        for number in signals:
            signal.signal(number, handle_signal)
        yield interrupted
    finally:
        for number in signals:
            signal.signal(number, _DEFAULT_HANDLERS[number])
    if is_terminated:
        signal.raise_signal(signal.SIGTERM)
    if interrupted.is_set():
        raise KeyboardInterrupt
