"""The two kinds of request. They only receive a model's outputs, so they need no torch."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from minigpt.errors import Message
from minigpt.experiments.completions import Completion, StepOutput, TokenScore
from minigpt.experiments.detokenizer import IncrementalDetokenizer
from minigpt.experiments.prompts import Prompt
from minigpt.models.info import ModelInfo
from minigpt.settings import SamplingParams, SequenceSpec
from minigpt.text.metrics import measure_diversity
from minigpt.text.reference import compute_mean_length

_MAX_BATCH_SIZE, _MAX_BATCH_BYTES, _MAX_STEP_GFLOP = 48, 2**28, 3
_CPU_CACHE_BYTES = 12 * 2**20  # with a KV cache far larger than this, each row costs twice as much


class SampleGroup(NamedTuple):
    """One setting, sampled under several seeds. `labels` become its columns in a table."""

    labels: Mapping[str, Any]
    params: SamplingParams


class Task(NamedTuple):
    """A call `function(lm, *arguments)` that can be sent to a worker, and what it costs."""

    function: str  # a key of FUNCTIONS in engine/worker.py
    model: str
    arguments: tuple[Any, ...]
    gflop: float
    output_count: int = 1  # at most; a function that is not a generator has one output
    cache_bytes: int = 0


class Batch(NamedTuple):
    """Sequences that are generated together, in this process or in a server's worker."""

    indices: Sequence[int]  # into the request's `sequences`
    completions: list[Completion]
    task: Task

    def append_outputs(self, outputs: Sequence[StepOutput]) -> None:
        token_ids = zip(*(output.token_ids for output in outputs), strict=True)
        surprises = zip(*(output.surprises for output in outputs), strict=True)
        for completion, *columns in zip(self.completions, token_ids, surprises, strict=False):
            completion.extend(*columns)


@dataclass
class GenerationRequest:
    """Each group under each seed. Sequences that must be equal are generated once."""

    info: ModelInfo
    prompt: Prompt
    groups: Sequence[SampleGroup]
    seeds: Sequence[int]
    max_new_tokens: int
    first_tokens: Sequence[int]

    def __post_init__(self) -> None:
        distinct: dict[SequenceSpec, int] = {}
        self.sequence_indices: list[list[int]] = []  # [group][seed] -> index into `sequences`
        for group in self.groups:
            params = SamplingParams(**group.params.to_kwargs())
            seeds = [self.seeds[0] if params.is_greedy else seed for seed in self.seeds]
            specs = [SequenceSpec(params, seed) for seed in seeds]
            self.sequence_indices.append([distinct.setdefault(s, len(distinct)) for s in specs])
        self.sequences = list(distinct)
        length = self.max_new_tokens
        self.completions = [Completion(self.info, self.prompt, length) for _ in distinct]

    @property
    def gflop(self) -> float:
        """Every batch prefills the prompt again."""
        return sum(b.task.gflop for b in self.create_batches(range(len(self.sequences))))

    @property
    def progress(self) -> float:
        return sum(len(c.ids) / c.max_length for c in self.completions) / len(self.completions)

    @property
    def mean_text_length(self) -> int:
        """The mean number of characters in a finished request's records."""
        indices = (i for group_indices in self.sequence_indices for i in group_indices)
        return compute_mean_length(self.completions[i].text for i in indices)

    @cached_property
    def max_batch_size(self) -> int:
        """The most rows that fit in memory and keep a decode step short."""
        size, length = self.info.size, len(self.prompt.ids) + self.max_new_tokens
        step_gflop = size.estimate_gflop(length - 2, 2, 1) - size.estimate_gflop(length - 2, 1, 1)
        # Reading a large model's weights takes as long as multiplying dozens of tokens with them.
        max_gflop = max(_MAX_STEP_GFLOP, size.estimate_gflop(0, 1, 32))
        # A larger batch amortizes reading the weights, until its KV cache outweighs them.
        weight_bytes = 4 * (size.body_parameters + size.head_parameters)
        max_bytes = min(max(_CPU_CACHE_BYTES, 3 * weight_bytes), _MAX_BATCH_BYTES)
        by_memory = max_bytes / max(size.estimate_cache_bytes(length, 1), 1)
        return max(1, int(min(_MAX_BATCH_SIZE, by_memory, max_gflop / max(step_gflop, 1e-9))))

    def create_batches(self, indices: Sequence[int], concurrency: int = 1) -> list[Batch]:
        """Split these sequences into equal batches, a multiple of `concurrency` if possible."""
        n = len(indices)
        count = min(n, concurrency * math.ceil(n / (self.max_batch_size * concurrency)))
        parts = (indices[i * n // count : (i + 1) * n // count] for i in range(count))
        return [Batch(p, [self.completions[i] for i in p], self._create_task(p)) for p in parts]

    def _create_task(self, indices: Sequence[int]) -> Task:
        ids, size, length = self.prompt.ids, self.info.size, self.max_new_tokens
        arguments = ids, [self.sequences[i] for i in indices], length, self.first_tokens
        gflop = size.estimate_gflop(len(ids), length, len(indices))
        cache_bytes = size.estimate_cache_bytes(len(ids) + length, len(indices))
        return Task("generate_batch", self.info.name, arguments, gflop, length, cache_bytes)

    def get_group_completions(self, group_index: int) -> list[Completion]:
        return [self.completions[i] for i in self.sequence_indices[group_index]]

    def to_records(self) -> list[dict[str, Any]]:
        """A finished request's metrics: one record per group and seed."""
        records = []
        for i, group in enumerate(self.groups):
            completions = self.get_group_completions(i)
            diversities = measure_diversity([completion.text for completion in completions])
            rows = zip(self.seeds, completions, diversities, strict=True)
            records += [
                {
                    **group.labels,
                    "seed": seed,
                    "text": completion.text,
                    "repetition": completion.repetition.score,
                    "rating": completion.rating,
                    "broken_words": completion.broken_words.score,
                    "diversity": diversity,
                    "surprise": completion.surprise,
                }
                for seed, completion, diversity in rows
            ]
        return records


@dataclass(frozen=True)
class ScoringRequest:
    info: ModelInfo
    prompt: Prompt  # only read
    token_ids: Sequence[int]  # predicted
    params: SamplingParams | None  # decides `cut_by`; None if the user gave no knob
    notices: Sequence[Message] = ()
    stride: int = 1  # how far the window moves at a time, past the context

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Those of `scoring.score_tokens`, after the model."""
        return self.prompt.ids, self.token_ids, self.params or SamplingParams(), self.stride

    @property
    def overflow_count(self) -> int:
        """How many tokens are predicted from a window that no longer holds the first token."""
        length = len(self.prompt.ids) + len(self.token_ids)
        return min(len(self.token_ids), max(length - self.info.size.block_size - 1, 0))

    @property
    def gflop(self) -> float:
        """A pass over the first window, and another each time that it moves."""
        size, length = self.info.size, len(self.prompt.ids) + len(self.token_ids)
        per_token = 2 * (size.body_parameters + size.head_parameters) / 1e9
        pass_count = 1 + math.ceil(self.overflow_count / self.stride)
        return per_token * min(length, size.block_size) * pass_count

    def to_records(self, scores: Iterable[TokenScore]) -> list[dict[str, Any]]:
        """A token that is only a part of a character is shown by its label."""
        tokenizer = self.info.tokenizer
        decoded = IncrementalDetokenizer(tokenizer, tokenizer.strip_prefix(self.prompt.ids))
        decoded.add_tokens(self.token_ids)
        decoded.flush()
        continuations = decoded.continuation_indices
        partial = {*decoded.labels, *continuations, *(i - 1 for i in continuations)}
        return [
            {
                "token": tokenizer.get_label(self.token_ids[i]) if i in partial else piece,
                "probability": 2**-score.surprise,
                "rank": score.rank,
                "surprise": score.surprise,
                **({"cut_by": score.cut_by} if self.params else {}),
            }
            for i, (piece, score) in enumerate(zip(decoded.pieces, scores, strict=True))
        ]
