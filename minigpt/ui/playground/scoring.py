"""The user's own continuation, scored token by token beside two of the model's."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace

from minigpt.engine import limits
from minigpt.experiments.builders import PRESET_KNOBS, build_compare_request
from minigpt.experiments.prompts import encode_continuation
from minigpt.experiments.requests import ScoringRequest
from minigpt.settings import SamplingParams, get_knobs
from minigpt.ui.context import AppContext, JsonResponse, Payload
from minigpt.ui.render import render

BASELINES = {"greedy": PRESET_KNOBS["A"], "sampled": PRESET_KNOBS["C"]}  # no knob changes them
MAX_INSTANT_GFLOP = 20  # beyond this, a window for each token would delay every keystroke


async def generate_baselines(context: AppContext, payload: Payload) -> JsonResponse:
    request = context.build_request(build_compare_request, payload, BASELINES, runs=1)
    completions = (await context.run_request(request)).completions
    return {name: c.text_ids for name, c in zip(BASELINES, completions, strict=True)}


def _approximate_if_slow(request: ScoringRequest) -> ScoringRequest:
    """Past the context window, move the window by half its size instead of by one token."""
    if not request.overflow_count or request.gflop <= MAX_INSTANT_GFLOP:
        return request
    return replace(request, stride=max(request.info.size.block_size // 2, 1))


async def _render_scores(
    context: AppContext, model: str, requests: Mapping[str, ScoringRequest]
) -> str:
    results = await asyncio.gather(*map(context.run_scoring, requests.values()))
    return render(
        "scoring",
        columns=dict(zip(requests, results, strict=True)),
        estimated=[name for name, request in requests.items() if request.stride > 1],
        model=model,
        request=requests["yours"],  # they share the model and the sampling params
        reference_bits=await context.get_reference_surprise(requests["yours"].info),
    )


async def score_texts(context: AppContext, payload: Payload) -> AsyncGenerator[JsonResponse, None]:
    """Score the user's `text` after the whole prompt, as `score` does, beside the baselines' ids.

    Those follow the prompt that they were generated from. If it is slow, an estimate comes first.
    """
    info, prompt = context.build_prompt(payload)
    params = SamplingParams.from_dict(get_knobs(payload))
    user_ids, notices = encode_continuation(info, prompt, payload.get_text("text"))
    requests = {
        "yours": ScoringRequest(info, prompt, user_ids, params, [*prompt.notices, *notices])
    }
    _, truncated_prompt = context.build_truncated_prompt(payload)
    for name in BASELINES:
        ids = payload.get_int_list(f"{name}_ids", limits.MAX_NEW_TOKENS, info.size.vocab_size - 1)
        requests[name] = ScoringRequest(info, truncated_prompt, ids, params)
    model = context.get_model_name(payload)
    estimates = {name: _approximate_if_slow(request) for name, request in requests.items()}
    if any(request.stride > 1 for request in estimates.values()):
        yield {"html": await _render_scores(context, model, estimates)}
    yield {"html": await _render_scores(context, model, requests), "done": True}
