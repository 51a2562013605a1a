"""A faster `F.linear` for large matrices on an x86 CPU."""

from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import has_torch_function

from minigpt.module_utils import FunctionOverrideMode

_IS_X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
_PLAIN = torch.float32, torch.strided


def _call_onednn(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


def _probe_onednn() -> bool:
    """The operator is internal to torch, so another release may lack it or change it."""
    matrix = torch.arange(4, dtype=torch.float32, device="cpu").view(2, 2)
    with suppress(Exception):
        operands = matrix, matrix, matrix[1]
        return _IS_X86 and _call_onednn(*operands).equal(F.linear(*operands))
    return False


HAS_ONEDNN = _probe_onednn()


def _can_use_onednn(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if not HAS_ONEDNN or has_torch_function(tensors) or torch.is_autocast_enabled("cpu"):
        return False
    are_plain = all(t.is_cpu and (t.dtype, t.layout) == _PLAIN for t in tensors)
    # oneDNN reads a bias as N consecutive numbers, whatever its shape and its strides.
    has_plain_bias = bias is None or (bias.shape == weight.shape[:1] and bias.stride() == (1,))
    return are_plain and has_plain_bias and weight.ndim == 2 and input.ndim > 1


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. oneDNN has more overhead per call, but up to twice the throughput."""
    row_count = input.shape[:-1].numel()
    is_large = row_count and (row_count + 3) * weight.numel() > 2_000_000
    if not (is_large and _can_use_onednn(input, weight, bias)):
        return F.linear(input, weight, bias)
    if 8 <= row_count <= 32 and bias is None:
        # oneDNN repacks its second operand, so pass the smaller matrix there.
        output = _call_onednn(weight, input.reshape(row_count, -1), None)
        return output.T.contiguous().view(*input.shape[:-1], -1)
    return _call_onednn(input, weight, bias)


def use_fast_linear() -> FunctionOverrideMode:
    return FunctionOverrideMode({F.linear: linear})
