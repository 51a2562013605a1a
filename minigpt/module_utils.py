"""Calling an `nn.Module` without modifying it, also while other threads are calling it."""

import operator
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode

from minigpt.errors import InputError, UnsupportedModelError

_TORCH_ATTRIBUTES = vars(nn.Module()).keys()
_lock = threading.Lock()
_eval_counts: Counter[nn.Module] = Counter()  # running calls, for each module switched to eval mode
_eager_threads: list[int] = []
_compiler_stance = ExitStack()


def get_device(model: nn.Module) -> torch.device:
    tensors = (tensor for getter in (model.parameters, model.buffers) for tensor in getter())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def get_model_key(model: nn.Module) -> object:
    """What identifies a model in a cache: its first weight, which its shallow copies share."""
    return next(model.parameters(), model)


def extract_logits(output: Any) -> Tensor:
    """The logits (B, T, V) in a `forward`'s output: itself, its first item, or its `.logits`."""
    first = output[0] if isinstance(output, tuple | list) and output else output
    logits = getattr(first, "logits", first)
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError("forward", found=found)
    return logits


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Disable dropout and gradients. The last thread to exit restores train mode."""
    switched = []
    with _lock:
        # Children first: the mode of a torch.compile wrapper is its child's, and counts once.
        for module in reversed(list(model.modules())):
            if getattr(module, "training", False) or module in _eval_counts:
                module.training = False
                switched.append(module)
        _eval_counts.update(switched)
    try:
        # Not inference_mode: if the model kept a tensor made in that mode, training would fail.
        with torch.no_grad():
            yield
    finally:
        with _lock:
            for module in switched:
                _eval_counts[module] -= 1
                if not _eval_counts[module]:
                    del _eval_counts[module]
                    module.training = True


@contextmanager
def disable_compilation() -> Iterator[None]:
    """Run compiled code as plain Python. Tracing it would make torch stop compiling it."""
    if "torch._dynamo" not in sys.modules:  # then nothing is compiled, and importing it is slow
        yield
        return
    with _lock:  # the stance is global: the first thread sets it, and the last restores it
        if not _eager_threads:
            _compiler_stance.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _eager_threads.remove(threading.get_ident())
            if not _eager_threads:
                _compiler_stance.close()


class FunctionOverrideMode(TorchFunctionMode):
    """Inside `with`, this thread calls a replacement for each of these torch functions."""

    def __init__(self, replacements: dict[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacements.get(func, func)(*args, **kwargs or {})


def _list_containers(model: nn.Module) -> list[Any]:
    containers: list[Any] = []
    for module in model.modules():
        attributes = (vars(module)[name] for name in vars(module).keys() - _TORCH_ATTRIBUTES)
        containers += [vars(module), module._buffers]
        containers += [value for value in attributes if isinstance(value, dict | list)]
    return containers


def _restore_container(container: Any, saved: Any) -> bool:
    """Return whether it had been modified."""
    items = (container, saved) if isinstance(saved, list) else (container.values(), saved.values())
    if len(container) == len(saved) and all(map(operator.is_, *items)):
        return False
    if isinstance(saved, list):
        container[:] = saved
    else:
        container.update(saved)  # never cleared, because another thread may be reading it
        for added in container.keys() - saved.keys():
            del container[added]
    return True


@contextmanager
def forbid_side_effects(model: nn.Module) -> Iterator[None]:
    """For tracing or vectorizing `forward`: it runs uncompiled, in evaluation mode.

    Raises if it uses `random` or stores anything on a module. A store is undone.
    """
    with evaluation_mode(model), disable_compilation():
        containers = _list_containers(model)
        copies, random_state = [container.copy() for container in containers], random.getstate()
        try:
            yield
        finally:
            modified = list(map(_restore_container, containers, copies))
    if any(modified):
        raise UnsupportedModelError("forward stores something on the model")
    if random.getstate() != random_state:
        raise UnsupportedModelError("forward uses Python's random module")


class ThreadLocalHook:
    """A hook that runs only on the thread that created it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._thread = function, threading.get_ident()

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments) if threading.get_ident() == self._thread else None


def find_hooked_module(model: nn.Module) -> str | None:
    """The name of a module on which the model's owner has registered a forward hook."""

    def has_hooks(*tables: dict) -> bool:
        hooks = (hook for table in tables if table for hook in [*table.values()])
        return not all(isinstance(hook, ThreadLocalHook) for hook in hooks)

    if has_hooks(torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks):
        return "every module"
    for name, module in model.named_modules():
        if has_hooks(module._forward_pre_hooks, module._forward_hooks):
            return name or "the model"
    return None
