"""An LRU cache of running and finished completions, so that equal sequences are generated once."""

from collections import Counter
from collections.abc import Container, Hashable
from typing import NamedTuple
from weakref import ref

from minigpt.engine.scheduler import Job
from minigpt.experiments.completions import Completion
from minigpt.experiments.requests import Batch, GenerationRequest

MAX_TOKENS = 200_000  # about 600 default completions, in 10 MB
_ENTRY_OVERHEAD = 100  # a completion's own objects take as much memory as this many tokens


class _Entry(NamedTuple):
    completion: Completion
    job: ref[Job]  # weak, or it would keep the evicted completions of its batch alive
    batch_size: int
    token_count: int


def _create_key(request: GenerationRequest, index: int) -> Hashable:
    """All that decides a completion and its metrics, besides the weights."""
    params, seed = request.sequences[index].params, request.sequences[index].seed
    start = request.info.name, request.prompt.ids, request.prompt.text, tuple(request.first_tokens)
    return start, request.max_new_tokens, params, None if params.is_greedy else seed


class CompletionCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}  # the least recently used comes first
        self._token_count = 0

    def share_completions(
        self, request: GenerationRequest, foreground: Container[int]
    ) -> dict[int, Job | None]:
        """Put cached completions into the request. Return their indices, with any running job.

        Sharing must not slow a request down. So it joins a running job only if it needs at least
        half of that batch, and a foreground sequence joins only a foreground job.
        """
        keys = [_create_key(request, i) for i in range(len(request.sequences))]
        entries = {i: entry for i, key in enumerate(keys) if (entry := self._entries.get(key))}
        needed_counts = Counter(entry.job() for entry in entries.values())
        hits = {}
        for i, (completion, job_ref, batch_size, _) in entries.items():
            job = None if completion.is_finished else job_ref()
            can_join = (
                job
                and job.subscribers
                and not job.error
                and 2 * needed_counts[job] >= batch_size
                and (job.is_foreground or i not in foreground)
            )
            if completion.is_finished or can_join:
                request.completions[i], hits[i] = completion, job
                self._entries[keys[i]] = self._entries.pop(keys[i])
        return hits

    def add_batch(self, request: GenerationRequest, batch: Batch, job: Job) -> None:
        prompt = request.prompt
        count = _ENTRY_OVERHEAD + len(prompt.original_ids or prompt.ids) + request.max_new_tokens
        for i in batch.indices:
            self._evict(key := _create_key(request, i))
            self._entries[key] = _Entry(request.completions[i], ref(job), len(batch.indices), count)
            self._token_count += count
        while self._token_count > MAX_TOKENS:
            self._evict(next(iter(self._entries)))

    def _evict(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            self._token_count -= entry.token_count
