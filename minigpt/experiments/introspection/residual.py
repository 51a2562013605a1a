"""What the blocks do to the residual stream, and what the stream predicts after each of them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import torch
from torch import Tensor, nn

from minigpt.experiments.introspection import hooks
from minigpt.experiments.introspection.hooks import ModuleCall
from minigpt.experiments.introspection.module_discovery import Sublayers, is_normalization
from minigpt.module_utils import evaluation_mode, extract_logits

ResidualKind = Literal["added", "post_norm", "other", "unknown"]


def _get_sublayer_output(calls: Sequence[ModuleCall]) -> Tensor | None:
    """Of one module, or of the last of several layers. Separate heads have no single output."""
    is_single = len(calls) == 1 or not any(call.children or call.has_attention for call in calls)
    return calls[-1].output if calls and is_single else None


def _get_vectors(block: ModuleCall, sublayers: Sublayers) -> dict[str, Tensor | None]:
    """The inspected token's vectors. One that is not as wide as the stream is None."""
    assert block.input is not None
    updates = {f"{role}_update": _get_sublayer_output(calls) for role, calls in sublayers.items()}
    return {
        name: x[0].float() if x is not None and x.shape == block.input.shape else None
        for name, x in {"before": block.input, **updates, "after": block.output}.items()
    }


def compute_norms(block: ModuleCall, sublayers: Sublayers) -> dict[str, float | None]:
    """The L2 norms of the stream before and after the block, and of its sublayers' outputs."""
    vectors = _get_vectors(block, sublayers)
    return {name: None if x is None else x.norm().item() for name, x in vectors.items()}


def _classify_block(block: ModuleCall, sublayers: Sublayers) -> ResidualKind:
    *terms, after = _get_vectors(block, sublayers).values()
    assert after is not None and block.output is not None
    for call in filter(is_normalization, block.list_descendants()):
        if call.output is not None and call.output.equal(block.output):
            return "post_norm"
    known_terms = torch.stack([term for term in terms if term is not None])
    rounding_error = 4 * torch.finfo(block.output.dtype).eps * known_terms.norm(dim=-1).sum()
    if (known_terms.sum(0) - after).norm() <= rounding_error:
        return "added"
    return "other" if len(known_terms) == len(terms) else "unknown"


def classify_blocks(blocks: Sequence[ModuleCall], sublayers: Sequence[Sublayers]) -> ResidualKind:
    """What was observed of every block, or "other" if any is known not to add its updates."""
    kinds = set(map(_classify_block, blocks, sublayers))
    if len(kinds) == 1:
        return kinds.pop()
    return "other" if kinds & {"other", "post_norm"} else "unknown"


def compute_logit_lens(
    model: nn.Module, blocks: Sequence[ModuleCall], idx: Tensor, logits: Tensor, position: int
) -> Tensor:
    """(blocks + 1, V): the probabilities at `position`, from the embedding and after each block.

    The last block's output is overridden, so that `forward` applies its own final norm and head.
    """
    streams = [x for x in (blocks[0].input, *(b.output for b in blocks)) if x is not None]
    index = position if logits.size(1) > 1 else -1  # a model may return only the last position
    expected = logits[0, index].float().softmax(-1)
    # The extra row is a control: the final stream at `index`, which must give `expected`.
    vectors = torch.stack([*(stream[0] for stream in streams), streams[-1][index]])  # (n, C)

    def predict_probs(ids: Tensor, outputs: Tensor, at: int) -> Tensor:
        with evaluation_mode(model), hooks.override_output(blocks[-1].module, outputs):
            return extract_logits(model(ids))[:, at].float().softmax(-1)

    def predict_from_one_token() -> Tensor:
        return predict_probs(idx[:, position].repeat(len(vectors), 1), vectors, -1)

    def predict_from_whole_prompt() -> Tensor:  # slower; for a head that depends on the prompt
        return torch.cat([predict_probs(idx, vector[None], index) for vector in vectors])

    tolerance = max(1e-3, 8 * torch.finfo(logits.dtype).eps)
    for compute_probs in (predict_from_one_token, predict_from_whole_prompt):
        with suppress(Exception):
            if torch.allclose((probs := compute_probs())[-1], expected, atol=tolerance):
                return torch.cat([probs[:-2], expected[None]]) if index == position else probs[:-1]
    raise ValueError("overriding the last block's output does not reproduce the logits")
