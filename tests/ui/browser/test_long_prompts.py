"""Truncated prompts, and completions that arrive before their ratings."""

import json

import pytest
from playwright.sync_api import expect

from minigpt import compare
from tests.support.inputs import LONG_PROMPT
from tests.support.references import generate_reference_text
from tests.ui.browser.playground_page import DEFAULT_KNOBS, assert_panel_shows

TRUNCATED_PROMPT = LONG_PROMPT[-313:]


def run_exported_code(ui, card, capsys):
    ui(f"#card-{card}").hover()
    ui.click_action("code", card)
    capsys.readouterr()
    exec(ui("#dialog pre").first.text_content(), {})
    ui.click_action("closeDialog")
    return capsys.readouterr().out


def test_truncated_prompt_is_used_by_cards_table_code_and_worksheet(open_page, shakespeare, capsys):
    knobs = DEFAULT_KNOBS | {"repetition_penalty": 1.1, "frequency_penalty": 0.05}
    ui = open_page(prompt=LONG_PROMPT, **knobs)
    expect(ui("#notices")).to_contain_text("first 1187 tokens")
    assert ui("#card-own .unseen").text_content() == LONG_PROMPT[:1187]
    assert ui.get_completion("own") == generate_reference_text(
        shakespeare, TRUNCATED_PROMPT, 200, 0, **knobs
    )
    with pytest.warns(UserWarning):
        assert ui.get_completions()[1:] == list(compare(shakespeare, LONG_PROMPT, runs=1).text)
    ui.click_token("own", 30)
    assert_panel_shows(ui, shakespeare, TRUNCATED_PROMPT, ui.get_completion("own")[:30], **knobs)
    assert (
        run_exported_code(ui, "own", capsys) == TRUNCATED_PROMPT + ui.get_completion("own") + "\n"
    )

    ui.set_number("max_new_tokens", 100)
    expect(ui("#notices")).to_contain_text("first 1087 tokens")
    assert_panel_shows(ui, shakespeare, LONG_PROMPT[-413:], **knobs)
    ui.open_tab("lesson")
    expect(ui("#worksheet-body")).to_contain_text("first 1087 tokens")


def test_displayed_seed_is_foreground_and_own_request_is_first(open_page):
    ui = open_page(show_seed=2)
    assert [
        (request.get("presets"), request["foreground_seed_index"])
        for request in ui.completion_requests
    ] == [
        (None, 2),
        (True, 2),
    ]
    ui.click_action("seed", 0)
    ui.wait_until_idle()
    assert len(ui.completion_requests) == 2


def test_interrupted_stream_keeps_highlights_and_exports_partial_completion(
    open_page, api_client, capsys
):
    ui = open_page(prompt=LONG_PROMPT)
    completions = ui.get_completions()
    wait_for_request = ui.intercept_requests("stream_completions")
    ui("#generate").click()
    wait_for_request().continue_()
    presets_route = wait_for_request()
    (response,) = api_client.stream_events(
        "stream_completions", presets_route.request.post_data_json
    )
    sequence_indices = {
        name: group["rows"][0] for name, group in response["metadata"]["groups"].items()
    }
    sequence_index, *lists, labels, continuation_indices, _ = response["deltas"][
        sequence_indices["C"]
    ]
    partial_delta = [
        sequence_index,
        *(values[:90] for values in lists),
        labels,
        continuation_indices,
        None,
    ]
    chunk = {
        "metadata": response["metadata"],
        "deltas": [response["deltas"][sequence_indices["A"]], partial_delta],
    }
    presets_route.fulfill(body=f"data: {json.dumps(chunk)}\n\n")  # no final chunk follows
    expect(ui("#card-C .cut-off")).to_be_attached()
    assert ui("#card-A .repeat").count() > 0 and ui("#card-A .cut-off").count() == 0
    assert ui.get_completion("C") == completions[3][:90]
    assert run_exported_code(ui, "C", capsys) == TRUNCATED_PROMPT + completions[3][:90] + "\n"


def test_long_prompt_does_not_cover_buttons_on_phone(open_page, phone_options):
    ui = open_page(context_options=phone_options)
    ui.generate(LONG_PROMPT)
    expect(ui("#card-own .selected")).to_be_in_viewport()
