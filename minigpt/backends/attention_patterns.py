"""Recognizes hand-written attention: softmax(mask(q @ k.mT * scale)) @ v, in any spelling.

These calls are not traced one by one. If together they are causal attention, the trace gets a
single attention node. Any other use of the scores or of a mask is unsupported.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from minigpt.backends import require
from minigpt.errors import UnsupportedModelError

MATMULS = {Tensor.matmul, torch.matmul, Tensor.bmm, torch.bmm}
_SOFTMAX = {F.softmax, torch.softmax, Tensor.softmax}
_FILLS = {Tensor.masked_fill, Tensor.masked_fill_}
_SCALE_EXPONENTS = {Tensor.mul: 1, Tensor.mul_: 1, Tensor.div: -1, Tensor.div_: -1}
_IN_PLACE = {Tensor.masked_fill_, Tensor.mul_, Tensor.div_, Tensor.add_}
# With these, a mask's value at (i, j) cannot depend on T, so checking the largest mask is enough.
_MASK_FACTORIES = {torch.ones, torch.zeros, torch.full}
_MASK_OPS = {torch.tril, torch.triu, Tensor.tril, Tensor.triu, Tensor.unsqueeze, torch.zeros_like}
_MASK_OPS |= {Tensor.bool, Tensor.float, Tensor.to, Tensor.__invert__, Tensor.logical_not}
_MASK_OPS |= {Tensor.eq, Tensor.__eq__, Tensor.__getitem__, *_FILLS, *_MASK_FACTORIES}
_MASKED_SCORE = -1e6  # a score this low has an attention weight of exactly 0

DIM_AS_NUMBER = "the batch size or the sequence length is used as a number"
NOT_CAUSAL = "the attention is not masked by exactly the causal mask"


class SymbolicDim:
    """B or T while tracing. It can be passed to a reshape, or compared with its bounds."""

    def __init__(self, example_value: int, minimum: int, maximum: float) -> None:
        self.example_value, self._minimum, self._maximum = example_value, minimum, maximum

    def __gt__(self, limit: float) -> bool:
        require(not self._minimum <= limit < self._maximum, DIM_AS_NUMBER)
        return limit < self._minimum

    def __ge__(self, limit: float) -> bool:
        return self > math.ceil(limit) - 1

    def __lt__(self, limit: float) -> bool:
        return not self >= limit

    def __le__(self, limit: float) -> bool:
        return not self > limit

    def _reject(self, *_: Any) -> NoReturn:
        raise UnsupportedModelError(DIM_AS_NUMBER)

    __eq__ = __bool__ = __repr__ = _reject

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """With this method, torch accepts a `SymbolicDim` as an argument."""
        return NotImplemented


class AttentionScores(NamedTuple):
    q: Tensor
    k_transposed: Tensor
    scale: float = 1.0
    mask_value: float = 0.0  # what masking has added to the score of a later token
    is_normalized: bool = False  # after the softmax
    is_usable: bool = True


class AttentionPatternMatcher:
    def __init__(self, T: SymbolicDim, block_size: int) -> None:
        self._T, self._block_size = T, block_size
        # By id. Each entry keeps its tensor alive, so that no other tensor can get the same id.
        self._scores: dict[int, tuple[Tensor, AttentionScores]] = {}
        self._masks: dict[int, Tensor] = {}  # each evaluated for T = block_size

    def is_tracked(self, value: Any) -> bool:
        return id(value) in self._scores or id(value) in self._masks

    def get_scores(self, value: Any) -> AttentionScores | None:
        return self._scores[id(value)][1] if id(value) in self._scores else None

    def create_placeholder(self, scores: AttentionScores, tensor: Tensor | None = None) -> Tensor:
        """A tensor for `forward` to pass along. Its values and its shape cannot be read."""
        require(scores.q.element_size() >= 4, "fused attention would round differently in 16 bits")
        tensor = scores.q.new_empty((0,) * scores.q.ndim) if tensor is None else tensor
        self._scores[id(tensor)] = tensor, scores
        return tensor

    def release_placeholders(self) -> None:
        """Raise if `forward` has kept one, say for a plot, which needs the real values."""
        references = [weakref.ref(tensor) for tensor, _ in self._scores.values()]
        self._scores.clear()
        require(all(ref() is None for ref in references), "forward keeps its attention weights")

    def _substitute_block_size(self, value: Any) -> Any:
        if isinstance(value, tuple):
            require(not any(isinstance(v, Tensor | list) for v in value), "it indexes with a list")
            return tuple(map(self._substitute_block_size, value))
        if isinstance(value, slice) and value.stop is self._T:
            require(value.start in (None, 0) and value.step is None, "a mask slice must be [:T]")
            return slice(self._block_size)
        return self._block_size if value is self._T else value

    def apply_mask_op(self, func: Callable[..., Tensor], args: Sequence, kwargs: dict) -> Tensor:
        """Evaluate a call whose arguments do not depend on the input ids."""
        require(func in _MASK_OPS, "this operation is supported only on activations, if at all")
        if func is Tensor.masked_fill_:
            require(id(args[0]) in self._masks and args[0]._base is None, "it modifies the model")
        if func in _MASK_FACTORIES or func is Tensor.__getitem__:
            args = [self._substitute_block_size(argument) for argument in args]
        output = func(*args, **kwargs)
        if not args or output is not args[0]:
            self._masks[id(output)] = output
        return output

    def _get_mask_value(self, mask: Tensor, fill: float = -torch.inf) -> float:
        """What a causal mask adds to a later token's score. A boolean mask adds `fill`."""
        n = self._block_size
        is_square = id(mask) in self._masks and mask.shape[-2:] == (n, n) and mask.numel() == n * n
        future = torch.ones(n, n, dtype=torch.bool, device=mask.device).triu(1)
        require(is_square and mask.bool().reshape(n, n).equal(future), NOT_CAUSAL)
        return fill if mask.dtype == torch.bool else mask.reshape(n, n)[future].max().item()

    def require_causal(self, mask: Tensor | None, true_is_masked: bool) -> None:
        """For the `attn_mask` argument of torch's attention functions."""
        if mask is not None and mask.dtype == torch.bool and not true_is_masked:
            mask = self.apply_mask_op(Tensor.logical_not, [mask], {})
        require(mask is not None and self._get_mask_value(mask) <= _MASKED_SCORE, NOT_CAUSAL)

    def apply_score_op(self, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Follow a call that scales, masks or normalizes the scores `x`."""
        scores = self._scores[id(x)][1]
        require(scores.is_usable and not scores.is_normalized, "it changes attention weights")
        if func in _SOFTMAX:
            dim, *others = *args, *(v for k, v in kwargs.items() if k != "_stacklevel")
            require(dim in (-1, x.ndim - 1) and not any(others), "only softmax(dim=-1) is known")
            require(scores.mask_value <= _MASKED_SCORE, NOT_CAUSAL)
            return self.create_placeholder(scores._replace(is_normalized=True))
        unknown = "it does more to attention scores than scale or mask them"
        require(args and not kwargs, unknown)
        if func in _SCALE_EXPONENTS:
            require(isinstance(args[0], int | float) and args[0] > 0, unknown)
            factor = args[0] ** _SCALE_EXPONENTS[func]
            scale, mask_value = scores.scale * factor, scores.mask_value * factor
            scores = scores._replace(scale=scale, mask_value=mask_value)
        elif func in _FILLS:
            require(args[0].dtype == torch.bool and isinstance(args[1], int | float), unknown)
            scores = scores._replace(mask_value=self._get_mask_value(*args))
        else:
            require(func in (Tensor.add, Tensor.add_) and args[0].is_floating_point(), unknown)
            scores = scores._replace(mask_value=scores.mask_value + self._get_mask_value(*args))
        return self.create_placeholder(scores, x if func in _IN_PLACE else None)
