"""What an earlier release stored in a browser still opens, and is written back in the same format.

The fixture is a dump of a browser that had used the page of commit 233021c. Never regenerate it:
add another one for a new format. A second browser tab had changed the temperature from 1 to 1.3,
so the queries in sessionStorage and in localStorage differ.
"""

import json
from urllib.parse import parse_qsl

import pytest
from playwright.sync_api import expect

from minigpt.errors import load_catalog
from tests.support.processes import ROOT
from tests.support.references import generate_reference_text

STORED = json.loads((ROOT / "tests/fixtures/browser-storage-1.json").read_bytes())
CONCLUSION, CONTINUATION = '온도가 <b>높으면</b>\n"깨진다"', "sunshine after rain"
PROMPTS = ["This page ", "Second & #\n", "First 한 "]
RESTORE_JS = """stored => {
    for (const area of ["localStorage", "sessionStorage"])
        Object.assign(window[area], stored[area]);
    stored.history.forEach((entry, i) => history[i ? "pushState" : "replaceState"](entry, "", "/"));
}"""


@pytest.fixture
def restored_page(open_page, server):
    """The page, reloaded in a browser tab that holds STORED and nothing else."""
    ui = open_page()
    blank_url = f"{server.url}/blank"  # on the same origin, with no script that writes to storage
    ui.page.route(blank_url, lambda route: route.fulfill(content_type="text/html", body=""))
    ui.page.goto(blank_url)
    ui.page.evaluate("localStorage.clear(); sessionStorage.clear()")
    ui.page.evaluate(RESTORE_JS, STORED)
    ui.reload()
    return ui


def dump_storage(ui, area):
    return ui.page.evaluate(f"({{...{area}}})")


def assert_same_items(actual, expected):
    """Values must be identical, except that a query may gain the parameters of newer knobs."""
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if key.startswith("minigpt.link "):
            assert set(parse_qsl(json.loads(actual[key]))) >= set(parse_qsl(json.loads(value)))
        else:
            assert actual[key] == value


def expect_stored_work(ui, lm, temperature):
    expect(ui("#prompt textarea")).to_have_value(PROMPTS[0])
    expect(ui("#seeds [aria-pressed=true]")).to_have_text("Seed 42")
    for card, knobs in [
        ("own", {"temperature": temperature, "top_k": 7, "min_p": 0.05}),
        ("B", {"top_k": 3}),  # pinned
    ]:
        assert ui.get_completion(card) == generate_reference_text(lm, PROMPTS[0], 60, 42, **knobs)
    menu_items = ui("#examples button").evaluate_all("all => all.map(item => item.dataset.value)")
    assert menu_items[-3:] == PROMPTS
    expect(ui("#continuation")).to_have_value(CONTINUATION)
    for phase in ("try", "answer"):
        expect(ui("#step-words")).to_contain_text(load_catalog()[f"lesson.temperature.{phase}"])
    ui.open_tab("sweep")
    expect(ui("#sweep-knob")).to_have_value("top_p")
    ui.open_tab("lesson")
    expect(ui("#conclusion")).to_have_value(CONCLUSION)
    expect(ui(".question")).to_have_count(3)
    for question, ratings in zip(ui(".question").all(), (["severe"], [], ["none"]), strict=True):
        expect(question.locator("[aria-pressed=true]")).to_have_text(ratings)
    expect(ui("#page-notices")).to_be_empty()


def test_reload_restores_session_storage_and_history_of_earlier_release(restored_page, shakespeare):
    ui, (playground_entry, sweep_entry) = restored_page, STORED["history"]
    expect(ui("[data-tab-id=sweep]")).to_have_attribute("aria-selected", "true")
    assert ui.page.evaluate("history.state") == sweep_entry
    assert_same_items(dump_storage(ui, "sessionStorage"), STORED["sessionStorage"])
    ui.page.go_back()
    expect(ui("#continuation")).to_be_visible()
    assert ui.page.evaluate("history.state") == playground_entry
    expect_stored_work(ui, shakespeare, temperature=1)
    assert ui.page.evaluate("history.state") == playground_entry | {"tab": "lesson"}


def test_local_storage_of_earlier_release_is_restored_and_rewritten_unchanged(
    open_page, server, shakespeare
):
    items = [{"name": key, "value": value} for key, value in STORED["localStorage"].items()]
    storage_state = {"origins": [{"origin": server.url, "localStorage": items}]}
    ui = open_page(context_options={"storage_state": storage_state})
    expect_stored_work(ui, shakespeare, temperature=1.3)
    assert_same_items(dump_storage(ui, "localStorage"), STORED["localStorage"])

    # The page writes a field only when it changes. Erase them all, change each and change it back.
    for key in STORED["localStorage"].keys() - {"minigpt.resets"}:
        ui.page.evaluate("key => localStorage.removeItem(key)", key)
    ui("#conclusion").fill("")
    ui("#conclusion").fill(CONCLUSION)
    ui.click_action("rate", "severe")
    for label in ("lesson.answer", "lesson.hide_answer"):
        ui("#step-action").press("Enter")
        expect(ui("#step-action")).to_have_text(load_catalog()[label])
    ui.open_tab("playground")
    ui.generate("Edited ")
    ui.generate(PROMPTS[0])
    ui.click_action("showScoring", "open")
    ui("#continuation").fill("")
    ui("#continuation").fill(CONTINUATION)
    assert_same_items(dump_storage(ui, "localStorage"), STORED["localStorage"])

    ui.open_tab("lesson")
    ui.click_action("startOver")
    with ui.page.expect_navigation():
        ui.click_action("clearStorage")
    ui.wait_until_idle()
    assert dump_storage(ui, "localStorage")["minigpt.resets"] == "2"
