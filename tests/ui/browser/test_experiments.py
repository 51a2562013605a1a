"""Surprise, pinned presets, scoring a continuation, sweeping any knob, and ablation variants."""

import csv
import io
import json

import pytest
from playwright.sync_api import expect

from minigpt import ASSETS, compare, score, sweep
from tests.support.references import generate_reference_text
from tests.ui.browser.playground_page import (
    DEFAULT_KNOBS,
    DEFAULT_PROMPT,
    EXPENSIVE_PROMPT,
)

CONTINUATION = "sunshine after rain,\nand the sea"


def test_ratings_show_surprise_of_presets_and_reference(open_page, shakespeare):
    ui, means = open_page(), compare(shakespeare, DEFAULT_PROMPT).groupby("preset").surprise.mean()
    surprises = [*means, shakespeare.info.reference.surprise]
    expect(ui("#ratings-body .surprise")).to_have_text([f"{bits:.2f}" for bits in surprises])
    x_positions = [dot.bounding_box()["x"] for dot in ui("#ratings-body .scale i").all()]
    assert sorted(range(7), key=x_positions.__getitem__) == sorted(
        range(7), key=surprises.__getitem__
    )


def test_pinned_preset_is_in_ratings_link_worksheet_and_code(open_page, shakespeare):
    ui = open_page()
    default_completions, knobs = ui.get_completions(), DEFAULT_KNOBS | {"top_k": 3}
    ui.set_number("top_k", 3)
    ui.run_and_wait(lambda: ui.click_action("pin", "A"))
    ui.set_number("top_k", 7)
    assert ui.get_completions()[1:] == [
        generate_reference_text(shakespeare, DEFAULT_PROMPT, 200, 0, **knobs),
        *default_completions[2:],
    ]
    for selector in ("#card-A h3", "#ratings [data-preset=A] th"):
        expect(ui(selector)).to_contain_text("T = 0.8, top-k 3, top-p 0.9")
    ui.assert_no_overflow("html, #stage .box")
    assert ui(".output .fork").count() == 0
    ui.click_action("code", "A")
    expect(ui("#dialog")).to_contain_text("top_k=3")
    ui.click_action("closeDialog")

    other_ui = open_page()
    other_ui.page.goto(ui.get_share_link())
    expect(other_ui("#card-A.pinned")).to_be_visible()
    other_ui.wait_until_idle()
    assert other_ui.get_completions() == ui.get_completions()

    ui.reload()
    ui.open_tab("lesson")
    expect(ui("#worksheet-body table").first).to_be_visible()
    with ui.page.expect_download() as download_info:
        ui.click_action("download", "csv")
    row = next(csv.DictReader(io.StringIO(download_info.value.path().read_text("utf-8-sig"))))
    mean = compare(shakespeare, DEFAULT_PROMPT, presets={"A": knobs}).surprise.mean()
    assert (row["Settings"], row["Surprise"]) == ("T = 0.8, top-k 3, top-p 0.9", f"{mean:.2f}")

    ui.open_tab("playground")
    ui.run_and_wait(lambda: ui.click_action("unpin"))
    assert ui.get_completions()[1:] == default_completions[1:] and "A=" not in ui.get_share_link()
    expect(ui("#unpin")).to_be_hidden()


@pytest.mark.parametrize("language", ["en", "ko"])
def test_ratings_fit_six_long_pins_beside_widest_table(open_page, language):
    knobs = {"min_p": 0.05, "repetition_penalty": 1.2, "frequency_penalty": 0.5, "top_k": 10}
    pins = dict.fromkeys("ABCDEF", ",".join(f"{name}={value}" for name, value in knobs.items()))
    for query in (pins, knobs, pins | knobs):
        open_page(lang=language, **query).assert_no_overflow("#ratings")


def test_stale_completion_keeps_its_caption_and_lesson_step_unpins(open_page):
    ui = open_page(B="top_k=2", C="top_q=1", sweep="min_p")
    expect(ui("#page-notices")).to_contain_text("top_q")
    wait_for_request = ui.intercept_requests("stream_completions")
    ui.click_action("pin", "D")
    route = wait_for_request()
    ui.expect_dimmed("#card-D")
    expect(ui("#card-D h3")).to_contain_text("T = 1.5")
    route.continue_()
    ui.page.unroute_all(behavior="wait")
    expect(ui(".card.pinned h3")).to_contain_text(["top-k 2", "top-k 10, top-p 0.9"])
    ui.open_tab("lesson")
    ui.click_action("setUp", "rescue")
    expect(ui("#sweep-knob")).to_have_value("")
    expect(ui(".card.pinned")).to_have_count(0)


def get_token_bars(ui, name):
    return ui(f"#scored-{name} .token-bars > span").evaluate_all(
        """all => all.map(s => [s.textContent, s.dataset.cut ?? "",
            (parseFloat(getComputedStyle(s, "::before").height) - 1)
            / (2.3 * parseFloat(getComputedStyle(document.documentElement).fontSize))])"""
    )


def expect_scores(ui, lm, name, text, **knobs):
    table = score(lm, text, DEFAULT_PROMPT, **knobs)
    cut_summary = f"{table.cut_by.notna().sum()} of {len(text)} tokens"
    expect(ui(f"#scored-{name}")).to_contain_text(cut_summary)
    expect(ui(f"#scored-{name} .bits")).to_contain_text(f"{table.surprise.mean():.2f}")
    tokens, cut_by, heights = zip(*get_token_bars(ui, name), strict=True)
    assert "".join(tokens) == text.replace("\n", "↵") and [*cut_by] == [*table.cut_by.fillna("")]
    assert heights == pytest.approx(list(table.probability), abs=0.01)


def test_continuation_is_scored_beside_baselines_and_follows_knobs(open_page, shakespeare):
    ui = open_page()
    texts = {
        "yours": CONTINUATION,
        "greedy": ui.get_completion("A"),
        "sampled": ui.get_completion("C"),
    }
    ui.click_action("showScoring", "open")
    expect(ui("#scored-yours")).to_contain_text("Type above")
    ui.page.keyboard.type(CONTINUATION)
    for name, text in texts.items():
        expect_scores(ui, shakespeare, name, text, **DEFAULT_KNOBS)
    ui.fill_number("top_k", 2)
    expect_scores(ui, shakespeare, "yours", CONTINUATION, **DEFAULT_KNOBS | {"top_k": 2})

    ui("#scored-yours .token-bars").press("End")
    ui.page.keyboard.press("ArrowLeft")
    last = score(shakespeare, CONTINUATION, DEFAULT_PROMPT).iloc[-2]
    expect(ui("#scored-yours .token-readout")).to_contain_text(f"“e”: {last.probability:.1%}, rank")
    assert "sunshine" not in ui.get_share_link()
    ui.page.reload()
    expect(ui("#continuation")).to_have_value(CONTINUATION)
    ui.page.go_back()
    expect(ui("#card-own")).to_be_visible()


def test_score_past_context_window_settles_on_python_score(open_page, shakespeare):
    prompt, text = EXPENSIVE_PROMPT[:500], CONTINUATION * 2
    ui = open_page(prompt=prompt, max_new_tokens=20, write="true")
    ui("#continuation").fill(text)
    expect(ui("#scored-yours .token-bars > span")).to_have_count(len(text))
    expect(ui("#scores-status")).to_have_attribute("data-state", "done")
    bits = ui("#scored-yours .token-bars > span").evaluate_all("s => s.map(e => +e.dataset.bits)")
    assert bits == pytest.approx(list(score(shakespeare, text, prompt).surprise), abs=0.006)
    assert "≈" not in ui("#scores-body").text_content()


def test_continuation_handles_markup_length_limit_and_outage(open_page, phone_options):
    ui = open_page(context_options=phone_options, write="true")
    ui("#continuation").fill("<img src=x> ${6*7} 한")
    expect(ui("#scores-body .notice")).to_contain_text("Removed")
    expect(ui("#scored-yours .token-bars")).to_contain_text("img srcx")
    ui.assert_within_viewport_width("#page :is(button, textarea, p, article)")
    ui("#continuation").fill("the sea " * 250)
    expect(ui("#scored-yours .bits")).to_contain_text("≈")
    expect(ui("#scored-yours .token-bars > span")).to_have_count(2000)
    ui("#continuation").fill("a" * 2001)
    expect(ui("#scores-status")).to_contain_text("2,001 characters")
    ui.page.context.set_offline(True)
    ui("#continuation").fill("sea")
    expect(ui("#scores-status")).to_contain_text("did not answer")
    ui.expect_dimmed("#scores-body")
    ui.page.context.set_offline(False)
    expect(ui("#scored-yours .token-bars")).to_have_text("sea")


def test_sweep_of_one_knob_holds_other_knobs(open_page, shakespeare):
    ui = open_page(prompt="My ", max_new_tokens=60, temperature=1.5, tab="sweep")
    ui("#sweep-knob").select_option("top_k")
    expect(ui("#held")).to_contain_text("T = 1.5, top-p 0.9")
    table = sweep(shakespeare, "My ", 60, knob="top_k", temperature=1.5, top_p=0.9)
    means = table.groupby("top_k")[["diversity", "repetition", "broken_words"]].mean()
    reference = shakespeare.info.get_reference(60)
    error_rate = (
        means.repetition + means.broken_words - reference.repetition - reference.broken_words
    )
    best = (error_rate**2 + (means.diversity - reference.diversity) ** 2).idxmin()
    ui("#closest button").first.click()
    assert ui("#samples .text").all_text_contents() == list(table.text[table.top_k == best])
    expect(ui("#samples h4")).to_be_in_viewport()
    expect(ui("#real-point")).to_have_count(1)
    assert "sweep=top_k" in ui.get_share_link()
    ui.page.emulate_media(media="print")
    expect(ui("#closest button").first).to_be_visible()


def test_temperature_sweep_names_temperature_last(open_page):
    ui = open_page(max_new_tokens=5, temperature_last="true", tab="sweep", sweep="temperature")
    expect(ui("#held b")).to_have_text("top-k 10, top-p 0.9, Temperature last")
    ui("#sweep .pills button").last.click()
    expect(ui("#samples h4")).to_have_text("T = 2 (last)")


def test_sweep_warns_that_greedy_ignores_knob(open_page):
    ui = open_page(max_new_tokens=20, greedy="true", tab="sweep", sweep="top_p")
    expect(ui("#sweep-body .notice")).to_contain_text("Greedy skips")
    ui("#sweep-knob").select_option("greedy")
    expect(ui("#sweep .pills button")).to_have_text(["off", "on"])


def test_residual_step_scrolls_to_selectable_variants(open_page):
    ui, records = open_page(tab="lesson"), json.loads((ASSETS / "ablations.json").read_bytes())
    ui.click_action("setUp", "residual")
    expect(ui("#variants")).to_be_in_viewport(ratio=0.99)
    expect(ui("#block-diagram .gone")).to_contain_text("residual path")
    ui("#block-diagram .part").get_by_text("GELU").click()
    expect(ui("#block-diagram .gone")).to_have_text("GELU")
    ui.click_action("variant", "relu")
    expect(ui("#block-diagram")).to_contain_text("ReLU")
    texts = [
        record["text"]
        for record in records
        if record["seed"] == 0 and record["variant"] in ("whole", "relu")
    ]
    assert ui("#variant-samples .text").all_text_contents() == texts
    expect(ui("#inside-ablation .chart .line")).to_have_count(4)
