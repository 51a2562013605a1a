"""Real text's metrics by text length.

A longer text repeats more of itself and shares more trigrams with another. So completions are
compared only with real text of as many characters.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from statistics import fmean

from minigpt.text import metrics
from minigpt.text.metrics import REFERENCE_WINDOW_LENGTH, ReferenceMetrics, WordList

ReferenceTable = Mapping[int, ReferenceMetrics]  # by window length, in characters

_WINDOW_LENGTHS = (1, 2, 5, 10, 20, 50, 100, 500, 1000, 2000, 5000)
_CHARACTERS_PER_LENGTH = 50_000  # measuring these takes about 0.1 s


def measure_reference_table(text: str, word_list: WordList) -> ReferenceTable:
    """Measure `text` at each length for which it has a whole window."""
    window_counts = {n: min(_CHARACTERS_PER_LENGTH // n, 1000) for n in _WINDOW_LENGTHS}
    window_counts[REFERENCE_WINDOW_LENGTH] = 1000
    return {
        length: metrics.measure_reference(text, word_list, length, window_count)
        for length, window_count in sorted(window_counts.items())
        if length <= len(text)
    }


def interpolate_reference(table: ReferenceTable, length: int) -> ReferenceMetrics:
    """Interpolate linearly in log(length). Outside the table's range, every metric is None."""
    if length in table:
        return table[length]
    if not table or not min(table) < length < max(table):
        return ReferenceMetrics()
    low, high = max(n for n in table if n < length), min(n for n in table if n > length)
    weight = math.log(length / low) / math.log(high / low)
    pairs = zip(astuple(table[low]), astuple(table[high]), strict=True)
    return ReferenceMetrics(*(None if None in (a, b) else a + weight * (b - a) for a, b in pairs))


def compute_mean_length(texts: Iterable[str]) -> int:
    """The length of real text to compare `texts` with, in characters rather than tokens."""
    return round(fmean(map(len, texts)))
