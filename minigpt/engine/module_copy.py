"""Copies a model's modules but not its weights, so that a copy in eval mode follows training."""

import copy
import dis
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from minigpt.backends.adapter import Model
from minigpt.module_utils import FunctionOverrideMode


@lru_cache(maxsize=1024)
def _list_global_names(code: CodeType) -> list[str]:
    """The globals that the code, or a function inside it, reads."""
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return names + [name for constant in inner for name in _list_global_names(constant)]


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)  # a module would register it as a child


class _Rebinder:
    """Replaces modules with their copies in whatever a function refers to.

    `deepcopy` leaves functions as they are. After `old = block.forward; block.forward = lambda x:
    old(x)`, a copy would therefore call the original block, with its dropout.
    """

    def __init__(self, originals: list[nn.Module], copies: list[nn.Module]) -> None:
        # By id. Each entry keeps its key's object alive, so that no other can get the same id.
        pairs = zip([*originals, *copies], 2 * copies, strict=True)
        self._results: dict[int, tuple[Any, Any]] = {id(old): (old, new) for old, new in pairs}

    def rebind_value(self, value: Any) -> Any:
        """`value` itself, unless it leads to an original module."""
        if isinstance(value, str | int | float | Tensor | type | ModuleType | None):
            return value
        if id(value) not in self._results:
            self._results[id(value)] = value, value  # ends a cycle
            self._results[id(value)] = value, self._rebuild_value(value)
        return self._results[id(value)][1]

    def find_changes(self, items: Any) -> dict[Any, Any]:
        """The keys of (key, value) pairs whose value must be replaced, and its replacement."""
        return {key: new for key, old in list(items) if (new := self.rebind_value(old)) is not old}

    def find_attribute_changes(self, value: Any) -> dict[str, Any]:
        """If its class's code reads an original module from the globals, it gets a subclass."""
        changes, owner = self.find_changes(getattr(value, "__dict__", {}).items()), type(value)
        methods = ((name, getattr(owner, name, None)) for name in ("__call__", "forward"))
        if overrides := self.find_changes(m for m in methods if isinstance(m[1], FunctionType)):
            changes["__class__"] = type(owner.__name__, (owner,), overrides)
        return changes

    def _rebuild_value(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._rebuild_function(value)
        if isinstance(value, MethodType):
            parts = value.__func__, value.__self__
            return value if (new := self.rebind_value(parts)) is parts else MethodType(*new)
        if isinstance(value, partial):
            call = value.func, value.args, value.keywords
            new = self.rebind_value(call)
            return value if new is call else partial(new[0], *new[1], **new[2])
        if isinstance(value, CellType):
            with suppress(ValueError):  # an empty cell
                contents = self.rebind_value(value.cell_contents)
                return value if contents is value.cell_contents else CellType(contents)
        if isinstance(value, list | tuple):
            if not (changes := self.find_changes(enumerate(value))):
                return value
            return type(value)(changes.get(index, item) for index, item in enumerate(value))
        if isinstance(value, dict):
            if changes := self.find_changes(value.items()):
                (value := copy.copy(value)).update(changes)
        elif changes := self.find_attribute_changes(value):
            _set_attributes(value := copy.copy(value), changes)
        return value

    def _rebuild_function(self, function: FunctionType) -> FunctionType:
        code, namespace = function.__code__, function.__globals__
        changes = self.find_changes(
            (name, namespace.get(name)) for name in _list_global_names(code)
        )
        parts = function.__defaults__, function.__kwdefaults__, function.__closure__
        if (new := self.rebind_value(parts)) is parts and not changes:
            return function
        namespace = namespace | changes if changes else namespace
        rebound = FunctionType(code, namespace, function.__name__, new[0], new[2])
        rebound.__kwdefaults__, rebound.__dict__ = new[1], function.__dict__
        return rebound


def _is_copyable(value: Any) -> bool:
    """An open file or a lock is not."""
    try:
        if not (callable(value) or isinstance(value, dict | Tensor)):
            copy.copy(value)
    except Exception:
        return False
    return True


def copy_modules(model: Model) -> Model:
    """New modules around the same weights, or `model` itself if it cannot be copied."""
    memo: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    originals = list(model.modules())
    values = (value for module in originals for value in vars(module).values())
    memo |= {id(value): value for value in values if not _is_copyable(value)}
    share_tensors = FunctionOverrideMode({Tensor.__deepcopy__: lambda tensor, memo: tensor})
    with suppress(Exception), share_tensors:  # a nested value may not be copyable either
        model_copy = copy.deepcopy(model, memo)
        copies = list(model_copy.modules())
        rebinder = _Rebinder(originals, copies)
        for module in copies:
            _set_attributes(module, rebinder.find_attribute_changes(module))
        return model_copy
    return model
