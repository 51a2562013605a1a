"""The Playground's completions: the six presets, the user's own or a branch, and their ratings."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from itertools import groupby
from operator import itemgetter
from typing import Any

from minigpt.errors import Message, validate_int
from minigpt.experiments import snippets, tables
from minigpt.experiments.builders import build_compare_request
from minigpt.experiments.completions import Completion
from minigpt.experiments.detokenizer import IncrementalDetokenizer
from minigpt.experiments.prompts import Prompt
from minigpt.experiments.requests import GenerationRequest
from minigpt.models.info import ModelInfo
from minigpt.settings import get_knobs
from minigpt.tokenizer import count_common_prefix
from minigpt.ui.context import AppContext, JsonResponse, Payload
from minigpt.ui.model_registry import get_public_source
from minigpt.ui.render import get_token_classes, render, render_macro

SEED_COUNT = 3
LIVE_GFLOP = 2  # a completion this cheap is regenerated while a knob is still being dragged


def _split_prompt(info: ModelInfo, prompt: Prompt) -> list[tuple[str, str]]:
    """Each token's text and CSS classes: is it the chat template's, is it outside the context?"""
    tokenizer, ids = info.tokenizer, prompt.original_ids or prompt.ids
    user_range = range(len(ids))
    if prompt.message is None:
        ids = tuple(tokenizer.strip_prefix(ids)) if prompt.text else ()
    else:  # the template's tokens are those that other messages would have too
        others = [tokenizer.encode_chat(message) for message in "AB"]
        start = min(count_common_prefix(ids, other) for other in others)
        suffix_length = min(count_common_prefix(ids[start:][::-1], o[::-1]) for o in others)
        user_range = range(start, len(ids) - suffix_length)
    decoded = IncrementalDetokenizer(tokenizer)
    decoded.add_tokens(ids)
    unseen_range = user_range[: prompt.truncated_count] or range(len(ids) - info.size.block_size)
    spans = [
        (text, ("prompt" if i in user_range else "template") + " unseen" * (i in unseen_range))
        for i, piece in enumerate(decoded.pieces)
        if (text := piece or decoded.labels.get(i))
    ]
    if not tokenizer.characters:
        return spans
    return [("".join(t for t, _ in run), css) for css, run in groupby(spans, itemgetter(1))]


def _build_metadata(request: GenerationRequest, model: str) -> JsonResponse:
    """What the cards need before any token: the prompt, and which sequences each one shows."""
    prompt, size, length = request.prompt, request.info.size, request.max_new_tokens
    notices = list(prompt.notices)
    if len(prompt.ids) <= size.block_size < len(prompt.ids) + length - 1:
        notices.append(Message("notice.sliding", {"context": size.block_size}))
    return {
        "prompt": _split_prompt(request.info, prompt),
        "source": render_macro("source_label", model, prompt.user_text),
        "notices": [asdict(notice) for notice in notices],
        "seeds": request.seeds,
        "size": len(request.sequences),
        "live": size.estimate_gflop(len(prompt.ids), length, 1) <= LIVE_GFLOP,
        "groups": {
            group.labels["preset"]: {
                "settings": asdict(group.params),
                "caption": render_macro("params_label", group.params),
                "rows": indices,
            }
            for group, indices in zip(request.groups, request.sequence_indices, strict=True)
        },
    }


async def _build_ratings(context: AppContext, request: GenerationRequest) -> JsonResponse:
    """A request gets rows in the ratings only if it has all the seeds."""
    if len(request.seeds) < SEED_COUNT:
        return {}
    records = request.to_records()
    reference = await context.get_reference(request.info, request.mean_text_length)
    rows = tables.summarize_presets(records, reference)
    params = {group.labels["preset"]: group.params for group in request.groups}
    ratings = render("ratings", rows=rows, params_by_preset=params, info=request.info)
    return {"records": records, "ratings": ratings}


def _build_delta(index: int, completion: Completion, start: int) -> list[Any]:
    """A `Delta` of js/types.d.ts. A completion's metrics come with its last token."""
    c, metrics = completion, None
    if c.is_finished:
        metrics = {"marks": get_token_classes(c), "scores": render_macro("metrics", c)}
    percents = [int(100 * 2**-bits) for bits in c.surprises[start:]]
    new_tokens = c.ids[start:], c.pieces[start:], percents
    return [index, *new_tokens, c.labels, c.continuation_indices, metrics]


async def stream_completions(
    context: AppContext, payload: Payload
) -> AsyncGenerator[JsonResponse, None]:
    """Stream the six presets, or else the payload's own knobs. The displayed seed comes first."""
    presets = payload.get_presets() if payload.get("presets") else {"own": get_knobs(payload)}
    runs = validate_int("runs", payload.get("runs", SEED_COUNT), 1, SEED_COUNT)
    seed_index = payload.get_optional_int("foreground_seed_index", 0, runs - 1) or 0
    request = context.build_request(build_compare_request, payload, presets, runs=runs)
    foreground = {indices[seed_index] for indices in request.sequence_indices}
    sent_counts = [0] * len(request.completions)
    header = {"metadata": _build_metadata(request, context.get_model_name(payload))}

    def take_deltas() -> JsonResponse:
        deltas = []
        for i, completion in enumerate(request.completions):
            if len(completion.ids) > sent_counts[i]:
                deltas.append(_build_delta(i, completion, sent_counts[i]))
                sent_counts[i] = len(completion.ids)
        return {"deltas": deltas}

    async with aclosing(context.stream_request(request, foreground)) as updates:
        async for _ in updates:
            yield header | take_deltas()
            header = {}
    yield header | take_deltas() | await _build_ratings(context, request) | {"done": True}


async def export_code(context: AppContext, payload: Payload) -> JsonResponse:
    """The Python code and the command that reproduce the first `written` tokens of a card."""
    presets = {"own": get_knobs(payload)}
    request = context.build_request(build_compare_request, payload, presets, runs=1)
    info, length = request.info, request.max_new_tokens
    length = payload.get_optional_int("written", 1, length) or length
    model = get_public_source(info, context.models.values())
    start = model, info.tokenizer, request.prompt, request.sequences[0]
    snippet = snippets.Snippet(*start, length, request.first_tokens[:length])
    texts = {"card.python": snippet.format_python()}
    if model:
        texts["card.command"] = command = snippet.format_command()
        if (powershell := snippet.format_command(snippets.quote_for_powershell)) != command:
            texts["card.powershell"] = powershell
    return {"texts": texts}


async def get_weights_version(context: AppContext, payload: Payload) -> JsonResponse:
    """The page polls this, to notice that a model in memory has been trained further."""
    return {"weights_version": await context.engine.get_weights_version()}
