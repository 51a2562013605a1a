import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt.experiments.prompts import build_prompt
from tests.support.inputs import join_notices


def test_build_prompt_replaces_or_drops_unknown_characters_with_notices(shakespeare):
    prompt = build_prompt(shakespeare.info, "It’s café—7 한…")
    assert prompt.text == "It's cafe- ..."
    assert "’ → ', é → e, — → -, … → ..." in join_notices(prompt)
    assert join_notices(prompt).endswith(": 7 한")


def test_notice_lists_twelve_characters_and_counts_rest(shakespeare):
    user_text = "".join(chr(0xAC00 + i) for i in range(300))
    assert join_notices(build_prompt(shakespeare.info, f"a{user_text}")).endswith(
        f": {' '.join(user_text[:12])} … (+288)"
    )


@pytest.mark.parametrize("user_text", ["", "한글"])
def test_empty_prompt_starts_from_newline(shakespeare, user_text):
    prompt = build_prompt(shakespeare.info, user_text)
    assert prompt.text == "\n" and "starts from ↵" in join_notices(prompt)


def test_build_prompt_normalizes_line_endings_and_hangul(korean):
    user_text = unicodedata.normalize("NFD", "하늘\r\n바람")
    assert build_prompt(korean.info, user_text) == build_prompt(korean.info, "하늘\n바람")
    assert not build_prompt(korean.info, user_text).notices


def test_long_prompt_notice_quotes_start_of_context_window(shakespeare):
    assert "last 512, starting at “Here" in join_notices(
        build_prompt(shakespeare.info, "xx" + "Here" * 128)
    )


@given(st.text(st.characters(codec=None), max_size=30))
def test_build_prompt_adds_notice_exactly_when_text_changes(korean, user_text):
    prompt = build_prompt(korean.info, user_text)
    assert korean.tokenizer.encode(prompt.text) == list(prompt.ids)
    normalized = unicodedata.normalize("NFC", user_text).replace("\r\n", "\n").replace("\r", "\n")
    assert (prompt.text == normalized) == (not join_notices(prompt).encode())


def test_tokenizer_rejects_unknown_characters_and_ids(shakespeare):
    with pytest.raises(ValueError, match="'한'"):
        shakespeare.tokenizer.encode("a한")
    with pytest.raises(ValueError, match="not -1"):
        shakespeare.tokenizer.decode([-1])
