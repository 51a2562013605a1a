"""Text <-> token ids. Word and subword tokenizers are in models/tokenizers.py."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minigpt.errors import InputError, format_value, validate_int

_WHITESPACE_LABELS = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥"})


class ChatTemplate(NamedTuple):
    """The text that a chat model expects around a user's message."""

    around: tuple[str, ...]  # the message is inserted between these parts
    trims: bool  # whether it strips whitespace from the message


class Tokenizer(ABC):
    vocab_size: int
    start_id: int  # what an empty prompt starts from
    prefix: tuple[int, ...] = ()  # start tokens, which the model expects before every text
    end_ids: frozenset[int] = frozenset()  # the tokens that end a text
    template: ChatTemplate | None = None

    @abstractmethod
    def encode_raw(self, text: str) -> list[int]:
        """The ids of this text, without start tokens."""

    @abstractmethod
    def decode_raw(self, ids: Sequence[int]) -> str:
        """The text of all these ids, including special tokens."""

    @abstractmethod
    def can_encode(self, char: str) -> bool:
        """Whether any text with this character can be encoded."""

    @abstractmethod
    def get_label(self, token: int) -> str:
        """A token's name in a table."""

    def get_token_text(self, token: int) -> str:
        """The text that a token adds when it is not the first."""
        return self.decode_raw([token])

    @property
    def characters(self) -> str | None:
        """The whole vocabulary, if each token is one character."""
        return None

    @property
    def has_leading_spaces(self) -> bool:
        """Whether a space is a part of the next word's token, as in " the"."""
        return False

    @property
    def first_scored_index(self) -> int:
        """An encoded text is predicted from here on: after the start tokens, or its first token."""
        return len(self.prefix) or 1

    def is_special(self, token: int) -> bool:
        """Whether this token of `prefix` is a marker such as <s>, rather than ordinary text."""
        return True

    def add_prefix(self, ids: Sequence[int]) -> list[int]:
        """Prepend the start tokens, without repeating special ones that the user has typed."""
        typed_ids = takewhile(self.is_special, ids[: count_common_prefix(ids, self.prefix)])
        return [*self.prefix, *ids[len(list(typed_ids)) :]]

    def encode(self, text: str) -> list[int]:
        return self.add_prefix(self.encode_raw(text))

    def encode_chat(self, message: str) -> list[int]:
        """A user's message inside the chat template, up to where the answer begins."""
        if self.template is None:
            raise InputError("no_template")
        around, trims = self.template
        return self.encode_raw((message.strip() if trims else message).join(around))

    def validate_ids(self, ids: Iterable[object]) -> list[int]:
        return [validate_int("token id", token, 0, self.vocab_size - 1) for token in ids]

    def strip_prefix(self, ids: Sequence[int]) -> Sequence[int]:
        return ids[len(self.prefix) :] if tuple(ids[: len(self.prefix)]) == self.prefix else ids

    def decode(self, ids: Iterable[Any]) -> str:
        """The text of a list of ids, or of a tensor or array that holds one row of them.

        The start tokens that `encode` adds are left out, and so are end tokens at the end.
        """
        if hasattr(ids, "shape") and hasattr(ids, "reshape"):
            if math.prod(ids.shape[:-1]) != 1:
                raise InputError("decode_rows", shape=tuple(ids.shape))
            ids = ids.reshape(-1).tolist()
        tokens = self.validate_ids(ids)
        while tokens and tokens[-1] in self.end_ids:
            tokens.pop()
        return self.decode_raw(self.strip_prefix(tokens))


def count_common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    mismatches = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(mismatches, min(len(a), len(b)))


def escape_invisible(text: str) -> str:
    """The text with a symbol for every character that could not otherwise be seen."""
    return "".join(map(_escape_character, text.translate(_WHITESPACE_LABELS)))


def _escape_character(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # where "surrogateescape" puts stray bytes
        return f"<{ord(char) - 0xDC00:02X}>"
    return char if char.isprintable() else f"<U+{ord(char):04X}>"


class CharTokenizer(Tokenizer):
    """One token per character. A character's id is its index in `characters`."""

    characters: str = ""

    def __init__(self, characters: str) -> None:
        self.characters = characters
        self.vocab_size = len(characters)
        self._ids = {char: i for i, char in enumerate(characters)}
        self.start_id = self._ids.get("\n", 0)

    @classmethod
    def from_text(cls, text: str) -> "CharTokenizer":
        return cls("".join(sorted(set(text))))

    def encode_array(self, text: str) -> NDArray[np.int32]:
        """`encode` for a whole corpus: four bytes a token instead of a Python list."""
        try:
            return np.fromiter(map(self._ids.__getitem__, text), np.int32, len(text))
        except KeyError as error:
            raise InputError("unknown_character", character=format_value(error.args[0])) from None

    def encode_raw(self, text: str) -> list[int]:
        return self.encode_array(text).tolist()

    def decode_raw(self, ids: Sequence[int]) -> str:
        return "".join(self.characters[token] for token in ids)

    def can_encode(self, char: str) -> bool:
        return char in self._ids

    def get_label(self, token: int) -> str:
        return escape_invisible(self.characters[token])
