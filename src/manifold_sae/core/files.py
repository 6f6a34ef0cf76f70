"""Atomic writes, versioned JSON documents and locking of output directories."""

import errno
import glob
import json
import os
import secrets
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from manifold_sae.core.errors import UserError
from manifold_sae.core.limits import MAX_TOML_LENGTH, parse_toml

PathLike = str | os.PathLike[str]
RecordMigration = Callable[[dict[str, Any]], Mapping[str, Any]]

FORMAT_VERSION = 1
_LOCK_FILE = ".lock"
_TEMP_SUFFIX = ".partial"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` when the block succeeds.

    Existing temporary files of `path` are removed. They belong to a killed process or to a
    concurrent writer, which then fails, so two writers never share a file.

    Args:
        path: The destination. Missing parent directories are created.

    Yields:
        The temporary path to write to.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_temporary_files(path)
    temp_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}{_TEMP_SUFFIX}")
    try:
        with _attach_filename(path, temp_path):
            yield temp_path
            try:
                with temp_path.open("rb+") as file:
                    os.fsync(file.fileno())
                temp_path.replace(path)
            except FileNotFoundError:
                raise UserError(f"another command is writing to {path}") from None
    finally:
        with suppress(OSError):
            temp_path.unlink()


def remove_file(path: Path) -> None:
    """Delete a file, and any temporary files that `write_atomically` left for it.

    Args:
        path: The file, which need not exist.
    """
    _remove_temporary_files(path)
    path.unlink(missing_ok=True)


def _remove_temporary_files(path: Path) -> None:
    for temp_path in path.parent.glob(f".{glob.escape(path.name)}.????????{_TEMP_SUFFIX}"):
        with suppress(OSError):
            temp_path.unlink()


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file atomically.

    Args:
        path: The destination.
        text: The content.
    """
    with write_atomically(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8")


def append_line(path: Path, line: str) -> None:
    """Append a line to a file. This is not atomic: readers must drop an unterminated last line.

    Args:
        path: The UTF-8 file.
        line: The text, without a line terminator.
    """
    with _attach_filename(path), path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


@contextmanager
def _attach_filename(path: Path, temp_path: Path | None = None) -> Iterator[None]:
    """Set `path` as the filename of an `OSError` that has none, or that names `temp_path`."""
    try:
        yield
    except Exception as error:
        # A library's cleanup after a failed write may raise a second exception that masks the
        # first.
        cause = next(filter(is_disk_full, iterate_causes(error)), error)
        if not (isinstance(cause, OSError) and cause.errno):
            raise
        if str(cause.filename or temp_path) == str(temp_path):
            cause.filename = str(path)
        raise cause from None


def iterate_causes(error: BaseException) -> list[BaseException]:
    """List the exception chain of `error`.

    Args:
        error: The outermost exception.

    Returns:
        `error`, followed by each successive `__cause__` or `__context__`.
    """
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def is_disk_full(error: BaseException) -> bool:
    """Check whether an exception reports a full disk, an exceeded quota or a file size limit.

    Args:
        error: Any exception. Its causes are not inspected.

    Returns:
        Whether it is an `OSError` with errno ENOSPC, EDQUOT or EFBIG.
    """
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_path(path: PathLike) -> Path:
    """Expand `~` in `path` and check that it exists.

    Args:
        path: A file or directory.

    Returns:
        The expanded path.
    """
    expanded = Path(path).expanduser()
    if not expanded.exists():
        raise UserError(f"{expanded}: no such file or directory")
    return expanded


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON file whose top-level value is an object.

    Args:
        path: The file.

    Returns:
        The parsed object.
    """
    try:
        content = json.loads(require_path(path).read_bytes())
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is truncated or is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must contain a JSON object, got a {type(content).__name__}")
    return content


def read_toml(path: Path) -> dict[str, Any]:
    """Read a UTF-8 TOML file, enforcing the limits of `parse_toml`.

    Args:
        path: The file.

    Returns:
        The top-level table.
    """
    try:
        with require_path(path).open(encoding="utf-8-sig") as file:
            return parse_toml(file.read(MAX_TOML_LENGTH + 1), path)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is truncated or is not TOML in UTF-8: {error}") from None


def write_document(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    """Write a JSON document atomically, with a `format` and `version` header.

    Args:
        path: The destination.
        kind: The document type, stored in `format`.
        content: JSON data without NaN or infinite values.
    """
    header = {"format": f"manifold-sae/{kind}", "version": FORMAT_VERSION}
    write_text(path, json.dumps(header | dict(content), indent=2, allow_nan=False) + "\n")


def read_document(path: Path, kind: str) -> dict[str, Any]:
    """Read a document that `write_document` wrote, and validate its header.

    Args:
        path: The file.
        kind: The expected document type.

    Returns:
        The content without the header.
    """
    content = read_json(path)
    version = content.pop("version", None)
    if content.pop("format", None) != f"manifold-sae/{kind}" or not isinstance(version, int):
        raise UserError(f"{path} is not a manifold-sae {kind} file")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release supports up to "
            f"{FORMAT_VERSION}; upgrade manifold-sae-bench"
        )
    return content


@contextmanager
def lock_output_directory(
    directory: PathLike,
    kind: str,
    identity: Mapping[str, Any],
    wait: bool = False,
    migrate_record: RecordMigration = dict,
) -> Iterator[Path]:
    """Lock `directory` for one job, and record the job's `identity` in `<kind>.json`.

    Args:
        directory: The output directory. It must be new, empty, or hold a job with this identity.
        kind: The job type.
        identity: JSON data that identifies the job.
        wait: Whether to block, instead of raising, while another process holds the lock.
        migrate_record: Converts a stored record of an earlier release to the form of `identity`
            before the comparison. If they match, the converted record replaces the stored one.

    Yields:
        The directory, with `~` expanded.
    """
    path = Path(directory).expanduser()
    if path.exists() and not path.is_dir():
        raise UserError(f"the output directory {path} is a file")
    record_path = path / f"{kind}.json"
    # Validate before locking, so that a rejected directory gets no lock file.
    _validate_record(record_path, kind, identity, migrate_record)
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / _LOCK_FILE)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        raise UserError(f"another command is writing to {path}") from None
    try:
        is_migrated = _validate_record(record_path, kind, identity, migrate_record)
        if is_migrated or not _has_results(record_path):
            write_document(record_path, kind, identity)
        yield path
    finally:
        lock.release()


def _has_results(record_path: Path) -> bool:
    """Check for files besides the record. A job that failed before any result may be replaced."""
    entries = record_path.parent.iterdir() if record_path.parent.exists() else ()
    return any(entry != record_path and not entry.name.startswith(".") for entry in entries)


def _validate_record(
    record_path: Path, kind: str, identity: Mapping[str, Any], migrate_record: RecordMigration
) -> bool:
    """Raise unless the directory is free or matches `identity`. Return if its record migrated."""
    # Check for results before reading the record: a concurrent job writes its record first.
    directory, has_results = record_path.parent, _has_results(record_path)
    stored = read_document(record_path, kind) if record_path.exists() else None
    if not has_results:
        return False
    if stored is None:
        raise UserError(f"{directory} already holds other files; use a new or empty directory")
    migrated, requested = json.loads(json.dumps([migrate_record(deepcopy(stored)), identity]))
    if difference := _find_difference(migrated, requested):
        raise UserError(f"{directory} holds a different {kind} ({difference}); use a new directory")
    return _find_difference(stored, migrated) is not None


def _find_difference(stored: Any, requested: Any, key: str = "") -> str | None:
    if isinstance(stored, dict) and isinstance(requested, dict):
        differences = (
            _find_difference(stored.get(name), requested.get(name), f"{key}.{name}".lstrip("."))
            for name in requested | stored
        )
        return next(filter(None, differences), None)
    if stored == requested:
        return None
    return f"{key} is {stored!r:.60} there and {requested!r:.60} here"
