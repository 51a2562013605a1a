"""The probability table: one position, stage by stage."""

from typing import Any

from minigpt.engine import limits
from minigpt.errors import validate_int
from minigpt.experiments.detokenizer import IncrementalDetokenizer
from minigpt.experiments.prompts import Prompt
from minigpt.models.tokenizers import REPLACEMENT_CHARACTER
from minigpt.settings import MAX_SEED, SamplingParams, get_knobs
from minigpt.tokenizer import Tokenizer
from minigpt.ui.context import AppContext, JsonResponse, Payload
from minigpt.ui.render import render

TOP_TOKEN_COUNT = 11  # one more than preset E keeps, so that a filtered token is visible
MAX_EXPANDED_GAPS = 10  # ranges of unlisted tokens; the page collapses the oldest


def _decode_context(tokenizer: Tokenizer, prompt: Prompt, generated_ids: list[int]) -> str:
    """Return the text before the token, without a chat template or an incomplete character."""
    detokenizer = IncrementalDetokenizer(tokenizer, tokenizer.strip_prefix(prompt.ids)[-8:])
    detokenizer.add_tokens(generated_ids)
    return prompt.user_text + ("" if prompt.message is None else "\n") + detokenizer.text


def _describe_character(tokenizer: Tokenizer, payload: Payload) -> dict[str, Any] | None:
    """Return the multi-token character that contains the selected token, if there is one."""
    token_ids = payload.get_int_list("parts", limits.MAX_NEW_TOKENS, tokenizer.vocab_size - 1)
    if len(token_ids) < 2:
        return None
    return {
        "text": tokenizer.decode_raw(token_ids).strip(REPLACEMENT_CHARACTER + " "),
        "labels": [tokenizer.get_label(token) for token in token_ids],
        "selected_index": validate_int("part", payload.get("part"), 0, len(token_ids) - 1),
    }


def render_probability_table(table: dict[str, Any], params: SamplingParams, **values: Any) -> str:
    """A column's scale is the probability whose bar fills its cell.

    The model's column depends on no knob. The others share its scale unless a bar would overflow.
    """
    model_scale = min(1.0, 1.25 * table["likeliest"])
    stage_scale = max(model_scale, *(max(token["probs"]) for token in table["tokens"]))
    scales = [model_scale] + [stage_scale] * (len(table["stages"]) - 1)
    return render("probability_table", **table, params=params, scales=scales, **values)


async def explain_position(context: AppContext, payload: Payload) -> JsonResponse:
    """Explain the token that follows the prompt and the generated token ids in `before`."""
    info, prompt = context.build_truncated_prompt(payload)
    params, max_token_id = SamplingParams.from_dict(get_knobs(payload)), info.size.vocab_size - 1
    generated_ids = payload.get_int_list("before", limits.MAX_NEW_TOKENS, max_token_id)
    sampled_id = payload.get_optional_int("drawn", 0, max_token_id)
    draw_seed = payload.get_optional_int("draw_seed", 0, MAX_SEED)
    expanded_ranks = payload.get_int_list("opened", MAX_EXPANDED_GAPS, max_token_id)
    options = generated_ids, sampled_id, draw_seed, TOP_TOKEN_COUNT, expanded_ranks
    table = await context.run_forward("explain_token", info, prompt.ids, params, *options)
    html = render_probability_table(
        table,
        params,
        sampled_id=sampled_id,
        is_expanded=bool(expanded_ranks),
        is_what_if=bool(payload.get("what_if")),
        is_swapped=bool(payload.get("swapped")),
        has_long_tokens=not info.tokenizer.characters,
        model=context.get_model_name(payload),
        context=_decode_context(info.tokenizer, prompt, generated_ids),
        character=_describe_character(info.tokenizer, payload),
    )
    return {"html": html}
