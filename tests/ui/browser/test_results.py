"""Every result is current, or displayed as pending or stopped, however responses arrive or fail."""

import json
import random
import re
from functools import partial

import pytest
from playwright.sync_api import expect

from minigpt.experiments.prompts import build_prompt
from tests.support.processes import start_server
from tests.support.references import generate_reference_text
from tests.ui.browser.playground_page import DEFAULT_KNOBS, DEFAULT_PROMPT, EXPENSIVE_PROMPT

CLICKABLE_SELECTORS = [".output > span", "#stages button", "#seeds button", "#generate, #new_seed"]
CLICKABLE_SELECTORS += [
    ".status button:visible",
    "[data-action=popBranch]:visible, [data-action=deselect]",
]
RESULT_SELECTORS = ["#card-own", "#card-A", "#card-F", "#ratings-own", "#ratings-body"]
# `own` is one sequence.
LONG_GENERATION = {
    "max_new_tokens": 400,
    "greedy": "true",
    "presence_penalty": 0.1,
}


def evaluate_with_store(ui, code):
    return ui.page.evaluate(f"import('./js/store.js').then((store) => {{ {code} }})")


def start_long_generation(ui):
    """Return when the user's completion is finished and the presets' have only started."""
    # Avoids the completion cache.
    ui.fill_prompt("".join(random.choices("abc", k=20)) + EXPENSIVE_PROMPT)
    expect(ui("#own-status")).to_have_attribute("data-state", "busy")
    expect(ui("#own-status")).to_have_attribute("data-state", "done", timeout=120_000)
    expect(ui("#presets-source")).to_contain_text("is a stage")
    expect(ui("#card-F .output > span").nth(3)).to_be_attached()


def test_store_notifies_only_on_selected_changes_and_is_immutable(open_page):
    code = """
        const seen = [];
        store.watchState(() => [store.state.conclusion], () => seen.push(store.state.conclusion));
        for (const conclusion of 'aab') store.updateState({conclusion});
        const previous = store.state;
        store.updateState({seedIndex: 1});
        return [seen, Reflect.set(store.state, 'tab', 'x'), store.state === previous];
    """
    assert evaluate_with_store(open_page(), code) == [["a", "b"], False, False]


def test_restoring_state_restores_screen(open_page):
    def get_screen():
        return ui("#stage").inner_text(), ui.find_token_index("D", "selected"), ui(".stale").count()

    ui = open_page()
    ui.click_action("seed", 1)
    ui.click_token("D", 5)
    before = get_screen()
    evaluate_with_store(ui, "window.saved = store.state;")
    ui.generate("Other ")
    assert get_screen() != before
    evaluate_with_store(ui, "store.updateState(window.saved);")
    assert get_screen() == before


def test_stale_completions_are_dimmed_and_not_selectable(open_page, shakespeare):
    ui = open_page()
    before, wait_for_request = ui.get_completions(), ui.intercept_requests("stream_completions")
    ui.fill_prompt("Late ")
    routes = wait_for_request(), wait_for_request()
    ui.expect_dimmed(*RESULT_SELECTORS, "#panel-body")
    expect(ui("#presets-status").get_by_text("Writing…")).to_be_visible()
    ui("#card-C .output > span").first.click()
    assert ui.get_completions() == before and ui(".output .selected").count() == 0
    for route in routes:
        route.continue_()
    ui.wait_until_idle()
    ui.expect_dimmed(*RESULT_SELECTORS, "#panel-body", dimmed=False)
    assert ui.get_completion("C") == generate_reference_text(shakespeare, "Late ", 200, 0)


@pytest.mark.parametrize("final_status", ["stopped", "failed"])
def test_stale_completions_keep_previous_model_name(open_page, final_status):
    ui = open_page(**LONG_GENERATION)
    start_long_generation(ui)
    wait_for_request = ui.intercept_requests("stream_completions")
    ui.select_model("untrained")
    routes = wait_for_request(), wait_for_request()
    if final_status == "stopped":
        ui.click_action("stop", "own")
    else:
        for route in routes:
            route.fulfill(body='data: {"error": {"key": "error.busy"}}\n\n')
    ui.wait_for_state(final_status)
    ui.expect_dimmed("#card-own", "#card-A", "#ratings-body")
    for selector in ("#card-own .caption", "#presets-source", "#ratings-source"):
        expect(ui(selector)).to_contain_text("shakespeare")
    expect(ui(".cut-off")).to_have_count(6)
    expect(ui("#panel .source")).to_contain_text("untrained")  # at the end of the prompt
    ui.page.unroute_all()
    ui.click_action("retry", "presets")
    expect(ui("#presets-source")).to_contain_text("untrained")
    expect(ui("#card-own .caption")).to_contain_text("untrained")


def test_server_exit_marks_completions_as_interrupted(open_page):
    with start_server() as server:
        ui = open_page(server.url, **LONG_GENERATION)
        start_long_generation(ui)
        server.process.kill()
    ui.wait_for_state("failed")
    expect(ui("#presets-status")).to_contain_text("did not answer")
    expect(ui(".cut-off")).to_have_count(6)
    ui.expect_dimmed("#card-A", dimmed=False)
    expect(ui("#ratings [data-preset]")).to_have_count(1)  # the user's row
    expect(ui("#ratings-body")).to_contain_text("Only finished texts")
    expect(ui("#ratings-source")).to_contain_text("is a stage")
    ui.open_tab("lesson")
    expect(ui("#worksheet-status")).to_contain_text("not finished")


def test_double_click_on_generate_sends_requests_once(open_page):
    ui = open_page()
    before, wait_for_request = ui.get_completions(), ui.intercept_requests("stream_completions")
    ui.completion_requests.clear()
    ui("#generate").dblclick()
    for route in reversed([wait_for_request(), wait_for_request()]):
        route.continue_()
    ui.wait_until_idle()
    assert ui.get_completions() == before and len(ui.completion_requests) == 2


def test_branching_during_generation_does_not_stop_it(open_page):
    ui = open_page(**LONG_GENERATION)
    start_long_generation(ui)
    ui.click_token("F", 2)
    ui("#stages .drawn .token").click()
    expect(ui("#card-branch .output > span").nth(3)).to_be_visible()
    assert ui.get_completion("branch")[:4] == ui.get_completion("F")[:4]
    expect(ui("#presets-status")).to_contain_text("Writing…")


def test_stopped_branch_keeps_table_position_and_generate_resumes_it(open_page):
    ui = open_page()
    ui.click_token("C", 20)
    wait_for_request = ui.intercept_requests("stream_completions")
    ui("#stages .drawn .token").click()
    wait_for_request()
    ui.click_action("stop", "branch")
    expect(ui("#panel-source")).to_contain_text(re.compile("Branch.*token 21"))
    ui.page.unroute_all()
    ui.generate()
    assert ui.get_completion("branch") == ui.get_completion("C")


def test_stale_table_is_dimmed_and_does_not_branch(open_page):
    ui = open_page()
    wait_for_request = ui.intercept_requests("explain_position")
    ui("#card-C .output > span").nth(20).click()
    route = wait_for_request()
    ui.expect_dimmed("#panel-body")
    ui("#stages .token").first.click()
    expect(ui("#card-branch")).to_be_hidden()
    route.continue_()
    ui.page.unroute_all()
    ui.wait_until_idle()
    ui.run_and_wait(ui("#stages .token").first.click)
    assert ui.find_token_index("branch", "changed") == 20


def test_error_keeps_table_and_clears_with_its_request(open_page):
    ui = open_page()
    wait_for_request = ui.intercept_requests("explain_position")
    ui.click_action("draw")
    wait_for_request().fulfill(body='data: {"error": {"key": "error.busy"}}\n\n')
    expect(ui("#panel-status")).to_contain_text("queue is full")
    ui.expect_dimmed("#panel-body")
    ui.page.unroute_all()
    ui.click_action("retry", "panel")
    expect(ui("#stages .count")).to_have_count(12)
    ui.fill_prompt("a" * 2001)
    expect(ui(".status:visible")).to_have_text([re.compile("Shorten it")] * 3)
    ui.run_and_wait(lambda: ui.fill_prompt(DEFAULT_PROMPT))
    expect(ui(".status:visible")).to_have_count(0)


def test_stale_inside_tab_keeps_model_name_and_ignores_clicks(open_page):
    with start_server(
        "--model", "shakespeare", "--model", "tests/fixtures/format-1.safetensors"
    ) as server:
        ui = open_page(server.url, tab="inside")
        ui.click_action("block", 2)
        expect(ui("[data-action=block][aria-pressed=true]")).to_have_text("3")
        wait_for_request = ui.intercept_requests("inspect_model")
        ui.select_model("format-1")
        route = wait_for_request()
        ui.expect_dimmed("#inside-body")
        expect(ui("#inside .source")).to_contain_text("shakespeare")
        ui.click_action("block", 3)
        ui.click_action("position", 17)
        route.continue_()
        expect(ui("#inside .source")).to_contain_text("format-1")
        ui.expect_dimmed("#inside-body", dimmed=False)
        expect(ui("#inside-status")).to_be_hidden()
        expect(ui("[data-action=block][aria-pressed=true]")).to_have_text("1")


def test_stopped_sweep_keeps_chart_and_restart_clears_status(open_page):
    ui = open_page(tab="sweep", max_new_tokens=20)
    expect(ui("#sweep .chart")).to_have_count(5)
    wait_for_request = ui.intercept_requests("run_sweep")
    ui.click_action("sweep")
    wait_for_request()
    ui("#sweep-status button").press("Enter")
    expect(ui("#sweep-status")).to_contain_text("Stopped.")
    expect(ui("#sweep .chart")).to_have_count(5)
    ui.expect_dimmed("#sweep-body", dimmed=False)
    ui.select_model("korean")
    route = wait_for_request()
    expect(ui("#sweep-status span").first).to_have_text("Writing…")
    ui.expect_dimmed("#sweep-body")
    expect(ui("#sweep .source")).to_contain_text("shakespeare")
    route.continue_()
    expect(ui("#sweep .source")).to_contain_text("korean")


@pytest.mark.parametrize("seed", range(3))
def test_random_actions_and_dropped_requests_converge_to_reference(
    open_page, shakespeare, korean, seed
):
    ui, action_rng = open_page(max_new_tokens=60), random.Random(seed)

    def click_random_element(selector):
        ui(selector).evaluate_all(
            "(all, r) => all[Math.floor(r * all.length)]?.click()", action_rng.random()
        )

    actions = [
        lambda: ui.fill_number("temperature", action_rng.choice([0, 0.5, 1.3])),
        lambda: ui.fill_number("top_k", action_rng.choice([0, 3])),
        lambda: (ui.drag_slider("top_p", action_rng.random()), ui.page.mouse.up()),
        lambda: ui.fill_prompt(action_rng.choice(["My ", "", "그는 "])),
        lambda: ui.select_model(action_rng.choice(["shakespeare", "korean"])),
        *(partial(click_random_element, selector) for selector in CLICKABLE_SELECTORS),
    ]
    network_rng = random.Random(seed)
    ui.page.route(
        "**/page/*",
        lambda route: route.abort() if network_rng.random() < 0.15 else route.continue_(),
    )
    for _ in range(40):
        action_rng.choice(actions)()
    ui.page.unroute_all(behavior="wait")
    ui("#generate").click()
    ui.page.wait_for_timeout(600)
    ui.wait_until_idle()

    expect(ui("#stage :is(.stale, .cut-off, .status):visible")).to_have_count(0)
    lm = {"shakespeare": shakespeare, "korean": korean}[ui("#model input").input_value()]
    prompt = build_prompt(lm.info, ui("#prompt textarea").input_value()).text
    displayed_seed = int(ui("#seeds [aria-pressed=true]").text_content().split()[-1])
    knobs = {name: json.loads(ui(f"#{name} [type=number]").input_value()) for name in DEFAULT_KNOBS}
    assert ui.get_completion("own") == generate_reference_text(
        lm, prompt, 60, displayed_seed, **knobs
    )
    assert ui.get_completion("D") == generate_reference_text(
        lm, prompt, 60, displayed_seed, temperature=1.5
    )
