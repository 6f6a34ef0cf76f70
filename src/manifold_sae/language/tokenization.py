"""Tokenization of documents into windows that start with at most one BOS token."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise, takewhile
from typing import Any, NamedTuple

from jinja2 import TemplateError

from manifold_sae.core.errors import UserError
from manifold_sae.core.extras import format_error_line
from manifold_sae.core.lines import require_text
from manifold_sae.language.documents import Conversation, Document, TokenIds

_MAX_CHARACTER_BYTES = 4


class Window(NamedTuple):
    """The tokens of one forward pass."""

    tokens: list[int]
    pieces: list[str]
    """The text of each token. It is empty for an added BOS."""


class WindowTokenizer:
    """A tokenizer, with its special tokens and its BOS convention.

    `embedding_count` is the number of token IDs that the model accepts, if it is known.
    """

    def __init__(self, tokenizer: Any, model_name: str, embedding_count: int | None = None) -> None:
        self._tokenizer, self._model_name = tokenizer, model_name
        self._id_count = min(len(tokenizer), embedding_count or len(tokenizer))
        added_ids = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special_ids = sorted(added_ids | set(tokenizer.all_special_ids))
        encoded = tokenizer("a", return_special_tokens_mask=True)
        prefix_length = len(list(takewhile(bool, encoded["special_tokens_mask"])))
        self.adds_bos = prefix_length > 0
        """Whether the tokenizer adds a BOS by default."""
        # As in TransformerLens, EOS serves as the BOS of a tokenizer that has none.
        token_ids = [i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id) if i is not None]
        self._bos_ids: list[int] = encoded["input_ids"][:prefix_length] or token_ids[:1]

    def resolve_bos(self, bos: bool | None) -> bool:
        """Return whether windows start with a BOS. None selects the tokenizer's default."""
        if bos and not self._bos_ids:
            raise UserError(f"bos=True, but {self._model_name} has no BOS token")
        return self.adds_bos if bos is None else bos

    def split_windows(
        self, document: Document, bos: bool, context: int | None = None
    ) -> Iterator[Window]:
        """Yield windows of at most `context` tokens, or a single window if `context` is None.

        With `bos`, each window starts with one BOS. Without it, only if its text does.
        """
        if isinstance(document, Conversation):
            document = self._apply_chat_template(document)
        tokens, pieces = (
            self._encode_text(document) if isinstance(document, str) else self._decode_ids(document)
        )
        end = 0
        while end < len(tokens):
            start = previous_end = end
            while start < len(tokens) and tokens[start] in self._bos_ids:
                start += 1
            prefix = self._bos_ids if bos or start > previous_end else []
            end = len(tokens) if context is None else start + max(1, context - len(prefix))
            prefix_pieces = ["".join(pieces[previous_end:start])] + [""] * len(prefix)
            yield Window(
                prefix + tokens[start:end], prefix_pieces[: len(prefix)] + pieces[start:end]
            )

    def _encode_text(self, text: str) -> Window:
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ends = accumulate((end for _, end in encoded["offset_mapping"]), max, initial=0)
        return Window(encoded["input_ids"], [text[start:end] for start, end in pairwise(ends)])

    def _decode_ids(self, document: TokenIds) -> Window:
        """Find each token's text. A character of several tokens belongs to the first of them."""
        tokens = document.content
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self._id_count:
                raise UserError(
                    f"{document.location}: token ID {token} is out of range: {self._model_name} "
                    f"has IDs 0 to {self._id_count - 1}; the data may be from another tokenizer"
                )
        decode = partial(self._tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
        pieces, previous_start, start = [""] * len(tokens), 0, 0
        for end in range(1, len(tokens) + 1):
            # A token is decoded after its predecessor, since decoders strip a leading space.
            text = decode(tokens[previous_start:end])
            if not text.endswith("\ufffd") or end - start >= _MAX_CHARACTER_BYTES:
                pieces[start] = text[len(decode(tokens[previous_start:start])) :]
                previous_start, start = start, end
        return Window(tokens, pieces)

    def _apply_chat_template(self, conversation: Conversation) -> str:
        location, name = conversation.location, self._model_name
        if not self._tokenizer.chat_template:
            raise UserError(
                f"{location} holds chat messages, but the tokenizer of {name} has no chat "
                "template; use a chat model, or render the messages as text first"
            )
        try:
            text = self._tokenizer.apply_chat_template(conversation.content, tokenize=False)
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"{location}: the chat template of {name} rejects the messages: "
                f"{format_error_line(error)}"
            ) from None
        return require_text(text, location)
