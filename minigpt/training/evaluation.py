"""Validation loss."""

from functools import partial

from torch import Tensor

from minigpt.backends.adapter import Model
from minigpt.backends.kernels import use_fast_linear
from minigpt.backends.randomness import call_reproducibly
from minigpt.errors import validate_int
from minigpt.module_utils import evaluation_mode, get_device


def get_default_context(model: Model) -> int:
    return min(256, model.block_size)


def compute_validation_loss(
    model: Model, ids: Tensor, context: int | None = None, max_tokens: int | None = None
) -> float:
    """Compute the mean loss in nats over consecutive windows; each target is predicted once.

    With `max_tokens`, only that many tokens are scored, in evenly spaced windows.
    """
    if context is None:
        context = get_default_context(model)
    validate_int("context", context, 1, model.block_size)
    inputs, targets = ids[:-1].long(), ids[1:].long()
    end = len(inputs) // context * context
    x, y = inputs[:end].view(-1, context), targets[:end].view(-1, context)
    stride = 1 if max_tokens is None else max(1, end // max_tokens)
    batch_size = max(1, 2048 // context)
    batches = list(zip(x[::stride].split(batch_size), y[::stride].split(batch_size), strict=True))
    batches.append((inputs[None, end:], targets[None, end:]))  # the last, shorter window

    device = get_device(model)
    total_loss = token_count = 0
    with evaluation_mode(model), use_fast_linear():
        for x, y in batches:
            if y.numel():
                x, y = x.to(device), y.to(device)
                _, loss = call_reproducibly(model, x, partial(model, x, y))
                total_loss += loss.item() * y.numel()
                token_count += y.numel()
    return total_loss / token_count
