"""The one browser test of the quick tier."""

import pytest

from tests.support.references import PRESET_KNOBS, generate_reference_text
from tests.ui.browser.playground_page import DEFAULT_KNOBS, DEFAULT_PROMPT

MAX_NEW_TOKENS = 40  # the reference loop has no KV cache


@pytest.mark.smoke
def test_page_matches_reference_loop_and_follows_a_knob(open_page, shakespeare):
    def generate_expected(knobs):
        return generate_reference_text(shakespeare, DEFAULT_PROMPT, MAX_NEW_TOKENS, 0, **knobs)

    ui = open_page(max_new_tokens=MAX_NEW_TOKENS)
    own, *presets = map(generate_expected, [DEFAULT_KNOBS, *PRESET_KNOBS.values()])
    assert ui.get_completions() == [own, *presets]

    ui.run_and_wait(lambda: ui("#temperature [type=range]").press("End"))
    changed = generate_expected(DEFAULT_KNOBS | {"temperature": 2})
    assert changed != own
    assert ui.get_completions() == [changed, *presets]
