"""A user's arguments -> a validated request. Python, the CLI, HTTP and the page all call these."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from minigpt import settings
from minigpt.errors import InputError, format_value, validate_int
from minigpt.experiments import prompts
from minigpt.experiments.prompts import Prompt
from minigpt.experiments.requests import GenerationRequest, SampleGroup, ScoringRequest
from minigpt.models.info import ModelInfo
from minigpt.settings import KNOBS, PRESETS, SamplingParams

Knobs = Mapping[str, Any]

PRESET_KNOBS = {name: params.to_kwargs() for name, params in PRESETS.items()}
_SWEEP_FILTERS = {"none": PRESET_KNOBS["C"], "top_k": PRESET_KNOBS["E"], "top_p": PRESET_KNOBS["F"]}
_SWEEP_SIZES = ((1, 6), (1, 3), (2, 3), (2, 2))  # stride through the default values, seed count
_SWEEP_GFLOP = 400  # a few seconds on a laptop


def build_request(
    info: ModelInfo,
    prompt: Any,
    groups: Sequence[SampleGroup],
    *,
    chat: Any = True,
    max_new_tokens: Any = None,
    seed: Any = 0,
    runs: Any = 1,
    first_tokens: Any = (),
    truncate: bool = True,
) -> GenerationRequest:
    """Validate the options that all generation shares. `prompt` is text, or already built."""
    if not isinstance(prompt, Prompt):
        prompt = prompts.build_prompt(info, prompt, chat)
    length = info.size.resolve_max_new_tokens(max_new_tokens)
    prompt = prompts.truncate_prompt(info, prompt, length) if truncate else prompt
    seeds = settings.create_seeds(seed, validate_int("runs", runs, 1))
    first_ids = prompts.parse_ids(first_tokens)
    first_ids = settings.validate_first_tokens(first_ids, length, info.size.vocab_size)
    return GenerationRequest(info, prompt, groups, seeds, length, first_ids)


def build_generate_request(
    info: ModelInfo, prompt: Any, knobs: Knobs, **options: Any
) -> GenerationRequest:
    """One completion of the whole prompt."""
    group = SampleGroup({}, SamplingParams.from_dict(knobs))
    return build_request(info, prompt, [group], truncate=False, **options)


def create_preset_groups(presets: Any) -> list[SampleGroup]:
    """A group for each name -> knobs. None stands for A-F."""
    presets = PRESET_KNOBS if presets is None else presets
    names = list(presets) if isinstance(presets, Mapping) else []
    if not (names and all(isinstance(name, str) and name and name.isprintable() for name in names)):
        raise InputError("presets", value=format_value(presets))
    return [SampleGroup({"preset": n}, SamplingParams.from_dict(presets[n])) for n in names]


def build_compare_request(
    info: ModelInfo, prompt: Any, presets: Any = None, runs: Any = 3, **options: Any
) -> GenerationRequest:
    return build_request(info, prompt, create_preset_groups(presets), runs=runs, **options)


def _validate_sweep_values(knob: str, values: Any) -> list[float]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, Iterable) and not isinstance(values, str | Mapping):
        values = [KNOBS[knob].validate(knob, value) for value in values]
    if not (isinstance(values, list) and values):
        raise InputError("sweep_values", value=format_value(values))
    # Each value becomes a cell of a table and of JSON, which hold no larger integers.
    return [validate_int(knob, v, -(2**53), 2**53) if type(v) is int else v for v in values]


def build_sweep_request(
    info: ModelInfo,
    prompt: Any,
    knobs: Knobs,
    knob: Any = None,
    values: Any = None,
    runs: Any = None,
    **options: Any,
) -> GenerationRequest:
    """`knob` takes each of `values`, and the other `knobs` are held.

    Without a `knob`, the temperature is swept under three filters. `values` and `runs` default to
    the largest size that the model's cost allows.
    """
    if SamplingParams.from_dict(knobs) != SamplingParams() and knob is None:
        raise InputError("sweep_held")
    name = "temperature" if knob is None else settings.validate_knob_name(knob)
    filters = [({"filter": label}, held) for label, held in _SWEEP_FILTERS.items()]
    given = None if values is None else _validate_sweep_values(name, values)
    defaults = KNOBS[name].get_sweep_values()
    for stride, seed_count in _SWEEP_SIZES:
        groups = [
            SampleGroup({**labels, name: value}, SamplingParams.from_dict({**held, name: value}))
            for labels, held in (filters if knob is None else [({}, dict(knobs))])
            for value in given or (defaults[::stride] if len(defaults) > 5 else defaults)
        ]
        options["runs"] = seed_count if runs is None else runs
        if (request := build_request(info, prompt, groups, **options)).gflop <= _SWEEP_GFLOP:
            break
    return request


def build_score_request(
    info: ModelInfo, text: Any, prompt: Any, knobs: Knobs, chat: Any = True
) -> ScoringRequest:
    """With no `prompt`, the first token is only read, unless the model has a start token."""
    params = SamplingParams.from_dict(knobs) if knobs else None
    if prompt is None:
        ids, notices = prompts.encode_continuation(info, None, text)
        ids, start = [*info.tokenizer.prefix, *ids], info.tokenizer.first_scored_index
        prompt, ids = Prompt(tuple(ids[:start]), ""), ids[start:]
    else:
        prompt = prompts.build_prompt(info, prompt, chat)
        ids, notices = prompts.encode_continuation(info, prompt, text)
    notices = [*prompt.notices, *notices]
    if not ids:
        raise InputError("score_short", notices=" ".join(n.translate() for n in notices))
    return ScoringRequest(info, prompt, ids, params, notices)


def parse_value(text: str) -> Any:
    """A knob's value from a command or a link. Other text is kept, for validation to reject."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return {"true": True, "false": False}.get(text.strip().lower(), text)


def parse_knobs(text: str) -> dict[str, Any]:
    """Text such as "temperature=1.3,top_k=4" as a dict. A bare name means `name=true`."""
    # PowerShell turns the commas of an unquoted argument into spaces.
    items = re.sub(r"\s*=\s*", "=", text).replace(",", " ").split()
    parts = [item.partition("=") for item in items]
    return {name.replace("-", "_"): parse_value(v) if equals else True for name, equals, v in parts}


def parse_presets(texts: Sequence[str]) -> dict[str, Any]:
    """Each is "name:knobs", or knobs that are their own name, or a letter from A to F."""
    presets = {}
    for text in texts:
        name, _, knobs = text.rpartition(":")
        if (name := name or text) in presets:
            raise InputError("preset_twice", name=format_value(name))
        presets[name] = PRESET_KNOBS[knobs] if knobs in PRESET_KNOBS else parse_knobs(knobs)
    return presets
