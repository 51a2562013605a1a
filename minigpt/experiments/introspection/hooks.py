"""Forward hooks that record or override the inputs and outputs of a model's modules."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.overrides import TorchFunctionMode

from minigpt.experiments.introspection.attention import is_attention
from minigpt.experiments.introspection.dataflow import TorchCall, preserve_tensor
from minigpt.module_utils import ThreadLocalHook, evaluation_mode, extract_logits


@dataclass(eq=False)
class ModuleCall:
    """One call of one module, with everything that it called in turn."""

    module: nn.Module
    # A vector per token, from the inspected one to the last. None for a tensor of another shape.
    input: Tensor | None
    output: Tensor | None = None
    children: list["ModuleCall"] = field(default_factory=list)
    function_names: set[str] = field(default_factory=set)
    has_attention: bool = False
    torch_calls: list[TorchCall] = field(default_factory=list)  # only in the selected block

    def list_descendants(self) -> list["ModuleCall"]:
        return [call for child in self.children for call in (child, *child.list_descendants())]


def get_token_vectors(tensor: Tensor, T: int) -> Tensor | None:
    """(1, T, C), time-first (T, 1, C) or flattened (T, C) -> (T, C). None for other shapes."""
    return tensor.reshape(T, -1) if tensor.shape[:-1] in ((1, T), (T, 1), (T,)) else None


class _Recorder(TorchFunctionMode):
    """Only the selected block's torch calls are kept, since they hold all intermediate tensors."""

    def __init__(self, selected_block: nn.Module | None, T: int, position: int) -> None:
        super().__init__()
        self.selected_block, self.T, self.position = selected_block, T, position
        self.outermost_calls: list[ModuleCall] = []
        self._stack: list[ModuleCall] = []
        self._torch_calls: list[TorchCall] = []
        self._is_paused = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused:
            return func(*args, **kwargs or {})
        call = TorchCall(func, args, kwargs or {})
        if self._torch_calls and call.is_in_place and call.inputs:
            preserve_tensor([*self._torch_calls, call], call.inputs[0])
        call.result = func(*args, **kwargs or {})
        has_attention = is_attention(call, self.T)
        if not (self._stack and (has_attention or isinstance(call.result, Tensor))):
            return call.result
        for module_call in self._stack:
            module_call.function_names.add(call.name)
            module_call.has_attention |= has_attention
        if self._stack[0].module is self.selected_block:
            for calls in (self._torch_calls, *(c.torch_calls for c in self._stack)):
                calls.append(call)
        return call.result

    def _copy_vectors(self, values: Any) -> Tensor | None:
        """From the first tensor in `values`, which the model may later modify in place."""
        values = values if isinstance(values, tuple | list) else [values]
        tensor = next((value for value in values if isinstance(value, Tensor)), None)
        self._is_paused = True
        vectors = None if tensor is None else get_token_vectors(tensor, self.T)
        vectors = None if vectors is None else vectors[self.position :].clone()
        self._is_paused = False
        return vectors

    def enter_module(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        call = ModuleCall(module, self._copy_vectors([*args, *kwargs.values()]))
        (self._stack[-1].children if self._stack else self.outermost_calls).append(call)
        self._stack.append(call)

    def exit_module(self, module: nn.Module, args: Any, output: Any) -> None:
        self._stack.pop().output = self._copy_vectors(output)


def record_blocks(
    model: nn.Module,
    idx: Tensor,
    blocks: Sequence[nn.Module],
    selected_block: nn.Module | None,
    position: int,
) -> tuple[Tensor, list[ModuleCall]]:
    """The logits of `model(idx)`, and the calls that it made to `blocks`, in order."""
    recorder = _Recorder(selected_block, idx.size(1), position)
    pre_hook, post_hook = map(ThreadLocalHook, (recorder.enter_module, recorder.exit_module))
    with ExitStack() as hooks, evaluation_mode(model):
        for module in {module for block in blocks for module in block.modules()}:
            if not isinstance(module, ScriptModule):  # which does not support hooks
                hooks.enter_context(module.register_forward_pre_hook(pre_hook, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(post_hook, always_call=True))
        with recorder:
            logits = extract_logits(model(idx))
    return logits, [call for call in recorder.outermost_calls if call.module in blocks]


@contextmanager
def override_output(module: nn.Module, vectors: Tensor) -> Iterator[None]:
    """On this thread, `module` returns vectors[i] at every position of batch row i."""

    def replace_output(module: nn.Module, args: Any, output: Any) -> Any:
        is_sequence = isinstance(output, tuple | list)
        original = output[0] if is_sequence else output
        is_batch_first = original.ndim == 3 and len(original) == len(vectors)
        replacement = (vectors[:, None] if is_batch_first else vectors).expand_as(original).clone()
        return (replacement, *output[1:]) if is_sequence else replacement

    with module.register_forward_hook(ThreadLocalHook(replace_output)):
        yield
