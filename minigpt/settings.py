"""Configuration: a model's shape, the sampling knobs, seeds and the six presets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from itertools import takewhile
from typing import Any, NamedTuple

from minigpt import errors
from minigpt.errors import InputError, format_value, validate_int

MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class GPTConfig:
    """The arguments of `GPT` that decide what its weights mean."""

    vocab_size: int
    block_size: int
    d_model: int
    n_head: int
    n_layer: int
    gelu: str = "exact"

    def __post_init__(self) -> None:
        for name in ("vocab_size", "block_size", "d_model", "n_head", "n_layer"):
            validate_int(name, getattr(self, name), low=1)
        if self.d_model % self.n_head:
            raise InputError("heads", d_model=self.d_model, n_head=self.n_head)
        errors.validate_choice("gelu", self.gelu, ("exact", "tanh"))


class Slider(NamedTuple):
    minimum: float
    maximum: float
    step: float


@dataclass(frozen=True)
class Knob:
    off: float  # the value that changes nothing. Its type (bool, int or float) is the knob's
    allowed: tuple[float, float] = (0, math.inf)
    slider: Slider | None = None  # on the page; a bool gets a checkbox
    basic: bool = False  # always visible on the page; the others are under "More"
    sweep: tuple[float, ...] = ()  # the values that a sweep tries, if not evenly spaced
    skips_prompt: bool = False  # its filter's history has only the generated tokens

    def __post_init__(self) -> None:
        if not (self.slider or isinstance(self.off, bool)):
            raise TypeError("A numeric knob needs a slider.")

    def get_sweep_values(self) -> tuple[float, ...]:
        if not self.slider:
            return False, True
        low, high, _ = self.slider
        evenly_spaced = (type(self.off)(round(low + (high - low) * i / 8, 4)) for i in range(9))
        return self.sweep or tuple(dict.fromkeys(evenly_spaced))

    def validate(self, name: str, value: Any) -> float:
        if isinstance(self.off, bool):
            return errors.validate_bool(name, value)
        validator = validate_int if isinstance(self.off, int) else errors.validate_float
        return validator(name, value, *self.allowed)


def knob(off: float, **options: Any) -> Any:
    return field(default=off, metadata={"knob": Knob(off, **options)})


_FACTORS = (0.8, 0.9, 1.0, 1.1, 1.2, 1.3, 1.5, 2.0, 3.0)
_FREQUENCIES = (-0.05, -0.02, 0.0, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_TOP_K = (1, 2, 3, 5, 10, 20, 50, 100, 0)
_TOP_P = (0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0)
_MIN_P = (0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1.0)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The knobs, in the order that they apply. The page, links, CLI and HTTP are made from them.

    A new knob needs a line here, a filter in sampling.py and its labels in assets/text/.
    """

    repetition_penalty: float = knob(
        1.0, allowed=(0.01, 100), slider=Slider(0.5, 3, 0.05), sweep=_FACTORS
    )
    frequency_penalty: float = knob(
        0.0, allowed=(-2, 2), slider=Slider(-2, 2, 0.01), sweep=_FREQUENCIES, skips_prompt=True
    )
    presence_penalty: float = knob(
        0.0, allowed=(-2, 2), slider=Slider(-2, 2, 0.05), skips_prompt=True
    )
    greedy: bool = knob(False, basic=True)  # skips all the knobs below it
    temperature: float = knob(1.0, slider=Slider(0, 2, 0.05), basic=True)  # 0 is greedy
    top_k: int = knob(0, slider=Slider(0, 100, 1), basic=True, sweep=_TOP_K)
    top_p: float = knob(1.0, allowed=(0, 1), slider=Slider(0, 1, 0.01), basic=True, sweep=_TOP_P)
    min_p: float = knob(0.0, allowed=(0, 1), slider=Slider(0, 1, 0.01), sweep=_MIN_P)
    temperature_last: bool = knob(False)  # moves the temperature down to here

    def __post_init__(self) -> None:
        for name, declared in KNOBS.items():
            object.__setattr__(self, name, declared.validate(name, getattr(self, name)))

    @classmethod
    def from_dict(cls, knobs: Any) -> "SamplingParams":
        """Parse a user's knobs. One that is absent or None is off; an unknown name is an error."""
        if not isinstance(knobs, Mapping):
            raise InputError("presets", value=format_value(knobs))
        knobs = {validate_knob_name(name): value for name, value in knobs.items()}
        return cls(**{name: value for name, value in knobs.items() if value is not None})

    @property
    def is_greedy(self) -> bool:
        return self.greedy or self.temperature == 0

    def get_all_stages(self) -> dict[str, float]:
        """The filters in the order that they run, each with its value."""
        if self.is_greedy:
            return {name: getattr(self, name) for name in PENALTIES} | {"greedy": True}
        stages = {name: getattr(self, name) for name in KNOBS if name != "greedy"}
        if self.temperature_last:
            stages["temperature_last"] = stages.pop("temperature")
        else:
            del stages["temperature_last"]
        return stages

    def get_active_stages(self) -> dict[str, float]:
        """The stages whose knob is not off."""
        stages = self.get_all_stages().items()
        return {name: value for name, value in stages if value != get_stage_knob(name).off}

    def get_active_penalties(self) -> list[str]:
        return [name for name in self.get_active_stages() if name in PENALTIES]

    def to_kwargs(self) -> dict[str, Any]:
        """The fewest keyword arguments that give this behavior."""
        kwargs: dict[str, Any] = self.get_active_stages()
        if "temperature_last" in kwargs:
            kwargs |= {"temperature": self.temperature, "temperature_last": True}
        return kwargs


KNOBS: dict[str, Knob] = {f.name: f.metadata["knob"] for f in fields(SamplingParams)}
# The knobs above `greedy`. They read the tokens so far, and can change which token is best.
PENALTIES = tuple(takewhile(lambda name: name != "greedy", KNOBS))


def get_knobs(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The knobs among a function's or a request's arguments."""
    return {name: arguments[name] for name in KNOBS if name in arguments}


def validate_knob_name(name: Any) -> str:
    if not (isinstance(name, str) and name in KNOBS):
        raise InputError("knob_unknown", name=format_value(name), choices=", ".join(KNOBS))
    return name


def get_stage_knob(stage: str) -> Knob:
    """The knob whose value a stage uses."""
    return KNOBS["temperature" if stage == "temperature_last" else stage]


@dataclass(frozen=True)
class SequenceSpec:
    """How to sample one sequence. A seed of None draws from torch's global generator."""

    params: SamplingParams
    seed: int | None


def create_seeds(seed: Any, count: int) -> list[int]:
    """seed, seed + 1, ... torch keeps only 32 bits of a seed, so they wrap as it would."""
    first = validate_int("seed", seed, 0, MAX_SEED)
    return [(first + i) % (MAX_SEED + 1) for i in range(count)]


def validate_first_tokens(tokens: Any, max_new_tokens: int, vocab_size: float) -> list[int]:
    """The ids that a completion must begin with, from a list or a tensor."""
    ids = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(ids, list | tuple):
        raise InputError("not_ids", name="first_tokens", value=format_value(tokens))
    if len(ids) > max_new_tokens:
        raise InputError("first_tokens_long", given=len(ids), length=max_new_tokens)
    return [validate_int("token id", token, 0, vocab_size - 1) for token in ids]


PRESETS = {
    "A": SamplingParams(greedy=True),
    "B": SamplingParams(temperature=0.5),
    "C": SamplingParams(temperature=1.0),
    "D": SamplingParams(temperature=1.5),
    "E": SamplingParams(top_k=10),
    "F": SamplingParams(top_p=0.9),
}
