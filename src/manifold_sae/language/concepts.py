"""Concepts: ordered word lists, with the prompts that query a model about them."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from manifold_sae.core.errors import UserError, build_unknown_name_error
from manifold_sae.core.files import read_toml, require_path
from manifold_sae.core.spec import Spec

MIN_WORD_COUNT = 4  # any three points are in cyclic order on some circle


def _validate_template(text: str) -> str:
    if text.count("{}") != 1 or not text.partition("{}")[0].strip():
        raise ValueError(f"prompt {text!r} needs exactly one {{}}, with some text before it")
    return text


class Prompt(Spec):
    """A template whose correct completion is another word of the concept."""

    text: str
    """A template with one {} placeholder for the word. The model's next word is its answer."""
    shift: int = 1
    """The offset in `words` from the word to the correct answer."""

    _validate_text = field_validator("text")(_validate_template)


class Concept(Spec):
    """An ordered list of words, such as the weekdays."""

    name: str
    words: tuple[str, ...] = Field(min_length=MIN_WORD_COUNT, max_length=1000)
    """The words, in order. Matching is whole-word and case-sensitive."""
    cyclic: bool = False
    examples: tuple[str, ...] = Field(
        default=("It was {}", "She wrote down {}", "The answer is {}", "We talked about {}"),
        min_length=1,
    )
    """The templates from which steering estimates each word's mean. They are never scored."""
    prompts: tuple[Prompt, ...] = ()

    @model_validator(mode="after")
    def _validate_words_and_examples(self) -> Self:
        word, count = Counter(self.words).most_common(1)[0]
        if count > 1:
            raise ValueError(f"'{word}' is listed {count} times in words")
        for word in self.words:
            if not word or word != word.strip():
                raise ValueError(f"word {word!r} is empty, or has leading or trailing whitespace")
        for example in self.examples:
            _validate_template(example)
        return self

    def get_answer_index(self, word_index: int, prompt: Prompt) -> int | None:
        """Return the index of the correct answer to `prompt`, or None if it is out of range."""
        index = word_index + prompt.shift
        return index % len(self.words) if self.cyclic or 0 <= index < len(self.words) else None


def _build_prompts(*texts: str, shift: int = 1) -> tuple[Prompt, ...]:
    return tuple(Prompt(text=text, shift=shift) for text in texts)


_WEEKDAYS = Concept(
    name="weekdays",
    words=("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"),
    cyclic=True,
    examples=(
        "The meeting was held on {}",
        "Officials said {}",
        "She will arrive next {}",
        "It happened last {}",
        "The shop is closed every {}",
        "I think that it is {}",
        "The work must be done by {}",
        "It was a quiet {}",
    ),
    prompts=_build_prompts(
        "Yesterday was {}. Today is",
        "If today is {}, tomorrow is",
        "It is {}, so the next day is",
        "He left on {} and came back the next day,",
        "We are open on {} and",
    )
    + _build_prompts("Today is {}. Yesterday was", shift=-1),
)
_MONTHS = Concept(
    name="months",
    words=(
        *("January", "February", "March", "April", "May", "June", "July"),
        *("August", "September", "October", "November", "December"),
    ),
    cyclic=True,
    examples=(
        "The meeting was held in {}",
        "Prices rose sharply in {}",
        "She will arrive next {}",
        "It happened last {}",
        "The shop is closed every {}",
        "I think that it is {}",
        "The work must be done by the end of {}",
        "It was a quiet {}",
    ),
    prompts=_build_prompts(
        "Last month was {}. This month is",
        "If this month is {}, next month is",
        "It is {}, so the next month is",
        "He left in {} and came back a month later, in",
        "We are open in {} and",
    )
    + _build_prompts("This month is {}. Last month was", shift=-1),
)
_YEARS = Concept(
    name="years",
    words=tuple(map(str, range(1950, 2000))),
    examples=("She was born in {}", "The law dates from {}", "It has been closed since {}"),
    prompts=_build_prompts("The year is {}. The next year is"),
)
CONCEPTS = {concept.name: concept for concept in (_WEEKDAYS, _MONTHS, _YEARS)}


def load_concept(concept: Any) -> Concept:
    """Build a concept from any of its accepted forms.

    Args:
        concept: A built-in name, a TOML file, a mapping of its keys, a list of words, or a string
            `a,b,c,d`. A word list whose last word repeats the first is cyclic.

    Returns:
        The validated concept.
    """
    if isinstance(concept, Concept):
        return concept
    if isinstance(concept, Mapping):
        return Concept.parse({"name": "words", **concept})
    if isinstance(concept, os.PathLike) or str(concept).lower().endswith(".toml"):
        path = require_path(concept)
        return Concept.parse({"name": path.stem} | read_toml(path), path)
    if isinstance(concept, str):
        if concept.lower() in CONCEPTS:
            return CONCEPTS[concept.lower()]
        if "," not in concept:
            error = build_unknown_name_error("concept", concept, CONCEPTS)
            raise UserError(f"{error} (or give a .toml file, or comma-separated words)")
        concept = re.split(r"\s*,\s*", concept.strip(", "))
    words = list(concept)
    cyclic = len(words) > 1 and words[0] == words[-1]
    words = words[:-1] if cyclic else words
    name = " to ".join(map(str, words[:1] + words[-1:]))
    return Concept.parse({"name": name, "words": words, "cyclic": cyclic})
