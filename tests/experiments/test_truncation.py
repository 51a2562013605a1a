"""Truncation keeps start tokens and the chat template, checked against transformers."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from minigpt import compare, load
from minigpt.experiments.builders import build_compare_request
from minigpt.experiments.prompts import build_prompt, truncate_prompt
from minigpt.experiments.snippets import Snippet
from minigpt.ui.playground.completions import _split_prompt
from tests.support.pretrained_models import save_tiny_pretrained

LONG_MESSAGE = "the cat sat on a 한 mat " * 9 + "and left"


@pytest.fixture(scope="module")
def chat_lm(chat_model_directory):
    return load(chat_model_directory)


@pytest.fixture(scope="module")
def hf_tokenizer(chat_model_directory):
    return AutoTokenizer.from_pretrained(chat_model_directory)


@given(st.integers(1, 32))
def test_truncated_chat_prompt_is_template_around_end_of_message(
    chat_lm, hf_tokenizer, max_new_tokens
):
    info = chat_lm.info
    prompt = truncate_prompt(info, build_prompt(info, LONG_MESSAGE), max_new_tokens)
    messages = [{"role": "user", "content": prompt.message}]
    expected = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert list(prompt.ids) == expected and LONG_MESSAGE.endswith(prompt.message)
    assert 0 <= info.size.block_size - (len(prompt.ids) + max_new_tokens - 1) <= 4


def test_truncated_plain_prompt_keeps_bos(chat_lm, hf_tokenizer):
    prompt = truncate_prompt(chat_lm.info, build_prompt(chat_lm.info, LONG_MESSAGE, False), 30)
    assert list(prompt.ids) == [1, *hf_tokenizer.encode(LONG_MESSAGE)[-34:]]


def test_truncation_shortens_every_copy_of_repeated_message(tmp_path):
    template = "[{{ messages[0].content }}|{{ messages[0].content }}]"
    (save_tiny_pretrained(tmp_path) / "chat_template.jinja").write_text(template)
    info = load(tmp_path).info
    prompt = truncate_prompt(info, build_prompt(info, LONG_MESSAGE), 20)
    assert prompt.text == f"[{prompt.message}|{prompt.message}]" and 38 <= len(prompt.ids) <= 45


def test_prompt_is_not_truncated_if_template_fills_window(chat_lm):
    info = replace(chat_lm.info, size=replace(chat_lm.info.size, block_size=10))
    prompt = build_prompt(info, LONG_MESSAGE)
    assert truncate_prompt(info, prompt, 4) is prompt


@pytest.mark.parametrize("chat", [True, False])
def test_page_and_snippet_use_truncated_prompt(chat_lm, capsys, chat):
    info, presets = chat_lm.info, {"mine": {"top_k": 9}}
    options = {"max_new_tokens": 20, "runs": 1, "chat": chat}
    request = build_compare_request(info, LONG_MESSAGE, presets, **options)
    with pytest.warns(UserWarning, match="Removed"):
        table = compare(chat_lm, LONG_MESSAGE, presets=presets, **options)
    snippet = Snippet(info.source, info.tokenizer, request.prompt, request.sequences[0], 20)
    exec(snippet.format_python(), {})
    assert capsys.readouterr().out == f"{table.attrs['prompt']}{table.text[0]}\n"

    spans = _split_prompt(info, request.prompt)
    unseen, seen = (
        "".join(text for text, css in spans if css == name) for name in ("prompt unseen", "prompt")
    )
    assert (unseen + seen).strip() == LONG_MESSAGE and seen.strip() == request.prompt.user_text
    assert "template unseen" not in dict(spans).values()
