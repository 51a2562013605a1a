"""Makes a `forward` that draws random numbers a function of its input alone.

Such a `forward` runs with torch's global generators seeded from the token ids. A seed then fixes
the text, and the probability table and `score` see the logits that generation saw.
"""

import threading
from collections.abc import Callable
from typing import TypeVar
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from minigpt.backends.diagnostics import format_source_line, log_once
from minigpt.module_utils import disable_compilation, get_model_key

Output = TypeVar("Output")
RandomStates = dict[torch.device, Tensor]

_CPU = torch.device("cpu")
_WARNING = (
    "draws random numbers in eval mode{line}, as dropout does without `self.training`. "
    "They are seeded from the input, so that a seed still fixes the text."
)

_generator_lock = threading.RLock()
_is_random = WeakIdKeyDictionary()


def _get_states(device: torch.device) -> RandomStates:
    states = {_CPU: torch.get_rng_state()}
    if device != _CPU:
        states[device] = torch.get_device_module(device).get_rng_state(device)
    return states


def _set_states(states: RandomStates) -> None:
    for device, state in states.items():
        if device == _CPU:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


def _have_advanced(states: RandomStates, device: torch.device) -> bool:
    return not all(map(torch.equal, states.values(), _get_states(device).values()))


def _find_random_call(call: Callable[[], object]) -> Exception | None:
    """`vmap` raises at a random operation. Unlike a generator's state, it sees only this thread."""
    try:
        with disable_compilation():
            torch.vmap(lambda unused: (call(), unused)[1], randomness="error")(torch.zeros(1))
    except Exception as error:
        return error if "random operation" in str(error) else None
    return None


def call_reproducibly(model: nn.Module, idx: Tensor, call: Callable[[], Output]) -> Output:
    """Return `call()`, which runs `model` on `idx`. If it is random, it may be called again."""
    key, device = get_model_key(model), idx.device
    if not _is_random.get(key):
        original = _get_states(device)
        output = call()
        if not (_have_advanced(original, device) and (error := _find_random_call(call))):
            return output
        _set_states(original)
        log_once(model, _WARNING.format(line=format_source_line(error)))

    seed = crc32(idx.cpu().numpy().tobytes())
    with _generator_lock:
        original = _get_states(device)
        seeded = {d: torch.Generator(d).manual_seed(seed).get_state() for d in original}
        _set_states(seeded)
        try:
            return call()
        finally:
            _is_random[key] = _have_advanced(seeded, device)
            _set_states(original)
