"""The first screen's layout on a laptop, a projector and a phone."""

import pytest
from playwright.sync_api import expect

from tests.ui.browser.playground_page import CARDS


@pytest.mark.parametrize("language", ["en", "ko"])
@pytest.mark.parametrize(("width", "height"), [(1366, 768), (1920, 1080), (1366, 650), (1024, 768)])
def test_playground_fits_viewport_without_overflow(open_page, width, height, language):
    ui = open_page(context_options={"viewport": {"width": width, "height": height}}, lang=language)
    for seed_index in range(3):
        ui.click_action("seed", seed_index)
        ui.wait_until_idle()
        ui.assert_no_overflow("html, #stage .box, #stage .text, #panel .scroll")
    boxes = [ui(f"#card-{card}").bounding_box() for card in CARDS[1:]]
    assert len({box["y"] for box in boxes}) == 1
    assert 0.9 * height < boxes[0]["y"] + boxes[0]["height"] <= height
    font_size = ui("#card-D .text").evaluate("text => parseFloat(getComputedStyle(text).fontSize)")
    assert font_size >= 12.9 * min(height / 768, width / 1366)


def test_newlines_do_not_resize_boxes(open_page):
    ui = open_page()
    before = [box.bounding_box() for box in ui("#stage .box, #stage .card").all()]
    ui.set_number("frequency_penalty", -2)  # each newline makes the next one more likely
    ui.generate("Adieu, my lord.")
    assert ui.get_completion("own").count("\n") > 150
    ui.set_number("max_new_tokens", 400)
    ui.generate("\n" * 30)
    ui("#more").click()
    after = [box.bounding_box() for box in ui("#stage .box, #stage .card").all()]
    assert after == before


@pytest.mark.parametrize("language", ["en", "ko"])
def test_phone_shows_knob_completion_and_table_together(open_page, phone_options, language):
    ui = open_page(context_options=phone_options, lang=language)
    for selector in ("#temperature", "#card-own", "#stages tbody tr:nth-child(5)"):
        expect(ui(selector)).to_be_in_viewport(ratio=0.99)
    ui.click_action("draw")
    expect(ui("#stages .count").first).to_be_visible()
    ui("#more").click()
    ui.assert_within_viewport_width("#page :is(button, input, td, th, p)")
    ui.assert_no_overflow("#panel .scroll")


def test_phone_scrolls_to_branch_started_from_bottom_sheet(open_page, phone_options):
    ui = open_page(context_options=phone_options)
    ui.click_token("F", 3)
    ui.run_and_wait(ui("#stages .token").nth(1).click)
    expect(ui("#card-branch")).to_be_in_viewport(ratio=0.99)


def test_phone_bottom_sheet_covers_controls(open_page, phone_options):
    ui = open_page(context_options=phone_options | {"viewport": {"width": 390, "height": 660}})
    ui("#more").click()
    ui.click_token("C", 3)
    ui.page.evaluate("scrollTo(0, 0)")
    label = ui("#min_p [data-testid=block-info]").bounding_box()
    assert label["y"] > ui("#panel").bounding_box()["y"]
    topmost_id_js = "([x, y]) => document.elementFromPoint(x, y).closest('#panel, #controls').id"
    assert ui.page.evaluate(topmost_id_js, [label["x"] + 5, label["y"] + 5]) == "panel"
