"""Errors caused by user input. The CLI prints them as one line and exits with status 2."""

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches


class UserError(ValueError):
    """Invalid user input. The message names the cause."""


class TrainingDiverged(UserError):
    """A non-finite training loss."""


def build_unknown_name_error(category: str, name: str, known: Iterable[str]) -> UserError:
    """Build the error for a `name` that is not in `known`.

    Args:
        category: What the name denotes, such as "column".
        name: The invalid name.
        known: The valid names.

    Returns:
        An error that suggests the closest valid name, or else lists the valid names.
    """
    choices = sorted(known)
    by_lowercase = {choice.lower(): choice for choice in choices}
    if matches := get_close_matches(name.lower(), by_lowercase, n=1):
        return UserError(f"unknown {category} '{name}'; did you mean '{by_lowercase[matches[0]]}'?")
    return UserError(f"unknown {category} '{name}'; choose from: {format_names(choices) or 'none'}")


def format_names(names: Sequence[str], max_count: int = 40) -> str:
    """Join at most `max_count` of `names` with commas, and mark any truncation."""
    return ", ".join(names[:max_count]) + ", ..." * (len(names) > max_count)


def match_name(category: str, name: str, known: Collection[str]) -> str:
    """Look up `name` in `known`, case-insensitively if there is no exact match.

    Args:
        category: What the name denotes, for the error message.
        name: The name to look up.
        known: The valid names.

    Returns:
        The matching element of `known`.

    Raises:
        UserError: If there is no unique match.
    """
    if name in known:
        return name
    matches = [choice for choice in known if choice.lower() == name.lower()]
    if len(matches) != 1:
        raise build_unknown_name_error(category, name, known)
    return matches[0]
