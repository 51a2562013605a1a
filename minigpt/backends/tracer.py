"""Traces a model's `forward` into a list of torch calls.

We run `forward` on a tiny example input and record each call. The trace is valid only if it holds
for every input, and if no position depends on a later one, so that it can be cached. Therefore:

- Every call must be position-wise or causal attention; see also attention_patterns.py.
- `forward` must not read a tensor's values: `if x.sum() > 0` is an unsupported call.
- `forward` must not compute with B or T. It gets them as `SymbolicDim` objects.
- Every other tensor must be a parameter or buffer of the model, or a scalar.
- `forward` must have no side effects on the model, and the model must hold no TorchScript.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.jit import ScriptModule
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from minigpt.backends import attention_patterns as patterns
from minigpt.backends import require
from minigpt.backends.adapter import Model
from minigpt.backends.attention_patterns import DIM_AS_NUMBER, AttentionScores, SymbolicDim
from minigpt.backends.diagnostics import format_source_line
from minigpt.errors import UnsupportedModelError, format_exception
from minigpt.module_utils import extract_logits, forbid_side_effects, get_device

_ARITHMETIC = {Tensor.add, Tensor.sub, Tensor.mul, Tensor.div}
_LAYERS = {F.embedding, F.linear, F.layer_norm, F.rms_norm}
_LAYERS |= {F.gelu, F.relu, F.leaky_relu, F.silu, torch.relu, torch.tanh, torch.sigmoid}
_POWERS = {torch.pow, Tensor.pow, Tensor.__pow__, torch.sqrt, Tensor.sqrt, torch.rsqrt}
_REDUCTIONS = {Tensor.mean, Tensor.var, Tensor.std, torch.mean, torch.var, torch.std}
_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.transpose, Tensor.permute}
_RESHAPES |= {Tensor.contiguous, Tensor.unflatten, Tensor.mT.__get__}  # type: ignore[attr-defined]
_ALL = slice(None)
_LAST_POSITION = [(_ALL, last, *rest) for last in ([-1], slice(-1, None)) for rest in ((), [_ALL])]
_SPLITS = {Tensor.unbind, Tensor.split, Tensor.chunk}
_METADATA = {Tensor.device.__get__, Tensor.dtype.__get__, Tensor.ndim.__get__, Tensor.dim}  # type: ignore[attr-defined]
_METADATA |= {Tensor.is_nested.__get__, torch.is_floating_point}  # type: ignore[attr-defined]
_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]
ATTENTION = F.scaled_dot_product_attention
_MULTI_HEAD = signature(F.multi_head_attention_forward)  # what nn.MultiheadAttention calls
_MULTI_HEAD_EXTRAS = ("bias_k", "bias_v", "key_padding_mask", "static_k", "static_v")
_UNKNOWN_OP = "the tracer does not support this operation"


def concat_channels(*tensors: Tensor) -> Tensor:
    return torch.cat(tensors, dim=-1)


def split_heads(qkv: Tensor, n_head: int) -> tuple[Tensor, ...]:
    """(B, T, 3C) -> queries, keys and values, each (B, H, T, C/H)."""
    return qkv.view(*qkv.shape[:2], 3, n_head, -1).permute(2, 0, 3, 1, 4).unbind()


class ValueRef(str):
    """Names a tensor: the ids, the positions, a weight, or a node's output."""


IDS, POSITIONS = ValueRef("ids"), ValueRef("positions")


class Node(NamedTuple):
    """`output = function(*args, **kwargs)`. ATTENTION takes q, k and v as one (B, T, 3C)."""

    output: ValueRef
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Trace:
    nodes: list[Node] = field(default_factory=list)  # the last one outputs the logits
    weights: dict[ValueRef, Tensor] = field(default_factory=dict)  # the model's own, not copies
    cache_bytes_per_token: int = 0


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    strides = a.squeeze().stride(), b.squeeze().stride()  # a dimension of size 1 has any stride
    return (a.data_ptr(), a.shape, strides[0]) == (b.data_ptr(), b.shape, strides[1])


def _substitute_example(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_substitute_example(item) for item in value]
    return value.example_value if isinstance(value, SymbolicDim) else value


def _skip_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Tracing reads no values, and on GPT-2 the products would cost a whole decode step."""
    return input.new_zeros(*input.shape[:-1], weight.size(0))


class _Tracer(TorchFunctionMode):
    """Inside `with`, every torch call on this thread goes through `__torch_function__`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.trace, self._device_type = Trace(), get_device(model).type
        self.failure: tuple[Any, Exception] | None = None  # the first function that raised
        modules = list(model.modules())
        require(not any(isinstance(m, ScriptModule) for m in modules), "it holds TorchScript")
        self._weights = {id(t) for m in modules for t in (m._parameters | m._buffers).values()}
        self.B = SymbolicDim(2, minimum=1, maximum=torch.inf)
        self.T = SymbolicDim(3, getattr(model, "min_length", 1), model.block_size)
        self.matcher = patterns.AttentionPatternMatcher(self.T, model.block_size)
        self._has_sliced_last_position = False
        self._scalars: dict[int, Tensor] = {}  # such as torch.tensor(2 / pi), by id
        self._outputs: dict[ValueRef, Tensor] = {}  # each (B, T, ...), or (T, ...) for positions
        self._views: dict[int, tuple[Tensor, ValueRef]] = {}  # each output and its views, by id

    def track_output(self, ref: ValueRef, tensor: Tensor) -> Tensor:
        self._outputs[ref], self._views[id(tensor)] = tensor, (tensor, ref)
        return tensor

    def _get_base(self, view: Tensor) -> Tensor:
        require(id(view) in self._views, "an attention input is not an activation")
        return self._outputs[self._views[id(view)][1]]

    def convert_argument(self, value: Any) -> Any:
        """An argument as a `Node` holds it. A reshaped output must have its first shape again."""
        if id(value) in self._views:
            base = self._get_base(value)
            require(value is base or _is_same_view(value, base), "its input is not (B, T, C)")
            return self._views[id(value)][1]
        if isinstance(value, Tensor):
            is_constant = id(value) in self._weights or id(value) in self._scalars
            require(is_constant, "an input is not an activation, a whole weight or a scalar")
            require(value.layout is torch.strided, "a weight is sparse")
            ref = ValueRef(f"weight{len(self.trace.weights)}")
            self.trace.weights[ref] = value
            return ref
        require(not isinstance(value, SymbolicDim), DIM_AS_NUMBER)
        return value

    def _add_node(self, function: Any, args: Sequence, kwargs: dict, evaluate: Any) -> Tensor:
        require(not torch.is_autocast_enabled(self._device_type), "autocast is enabled")
        ref = ValueRef(f"value{len(self.trace.nodes)}")
        keywords = {key: self.convert_argument(value) for key, value in kwargs.items()}
        self.trace.nodes.append(Node(ref, function, (*map(self.convert_argument, args),), keywords))
        return self.track_output(ref, evaluate(*args, **kwargs))

    def _get_shape(self, x: Tensor) -> tuple[Any, ...]:
        """The shape with B and T symbolic. A view's strides tell which dimensions they are."""
        if id(x) not in self._views:
            require(not self.matcher.is_tracked(x), "it reads the shape of a mask or of scores")
            return x.shape
        base = self._get_base(x)
        symbols = (self.B, self.T) if base.size(0) == self.B.example_value else (self.T,)
        dims = dict(zip(zip(base.shape, base.stride(), strict=True), symbols, strict=False))
        shape = tuple(dims.pop(dim, dim[0]) for dim in zip(x.shape, x.stride(), strict=True))
        require(not dims, "it merges or splits the batch or the sequence dimension")
        return shape

    def _trace_reshape(self, function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A reshape needs no node: only attention reads its result, and checks the layout."""
        output = function(x, *_substitute_example(args), **kwargs)
        require(function not in _SPLITS or len(output) > 1, "the split may depend on T")
        for view in output if function in _SPLITS else [output]:
            is_view = view.dtype == x.dtype and view.untyped_storage() is x.untyped_storage()
            require(is_view, "the reshape copies its input")
            self._views[id(view)] = view, self._views[id(x)][1]
            self._get_shape(view)
        return output

    def _trace_scalar(self, function: Any, *args: Any, **kwargs: Any) -> Tensor:
        are_scalars = all(type(arg) in (int, float) or id(arg) in self._scalars for arg in args)
        require(are_scalars and kwargs.keys() <= {"dtype", "device"}, "it is not a constant scalar")
        scalar = function(*args, **kwargs)
        self._scalars[id(scalar)] = scalar
        return scalar

    def _is_channel_reduction(self, x: Tensor, *args: Any, dim: Any = None, **options: Any) -> bool:
        """Whether a mean or a variance is position-wise, as in a hand-written LayerNorm."""
        shape = self._get_shape(x)
        over_channels = (args or (dim,)) in [(-1,), (2,)] and options.get("keepdim", False)
        return len(shape) == 3 and shape[0] is self.B and shape[1] is self.T and over_channels

    def _trace_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,  # with fewer key heads than query heads, the layout check fails
    ) -> Tensor:
        if attn_mask is not None:
            self.matcher.require_causal(attn_mask, true_is_masked=False)
        require(is_causal == (attn_mask is None), patterns.NOT_CAUSAL)
        require(dropout_p == 0, "dropout is active")
        require(not self._has_sliced_last_position, "its input is only the last position")
        (B, *heads, T, D), views = query.shape, (query, key, value)
        (H,) = heads or [1]  # a single head may have no dimension of its own
        bases = list(map(self._get_base, views))
        layout = "q, k and v are not split into equal heads"
        if all(base.shape == (B, T, H * D) for base in bases):
            expected = [base.view(B, T, H, D).transpose(1, 2) for base in bases]
            qkv = self._trace_concat(bases, -1)
        else:
            require(bases[0].shape == (B, T, 3 * H * D), layout)
            expected = list(split_heads(qkv := bases[0], H))
        expected = expected if heads else [tensor[:, 0] for tensor in expected]
        require(all(map(_is_same_view, views, expected)), layout)
        self.trace.cache_bytes_per_token += 2 * H * D * qkv.element_size()
        options = {"n_head": H, "scale": D**-0.5 if scale is None else float(scale)}
        y = self._add_node(ATTENTION, [qkv], options, lambda *_, **__: qkv.new_zeros(B, T, H * D))
        return self._trace_reshape(lambda y: y.view(B, T, H, D).transpose(1, 2), y) if heads else y

    def _trace_concat(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        are_activations = all(id(x) in self._views and x.ndim == 3 for x in tensors)
        require(dim in (-1, 2) and are_activations, "it does not join (B, T, C) tensors along C")
        return self._add_node(concat_channels, tensors, {}, concat_channels)

    def _trace_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Queries times keys, or the attention weights times values."""
        require(not torch.is_autocast_enabled(self._device_type), "autocast is enabled")
        scores = self.matcher.get_scores(a)
        require(id(b) in self._views and (scores or id(a) in self._views), "it is not attention")
        if not scores:
            return self.matcher.create_placeholder(AttentionScores(a, b))
        require(scores.is_normalized, "the attention scores have no softmax")
        k = self._trace_reshape(Tensor.transpose, scores.k_transposed, -1, -2)
        return self._trace_attention(scores.q, k, b, is_causal=True, scale=scores.scale)

    def _trace_multi_head(self, args: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Its tensors are (T, B, C). The attention weights that it also returns are unusable."""
        require(args["query"] is args["key"] is args["value"], "it is not self-attention")
        has_extras = any(args.get(name) is not None for name in _MULTI_HEAD_EXTRAS)
        require(not has_extras and not args["add_zero_attn"], "it has extra or padded keys")
        require(not (args["training"] and args["dropout_p"]), "dropout is active")
        self.matcher.require_causal(args.get("attn_mask"), true_is_masked=True)
        x = self._trace_reshape(Tensor.transpose, args["query"], 0, 1)
        qkv = self._dispatch(F.linear, (x, args["in_proj_weight"], args["in_proj_bias"]), {})
        views = split_heads(qkv, args["num_heads"])
        q, k, v = (self._trace_reshape(lambda _, view=view: view, qkv) for view in views)
        y = self._get_base(self._trace_attention(q, k, v, is_causal=True))
        y = self._dispatch(F.linear, (y, args["out_proj_weight"], args["out_proj_bias"]), {})
        weights = self.matcher.create_placeholder(AttentionScores(q, k, is_usable=False))
        return self._trace_reshape(Tensor.transpose, y, 0, 1), weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._dispatch(func, args, kwargs or {})
        except Exception as error:
            self.failure = self.failure or (func, error)  # `forward` may catch the exception
            raise

    def _dispatch(self, func: Any, args: Sequence, kwargs: dict) -> Any:
        if func in _METADATA:
            return func(*args)
        if func == _SHAPE or func is Tensor.size:
            shape, dim = self._get_shape(args[0]), (*args[1:], *kwargs.values())
            return shape[dim[0]] if dim else shape
        if func is torch.arange:
            *start, end = args
            require(kwargs.keys() <= {"device", "dtype"}, _UNKNOWN_OP)
            is_long = kwargs.get("dtype") in (None, torch.long)
            require(start in ([], [0]) and end is self.T and is_long, "it is not integers 0 to T")
            return self.track_output(POSITIONS, func(self.T.example_value, **kwargs))
        if func is F.dropout:
            require(not kwargs["training"] or kwargs["p"] == 0, "dropout is active")
            return args[0]
        if func is ATTENTION:
            return self._trace_attention(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            return self._trace_multi_head(_MULTI_HEAD.bind(*args, **kwargs).arguments)
        if func in patterns.MATMULS:
            return self._trace_matmul(*args, **kwargs)
        if func is torch.cat:
            return self._trace_concat(*args, **kwargs)
        if args and self.matcher.get_scores(args[0]):
            operands = (arg.item() if id(arg) in self._scalars else arg for arg in args)
            return self.matcher.apply_score_op(func, *operands, **kwargs)
        if func is torch.tensor or (func in _POWERS and id(args[0]) in self._scalars):
            return self._trace_scalar(func, *args, **kwargs)

        is_activation = [id(value) in self._views for value in (*args, *kwargs.values())]
        if not any(is_activation):
            return self.matcher.apply_mask_op(func, args, kwargs)
        if func in _ARITHMETIC:
            return self._add_node(func, args, kwargs, func)
        require(is_activation[0] and not any(is_activation[1:]), _UNKNOWN_OP)
        if func is Tensor.__getitem__:  # nanoGPT keeps the last position, as the interpreter does
            is_last = args[1] in _LAST_POSITION and self._get_shape(args[0])[1] is self.T
            require(is_last, "only x[:, -1:] is supported")
            self._has_sliced_last_position = True
            return args[0]
        if func is Tensor.unsqueeze:  # positions broadcast over B with or without this dimension
            require(args[1:] == (0,) and self.convert_argument(args[0]) == POSITIONS, _UNKNOWN_OP)
            return args[0]
        if func in _RESHAPES or func in _SPLITS:
            return self._trace_reshape(func, *args, **kwargs)
        if func in _REDUCTIONS:
            require(self._is_channel_reduction(*args, **kwargs), "it is not over C with keepdim")
        else:
            require(func in _LAYERS or func in _POWERS, _UNKNOWN_OP)
            require(kwargs.get("max_norm") is None, "max_norm modifies the weights")
        return self._add_node(func, args, kwargs, _skip_linear if func is F.linear else func)


def _describe_failure(function: Any, error: Exception) -> str:
    """The operation, the reason, and the innermost line of the model's own source."""
    if isinstance(error, UnsupportedModelError):
        reason = str(error)
    elif re.match(r"(ones|zeros)\(\) (takes 1|received an invalid)", str(error)):  # a `SymbolicDim`
        reason = "the tracer needs the size as a tuple, as in torch.ones((T, T))"
    elif isinstance(error, TypeError) and SymbolicDim.__name__ in str(error):
        reason = DIM_AS_NUMBER
    else:
        reason = f"tracing raised {format_exception(error)}"
    if function:  # the getter of a property such as `x.shape` is named after that property
        named = function.__self__ if function.__name__ == "__get__" else function
        reason = f"{getattr(named, '__name__', 'a tensor property')}: {reason}"
    return reason + format_source_line(error)


def trace_model(model: Model) -> Trace:
    """The calls that `model(idx)` makes right now. Raises UnsupportedModelError with the cause."""
    tracer = _Tracer(model)
    shape = tracer.B.example_value, tracer.T.example_value
    idx = tracer.track_output(IDS, torch.zeros(shape, dtype=torch.long, device=get_device(model)))
    try:
        with forbid_side_effects(model), tracer:
            output = model(idx)
        if tracer.failure:
            raise tracer.failure[1]
        logits = extract_logits(output)
        del output  # it may hold attention weights
        tracer.matcher.release_placeholders()
        is_last = tracer.convert_argument(logits) == tracer.trace.nodes[-1].output
        require(logits.shape[:2] == idx.shape and is_last, "the logits are not the last value")
    except Exception as error:  # a bug in the model is raised again when it runs eagerly
        function, cause = tracer.failure or (None, error)
        raise UnsupportedModelError(_describe_failure(function, cause)) from cause
    return tracer.trace
