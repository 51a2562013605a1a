"""One position, stage by stage: the numbers behind the probability table."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray as Array

from minigpt.backends.adapter import Model
from minigpt.backends.selection import compute_next_logits
from minigpt.models.info import LanguageModel
from minigpt.sampling import CUT, FilterChain, softmax
from minigpt.settings import SamplingParams, get_stage_knob

DRAW_COUNT = 1000
EXPANSION_SIZE = 100  # tokens that expanding a gap in the list adds
MIN_SLICE_PROB = 0.002  # in the strip, less likely tokens are too thin to draw one by one


def compute_window_logits(model: Model, window: tuple[int, ...]) -> Array:
    return compute_next_logits(model, np.array([window], np.int64))


def _compute_entropy_bits(probs: Array) -> float:
    nonzero = probs[probs > 0]
    return abs(float((nonzero * np.log2(nonzero)).sum()))


def _compute_columns(
    params: SamplingParams, logits: Array, ids: Sequence[int], prompt_length: int
) -> dict[str, Array]:
    """The logits (V,) after each active stage. A basic knob has a column even when it is off."""
    stages = FilterChain([params], prompt_length).apply_stages(logits, np.array([ids], np.int64))
    active = {stage: filtered[0].copy() for stage, filtered in stages}
    columns = {"model": (latest := active["model"])}
    for stage in params.get_all_stages():
        if stage in active or get_stage_knob(stage).basic:
            columns[stage] = latest = active.get(stage, latest)
    return columns


class _Ranking:
    """Every token at every stage, the likeliest first. An `index` is a position in that order."""

    def __init__(self, columns: dict[str, Array], sort_stage: str, draw_seed: int | None) -> None:
        self.stages, self.ids = list(columns), np.argsort(-columns[sort_stage])
        self.logits = np.stack([column[self.ids] for column in columns.values()])  # (stages, V)
        self.probs, self.is_kept = softmax(self.logits), self.logits != CUT
        self.counts = None
        if draw_seed is not None:
            probs, generator = self.probs[-1].astype(float), np.random.default_rng(draw_seed)
            self.counts = generator.multinomial(DRAW_COUNT, probs / probs.sum())

    def find_cut_boundaries(self) -> list[int]:
        """The indices at which some stage keeps a token and cuts its neighbor."""
        return (np.flatnonzero(np.diff(self.is_kept).any(0)) + 1).tolist()

    def sum_tokens(self, indices: Any) -> dict[str, Any]:
        is_kept = self.is_kept[:, indices]
        any_kept = is_kept.any(-1).tolist()
        return {
            "size": is_kept.shape[-1],
            "probs": self.probs[:, indices].sum(-1, dtype=float).clip(max=1).tolist(),
            "cut_by": None if all(any_kept) else self.stages[any_kept.index(False)],
            "count": None if self.counts is None else int(self.counts[indices].sum()),
        }

    def describe_token(self, index: int, get_label: Callable[[int], str]) -> dict[str, Any]:
        token_id, logit = int(self.ids[index]), self.logits[0, index]
        rank = int(np.count_nonzero(self.logits[0] > logit)) + 1
        token = {"id": token_id, "label": get_label(token_id), "rank": rank, "logit": float(logit)}
        return token | {"place": index} | self.sum_tokens([index])

    def build_strip(self, drawn: list[int], get_label: Callable[[int], str]) -> dict[str, Any]:
        """The whole vocabulary in slices, at the last stage before any cut."""
        stage = max(int(np.count_nonzero((self.is_kept == self.is_kept[0]).all(-1))) - 1, 0)
        probs, is_kept = self.probs[stage], self.is_kept[-1]
        singles = [*np.flatnonzero(probs >= MIN_SLICE_PROB).tolist(), *drawn]
        boundaries = (np.flatnonzero(np.diff(is_kept)) + 1).tolist()
        edges = sorted({0, len(probs), *boundaries, *singles, *(index + 1 for index in singles)})
        slices = [
            {
                "label": get_label(int(self.ids[start])) if end == start + 1 else None,
                "size": end - start,
                "prob": float(probs[start:end].sum()),
                "kept": bool(is_kept[start]),
                "drawn": start in drawn,
            }
            for start, end in pairwise(edges)
        ]
        kept_mass = 1.0 if is_kept.all() else float(probs[is_kept].sum())
        return {"stage": self.stages[stage], "slices": slices, "held": kept_mass}


def explain_token(
    lm: LanguageModel,
    prompt_ids: Sequence[int],
    params: SamplingParams,
    generated_ids: Sequence[int] = (),
    drawn: int | None = None,
    draw_seed: int | None = None,
    top: int = 12,
    expanded: Sequence[int] = (),
    get_logits: Callable[[Model, tuple[int, ...]], Array] = compute_window_logits,
) -> dict[str, Any]:
    """How `params` shape the distribution of the token after the prompt and `generated_ids`.

    It lists `top` tokens, including the id `drawn` whatever its rank. Each index in `expanded`
    adds the tokens from there on, and also those next to a cut. With `draw_seed`, it counts the
    outcomes of 1,000 draws.
    """
    ids = (*prompt_ids, *generated_ids)
    logits = get_logits(lm.model, ids[-lm.model.block_size :])
    sort_stage = ["model", *params.get_active_penalties()][-1]  # only penalties reorder tokens
    ranking = _Ranking(
        _compute_columns(params, logits, ids, len(prompt_ids)), sort_stage, draw_seed
    )
    V, get_label = len(ranking.ids), lm.tokenizer.get_label

    drawn_index = np.flatnonzero(ranking.ids == drawn).tolist() if drawn is not None else []
    indices = list(dict.fromkeys([*drawn_index, *range(top)]))[:top]
    if expanded:
        indices += [i for start in expanded for i in range(start, start + EXPANSION_SIZE)]
        for cut in ranking.find_cut_boundaries()[:10]:
            indices += range(cut - 2, cut + 2)
    listed = sorted({index for index in indices if 0 <= index < V})
    gaps = [(a + 1, b) for a, b in pairwise([-1, *listed, V]) if a + 1 < b]
    is_unlisted = np.ones(V, bool)
    is_unlisted[listed] = False
    return {
        "stages": ranking.stages,
        "tokens": [ranking.describe_token(index, get_label) for index in listed],
        "others": ranking.sum_tokens(is_unlisted),
        "gaps": [{"place": start} | ranking.sum_tokens(slice(start, end)) for start, end in gaps],
        "strip": ranking.build_strip(drawn_index, get_label),
        "likeliest": float(ranking.probs[0].max()),
        "survivors": np.count_nonzero(ranking.is_kept, axis=-1).tolist(),
        "entropy_before": _compute_entropy_bits(ranking.probs[0]),
        "entropy_after": _compute_entropy_bits(ranking.probs[-1]),
    }
