"""Edits that turn our GPT into other architectures with the same weight names and shapes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from minigpt.model import GPT

MIN_LOSS_GAIN = 0.005  # nats
WIDE_LOSS_GAIN = 0.04  # for large edits, where a few hundredths of a nat can be chance
ATTENTION_LOSS_GAIN = 0.08  # for edits that also improve a briefly trained GPT's attention


class Variant(NamedTuple):
    edit: Callable[[GPT], None]
    min_gain: float = WIDE_LOSS_GAIN  # the loss reduction that identifies it, in nats


def _replace_forward(
    module_name: str, forward: Callable[..., Tensor], **options: Any
) -> Callable[[GPT], None]:
    """Return an edit that replaces the `forward` of this submodule of every block."""

    def edit(model: GPT) -> None:
        for module in (block.get_submodule(module_name) for block in model.blocks):
            module.forward = partial(forward, module, **options)

    return edit


def _replace_activation(function: Callable[[Tensor], Tensor]) -> Callable[[GPT], None]:
    return _replace_forward("mlp.gelu", lambda _, x: function(x))


def _forward_post_norm(block: Any, x: Tensor) -> Tensor:
    x = block.ln1(x + block.attn(x))
    return block.ln2(x + block.mlp(x))


def _forward_parallel(block: Any, x: Tensor) -> Tensor:
    return x + block.attn(block.ln1(x)) + block.mlp(block.ln2(x))


def _forward_normalized_residual(block: Any, x: Tensor) -> Tensor:
    x = block.ln1(x)
    x = block.ln2(x + block.attn(x))
    return x + block.mlp(x)


def _forward_rms_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    return F.rms_norm(x, norm.normalized_shape, norm.weight, norm.eps) + norm.bias


def _use_rms_norm(model: GPT) -> None:
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.forward = partial(_forward_rms_norm, module)  # type: ignore[method-assign]


def _scale_embeddings(model: GPT) -> None:
    model.tok_emb.register_forward_hook(lambda _, args, x: x * math.sqrt(x.size(-1)))


def _rotate_halves(x: Tensor) -> Tensor:
    """Apply rotary positions to (B, H, T, D), pairing channel i with channel i + D/2."""
    T, half = x.size(2), x.size(3) // 2
    angles = torch.arange(T)[:, None] * 10_000 ** -(torch.arange(half) / half)
    a, b, rest = x.tensor_split([half, 2 * half], dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], dim=-1)


def _rotate_pairs(x: Tensor) -> Tensor:
    """Pair adjacent channels instead. Reordering those of q and k alike leaves q @ k unchanged."""
    return _rotate_halves(torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1))


def _forward_attention(
    attn: Any,
    x: Tensor,
    transform: Callable[[Tensor], Tensor] = lambda x: x,  # of the queries and the keys
    get_scale: Callable[[int], float | None] = lambda d_model: None,
    is_interleaved: bool = False,
    is_causal: bool = True,
) -> Tensor:
    (B, T, C), H = x.shape, attn.n_head
    qkv = attn.qkv(x)
    qkv = qkv.view(B, T, H, 3, -1).transpose(2, 3) if is_interleaved else qkv.view(B, T, 3, H, -1)
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()  # (B, H, T, C/H)
    q, k = transform(q), transform(k)
    y = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=get_scale(C))
    return attn.proj(y.transpose(1, 2).flatten(2))


_replace_attention = partial(_replace_forward, "attn", _forward_attention)

# The catalog key of each description is "error.import_with.{name}".
VARIANTS = {
    "rms_norm": Variant(_use_rms_norm, MIN_LOSS_GAIN),
    "relu": Variant(_replace_activation(F.relu), MIN_LOSS_GAIN),
    "silu": Variant(_replace_activation(F.silu), MIN_LOSS_GAIN),
    "squared_relu": Variant(_replace_activation(lambda x: F.relu(x) ** 2)),
    "tanh": Variant(_replace_activation(torch.tanh)),
    "post_norm": Variant(_replace_forward("", _forward_post_norm), MIN_LOSS_GAIN),
    "parallel": Variant(_replace_forward("", _forward_parallel)),
    "normalized_residual": Variant(_replace_forward("", _forward_normalized_residual)),
    "scaled_embeddings": Variant(_scale_embeddings),
    "unscaled": Variant(_replace_attention(get_scale=lambda _: 1.0), MIN_LOSS_GAIN),
    "scaled_by_width": Variant(_replace_attention(get_scale=lambda C: C**-0.5), MIN_LOSS_GAIN),
    "qk_norm": Variant(_replace_attention(transform=lambda x: F.rms_norm(x, x.shape[-1:]))),
    "rotary_halves": Variant(_replace_attention(transform=_rotate_halves), ATTENTION_LOSS_GAIN),
    "rotary_pairs": Variant(_replace_attention(transform=_rotate_pairs), ATTENTION_LOSS_GAIN),
    "interleaved": Variant(_replace_attention(is_interleaved=True)),
    "unmasked": Variant(_replace_attention(is_causal=False), ATTENTION_LOSS_GAIN),
}
