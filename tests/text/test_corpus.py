import random
import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt.errors import InputError
from minigpt.text.corpus import read_text
from tests.support.processes import ROOT

TEXT_FIXTURES = ROOT / "tests/fixtures/texts"
KOREAN = 12 * (
    "그는 고개를 들고 하늘을 보았다. 똠방각하가 오늘도 우리 집에 찾아왔다.\n"
    "비가 그친 뒤에 아이들은 골목으로 뛰어나갔고, 어머니는 마당에서 빨래를 널었다.\n"
    "저녁이 되자 멀리서 기차 소리가 들려왔다. 누구도 먼저 말을 꺼내지 않았다.\n"
)
ENGLISH = "To be, or not to be, that is the question.\n" * 40


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp949"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_read_text_detects_encoding_and_normalizes_newlines(text_file, encoding, newline):
    text_file.write_bytes(KOREAN.replace("\n", newline).encode(encoding))
    assert read_text(text_file) == read_text(text_file, encoding) == KOREAN


def test_valid_utf8_is_never_detected_as_code_page(text_file):
    text = read_text(TEXT_FIXTURES / "utf8-times-table.txt")
    assert "×" in text and text.encode() == (TEXT_FIXTURES / "utf8-times-table.txt").read_bytes()
    long_text = ENGLISH * 200 + "7 × 8"  # past the 200,000 bytes that chardet reads by default
    text_file.write_bytes(long_text.encode())
    assert read_text(text_file) == long_text


def test_cp1252_requires_explicit_encoding():
    with pytest.raises(
        ValueError, match=r"(?s)encoding .* ambiguous.*Hélène.*add --encoding cp1252"
    ):
        read_text(TEXT_FIXTURES / "cp1252-french.txt")
    assert "là, Hélène" in read_text(TEXT_FIXTURES / "cp1252-french.txt", "cp1252")


def test_ambiguous_cp949_error_quotes_first_non_ascii_line(text_file):
    text_file.write_bytes((ENGLISH * 200 + "the end: 끝\n").encode("cp949"))
    with pytest.raises(ValueError, match=r"(?s)ambiguous.*line 8,001 reads:\n  the end: .*cp949"):
        read_text(text_file)
    assert read_text(text_file, "cp949").endswith("끝\n")


def test_corrupt_file_error_reports_line_number():
    truncated_path, stray_byte_path = (
        TEXT_FIXTURES / "utf8-cut-short.txt",
        TEXT_FIXTURES / "utf8-korean-stray-byte.txt",
    )
    last_line = truncated_path.read_bytes().count(b"\n") + 1
    with pytest.raises(ValueError, match=f"encoding utf-8, .* truncated at line {last_line},"):
        read_text(truncated_path)
    with pytest.raises(ValueError, match=r"encoding .* damaged"):
        read_text(stray_byte_path)
    before = stray_byte_path.read_bytes().decode(errors="surrogateescape").partition("\udc92")[0]
    line = before.count("\n") + 1
    with pytest.raises(ValueError, match=f"(?s)at line {line},.*\n  <92>"):
        read_text(stray_byte_path, "utf-8")


@given(
    st.sampled_from([KOREAN, ENGLISH]),
    st.text("aé×’…—한글똠ßñ\x0c\x1a \n", max_size=30),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp949", "cp1252"]),
)
def test_read_text_decodes_correctly_or_suggests_working_encoding(
    tmp_path_factory, body, suffix, encoding
):
    path, data = tmp_path_factory.mktemp("text") / "a", (body + suffix).encode(encoding, "replace")
    path.write_bytes(data)
    try:
        assert read_text(path) == data.decode(encoding)
    except InputError as error:
        assert encoding.startswith("cp") and not data.isascii()
        assert read_text(path, re.search(r"add --encoding ([\w-]+)", str(error))[1])
    assert read_text(path, encoding) == data.decode(encoding)


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp950", "哈利‧波特～是一個住在英國的男孩，他在學校裡學習魔法。"),
        ("cp932", "吾輩は猫である～。名前はまだ無い。"),
    ],
)
def test_cjk_code_page_is_detected_as_windows_variant(text_file, encoding, line):
    text_file.write_bytes((line * 80).encode(encoding))
    try:
        assert read_text(text_file) == line * 80
    except InputError as error:
        assert f"add --encoding {encoding}" in str(error)


def test_nul_byte_is_reported(text_file):
    text_file.write_bytes(f"{ENGLISH}a\0b".encode())
    with pytest.raises(ValueError, match=r"(?s)line 41,.*a<U\+0000>b"):
        read_text(text_file)


def test_explicit_encoding_strips_bom_and_is_validated(text_file):
    text_file.write_bytes(KOREAN.encode("utf-8-sig"))
    assert read_text(text_file, "UTF8") == KOREAN
    for name in ("korean8", "hex", "", "undefined", "idna", "punycode"):
        with pytest.raises(ValueError, match="no text encoding called"):
            read_text(text_file, name)


def test_error_excerpt_escapes_control_characters(text_file):
    text_file.write_bytes((ENGLISH + "\x1b[2J café").encode("cp1252"))
    with pytest.raises(ValueError, match=r"<U\+001B>\[2J caf"):
        read_text(text_file)


def test_read_text_composes_hangul(text_file, small_text):
    text_file.write_bytes(unicodedata.normalize("NFD", small_text).encode())
    assert read_text(text_file) == small_text


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("alice-gutenberg-bom-crlf.txt", "utf-8-sig"), ("korean-cp949.txt", "cp949")],
)
def test_read_text_decodes_real_files(corpora, name, encoding):
    path = corpora / "as-saved" / name
    assert read_text(path) == unicodedata.normalize("NFC", path.read_text(encoding=encoding))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"hello", "too short: it has 5"),
        (random.Random(0).randbytes(5000), "not a text file"),
        (bytes(5000), "not a text file"),
    ],
    ids=["empty", "short", "random", "zeros"],
)
def test_unusable_file_error_reports_cause_and_minimum_length(text_file, content, cause):
    text_file.write_bytes(content)
    with pytest.raises(ValueError, match=f"{cause}.*1,000"):
        read_text(text_file)
