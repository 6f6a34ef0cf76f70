"""The three kinds of document: text, token IDs and conversations."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from manifold_sae.core.errors import UserError
from manifold_sae.core.lines import require_text


class TokenIds(NamedTuple):
    """A pre-tokenized document."""

    content: list[int]
    location: str
    """Its position in the input, for error messages."""


class Conversation(NamedTuple):
    """The messages of a chat, each with a `role` and a `content`."""

    content: list[dict[str, Any]]
    location: str


Document = str | TokenIds | Conversation


def parse_document(value: Any, location: str, attention_mask: Any = None) -> Document:
    """Validate one value of a corpus.

    Args:
        value: A string, or a list or array of token IDs or of messages.
        location: Its position in the input, for error messages.
        attention_mask: For token IDs, a flag for each that is 0 for padding.

    Returns:
        The document, without padding.
    """
    if not isinstance(value := _convert_array(value), list | tuple):
        return require_text(value, location)
    if all(type(item) is int for item in value):
        mask = [1] * len(value) if attention_mask is None else _convert_array(attention_mask)
        if not isinstance(mask, list | tuple) or len(mask) != len(value):
            raise UserError(f"{location}: attention_mask must have {len(value)} values, one per ID")
        return TokenIds([i for i, flag in zip(value, mask, strict=True) if flag], location)
    if all(isinstance(item, Mapping) for item in value):
        return Conversation([_parse_message(item, location) for item in value], location)
    type_names = " and ".join(sorted({type(item).__name__ for item in value}))
    raise UserError(
        f"{location} should hold text, integer token IDs or chat messages, "
        f"not a list of {type_names}"
    )


def _convert_array(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _parse_message(message: Mapping[str, Any], location: str) -> dict[str, Any]:
    # Arrow fills absent keys with None, and a template tests for a key, not for its value.
    fields = {key: _convert_array(value) for key, value in message.items() if value is not None}
    if not isinstance(fields.get("role"), str) or not fields.keys() & {"content", "tool_calls"}:
        raise UserError(
            f"{location}: a message needs a 'role' and a 'content', but has keys {list(fields)}"
        )
    return {"content": ""} | fields


def serialize_document(document: Document) -> bytes:
    """Return bytes for hashing, delimited by values that UTF-8 never contains."""
    if isinstance(document, str):
        return document.encode() + b"\xff"
    return json.dumps(document.content, sort_keys=True, default=str).encode() + b"\xfe"
