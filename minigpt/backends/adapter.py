"""Gives any model the attributes and the `forward` signature of our GPT."""

from collections.abc import Iterable
from inspect import signature

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from minigpt.errors import InputError
from minigpt.model import GPT
from minigpt.module_utils import extract_logits


class ModelAdapter(nn.Module):
    """`inner` is the model itself, not a copy, and nothing is ever stored on it."""

    def __init__(
        self,
        inner: nn.Module,
        block_size: int,
        vocab_size: int,
        end_ids: Iterable[int] = (),
        is_transformers: bool = False,
        min_length: int = 1,
        is_causal: bool = True,
    ) -> None:
        super().__init__()
        self.inner, self.block_size, self.vocab_size = inner, block_size, vocab_size
        self.end_ids = frozenset(end_ids)
        self.training = False  # only `inner` has a mode that matters
        self.is_transformers = is_transformers  # `inner` then implements its own KV cache
        self.min_length, self.is_causal = min_length, is_causal  # `inner` rejects fewer tokens

    def list_forward_methods(self) -> list[object]:
        """It changes when a `forward` is replaced, but not when the modules are copied."""
        methods = ((type(m), getattr(m, "forward", None)) for m in self.inner.modules())
        return [(owner, getattr(method, "__code__", type(method))) for owner, method in methods]

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        logits = self._compute_logits(idx)
        if targets is None:
            return logits, None
        if logits.size(1) != idx.size(1):
            logits = self._compute_all_logits(idx, targets)
        return logits, F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    def _compute_logits(self, idx: Tensor) -> Tensor:
        """Too short an input is padded on the right, which a causal model does not read."""
        T = idx.size(1)
        if self.min_length <= T:
            return extract_logits(self.inner(idx))
        if not self.is_causal:
            raise InputError("too_few_tokens", tokens=T, minimum=self.min_length)
        return extract_logits(self.inner(F.pad(idx, (0, self.min_length - T))))[:, :T]

    def _compute_all_logits(self, idx: Tensor, targets: Tensor) -> Tensor:
        """For a model that returns only the last position, as nanoGPT does without targets."""
        if "targets" in signature(self.inner.forward).parameters:
            return extract_logits(self.inner(idx, targets=targets))
        ends = range(1, idx.size(1) + 1)
        return torch.cat([self._compute_logits(idx[:, :end])[:, -1:] for end in ends], dim=1)


Model = GPT | ModelAdapter


def get_min_prompt_length(model: Model) -> int:
    return 1 if isinstance(model, GPT) or model.is_causal else model.min_length
