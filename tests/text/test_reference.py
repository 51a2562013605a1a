from dataclasses import astuple

import pytest

from minigpt.text.metrics import ReferenceMetrics, WordList
from minigpt.text.reference import interpolate_reference, measure_reference_table

TABLE = {10: ReferenceMetrics(0.0, None, 1.0), 1000: ReferenceMetrics(0.2, 0.1, 0.6)}


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (10, (0.0, None, 1.0)),
        (100, (0.1, None, 0.8)),
        (1000, (0.2, 0.1, 0.6)),
        (0, (None, None, None)),
        (1001, (None, None, None)),
    ],
)
def test_interpolate_reference_is_linear_in_log_length_within_range(length, expected):
    assert astuple(interpolate_reference(TABLE, length))[:3] == pytest.approx(expected)


def test_measure_reference_table_measures_each_length_that_fits():
    loop = "".join(chr(ord("A") + i) for i in range(25)) * 6
    table = measure_reference_table(loop, WordList([]))
    assert list(table) == [1, 2, 5, 10, 20, 50, 100]
    assert (table[20].repetition, table[100].repetition) == (0, 1)
    assert table[50].diversity == 0 and table[100].diversity is None  # one window has no pair
