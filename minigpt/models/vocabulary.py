"""Recovers an imported model's character vocabulary from its checkpoint or training text."""

import unicodedata
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from minigpt.errors import InputError
from minigpt.models.torch_files import find_values
from minigpt.text import corpus
from minigpt.tokenizer import CharTokenizer, escape_invisible

_KEYS = ("stoi", "itos", "chars", "vocab", "char_to_idx", "idx_to_char", "char2idx", "idx2char")


def list_text_forms(file: corpus.TextFile) -> list[str]:
    """List the strings that a training script may have read from `file`, the most likely first.

    `open(path, encoding="utf-8")` keeps a byte-order mark and does not normalize Unicode.
    """
    default_form = corpus.normalize_newlines(file.raw_text)
    prefixes = ["\ufeff", ""] if file.has_bom else [""]
    forms = [default_form, file.text, file.raw_text, unicodedata.normalize("NFD", default_form)]
    return list(dict.fromkeys(prefix + text for text in forms for prefix in prefixes))


def find_saved_vocabularies(saved: Any) -> Iterator[list[str]]:
    """Yield tokens in id order, from each saved token list, token-to-id or id-to-token dict."""
    for value in find_values(saved, *_KEYS):
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if isinstance(value, dict):
            tokens_by_id = {str(i): token for token, i in value.items() if isinstance(i, Integral)}
            tokens_by_id = tokens_by_id or {str(i): token for i, token in value.items()}
            value = [tokens_by_id.get(str(i)) for i in range(len(value))]
        if isinstance(value, str | list | tuple) and all(isinstance(t, str) for t in value):
            yield list(value)


def list_vocabularies(saved: Any, forms: list[str], size: int) -> list[tuple[CharTokenizer, str]]:
    """List the candidate tokenizers, each with the text form that it encodes.

    They have `size` tokens if possible, or else fewer: a model may pad its vocabulary.
    """
    vocabularies = [v for v in find_saved_vocabularies(saved) if len(set(v)) == len(v) <= size]
    usable = (v for v in vocabularies if len(v) == size or any(set(t) <= set(v) for t in forms))
    if (tokens := max(usable, key=len, default=None)) is None:
        texts = {"".join(sorted(set(text))): text for text in reversed(forms)}
        alphabets = [chars for chars in texts if len(chars) == size]
        alphabets = alphabets or [chars for chars in texts if len(chars) < size]
        matches = [(CharTokenizer(chars), texts[chars]) for chars in alphabets]
        if not matches:
            character_count = len(set(forms[0].removeprefix("\ufeff")))
            raise InputError("import_vocabulary", saved=size, found=character_count)
        return matches[::-1]
    if long_tokens := [token for token in tokens if len(token) != 1]:
        raise InputError("import_not_characters", token=escape_invisible(long_tokens[0][:24]))
    text = min(forms, key=lambda text: len(set(text) - set(tokens)))
    if unknown := sorted(set(text) - set(tokens)):
        raise InputError("import_other_text", characters=escape_invisible("".join(unknown[:12])))
    return [(CharTokenizer("".join(tokens)), text)]
