"""The page object that the browser tests drive."""

import re
from urllib.parse import urlencode

import pytest
import torch
from playwright.sync_api import expect

from tests.support.references import compute_reference_probs

CARDS = ["own", *"ABCDEF"]
DEFAULT_PROMPT = "ROMEO:\nI love the "
DEFAULT_KNOBS = {"temperature": 0.8, "top_k": 10, "top_p": 0.9}
EXPENSIVE_PROMPT = "All the world is a stage. " * 30  # over 256 new tokens each slide the window


class PlaygroundPage:
    def __init__(self, page, url, query, framed=False):
        self.page, self.errors, self.completion_requests = page, [], []
        self._root = page.frame_locator("iframe") if framed else page
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("dialog", lambda dialog: self.errors.append(dialog.message))
        page.on("request", self._record_request)
        page.goto(f"{url}/?{urlencode(query)}")
        self.wait_until_idle()

    def _record_request(self, request):
        if not request.url.startswith(("http://127.0.0.1:", "http://localhost:", "blob:", "data:")):
            self.errors.append(request.url)
        if request.url.endswith("/stream_completions"):
            self.completion_requests.append(request.post_data_json)

    def __call__(self, selector):
        return self._root.locator(selector)

    def wait_for_state(self, state):
        expect(self("#stage")).to_have_attribute("data-state", state, timeout=120_000)

    def wait_until_idle(self):
        """Wait until all the Playground's results are current."""
        self.wait_for_state("done")
        expect(self("#panel-status")).to_have_attribute("data-state", "done")

    def run_and_wait(self, action):
        """Call `action`, which must start a generation, and wait until that is done."""
        self("#stage").evaluate("stage => { stage.dataset.state = 'before' }")
        action()
        self.wait_until_idle()

    def reload(self):
        self.page.reload()
        self.wait_until_idle()

    def fill_prompt(self, prompt):
        self("#prompt textarea").fill(prompt)

    def generate(self, prompt=None):
        if prompt is not None:
            self.fill_prompt(prompt)
        self.run_and_wait(self("#generate").click)

    def fill_number(self, name, value):
        box = self(f"#{name} input[type=number]")
        if not box.is_visible():
            self("#more").click()
        box.fill(str(value))

    def set_number(self, name, value):
        self.run_and_wait(lambda: self.fill_number(name, value))

    def drag_slider(self, name, *fractions):
        """Drag a slider through `fractions` of its track without releasing it. Return its value."""
        slider = self(f"#{name} [type=range]")
        box = slider.bounding_box()
        current = slider.evaluate("s => (s.value - s.min) / (s.max - s.min)")
        for i, fraction in enumerate([current, *fractions]):
            x = box["x"] + 8 + fraction * (box["width"] - 16)
            self.page.mouse.move(x, box["y"] + box["height"] / 2, steps=8)
            if i == 0:
                self.page.mouse.down()
        return float(slider.input_value())

    def select_model(self, name):
        self("#model input").click()
        self._root.get_by_role("option", name=name).click()

    def switch_model(self, name):
        self.run_and_wait(lambda: self.select_model(name))

    def open_tab(self, name):
        self(f"[role=tab][data-tab-id={name}]").click()

    def click_action(self, action, value=None):
        value_selector = "" if value is None else f"[data-value='{value}']"
        self(f"[data-action={action}]{value_selector}:visible").first.click()

    def get_share_link(self):
        self.click_action("link")
        link = self("#dialog pre").text_content()
        self.click_action("closeDialog")
        return link

    def get_completion(self, card):
        return self(f"#card-{card} .output").text_content()

    def get_completions(self):
        return [self.get_completion(card) for card in CARDS]

    def find_token_index(self, card, css_class):
        """Return the index of the card's first token with `css_class`, or -1."""
        tokens = self(f"#card-{card} .output > span")
        return tokens.evaluate_all(
            "(all, c) => all.findIndex(s => s.classList.contains(c))", css_class
        )

    def click_token(self, card, index):
        self(f"#card-{card} .output > span").nth(index).click()
        expect(self("#panel-status")).to_have_attribute("data-state", "done")
        assert self.find_token_index(card, "selected") == index

    def get_probability_table(self):
        """Row label -> its probability in each column."""
        return self("#stages tbody").evaluate(
            """body => Object.fromEntries([...body.rows].map(row => [
                row.querySelector('.token')?.textContent ?? 'others',
                [...row.querySelectorAll('[data-p]')].map(cell => Number(cell.dataset.p))]))"""
        )

    def intercept_requests(self, handler):
        """Hold requests to `handler`. Return a function that waits for the next one's route."""
        routes = []
        self.page.route(re.compile(f"/page/{handler}$"), lambda route: routes.append(route))

        def wait_for_request():
            for _ in range(1500):
                if routes:
                    return routes.pop(0)
                self.page.wait_for_timeout(20)
            raise AssertionError(f"The page sent no request to {handler}.")

        return wait_for_request

    def expect_dimmed(self, *selectors, dimmed=True):
        for selector in selectors:
            expect(self(selector)).to_have_css("opacity", "0.4" if dimmed else "1")
            if not dimmed:  # a stale element, too, is opaque during the loading delay
                expect(self(selector)).not_to_have_class(re.compile(r"\bstale\b"))

    def assert_no_overflow(self, selector):
        self._assert_none_match(
            selector, "e.scrollHeight > e.clientHeight + 1 || e.scrollWidth > e.clientWidth + 1"
        )

    def assert_within_viewport_width(self, selector):
        self._assert_none_match(
            selector, "e.offsetParent && e.getBoundingClientRect().right > innerWidth"
        )

    def _assert_none_match(self, selector, condition):
        """`condition` is a JavaScript expression of the element `e`."""
        assert self(selector).count() > 0, f"No element matches {selector}."
        matches = self(selector).evaluate_all(
            f"all => all.filter(e => {condition}).map(e => e.outerHTML.slice(0, 80))"
        )
        assert matches == [], matches


def assert_panel_shows(ui, lm, prompt, generated="", **knobs):
    ids = lm.tokenizer.encode(prompt + generated)
    knobs["prompt_length"] = len(lm.tokenizer.encode(prompt))
    expected = compute_reference_probs(
        lm.model(torch.tensor([ids]))[0][0, -1].detach(), ids, **knobs
    )
    by_label = {lm.tokenizer.get_label(i): p for i, p in enumerate(expected.tolist())}
    table = ui.get_probability_table()
    assert all(
        sum(column) == pytest.approx(1, abs=1e-4) for column in zip(*table.values(), strict=True)
    )
    del table["others"]
    assert {label: row[-1] for label, row in table.items()} == pytest.approx(
        {label: by_label[label] for label in table}, abs=1e-4
    )
