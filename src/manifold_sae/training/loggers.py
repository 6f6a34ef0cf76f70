"""Opt-in forwarding of a run's log records to TensorBoard or Weights & Biases."""

import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

from pydantic import NonNegativeInt

from manifold_sae.core.errors import UserError, match_name
from manifold_sae.core.extras import format_error_line, import_optional
from manifold_sae.core.files import read_document, write_document
from manifold_sae.core.spec import Spec

LoggerNames = str | Sequence[str] | None
Record = Mapping[str, Any]

STATE_FILE = "logger.json"


class LoggerState(Spec):
    """The content of `STATE_FILE`, in a logger's subdirectory of the run directory."""

    last_step: NonNegativeInt = 0
    """The last step that is known to be in the log."""
    run_id: str | None = None
    """The ID of the Weights & Biases run."""
    open_segment: str | None = None
    """The name of the directory that an offline Weights & Biases run is writing."""


class Logger:
    """A destination of log records that receives each step once, across resumptions."""

    name: ClassVar[str]
    """The value of `log`, and the name of the extra and of the subdirectory."""

    def __init__(self, directory: Path | None, final_step: int) -> None:
        self.directory, self.final_step = directory, final_step
        self._state_path = directory / self.name / STATE_FILE if directory else None
        state = LoggerState()
        if self._state_path and self._state_path.exists():
            state = LoggerState.parse(read_document(self._state_path, "logger"), self._state_path)
        self.state, self.last_step = state, state.last_step

    @property
    def is_complete(self) -> bool:
        return self.last_step >= self.final_step

    def open(self, stack: ExitStack, config: Mapping[str, Any]) -> None:
        """Start or resume the log of the run with `config`. Closing `stack` ends it."""
        raise NotImplementedError

    def _write_record(self, record: Record) -> None:
        raise NotImplementedError

    def log_record(self, record: Record) -> None:
        """Write `record`, unless its step was written before the run resumed."""
        if record["step"] > self.last_step:
            self._write_record(record)
            self.last_step = record["step"]

    def _update_state(self, **changes: Any) -> None:
        self.state = self.state.replace(**changes)
        if self._state_path:
            write_document(self._state_path, "logger", self.state.to_dict())


class TensorBoardLogger(Logger):
    """A writer of event files in the run directory."""

    name = "tensorboard"

    def open(self, stack: ExitStack, config: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if self.directory is None:
            raise UserError("log='tensorboard' writes to the run directory, but out=None")
        # `purge_step` hides a step that was written just before a kill, and is written again.
        writer = SummaryWriter(str(self.directory / self.name), purge_step=self.last_step + 1)
        self._writer = stack.enter_context(writer)

    def _write_record(self, record: Record) -> None:
        for key, value in record.items():
            if key != "step" and isinstance(value, Real):
                self._writer.add_scalar(key, value, record["step"])
        self._writer.flush()
        self._update_state(last_step=record["step"])


class WandbLogger(Logger):
    """A Weights & Biases run. Its project, entity and mode come from wandb's own settings."""

    name = "wandb"

    def open(self, stack: ExitStack, config: Mapping[str, Any]) -> None:
        import wandb

        self._retire_open_segment()
        self._update_state(run_id=self.state.run_id or secrets.token_hex(8), open_segment=None)
        # wandb's service process may have another working directory.
        directory = self.directory.resolve() if self.directory else None
        default_name = "/".join(directory.parts[-2:]) if directory else None
        try:
            run = wandb.init(
                dir=directory,
                id=self.state.run_id,
                name=os.environ.get("WANDB_NAME", default_name),
                config=dict(config),
                resume="allow",
                reinit="create_new",  # leaves the caller's own `wandb.run` unchanged
                settings={"console": "off"},
            )
        except wandb.Error as error:
            raise UserError(f"log='wandb' cannot start a run: {format_error_line(error)}") from None
        self._run = run
        # Not the run's own context manager, which prints a traceback for every exception.
        stack.callback(self._finish_run)
        if run.offline:
            self._update_state(open_segment=Path(run.dir).parent.name)
        else:  # the server's step is exact, even after a kill
            self.last_step = max(run.step - 1, 0)

    def _retire_open_segment(self) -> None:
        """Exclude a killed process's file from `wandb sync`, since its steps are written again."""
        for path in self.directory.glob(f"{self.name}/*/*.wandb") if self.directory else ():
            if path.parent.name == self.state.open_segment:
                path.rename(path.with_suffix(".incomplete"))

    def _finish_run(self) -> None:
        self._run.finish(exit_code=0 if self.is_complete else 1)
        # wandb buffers records until this point, and a kill loses the buffer.
        self._update_state(last_step=self.last_step, open_segment=None)

    def _write_record(self, record: Record) -> None:
        self._run.log(dict(record), step=record["step"], commit=True)


_LOGGERS: dict[str, type[Logger]] = {cls.name: cls for cls in (TensorBoardLogger, WandbLogger)}


def parse_logger_names(log: LoggerNames) -> tuple[str, ...]:
    """Validate the `log` argument of `train`, and check that each logger's extra is installed.

    Args:
        log: "tensorboard", "wandb", a list of them, or None.

    Returns:
        The distinct names.
    """
    requested = [] if log is None else list(log) if isinstance(log, list | tuple) else [log]
    names = tuple(sorted({match_name("logger", str(name), _LOGGERS) for name in requested}))
    for name in names:
        import_optional(name, name)
    return names


def open_loggers(
    stack: ExitStack,
    names: Iterable[str],
    directory: Path | None,
    config: Mapping[str, Any],
    records: Iterable[Record],
    final_step: int,
) -> list[Logger]:
    """Open the loggers that lack `final_step`, and write the earlier records that they lack.

    Args:
        stack: Closing it closes the loggers.
        names: The result of `parse_logger_names`.
        directory: The run directory, if there is one.
        config: The run's settings.
        records: The records of `metrics.jsonl`.
        final_step: The step of the finished run's last record.

    Returns:
        The open loggers.
    """
    loggers = [_LOGGERS[name](directory, final_step) for name in names]
    loggers = [logger for logger in loggers if not logger.is_complete]
    for logger in loggers:
        logger.open(stack, config)
    for record in records:
        for logger in loggers:
            logger.log_record(record)
    return loggers
