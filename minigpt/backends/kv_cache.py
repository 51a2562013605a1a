"""The KV cache: why a generation step needs to process only one new token.

In causal attention, a token reads the keys and values of the tokens before it. Those never change
when more tokens follow, so they are computed once and stored. *Prefill* processes the whole prompt
and fills the cache. Each *decode* step then processes one token and appends its key and value.

Shapes: B rows, H heads, T tokens, D channels per head.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray as Array
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from minigpt.backends.adapter import Model
from minigpt.backends.eager import map_in_chunks
from minigpt.module_utils import get_device


class KVCache:
    """It belongs to one generation call, never to the model, so threads can share a model."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0  # tokens stored; the caller advances it after the last layer
        self.layers: list[Tensor] = []  # keys and values, each layer's (2, B, H, capacity, D)

    def append(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new tokens' keys and values (B, H, T, D). Return those of all tokens."""
        B, H, T, D = k.shape
        if layer == len(self.layers):
            self.layers.append(k.new_empty(2, B, H, self.capacity, D))
        keys, values = self.layers[layer][..., : self.length + T, :].unbind()
        keys[..., self.length :, :], values[..., self.length :, :] = k, v
        return keys, values

    def select_rows(self, indices: Sequence[int]) -> None:
        for layer, old in enumerate(self.layers):
            new = self.layers[layer] = old.new_empty(2, len(indices), *old.shape[2:])
            new[..., : self.length, :] = old[:, list(indices), :, : self.length]


def apply_causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Attention for the queries of all the tokens in `k` and `v`, or of only the last one."""
    # The last token may attend to every token, so a single query needs no mask.
    return scaled_dot_product_attention(q, k, v, is_causal=q.size(-2) > 1, scale=scale)


class CachedBackend(ABC):
    """Decides when a cache is valid. A subclass runs the model.

    Once a sequence outgrows the context window, every token's position shifts at each step. That
    invalidates all keys and values, so the whole window is processed again, without a cache.
    """

    name: str
    cache: Any = None
    stale_lengths: Container[int] = ()  # a cache of this many tokens cannot be extended

    def __init__(self, model: Model, fingerprint: object) -> None:
        self.model, self.device = model, get_device(model)
        self.capacity = model.block_size
        self.fingerprint = fingerprint  # while it compares equal, an earlier verification holds

    def reserve_capacity(self, token_count: int) -> None:
        """Size the cache of the next prefill. Longer sequences run correctly, but uncached."""
        self.capacity = min(token_count, self.model.block_size)

    def prefill(self, input_ids: Array) -> Array:
        self.input_ids, self.cache = input_ids, None
        if input_ids.shape[1] < self.capacity:
            return self.forward(input_ids, use_cache=True)
        return map_in_chunks(self.forward, input_ids[:, -self.model.block_size :])

    def decode(self, token_ids: Array) -> Array:
        self.input_ids = np.concatenate([self.input_ids, token_ids], axis=1)
        T = self.input_ids.shape[1]
        if self.capacity < T or T - 1 in self.stale_lengths:
            return self.prefill(self.input_ids)
        return self.forward(token_ids, use_cache=True)

    @torch.no_grad()
    def select_rows(self, indices: Sequence[int]) -> None:
        self.input_ids = self.input_ids[list(indices)]
        if self.cache is not None:
            self.select_cache_rows(indices)

    def select_cache_rows(self, indices: Sequence[int]) -> None:
        self.cache.select_rows(indices)

    @abstractmethod
    def forward(self, input_ids: Array, use_cache: bool = False) -> Array:
        """(B, T) -> (B, V). With `use_cache`, create or extend `self.cache`."""

    @abstractmethod
    def measure_cache_bytes(self) -> int:
        """The size of one token's keys and values."""
