"""Line-by-line readers of text and JSON Lines files, in bounded memory."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from manifold_sae.core.errors import UserError
from manifold_sae.core.limits import MAX_DEPTH, MAX_LINE_LENGTH, build_depth_error, require_shallow

JSON_LINES = (".jsonl", ".ndjson", ".json")


def get_text_suffix(path: Path) -> str:
    """Return the suffix that determines a text file's format.

    Args:
        path: The file.

    Returns:
        The lowercase suffix, ignoring a final `.gz`.
    """
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_line_chunks(path: Path, max_length: int) -> Iterator[str]:
    """Read the lines of a text file, splitting long lines into chunks.

    Args:
        path: A UTF-8 file, optionally gzipped.
        max_length: The maximum number of characters in a chunk.

    Yields:
        Each line or chunk, including any line terminator.
    """
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for chunk in iter(partial(file.readline, max_length), ""):
                if "\0" in chunk:
                    raise UserError(f"{path} contains NUL bytes, as in UTF-16; save it as UTF-8")
                yield chunk
    except UnicodeDecodeError as error:
        # The incremental decoder consumes no bytes of an incomplete final character.
        _, byte_count = codecs.utf_8_decode(error.object[error.start :], "ignore", False)
        qualifier = "" if byte_count else "truncated or is "
        raise UserError(
            f'{path} is {qualifier}not UTF-8 text; save it as UTF-8 (in Excel, "CSV UTF-8")'
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is truncated or is not gzip: {error}") from None


def read_lines(path: Path) -> Iterator[str]:
    """Read the lines of a text file, and reject one that exceeds `MAX_LINE_LENGTH`.

    Args:
        path: A UTF-8 file, optionally gzipped.

    Yields:
        Each line, including its terminator.
    """
    for line_number, line in enumerate(read_line_chunks(path, MAX_LINE_LENGTH + 1), 1):
        if len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
            raise UserError(
                f"{path}, line {line_number} is longer than the limit of "
                f"{MAX_LINE_LENGTH:,} characters"
            )
        yield line


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Parse the non-blank lines of a JSON Lines file.

    Args:
        path: A UTF-8 file, optionally gzipped.

    Yields:
        The location ("<path>, line <number>") and the object of each line.
    """
    for line_number, line in enumerate(read_lines(path), 1):
        if line.strip():
            location = f"{path}, line {line_number}"
            yield location, _parse_record(line, location)


def _parse_record(line: str, location: str) -> dict[str, Any]:
    hint = 'each line should be an object, as in {"text": "..."}'
    try:
        record = json.loads(line)
    except RecursionError:
        raise build_depth_error(location) from None
    except ValueError as error:
        qualifier = "" if line.endswith("\n") else "truncated or is "
        reason = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"{location} is {qualifier}not JSON ({reason}); {hint}") from None
    if not isinstance(record, dict):
        raise UserError(f"{location} contains a {type(record).__name__}; {hint}")
    if line.count("[") + line.count("{") > MAX_DEPTH:
        require_shallow(record, location)
    return record


def require_text(text: Any, location: str) -> str:
    """Check that `text` is a string that can be encoded as UTF-8.

    Args:
        text: The value to validate.
        location: Its position in the input, for the error message.

    Returns:
        `text`, unchanged.
    """
    if not isinstance(text, str):
        raise UserError(f"{location} should hold text, not a {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{location} holds half of a surrogate pair (invalid Unicode)") from None
    return text
