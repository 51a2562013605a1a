"""The page's handlers, called in-process."""

import csv
import io
import math
import re
from urllib.parse import urlencode

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from minigpt.errors import LANGUAGES, load_catalog
from minigpt.settings import MAX_SEED, PRESETS
from minigpt.ui.page import HANDLERS
from minigpt.ui.playground.controls import SLIDERS
from tests.ui.helpers import (
    EXTREME_VALUES,
    FIELDS,
    PUBLIC_FIELDS,
    assert_result_or_input_error,
    json_values,
    payloads,
    short_texts,
)


@pytest.mark.parametrize("name", ["stream_completions", "run_sweep"])
def test_streaming_handlers_enforce_limits(call_handler, name):
    for payload, key in [
        ({"prompt": "a" * 2001}, "prompt_long"),
        ({"seed": None}, "empty"),
        ({"max_new_tokens": 10**9}, "integer_between"),
        ({"prompt": "a" * 600, "max_new_tokens": 1000, "presets": True}, "too_costly"),
        ({"seed": math.nan}, "integer_between"),
        (None, "request"),
    ]:
        assert call_handler(name, payload)["error"]["key"] == f"error.{key}"


RECORD = {
    "preset": "own",
    "seed": 0,
    "text": "a",
    "repetition": 0,
    "broken_words": 0,
    "diversity": 0,
}
SLOW_HANDLERS = ("stream_completions", "run_sweep", "inspect_model")
# Every handler accepts this, so a field that replaces one of its own is the only invalid one.
VALID_PAYLOAD = {"prompt": "a", "records": [RECORD], "max_new_tokens": 2, "variant": "relu"}

fractions = st.floats(0, 1)
valid_records = st.fixed_dictionaries(
    {
        "preset": st.sampled_from([*PRESETS, "own"]),
        "seed": st.integers(0, MAX_SEED),
        "text": short_texts,
        "repetition": fractions,
        "broken_words": st.none() | fractions,
        "diversity": st.none() | fractions,
    },
    optional={"surprise": st.none() | st.floats(0, allow_infinity=False)},
)
valid_worksheets = st.fixed_dictionaries(
    {
        "records": st.lists(valid_records, min_size=1, max_size=4),
        "conclusion": short_texts,
        "language": st.sampled_from(LANGUAGES),
    }
)


@pytest.mark.parametrize(
    "name",
    [
        "explain_position",
        "inspect_model",
        "export_code",
        "parse_link",
        "render_worksheet",
        "export_worksheet",
        "score_texts",
        "render_ablation",
    ],
)
@given(payload=payloads.map(lambda fields: VALID_PAYLOAD | fields) | payloads | json_values)
def test_handler_returns_result_or_input_error_for_any_payload(call_handler, name, payload):
    assert_result_or_input_error(call_handler(name, payload))


@pytest.mark.parametrize(
    "name", ["stream_completions", pytest.param("run_sweep", marks=pytest.mark.slow)]
)
@given(payload=payloads)
@settings(max_examples=30)
def test_streaming_handler_returns_result_or_input_error_for_any_payload(
    call_handler, name, payload
):
    response = call_handler(name, payload | {"max_new_tokens": 2})
    assert response.keys() & {"done", "error"}
    assert_result_or_input_error(response)


@given(
    st.dictionaries(
        st.sampled_from(
            [*PUBLIC_FIELDS, "lang", "max_new_tokens", "tab", "show_seed", "A", "sweep", "write"]
        ),
        json_values.map(ascii),
    )
)
def test_parse_link_returns_valid_controls_for_any_query(call_handler, parameters):
    controls = call_handler("parse_link", {"query": urlencode(parameters)})["controls"]
    assert all(low <= controls[name] <= high for name, (low, high, _) in SLIDERS.items())
    assert "html" in call_handler("explain_position", controls)


# test_http.py checks create_quiz, which is only cheap with a server's completion cache.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_HANDLERS else [])
        for name in (handler.__name__ for handler in HANDLERS)
        if name != "create_quiz"
    ],
)
def test_handler_survives_huge_integer_and_lone_surrogate(call_handler, name):
    assert "error" not in call_handler(name, VALID_PAYLOAD)
    for field in FIELDS:
        for value in EXTREME_VALUES:
            assert_result_or_input_error(call_handler(name, VALID_PAYLOAD | {field: value}))


def test_huge_top_k_disables_filter(call_handler):
    huge, off = (
        call_handler("stream_completions", {"prompt": "a", "top_k": k}) for k in (10**400, 0)
    )
    assert huge["done"] and huge["records"] == off["records"]


@given(valid_worksheets)
@settings(max_examples=30)
def test_worksheet_contains_every_valid_record(call_handler, payload):
    records = payload["records"]
    summary_row_count = len({record["preset"] for record in records}) + 1  # and the reference
    html = call_handler("render_worksheet", payload)["html"]
    assert html.count("<tr>") == 2 + summary_row_count + len(records)  # two header rows

    markdown = call_handler("export_worksheet", payload | {"format": "md"})["content"]
    for text in (payload["conclusion"], *(record["text"] for record in records)):
        assert "```text\n" + re.sub("[\ud800-\udfff]", "\ufffd", text) + "\n```" in markdown

    content = call_handler("export_worksheet", payload | {"format": "csv"})["content"]
    header, *rows = csv.reader(io.StringIO(content, newline=""))
    assert len(rows) == summary_row_count + len(records) + 3  # model, prompt and conclusion
    seed_column = header.index(load_catalog(payload["language"])["column.seed"])
    seeds = [int(row[seed_column]) for row in rows[summary_row_count:-3]]
    assert seeds == [record["seed"] for record in records]


@pytest.mark.parametrize("field", [*RECORD, "surprise"])
@given(record=valid_records, value=json_values)
@example(record=RECORD, value=[])
@settings(max_examples=20)
def test_worksheet_accepts_or_names_any_record_field(call_handler, field, record, value):
    for name in ("render_worksheet", "export_worksheet"):
        response = call_handler(name, {"records": [record | {field: value}]})
        assert_result_or_input_error(response)
        if "error" in response or isinstance(value, list):
            assert response["error"]["values"]["name"] == f"records.0.{field}"


@pytest.mark.parametrize(
    ("name", "payload", "expected"),
    [
        ("parse_link", [1], "body: expected JSON object, got [1]."),
        ("parse_link", {"query": 3}, "query: expected str, got 3."),
        ("explain_position", {"opened": "a"}, "opened: expected list (len <= 10), got 'a'."),
        ("render_worksheet", {}, "records: expected a value, got None."),
        ("render_worksheet", {"records": 3}, "records: expected a valid list, got 3."),
    ],
)
def test_invalid_field_error_names_field_type_and_value(call_handler, name, payload, expected):
    error = call_handler(name, payload)["error"]
    assert load_catalog()[error["key"]].format(**error["values"]) == f"Invalid field {expected}"


@pytest.mark.parametrize("file_format", ["md", "csv"])
def test_worksheet_replaces_only_lone_surrogates(call_handler, file_format):
    payload = {
        "records": [RECORD | {"text": "\udc00b"}],
        "conclusion": "좋다😀\ud83d",
        "format": file_format,
    }
    content = call_handler("export_worksheet", payload)["content"]
    assert "좋다😀\ufffd" in content and "\ufffdb" in content
