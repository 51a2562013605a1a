"""Recorded torch calls, which can be replayed on other values without running the model's code."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(eq=False)
class TorchCall:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None

    @property
    def name(self) -> str:
        """The same for every spelling: F.relu, torch.relu and Tensor.relu_ are all "relu"."""
        return getattr(self.function, "__name__", "").strip("_")

    @property
    def is_in_place(self) -> bool:
        has_suffix = getattr(self.function, "__name__", "") == f"{self.name}_"
        return has_suffix or bool(self.kwargs.get("inplace"))

    @property
    def inputs(self) -> list[Tensor]:
        return [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Tensor)]

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> None:
        def apply(value: Any) -> Any:
            return transform(value) if isinstance(value, Tensor) else value

        self.args, self.result = tuple(map(apply, self.args)), apply(self.result)
        self.kwargs = {name: apply(value) for name, value in self.kwargs.items()}


def preserve_tensor(calls: Iterable[TorchCall], tensor: Tensor) -> None:
    """Make `calls` refer to a copy of `tensor`, which is about to be modified in place."""
    copy = tensor.clone()
    for call in calls:
        call.map_tensors(lambda x: copy if x is tensor else x)


def replay_calls(calls: Iterable[TorchCall], source: Tensor, value: Tensor) -> Tensor:
    """The last call's result, if the tensor `source` had been `value`."""
    values = {id(source): value}
    for call in calls:
        copy = TorchCall(call.function, call.args, call.kwargs)
        # Cloned, so that an in-place call modifies neither the model nor the recording.
        copy.map_tensors(lambda x: values.get(id(x), x).clone())
        value = values[id(call.result)] = copy.function(*copy.args, **copy.kwargs)
    return value
