"""Rotary position embeddings (RoPE) whose frequencies depend on the length of the sequence.

LongRoPE (Phi-3) switches them once, past `original_max_position_embeddings`. Dynamic scaling
changes them at every length past `max_position_embeddings`. A change invalidates all cached keys.
"""

import threading
from typing import Any

from torch import nn

_lock = threading.Lock()


def list_rope_boundaries(model: nn.Module, block_size: int) -> set[int]:
    """The lengths T at which a sequence of T + 1 tokens has other frequencies than one of T."""
    config: Any = getattr(getattr(model, "inner", model), "config", None)
    if not hasattr(config, "get_text_config"):  # not a transformers model
        return set()
    config = config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    boundaries: set[int] = set()
    for rope in by_layer_type or [parameters]:
        if rope.get("rope_type") == "longrope" or "long_mscale" in rope:
            boundaries.add(rope["original_max_position_embeddings"])
        if "dynamic" in rope.get("rope_type", ""):
            boundaries.update(range(config.max_position_embeddings, block_size))
    return boundaries


class SerializedRotaryEmbedding(nn.Module):
    """Runs on one thread at a time: `inner` writes each call's frequencies to a shared buffer."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _lock:
            return self.inner(*args, **kwargs)


def serialize_rotary_embeddings(model: nn.Module) -> None:
    """Let threads share a LongRoPE model that `load` has created."""
    if list_rope_boundaries(model, block_size=0):
        for name, module in list(model.named_modules()):
            if hasattr(module, "rope_type"):
                model.set_submodule(name, SerializedRotaryEmbedding(module).eval())
