"""The page with other models: subword tokens, chat, and one that is being trained."""

import threading
from contextlib import closing

import pytest
from playwright.sync_api import expect

from minigpt import compare, serve
from minigpt.errors import load_catalog
from tests.support.custom_models import wrap_custom_model
from tests.support.inputs import QUESTION
from tests.support.processes import start_server

GPT2, CATALOG = "distilbert/distilgpt2", load_catalog()


@pytest.fixture(scope="module")
def server_url(distilgpt2, smol_chat):
    names = ["shakespeare", GPT2, smol_chat.info.name]
    with start_server(*(argument for name in names for argument in ("--model", name))) as server:
        yield server.url
        assert "Traceback" not in server.log, server.log


def test_gpt2_prompt_drops_trailing_space_and_keeps_special_token(
    open_page, server_url, distilgpt2
):
    ui = open_page(
        server_url, model=GPT2, prompt="<|endoftext|>The capital of France is ", max_new_tokens=5
    )
    expect(ui("#notices")).to_have_text(CATALOG["notice.space"])
    tokens = ["<|endoftext|>", "The", " capital", " of", " France", " is"]
    assert ui("#card-own .prompt").all_text_contents() == tokens
    assert ui.get_completion("A") == compare(distilgpt2, "".join(tokens), 5).text[0]
    expect(ui("#card-A .output > span").first).not_to_have_css("box-shadow", "none")
    expect(ui("#template-switch")).to_be_hidden()
    ui.switch_model("shakespeare")
    expect(ui("#card-A .output > span").first).to_have_css("box-shadow", "none")


def test_each_token_of_multi_token_character_can_be_selected_and_branched(
    open_page, server_url, distilgpt2
):
    ui = open_page(
        server_url, model=GPT2, prompt="가나가나가나가나", greedy="true", max_new_tokens=7
    )
    syllable = ui.get_completion("own")[0]
    ids = distilgpt2.tokenizer.encode(ui.get_completion("own")[0])
    ui("#card-own .output > span").get_by_text(syllable).first.click()
    expect(ui("#character")).to_contain_text(f"“{syllable}” takes {len(ids)} tokens")
    assert ui.find_token_index("own", "selected") == 0
    assert ui.find_token_index("own", "whole") == len(ids) - 1
    for offset, token_id in enumerate(ids):
        ui.click_action("part", offset)
        expect(ui("#stages .drawn .token")).to_have_text(distilgpt2.tokenizer.get_label(token_id))
        expect(ui(f"#character [data-value='{offset}']")).to_have_attribute("aria-pressed", "true")
    ui.run_and_wait(ui("#stages tbody tr:not(.drawn) .token").first.click)
    assert ui.get_completion("branch")[0] != syllable
    assert "\ufffd" not in ui("#stage").text_content()
    expect(ui("#card-own [data-sign]").last).to_be_visible()  # the seventh token begins a syllable


def test_chat_template_can_be_shown_and_disabled(open_page, server_url, smol_chat):
    ui = open_page(server_url, max_new_tokens=12)
    ui.switch_model("SmolLM2")
    expect(ui("#prompt textarea")).to_have_value(QUESTION)
    assert ui.get_completion("A") == "The capital of France is Paris."
    end_token = ui("#card-A [data-sign='<end>']")
    assert end_token.bounding_box()["width"] > 20
    end_token.click()
    expect(ui("#panel h2")).to_have_text("Why “<end>”?")

    assert ui("#card-own .read").inner_text() == QUESTION
    ui("#show-template").check()
    assert ui("#card-own .read").inner_text() == compare(smol_chat, QUESTION, 1).attrs["prompt"]
    ui.set_number("max_new_tokens", 12)
    ui.run_and_wait(ui("#chat input").uncheck)
    assert ui.get_completion("A") == compare(smol_chat, QUESTION, 12, runs=1, chat=False).text[0]
    expect(ui("#template-switch")).to_be_hidden()
    ui.reload()
    assert "chat=false" in ui.get_share_link() and ui("#card-own .read").inner_text() == QUESTION
    ui("#card-A [data-action=code]").dispatch_event("click")
    expect(ui("#dialog")).to_contain_text("--no-chat")


def test_chat_lesson_step_requires_chat_model(open_page, server_url, smol_chat):
    ui = open_page()
    ui.open_tab("lesson")
    expect(ui("#step-residual")).to_be_visible()
    expect(ui("#step-chat")).to_have_count(0)

    ui = open_page(server_url)
    ui.open_tab("lesson")
    ui.run_and_wait(lambda: ui.click_action("setUp", "chat"))
    expect(ui("#step-bar")).to_contain_text("10/11")
    assert "Paris" in ui.get_completion("own") and "Rio de Janeiro" in ui.get_completion("D")
    ui.open_tab("inside")
    expect(ui("#inside-attention figure")).to_have_count(9)


def test_page_regenerates_after_training_stops(open_page):
    lm, stop_event = wrap_custom_model(), threading.Event()
    bias = lm.model.inner.out.bias.data

    def update_bias():
        while not stop_event.wait(0.05):
            bias[lm.tokenizer.encode("c")] += 0.2

    with closing(serve(lm, block=False)) as server:
        ui = open_page(server.url, prompt="the ", max_new_tokens=9)
        initial_completions = ui.get_completions()
        assert initial_completions[1] == compare(lm, "the ", 9).text[0]
        expect(ui("#ratings")).to_contain_text(CATALOG["ratings.note_no_text"])
        (trainer := threading.Thread(target=update_bias)).start()
        try:
            expect(ui("#presets-status")).to_contain_text(CATALOG["status.training"])
            ui.expect_dimmed("#card-A", "#panel-body")
            assert ui.get_completions() == initial_completions
        finally:
            stop_event.set()
            trainer.join()
        expect(ui("#card-A .output")).to_have_text("c" * 9)
        ui.wait_until_idle()
        assert next(iter(ui.get_probability_table())) == "c"
