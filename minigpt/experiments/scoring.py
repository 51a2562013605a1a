"""The probability that a model gives each token of a given text."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray as Array

from minigpt.backends.adapter import get_min_prompt_length
from minigpt.backends.prefix_logits import compute_prefix_logits
from minigpt.experiments.completions import TokenScore, compute_mean_surprise
from minigpt.models.info import LanguageModel
from minigpt.sampling import CUT, FilterChain, compute_surprise, validate_logits
from minigpt.settings import SamplingParams


def score_tokens(
    lm: LanguageModel,
    prompt_ids: Sequence[int],
    token_ids: Sequence[int],
    params: SamplingParams,
    stride: int = 1,
    is_estimate: bool = False,
) -> Iterator[TokenScore]:
    """Each of `token_ids`, given all the tokens before it. `params` decide only `cut_by`."""
    ids, position = np.array([*prompt_ids, *token_ids], np.int64), len(prompt_ids)
    filters, has_filters = FilterChain([params], position), bool(params.get_active_stages())

    def find_cutting_stage(logits: Array, position: int) -> str | None:
        stages = filters.apply_stages(logits[None], history=ids[None, :position])
        next(stages)  # the model's own logits
        return next((stage for stage, row in stages if row[0, ids[position]] == CUT), None)

    for logits in compute_prefix_logits(lm.model, ids, position, stride, is_estimate):
        validate_logits(logits)
        targets = ids[position : position + len(logits), None]  # (B, 1)
        ranks = 1 + (logits > np.take_along_axis(logits, targets, -1)).sum(-1)
        surprises = compute_surprise(logits, targets).tolist()
        for row, surprise, rank in zip(logits, surprises, ranks.tolist(), strict=True):
            cut_by = find_cutting_stage(row, position) if has_filters else None
            yield TokenScore(surprise, rank, cut_by)
            position += 1


def compute_reference_surprise(lm: LanguageModel) -> float | None:
    """Real text's mean surprise: stored, or measured now on a wrapped model's validation text."""
    if not lm.info.validation_windows:
        return lm.info.reference.surprise
    start = max(lm.tokenizer.first_scored_index, get_min_prompt_length(lm.model))
    surprises = [
        score.surprise
        for window in lm.info.validation_windows
        for score in score_tokens(
            lm, window[:start], window[start:], SamplingParams(), is_estimate=True
        )
    ]
    return compute_mean_surprise(surprises)
