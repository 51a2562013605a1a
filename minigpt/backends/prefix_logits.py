"""The logits that `forward` gives for every prefix of a text, in as few passes as is right."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray as Array
from torch.overrides import TorchFunctionMode

from minigpt.backends.adapter import Model, get_min_prompt_length
from minigpt.backends.eager import EagerBackend
from minigpt.backends.kernels import use_fast_linear
from minigpt.backends.randomness import call_reproducibly
from minigpt.backends.rotary import list_rope_boundaries
from minigpt.backends.selection import can_extend_cache, compute_next_logits
from minigpt.module_utils import disable_compilation, evaluation_mode, extract_logits, get_device

_BATCH_TOKENS = 4096  # in one batch of sliding windows
_BATCH_POSITIONS = 256  # yielded at a time
_MAX_LOOP_PASSES, _MAX_LOOP_GFLOP = 64, 2  # for a pass per prefix; about a tenth of a second
_TOLERANCES: dict[str, Any] = {"atol": 2e-3, "rtol": 2e-3, "equal_nan": True}
_ROUTING_OPS = {"topk", "argmax", "sort", "argsort", "multinomial", "nonzero", "one_hot"}


class _RoutingDetector(TorchFunctionMode):
    has_routing = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_routing |= getattr(func, "__name__", None) in _ROUTING_OPS
        return func(*args, **kwargs or {})


def _needs_loop(model: Model, ids: Array, lengths: range) -> bool:
    """Whether to run a pass per prefix although `_matches_prefixes` might find no difference.

    It is cheap, or the model routes tokens: an expert's capacity may drop one at a single length.
    """
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    gflop = 2 * sum(lengths) * parameter_count / 1e9
    if len(lengths) <= _MAX_LOOP_PASSES and gflop <= _MAX_LOOP_GFLOP:
        return True
    with disable_compilation(), _RoutingDetector() as detector:
        EagerBackend(model).prefill(ids[None, :-1][:, :4])
    return detector.has_routing


def _run_forward(model: Model, *inputs: Array) -> Array:
    """`forward` of one sequence (T,), and optionally of its targets."""
    tensors = [torch.tensor(array[None], device=get_device(model)) for array in inputs]
    with evaluation_mode(model), use_fast_linear():
        output = call_reproducibly(model, tensors[0], lambda: model(*tensors))
    return extract_logits(output)[0].to("cpu", torch.float32, copy=True).numpy()


def _compute_single_pass(model: Model, ids: Array) -> Array | None:
    """(T + 1,) -> the logits (T, V) that predict ids[1:], if one pass can give them."""
    inputs, targets = ids[:-1], ids[1:]
    if getattr(model, "is_causal", True):  # `wrap` has seen logits for every position
        logits = _run_forward(model, inputs)
        if len(logits) == len(inputs):
            return logits
    # nanoGPT returns every position only if it gets targets, and that path may differ.
    logits, first = _run_forward(model, inputs, targets), _run_forward(model, inputs[:1])
    return logits if np.allclose(logits[0], first[0], **_TOLERANCES) else None


def _matches_prefixes(model: Model, ids: Array, logits: Array) -> bool:
    """Whether passes over shorter prefixes, each 3/4 of the next, repeat these logits."""
    lengths = {int(len(logits) * 0.75**k) for k in range(1, 64)} - {0}
    pairs = ((_compute_single_pass(model, ids[: n + 1]), logits[:n]) for n in sorted(lengths))
    return all(a is not None and np.allclose(a, b, **_TOLERANCES) for a, b in pairs)


def _compute_window_logits(
    model: Model, ids: Array, start: int, is_estimate: bool
) -> Iterator[Array]:
    """One pass serves all prefixes, unless a position depends on later tokens or on the length.

    A model with a KV cache cannot have such a dependency. Any other is checked.
    """
    eager, lengths = EagerBackend(model), range(start, len(ids))
    is_cached = can_extend_cache(model, lengths[:-1])
    accepts_any_prefix = get_min_prompt_length(model) == 1
    if accepts_any_prefix and (is_cached or is_estimate or not _needs_loop(model, ids, lengths)):
        logits = _compute_single_pass(model, ids)
        if logits is not None and (is_cached or _matches_prefixes(model, ids, logits)):
            splits = range(_BATCH_POSITIONS, len(lengths), _BATCH_POSITIONS)
            yield from np.split(logits[start - 1 :], splits)
            return
    yield from (eager.prefill(ids[None, :length]) for length in lengths)


def compute_prefix_logits(
    model: Model, ids: Array, start: int, stride: int, is_estimate: bool
) -> Iterator[Array]:
    """Batches of the logits that predict ids[start:].

    Past the context, the window moves `stride` tokens at a time. In generation it moves by 1.
    `is_estimate` is for a mean over many texts, in which a rare dropped token does not matter.
    """
    context = model.block_size
    first_end = min(len(ids), context + 1)
    # A pass that crosses a RoPE boundary changes the earlier positions too, so split it there.
    ends = {min(length + 1, first_end) for length in list_rope_boundaries(model, context)}
    for end in sorted({*ends, first_end}):
        if start < end:
            yield from _compute_window_logits(model, ids[:end], start, is_estimate)
            start = end
    remaining = range(start, len(ids), stride)
    if remaining and stride == 1:  # only each window's last position is needed, which is faster
        windows = sliding_window_view(ids[:-1], context)[remaining.start - context :]
        row_count = max(1, min(_BATCH_POSITIONS, _BATCH_TOKENS // context))
        for batch in np.split(windows, range(row_count, len(windows), row_count)):
            yield compute_next_logits(model, batch)
    else:
        for position in remaining:
            left = min(position + stride, len(ids)) - context - 1
            window = ids[left : left + context + 1]
            yield from _compute_window_logits(model, window, position - left, is_estimate)
