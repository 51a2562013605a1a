"""Converts a trace to an ONNX graph that decodes one token per row."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor
from torch.nn import functional as F

from minigpt.backends import require
from minigpt.backends.tracer import ATTENTION, IDS, POSITIONS, Trace, ValueRef, concat_channels

_OPERATORS = {Tensor.add: "Add", Tensor.sub: "Sub", Tensor.mul: "Mul", Tensor.div: "Div"}


class _GraphBuilder:
    """Each `add_X` takes the arguments of torch's X. Its last node produces the result."""

    def __init__(self, weights: dict[ValueRef, Tensor]) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.cache_count = 0  # two for each attention: keys, then values
        self._weights = weights

    def _resolve_input(self, operand: Any) -> str:
        operand = self._weights.get(operand, operand)
        if isinstance(operand, str):
            return operand
        array = operand.detach().numpy() if isinstance(operand, Tensor) else np.float32(operand)
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def add_node(self, operator: str, *operands: Any, **attributes: Any) -> str:
        name = f"node{len(self.nodes)}"
        inputs = [self._resolve_input(operand) for operand in operands if operand is not None]
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def add_embedding(self, ids: str, weight: str, **training_options: Any) -> None:
        self.add_node("Gather", weight, ids)

    def add_linear(self, x: str, weight: ValueRef, bias: str | None = None) -> None:
        product = self.add_node("MatMul", x, self._weights[weight].T)
        if bias is not None:
            self.add_node("Add", product, bias)

    def add_layer_norm(self, x: str, shape: Any, weight: str, bias: str, eps: float) -> None:
        self.add_node("LayerNormalization", x, weight, bias, epsilon=float(eps))

    def add_gelu(self, x: str, approximate: str = "none") -> None:
        self.add_node("Gelu", x, approximate=approximate)

    def add_relu(self, x: str, inplace: bool = False) -> None:
        self.add_node("Relu", x)

    def add_attention(self, qkv: str, n_head: int, scale: float) -> None:
        """The second operator splits the heads, extends the cache in place, and attends."""
        name, caches = f"node{len(self.nodes)}", (self.cache_count, self.cache_count + 1)
        self.cache_count += 2
        q, k, v = (f"{name}.{part}" for part in "qkv")
        self.nodes.append(helper.make_node("Split", [qkv], [q, k, v], axis=-1, num_outputs=3))
        node = helper.make_node(
            "DecoderMaskedMultiHeadAttention",
            [q, k, v, "", "", *(f"past{i}" for i in caches), "cache_length"],
            [name, *(f"present{i}" for i in caches)],
            domain="com.microsoft",
            num_heads=n_head,
            scale=scale,
            past_present_share_buffer=1,
        )
        self.nodes.append(node)


def _declare_tensors(dtype: int, names: Iterable[str]) -> list[Any]:
    return [helper.make_tensor_value_info(name, dtype, None) for name in names]


def build_graph(trace: Trace) -> bytes:
    builder = _GraphBuilder(trace.weights)
    converters: dict[Any, Callable[..., Any]] = {
        F.embedding: builder.add_embedding,
        F.linear: builder.add_linear,
        F.layer_norm: builder.add_layer_norm,
        F.gelu: builder.add_gelu,
        F.relu: builder.add_relu,
        torch.relu: builder.add_relu,
        ATTENTION: builder.add_attention,
        concat_channels: partial(builder.add_node, "Concat", axis=-1),
        **{function: partial(builder.add_node, name) for function, name in _OPERATORS.items()},
    }
    for node in trace.nodes:
        require(node.function in converters, f"{node.function.__name__} has no ONNX converter")
        converters[node.function](*node.args, **node.kwargs)
        builder.nodes[-1].output[0] = "logits" if node is trace.nodes[-1] else node.output

    caches = range(builder.cache_count)
    inputs = _declare_tensors(TensorProto.INT64, [IDS, POSITIONS])
    inputs += _declare_tensors(TensorProto.INT32, ["cache_length"])
    inputs += _declare_tensors(TensorProto.FLOAT, (f"past{i}" for i in caches))
    outputs = _declare_tensors(TensorProto.FLOAT, ["logits", *(f"present{i}" for i in caches)])
    return helper.make_model(
        helper.make_graph(builder.nodes, "decode", inputs, outputs, builder.constants),
        opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    ).SerializeToString()
