"""Logits -> each filter -> probabilities -> the draw.

A filter takes logits (B, V), its knob's value and the tokens so far (B, T), and returns new
logits. It cuts a token by setting its logit to -inf, which softmax turns into probability 0.
settings.py lists the knobs in the order that their filters run.

The filters use NumPy, whose calls cost less than torch's on arrays this small.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray as Array
from torch import Tensor

from minigpt.errors import InputError, validate_int
from minigpt.settings import KNOBS, SamplingParams, get_knobs

CUT = -math.inf

Filter = Callable[[Array, Any, Array], Array]
FILTERS: dict[str, Filter] = {}


def filter_for(knob: str) -> Callable[[Filter], Filter]:
    """A decorator that registers a function as this knob's filter."""

    def register_filter(function: Filter) -> Filter:
        FILTERS[knob] = function
        return function

    return register_filter


def softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def compute_surprise(logits: Array, token_ids: Array) -> Array:
    """-log2 of the probability of each row's token (B, 1), in bits: (B,)."""
    shifted = logits - logits.max(-1, keepdims=True)
    nats = np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(logits)), token_ids[:, 0]]
    return nats / math.log(2)


def count_tokens(history: Array, vocab_size: int) -> Array:
    """How often each token occurs in each row: (B, T) -> (B, V)."""
    return np.array([np.bincount(row, minlength=vocab_size) for row in history], np.float32)


@filter_for("repetition_penalty")
def apply_repetition_penalty(logits: Array, penalty: float, history: Array) -> Array:
    """For each used token, divide a positive logit and multiply a negative one."""
    penalized = np.where(logits < 0, logits * penalty, logits / penalty)
    return np.where(count_tokens(history, logits.shape[-1]) > 0, penalized, logits)


@filter_for("frequency_penalty")
def apply_frequency_penalty(logits: Array, penalty: float, history: Array) -> Array:
    """Subtract the penalty once for every time that a token was generated."""
    return logits - penalty * count_tokens(history, logits.shape[-1])


@filter_for("presence_penalty")
def apply_presence_penalty(logits: Array, penalty: float, history: Array) -> Array:
    """Subtract the penalty once from each token that was generated."""
    return np.where(count_tokens(history, logits.shape[-1]) > 0, logits - penalty, logits)


@filter_for("greedy")
def keep_argmax(logits: Array, is_on: bool, history: Array) -> Array:
    """Cut all but the arg-max."""
    ids = np.arange(logits.shape[-1])
    return np.where(ids == logits.argmax(-1, keepdims=True), logits, CUT)


@filter_for("temperature")
@filter_for("temperature_last")
def apply_temperature(logits: Array, temperature: float, history: Array) -> Array:
    """Divide the logits by the temperature."""
    # Neither of these two lines changes a probability. They keep float32 from overflowing.
    logits = logits - logits.max(-1, keepdims=True)
    temperature = min(max(temperature, 1e-30), 1e30)
    return logits / temperature


@filter_for("top_k")
def keep_top_k(logits: Array, k: int, history: Array) -> Array:
    """Cut what is below the k-th largest logit. Ties with it stay."""
    kth_largest = np.sort(logits)[:, -min(k, logits.shape[-1]), None]  # (B, 1)
    return np.where(logits < kth_largest, CUT, logits)


@filter_for("top_p")
def keep_top_p(logits: Array, p: float, history: Array) -> Array:
    """Cut a token when the tokens ranked above it already hold more than p."""
    ranked = -np.sort(-logits)  # largest first
    # Unnormalized cumulative probabilities: the last column is the total.
    cumulative = np.exp(ranked - ranked[:, :1]).cumsum(-1, dtype=np.float64)
    count_within_p = (cumulative[:, :-1] <= p * cumulative[:, -1:]).sum(-1)
    return keep_largest(logits, ranked, count=count_within_p + 1)  # and the token that crosses p


def keep_largest(logits: Array, ranked: Array, count: Array) -> Array:
    """Keep each row's `count` largest logits. Of equal ones, the lower id ranks higher."""
    smallest_kept = ranked[np.arange(len(logits)), count - 1, None]  # (B, 1)
    kept = np.where(logits < smallest_kept, CUT, logits)
    for row in np.flatnonzero((kept > CUT).sum(-1) > count):  # ties kept too many
        kept[row, np.argsort(-logits[row], kind="stable")[count[row] :]] = CUT
    return kept


@filter_for("min_p")
def keep_min_p(logits: Array, p: float, history: Array) -> Array:
    """Cut what has less than p times the top token's probability."""
    # Multiplying a probability by p adds log p to its logit.
    threshold = logits.max(-1, keepdims=True) + np.log(np.float32(max(p, 1e-30)))
    return np.where(logits < threshold, CUT, logits)


def sample_tokens(probs: Array, noise: Array) -> Array:
    """One token (B, 1) per row, given Exp(1) noise (B, V).

    This is how `torch.multinomial(probs, 1)` draws. Because the noise is an argument, rows
    with the same seed can use the same random numbers.
    """
    return (probs / noise).argmax(-1, keepdims=True)


def validate_logits(logits: Array) -> None:
    """NaN has no arg-max, and would silently draw token 0."""
    if not np.isfinite(logits.max(-1)).all():
        raise InputError("logits")


class FilterChain:
    """The filters of a batch in which each row has its own sampling parameters."""

    def __init__(self, params_by_row: Sequence[SamplingParams], prompt_length: int) -> None:
        self._prompt_length = prompt_length  # how many tokens of each history are the prompt
        stages_by_row = [params.get_active_stages() for params in params_by_row]
        self._calls = []  # the stage, the rows that it filters, and its knob's value
        for stage in KNOBS:
            start = 0
            # Adjacent rows with the same value are filtered in one call.
            for value, rows in groupby(stages.get(stage) for stages in stages_by_row):
                end = start + len(list(rows))
                if value is not None:
                    self._calls.append((stage, slice(start, end), value))
                start = end

    def apply_stages(self, logits: Array, history: Array) -> Iterator[tuple[str, Array]]:
        """Yield the logits (B, V) at first and after each filter. Copy them to keep them."""
        validate_logits(logits)
        logits = logits.copy()
        yield "model", logits
        for stage, rows, value in self._calls:
            start = self._prompt_length if KNOBS[stage].skips_prompt else 0
            logits[rows] = FILTERS[stage](logits[rows], value, history[rows, start:])
            yield stage, logits

    def compute_probs(self, logits: Array, history: Array) -> Array:
        """Logits (B, V) -> the probabilities (B, V) that the next tokens are drawn from."""
        *_, (_, filtered) = self.apply_stages(logits, history)
        return softmax(filtered)


def next_token_probs(
    logits: Tensor,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    greedy: bool = False,
    *,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    frequency_penalty: float | None = None,
    presence_penalty: float | None = None,
    temperature_last: bool = False,
    history: Tensor | Sequence[int] | None = None,
    prompt_length: int = 0,
) -> Tensor:
    """The probabilities (..., V) that the next token is drawn from.

    A penalty needs `history`: the ids so far, (T,) or (..., T). The frequency and presence
    penalties skip its first `prompt_length` ids.
    """
    params = SamplingParams.from_dict(get_knobs(locals()))
    if history is None and params.get_active_penalties():
        raise InputError("history")
    rows = logits.detach().to("cpu", torch.float32).reshape(-1, logits.size(-1))  # (B, V)
    ids = torch.as_tensor([] if history is None else history, dtype=torch.long, device="cpu")
    for token_id in ids.unique().tolist():
        validate_int("token id", token_id, 0, rows.size(-1) - 1)
    ids = torch.atleast_2d(ids).flatten(0, -2).expand(len(rows), -1)  # (B, T)
    prompt_length = validate_int("prompt_length", prompt_length, 0, ids.size(1))
    filters = FilterChain([params] * len(rows), prompt_length)
    probs = torch.from_numpy(filters.compute_probs(rows.numpy(), ids.numpy()))
    dtype = logits.dtype if logits.is_floating_point() else probs.dtype
    return probs.view(logits.shape).to(logits.device, dtype)
