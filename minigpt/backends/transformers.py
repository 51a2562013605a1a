"""The backend for a transformers model, which implements its own KV cache."""

from collections.abc import Sequence
from inspect import signature

import numpy as np
import torch
from numpy.typing import NDArray as Array

from minigpt.backends.adapter import ModelAdapter
from minigpt.backends.kernels import use_fast_linear
from minigpt.backends.kv_cache import CachedBackend
from minigpt.backends.rotary import list_rope_boundaries
from minigpt.module_utils import evaluation_mode


class TransformersBackend(CachedBackend):
    name = "transformers"
    model: ModelAdapter

    def __init__(self, model: ModelAdapter) -> None:
        super().__init__(model, fingerprint=model.list_forward_methods())
        parameters = signature(model.inner.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self.stale_lengths = list_rope_boundaries(model, model.block_size)

    def forward(self, input_ids: Array, use_cache: bool = False) -> Array:
        options = self._options | ({} if self.cache is None else {"cache": self.cache})
        idx = torch.tensor(input_ids, device=self.device)
        with evaluation_mode(self.model), use_fast_linear():
            output = self.model.inner(input_ids=idx, use_cache=use_cache, **options)
        self.cache = output.cache if use_cache else None
        return output.logits[:, -1].to("cpu", torch.float32, copy=True).numpy()

    def select_cache_rows(self, indices: Sequence[int]) -> None:
        self.cache.reorder_cache(torch.tensor(indices, device=self.device))

    def measure_cache_bytes(self) -> int:
        self.cache = None
        self.forward(np.zeros((1, 1), np.int64), use_cache=True)
        cache = getattr(self.cache, "self_attention_cache", self.cache)  # BERT-style decoders
        keys = [getattr(layer, "keys", None) for layer in getattr(cache, "layers", ())]
        return sum(2 * tensor.nbytes for tensor in keys if tensor is not None)
