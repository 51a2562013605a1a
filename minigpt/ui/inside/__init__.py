"""The "Inside the model" tab."""

import math
from typing import Any

from minigpt.experiments.prompts import Prompt
from minigpt.models.info import ModelInfo
from minigpt.models.names import UNTRAINED
from minigpt.ui.charts import Axes
from minigpt.ui.context import AppContext, JsonResponse, Payload
from minigpt.ui.render import render


def _build_activation_axes(activation: dict[str, Any] | None) -> Axes:
    """The axes fit ReLU, and grow for a curve that leaves them."""
    values = [y for y in activation["curve"] if not math.isnan(y)] if activation else []
    return Axes(-4, 4, min([-0.5, *values]), max([4, *values]))


def render_inspection(
    model_name: str,
    info: ModelInfo,
    prompt: Prompt,
    token_offset: int,
    inspection: dict[str, Any],
    has_untrained: bool = False,
) -> str:
    ln_v = math.log(info.size.vocab_size)
    last_step = info.curve[-1].step if info.curve else 0
    max_loss = max([ln_v, *(point.val_loss for point in info.curve)])
    best_step = info.training.get("best_step")
    norms = (norm for _, row in inspection["residual_norms"] for norm in row.values())
    return render(
        "inside",
        **inspection,
        model=model_name,
        vocab_size=info.size.vocab_size,
        prompt=prompt,
        token_offset=token_offset,
        ln_v=ln_v,
        curve=info.curve if last_step else (),
        best_point=next((point for point in info.curve if point.step == best_step), None),
        curve_axes=Axes(0, max(last_step, 1), 0, 1.15 * max_loss + 0.01),
        gelu_axes=_build_activation_axes(inspection["activations"]),
        max_norm=max([1e-9, *filter(None, norms)]),
        has_untrained=has_untrained,
    )


async def inspect_model(context: AppContext, payload: Payload) -> JsonResponse:
    info, prompt = context.build_prompt(payload)
    # Only the worker knows the number of blocks, so it checks the upper bound.
    block = payload.get_optional_int("block", 0, math.inf) or 0
    max_offset = min(len(prompt.ids), info.size.block_size) - 1
    token_offset = payload.get_optional_int("back", 0, max_offset) or 0
    arguments = prompt.ids, block, token_offset
    inspection = await context.run_forward("inspect_forward_pass", info, *arguments)
    model_name, has_untrained = context.get_model_name(payload), UNTRAINED in context.models
    html = render_inspection(model_name, info, prompt, token_offset, inspection, has_untrained)
    return {"html": html}
