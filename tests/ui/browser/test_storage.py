"""Browser storage and history keep the user's work until "Start over"."""

import pytest
from playwright.sync_api import expect

from minigpt.errors import load_catalog
from tests.support.references import generate_reference_text
from tests.ui.browser.playground_page import DEFAULT_PROMPT

CONCLUSION = "온도가 <b>높으면</b> 깨진다"


def enter_work(ui):
    ui.open_tab("lesson")
    ui.click_action("rate", "some")
    ui("#conclusion").fill(CONCLUSION)
    ui.run_and_wait(lambda: ui.click_action("setUp", "temperature"))
    ui.set_number("top_k", 7)
    ui.fill_prompt("My own ")
    ui.wait_for_state("waiting")


def expect_work(ui):
    expect(ui("#prompt textarea")).to_have_value("My own ")
    expect(ui("#top_k [type=number]")).to_have_value("7")
    expect(ui("#step-words")).to_contain_text(load_catalog()["lesson.temperature.try"])
    ui.open_tab("lesson")
    expect(ui("#conclusion")).to_have_value(CONCLUSION)
    expect(ui("#quiz [aria-pressed=true]")).to_have_text("some")


@pytest.mark.parametrize("reopen_method", ["reload", "new_tab"])
def test_work_persists_until_start_over(open_page, reopen_method):
    ui = open_page()
    enter_work(ui)
    if reopen_method == "reload":
        ui.page.reload()
    else:
        ui = open_page(context=ui.page.context)
    expect_work(ui)
    ui.click_action("startOver")
    with ui.page.expect_navigation():
        ui.click_action("clearStorage")
    ui.wait_until_idle()
    expect(ui("#prompt textarea")).to_have_value(DEFAULT_PROMPT)
    expect(ui("#step-bar")).to_be_hidden()
    stored = ui.page.evaluate("JSON.stringify([{...localStorage}, {...sessionStorage}])")
    assert not any(word in stored for word in ("own", "온도", "some"))


def test_start_over_clears_history_and_other_browser_tabs(open_page):
    ui = open_page()
    ui.generate("Secret ")
    other_ui = open_page(context=ui.page.context)
    expect(other_ui("#prompt textarea")).to_have_value("Secret ")
    ui.open_tab("lesson")
    ui.click_action("startOver")
    with ui.page.expect_navigation():
        ui.click_action("clearStorage")
    ui.wait_until_idle()
    ui.page.go_back()
    for each_ui in (ui, other_ui):
        expect(each_ui("#card-own .prompt")).to_have_text(DEFAULT_PROMPT)
        assert "Secret" not in each_ui.page.url + each_ui.page.evaluate(
            "JSON.stringify(localStorage)"
        )


def test_url_history_never_contains_typed_prompt(open_page):
    ui, urls = open_page(prompt="Teacher"), []
    ui.page.on("framenavigated", lambda frame: urls.append(frame.url))
    assert "prompt=Teacher" in ui.page.url  # it can still be bookmarked
    ui.generate("Secret ")
    ui.open_tab("lesson")
    ui.reload()
    assert urls and not any("prompt=" in url for url in urls)
    expect(ui("#prompt textarea")).to_have_value("Secret ")


def test_back_from_another_page_restores_own_state(open_page, server):
    ui = open_page(prompt="First")
    ui.generate("My own ")
    ui.open_tab("inside")
    expect(ui("#inside-curve")).to_be_visible()
    ui.page.goto(f"{server.url}/?prompt=Second")
    expect(ui("#prompt textarea")).to_have_value("Second")
    ui.page.go_back()
    expect(ui("#inside .source")).to_contain_text("My own")
    expect(ui("[data-tab-id=inside]")).to_have_attribute("aria-selected", "true")


def test_page_recovers_from_outage_without_reload(open_page, shakespeare):
    ui = open_page()
    ui.page.evaluate("window.sameDocument = true")
    ui.page.context.set_offline(True)
    ui.fill_prompt("Offline ")
    ui("#generate").click()
    expect(ui("#presets-status")).to_contain_text("did not answer")
    ui.click_action("language")
    expect(ui("#presets-status")).to_contain_text("응답하지 않습니다")
    ui.page.wait_for_timeout(3000)
    ui.page.context.set_offline(False)
    ui.wait_until_idle()
    assert ui.get_completion("C") == generate_reference_text(shakespeare, "Offline ", 200, 0)
    assert ui.page.evaluate("window.sameDocument") and ui(".toast-body").count() == 0
    assert "응답하지" not in ui("#stage").inner_text()


def test_typed_prompt_survives_example_link_and_length_error(open_page, server):
    ui = open_page()
    ui.generate("Mine ")
    ui.page.goto(f"{server.url}/?prompt=Teacher")
    expect(ui("#prompt textarea")).to_have_value("Teacher")
    ui.generate("Teacher and ")
    ui("#examples summary").click()
    ui("#examples button").last.click()
    expect(ui("#prompt textarea")).to_have_value("Mine ")
    ui.fill_prompt("a" * 2001)
    ui.wait_for_state("failed")
    ui.page.reload()
    expect(ui("#own-status")).to_contain_text("2,001 characters")
    expect(ui("#prompt textarea")).to_have_value("a" * 2001)


def test_conclusion_is_shared_between_browser_tabs(open_page):
    ui = open_page(tab="lesson")
    other_ui = open_page(context=ui.page.context, tab="lesson")
    ui("#conclusion").fill(CONCLUSION)
    expect(other_ui("#conclusion")).to_have_value(CONCLUSION)


def test_page_works_when_storage_is_unavailable(open_page):
    ui = open_page()
    ui.page.add_init_script("Storage.prototype.setItem = () => { throw new DOMException('full') }")
    ui.reload()
    ui.generate("Mine ")
    expect(ui("#card-own .prompt")).to_have_text("Mine ")


def test_back_and_forward_change_only_the_tab(open_page):
    ui = open_page()
    ui.open_tab("inside")
    expect(ui("#inside-curve")).to_be_visible()
    ui.open_tab("playground")
    ui.generate("Mine ")
    for direction, tab in [("back", "inside"), ("back", "playground"), ("forward", "inside")]:
        getattr(ui.page, f"go_{direction}")()
        expect(ui(f"[data-tab-id={tab}]")).to_have_attribute("aria-selected", "true")
        expect(ui("#prompt textarea")).to_have_value("Mine ")
    ui.reload()
    expect(ui("#inside .source")).to_contain_text("Mine")
