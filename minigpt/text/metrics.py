"""Text metrics: repetition, broken words and diversity.

docs/metrics.md says how the constants were chosen.
"""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from statistics import fmean
from typing import Literal

import regex

Rating = Literal["none", "some", "severe"]
Span = tuple[int, int]  # text[start:end]
WordMatch = regex.Match[str]

SOME_THRESHOLD, SEVERE_THRESHOLD = 0.15, 0.40  # the lowest repetition score of each rating
MIN_REPEAT_BYTES = 14  # UTF-8 bytes: 14 Latin letters or about 5 Hangul syllables
MAX_REPEAT_DISTANCE = 200  # characters; over longer distances, any text repeats short phrases
LONG_REPEAT_BYTES = 40  # a repeat of this many bytes counts at any distance
SHORT_REPEAT_COUNTS = {6: 3, 5: 4}  # n-gram length -> occurrences needed within the max distance
REFERENCE_WINDOW_LENGTH = 200  # characters per window of real text in `ModelInfo.reference`

# Indentation and alignment, which are ignored. Longer or unterminated whitespace counts as a loop.
_INDENT = re.compile(r"(?m)(?:^|(?<=\S[^\S\n]))[^\S\n]{1,64}(?=\S|\n)|(?<=\n)[^\S\n]{1,64}\Z")
# Letters with their marks, such as Hindi's vowel signs, and with inner apostrophes or joiners.
_WORD_PATTERN = regex.compile(r"\p{L}[\p{L}\p{M}]*(?:['’\u200c\u200d][\p{L}\p{M}]+)*")
# Scripts that put no spaces between words, such as Chinese, Japanese and Thai.
_UNSPACED_SCRIPT = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Javanese}\p{Balinese}"
    r"\p{Line_Break=SA}]"
)
MAX_WORD_LENGTH = 32  # code points in NFD, where a Hangul syllable has 2 or 3
_COMMON_WORD_LENGTH = 20  # likewise; a language has most of its letters in words up to this long


@dataclass(frozen=True)
class Measurement:
    """The affected fraction of a text (None if the metric does not apply) and its spans."""

    score: float | None
    spans: tuple[Span, ...] = ()


def _find_repeated_ngrams(text: str, byte_count: int, max_distance: int) -> Iterator[Span]:
    """Yield each n-gram of `byte_count` bytes (rounded up) that occurred within `max_distance`."""
    offsets = list(accumulate((len(char.encode("utf-8", "replace")) for char in text), initial=0))
    last_start: dict[str, int] = {}
    for start in range(bisect_right(offsets, offsets[-1] - byte_count)):
        end = bisect_left(offsets, offsets[start] + byte_count, start)
        ngram = text[start:end]
        if ngram in last_start and start - last_start[ngram] <= max_distance:
            yield start, end
        last_start[ngram] = start


def _find_frequent_ngrams(text: str, n: int, min_count: int) -> Iterator[Span]:
    """Yield each n-gram of `n` characters that occurred `min_count` times within the distance."""
    starts: dict[str, list[int]] = {}
    for start in range(len(text) - n + 1):
        (occurrences := starts.setdefault(text[start : start + n], [])).append(start)
        if len(occurrences) >= min_count and start - occurrences[-min_count] <= MAX_REPEAT_DISTANCE:
            yield start, start + n


def _merge_spans(spans: Sequence[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def _extend_to_loop(text: str, span: Span) -> Span:
    """If a repeat directly follows its original, it is a loop: extend `span` over the original."""
    start, end = span
    i = start + (end - start) // 4  # the start of the span may match elsewhere by chance
    previous_start = text.rfind(text[i:end], 0, end - 1)
    if previous_start < 0:
        return span
    period = i - previous_start
    while i > period and text[i - 1] == text[i - 1 - period]:
        i -= 1
    while end < len(text) and text[end] == text[end - period]:
        end += 1
    return (min(start, i - period), end) if end - i >= period else span


def _find_repeats(text: str) -> list[Span]:
    spans = list(_find_repeated_ngrams(text, MIN_REPEAT_BYTES, MAX_REPEAT_DISTANCE))
    for n, min_count in SHORT_REPEAT_COUNTS.items():
        spans += _find_frequent_ngrams(text, n, min_count)
    if len(text) > MAX_REPEAT_DISTANCE:
        spans += _find_repeated_ngrams(text, LONG_REPEAT_BYTES, len(text))
    return _merge_spans([_extend_to_loop(text, span) for span in _merge_spans(spans)])


def measure_repetition(text: str) -> Measurement:
    """Measure the fraction of characters that repeat an earlier n-gram or belong to a loop."""
    spans = _find_repeats(_INDENT.sub("", text))
    if layout_indices := {i for match in _INDENT.finditer(text) for i in range(*match.span())}:
        indices = [i for i in range(len(text)) if i not in layout_indices]
        spans = [(indices[start], indices[end - 1] + 1) for start, end in spans]
    return Measurement(sum(end - start for start, end in spans) / max(len(text), 1), tuple(spans))


def get_rating(score: float) -> Rating:
    return "severe" if score >= SEVERE_THRESHOLD else "some" if score >= SOME_THRESHOLD else "none"


def rate_repetition(text: str) -> Rating:
    """Rate how repetitive `text` is: "none", "some" or "severe"."""
    return get_rating(measure_repetition(unicodedata.normalize("NFC", text)).score or 0.0)


def _normalize_word(word: str) -> str:
    return word.lower().replace("’", "'")


def list_words(text: str) -> tuple[str, ...]:
    """Return the distinct words of `text`, most frequent first, and then sorted.

    A checkpoint stores the result, so it must not reproduce `text`. It omits unspaced scripts and
    runs over `MAX_WORD_LENGTH`, and is empty if most letters are in long runs, as in DNA.
    """
    counts = Counter(_normalize_word(match[0]) for match in _WORD_PATTERN.finditer(text))
    runs = [run for run in counts if not _UNSPACED_SCRIPT.search(run)]
    words = [run for run in runs if len(unicodedata.normalize("NFD", run)) <= MAX_WORD_LENGTH]
    short_words = (w for w in words if len(unicodedata.normalize("NFD", w)) <= _COMMON_WORD_LENGTH)
    if 2 * sum(len(w) * counts[w] for w in short_words) <= sum(len(r) * counts[r] for r in runs):
        return ()
    return tuple(sorted(words, key=lambda word: (-counts[word], word)))


@cache
def _get_script(char: str) -> str:
    """Return LATIN, HANGUL, etc. Marks count as a script, because older word lists lack them."""
    if _UNSPACED_SCRIPT.match(char):
        return "UNSPACED"
    if unicodedata.category(char).startswith("M"):
        return "MARK"
    return unicodedata.name(char, "").partition(" ")[0] if char.isalpha() else "PUNCTUATION"


class WordList:
    """The words that do not count as broken."""

    def __init__(self, words: Iterable[str]) -> None:
        self._words = frozenset(words)
        self._scripts = {*map(_get_script, set("".join(self._words))), "PUNCTUATION"} - {"UNSPACED"}

    def __contains__(self, word: str) -> bool:
        return _normalize_word(word) in self._words

    def covers_script(self, word: str) -> bool:
        """Return whether the list has words in every script of `word`. Never for unspaced ones."""
        return ({"LATIN"} if word.isascii() else set(map(_get_script, word))) <= self._scripts

    def select_covered(self, text: str, matches: Sequence[WordMatch]) -> list[WordMatch]:
        """Return the words of `text` that count as broken if this list lacks them."""
        return [match for match in matches if self.covers_script(match[0])]


def measure_broken_words(text: str, word_list: WordList, prompt: str = "") -> Measurement:
    """Measure the fraction of words not in `word_list`, skipping those truncated at either end.

    The first word counts as complete if `prompt`, which precedes `text`, ends at a word boundary.
    The score is None unless `word_list` covers most of the letters.
    """
    prefix = prompt[-1:]
    extended = (prefix + text).rstrip("'’")  # "we'" may be the start of "we'll"
    first_index = len(extended) - len(extended.lstrip("'’"))
    matches = list(_WORD_PATTERN.finditer(extended))
    covered = word_list.select_covered(extended, matches)
    complete = [m for m in covered if m.start() > first_index and m.end() < len(extended)]
    if not complete or 2 * sum(len(m[0]) for m in covered) <= sum(len(m[0]) for m in matches):
        return Measurement(None)
    broken = [m for m in complete if m[0] not in word_list]
    spans = tuple((m.start() - len(prefix), m.end() - len(prefix)) for m in broken)
    return Measurement(len(spans) / len(complete), spans)


def measure_diversity(texts: Sequence[str]) -> list[float | None]:
    """For each text, measure the mean fraction of its character trigrams that another lacks."""
    if len(texts) < 2:
        return [None] * len(texts)
    trigram_sets = [{text[i : i + 3] for i in range(max(len(text) - 2, 1))} for text in texts]
    return [
        sum(len(trigrams - other) for other in trigram_sets) / (len(trigrams) * (len(texts) - 1))
        for trigrams in trigram_sets
    ]


@dataclass(frozen=True)
class ReferenceMetrics:
    """The metrics of real text, against which completions are compared."""

    repetition: float | None = None
    broken_words: float | None = None
    diversity: float | None = None
    surprise: float | None = None  # it depends on the weights, so it is not stored with the others


def measure_reference(
    text: str, word_list: WordList, length: int = REFERENCE_WINDOW_LENGTH, window_count: int = 1000
) -> ReferenceMetrics:
    """Average each metric over about `window_count` windows of `length` characters of `text`."""
    stride = max(length, len(text) // window_count)
    windows = [text[i : i + length] for i in range(0, max(len(text) - length, 0) + 1, stride)]
    pairs = zip(windows[: len(windows) // 2], windows[len(windows) // 2 :], strict=False)

    def compute_mean(scores: Sequence[float | None]) -> float | None:
        measured = [score for score in scores if score is not None]
        return fmean(measured) if 2 * len(measured) > len(scores) else None

    return ReferenceMetrics(
        compute_mean([measure_repetition(window).score for window in windows]),
        compute_mean([measure_broken_words(window, word_list).score for window in windows]),
        compute_mean([score for pair in pairs for score in measure_diversity(pair)]),
    )
