"""The traced backend: it runs a trace's nodes in torch, with a KV cache added to attention."""

from typing import Any

import torch
from numpy.typing import NDArray as Array
from torch import Tensor
from torch.nn import functional as F

from minigpt.backends import kernels
from minigpt.backends.adapter import Model
from minigpt.backends.kv_cache import CachedBackend, KVCache, apply_causal_attention
from minigpt.backends.tracer import ATTENTION, IDS, POSITIONS, Trace, ValueRef, split_heads


class TraceInterpreter:
    def __init__(self, trace: Trace) -> None:
        self._nodes, self._weights = trace.nodes, trace.weights
        attentions = [node.output for node in self._nodes if node.function is ATTENTION]
        self._layer_indices = {output: layer for layer, output in enumerate(attentions)}
        self._last_layer = len(attentions) - 1
        # Free each value after its last use, or a long prompt would exhaust the memory.
        last_users = {
            argument: node.output
            for node in self._nodes
            for argument in (*node.args, *node.kwargs.values())
            if type(argument) is ValueRef and argument not in self._weights
        }
        self._freed_after: dict[ValueRef, list[ValueRef]] = {n.output: [] for n in self._nodes}
        for ref, user in last_users.items():
            self._freed_after[user].append(ref)

    def __call__(self, idx: Tensor, cache: KVCache | None = None) -> Tensor:
        """The logits (B, V) after the tokens `idx` (B, T), which follow those in `cache`."""
        start, T = cache.length if cache else 0, idx.size(1)
        values = {IDS: idx, POSITIONS: torch.arange(start, start + T, device=idx.device)[None]}

        def resolve_ref(argument: Any) -> Any:
            if type(argument) is not ValueRef:
                return argument
            return values[argument] if argument in values else self._weights[argument]

        for node in self._nodes:
            if node.function is ATTENTION:
                q, k, v = split_heads(values[node.args[0]], node.kwargs["n_head"])
                layer = self._layer_indices[node.output]
                if cache:
                    k, v = cache.append(layer, k, v)
                if layer == self._last_layer and T > 1:
                    # Later operations are position-wise, so keep only position T - 1.
                    q = q[:, :, -1:]
                    values = {ref: value[:, -1:] for ref, value in values.items()}
                output = apply_causal_attention(q, k, v, node.kwargs["scale"])
                output = output.transpose(1, 2).flatten(2)  # (B, H, T, C/H) -> (B, T, C)
            else:
                function = kernels.linear if node.function is F.linear else node.function
                kwargs = {key: resolve_ref(argument) for key, argument in node.kwargs.items()}
                output = function(*map(resolve_ref, node.args), **kwargs)
            for ref in self._freed_after[node.output]:
                del values[ref]
            values[node.output] = output
        if cache:
            cache.length += T
        return output[:, -1]


class TracedBackend(CachedBackend):
    name = "traced"

    def __init__(self, model: Model, trace: Trace) -> None:
        super().__init__(model, fingerprint=trace.nodes)
        self.trace, self._interpreter = trace, TraceInterpreter(trace)

    @torch.inference_mode()
    def forward(self, input_ids: Array, use_cache: bool = False) -> Array:
        if use_cache and self.cache is None:
            self.cache = KVCache(self.capacity)
        logits = self._interpreter(torch.tensor(input_ids, device=self.device), self.cache)
        return logits.to("cpu", torch.float32).numpy()

    def measure_cache_bytes(self) -> int:
        return self.trace.cache_bytes_per_token
