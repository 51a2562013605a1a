"""Subword tokenizers: incremental decoding, token labels, prompts and snippets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt import load
from minigpt.experiments.completions import Completion
from minigpt.experiments.detokenizer import IncrementalDetokenizer
from minigpt.experiments.prompts import build_prompt, build_prompt_from_ids
from minigpt.experiments.snippets import Snippet
from minigpt.settings import SamplingParams, SequenceSpec
from tests.support import custom_models
from tests.support.custom_models import wrap_custom_model
from tests.support.inputs import join_notices
from tests.support.processes import run_in_shell

END_ID = 50256
BYTE_TOKENIZER = wrap_custom_model(custom_models.create_byte_pair_tokenizer).tokenizer


@pytest.fixture(
    scope="module", params=["byte fallback", pytest.param("byte pairs", marks=pytest.mark.network)]
)
def tokenizer(request):
    if request.param == "byte pairs":
        return request.getfixturevalue("distilgpt2").tokenizer
    return load(request.getfixturevalue("chat_model_directory")).tokenizer


@given(st.text("a the한글😀\n", max_size=12), st.integers(0, 20))
def test_detokenizer_continues_from_any_prefix(tokenizer, text, prefix_length):
    ids = tokenizer.encode_raw(f"x {text}")
    head, tail = (
        IncrementalDetokenizer(tokenizer),
        IncrementalDetokenizer(tokenizer, ids[:prefix_length]),
    )
    head.add_tokens(ids[:prefix_length])
    tail.add_tokens(ids[prefix_length:])
    assert head.text + tail.text == f"x {text}"


@given(st.lists(st.sampled_from([*"a 한😀".encode(), 256, 259, 300]), max_size=12))
def test_detokenizer_matches_utf8_decoding_and_accounts_for_every_token(ids):
    _, _, decode = custom_models.create_byte_pair_tokenizer()
    detokenizer = IncrementalDetokenizer(BYTE_TOKENIZER)
    detokenizer.add_tokens(ids)
    detokenizer.flush()
    assert detokenizer.text == decode([token for token in ids if token != 300])
    for index, piece in enumerate(detokenizer.pieces):
        is_continued = index + 1 in detokenizer.continuation_indices
        assert piece.strip("\ufffd") or index in detokenizer.labels or is_continued


def test_completion_joins_multi_token_characters_and_labels_invalid_bytes(distilgpt2):
    han_ids = distilgpt2.tokenizer.encode("한")
    completion = Completion(distilgpt2.info, build_prompt(distilgpt2.info, "a"), 50)
    completion.extend([*han_ids, han_ids[0], 262, han_ids[0], END_ID, 13], [])
    assert completion.pieces == ["", "한", "", "\ufffd the", "\ufffd", ""]
    assert completion.continuation_indices == [1]
    assert completion.labels == {2: "<ED><95>", 4: "<ED><95>", 5: "<end>"}


@pytest.mark.parametrize("user_text", ["<|endoftext|>", "a<|endoftext|>", "<|endoftext|>a"])
def test_build_prompt_keeps_literal_end_token(distilgpt2, user_text):
    prompt = build_prompt(distilgpt2.info, user_text)
    assert prompt.text == user_text and END_ID in prompt.ids and not prompt.notices


def test_build_prompt_strips_trailing_space_with_notice(distilgpt2, shakespeare):
    prompt = build_prompt(distilgpt2.info, "The capital of France is ")
    assert prompt.text == "The capital of France is" and "trailing space" in join_notices(prompt)
    assert not build_prompt(shakespeare.info, "France is ").notices


@pytest.mark.subprocess
@pytest.mark.parametrize("case", ["branch", "ids", "empty", "end token", "chat", "no chat"])
def test_python_and_shell_snippets_print_same_output(
    distilgpt2, chat_model_directory, capsys, case
):
    lm = load(chat_model_directory) if "chat" in case else distilgpt2
    han_ids = distilgpt2.tokenizer.encode("한")
    prompt, first_tokens = {
        "branch": lambda: (build_prompt(lm.info, "In Korean:"), han_ids[:1]),
        "ids": lambda: (build_prompt_from_ids(lm.info, han_ids[:1]), han_ids[1:]),
        "empty": lambda: (build_prompt(lm.info, ""), []),
        "end token": lambda: (build_prompt(lm.info, "<|endoftext|>Hi"), []),
        "chat": lambda: (build_prompt(lm.info, "the cat"), []),
        "no chat": lambda: (build_prompt(lm.info, "the cat", chat=False), []),
    }[case]()
    sequence = SequenceSpec(SamplingParams(greedy=True), 0)
    snippet = Snippet(lm.info.source, lm.tokenizer, prompt, sequence, 2, first_tokens)
    exec(snippet.format_python(), {})
    output = capsys.readouterr().out
    assert output == run_in_shell(snippet.format_command()) and output.startswith(prompt.text)
    assert "\ufffd" not in output.rstrip("\ufffd\n") or "chat" in case  # may end mid-character
