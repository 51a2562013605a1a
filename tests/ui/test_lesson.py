"""Each answer of the lesson against the numbers that its step shows, in both languages."""

import html
import math
import re
from collections import Counter
from statistics import fmean
from types import SimpleNamespace

import pytest

from minigpt import load
from minigpt.errors import load_catalog
from minigpt.experiments.introspection import inspect_forward_pass
from minigpt.text import metrics
from minigpt.text.corpus import read_text, split_train_validation
from minigpt.ui.inside.ablation import load_results
from minigpt.ui.lesson import STEPS, WORKSHEET_MINUTES, build_step_setups


@pytest.fixture(scope="module", params=[("en", "d"), ("ko", "다")], ids=str)
def lesson(request, app_context, call_handler):
    language, likeliest_token = request.param
    catalog = load_catalog(language)
    controls = {step["name"]: step["controls"][language] for step in build_step_setups(app_context)}
    lm = load(catalog["language.model"])
    return SimpleNamespace(
        language=language,
        catalog=catalog,
        lm=lm,
        likeliest_token=likeliest_token,
        ids=lm.tokenizer.encode(catalog["lesson.prompt.open"]),
        get_prompt=lambda kind: {"prompt": catalog[f"lesson.prompt.{kind}"]},
        call_handler=lambda step, name, **overrides: call_handler(name, controls[step] | overrides),
        # Every decimal number and percentage in an answer.
        find_measurements=lambda step: re.findall(
            r"\d+\.\d+%?|\d+%", catalog[f"lesson.{step}.answer"]
        ),
        find_integers=lambda step: re.findall(
            r"(?<![\d.,])\d+(?![\d%]|[.,]\d)", catalog[f"lesson.{step}.answer"]
        ),
    )


def parse_table_rows(markup):
    """Return each table row's cells as text."""
    return [
        [
            html.unescape(re.sub("<.*?>", "", cell)).strip()
            for cell in re.findall(r"<t[hd]\b.*?</t[hd]>", row, re.S)
        ]
        for row in re.findall(r"<tr\b.*?</tr>", markup, re.S)
    ]


def get_probability_rows(lesson, step, **overrides):
    """Return the token rows, the "others" row and the row of candidate counts."""
    _, *tokens, others, candidates = parse_table_rows(
        lesson.call_handler(step, "explain_position", **overrides)["html"]
    )
    return tokens, others, candidates


def get_ratings(lesson, step):
    """Return, by preset: repetition, broken words, surprise and different texts."""
    rows = parse_table_rows(
        lesson.call_handler(step, "stream_completions", presets=True)["ratings"]
    )
    return dict(zip([*"ABCDEF", "real"], (row[1:] for row in rows), strict=False))


def parse_number(cell):
    return float(cell.strip("%<>≈ "))


def test_lesson_lasts_50_minutes_and_every_step_has_a_test():
    assert sum(step.minutes for step in STEPS) + WORKSHEET_MINUTES == 50
    for step in STEPS:
        assert any(name.startswith(f"test_{step.name}_answer") for name in globals()), step.name


def test_odds_answer_matches_probability_table(lesson):
    (confident_row, *_), _, _ = get_probability_rows(lesson, "odds")
    uncertain_rows, _, _ = get_probability_rows(
        lesson, "odds", **lesson.get_prompt("open"), draw_seed=0
    )
    assert confident_row[0] == lesson.likeliest_token and lesson.find_measurements("odds") == [
        confident_row[2],
        uncertain_rows[0][2],
    ]
    assert all(abs(int(row[-1]) / 10 - parse_number(row[2])) < 2.5 for row in uncertain_rows)


def test_greedy_answer_matches_ratings(lesson):
    rows = get_ratings(lesson, "greedy")
    assert rows["A"][3] == "1" and rows["C"][3] == "3" and lesson.find_measurements("greedy") == []
    assert parse_number(rows["A"][0]) > 10 * max(
        parse_number(rows["C"][0]), parse_number(rows["real"][0])
    )


def test_temperature_answer_matches_table_and_ratings(lesson):
    low, high = (get_probability_rows(lesson, "temperature", temperature=t) for t in (0.5, 1.5))
    assert parse_number(low[0][0][3]) > parse_number(high[0][0][3]) and parse_number(
        low[1][2]
    ) < parse_number(high[1][2])
    assert [row[0] for row in low[0]] == [row[0] for row in high[0]]
    rows = get_ratings(lesson, "temperature")
    broken, surprise = ([rows[preset][column] for preset in "BCD"] for column in (1, 2))
    assert lesson.find_measurements("temperature") == broken + surprise
    assert all(
        parse_number(a) < parse_number(b) < parse_number(c) for a, b, c in (broken, surprise)
    )


def test_rate_answer_matches_thresholds(lesson):
    assert lesson.find_measurements("rate") == [
        f"{metrics.SOME_THRESHOLD:.2f}",
        f"{metrics.SEVERE_THRESHOLD:.2f}",
    ]
    repeat_limits = (
        [metrics.MIN_REPEAT_BYTES, *metrics.SHORT_REPEAT_COUNTS] if lesson.language == "en" else [5]
    )
    assert (
        lesson.find_integers("rate") == list(map(str, repeat_limits))
        and -(-metrics.MIN_REPEAT_BYTES // 3) == 5
    )
    repetition, broken, *_ = get_ratings(lesson, "rate")["D"]
    # Preset D generates nonsense, whose repetition is rated "none".
    assert parse_number(repetition) < metrics.SOME_THRESHOLD and parse_number(broken) > 20


def test_filters_answer_matches_candidate_counts(lesson):
    def count_candidates(kind, **knobs):
        return get_probability_rows(lesson, "filters", **lesson.get_prompt(kind), **knobs)[2][-1]

    assert (
        count_candidates("open", top_k=10, top_p=1)
        == count_candidates("sure", top_k=10, top_p=1)
        == "10"
    )
    assert lesson.find_integers("filters") == [
        "10",
        count_candidates("open"),
        count_candidates("sure"),
    ]


@pytest.mark.slow
def test_rescue_answer_matches_sweep(lesson):
    chart = lesson.call_handler("rescue", "run_sweep")["html"].split('data-measure="broken_words"')[
        1
    ]
    readout = re.search(r'class="readout" data-at="2.0".*?</div>', chart, re.S)[0]
    none, top_k, top_p = re.findall(r"<b>([\d.]+%)</b>", readout)
    reference = get_ratings(lesson, "rescue")["real"][1]
    assert lesson.find_measurements("rescue") == [none, top_p, top_k, reference, "0.9"]
    assert parse_number(none) > parse_number(top_p) > parse_number(top_k) > parse_number(reference)
    # "The gap is wider still" on the Korean model.
    assert (parse_number(top_p) - parse_number(top_k) > 20) == (lesson.language == "ko")
    default, high = (
        get_probability_rows(lesson, "rescue", temperature=t, top_p=0.9)[2][-1] for t in (1, 2)
    )
    assert int(high.replace(",", "")) > int(default)


def test_write_answer_matches_scores(lesson):
    (example,) = re.findall("“(.*?)”", lesson.catalog["lesson.write.try"])
    baselines = lesson.call_handler("write", "generate_baselines")
    ids = {f"{name}_ids": baselines[name] for name in ("greedy", "sampled")}
    markup = html.unescape(lesson.call_handler("write", "score_texts", text=example, **ids)["html"])
    reference, user, greedy, _ = re.findall(r'"bits": "([\d.]+)"', markup)
    assert lesson.find_measurements("write") == [user, reference, greedy]
    assert 2.5 * parse_number(greedy) < min(parse_number(user), parse_number(reference))
    counts = re.search(r'"cut": (\d+), "n": (\d+)', markup).groups()
    assert {*lesson.find_integers("write")} == {*counts, "2020"} and "0" not in counts


def test_norm_answer_matches_layer_norm_statistics(lesson):
    for token_offset in range(len(lesson.ids)):
        rows = inspect_forward_pass(lesson.lm, lesson.ids, 0, token_offset)["layer_norm"]["rows"]
        assert rows["normalised"] == pytest.approx({"mean": 0, "std": 1}, abs=0.005)
        assert abs(rows["channel"]["mean"]) > 0.3
    # "It depends on neither": a token's statistics do not change when tokens are appended.
    short = inspect_forward_pass(lesson.lm, lesson.ids[:3], 1, 0)["layer_norm"]["rows"]
    long = inspect_forward_pass(lesson.lm, lesson.ids, 1, len(lesson.ids) - 3)["layer_norm"]["rows"]
    assert long["scaled"] == pytest.approx(short["scaled"], abs=1e-5)
    assert long["channel"] != pytest.approx(short["channel"], abs=0.01)


def test_residual_answer_matches_ablation_results(lesson):
    _, *rows = parse_table_rows(
        lesson.call_handler("residual", "render_ablation", variant="whole")["html"].replace(
            "<small>", "|"
        )
    )
    names = ["whole", "no_residual", "no_gelu", "no_layer_norm", "narrow", "relu"]
    cells = {
        name: [cell.split("|")[0] for cell in row[1:]]
        for name, row in zip(names, rows, strict=True)
    }
    loss = {name: [parse_number(cell) for cell in by_depth] for name, by_depth in cells.items()}
    assert lesson.find_measurements("residual") == [
        cell.strip("≈ ") for name in names for cell in cells[name]
    ]
    assert [name for name in names if "≈" in str(cells[name])] == ["relu"]
    results = load_results()["no_residual"], load_results()["no_layer_norm"]
    assert [results[0][depth].differs_from(results[1][depth]) for depth in (2, 6)] == [False, True]
    assert (
        loss["whole"][1] < loss["whole"][0] and loss["no_residual"][1] > 1 + loss["no_residual"][0]
    )


def test_six_blocks_without_residuals_have_unigram_loss(corpora):
    train, val = split_train_validation(read_text(corpora / "tinyshakespeare.txt"))
    counts = Counter(train)
    unigram_loss = fmean(-math.log(counts[character] / len(train)) for character in val)
    assert load_results()["no_residual"][6].mean_loss == pytest.approx(unigram_loss, abs=0.01)
