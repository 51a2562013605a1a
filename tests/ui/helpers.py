"""Inputs and assertions that the handler and endpoint tests share."""

from hypothesis import strategies as st

from minigpt.errors import load_catalog
from minigpt.settings import KNOBS

short_texts = st.text(st.characters(codec=None), max_size=8)

json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 12) | st.just(10**400) | st.floats() | short_texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("preset"), inner),
    max_leaves=3,
)

PUBLIC_FIELDS = [*KNOBS, "model", "prompt", "first_tokens", "seed"]
FIELDS = [*PUBLIC_FIELDS, "drawn", "draw_seed", "block", "back", "runs", "language", "records"]
FIELDS += ["format", "conclusion", "query", "presets", "before", "opened"]
FIELDS += ["pinned", "knob", "values", "text", "greedy_ids", "variant"]
payloads = st.dictionaries(st.sampled_from(FIELDS), json_values, max_size=3)
EXTREME_VALUES = (10**400, "a\ud83d")  # too large for a float; a lone surrogate


def assert_result_or_input_error(response):
    assert isinstance(response, dict)
    if "error" in response:
        assert response["error"]["key"] != "error.worker"
        assert load_catalog("ko")[response["error"]["key"]].format(**response["error"]["values"])
