"""The sampling loop: logits, filters, draw, append. It sees only token ids."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray as Array
from torch import Tensor, nn

from minigpt import settings
from minigpt.backends.noise import generate_noise
from minigpt.backends.selection import select_backend
from minigpt.errors import InputError, validate_int
from minigpt.sampling import FilterChain, sample_tokens
from minigpt.settings import SamplingParams, SequenceSpec, get_knobs


class GenerationStep(NamedTuple):
    token_ids: Array  # (B, 1): the token that each row drew
    logits: Array  # (B, V): the model's output, before any filter


def generate_steps(
    model: nn.Module,
    prompt_ids: Array,
    sequences: Sequence[SequenceSpec],
    max_new_tokens: int,
    first_tokens: Sequence[int] = (),
) -> Iterator[GenerationStep]:
    """Continue `prompt_ids`: (B, T), or (1, T) if all sequences share the prompt."""
    B, T = len(sequences), prompt_ids.shape[1]
    backend = select_backend(model, prompt_ids, max_new_tokens).backend
    logits = backend.prefill(prompt_ids)
    if len(prompt_ids) < B:  # a shared prompt is prefilled once, and then copied to every row
        backend.select_rows([0] * B)
        prompt_ids, logits = prompt_ids.repeat(B, axis=0), logits.repeat(B, axis=0)

    idx = prompt_ids
    filters = FilterChain([sequence.params for sequence in sequences], prompt_length=T)
    noise = generate_noise(sequences, vocab_size=logits.shape[-1])
    end_ids, is_finished = list(getattr(model, "end_ids", ())), np.zeros((B, 1), bool)
    for step in range(max_new_tokens):
        if step > 0:
            logits = backend.decode(idx[:, -1:])  # (B, V)
        probs = filters.compute_probs(logits, history=idx)
        token_ids = sample_tokens(probs, next(noise))  # (B, 1)
        if step < len(first_tokens):  # after the draw, so later steps keep their random numbers
            token_ids[:] = first_tokens[step]
        if end_ids:  # a row that has drawn an end token repeats it
            token_ids = np.where(is_finished, idx[:, -1:], token_ids)
            is_finished = np.isin(token_ids, end_ids)
        idx = np.concatenate([idx, token_ids], axis=1)
        yield GenerationStep(token_ids, logits)
        if is_finished.all():
            return


def generate(
    model: nn.Module,
    idx: Tensor,
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    greedy: bool = False,
    seed: int | None = None,
    *,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    frequency_penalty: float | None = None,
    presence_penalty: float | None = None,
    temperature_last: bool = False,
    first_tokens: Tensor | Sequence[int] = (),
) -> Tensor:
    """Continue the ids `idx` (B, T) to (B, T + max_new_tokens). Row i has seed `seed + i`.

    `model` is any module with a `block_size` whose `forward` gives logits or (logits, loss).
    `first_tokens` replace the first draws. The later draws stay as they would have been.
    """
    params = SamplingParams.from_dict(get_knobs(locals()))
    max_new_tokens = validate_int("max_new_tokens", max_new_tokens, 0)
    vocab_size = getattr(model, "vocab_size", math.inf)
    _validate_inputs(model, idx, vocab_size)
    first_ids = settings.validate_first_tokens(first_tokens, max_new_tokens, vocab_size)
    seeds = [None] * len(idx) if seed is None else settings.create_seeds(seed, len(idx))
    sequences = [SequenceSpec(params, row_seed) for row_seed in seeds]

    prompts = idx.long().cpu().numpy()
    distinct = prompts[:1] if (prompts == prompts[0]).all() else prompts
    steps = generate_steps(model, distinct, sequences, max_new_tokens, first_ids)
    columns = [step.token_ids for step in steps] if max_new_tokens else []
    padding = columns[-1:] * (max_new_tokens - len(columns))  # if every row finished early
    return torch.from_numpy(np.concatenate([prompts, *columns, *padding], axis=1)).to(idx.device)


def _validate_inputs(model: nn.Module, idx: Tensor, vocab_size: float) -> None:
    if not isinstance(model, nn.Module) or not hasattr(model, "block_size"):
        raise InputError("model", kind=type(model).__name__)
    validate_int("model.block_size", model.block_size, 1)
    if not isinstance(idx, Tensor) or idx.ndim != 2 or not idx.numel() or idx.is_floating_point():
        raise InputError("idx")
    for token_id in (idx.min(), idx.max()):
        validate_int("token id", token_id.item(), 0, vocab_size - 1)
