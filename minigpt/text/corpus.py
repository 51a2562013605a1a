"""Reads a corpus file: encoding detection, normalization and the train/validation split."""

import hashlib
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from minigpt.errors import InputError, format_value
from minigpt.tokenizer import escape_invisible

MIN_CHARACTERS = 1000
# Detectable: Unicode and the Windows "ANSI" code pages. Others need an explicit `encoding`.
ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp949", "cp932", "gb18030", "cp950", "cp874", "ascii"),
    *(f"cp{page}" for page in range(1250, 1259)),
)
# chardet's confidence is at least 0.8 for Unicode and CP949, and at most 0.6 when it is wrong.
MIN_CONFIDENCE = 0.75
_BOM = "\ufeff"


def normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def normalize_text(text: str) -> str:
    """Convert to NFC and LF line endings."""
    return unicodedata.normalize("NFC", normalize_newlines(text))


def compute_sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class TextFile:
    text: str  # after `normalize_text`
    raw_text: str  # with the original line endings and Unicode form
    has_bom: bool  # whether `open(path, encoding="utf-8")` would read a byte-order mark first


def _describe_position(text: str, index: int) -> dict[str, object]:
    """Return the line number of `text[index]`, and an excerpt with control characters escaped."""
    before, after = normalize_newlines(text[:index]), normalize_newlines(text[index : index + 40])
    excerpt = before[-30:].rpartition("\n")[2] + after.partition("\n")[0]
    printable = "".join(char if char == " " else escape_invisible(char) for char in excerpt)
    return {"line": f"{before.count(chr(10)) + 1:,}", "text": printable}


def _decode(data: bytes, encoding: str, path: Path) -> str:
    try:
        b"\xff".decode(encoding, "backslashreplace")  # raises for codecs such as hex and idna
    except (LookupError, UnicodeError):
        raise InputError("encoding_unknown", encoding=format_value(encoding)) from None
    try:
        return data.decode(encoding).removeprefix(_BOM)
    except UnicodeDecodeError as error:
        prefix = error.object[: error.start].decode(encoding, "replace").removeprefix(_BOM)
        invalid = "".join(f"<{byte:02X}>" for byte in error.object[error.start : error.end])
        suffix = error.object[error.end : error.end + 80].decode(encoding, "ignore")
        position = _describe_position(prefix + invalid + suffix, len(prefix))
        raise InputError("text_damaged", path=path, encoding=encoding, **position) from None


def read_file(
    path: Path, encoding: str | None = None, min_length: int = MIN_CHARACTERS
) -> TextFile:
    """Read and normalize a file. If `encoding` is None, detect it, and raise if it is ambiguous."""
    import chardet  # imported lazily: most callers need only `normalize_text`

    data, confidence, minimum = path.read_bytes(), 1.0, f"{min_length:,}"
    if encoding is None:
        detected = chardet.detect(
            data, max_bytes=len(data) + 1, include_encodings=ENCODINGS, compat_names=False
        )
        encoding, confidence = detected["encoding"], detected["confidence"]
        encoding = "cp950" if encoding == "big5hkscs" else encoding  # chardet conflates the two
    if encoding is None:
        raise InputError("text_binary", path=path, minimum=minimum)
    raw_text = _decode(data, encoding, path)
    if (nul_index := raw_text.find("\0")) >= 0:
        position = _describe_position(raw_text, nul_index)
        raise InputError("text_damaged", path=path, encoding=encoding, **position)
    if confidence < MIN_CONFIDENCE and (non_ascii := re.search(r"[^\0-\x7f]", raw_text)):
        position = _describe_position(raw_text, non_ascii.start())
        raise InputError("text_unclear", path=path, encoding=encoding, **position)
    text = normalize_text(raw_text)
    if not text.strip():
        raise InputError("text_empty", path=path, minimum=minimum)
    if len(text) < min_length:
        raise InputError("text_short", path=path, length=f"{len(text):,}", minimum=minimum)
    return TextFile(text, raw_text, has_bom=data.startswith(_BOM.encode()))


def read_text(path: Path, encoding: str | None = None) -> str:
    return read_file(path, encoding).text


def read_matching_text(
    path: Path, sha256: str, encoding: str | None = None
) -> tuple[str, str] | None:
    """Return (text, encoding) for an encoding under which the text hashes to `sha256`, or None."""
    if encoding is not None:
        text = read_text(path, encoding)
        return (text, encoding) if compute_sha256(text) == sha256 else None
    data = path.read_bytes()
    for candidate in ENCODINGS:
        with suppress(UnicodeError):
            text = normalize_text(data.decode(candidate).removeprefix(_BOM))
            if compute_sha256(text) == sha256:
                return text, candidate
    return None


def split_train_validation(text: str) -> tuple[str, str]:
    """Return the first 90% of the characters (training) and the last 10% (validation)."""
    split_index = len(text) * 9 // 10
    return text[:split_index], text[split_index:]
