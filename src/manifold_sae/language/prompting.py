"""Prompt templates filled with a concept's words: their activations and answer logits."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.language.concepts import Concept, Prompt
from manifold_sae.language.model import LanguageModel


@dataclass(frozen=True, eq=False)
class EncodedTemplate:
    """The tokens and activations of one template, filled with each word in turn."""

    tokens: list[list[int]]
    states: list[Tensor]
    """For each word, the activations of its sequence, [tokens, d]."""
    positions: list[int]
    """The position of each word's last token, the first that attends to the whole word."""

    @cached_property
    def x(self) -> Tensor:
        """[words, d]: the activation at each word's last token."""
        return torch.stack([x[i] for x, i in zip(self.states, self.positions, strict=True)])


def encode_template(
    model: LanguageModel, text: str, words: Sequence[str], bos: bool
) -> EncodedTemplate:
    """Run `model` on the template `text` with each of `words` in its `{}` placeholder."""
    prefix, _, suffix = text.partition("{}")
    tokens, positions = [], []
    for word in words:
        (window,) = model.window_tokenizer.split_windows(prefix + word + suffix, bos)
        ends = list(accumulate(map(len, window.pieces)))
        word_end = ends[bisect_left(ends, len(prefix + word))]
        # The bytes of one character may be several tokens, all but the first without text.
        positions.append(bisect_right(ends, word_end) - 1)
        tokens.append(window.tokens)
    if model.max_context and (length := max(map(len, tokens))) > model.max_context:
        raise UserError(
            f"a prompt of {length} tokens exceeds the model's limit of {model.max_context}"
        )
    results = model.compute_activations(tokens)
    for word, position, activations in zip(words, positions, results, strict=True):
        if not activations.is_ordinary[position]:
            raise UserError(
                f"'{word}' in '{text}' is a first token, a special token or an attention sink of "
                f"{model.name}, on which an SAE is not trained; put other text before it"
            )
    return EncodedTemplate(tokens, [activations.x for activations in results], positions)


class PromptTask:
    """A prompt that can be run with a replacement for the activation of its word."""

    def __init__(self, model: LanguageModel, concept: Concept, prompt: Prompt, bos: bool) -> None:
        self.model, self.prompt = model, prompt
        self.encoded = encode_template(model, prompt.text, concept.words, bos)
        self._answer_ids = _find_first_tokens(model, concept.words)
        word_indices = range(len(concept.words))
        self.expected_answers = [concept.get_answer_index(i, prompt) for i in word_indices]
        self.correct_words = [
            word
            for word, expected in enumerate(self.expected_answers)
            if expected is not None
            and self.compute_answer_logits(word, self.encoded.x[[word]])[0].argmax() == expected
        ]
        """The indices of the words for which the unmodified model answers correctly."""

    def compute_answer_logits(self, word: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """Run the prompt of one word, with each row of `x` as that word's activation.

        Args:
            word: The word's index in the concept.
            x: The replacement activations, [n, d].

        Returns:
            The next-token logits of the concept's words, [n, words], and a mask, [n], of the rows
            in which one of those words has the largest logit of the whole vocabulary.
        """
        states = self.encoded.states[word].repeat(len(x), 1, 1)
        states[:, self.encoded.positions[word]] = x
        logits = self.model.compute_logits(self.encoded.tokens[word], states, last_only=True).cpu()
        answer_logits = logits[:, self._answer_ids]
        return answer_logits, answer_logits.amax(1) == logits.amax(1)


def _find_first_tokens(model: LanguageModel, words: Sequence[str]) -> list[int]:
    """Return each word's first token ID.

    The word is tokenized after a prefix, since a text's first word may tokenize differently.
    """
    tokenize = partial(model.tokenizer.encode, add_special_tokens=False)
    prefix_length = len(tokenize("is"))
    word_by_token: dict[int, str] = {}
    for word in words:
        token = tokenize(f"is {word}")[prefix_length]
        if word_by_token.setdefault(token, word) != word:
            raise UserError(
                f"'{word_by_token[token]}' and '{word}' begin with the same token of {model.name}, "
                "so next-token logits cannot distinguish them"
            )
    return list(word_by_token)
