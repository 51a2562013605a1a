import random
import string
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt import rate_repetition
from minigpt.text.metrics import (
    WordList,
    list_words,
    measure_broken_words,
    measure_diversity,
    measure_reference,
    measure_repetition,
)

ALPHABETS = [string.ascii_lowercase + " ", "가나다라마바사아자차카타파하 "]


def create_random_text(alphabet, length, seed=0):
    return "".join(random.Random(seed).choices(alphabet, k=length))


@pytest.mark.parametrize("alphabet", ALPHABETS)
@pytest.mark.parametrize("length", [200, 1000])
def test_loops_of_any_period_are_rated_severe(alphabet, length):
    start = create_random_text(alphabet, length * 4 // 10, seed=99)
    assert rate_repetition(create_random_text(alphabet, length)) == "none"
    for period in range(1, 61):
        loop = create_random_text(alphabet, period, seed=period) * length
        assert rate_repetition(loop[:length]) == "severe"
        assert rate_repetition((start + loop)[:length]) == "severe"


def test_loop_longer_than_max_distance_is_detected():
    assert rate_repetition(create_random_text(ALPHABETS[0], 300) * 3) == "severe"


def test_repetition_score_is_fraction_covered_by_spans():
    text = "good morrow sir1abcdefghijklmnopqr2good morrow sir"
    measurement = measure_repetition(text)
    assert [text[a:b] for a, b in measurement.spans] == ["good morrow sir"]
    assert measurement.score == 15 / 50 and rate_repetition(text) == "some"


def test_rating_is_same_for_nfd_and_nfc():
    text = "하늘과 바람, 하늘에 별"
    assert rate_repetition(unicodedata.normalize("NFD", text)) == rate_repetition(text) == "none"


@given(st.text("ab 가\n😀", max_size=300))
def test_spans_are_sorted_and_match_brute_force_search(text):
    measurement = measure_repetition(text)
    edges = [edge for span in measurement.spans for edge in span]
    assert edges == sorted(set(edges)) and 0 <= measurement.score <= 1
    if "  " not in text and "\n " not in text and not text.startswith(" "):  # no indentation
        ngrams = [(i, text[i:j]) for i in range(len(text)) for j in range(i, i + 15)]

        def count_earlier(i, ngram):
            return sum(text.startswith(ngram, start) for start in range(i))

        has_repeat = any(
            count_earlier(i, ngram) >= {5: 3, 6: 2}.get(len(ngram), 999)
            or (len(ngram.encode()) >= 14 and count_earlier(i, ngram))
            for i, ngram in ngrams
            if len(ngram) >= 4
        )
        assert has_repeat or not measurement.spans
        assert measurement.spans or not has_repeat or len(text) > 200


@pytest.mark.parametrize(
    "text",
    [
        " ".join(f"{i}. Go home." for i in range(1, 17)),
        " ".join(f"{i}. 집에 가." for i in range(1, 17)),
        "no no no no no",
        "the state and the state of the state\nAnd the state of the seat of the sea",
        "".join(f"{' ' * 16}the very same line\n" for _ in range(4)),
        "Then" + " " * 196,
    ],
)
def test_repetitive_examples_are_rated_severe(text):
    assert rate_repetition(text) == "severe"


LINES = [
    "Shall I compare thee?",
    "Rough winds do shake,",
    "But thy eternal summer",
    "So long lives it.",
]


@given(st.lists(st.text(" \t\xa0\u3000", max_size=40), min_size=4, max_size=4))
def test_indentation_is_not_repetition(indents):
    for text in (
        "\n".join(f"{' ' * 16}{line}" for line in LINES),
        "".join(f"{' ' * 16}{line}\n{' ' * 16}\n" for line in LINES) + " " * 16,
        "\n".join(indent + line for indent, line in zip(indents, LINES, strict=True)),
        "\n".join(
            f"{i} {indent}{line}"
            for i, (indent, line) in enumerate(zip(indents, LINES, strict=True))
        ),
    ):
        assert measure_repetition(text).spans == ()


def test_span_offsets_include_indentation():
    text = "        good morrow sir1\n        2good morrow sir"
    assert measure_repetition(text).spans == ((len(text) - 15, len(text)),)


HINDI = "किताब मेज़ पर है और लड़की पढ़ती है।"


def test_words_include_combining_marks():
    assert list_words(HINDI)[:3] == ("है", "और", "किताब")
    measurement = measure_broken_words(text := " किताब कताबि है ", WordList(list_words(HINDI)))
    assert [text[a:b] for a, b in measurement.spans] == ["कताबि"] and measurement.score == 1 / 3


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (list_words("今天天气很好，我们去公园。"), "，明天我们去学校，天气很好。你呢"),
        (list_words("猫が好きです。the"), "。犬が好きです。the 私は学生です。"),
        (list_words("ฉันรักแมว วันนี้"), " วันนี้อากาศดี มาก "),
        (["the", "cat"], " 고양이가 조용히 앉았다 the "),  # an English dictionary
        (["क", "त", "ब", "पर"], f" {HINDI} "),  # version 0.4 split words at vowel signs
        ([], " the cat "),
    ],
)
def test_broken_words_is_none_for_uncovered_script(words, text):
    assert measure_broken_words(text, WordList(words)).score is None
    assert measure_reference(text * 100, WordList(words)).broken_words is None


def test_broken_words_skips_minority_script():
    assert measure_broken_words(" the cat 漢字 zzz 담장 ", WordList(["the", "cat"])).score == 1 / 3


def test_broken_words_skips_truncated_words():
    word_list = WordList(list_words("The cat, o'er the 담장을"))
    text = "xx CAT zzz o’er 담장을 담쟁을 yy"
    measurement = measure_broken_words(text, word_list)
    assert [text[a:b] for a, b in measurement.spans] == [
        "zzz",
        "담쟁을",
    ] and measurement.score == 2 / 5
    assert measure_broken_words(text, word_list, prompt="the ").spans[0] == (0, 2)
    assert measure_broken_words(text, word_list, prompt="the").spans == measurement.spans
    assert measure_broken_words("nospaces", word_list).score is None


def test_diversity_matches_known_values():
    assert measure_diversity(["abcd", "abcd"]) == [0, 0]
    assert measure_diversity(["abcd", "abcx", "wxyz"]) == [0.75, 0.75, 1]
    assert measure_diversity(["abcd"]) == [None]
