"""Changing a knob regenerates the user's completion; typing regenerates all of them."""

from playwright.sync_api import expect

from minigpt import compare
from minigpt.text.metrics import measure_repetition
from tests.support.references import generate_reference_text
from tests.ui.browser.playground_page import (
    DEFAULT_KNOBS,
    DEFAULT_PROMPT,
    EXPENSIVE_PROMPT,
    assert_panel_shows,
)

SLOW_PROMPT = EXPENSIVE_PROMPT[:270]  # with 257 new tokens, the last few slide the context window


def generate_own_reference(lm, seed=0, **changes):
    return generate_reference_text(lm, DEFAULT_PROMPT, 200, seed, **DEFAULT_KNOBS | changes)


def find_first_difference(a, b):
    return next(i for i, (x, y) in enumerate(zip(a, b, strict=True)) if x != y)


def test_dragging_knob_regenerates_only_own_completion_and_marks_change(open_page, shakespeare):
    ui = open_page(show_seed=1)
    before = ui.get_completions()
    ui.completion_requests.clear()
    temperature = ui.drag_slider("temperature", 0.1, 0.97)
    expected = generate_own_reference(shakespeare, 1, temperature=temperature)
    expect(ui("#card-own .output")).to_have_text(expected)  # the slider is still held
    assert ui.find_token_index("own", "changed") == find_first_difference(before[0], expected)
    assert ui.get_completions()[1:] == before[1:]
    assert {(request["seed"], request.get("runs")) for request in ui.completion_requests} == {
        (1, 1)
    }

    ui.page.mouse.up()
    ui.wait_until_idle()
    assert ui.find_token_index("own", "changed") == find_first_difference(before[0], expected)
    completions = [
        generate_own_reference(shakespeare, seed, temperature=temperature) for seed in range(3)
    ]
    mean = sum(measure_repetition(completion).score for completion in completions) / 3
    expect(ui("[data-preset=own] small")).to_have_text(f"{mean:.2f}")
    assert not any("presets" in request for request in ui.completion_requests)


def test_change_message_reports_unchanged_completion(open_page, shakespeare):
    ui = open_page(top_k=60)
    completion = generate_own_reference(shakespeare, top_k=61)
    assert completion == generate_own_reference(shakespeare, top_k=60)
    ui.set_number("top_k", 61)
    expect(ui("#change")).to_have_text("Nothing changed: the same draws still won.")
    assert ui.find_token_index("own", "changed") == -1
    ui.set_number("top_k", 1)
    index = find_first_difference(completion, generate_own_reference(shakespeare, top_k=1))
    expect(ui("#change")).to_contain_text(f"changed the text from token {index + 1} on")
    ui.run_and_wait(ui("#greedy input").check)
    expect(ui("#change")).to_contain_text("greedy still takes the same")


def test_selection_stays_until_preceding_tokens_change(open_page, shakespeare):
    ui = open_page()
    before, after = ui.get_completion("own"), generate_own_reference(shakespeare, temperature=0.7)
    index = find_first_difference(before, after)
    assert index > 1
    ui.click_token("own", index - 1)
    ui.set_number("temperature", 0.7)
    assert ui.find_token_index("own", "selected") == index - 1
    ui.click_token("own", 150)
    ui.set_number("temperature", 0.8)
    assert ui.find_token_index("own", "selected") == ui.find_token_index("own", "changed") == index
    assert_panel_shows(ui, shakespeare, DEFAULT_PROMPT + before[:index], **DEFAULT_KNOBS)
    label = shakespeare.tokenizer.get_label(shakespeare.tokenizer.encode(before[index])[0])
    expect(ui("#stages .drawn .token")).to_have_text(label)


def test_latest_knob_value_wins_with_slow_responses(open_page, shakespeare):
    ui = open_page()
    wait_for_request = ui.intercept_requests("stream_completions")
    temperature = ui.drag_slider("temperature", 0.7, 0.5, 0.9)
    first_route = wait_for_request()
    ui.expect_dimmed("#card-own", "#ratings-own")
    expect(ui("#change")).to_be_empty()  # no response yet to compare with
    first_route.continue_()
    last_route = wait_for_request()
    assert last_route.request.post_data_json["temperature"] == temperature
    last_route.continue_()
    expect(ui("#card-own .output")).to_have_text(
        generate_own_reference(shakespeare, temperature=temperature)
    )
    ui.expect_dimmed("#card-own", dimmed=False)
    ui.expect_dimmed("#ratings-own")


def test_expensive_completion_waits_for_release_while_table_updates(open_page, shakespeare):
    ui = open_page(prompt=SLOW_PROMPT, max_new_tokens=257)
    ui.completion_requests.clear()
    temperature = ui.drag_slider("temperature", 0.9)
    expect(ui("[data-stage=temperature]")).to_contain_text(f"{temperature:g}")
    expect(ui("#own-status").get_by_text("when you let go")).to_be_visible()
    assert ui.completion_requests == []
    ui.page.mouse.up()
    ui.wait_until_idle()
    knobs = DEFAULT_KNOBS | {"temperature": temperature}
    # Preview, then all seeds.
    assert [request.get("runs") for request in ui.completion_requests] == [
        1,
        None,
    ]
    assert ui.get_completion("own") == generate_reference_text(
        shakespeare, SLOW_PROMPT, 257, 0, **knobs
    )


def test_typing_regenerates_all_but_not_during_ime_composition(open_page, korean):
    ui = open_page(lang="ko", prompt="그는 ")
    ui.completion_requests.clear()
    ui("#prompt textarea").press("End")
    cdp_session = ui.page.context.new_cdp_session(ui.page)
    for composition in ("ㅎ", "하"):
        cdp_session.send(
            "Input.imeSetComposition", {"text": composition, "selectionStart": 1, "selectionEnd": 1}
        )
        ui.page.wait_for_timeout(900)
    ui.expect_dimmed("#card-own", "#card-A")
    expect(ui("#own-status")).to_contain_text("글자 입력을 마치거나")
    assert ui.completion_requests == []
    cdp_session.send("Input.insertText", {"text": "한"})
    ui.wait_until_idle()
    assert [request["prompt"] for request in ui.completion_requests] == ["그는 한"] * 2
    assert ui.get_completions()[1:] == list(compare(korean, "그는 한", runs=1).text)


def test_touching_knob_ends_ime_composition(open_page, phone_options):
    ui = open_page(context_options=phone_options, lang="ko", prompt="그는 ")
    ui("#prompt textarea").press("End")
    composition = {"text": "하", "selectionStart": 1, "selectionEnd": 1}
    ui.page.context.new_cdp_session(ui.page).send("Input.imeSetComposition", composition)
    ui.wait_for_state("waiting")
    for event in ("pointerdown", "pointerup"):  # as in a drag, which moves no focus
        ui("#temperature [type=range]").dispatch_event(event)
    ui.wait_until_idle()
    expect(ui("#card-own .prompt")).to_have_text("그는 하")
