"""A block's activation function: a chain of elementwise torch calls on one tensor.

So `nn.GELU`, `F.gelu`, a hand-written formula and SwiGLU's gate are all found in the same way.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from minigpt.experiments.introspection.dataflow import TorchCall, replay_calls

NONLINEAR_FUNCTIONS = {"gelu", "silu", "mish", "softplus", "elu", "selu", "celu", "hardswish"}
NONLINEAR_FUNCTIONS |= {"relu", "relu6", "leaky_relu", "prelu", "clamp", "clamp_min", "maximum"}
NONLINEAR_FUNCTIONS |= {"tanh", "hardtanh", "sigmoid", "erf", "where", "gt"}
_ELEMENTWISE_FUNCTIONS = NONLINEAR_FUNCTIONS | {"add", "sub", "rsub", "mul", "div", "rdiv", "neg"}
_ELEMENTWISE_FUNCTIONS |= {"pow", "square", "exp", "log", "log1p", "abs", "lt", "float", "to"}
_NAMED_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "GELU": F.gelu,
    "ReLU": F.relu,
    "ReLU²": lambda x: F.relu(x).square(),
    "SiLU": F.silu,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
}


class Chain(NamedTuple):
    source: Tensor
    calls: list[TorchCall]  # each depends only on `source` and on scalars

    @property
    def function_names(self) -> list[str]:
        return [call.name for call in self.calls]


def find_activations(calls: Sequence[TorchCall]) -> list[Chain]:
    """The widest nonlinear chain, and any like it: a mixture of experts has one per expert."""
    chains: dict[int, Chain] = {}  # by the id of each tensor in the chain
    for call in calls:
        if call.name in _ELEMENTWISE_FUNCTIONS:
            inputs = [x for x in call.inputs if x.numel() > 1]
            parents = [chains.setdefault(id(x), Chain(x, [])) for x in inputs]
            if len({id(chain) for chain in parents}) == 1:
                parents[0].calls.append(call)
                chains[id(call.result)] = parents[0]
    nonlinear = [
        chain
        for chain in {id(chain): chain for chain in chains.values()}.values()
        if chain.source.is_floating_point() and NONLINEAR_FUNCTIONS & {*chain.function_names}
    ]
    widest = max(nonlinear, key=lambda chain: chain.source.size(-1))
    return [
        chain
        for chain in nonlinear
        if chain.source.size(-1) == widest.source.size(-1)
        and chain.function_names == widest.function_names
    ]


def summarize_activation(chains: Sequence[Chain]) -> dict[str, Any]:
    """The function's curve, its name if it is a known one, and a histogram of its real inputs."""
    source, calls = chains[0]
    x = torch.linspace(-4, 4, 41, device=source.device)
    curve = replay_calls(calls, source, x).float()
    values = torch.cat([chain.source.flatten() for chain in chains]).float()
    counts = torch.histc(values, bins=41, min=-4.1, max=4.1)
    # The tolerance admits GELU's tanh approximation.
    names = (name for name, f in _NAMED_CURVES.items() if torch.allclose(curve, f(x), atol=2e-3))
    return {
        "name": next(names, None),
        "x": x.tolist(),
        "curve": curve.nan_to_num(torch.nan, torch.nan, torch.nan).tolist(),
        "relu": x.relu().tolist(),
        "histogram": (counts / len(values)).tolist(),
        "negative_fraction": (values < 0).float().mean().item(),
        "outside_fraction": (values.abs() > 4.1).float().mean().item(),
    }
