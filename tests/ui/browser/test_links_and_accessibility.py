"""Links, languages and accessibility."""

import re
import sys
from urllib.parse import parse_qsl, urlsplit

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.support.processes import ROOT, start_server


def test_link_reproduces_screen_on_another_server(open_page):
    ui = open_page()
    ui.switch_model("korean")
    ui.set_number("top_k", 5)
    ui.set_number("seed", 77)
    ui.generate("봄 & 가을?\n#")
    ui.click_action("seed", 2)
    ui.click_action("language")
    ui.wait_until_idle()
    query = dict(parse_qsl(urlsplit(ui.get_share_link()).query))
    with start_server(ROOT / "app.py", command=[sys.executable]) as other_server:
        other_ui = open_page(other_server.url, **query)
        assert other_ui("#stage").text_content() == ui("#stage").text_content()
        expect(other_ui("#seeds [aria-pressed=true]")).to_have_text("시드 79")
        expect(other_ui("#prompt textarea")).to_have_value("봄 & 가을?\n#")
        expect(other_ui("#top_k input[type=number]")).to_have_value("5")


def test_long_prompt_goes_into_url_fragment(open_page):
    ui, other_ui = open_page(model="korean", max_new_tokens=1), open_page()
    for prompt in ("한" * 2000, "글 &#+" * 400):  # the second link differs only after its "#"
        ui.generate(prompt)
        link = ui.get_share_link()
        assert len(link.split("#")[0]) < 400
        other_ui.page.goto(link)
        expect(other_ui("#prompt textarea")).to_have_value(prompt)
        other_ui.wait_until_idle()
        assert other_ui.get_completions() == ui.get_completions()


def test_invalid_link_parameters_fall_back_with_notice(open_page):
    invalid_params = {"model": "../x", "temperature": "nan", "seed": "<img src=x onerror=alert(1)>"}
    ui = open_page(**invalid_params, top_k=4, lang="xx", tab="nowhere", show_seed=9)
    expect(ui("#page-notices .notice")).to_have_count(6)
    expect(ui("#card-own .caption")).to_have_text("shakespeare · T = 0.8, top-k 4, top-p 0.9")
    expect(ui("img[src=x]")).to_have_count(0)
    ui.set_number("top_k", 5)
    expect(ui("#page-notices .notice")).to_have_count(0)


def test_language_follows_browser_and_switch_keeps_completions(open_page):
    ui = open_page(context_options={"locale": "ko-KR"})
    expect(ui("#model input")).to_have_value("korean")
    expect(ui("#generate")).to_have_text("생성")
    expect(ui.page).to_have_title("minigpt 놀이터")
    expect(ui("#temperature [type=range]")).to_have_accessible_name("온도")
    expect(ui("#temperature [type=number]")).to_have_accessible_name("온도 숫자 입력")
    ui("#more").click()
    expect(ui("#repetition_penalty")).to_contain_text("반복 페널티")
    ui.generate("그는 😀")
    ui.click_token("C", 3)
    expect(ui("#notices")).to_contain_text("모르는 문자")
    before = ui.get_completions(), ui.get_probability_table()
    ui.click_action("language")
    expect(ui("#generate")).to_have_text("Generate")
    expect(ui("#temperature [type=range]")).to_have_accessible_name("Temperature")
    expect(ui("#notices")).to_contain_text("Removed")
    assert (ui.get_completions(), ui.get_probability_table()) == before
    assert not re.search("[가-힣]", ui("#ratings table").text_content())
    expect(ui("#prompt textarea")).to_have_value("그는 😀")


def test_menus_close_on_tab_and_text_direction_is_automatic(open_page):
    ui = open_page()
    ui("#model input").focus()
    expect(ui("#model [role=listbox]")).to_be_visible()
    ui.page.keyboard.press("Tab")
    expect(ui("[data-action=link]")).to_be_focused()
    expect(ui("#model [role=listbox]")).to_be_hidden()
    ui("#examples summary").press("Enter")
    for _ in range(5):
        ui.page.keyboard.press("Tab")
    expect(ui("#examples button").first).to_be_hidden()
    ui.fill_prompt("مرحبا")
    expect(ui("#prompt textarea")).to_have_css("direction", "rtl")
    assert ui(".text:not([dir=auto])").count() == 0


@pytest.mark.parametrize(
    ("width", "color_scheme", "language"),
    [(1366, "light", "en"), (1366, "dark", "ko"), (390, "light", "ko"), (390, "dark", "en")],
)
def test_every_tab_fits_is_translated_and_passes_axe(open_page, width, color_scheme, language):
    options = {"viewport": {"width": width, "height": 900}, "color_scheme": color_scheme}
    ui = open_page(context_options=options, lang=language, max_new_tokens=80)
    ui("#more").click()
    ui.click_token("D", 2)
    selectors_by_tab = {
        "playground": "#stages",
        "sweep": "#samples .card",
        "inside": "#inside-curve",
        "lesson": ".question",
    }
    for tab, selector in selectors_by_tab.items():
        ui.open_tab(tab)
        expect(ui(selector).first).to_be_visible()
        expect(ui(".stale:visible")).to_have_count(0)
        ui.page.wait_for_timeout(500)  # for the fade-in, which lowers contrast
        assert ui.page.evaluate("document.documentElement.scrollWidth") <= width
        assert ui("[data-t]:empty").count() == 0 and "undefined" not in ui("body").inner_text()
        violations = Axe().run(ui.page, context=".view").response["violations"]
        serious = [item for item in violations if item["impact"] in ("serious", "critical")]
        assert [(item["id"], item["nodes"][0]["html"]) for item in serious] == []
