"""Conversion of results to JSON data, and hashing of JSON data."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any


def to_jsonable(value: Any) -> Any:
    """Convert `value` recursively to data that strict JSON can represent.

    Args:
        value: Any object.

    Returns:
        The value with arrays and tensors as lists, non-finite floats as None, and unsupported
        objects as strings.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)


def hash_json(content: Any) -> str:
    """Hash JSON data independently of the order of its keys.

    Args:
        content: JSON-serializable data.

    Returns:
        16 hexadecimal digits.
    """
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
