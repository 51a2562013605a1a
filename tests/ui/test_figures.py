"""The page's figures equal Python's, and real text's are for texts of the same length."""

import asyncio
import html
import re

import pytest

from minigpt import load, score, sweep
from minigpt.engine.engine import Engine
from minigpt.ui.context import AppContext, Payload
from minigpt.ui.playground.completions import stream_completions
from minigpt.ui.sweep import run_sweep
from tests.support.custom_models import TEXT, create_word_tokenizer, wrap_custom_model
from tests.support.inputs import LONG_PROMPT
from tests.support.processes import ROOT


@pytest.mark.parametrize(("prompt_length", "text_length"), [(400, 20), (510, 30)])
def test_score_texts_equals_python_at_any_max_new_tokens(
    call_handler, shakespeare, prompt_length, text_length
):
    prompt, text = LONG_PROMPT[:prompt_length], LONG_PROMPT[7 : 7 + text_length]
    expected = list(score(shakespeare, text, prompt).surprise)
    for max_new_tokens in (1, 256):
        payload = {"prompt": prompt, "text": text, "max_new_tokens": max_new_tokens}
        markup = call_handler("score_texts", payload)["html"]
        bits = list(map(float, re.findall(r'data-bits="(.*?)"', markup)))
        assert bits == pytest.approx(expected, abs=0.006) and "notice" not in markup


def test_greedy_baseline_is_scored_after_its_truncated_prompt(call_handler):
    payload = {"prompt": LONG_PROMPT[:600], "max_new_tokens": 200, "text": "", "top_k": 1}
    greedy_ids = call_handler("generate_baselines", payload)["greedy"]
    markup = call_handler("score_texts", payload | {"greedy_ids": greedy_ids})["html"]
    assert re.findall(r'data-rank="(.*?)"', markup) == ["1"] * 200


def get_final_response(handler, lm, **fields):
    async def collect_responses():
        context = AppContext(engine, {info.name: info for info in engine.get_model_infos()})
        return [response async for response in handler(context, Payload(fields))]

    engine = Engine([], None, [lm])
    try:
        return asyncio.run(collect_responses())[-1]
    finally:
        engine.close()


def get_reference_diversity(markup):
    return re.search(r"<tfoot>.*?<td>(.*?)</td>", markup)[1]


def test_sweep_shows_real_text_of_the_completions_length(call_handler):
    payload = {"prompt": "O", "max_new_tokens": 20, "knob": "top_p", "runs": 2}
    assert get_reference_diversity(call_handler("run_sweep", payload)["html"]) == "0.97"


def test_sweep_of_word_model_measures_length_in_characters():
    lm = wrap_custom_model(create_word_tokenizer, text=TEXT)
    options = {"prompt": "the", "max_new_tokens": 6, "knob": "top_p", "runs": 2}
    markup = html.unescape(get_final_response(run_sweep, lm, **options)["html"])
    length = round(sweep(lm, **options).text.str.len().mean())
    assert length > 12 and f'"sweep.reference" data-values="{{"length": "{length}"}}' in markup
    assert get_reference_diversity(markup) == f"{lm.info.get_reference(length).diversity:.2f}"


def test_ratings_and_worksheet_show_real_text_of_the_completions_length(call_handler):
    payload = {"prompt": "O", "max_new_tokens": 20, "presets": True}
    response = call_handler("stream_completions", payload)
    assert "<small>0.00</small>" in response["ratings"].partition('data-preset="real"')[2]
    worksheet = call_handler("export_worksheet", payload | {"records": response["records"]})
    assert (
        "| Real text | 20 characters | none | 0.00 | 5.7% | 0.97 | 2.06 |" in worksheet["content"]
    )


def test_old_checkpoint_shows_no_reference_at_another_length():
    lm, options = load(ROOT / "tests/fixtures/format-1.safetensors"), {"max_new_tokens": 5}
    markup = get_final_response(run_sweep, lm, knob="top_p", runs=2, **options)["html"]
    assert "sweep.reference_other_length" in markup and "closest" not in markup
    ratings = get_final_response(stream_completions, lm, presets=True, **options)["ratings"]
    assert "ratings.note_other_length" in ratings
