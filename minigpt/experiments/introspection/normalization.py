"""A block's first LayerNorm or RMSNorm, recognized by what it computes rather than by its class."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from minigpt.experiments.introspection.dataflow import TorchCall, replay_calls
from minigpt.experiments.introspection.hooks import ModuleCall, get_token_vectors
from minigpt.experiments.introspection.module_discovery import is_normalization

_NORMALIZATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]),
}
_PROBE_ROWS = 32


def _fit_normalization(calls: Sequence[TorchCall], source: Tensor) -> tuple[str, Tensor, Tensor]:
    """The kind, scale and shift for which `calls` compute `scale * normalize(source) + shift`."""
    # Large enough to make epsilon negligible, with a mean that only LayerNorm removes.
    noise = torch.randn(_PROBE_ROWS, source.size(-1), generator=torch.Generator().manual_seed(0))
    probe = (30 * noise + 60 * noise[:, :1]).to(source)
    y = replay_calls(calls, source, probe[None] if source.ndim == 3 else probe)
    y = y.reshape(probe.shape).cpu().float()
    for kind, normalize in _NORMALIZATIONS.items():
        x = normalize(probe.cpu().float())
        scale = ((x - x.mean(0)) * y).mean(0) / x.var(0, correction=0)  # least squares, per channel
        shift = (y - scale * x).mean(0)
        if (scale * x + shift - y).norm() < 0.02 * (y - y.mean(0)).norm():
            return kind, scale, shift
    raise ValueError("the calls compute neither LayerNorm nor RMSNorm")


def _summarize_calls(calls: Sequence[TorchCall], T: int, position: int) -> dict[str, Any]:
    inputs = [x for call in calls for x in call.inputs]
    source = next(x for x in inputs if get_token_vectors(x, T) is not None)
    kind, scale, shift = _fit_normalization(calls, source)
    before, after = (x.reshape(T, -1).cpu().float() for x in (source, calls[-1].result))
    # Undo the scale and shift, so that the values include the effect of the model's own epsilon.
    ideal = _NORMALIZATIONS[kind](before)
    normalized = torch.where(scale.abs() > 1e-2, (after - shift) / scale, ideal)

    def compute_moments(values: Tensor) -> dict[str, float]:
        moments = {"mean": values.mean(), "std": values.std(correction=0)}
        moments |= {"rms": values.square().mean().sqrt()} if kind == "rms_norm" else {}
        return {name: moment.item() for name, moment in moments.items()}

    parameter_count = len({id(x) for x in inputs if isinstance(x, nn.Parameter)})
    channel = int(normalized.mean(0).abs().argmax())  # of (T, C); BatchNorm would shift it the most
    rows = {"before": before[position], "normalised": normalized[position]}
    rows |= {"scaled": after[position]} if parameter_count else {}
    rows["channel"] = normalized[:, channel]
    return {
        "kind": kind,
        "has_shift": parameter_count > 1,
        "rows": {name: compute_moments(values) for name, values in rows.items()},
        "channel": channel,
        "channels": normalized.size(-1),
    }


def summarize_first_norm(block: ModuleCall, T: int, position: int) -> dict[str, Any] | None:
    """The statistics of the token at `position`, at each stage of the normalization."""
    candidates = [call.torch_calls for call in block.list_descendants() if is_normalization(call)]
    candidates += [[call] for call in block.torch_calls if call.name in _NORMALIZATIONS]
    for calls in sorted(candidates, key=lambda calls: block.torch_calls.index(calls[0])):
        with suppress(Exception):  # it normalizes in another way, or not a vector per token
            return _summarize_calls(calls, T, position)
    return None
