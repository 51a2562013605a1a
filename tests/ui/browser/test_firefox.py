"""An end-to-end test in Firefox, through Marionette: Playwright cannot drive stock builds."""

import pytest
from marionette_driver import By, Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

from tests.support.processes import find_program
from tests.support.references import generate_reference_text
from tests.ui.browser.playground_page import DEFAULT_KNOBS, DEFAULT_PROMPT

pytestmark = pytest.mark.browser


@pytest.fixture
def firefox(tmp_path):
    program = find_program("firefox-esr", "firefox")
    prefs = {"network.proxy.type": 0, "network.dns.disabled": True}
    browser = Marionette(bin=program, port=0, headless=True, prefs=prefs, gecko_log=str(tmp_path))
    browser.start_session()
    yield browser
    browser.cleanup()


def test_firefox_generates_branches_and_reloads(firefox, server, shakespeare):
    def find_element(selector):
        return Wait(firefox, 60, ignored_exceptions=Exception).until(
            lambda _: firefox.find_element(By.CSS_SELECTOR, selector)
        )

    def expect_completion(card, **knobs):
        expected = generate_reference_text(shakespeare, DEFAULT_PROMPT, 200, 0, **knobs)
        selector = f"#card-{card} .output"
        Wait(firefox, 60).until(
            lambda _: find_element(selector).get_property("textContent") == expected
        )
        find_element("#stage[data-state=done] #panel-status[data-state=done]")

    firefox.set_window_rect(width=1366, height=768)
    toolbar_height = firefox.execute_script("return outerHeight - innerHeight")
    firefox.set_window_rect(width=1366, height=768 + toolbar_height)
    firefox.navigate(server.url)
    expect_completion("own", **DEFAULT_KNOBS)
    expect_completion("D", temperature=1.5)
    assert firefox.execute_script("return document.documentElement.scrollHeight") <= 768
    find_element("#temperature [type=range]").send_keys(Keys.END)
    expect_completion("own", **DEFAULT_KNOBS | {"temperature": 2})
    find_element("#stages .drawn .token").click()
    expect_completion("branch", **DEFAULT_KNOBS | {"temperature": 2})
    firefox.refresh()
    expect_completion("own", **DEFAULT_KNOBS | {"temperature": 2})
