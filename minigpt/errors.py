"""Errors, value validation, and the message catalogs.

Every message to a user is a key into assets/text/, which has one file per language.
"""

import math
import numbers
import reprlib
import sys
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from minigpt import ASSETS

_CATALOG_DIRECTORY = ASSETS / "text"
_TRANSLATIONS = {path.stem for path in _CATALOG_DIRECTORY.glob("*.toml")} - {"en"}
LANGUAGES = ("en", *sorted(_TRANSLATIONS))


def _flatten_keys(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


@cache
def load_catalog(language: str = "en") -> dict[str, str]:
    """Dotted key -> message, with `{name}` placeholders. A missing key falls back to English."""
    source = (_CATALOG_DIRECTORY / f"{language}.toml").read_text(encoding="utf-8-sig")
    english = {} if language == "en" else load_catalog("en")
    return english | {"language.name": language} | dict(_flatten_keys(tomllib.loads(source)))


@dataclass(frozen=True)
class Message:
    """A catalog key and the values of its placeholders."""

    key: str
    values: dict[str, Any] = field(default_factory=dict)

    def translate(self, language: str = "en") -> str:
        return load_catalog(language)[self.key].format(**self.values)


class InputError(ValueError):
    """Invalid input. `str` gives the English message, and the page translates `message`."""

    def __init__(self, key: str, /, **values: Any) -> None:
        super().__init__(key)
        self.message = Message(f"error.{key}", {k: str(v) for k, v in values.items()})

    def __str__(self) -> str:
        return self.message.translate()


class UnsupportedModelError(Exception):
    """A backend cannot run a model. The message gives the reason."""


def format_value(value: object) -> str:
    """A short representation for an error message, safe to print."""
    return reprlib.repr(value)


def format_exception(error: BaseException) -> str:
    """An exception's type and first line, to quote in another message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def validate_float(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """`value` as a finite float in [low, high], or an error that names it and the range."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and low <= value <= min(high, sys.float_info.max):  # false for NaN and infinity
        return float(value)
    key = "number_from" if high == math.inf else "number_between"
    raise InputError(key, name=name, value=format_value(value), low=low, high=high)


def validate_int(name: str, value: Any, low: float, high: float = math.inf) -> int:
    """`value` as an int in [low, high]. JSON has only one kind of number, so 3.0 counts."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and low <= value <= high and value % 1 == 0:
        return int(value)
    key = "integer_from" if high == math.inf else "integer_between"
    raise InputError(key, name=name, value=format_value(value), low=low, high=high)


def validate_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError("choice", name=name, value=format_value(value), choices="true, false")
    return value


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise InputError("choice", name=name, value=format_value(value), choices=", ".join(choices))
    return value
