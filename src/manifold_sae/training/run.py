"""`train`: the training loop, its progress bar, and the run directory that makes it resumable."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch

from manifold_sae.core.console import defer_interrupt, show_progress
from manifold_sae.core.errors import UserError, build_unknown_name_error
from manifold_sae.core.files import (
    PathLike,
    append_line,
    lock_output_directory,
    remove_file,
    write_text,
)
from manifold_sae.core.resources import require_memory, resolve_device
from manifold_sae.core.tensors import read_tensors, write_tensors
from manifold_sae.saes import SAE, SAESpec
from manifold_sae.saes.base import SPEC_FILE, get_architecture, read_sae
from manifold_sae.saes.fingerprint import fingerprint_architecture
from manifold_sae.sources import ArraySource, Source
from manifold_sae.sources.migration import migrate_source_identity, predates_splits
from manifold_sae.sources.splits import RowSplit, split_rows
from manifold_sae.sources.streamed import ActivationStream
from manifold_sae.training.distributed import DistributedContext
from manifold_sae.training.loader import STATISTICS_ROW_COUNT
from manifold_sae.training.loggers import Logger, LoggerNames, open_loggers, parse_logger_names
from manifold_sae.training.shuffle_buffer import ShuffleBuffer
from manifold_sae.training.spec import TrainSpec
from manifold_sae.training.trainer import Trainer
from manifold_sae.worlds import World, open_source

DEFAULT_ARCH = "adaptive"
METRICS_FILE = "metrics.jsonl"
CHECKPOINT_FILE = "checkpoint.safetensors"

Observer = Callable[[Trainer, dict[str, Any]], None]


def train(
    source: Any,
    arch: str | type[SAE] = DEFAULT_ARCH,
    width: int | None = None,
    l0: float | None = None,
    *,
    device: str | torch.device | None = None,
    out: PathLike | None = None,
    progress: bool = True,
    checkpoint_seconds: float = 60.0,
    observer: Observer | None = None,
    log: LoggerNames = None,
    **settings: Any,
) -> SAE:
    """Train an SAE on a world, on stored activations or on a stream.

    For stored rows, outliers are excluded and a validation split is held out. The SAE's `metadata`
    has their counts, `training_fvu` and `validation_fvu`. Under `torchrun`, every process makes the
    same call, and they train one SAE together.

    Args:
        source: A world, an [n, d] tensor or array, a file or directory of activations, or the
            result of `stream_activations`.
        arch: An architecture's name or class.
        width: The number of latents. The default is the world's, or else 8·d.
        l0: The mean number of non-zero latents per row. The default is the world's, or else min(32,
            d/4).
        device: The default is a GPU if there is one.
        out: A run directory for checkpoints and the result. The same call resumes an unfinished
            run, or returns the result of a finished one.
        progress: Whether to show a progress bar.
        checkpoint_seconds: The interval between checkpoints.
        observer: Called with the trainer and each log record, to which it may add keys.
        log: "tensorboard", "wandb" or a list of both, which also receive the log records. It is not
            part of the run's identity, so it may be added to an unfinished or finished run.
        **settings: Fields of `TrainSpec` (`samples`, `seed`, `batch_size`, `lr`, ...) and of the
            architecture's `Options`.

    Returns:
        The trained SAE, which takes inputs in the units of `source`.
    """
    logger_names = parse_logger_names(log)
    training = TrainSpec.parse({k: v for k, v in settings.items() if k in TrainSpec.model_fields})
    is_stream = isinstance(source, ActivationStream)
    data = ShuffleBuffer(source, training) if is_stream else open_source(source)
    options = {k: v for k, v in settings.items() if k not in TrainSpec.model_fields}
    spec, resolved_device = build_sae_spec(data, arch, width, l0, options), resolve_device(device)
    _require_training_memory(spec, training.batch_size)
    distributed = DistributedContext.from_environment(resolved_device)
    if is_stream and (world_size := distributed.world_size) > 1:
        raise UserError(f"a stream needs one process, not {world_size=}; use `device_map` instead")
    identity: dict[str, Any] = {"sae": spec.to_dict(), "training": training.to_dict()}
    if out is not None or distributed.world_size > 1:
        identity["source"] = data.identity()
        distributed.require_same_identity(identity)
        identity["architecture"] = fingerprint_architecture(
            get_architecture(spec.arch), spec.options
        )
    if not distributed.is_main_process:
        out, progress, logger_names = None, False, ()
    split: RowSplit | None = None
    if isinstance(data, ArraySource) and distributed.reduce_any(
        out is not None and predates_splits(out, "run")
    ):
        split = split_rows(data, validation_fraction=0, exclude_outliers=False)
        if training.validation_fraction == 0:
            del identity["training"]["validation_fraction"]
    elif isinstance(data, ArraySource):
        split = split_rows(data, training.validation_fraction, training.exclude_outliers)
        identity["split"] = split.identity()

    def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
        return {"architecture": identity["architecture"]} | migrate_source_identity(record, data)

    lock = (
        nullcontext()
        if out is None
        else lock_output_directory(out, "run", identity, migrate_record=migrate_record)
    )
    with lock as directory, ExitStack() as logger_stack:
        records = read_metrics(directory) if directory and logger_names else []
        loggers = open_loggers(
            logger_stack, logger_names, directory, identity, records, training.steps
        )
        if distributed.reduce_any(directory is not None and _is_finished(directory)):
            if directory and isinstance(data, ShuffleBuffer):
                data.require_same_input(directory)
            sae = (read_sae(directory) if directory else spec.build()).to(distributed.device)
            distributed.broadcast(sae.state_dict().values())
            return sae.requires_grad_(False).eval()
        if isinstance(data, ShuffleBuffer):
            data.start(directory, progress)
        rows = split.training if split else data
        trainer = Trainer(spec, training, rows, distributed.device, distributed, split)
        if directory:
            _resume_from_checkpoint(trainer, directory)
        trainer.broadcast_state()
        with defer_interrupt() as interrupt:
            _run_training_loop(
                trainer, directory, progress, checkpoint_seconds, observer, loggers, interrupt
            )
            if interrupt.is_set():
                logger_stack.close()  # SIGTERM ends the process without unwinding the stack
        sae = trainer.export()
        if directory:
            sae.write_into(directory)
            remove_file(directory / CHECKPOINT_FILE)
        return sae


def _require_training_memory(spec: SAESpec, batch_size: int) -> None:
    # Two weight matrices, their momenta and an exported copy; a batch, and its scores twice.
    step_bytes = 8 * spec.width * (3 * spec.d_in + batch_size) + 4 * spec.d_in * batch_size
    require_memory(
        max(step_bytes, 8 * spec.d_in * STATISTICS_ROW_COUNT),
        f"training {spec.width:,} latents on {spec.d_in:,} dimensions in batches of {batch_size:,}",
    )


def _is_finished(directory: Path) -> bool:
    return (directory / SPEC_FILE).exists() and not (directory / CHECKPOINT_FILE).exists()


def build_sae_spec(
    source: Source,
    arch: str | type[SAE],
    width: int | None,
    l0: float | None,
    options: dict[str, Any],
) -> SAESpec:
    """Build the spec that `train` uses, with every default filled in.

    Args:
        source: The training data.
        arch: An architecture's name or class.
        width: The number of latents, or None for the default.
        l0: The target L0, or None for the default.
        options: Fields of the architecture's `Options`.

    Returns:
        The validated spec.
    """
    cls = get_architecture(arch) if isinstance(arch, str) else arch
    if isinstance(source, World):
        width = source.spec.defaults.width if width is None else width
        l0 = source.spec.defaults.l0 if l0 is None else l0
    width = 8 * source.d if width is None else width
    l0 = max(1, min(32, source.d // 4, width)) if l0 is None else l0
    for name in options.keys() - cls.Options.model_fields.keys():
        known = [*TrainSpec.model_fields, *cls.Options.model_fields]
        raise build_unknown_name_error(f"setting of '{cls.arch}':", name, known)
    options = cls.Options.parse(options, f"options of '{cls.arch}'").to_dict()
    return SAESpec.parse(
        {"arch": cls.arch, "d_in": source.d, "width": width, "l0": l0, "options": options}
    )


def read_metrics(folder: PathLike) -> list[dict[str, Any]]:
    """Read the log of a run, ignoring an incomplete last line.

    Args:
        folder: The run directory.

    Returns:
        One record for each logged step.
    """
    path = Path(folder, METRICS_FILE).expanduser()
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def _resume_from_checkpoint(trainer: Trainer, directory: Path) -> None:
    if (directory / CHECKPOINT_FILE).exists():
        checkpoint = read_tensors(directory / CHECKPOINT_FILE)
        trainer.load_state_dict(trainer.sae.migrate_checkpoint(checkpoint))
    if (directory / METRICS_FILE).exists():
        kept = (line for line in read_metrics(directory) if line["step"] <= trainer.step)
        write_text(directory / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in kept))


def _run_training_loop(
    trainer: Trainer,
    directory: Path | None,
    progress: bool,
    checkpoint_seconds: float,
    observer: Observer | None,
    loggers: list[Logger],
    interrupt: threading.Event,
) -> None:
    batch_size, saved_at = trainer.spec.batch_size, time.monotonic()
    total, done = trainer.spec.steps * batch_size, trainer.step * batch_size
    with show_progress(trainer.sae.arch, total, done, progress) as update_bar:
        while not trainer.is_done and not trainer.distributed.reduce_any(interrupt.is_set()):
            if record := trainer.advance():
                if observer:
                    observer(trainer, record)
                update_bar(record["samples"], f"FVU {record['fvu']:.3f}  L0 {record['l0']:.1f}")
                if directory:
                    append_line(directory / METRICS_FILE, json.dumps(record))
                for logger in loggers:
                    logger.log_record(record)
            if directory and time.monotonic() - saved_at > checkpoint_seconds:
                _write_checkpoint(trainer, directory)
                saved_at = time.monotonic()
        if trainer.distributed.reduce_any(interrupt.is_set()):
            interrupt.set()  # the signal may have reached only another process
        if directory and interrupt.is_set():
            _write_checkpoint(trainer, directory)


def _write_checkpoint(trainer: Trainer, directory: Path) -> None:
    """Write the state before the SAE, since an SAE without a checkpoint marks a finished run."""
    sae = trainer.export()  # raises on non-finite weights, before they overwrite the checkpoint
    write_tensors(directory / CHECKPOINT_FILE, trainer.state_dict())
    sae.write_into(directory)
