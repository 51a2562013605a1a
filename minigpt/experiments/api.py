"""The experiments, as DataFrames: presets side by side, a sweep, and the score of a given text."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from minigpt.errors import InputError, Message
from minigpt.experiments import builders, sweeps, tables
from minigpt.experiments.requests import GenerationRequest
from minigpt.experiments.runner import run_request
from minigpt.experiments.scoring import score_tokens
from minigpt.models.info import LanguageModel, validate_language_model


def _warn_notices(notices: Sequence[Message], stacklevel: int) -> list[str]:
    for notice in notices:
        if notice.key != "notice.empty":
            warnings.warn(notice.translate(), stacklevel=stacklevel)
    return [notice.translate() for notice in notices]


def _run_to_table(lm: LanguageModel, request: GenerationRequest) -> pd.DataFrame:
    notices = _warn_notices(request.prompt.notices, stacklevel=4)
    for _ in run_request(lm, request):
        pass
    table = tables.TextDataFrame(tables.create_table(request.to_records()))
    table.attrs = {"prompt": request.prompt.text, "notices": notices}
    return table


def compare(
    lm: LanguageModel,
    prompt: str,
    max_new_tokens: int = 200,
    seed: int = 0,
    runs: int = 3,
    *,
    presets: Mapping[str, Mapping[str, Any]] | None = None,
    chat: bool = True,
) -> pd.DataFrame:
    """Presets A-F under `runs` seeds each: a row per text, with its metrics.

    `presets`, such as {"mine": {"temperature": 1.3, "top_k": 4}}, replace A-F.
    A chat model gets the prompt as a user's message, unless `chat` is False.
    A long prompt may be truncated so that the new tokens fit the context, with a warning.
    """
    info = validate_language_model(lm).info
    options = {"max_new_tokens": max_new_tokens, "seed": seed, "runs": runs, "chat": chat}
    return _run_to_table(lm, builders.build_compare_request(info, prompt, presets, **options))


def sweep(
    lm: LanguageModel,
    prompt: str,
    max_new_tokens: int | None = None,
    seed: int = 0,
    runs: int | None = None,
    temperatures: Sequence[float] | None = None,
    *,
    knob: str | None = None,
    values: Sequence[float] | None = None,
    chat: bool = True,
    **held: Any,
) -> pd.DataFrame:
    """No filter, top-k 10 and top-p 0.9 at temperatures from 0 to 2: a row per text.

    With `knob`, that one takes each of `values` instead, while the others are `held` or off.
    An argument that is None is scaled to the model's cost.
    """
    if temperatures is not None and (values is not None or knob not in (None, "temperature")):
        raise InputError("sweep_temperatures")
    info = validate_language_model(lm).info
    values = values if temperatures is None else temperatures
    options = {"max_new_tokens": max_new_tokens, "seed": seed, "runs": runs, "chat": chat}
    request = builders.build_sweep_request(info, prompt, held, knob, values, **options)
    table = _run_to_table(lm, request)
    table.attrs["held"] = sweeps.get_held_knobs(request)
    return table


def score(
    lm: LanguageModel, text: str, prompt: str | None = None, *, chat: bool = True, **knobs: Any
) -> pd.DataFrame:
    """A row per predicted token of `text`: its probability, rank and surprise before any knob.

    Without a `prompt`, the first token is only read. With knobs, the column `cut_by` names the
    stage that would have cut a token.
    """
    info = validate_language_model(lm).info
    request = builders.build_score_request(info, text, prompt, knobs, chat)
    notices = _warn_notices(request.notices, stacklevel=3)
    table = tables.create_table(request.to_records(score_tokens(lm, *request.arguments)))
    table.attrs = {"notices": notices}
    return table
