"""The attention weights behind a block's torch calls, whichever way it computes attention."""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from minigpt.backends.tracer import ATTENTION
from minigpt.experiments.introspection.dataflow import TorchCall

MAP_SIZE = 20  # an attention map covers the last tokens of the prompt; more would be illegible
TOP_WEIGHT_COUNT = 3  # attention weights listed per head
_SDPA, _MULTI_HEAD = "scaled_dot_product_attention", "multi_head_attention_forward"
_MULTI_HEAD_SIGNATURE = signature(F.multi_head_attention_forward)  # nn.MultiheadAttention calls it


def is_attention(call: TorchCall, T: int) -> bool:
    if call.name == "softmax":
        return call.result.ndim > 2 and call.result.shape[-2:] == (T, T)
    return call.name in (_SDPA, _MULTI_HEAD)


def _compute_sdpa_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """The weights that ATTENTION, given these arguments, uses for the last MAP_SIZE queries."""
    T = key.size(-2)
    if is_causal:
        attn_mask = torch.ones(T, T, dtype=torch.bool, device=key.device).tril()
    mask = None if attn_mask is None else attn_mask[..., -MAP_SIZE:, :]
    # ATTENTION returns weights @ value, so an identity `value` yields the weights.
    identity = torch.eye(T).to(value).expand(*value.shape[:-1], T)
    return ATTENTION(query[..., -MAP_SIZE:, :], key, identity, mask, **options)


def _bind_multi_head_arguments(call: TorchCall) -> dict[str, Any]:
    return _MULTI_HEAD_SIGNATURE.bind(*call.args, **call.kwargs).arguments


def _compute_call_weights(call: TorchCall) -> Tensor:
    if call.name == _SDPA:
        return _compute_sdpa_weights(*call.args, **call.kwargs)
    if call.name == _MULTI_HEAD:
        overrides = {"need_weights": True, "average_attn_weights": False, "training": False}
        return call.function(**_bind_multi_head_arguments(call) | overrides)[1]
    return call.result


def compute_weights(calls: Sequence[TorchCall], T: int) -> Tensor:
    """(H, MAP_SIZE, T): the last queries' weights. A model may make a call for each head."""
    parts = [_compute_call_weights(call) for call in calls if is_attention(call, T)]
    weights = torch.cat([part.reshape(-1, *part.shape[-2:])[:, -MAP_SIZE:] for part in parts])
    if weights.shape[1:] != (min(T, MAP_SIZE), T):
        raise ValueError(f"attention of shape {weights.shape} is not over the T={T} tokens")
    return weights.float()


def get_head_size(calls: Sequence[TorchCall]) -> int | None:
    """The width of a query. None for hand-written attention, where no call names the queries."""
    for call in calls:
        if call.name == _SDPA:
            return call.kwargs.get("query", call.inputs[0]).size(-1)
        if call.name == _MULTI_HEAD:
            arguments = _bind_multi_head_arguments(call)
            return arguments["query"].size(-1) // arguments["num_heads"]
    return None


def summarize_heads(
    weights: Tensor, position: int, get_label: Callable[[int], str]
) -> list[dict[str, Any]]:
    """Per head: its map, the total weight of keys before it, and the top weights at `position`."""
    T = weights.size(-1)
    top = weights[:, position].topk(min(TOP_WEIGHT_COUNT, T))
    return [
        {
            "map": head[:, -MAP_SIZE:].tolist(),
            "earlier": head[:, :-MAP_SIZE].sum(-1).tolist(),
            "sees_future": bool(head[:, -MAP_SIZE:].triu(1).any()),
            "top_weights": [
                {"label": get_label(i), "back": T + position - i, "weight": weight}
                for weight, i in zip(values.tolist(), indices.tolist(), strict=True)
                if weight > 0
            ],
        }
        for head, values, indices in zip(weights, *top, strict=True)
    ]
