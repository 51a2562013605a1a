"""The random numbers for `sampling.sample_tokens`: generated once per seed, and cached."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray as Array

from minigpt.settings import SequenceSpec

_CHUNK_STEPS, _CHUNK_SIZE = 50, 2**15  # upper bounds; a large vocabulary gets one step per chunk


def _sample_exponential(shape: tuple[int, ...], generator: torch.Generator | None = None) -> Array:
    empty = torch.empty(shape, dtype=torch.float32, device="cpu")
    return empty.exponential_(generator=generator).numpy()


def _get_state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


@lru_cache(maxsize=64)  # most requests have the seeds of the previous one
def _generate_chunk(state: bytes, vocab_size: int) -> tuple[Array, bytes]:
    """The noise (steps, V) from a generator in this state, and its state afterwards."""
    generator = torch.Generator()
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    step_count = max(1, min(_CHUNK_STEPS, _CHUNK_SIZE // vocab_size))
    return _sample_exponential((step_count, vocab_size), generator), _get_state(generator)


def generate_noise(sequences: Sequence[SequenceSpec], vocab_size: int) -> Iterator[Array]:
    """For each step, the Exp(1) noise (B, V) that `torch.multinomial` would use for each seed."""
    while all(sequence.params.is_greedy for sequence in sequences):
        yield np.ones((1, 1), np.float32)
    row_seeds = [sequence.seed for sequence in sequences if sequence.seed is not None]
    while not row_seeds:  # take no more from torch's global generator than each step needs
        yield _sample_exponential((len(sequences), vocab_size))
    seeds = list(dict.fromkeys(row_seeds))
    states = tuple(_get_state(torch.Generator().manual_seed(seed)) for seed in seeds)
    while True:
        chunks, states = zip(*(_generate_chunk(state, vocab_size) for state in states), strict=True)
        yield from np.stack(chunks, axis=1)[:, [seeds.index(seed) for seed in row_seeds]]
