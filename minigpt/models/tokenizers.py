"""Adapters for third-party tokenizers. A token may be a word, a subword or part of a character."""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from minigpt.errors import InputError, format_exception, format_value
from minigpt.tokenizer import Tokenizer, count_common_prefix, escape_invisible

REPLACEMENT_CHARACTER = "\ufffd"  # the result of decoding an incomplete UTF-8 sequence
_PROBE_COUNT = 256  # texts that are encoded to find what `encode` adds to all of them

# A byte-level vocabulary maps each printable byte to itself and the others to U+0100 onwards.
_UNPRINTABLE_BYTES = [
    byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")
]
_TO_LATIN_1 = {0x100 + i: byte for i, byte in enumerate(_UNPRINTABLE_BYTES)}


def _replace_invalid_bytes(ids: Sequence[int], byte_tokens: dict[int, int]) -> Sequence[int]:
    """Replace invalid UTF-8 by the byte tokens of U+FFFD. `byte_tokens` maps an id to its byte.

    A byte-fallback decoder discards a whole run of byte tokens if one of them is invalid.
    """
    if byte_tokens.keys().isdisjoint(ids):
        return ids
    ids_by_byte, valid_ids = {byte: i for i, byte in byte_tokens.items()}, list[int]()
    for is_byte, run in groupby(ids, byte_tokens.__contains__):
        if is_byte:
            text = bytes(byte_tokens[token] for token in run).decode("utf-8", "replace")
            valid_ids += (ids_by_byte[byte] for byte in text.encode())
        else:
            valid_ids += run
    return valid_ids


class ForeignTokenizer(Tokenizer):
    """Derives token texts and labels from `decode_raw` alone."""

    @cached_property
    def _anchor_ids(self) -> list[int]:
        """One alphabetic token, used as context when decoding another token."""
        token_ids = (i for i in range(self.vocab_size) if self.decode_raw([i]).isalpha())
        return [next(token_ids, self.start_id)]

    @cached_property
    def _anchor_text(self) -> str:
        return self.decode_raw(self._anchor_ids)

    def _validate_id_range(self, ids: list[int]) -> list[int]:
        if (max_id := max(ids, default=0)) >= self.vocab_size:
            raise InputError("tokenizer_larger", token=max_id, size=self.vocab_size)
        return ids

    def get_token_text(self, token: int) -> str:
        """Decode `token` after the anchor: at the start of a text it may lose its leading space."""
        anchor_ids, anchor = self._anchor_ids, self._anchor_text
        if text := self.decode_raw([*anchor_ids, token]).removeprefix(anchor):
            return text
        # If `decode` strips its result, whitespace survives only between other tokens.
        enclosed = self.decode_raw([*anchor_ids, token, *anchor_ids])
        is_empty = enclosed == self.decode_raw(2 * anchor_ids)
        return "" if is_empty else enclosed.removeprefix(anchor).removesuffix(anchor)

    def get_label(self, token: int) -> str:
        """Label a token that has no text by its id: some vocabularies have unused ids."""
        text = self.get_token_text(token)
        if token in self.end_ids:
            return "<end>" if len(self.end_ids) == 1 else f"<end> {escape_invisible(text)}"
        has_text = text and REPLACEMENT_CHARACTER not in text
        return escape_invisible(text) if has_text else f"<#{token}>"

    @cached_property
    def has_leading_spaces(self) -> bool:
        sample = map(self.get_token_text, range(0, self.vocab_size, 1 + self.vocab_size // 1000))
        words = [text for text in sample if text.strip()]
        return sum(word[0] == " " for word in words) > 2 * sum(word[-1] == " " for word in words)


class HubTokenizer(ForeignTokenizer):
    """Wraps a `tokenizers.Tokenizer`, which GPT-2 and nearly all Hub models use."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._tokenizer, self.vocab_size, self.start_id = tokenizer, vocab_size, 0
        byte_ids = {tokenizer.token_to_id(f"<0x{byte:02X}>"): byte for byte in range(0x80, 0x100)}
        byte_ids.pop(None, None)  # ASCII is always valid, and a vocabulary may lack unused bytes
        has_fallback = set(REPLACEMENT_CHARACTER.encode()) <= set(byte_ids.values())
        self._byte_tokens = byte_ids if has_fallback else {}

    def encode_raw(self, text: str) -> list[int]:
        return self._validate_id_range(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode_raw(self, ids: Sequence[int]) -> str:
        if self._byte_tokens:  # `decode` skips unused ids, also inside a character
            used_ids = [token for token in ids if self._tokenizer.id_to_token(token) is not None]
            ids = _replace_invalid_bytes(used_ids, self._byte_tokens)
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def can_encode(self, char: str) -> bool:
        is_surrogate = "\ud800" <= char <= "\udfff"  # it has no UTF-8 encoding
        return char != REPLACEMENT_CHARACTER and not is_surrogate

    def get_label(self, token: int) -> str:
        """Label the bytes of an incomplete character in hexadecimal, as in <EC>."""
        if REPLACEMENT_CHARACTER not in self.get_token_text(token):
            return super().get_label(token)
        raw_token = self._tokenizer.id_to_token(token)
        if byte := re.fullmatch("<0x(..)>", raw_token):  # SentencePiece's byte fallback
            return f"<{byte[1]}>"
        with suppress(UnicodeEncodeError):
            raw_token = raw_token.translate(_TO_LATIN_1).encode("latin-1")
            raw_token = raw_token.decode("utf-8", "surrogateescape")
        return escape_invisible(raw_token)


class _Affixes(NamedTuple):
    """The ids around every encoded text."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()

    def add(self, ids: Sequence[int]) -> list[int]:
        return [*self.prefix, *ids, *self.suffix]

    def remove(self, ids: Sequence[int]) -> list[int]:
        ids = ids[count_common_prefix(ids, self.prefix) :]
        return list(ids[: len(ids) - count_common_prefix(ids[::-1], self.suffix[::-1])])


class WrappedTokenizer(ForeignTokenizer):
    """Wraps any `encode` and `decode`, which may raise for an unknown word, character or id.

    What `encode` puts before every text (BOS) becomes `prefix`. What it appends (EOS) is dropped,
    because a prompt is an unfinished text.
    """

    def __init__(
        self, encode: Callable[[str], Any], decode: Callable[[list[int]], str], vocab_size: int
    ) -> None:
        self._encode, self._decode, self.vocab_size = encode, decode, vocab_size
        self.start_id = 0
        self._encode_affixes = self._decode_affixes = _Affixes()
        self._byte_tokens: dict[int, int] = {}
        self._detect_affixes()
        self._detect_byte_fallback()
        self.prefix = self._encode_affixes.prefix
        with suppress(InputError, IndexError):
            self.start_id = self.encode_raw("\n")[-1]

    def _detect_affixes(self) -> None:
        """Find the ids that `encode` adds to every text, and whether `decode` requires them."""
        with suppress(InputError):
            if not self._call_encode(""):
                return
        encodings = {}
        for token in range(0, self.vocab_size, 1 + self.vocab_size // _PROBE_COUNT):
            with suppress(InputError):
                if (text := self.decode_raw([token] * 6)).strip():  # `decode` may drop both ends
                    encodings[text] = tuple(self._call_encode(text))
        if len(set(encodings.values())) < 2:
            return
        first, *others = encodings.values()
        prefix = first[: min(count_common_prefix(first, ids) for ids in others)]
        last, *others = (ids[len(prefix) :][::-1] for ids in encodings.values())
        suffix = last[: min(count_common_prefix(last, ids) for ids in others)][::-1]
        self._encode_affixes = affixes = _Affixes(prefix, suffix)
        # A `decode` that slices them off by position fails a round trip without them.
        with_count = sum(self._try_decode(ids) == text for text, ids in encodings.items())
        without_count = sum(self.decode_raw(affixes.remove(i)) == t for t, i in encodings.items())
        if with_count > without_count:
            self._decode_affixes = affixes

    def _detect_byte_fallback(self) -> None:
        """Find the byte tokens, if one stray byte makes `decode` lose a valid character."""
        char = "\U0010fffd"  # for private use, so it has no token of its own
        with suppress(InputError, IndexError):
            ids = self.encode_raw(char)[-4:]
            offset = ids[0] - char.encode()[0]
            is_bytes = ids == [offset + byte for byte in char.encode()]
            if is_bytes and char not in self.decode_raw([*ids, ids[-1]]):
                self._byte_tokens = {offset + byte: byte for byte in range(0x80, 0x100)}

    def is_special(self, token: int) -> bool:
        """It decodes to nothing, or to a name in brackets such as <s> or [CLS]."""
        return bool(re.fullmatch(r"( ?[<\[].+[>\]] ?)?", self.get_token_text(token)))

    def check_round_trip(self) -> None:
        """Raise unless `decode` returns a string and `encode` accepts that string."""
        try:
            text = self._decode(self._decode_affixes.add(self._anchor_ids))
        except Exception as error:
            raise InputError("wrap_decode", found=format_exception(error)) from error
        if not isinstance(text, str):
            raise InputError("wrap_decode", found=format_value(text))
        self.encode_raw(text)

    def _call_encode(self, text: str) -> list[int]:
        try:
            ids = self._encode(text)
            ids = getattr(ids, "ids", ids)
            ids = np.ravel(ids.tolist() if hasattr(ids, "tolist") else list(ids)).tolist()
            return list(map(operator.index, ids))
        except Exception as error:
            reason = format_exception(error)
            raise InputError("encode", text=format_value(text), reason=reason) from error

    def encode_raw(self, text: str) -> list[int]:
        return self._encode_affixes.remove(self._validate_id_range(self._call_encode(text)))

    def _try_decode(self, ids: Sequence[int]) -> str | None:
        try:
            return self._decode(self._decode_affixes.add(ids))
        except UnicodeDecodeError as error:  # the ids end in the middle of a character
            return error.object.decode("utf-8", "replace")
        except Exception:
            return None

    def decode_raw(self, ids: Sequence[int]) -> str:
        ids = _replace_invalid_bytes(ids, self._byte_tokens)
        text = self._try_decode(ids)
        if text is None:  # a model may have more ids than its tokenizer
            text = self._try_decode([i for i in ids if self._try_decode([i]) is not None])
        return text if isinstance(text, str) else ""

    @cached_property
    def _alphabet(self) -> frozenset[str]:
        return frozenset("".join(map(self.get_token_text, range(self.vocab_size))))

    def can_encode(self, char: str) -> bool:
        for text in (char, char.join([self._anchor_text] * 2)):  # whitespace needs anchors
            with suppress(InputError):
                if self.decode_raw(self.encode_raw(text)) == text:
                    return char != REPLACEMENT_CHARACTER
        return char != REPLACEMENT_CHARACTER and char in self._alphabet

    @cached_property
    def characters(self) -> str | None:
        token_texts = []
        for token_text in map(self.get_token_text, range(self.vocab_size)):
            if len(token_text) > 1 or token_text == REPLACEMENT_CHARACTER:
                return None
            token_texts.append(token_text)
        return "".join(token_texts)
