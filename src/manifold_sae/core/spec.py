"""The base class of all specs."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from manifold_sae.core.errors import UserError, build_unknown_name_error
from manifold_sae.core.limits import require_shallow
from manifold_sae.core.serialization import hash_json


class Spec(BaseModel):
    """An immutable, validated configuration that rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            for key in data:
                if key not in cls.model_fields:
                    raise build_unknown_name_error("key", str(key), cls.model_fields)
        return data

    @classmethod
    def parse(cls, data: Mapping[str, Any], origin: object = None) -> Self:
        """Validate user input.

        Args:
            data: The field values.
            origin: Where `data` comes from, often a file, for the error message.

        Returns:
            The spec.

        Raises:
            UserError: For the first validation error.
        """
        require_shallow(data, origin or "the spec")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first_error = error.errors()[0]
            message = first_error["msg"].removeprefix("Value error, ")
            if isinstance(first_error["input"], str | int | float):
                message += f" (got {first_error['input']!r:.80})"
            key = ".".join(map(str, first_error["loc"]))
            parts = (str(origin or ""), key, message)
            raise UserError(": ".join(part for part in parts if part)) from None

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data from which `parse` restores an equal spec."""
        return self.model_dump(mode="json", exclude_none=True)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with the fields in `changes` replaced."""
        return self.parse({name: getattr(self, name) for name in type(self).model_fields} | changes)

    def digest(self) -> str:
        """Hash the non-default fields to 16 hex digits, so adding a field changes no hash."""
        return hash_json(self.model_dump(mode="json", exclude_defaults=True))
