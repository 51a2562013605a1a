import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from minigpt import next_token_probs
from minigpt.backends.noise import generate_noise
from minigpt.sampling import FilterChain, sample_tokens
from minigpt.settings import SamplingParams, SequenceSpec
from tests.support.inputs import knob_strategy
from tests.support.references import compute_reference_probs

LOGITS = torch.tensor([0.5, 0.25, 0.15, 0.1]).log()
LN_2 = math.log(2)


def create_logits(seed, *shape):
    return 2 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("knobs", "weights"),
    [
        ({}, [50, 25, 15, 10]),
        ({"greedy": True}, [1, 0, 0, 0]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 1e-320}, [1, 0, 0, 0]),
        ({"temperature": 1e300, "top_k": 2}, [1, 1, 0, 0]),
        ({"temperature": 0.5}, [2500, 625, 225, 100]),
        ({"top_k": 2}, [50, 25, 0, 0]),
        ({"top_k": 10**30}, [50, 25, 15, 10]),
        ({"top_p": 0.8}, [50, 25, 15, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [50, 25, 0, 0]),  # 75/90 is already above 0.8
        ({"min_p": 0.3}, [50, 25, 15, 0]),  # exactly p times the top token stays
        ({"min_p": 0.2}, [50, 25, 15, 10]),
        ({"min_p": 1, "temperature": 1e8}, [1, 0, 0, 0]),
        ({"min_p": 0.25}, [50, 25, 15, 0]),
        ({"temperature": 0.5, "top_p": 0.8}, [2500, 625, 0, 0]),
        ({"temperature": 0.5, "top_p": 0.8, "temperature_last": True}, [2500, 625, 225, 0]),
        ({"repetition_penalty": 2, "history": [0]}, [25, 25, 15, 10]),
        ({"repetition_penalty": 3, "history": [0], "greedy": True}, [0, 1, 0, 0]),
        # Subtracting ln 2 from a logit halves its weight.
        ({"frequency_penalty": LN_2, "history": [0, 1, 0]}, [12.5, 12.5, 15, 10]),
        ({"presence_penalty": LN_2, "history": [0, 1, 0]}, [25, 12.5, 15, 10]),
        ({"presence_penalty": -LN_2, "history": [3]}, [50, 25, 15, 20]),
        ({"frequency_penalty": LN_2, "history": [0, 1, 0], "prompt_length": 2}, [25, 25, 15, 10]),
        ({"presence_penalty": LN_2, "history": [1, 0], "prompt_length": 1}, [25, 25, 15, 10]),
        ({"repetition_penalty": 2, "history": [0], "prompt_length": 1}, [25, 25, 15, 10]),
        ({"frequency_penalty": 2, "history": []}, [50, 25, 15, 10]),
        ({"frequency_penalty": LN_2, "history": [0, 0], "greedy": True}, [0, 1, 0, 0]),
        # After the repetition penalty (0.5² / 2, not 0.25²), and before the temperature.
        ({"repetition_penalty": 2, "presence_penalty": LN_2, "history": [0]}, [12.5, 25, 15, 10]),
        ({"presence_penalty": LN_2, "temperature": 0.5, "history": [0]}, [625, 625, 225, 100]),
    ],
)
def test_probs_equal_values_worked_by_hand(knobs, weights):
    expected = torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(next_token_probs(LOGITS, **knobs), expected)


def test_top_k_and_top_p_break_ties_as_documented():
    assert (next_token_probs(torch.tensor([2.0, 1, 1, 0]), top_k=2) > 0).tolist() == [1, 1, 1, 0]
    # The third token has exactly 0.5 above it, which does not exceed p.
    assert (next_token_probs(torch.zeros(4), top_p=0.5) > 0).tolist() == [1, 1, 1, 0]
    assert next_token_probs(torch.zeros(4), top_p=0).tolist() == [1, 0, 0, 0]


@given(knob_strategy, st.integers(0, 999))
def test_filters_equal_transformers(knobs, seed):
    s, history = SamplingParams(**knobs), torch.tensor([[3, 7, 7], [0, 1, 2]])
    logits = expected = create_logits(seed, 2, 40)
    temperature = [transformers.TemperatureLogitsWarper(s.temperature)]
    filters = [
        transformers.TopKLogitsWarper(s.top_k or 40),
        transformers.TopPLogitsWarper(s.top_p),
        transformers.MinPLogitsWarper(s.min_p),
    ]
    penalty = transformers.RepetitionPenaltyLogitsProcessor(s.repetition_penalty)

    def apply_openai_penalties(history, mu):  # transformers has neither penalty
        c = torch.nn.functional.one_hot(history, 40).sum(1)
        return mu - c * s.frequency_penalty - (c > 0) * s.presence_penalty

    for processor in [
        penalty,
        apply_openai_penalties,
        *(filters + temperature if s.temperature_last else temperature + filters),
    ]:
        expected = processor(history, expected)
    actual = next_token_probs(logits, **knobs, history=history)
    torch.testing.assert_close(actual, expected.softmax(-1))


@given(
    st.lists(knob_strategy | st.just({"greedy": True}), min_size=1, max_size=6), st.integers(0, 999)
)
def test_each_row_of_a_mixed_batch_gets_its_own_params(rows, seed):
    logits = create_logits(seed, len(rows), 40).round(decimals=1)  # many ties
    original = logits.clone()
    history = np.array([[1, 2, i] for i in range(len(rows))])
    actual = FilterChain([SamplingParams(**row) for row in rows], 0).compute_probs(
        logits.numpy(), history
    )
    expected = [compute_reference_probs(logits[i], [1, 2, i], **row) for i, row in enumerate(rows)]
    torch.testing.assert_close(torch.from_numpy(actual), torch.stack(expected))
    assert torch.equal(logits, original)


@given(st.floats(min_value=0, allow_infinity=False), st.integers(0), st.floats(0, 1))
def test_any_valid_knobs_give_a_distribution(temperature, top_k, top_p):
    probs = next_token_probs(50 * create_logits(0, 2, 3, 9), temperature, top_k, top_p)
    torch.testing.assert_close(probs.sum(-1), torch.ones(2, 3))


@pytest.mark.parametrize("size", [2, 65, 1559, 50257])
def test_multinomial_is_the_argmax_of_probs_over_exponential_noise(size):
    """Same seed, same text rests on this, and on noise for many steps being one stream."""
    probs = create_logits(0, size).softmax(-1)
    torch.manual_seed(5)
    expected = [torch.multinomial(probs, 1).item() for _ in range(20)]
    noise, row = generate_noise([SequenceSpec(SamplingParams(), 5)], size), probs[None].numpy()
    assert [sample_tokens(row, next(noise)).item() for _ in range(20)] == expected


@pytest.mark.parametrize(
    ("name", "value", "valid_range"),
    [
        ("temperature", -1, "0 or more"),
        ("temperature", math.nan, "0 or more"),
        ("temperature", math.inf, "finite"),
        ("temperature", "hot", "0 or more"),
        ("top_k", -3, "0 or more"),
        ("top_k", 2.5, "integer"),
        ("top_k", math.inf, "integer"),
        ("top_p", 1.5, "0 to 1"),
        ("min_p", -0.1, "0 to 1"),
        ("repetition_penalty", 0, "0.01 to 100"),
        ("frequency_penalty", 2.5, "-2 to 2"),
        ("presence_penalty", math.nan, "-2 to 2"),
        ("greedy", "no", "true, false"),
    ],
)
def test_invalid_knob_is_rejected_with_its_range(name, value, valid_range):
    with pytest.raises(ValueError) as caught:
        next_token_probs(LOGITS, **{name: value})
    assert all(part in str(caught.value) for part in (name, repr(value), valid_range))


def test_nan_logits_and_missing_history_are_rejected():
    with pytest.raises(ValueError, match="NaN"):
        next_token_probs(torch.tensor([0, math.nan]))
    for penalty in ("repetition_penalty", "frequency_penalty", "presence_penalty"):
        with pytest.raises(ValueError, match="history"):
            next_token_probs(LOGITS, **{penalty: 2})
