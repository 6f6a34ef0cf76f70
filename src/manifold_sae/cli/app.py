"""The command registry, and the conversion of exceptions to messages and exit codes."""

import errno
import functools
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from manifold_sae.cli import language, pages, results, saes, sentences, studies, worlds
from manifold_sae.core.errors import UserError

_EXIT_USER_ERROR, _EXIT_INTERRUPTED = 2, 130
# Torch's CPU allocator raises a plain RuntimeError, which only its message identifies.
_TORCH_OUT_OF_MEMORY = "can't allocate memory|out of memory"

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # loading Rich would triple the time that --help takes
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(version("manifold-sae-bench"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train and score sparse autoencoders on features that lie on manifolds.

    Start with `msae bench`, and open the report at the path that it prints.
    """


def _classify_error(error: BaseException) -> tuple[str, int] | None:
    """Return the message and exit code for an expected error, or None for a bug."""
    from manifold_sae.core.files import is_disk_full, iterate_causes

    if disk_error := next(filter(is_disk_full, iterate_causes(error)), None):
        return f"Error: {_format_os_error(disk_error)}. Make room and rerun.", _EXIT_USER_ERROR
    if any(isinstance(cause, KeyboardInterrupt) for cause in iterate_causes(error)):
        return "Interrupted. Run the same command again to carry on.", _EXIT_INTERRUPTED
    if isinstance(error, UserError):
        return f"Error: {error}", _EXIT_USER_ERROR
    from_torch = isinstance(error, RuntimeError) and re.search(_TORCH_OUT_OF_MEMORY, str(error))
    if from_torch or isinstance(error, MemoryError):
        return "Error: out of memory; reduce --samples or --width", _EXIT_USER_ERROR
    # Typer exits silently on a broken pipe, as in `msae ... | head`.
    if isinstance(error, OSError) and error.errno != errno.EPIPE:
        return f"Error: {_format_os_error(error)}", _EXIT_USER_ERROR
    return None


def _format_os_error(error: Any) -> str:
    return (f"{error.filename}: " if error.filename else "") + str(error.strerror or error)


def _import_torch() -> None:
    """Import torch with SIGINT deferred: its C++ code would drop it and leave NumPy incomplete."""
    from manifold_sae.core.console import defer_interrupt

    with defer_interrupt():
        import torch  # noqa: F401


def _handle_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` to print expected errors as one line. Other errors keep their traceback."""

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        try:
            _import_torch()
            command(**arguments)
        except (Exception, KeyboardInterrupt) as error:
            if (outcome := _classify_error(error)) is None:
                raise
            message, code = outcome
            typer.echo(message, err=True)
            raise typer.Exit(code) from None

    return run_command


_COMMANDS: dict[str, Callable[..., None]] = {
    "bench": saes.bench,
    "world": worlds.world,
    "sample": worlds.sample,
    "train": saes.train,
    "eval": results.evaluate,
    "discover": results.discover,
    "page": pages.page,
    "export": saes.export,
    "collect": language.collect,
    "stream": language.stream,
    "explore": language.explore,
    "steer": language.steer,
    "embed": sentences.embed,
    "decompose": sentences.decompose,
    "difficulty": sentences.difficulty,
    "study": studies.study,
    "report": results.report,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(_handle_errors(_command))
