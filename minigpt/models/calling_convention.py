"""Checks that `model(idx)` is the right way to call a model.

A model may expect (T, B) ids, or a causal mask from its caller. Called as `model(idx)`, it would
still run, and generate the wrong text. So if it does not behave as a language model, other
conventions are tried. If one does better, the error shows it as an adapter.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from minigpt.backends.randomness import call_reproducibly
from minigpt.errors import InputError, format_exception
from minigpt.module_utils import (
    disable_compilation,
    evaluation_mode,
    extract_logits,
    forbid_side_effects,
    get_device,
)

PROBE_LENGTH = 3

# As source code, so that the adapter shows exactly the mask that was tried.
_MASKS = (
    "torch.full((T, T), -torch.inf, device=idx.device).triu(1)",
    "torch.ones((T, T), dtype=torch.bool, device=idx.device).tril()",
    "torch.ones((T, T), dtype=torch.bool, device=idx.device).triu(1)",
    "torch.ones((T, T), device=idx.device).tril()",
)
_MASK_SOURCES = tuple(map("".join, product(_MASKS, ("", "[None]", "[None, None]"))))
_MASK_NAME = re.compile("mask|causal")
_ADAPTER = """\
class Adapter(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, idx):
        {body}

lm = wrap(Adapter(model), encode, decode, block_size={block_size})"""


class Behavior(NamedTuple):
    reads_context: bool  # the last position's logits depend on the token before it
    reads_order: bool  # and on the order of the tokens before it
    is_causal: bool  # it was seen that no position depends on a later token
    has_all_positions: bool  # and not only the last one
    vocab_size: int


@dataclass(frozen=True)
class _Convention:
    is_time_first: bool = False
    mask_source: str = ""
    mask_keyword: str = ""  # without one, the mask is the second argument
    # These follow from the output.
    accessor: str = ""
    swapped_dims: tuple[int, int] | None = None
    returns_probabilities: bool = False

    def call_model(self, model: nn.Module, idx: Tensor, is_all_visible: bool = False) -> Any:
        """With `is_all_visible`, each row of the mask is its last row, which hides no token."""
        inputs = idx.T if self.is_time_first else idx
        if not self.mask_source:
            return model(inputs)
        mask = eval(self.mask_source, {"torch": torch, "idx": idx, "T": idx.size(1)})
        if is_all_visible:
            mask = mask[..., -1:, :].expand_as(mask) if isinstance(mask, Tensor) else False
        if self.mask_keyword:
            return model(inputs, **{self.mask_keyword: mask})
        return model(inputs, mask)

    def get_error_key(self) -> str | None:
        faults = {
            "wrap_time_first": self.is_time_first,
            "wrap_mask": self.mask_source,
            "wrap_dims": self.swapped_dims,
            "wrap_probabilities": self.returns_probabilities,
        }
        return next((key for key, is_present in faults.items() if is_present), None)

    def format_adapter(self, block_size: int) -> str:
        lines, arguments = [], "idx.T" if self.is_time_first else "idx"
        if self.mask_source:
            lines = ["T = idx.size(1)", f"mask = {self.mask_source}"]
            arguments += f", {self.mask_keyword}=mask" if self.mask_keyword else ", mask"
        logits = f"self.model({arguments}){self.accessor}"
        logits += f".transpose{self.swapped_dims}" if self.swapped_dims else ""
        lines.append(f"return {logits}.log()" if self.returns_probabilities else f"return {logits}")
        return _ADAPTER.format(body="\n        ".join(lines), block_size=block_size)


def _list_other_conventions(model: nn.Module) -> Iterator[_Convention]:
    """A mask may have a name such as `src_mask` or `is_causal`, or be the second argument."""
    keywords = []
    with suppress(TypeError, ValueError):  # TorchScript has no signature
        inner = getattr(model, "_orig_mod", getattr(model, "module", model))  # compiled or parallel
        keywords = [name for name in signature(inner.forward).parameters if _MASK_NAME.search(name)]
    masks = [*product(("True", *_MASK_SOURCES), keywords), *product(_MASK_SOURCES, [""])]
    yield _Convention(is_time_first=True)
    for (source, keyword), is_time_first in product(masks, (False, True)):
        yield _Convention(is_time_first, source, keyword)


def _has_difference(a: Tensor, b: Tensor) -> bool:
    return not torch.allclose(a, b, rtol=1e-5, atol=1e-5, equal_nan=True)


def _observe_behavior(
    model: nn.Module, convention: _Convention, T: int
) -> tuple[Behavior, _Convention]:
    """Call the model this way. Return its behavior, and the convention with its output's form."""
    zeros = torch.zeros(1, T, dtype=torch.long, device=get_device(model))

    def get_output(idx: Tensor, call: Callable[..., Any]) -> Any:
        """A random model gets the same random numbers for every `idx`."""
        return call_reproducibly(model, zeros, lambda: call(model, idx))

    output = get_output(zeros, convention.call_model)
    shape = tuple(extract_logits(output).shape)
    if shape[0] == 1 and shape[1] in (1, T):
        dims = None
    elif shape[:2] == (T, 1) or shape[::2] == (1, T):  # (T, B, V) or (B, V, T)
        dims = (1, 2) if shape[0] == 1 else (0, 1)
    else:
        raise InputError("forward", found=shape)

    def get_logits(idx: Tensor, call: Callable[..., Any] = convention.call_model) -> Tensor:
        logits = extract_logits(get_output(idx, call))
        return (logits.transpose(*dims) if dims else logits)[0].to("cpu", torch.float32, copy=True)

    V = shape[1] if dims == (1, 2) else shape[2]
    idx = (zeros + V // 2 + torch.arange(T, device=zeros.device)) % V  # 0 is often padding
    logits = get_logits(idx)

    def replace_token(position: int) -> Tensor:
        changed = idx.clone()
        changed[0, position] = (idx[0, position] + 1) % V
        return get_logits(changed)

    reads_context = T == 1 or _has_difference(logits[-1], replace_token(-2)[-1])
    # Dynamic quantization lets every token change every logit a little, but only by its presence.
    reads_order = T < 3 or _has_difference(logits[-1], get_logits(idx[:, [1, 0, 2]])[-1])
    has_all_positions = len(logits) == T
    is_causal = has_all_positions and not _has_difference(logits[:-1], replace_token(-1)[:-1])
    if convention.mask_source and not is_causal:
        # Also enough: the mask matters, and leaving it out equals hiding nothing.
        all_visible = get_logits(idx, partial(convention.call_model, is_all_visible=True))
        with suppress(TypeError):  # the mask is a required argument
            unmasked = get_logits(idx, replace(convention, mask_source="").call_model)
            is_causal = _has_difference(logits, unmasked) and not _has_difference(
                all_visible, unmasked
            )
    is_sequence = isinstance(output, tuple | list)
    has_attribute = hasattr(output[0] if is_sequence else output, "logits")
    return Behavior(reads_context, reads_order, is_causal, has_all_positions, V), replace(
        convention,
        accessor="[0]" * is_sequence + ".logits" * has_attribute,
        swapped_dims=dims,
        returns_probabilities=bool(logits.min() >= 0 and (logits.sum(-1) - 1).abs().max() < 0.01),
    )


def _get_rank(observation: tuple[Behavior, _Convention]) -> tuple[bool, ...]:
    behavior, _ = observation
    return behavior.reads_context, behavior.reads_order, behavior.is_causal


def check_calling_convention(model: nn.Module, block_size: int) -> Behavior:
    """Return the behavior of `model(idx)`, or raise an error that says how to call the model."""
    T, observations, failure = min(PROBE_LENGTH, block_size), [], None
    try:
        with evaluation_mode(model), disable_compilation():
            observations.append(_observe_behavior(model, _Convention(), T))
    except Exception as error:
        failure = error
    is_scripted = any(isinstance(module, ScriptModule) for module in model.modules())
    protect_model = evaluation_mode if is_scripted else forbid_side_effects  # which needs Python
    for convention in _list_other_conventions(model):
        if observations and all(_get_rank(observations[-1])):
            break
        # A wrong guess may raise, and what it stores on the model is undone.
        with suppress(Exception), protect_model(model):
            behavior, _ = observation = _observe_behavior(model, convention, T)
            # An argument that changes how many positions are returned is not a mask.
            if all(behavior.has_all_positions == b.has_all_positions for b, _ in observations):
                observations.append(observation)
    if not observations:
        assert failure
        if isinstance(failure, InputError):
            raise failure
        raise InputError("wrap_forward", tokens=T, reason=format_exception(failure)) from failure
    behavior, convention = max(observations, key=_get_rank)  # of equal ones, the first
    if key := convention.get_error_key():
        raise InputError(key, adapter=convention.format_adapter(block_size))
    return behavior
