"""Custom presets, and sweeps over any knob."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt import compare, sweep
from minigpt.experiments.builders import parse_knobs, parse_presets
from minigpt.experiments.sweeps import SweepPoint, sort_by_distance
from minigpt.settings import KNOBS, SamplingParams
from tests.support.references import generate_reference_text


def test_custom_presets_replace_default_presets(shakespeare):
    presets = {"mine": {"temperature": 1.3, "top_k": 4}, "내 것": {}, "A": {"min_p": 0.2}}
    table = compare(shakespeare, "My ", 30, runs=2, presets=presets)
    assert list(table.preset) == [name for name in presets for _ in range(2)]
    for row in table.itertuples():
        assert row.text == generate_reference_text(
            shakespeare, "My ", 30, row.seed, **presets[row.preset]
        )


@pytest.mark.parametrize(
    ("presets", "message"),
    [
        ({}, "presets must be"),
        (["A"], "presets must be"),
        ({"temperature": 1.3}, "presets must be"),
        ({1: {}}, "presets must be"),
        ({"m": {"temprature": 1}}, "called 'temprature'.*temperature"),
        ({"m": {"top_p": 2}}, "top_p must be"),
    ],
)
def test_compare_rejects_invalid_presets(shakespeare, presets, message):
    with pytest.raises(ValueError, match=message):
        compare(shakespeare, "a", presets=presets)


def test_parse_presets_reads_names_letters_and_knobs():
    arguments = [
        "mine:temperature = 1.3, top-k=4",
        "A",
        "greedy presence_penalty=1",
        "a:b:F",
        "plain:",
    ]
    assert parse_presets(arguments) == {
        "mine": {"temperature": 1.3, "top_k": 4},
        "A": {"greedy": True},
        "greedy presence_penalty=1": {"greedy": True, "presence_penalty": 1},
        "a:b": {"top_p": 0.9},
        "plain": {},
    }
    with pytest.raises(ValueError, match="Two presets"):
        parse_presets(["A", "A:top_k=2"])


@given(st.builds(SamplingParams, top_p=st.floats(0, 1), top_k=st.integers(0), greedy=st.booleans()))
def test_parse_knobs_round_trips_sampling_params(params):
    text = ",".join(f"{name}={value}" for name, value in params.to_kwargs().items())
    assert SamplingParams(**parse_knobs(text)).get_active_stages() == params.get_active_stages()


@pytest.mark.parametrize("knob", KNOBS)
def test_sweep_varies_any_knob_with_others_fixed(shakespeare, knob):
    fixed_knobs = {"temperature": 1.4, "top_k": 9}
    table = sweep(shakespeare, "O", 12, runs=1, knob=knob, **fixed_knobs)
    assert table.columns[0] == knob and "filter" not in table
    assert KNOBS[knob].off in list(table[knob]) and table[knob].is_unique
    for value, text in zip(table[knob].tolist(), table.text, strict=True):
        assert text == generate_reference_text(
            shakespeare, "O", 12, 0, **fixed_knobs | {knob: value}
        )


@pytest.mark.parametrize(
    ("knob", "knobs", "expected"),
    [
        ("temperature", {"temperature_last": True, "top_k": 5}, ["top_k", "temperature_last"]),
        ("temperature_last", {"temperature": 2, "top_k": 5}, ["temperature", "top_k"]),
        ("greedy", {"top_p": 0.5}, ["top_p"]),
        ("top_k", {"greedy": True, "top_p": 0.5}, ["greedy"]),
        ("top_k", {"top_k": 3, "temperature_last": True}, []),  # T = 1 changes nothing
        ("top_k", {"temperature": 0}, ["temperature"]),
        (None, {}, []),
    ],
)
def test_sweep_names_held_knobs_that_apply(shakespeare, knob, knobs, expected):
    table = sweep(shakespeare, "O", 1, runs=1, knob=knob, **knobs)
    assert table.attrs["held"] == {name: knobs[name] for name in expected}


def test_sweep_accepts_any_sequence_of_values(shakespeare):
    for values in ([0.6, 0.8], (0.6, 0.8), np.array([0.6, 0.8])):
        table = sweep(shakespeare, "O", 2, runs=1, knob="top_p", values=values)
        assert list(table.top_p) == [0.6, 0.8]
    assert len(sweep(shakespeare, "O", 2, runs=1, values=[1, 1])) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"knob": "topp"}, "called 'topp'"),
        ({"knob": "top_k", "values": [1.5]}, "top_k must be an integer"),
        ({"knob": "top_k", "values": []}, "at least one"),
        ({"knob": "top_k", "values": 3}, "at least one"),
        ({"temperatures": []}, "at least one"),
        ({"knob": "top_k", "temperatures": [1]}, "Omit temperatures"),
        ({"top_k": 3}, "name the knob"),
        ({"knob": "top_k", "temprature": 3}, "called 'temprature'"),
    ],
)
def test_sweep_rejects_invalid_arguments(shakespeare, options, message):
    with pytest.raises(ValueError, match=message):
        sweep(shakespeare, "a", **options)


def test_sort_by_distance_orders_points_by_closeness_to_reference():
    def get_order(reference, *metric_rows):
        names = ("repetition", "broken_words", "diversity", "surprise")
        points = [
            SweepPoint(i, [], [], dict(zip(names, row, strict=True)))
            for i, row in enumerate(metric_rows)
        ]
        return [
            point.group
            for point in sort_by_distance(points, dict(zip(names, reference, strict=True)))
        ]

    narrow, broken, near = (0, 0.1, 0.5, 2), (0, 0.3, 0.8, 2), (0.1, 0.1, 0.9, 9)
    looping, greedy = (0.9, 0.1, 0.8, 2), (0, 0.1, 0, 2)
    assert get_order((0, 0.1, 0.8, 2), narrow, broken, near, looping, greedy) == [2, 1, 0, 3]
    no_words = [(0, None, 0.5, 4), (0, None, 0.8, 3), (0, None, 0.8, 6)]
    assert get_order((0, None, 0.8, 4), *no_words) == [1, 0, 2]
    assert get_order((None,) * 4, near) == []
