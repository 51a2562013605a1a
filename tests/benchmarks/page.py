"""The page in Chromium, timed inside the browser from the event to the next painted frame."""

import random
import sys
import time
from contextlib import contextmanager

import torch
from playwright.sync_api import sync_playwright

import minigpt
from tests.benchmarks.common import (
    create_prompt,
    format_relative_to_p,
    load_cached,
    measure_medians,
    measure_p,
    measure_seconds,
    print_timing,
)
from tests.support.api_client import ApiClient
from tests.support.processes import MINIGPT, check_output, launch_chromium, start_server
from tests.ui.browser.playground_page import PlaygroundPage

TIMING_SCRIPT = """async ([target, value, observedSelector, prompt]) => {
    const redrawn = Promise.all([...document.querySelectorAll(observedSelector)].map(part =>
        new Promise(done => new MutationObserver(
            () => part.firstChild && !part.querySelector('.unrated') && done()
        ).observe(part, {childList: true}))));
    const setInput = (box, value) => {
        box.value = value;
        box.dispatchEvent(new Event('input', {bubbles: true}));
    };
    if (prompt !== null) {
        setInput(document.querySelector('#prompt textarea'), prompt);
        await new Promise(done => setTimeout(done, 100));  // shorter than the debounce delay
    }
    const node = document.querySelector(target), start = performance.now();
    if (value === null) node.click();
    else setInput(node, value);
    await redrawn;
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    return (performance.now() - start) / 1000;
}"""
FOREGROUND_SELECTOR = "#card-own footer, .presets footer"


@contextmanager
def open_playground(*options):
    with sync_playwright() as playwright:
        page = launch_chromium(playwright).new_page(viewport={"width": 1366, "height": 768})
        start = time.perf_counter()
        with start_server(*options) as server:
            playground = PlaygroundPage(page, server.url, {})
            print_timing("start-up, to a page with its first result", time.perf_counter() - start)
            yield playground, server


def time_interaction(playground, target, observed_selector, value=None, prompt_text=None):
    playground.page.wait_for_timeout(300)
    return playground.page.evaluate(TIMING_SCRIPT, [target, value, observed_selector, prompt_text])


def type_prompt(playground, text):
    playground.open_tab("playground")
    playground.generate(text)


def time_generate(playground, length=20, observed_selector="#ratings-body, #ratings-own"):
    playground.open_tab("playground")
    playground.wait_until_idle()
    return time_interaction(
        playground, "#generate", observed_selector, prompt_text=create_prompt(length=length)
    )


def time_slider_move(playground, observed_selector, length=20):
    """A card's footer is filled when its completion finishes. A new prompt misses the cache."""
    type_prompt(playground, create_prompt(length=length))
    current = float(playground("#temperature [type=range]").input_value())
    temperature = random.choice([i / 20 for i in range(10, 40) if i / 20 != current])
    return time_interaction(playground, "#temperature [type=range]", observed_selector, temperature)


def _time_branch(playground):
    playground.wait_until_idle()
    playground.click_token("C", random.randrange(100))
    return time_interaction(playground, "#stages .token", "#card-branch footer")


def time_token_click(playground):
    playground.wait_until_idle()
    position = random.randint(1, playground("#card-C .output > span").count())
    return time_interaction(playground, f"#card-C .output > :nth-child({position})", "#panel-body")


def time_tab_switch(playground, name, length=20):
    type_prompt(playground, create_prompt(length=length))
    return time_interaction(playground, f"[role=tab][data-tab-id={name}]", f"#{name}-body")


def _mount_tabs(playground):
    for name, ready_selector in [("sweep", "#samples .card"), ("inside", "#inside-curve")]:
        playground.open_tab(name)
        playground(ready_selector).first.wait_for()


def benchmark_browser():
    p = measure_p()
    with open_playground() as (playground, _):
        _mount_tabs(playground)
        for label, timer, rounds in [
            (
                "click to the seven foreground completions",
                lambda: time_generate(playground, 20, FOREGROUND_SELECTOR),
                9,
            ),
            ("click to all completions and ratings", lambda: time_generate(playground), 9),
            ("the same, prompt of 1,500", lambda: time_generate(playground, 1500), 9),
            (
                "slider move to the finished completion",
                lambda: time_slider_move(playground, "#card-own footer"),
                15,
            ),
            ("slider move to its rating", lambda: time_slider_move(playground, "#ratings-own"), 9),
            (
                "slider move to the redrawn panel",
                lambda: time_slider_move(playground, "#panel-body"),
                15,
            ),
            ("token click to the redrawn panel", lambda: time_token_click(playground), 15),
            ("candidate click to the finished branch", lambda: _time_branch(playground), 15),
            ("default sweep", lambda: time_tab_switch(playground, "sweep"), 5),
            ("the same, prompt of 1,500", lambda: time_tab_switch(playground, "sweep", 1500), 3),
        ]:
            (elapsed,) = measure_medians([timer], rounds)
            print_timing(label, elapsed, format_relative_to_p(elapsed, p))


def benchmark_prompt_lengths():
    """Each interface, once, on a prompt of one character and on one longer than the context."""
    print_timing("minigpt --help", measure_seconds(check_output, *MINIGPT, "--help"))
    print_timing(
        "import torch, for scale",
        measure_seconds(check_output, sys.executable, "-c", "import torch"),
    )
    with open_playground() as (playground, server):
        api_client, lm = ApiClient(server.url), load_cached("shakespeare")
        _mount_tabs(playground)
        minigpt.compare(lm, "warm", 5)
        for prompt_length in (1, 300, 1500):
            idx = torch.tensor([lm.tokenizer.encode(create_prompt(length=prompt_length))])
            for label, elapsed in {
                "Python generate": measure_seconds(minigpt.generate, lm.model, idx, 200),
                "Python compare": measure_seconds(
                    minigpt.compare, lm, create_prompt(length=prompt_length)
                ),
                "Python sweep": measure_seconds(
                    minigpt.sweep, lm, create_prompt(length=prompt_length)
                ),
                **{
                    f"minigpt {command}": measure_seconds(
                        check_output, *MINIGPT, command, create_prompt(length=prompt_length)
                    )
                    for command in ("generate", "compare", "sweep")
                },
                "HTTP /compare": measure_seconds(
                    api_client.compare, create_prompt(length=prompt_length)
                ),
                "Playground": time_generate(playground, prompt_length),
                "knob": time_slider_move(playground, "#card-own footer", prompt_length),
                "token click": time_token_click(playground),
                "branch": _time_branch(playground),
                "Sweep tab": time_tab_switch(playground, "sweep", prompt_length),
                "Inside tab": time_tab_switch(playground, "inside", prompt_length),
            }.items():
                print_timing(f"{label}, prompt of {prompt_length}", elapsed)
