"""The Playground tab: completions, the probability table, branches and errors."""

import re
import sys
from contextlib import ExitStack, closing

import pytest
import torch
from playwright.sync_api import expect

from minigpt import compare
from minigpt.text.metrics import measure_broken_words, measure_repetition
from tests.support.processes import run_command, run_in_shell
from tests.support.references import compute_reference_probs, generate_reference_text
from tests.ui.browser.deployments import on_every_deployment
from tests.ui.browser.playground_page import (
    DEFAULT_KNOBS,
    DEFAULT_PROMPT,
    EXPENSIVE_PROMPT,
    assert_panel_shows,
)


@on_every_deployment
def test_initial_screen_matches_reference_completions_ratings_and_highlights(
    open_page, shakespeare
):
    ui, table = open_page(), compare(shakespeare, DEFAULT_PROMPT)
    own = generate_reference_text(shakespeare, DEFAULT_PROMPT, 200, 0, **DEFAULT_KNOBS)
    assert ui.get_completions() == [own, *table.query("seed == 0").text]
    assert_panel_shows(ui, shakespeare, DEFAULT_PROMPT, **DEFAULT_KNOBS)
    expect(ui("#stages [data-cut=top_k]")).to_have_count(2)
    expect(ui("#stages .drawn .token")).to_have_text(own[0])
    logits = shakespeare.model(torch.tensor([shakespeare.tokenizer.encode(DEFAULT_PROMPT)]))[0][
        0, -1
    ]
    expect(ui("#stages .logit")).to_have_text([f"{x:.2f}" for x in logits.topk(11).values])
    expect(ui("#stages thead")).to_contain_text("softmax")
    expect(ui("#ratings [data-preset]")).to_have_count(8)
    for selector in ("#card-own", "#panel", "#ratings", "#presets > header"):
        expect(ui(selector)).to_contain_text(re.compile("shakespeare.*I love the", re.S))
    expect(ui("[data-preset=A]")).to_contain_text(f"{table.repetition[0]:.2f}")
    expect(ui("[data-preset=A] td").last).to_have_text("1")
    expect(ui("[data-preset=D]")).to_contain_text(f"{table.broken_words[9:12].mean():.1%}")
    word_list = shakespeare.info.word_list
    for card, css_class, metric in [
        ("A", "repeat", measure_repetition(ui.get_completion("A"))),
        ("D", "broken", measure_broken_words(ui.get_completion("D"), word_list, DEFAULT_PROMPT)),
    ]:
        highlighted = "".join(ui(f"#card-{card} .{css_class}").all_text_contents())
        assert highlighted and highlighted == "".join(
            ui.get_completion(card)[a:b] for a, b in metric.spans
        )


def test_table_has_column_for_each_enabled_knob(open_page, shakespeare):
    ui = open_page()
    ui.run_and_wait(lambda: ui("#temperature input[type=range]").press("End"))
    assert_panel_shows(ui, shakespeare, DEFAULT_PROMPT, **DEFAULT_KNOBS | {"temperature": 2})
    extra_knobs = {
        "min_p": 0.3,
        "repetition_penalty": 1.5,
        "frequency_penalty": 0.2,
        "presence_penalty": -1,
    }
    for name, value in extra_knobs.items():
        ui.set_number(name, value)
    ui.run_and_wait(ui("#temperature_last input").check)
    expect(ui("#stages thead th")).to_contain_text(
        ["softmax", "penalty", "frequency", "presence", "top-k", "top-p", "min-p", "÷ T"]
    )
    knobs = DEFAULT_KNOBS | extra_knobs | {"temperature": 2, "temperature_last": True}
    assert_panel_shows(ui, shakespeare, DEFAULT_PROMPT, **knobs)
    assert ui.get_completion("own") == generate_reference_text(
        shakespeare, DEFAULT_PROMPT, 200, 0, **knobs
    )
    ui.run_and_wait(ui("#greedy input").check)
    expect(ui("#top_k")).to_have_css("opacity", "0.45")
    expect(ui("#stages [data-cut=greedy]")).to_have_count(11)


@pytest.mark.parametrize("model", ["shakespeare", "korean"])
def test_knobs_do_not_change_model_probability_bars(open_page, model):
    def get_bar_geometry():
        return ui("#stages td.bar:nth-child(3)").evaluate_all(
            "all => all.map(c => [c.offsetLeft, c.offsetWidth, getComputedStyle(c).backgroundSize])"
        )

    ui = open_page(model=model)
    before = get_bar_geometry()
    fill = ui("#stages td.bar").first.evaluate("cell => cell.style.getPropertyValue('--share')")
    assert float(fill) >= 0.8
    for name, value in [("temperature", 0.1), ("top_k", 2), ("min_p", 0.2)]:
        ui.set_number(name, value)
        assert get_bar_geometry() == before
    ui.run_and_wait(ui("#greedy input").check)
    assert get_bar_geometry() == before


def test_strip_and_expanded_gap_show_low_ranked_cutoff(open_page, korean):
    ui = open_page(model="korean", prompt="그는 ", temperature=1.5, top_k=0, top_p=0.9)
    logits = korean.model(torch.tensor([korean.tokenizer.encode("그는 ")]))[0][0, -1].detach()
    kept = compute_reference_probs(logits, temperature=1.5, top_p=0.9) > 0
    kept_count, kept_mass = int(kept.sum()), (logits / 1.5).softmax(-1)[kept].sum().item()
    assert kept_count > 200
    expect(ui("#strip-caption")).to_contain_text(f"keep {kept_count}, with {kept_mass:.1%}")
    strip, cut = ui("#strip").bounding_box(), ui("#strip .kept + .gone").bounding_box()
    assert (cut["x"] - strip["x"]) / strip["width"] == pytest.approx(kept_mass, abs=0.02)
    ui.click_action("openGap")
    expect(ui("#stages .is-cut .rank").first).to_have_text(f"#{kept_count + 1}")
    expect(ui("#stages .rank").get_by_text("#12", exact=True)).to_be_in_viewport()
    ui.click_action("closeGaps")
    expect(ui("#stages .token")).to_have_count(11)


@on_every_deployment
def test_panel_explains_token_applies_what_if_knobs_and_draws(open_page, shakespeare):
    ui = open_page()
    ui.click_token("E", 6)
    assert_panel_shows(ui, shakespeare, DEFAULT_PROMPT + ui.get_completion("E")[:6], top_k=10)
    ui.page.keyboard.press("ArrowRight")
    expect(ui("#panel-source")).to_contain_text("token 8")
    label = shakespeare.tokenizer.get_label(
        shakespeare.tokenizer.encode(ui.get_completion("E")[7])[0]
    )
    expect(ui("#stages .drawn .token")).to_have_text(label)
    expect(ui("#panel h2")).to_have_text(f"Why “{label}”?")
    ui.set_number("temperature", 1.7)
    expect(ui("#panel h2")).to_contain_text("What would")
    # The user's top_p=0.9 does not apply to a preset's token.
    assert_panel_shows(
        ui, shakespeare, DEFAULT_PROMPT + ui.get_completion("E")[:7], temperature=1.7, top_k=10
    )
    ui.click_action("draw")
    expect(ui("#stages .count")).to_have_count(12)
    assert sum(map(int, ui("#stages .count").all_text_contents())) == 1000
    ui.click_action("clearWhatIf")
    expect(ui("[data-stage=temperature]")).to_have_text("÷ T 1")
    ui.click_token("A", 0)
    ui.set_number("top_k", 3)
    expect(ui("#panel-source")).to_contain_text("Greedy skips the filters")
    ui.set_number("temperature", 0.6)
    assert_panel_shows(ui, shakespeare, DEFAULT_PROMPT, temperature=0.6, top_k=3)
    ui("[data-action=deselect]").press("Enter")
    expect(ui("#card-A .text")).to_be_focused()


@on_every_deployment
def test_keyboard_branches_from_filtered_token_and_returns(open_page, shakespeare):
    ui, encode = open_page(), shakespeare.tokenizer.encode
    original = ui.get_completions()
    ui("#card-E .text").press("ArrowRight")
    expect(ui("#panel-source")).to_contain_text("token 1")
    ui.page.keyboard.press("Enter")
    for _ in range(10):
        ui.page.keyboard.press("Tab")
    token = ui(".is-cut .token:focus").text_content()
    ui.run_and_wait(lambda: ui.page.keyboard.press("Enter"))
    first = generate_reference_text(
        shakespeare, DEFAULT_PROMPT, 200, 0, first_tokens=encode(token), top_k=10
    )
    assert ui.get_completion("branch") == first and ui.get_completions() == original
    ui.click_token("branch", 4)
    ui.run_and_wait(ui("#stages tr:not(.drawn) .token").first.click)
    second = ui.get_completion("branch")
    assert second[:4] == first[:4] and second[4] != first[4]
    assert (
        ui.find_token_index("branch", "selected") == ui.find_token_index("branch", "changed") == 4
    )
    assert_panel_shows(ui, shakespeare, DEFAULT_PROMPT + first[:4], top_k=10)
    ui.run_and_wait(lambda: ui.click_action("popBranch"))
    assert ui.get_completion("branch") == first and ui.find_token_index("branch", "selected") == 4
    ui.click_action("popBranch")
    expect(ui("#card-branch")).to_be_hidden()
    assert ui.find_token_index("E", "selected") == 0


@pytest.mark.parametrize(("card", "index"), [("own", 0), ("D", 57), ("C", 199)])
def test_branch_on_sampled_token_reproduces_completion(open_page, card, index):
    ui = open_page(seed=5, show_seed=7)
    ui.click_token(card, index)
    ui.run_and_wait(ui("#stages .drawn .token").click)
    original = ui.get_completion(card)
    assert ui.get_completion("branch") == original
    ui.click_action("seed", 0)  # the branch stays, and a branch of it has its seed
    ui.click_token("branch", 9)
    ui.run_and_wait(ui("#stages .drawn .token").click)
    assert ui.get_completion("branch") == original != ui.get_completion(card)


def assert_code_reproduces(ui, card, prompt):
    ui.click_action("code", card)
    expect(ui("#dialog")).to_be_visible()
    python, command = ui("#dialog pre").all_text_contents()
    expected = f"{prompt}{ui.get_completion(card)}\n"
    assert run_command(sys.executable, "-c", python).stdout == expected
    assert run_in_shell(command) == expected
    ui.page.keyboard.press("Escape")


def test_seed_buttons_extra_highlights_and_exported_code(open_page):
    ui = open_page(prompt="What, ho")
    first = ui.get_completions()
    ui.click_action("seed", 2)
    assert ui.get_completion("A") == first[1] and ui.get_completion("C") != first[3]
    fork_index = next(
        i
        for i, (a, b) in enumerate(zip(ui.get_completion("A"), ui.get_completion("B"), strict=True))
        if a != b
    )
    assert ui.find_token_index("B", "fork") == fork_index
    unlikely_token = ui("#card-D .tint-3:not(.repeat)").first
    expect(unlikely_token).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    ui("#more-marks").check()
    expect(unlikely_token).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    expect(ui("#card-A footer")).to_contain_text(
        f"{measure_repetition(ui.get_completion('A')).score:.2f}"
    )
    assert_code_reproduces(ui, "own", "What, ho")
    ui.generate("'Tis $so!\n")
    ui.click_token("F", 30)
    ui.run_and_wait(ui("#stages tr:not(.drawn) .token").first.click)
    assert_code_reproduces(ui, "branch", "'Tis $so!\n")


def test_unusual_prompts_and_invalid_values_show_messages(open_page, shakespeare):
    ui = open_page(max_new_tokens=5)
    ui.generate("")
    assert ui.get_completion("C") == generate_reference_text(shakespeare, "\n", 5, 0)
    ui.generate("It’s 7 한")
    expect(ui("#notices")).to_contain_text("’ → '")
    expect(ui("#notices")).to_contain_text("7 한")
    ui.generate("Gone" + "a" * 508)
    expect(ui("#card-own .unseen")).to_have_text("Gone")
    expect(ui("#card-own .selected")).to_be_in_viewport()
    ui.fill_number("seed", -4)
    expect(ui("#own-status")).to_contain_text(
        "Seed must be an integer from 0 to 4294967295, not -4"
    )
    ui.fill_number("seed", "")
    expect(ui("#own-status")).to_contain_text("Seed is empty.")
    ui.run_and_wait(ui("#new_seed").click)
    assert ui("#seeds button").first.text_content() == f"Seed {ui('#seed input').input_value()}"
    ui("#examples summary").click()
    ui.run_and_wait(ui("#examples button").nth(1).click)
    expect(ui("#prompt textarea")).to_have_value("To be, or not to ")
    ui.fill_number("temperature", "")
    ui.generate()
    expect(ui("#temperature [type=number]")).to_have_value("0.8")
    ui.fill_number("max_new_tokens", 5000)
    expect(ui("#own-status")).to_contain_text("Length must be an integer from 1 to 1000")


@on_every_deployment
@pytest.mark.parametrize("abort_method", ["stop", "close"])
def test_stop_or_tab_close_cancels_only_that_pages_jobs(
    open_page, deployment, shakespeare, abort_method
):
    slow_ui, other_ui = open_page(max_new_tokens=500), open_page()
    slow_ui.fill_prompt(EXPENSIVE_PROMPT)
    expect(slow_ui("#presets-source")).to_contain_text("is a stage")
    expect(slow_ui("#card-A .output")).not_to_be_empty()
    other_ui.generate("Mine ")
    assert other_ui.get_completion("C") == generate_reference_text(shakespeare, "Mine ", 200, 0)
    if abort_method == "stop":
        slow_ui.click_action("stop", "presets")
        slow_ui.wait_for_state("stopped")
        assert 0 < len(slow_ui.get_completion("A")) < 500
        assert "Mine" not in slow_ui("#stage").text_content()
        slow_ui.click_token("A", 0)
    else:
        slow_ui.page.close()
    assert deployment.server.wait_until_idle(timeout=8)


def test_full_queue_reports_error_and_accepts_cheap_request(
    open_page, server, api_client, shakespeare
):
    ui = open_page(max_new_tokens=490)
    expensive_request = {"prompt": "a" * 600, "max_new_tokens": 490}
    with ExitStack() as stack:
        for seed in (10, 20, 30):  # sweeps of just under 10,000 GFLOP each
            events = api_client.stream_events("run_sweep", expensive_request | {"seed": seed})
            assert "progress" in next(stack.enter_context(closing(events)))
        ui.fill_prompt(expensive_request["prompt"])
        expect(ui("#presets-status")).to_contain_text("The queue is full")
        ui.generate("Mine ")
        assert ui.get_completion("C") == generate_reference_text(shakespeare, "Mine ", 490, 0)
    assert server.wait_until_idle(timeout=8)
