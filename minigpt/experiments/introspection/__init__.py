"""Inspection of one forward pass, for the "Inside the model" tab.

Every value is captured from the model's own `forward`. A part that cannot be recognized, or that
the model does not call, is omitted.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from minigpt.backends.randomness import call_reproducibly
from minigpt.errors import InputError
from minigpt.experiments.introspection import (
    activation,
    attention,
    hooks,
    module_discovery,
    normalization,
    residual,
)
from minigpt.experiments.introspection.dataflow import TorchCall
from minigpt.experiments.introspection.hooks import ModuleCall
from minigpt.models.info import LanguageModel
from minigpt.module_utils import disable_compilation, get_device
from minigpt.sampling import validate_logits

Result = TypeVar("Result")


def _call_or_none(function: Callable[..., Result], *arguments: Any) -> Result | None:
    """A custom model can break any assumption here. The tab then omits only that section."""
    try:
        return function(*arguments)
    except Exception:
        return None


def _preserves_shape(call: ModuleCall) -> bool:
    x, y = call.input, call.output
    return x is not None and y is not None and x.shape == y.shape


def _are_blocks(calls: Sequence[ModuleCall]) -> bool:
    """Blocks pass the stream on, or hold both sublayers. A list of only the MLPs does neither."""
    pairs = [(a.output, b.input) for a, b in pairwise(calls)]
    is_chain = all(x is not None and y is not None and x.equal(y) for x, y in pairs)
    return is_chain or any(all(module_discovery.find_sublayers(call).values()) for call in calls)


class _ForwardPass:
    """One forward pass: its logits, its calls of blocks, and the selected block's torch calls."""

    def __init__(self, model: nn.Module, idx: Tensor, block_index: int, position: int) -> None:
        self.blocks = module_discovery.find_blocks(model)
        while True:
            self.block_index = max(min(block_index, len(self.blocks) - 1), 0)
            block = self.blocks[self.block_index] if self.blocks else None
            record = partial(hooks.record_blocks, model, idx, self.blocks, block, position)
            self.logits, self.calls = call_reproducibly(model, idx, record)
            # An embedding or a head may be listed among the blocks. Without it, the indices change.
            rejected = [call.module for call in self.calls if not _preserves_shape(call)]
            rejected = rejected or ([] if _are_blocks(self.calls) else self.blocks)
            if not rejected:
                break
            self.blocks = [module for module in self.blocks if module not in rejected]
        validate_logits(self.logits.float().cpu().numpy())
        self.sublayers = [module_discovery.find_sublayers(call) for call in self.calls]
        self.selected_call = next((call for call in self.calls if call.module is block), None)

    def list_torch_calls(self, role: str) -> list[TorchCall]:
        """The selected block's torch calls, except those of the sublayer other than `role`."""
        if self.selected_call is None:
            return []
        sublayers = self.sublayers[self.calls.index(self.selected_call)]
        others = [call for name, calls in sublayers.items() if name != role for call in calls]
        excluded = {torch_call for call in others for torch_call in call.torch_calls}
        return [call for call in self.selected_call.torch_calls if call not in excluded]


def _describe_shapes(
    forward: _ForwardPass, T: int, weights: Tensor | None, chains: list[activation.Chain] | None
) -> dict[str, tuple[int, ...]]:
    """Each key has a label in the catalog, which must be true of its shape."""
    shapes: dict[str, tuple[int, ...]] = {"ids": (1, T)}
    if forward.calls and (stream := forward.calls[0].input) is not None:
        shapes["embedding"] = (1, T, C := stream.size(-1))
        if weights is not None:
            H, head_size = len(weights), attention.get_head_size(forward.list_torch_calls("attn"))
            if head_size:
                shapes["heads" if H * head_size == C else "sized_heads"] = (1, H, T, head_size)
            shapes["weights"] = (1, H, T, T)
        if chains and len(chains) == 1 and hooks.get_token_vectors(chains[0].source, T) is not None:
            shapes["widened"] = (1, T, chains[0].source.size(-1))
    if forward.calls and (stream := forward.calls[-1].output) is not None:
        shapes["stream"] = (1, T, stream.size(-1))
    shapes["logits" if forward.logits.size(1) == T else "last_logits"] = (*forward.logits.shape,)
    return shapes


@torch.no_grad()
@disable_compilation()
def inspect_forward_pass(
    lm: LanguageModel, ids: Sequence[int], block: int, distance: int
) -> dict[str, Any]:
    """Inspect `model(ids)`, in detail for `block` and the token `distance` before the last."""
    model = lm.model
    idx = torch.tensor([ids[-model.block_size :]], device=get_device(model))
    T, position, get_label = idx.size(1), -1 - distance, lm.tokenizer.get_label
    if (min_length := getattr(model, "min_length", 1)) > T:  # padding would show in every shape
        raise InputError("too_few_tokens", tokens=T, minimum=min_length)

    forward = _ForwardPass(model, idx, block, position)
    calls, sublayers, logits = forward.calls, forward.sublayers, forward.logits
    weights = _call_or_none(attention.compute_weights, forward.list_torch_calls("attn"), T)
    chains = _call_or_none(activation.find_activations, forward.list_torch_calls("mlp"))
    compute_lens = partial(residual.compute_logit_lens, model, calls, idx, logits, position)
    lens = _call_or_none(call_reproducibly, model, idx, compute_lens)
    has_loss = logits.size(1) == T > 1
    return {
        "labels": [get_label(token_id) for token_id in ids[-T:][-attention.MAP_SIZE :]],
        "tokens": T,
        "block": forward.block_index,
        "blocks": list(range(len(forward.blocks))),
        "shapes": _describe_shapes(forward, T, weights, chains),
        "parameters": dict(module_discovery.count_parameters(model, sublayers)),
        "tied": module_discovery.is_tied(model),
        "layer_norm": _call_or_none(
            normalization.summarize_first_norm, forward.selected_call, T, position
        ),
        "attention": _call_or_none(
            attention.summarize_heads, weights, position, lambda i: get_label(ids[i - T])
        ),
        "activations": _call_or_none(activation.summarize_activation, chains),
        "residual_kind": _call_or_none(residual.classify_blocks, calls, sublayers) or "unknown",
        "residual_norms": [
            (forward.blocks.index(call.module), residual.compute_norms(call, block_sublayers))
            for call, block_sublayers in zip(calls, sublayers, strict=True)
        ],
        "logit_lens": [
            {
                "label": get_label(int(probs.argmax())),
                "prob": probs.max().item(),
                "is_input": bool(probs.argmax() == ids[position]),
            }
            for probs in ([] if lens is None else lens)
        ],
        "loss": F.cross_entropy(logits[0, :-1].float(), idx[0, 1:]).item() if has_loss else None,
    }
