import csv
import io
from dataclasses import asdict, replace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from minigpt import compare, load, rate_repetition, sweep
from minigpt.experiments import prompts, tables
from minigpt.experiments.builders import build_compare_request, build_sweep_request
from minigpt.text.metrics import ReferenceMetrics
from tests.support.inputs import LONG_PROMPT
from tests.support.pretrained_models import save_tiny_pretrained
from tests.support.references import PRESET_KNOBS, generate_reference_text


@pytest.mark.parametrize(
    ("model", "prompt"),
    [("shakespeare", "My lord"), pytest.param("korean", "그날 밤", marks=pytest.mark.slow)],
)
def test_compare_matches_reference_generation(request, model, prompt):
    lm = request.getfixturevalue(model)
    table = compare(lm, prompt, 60, seed=5)
    assert list(zip(table.preset, table.seed, strict=True)) == [
        (preset, seed) for preset in "ABCDEF" for seed in (5, 6, 7)
    ]
    for row in table.itertuples():
        assert row.text == generate_reference_text(
            lm, prompt, 60, row.seed, **PRESET_KNOBS[row.preset]
        )
        assert row.rating == rate_repetition(row.text)


def test_sweep_across_batches_matches_reference_generation(shakespeare):
    table = sweep(shakespeare, "O", max_new_tokens=8)
    assert len(table) == 3 * 9 * 6 and table.temperature.max() == 2
    filters = {"none": {}, "top_k": {"top_k": 10}, "top_p": {"top_p": 0.9}}
    for row in table.iloc[::7].itertuples():
        knobs = filters[row.filter] | {"temperature": row.temperature}
        assert row.text == generate_reference_text(shakespeare, "O", 8, row.seed, **knobs)


def test_request_deduplicates_sequences_and_scales_with_prompt_length(shakespeare):
    info = shakespeare.info
    short, long = (prompts.build_prompt(info, "a" * n) for n in (5, 512))
    request = build_compare_request(info, short)
    assert len(request.sequences) == 16
    assert [batch.indices for batch in request.create_batches(range(12))] == [range(12)]
    assert [batch.indices for batch in request.create_batches([1, 5, 7], 2)] == [[1], [5, 7]]
    batches = build_compare_request(info, long, truncate=False).create_batches(range(6))
    assert [batch.indices for batch in batches] == [range(3), range(3, 6)]
    sweeps = [build_sweep_request(info, prompt, {}, truncate=False) for prompt in (long, short)]
    assert len(sweeps[0].sequences) < len(sweeps[1].sequences) / 4


def test_compare_warns_about_dropped_characters(shakespeare):
    with pytest.warns(UserWarning, match="Removed.*7"):
        assert compare(shakespeare, "Act 7", 2).attrs["prompt"] == "Act "


def test_summarize_presets_rates_mean_repetition():
    records = [
        {
            "preset": "B",
            "text": text,
            "repetition": r,
            "broken_words": b,
            "diversity": 0,
            "surprise": 4 * r,
        }
        for text, r, b in [("x", 0.0, 0.25), ("x", 0.0, None), ("y", 0.75, 0.75)]
    ]
    table = tables.summarize_presets(records, ReferenceMetrics(0.02, 0.06, 0.8, 2.1))
    assert list(table[0].values()) == ["B", 0.25, 0.5, 0, 1, 2, "some"]
    assert list(table[1].values()) == ["real", 0.02, 0.06, 0.8, 2.1, None, "none"]
    assert asdict(ReferenceMetrics()) == dict.fromkeys(tables.METRICS)


@given(st.text("=+-@\t\r\n a한\",'", min_size=1))
def test_to_csv_escapes_formulas(text):
    data = tables.to_csv(pd.DataFrame({"n": [1], "text": [text]})).encode()
    cell = list(csv.reader(io.StringIO(data.decode("utf-8-sig"), newline="")))[1][1]
    assert cell in (text, "'" + text) and cell.lstrip()[:1] not in list("=+-@")
    assert data.isascii() or data.startswith(b"\xef\xbb\xbf")


def test_to_markdown_leaves_numbers_unescaped():
    assert "| 0.45 | 8.1% |" in tables.to_markdown(pd.DataFrame({"a": ["0.45"], "b": ["8.1%"]}))


@given(st.text("\\`*_[]()<>|&;~#!a1.-", min_size=1))
def test_to_markdown_cell_renders_as_literal_text(text):
    markdown = tables.to_markdown(pd.DataFrame({"text": [text]}))
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    cell = [token for token in tokens if token.type == "inline"][1]
    assert [(child.type, child.content) for child in cell.children] == [("text", text)]


def test_notebook_html_shows_full_escaped_text(shakespeare):
    table = compare(shakespeare, "My ", runs=1)
    table.loc[0, "text"] = "<b>$x$</b>\n" + "long " * 40
    html = table[table.preset == "A"][["text", "repetition"]]._repr_html_()
    assert "&lt;b&gt;$x$&lt;/b&gt;\n" + "long " * 40 in html and "mathjax_ignore" in html
    assert "<table" in table.groupby("preset")[["repetition"]].mean()._repr_html_()


@pytest.mark.parametrize(
    ("max_new_tokens", "kept_count"),
    [
        (1, 512),
        (20, 493),
        pytest.param(200, 313, marks=pytest.mark.slow),
        pytest.param(256, 257, marks=pytest.mark.slow),
    ],
)
def test_compare_truncates_long_prompt_to_fit_new_tokens(shakespeare, max_new_tokens, kept_count):
    with pytest.warns(UserWarning, match=f"first {1500 - kept_count} tokens") as warnings:
        table = compare(
            shakespeare, LONG_PROMPT, max_new_tokens, runs=1, presets={"mine": {"top_k": 9}}
        )
    assert len(warnings) == 1 and table.attrs["prompt"] == LONG_PROMPT[-kept_count:]
    assert table.text[0] == generate_reference_text(
        shakespeare, LONG_PROMPT[-kept_count:], max_new_tokens, 0, top_k=9
    )


@given(
    block_size=st.integers(1, 40),
    prompt_length=st.integers(1, 60),
    max_new_tokens=st.integers(1, 40),
)
def test_truncate_prompt_only_when_needed_and_new_tokens_fit_half_the_window(
    shakespeare, block_size, prompt_length, max_new_tokens
):
    info = replace(shakespeare.info, size=replace(shakespeare.info.size, block_size=block_size))
    full_prompt = prompts.build_prompt(info, LONG_PROMPT[:prompt_length])
    prompt = prompts.truncate_prompt(info, full_prompt, max_new_tokens)
    if prompt_length + max_new_tokens - 1 <= block_size or max_new_tokens > block_size / 2:
        assert prompt is full_prompt
    else:
        assert len(prompt.ids) + max_new_tokens - 1 == block_size
        assert prompt.ids == full_prompt.ids[prompt.truncated_count :]
        assert prompt.original_ids == full_prompt.ids and full_prompt.text.endswith(prompt.text)
        assert [notice.key for notice in prompt.notices] == ["notice.truncated"]


@pytest.mark.slow
def test_sweep_keeps_full_grid_for_long_prompt(shakespeare):
    with pytest.warns(UserWarning, match="first 1187 tokens"):
        table = sweep(shakespeare, LONG_PROMPT)
    assert len(table) == 3 * 9 * 6
    assert table.text[53] == generate_reference_text(
        shakespeare, LONG_PROMPT[-313:], 200, 5, temperature=2
    )


@pytest.mark.parametrize(
    "kind", [pytest.param("byte pairs", marks=pytest.mark.network), "byte fallback"]
)
def test_truncate_prompt_cuts_at_character_boundary(request, tmp_path, kind):
    if kind == "byte pairs":
        info = request.getfixturevalue("distilgpt2").info
    else:
        info = load(save_tiny_pretrained(tmp_path)).info
    full_prompt = prompts.build_prompt(info, "가나다라" * 200, chat=False)
    for max_new_tokens in (19, 20, 21):
        prompt = prompts.truncate_prompt(info, full_prompt, max_new_tokens)
        assert prompt.text and full_prompt.text.endswith(prompt.text)
        assert 0 <= info.size.block_size - (len(prompt.ids) + max_new_tokens - 1) < 3
