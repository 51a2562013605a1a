"""The HTTP endpoints. They use the same request builders, limits and engine as the page."""

from collections.abc import Awaitable, Callable
from inspect import Parameter, Signature
from typing import Any

import gradio as gr

from minigpt.errors import InputError
from minigpt.experiments import builders, sweeps
from minigpt.experiments.prompts import Prompt
from minigpt.experiments.requests import GenerationRequest
from minigpt.settings import KNOBS, SamplingParams, get_knobs
from minigpt.ui.context import AppContext, Payload
from minigpt.ui.server.gradio_internals import decode_nested_arguments

_ARGUMENTS: dict[str, tuple[Any, Any]] = {  # name -> type, default
    "prompt": (str, Parameter.empty),
    "model": (str | None, None),
    "seed": (int, 0),
    "max_new_tokens": (int | None, None),
    "runs": (int | None, None),
    "first_tokens": (str, ""),
    "chat": (bool, True),
    "text": (str | None, None),
    "presets": (dict | None, None),
    "knob": (str | None, None),
    "values": (list | None, None),
    **{name: (type(knob.off), knob.off) for name, knob in KNOBS.items()},
}
# Clients may pass arguments by position, so these keep their positions. Other knobs follow them.
_FIRST_KNOBS = ("temperature", "top_k", "top_p", "greedy")
_LATER_KNOBS = ("min_p", "repetition_penalty", "temperature_last", *KNOBS)


def _describe_prompt(prompt: Prompt) -> dict[str, Any]:
    return {"prompt": prompt.text, "notices": [notice.translate() for notice in prompt.notices]}


async def _run_to_records(context: AppContext, request: GenerationRequest) -> list[dict[str, Any]]:
    await context.run_request(request)
    return [record | _describe_prompt(request.prompt) for record in request.to_records()]


async def generate(context: AppContext, payload: Payload) -> dict:
    """Continue a prompt. Returns the new text, its ids and its metrics."""
    request = context.build_request(builders.build_generate_request, payload, get_knobs(payload))
    (record,) = await _run_to_records(context, request)
    return record | {"ids": request.completions[0].ids}


async def compare(context: AppContext, payload: Payload) -> list:
    """Generate and rate presets A-F, or your own. Returns a record per preset and seed."""
    request = context.build_request(builders.build_compare_request, payload, payload.get("presets"))
    return await _run_to_records(context, request)


async def sweep(context: AppContext, payload: Payload) -> list:
    """Sweep the temperature under three filters, or any `knob` with the others held."""
    arguments = get_knobs(payload), payload.get("knob"), payload.get("values")
    request = context.build_request(builders.build_sweep_request, payload, *arguments)
    held = {"held": sweeps.get_held_knobs(request)}
    return [record | held for record in await _run_to_records(context, request)]


async def score(context: AppContext, payload: Payload) -> dict:
    """How likely the model finds each token of `text` after the prompt, or else of the prompt."""
    info, prompt = context.admit_payload(payload), payload["prompt"]
    text, prompt = (payload["text"], prompt) if "text" in payload else (prompt, None)
    request = builders.build_score_request(info, text, prompt, get_knobs(payload), payload["chat"])
    notices = [notice.translate() for notice in request.notices]
    return await context.run_scoring(request) | {"prompt": request.prompt.text, "notices": notices}


async def next_token(context: AppContext, payload: Payload) -> dict:
    """The likeliest next tokens, with their probabilities after each stage."""
    info, prompt = context.build_prompt(payload)
    params = SamplingParams.from_dict(get_knobs(payload))
    table = await context.run_forward("explain_token", info, prompt.ids, params)
    del table["gaps"], table["likeliest"]  # only the page's drawing needs them
    return table | _describe_prompt(prompt)


def _add_endpoint(context: AppContext, handler: Callable[..., Awaitable[Any]], *names: str) -> None:
    """Gradio reads an endpoint's arguments from a function's signature, so we build one."""
    declared = {name: _ARGUMENTS[name] for name in ("prompt", "model", *names)}
    defaults = {n: d for n, (_, d) in declared.items() if d is not None} | {"prompt": ""}

    async def endpoint(*values: Any) -> Any:
        given = {n: value for n, value in zip(declared, values, strict=True) if value is not None}
        try:
            return await handler(context, Payload(defaults | decode_nested_arguments(given)))
        except InputError as error:
            raise gr.Error(str(error), print_exception=False) from None

    kind = Parameter.POSITIONAL_OR_KEYWORD
    parameters = [Parameter(name, kind, default=default) for name, (_, default) in declared.items()]
    returned = handler.__annotations__["return"]
    endpoint.__signature__ = Signature(parameters, return_annotation=returned)  # type: ignore[attr-defined]
    endpoint.__annotations__ = {name: hint for name, (hint, _) in declared.items()}
    gr.api(endpoint, api_name=handler.__name__, api_description=handler.__doc__)


def add_endpoints(context: AppContext) -> None:
    seed_and_length = "seed", "max_new_tokens"
    generate_arguments = *_FIRST_KNOBS, *seed_and_length, *_LATER_KNOBS, "first_tokens", "chat"
    _add_endpoint(context, generate, *generate_arguments)
    _add_endpoint(context, compare, *seed_and_length, "runs", "chat", "presets")
    _add_endpoint(context, next_token, *_FIRST_KNOBS, *_LATER_KNOBS, "chat")
    _add_endpoint(context, sweep, *seed_and_length, "runs", "chat", "knob", "values", *KNOBS)
    _add_endpoint(context, score, "text", "chat", *KNOBS)
