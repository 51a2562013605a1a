"""What comes back from a model: a completion's tokens, or the scores of a given text."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from minigpt.experiments.detokenizer import IncrementalDetokenizer
from minigpt.experiments.prompts import Prompt
from minigpt.models.info import ModelInfo
from minigpt.text import metrics


class StepOutput(NamedTuple):
    """One generation step of a batch, with an entry per row."""

    token_ids: list[int]
    surprises: list[float]  # in bits, under the model before any stage


class TokenScore(NamedTuple):
    surprise: float
    rank: int  # 1 for the likeliest token
    cut_by: str | None  # the first stage that would have cut it


def compute_mean_surprise(surprises: Sequence[float]) -> float | None:
    """None if there are no tokens, or if a given token has probability 0."""
    total = sum(surprises)
    return total / len(surprises) if surprises and math.isfinite(total) else None


class Completion(IncrementalDetokenizer):
    """One sequence's generated tokens. Read its metrics only once it is finished."""

    def __init__(self, info: ModelInfo, prompt: Prompt, max_length: int) -> None:
        super().__init__(info.tokenizer, info.tokenizer.strip_prefix(prompt.ids))
        self.surprises: list[float] = []
        self.max_length = max_length  # an end token reduces it to the actual length
        self._info, self._prompt = info, prompt

    def extend(self, token_ids: Sequence[int], surprises: Sequence[float]) -> None:
        ids, end_ids = token_ids[: self.max_length - len(self.ids)], self._info.tokenizer.end_ids
        end = next((i for i, id in enumerate(ids) if id in end_ids), None) if end_ids else None
        self.add_tokens(ids[:end])
        if end is not None or self.is_finished:
            self.flush(None if end is None else ids[end])
            self.max_length = len(self.ids)
        self.surprises += surprises[: len(self.ids) - len(self.surprises)]

    @property
    def is_finished(self) -> bool:
        return len(self.ids) == self.max_length

    @property
    def text_ids(self) -> list[int]:
        """The ids without an end token, which is not part of the text."""
        return [token_id for token_id in self.ids if token_id not in self._info.tokenizer.end_ids]

    @property
    def surprise(self) -> float | None:
        return compute_mean_surprise(self.surprises[: len(self.text_ids)])

    @cached_property
    def repetition(self) -> metrics.Measurement:
        return metrics.measure_repetition(self.text)

    @cached_property
    def broken_words(self) -> metrics.Measurement:
        return metrics.measure_broken_words(self.text, self._info.word_list, self._prompt.text)

    @property
    def rating(self) -> metrics.Rating:
        return metrics.get_rating(self.repetition.score or 0.0)
