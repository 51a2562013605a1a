"""The server's interface to its models: it turns requests into jobs, and streams their outputs.

Models that can be loaded by name live in worker processes. In the server's own process, every
torch call has to wait for the web server to release the GIL.
"""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Container, Sequence
from contextlib import aclosing, suppress
from typing import Any

from minigpt.engine import limits
from minigpt.engine.bootstrap import read_sources
from minigpt.engine.completion_cache import CompletionCache
from minigpt.engine.protocol import QUEUES
from minigpt.engine.scheduler import Executor, Job, Scheduler
from minigpt.engine.snapshot import Snapshot
from minigpt.engine.worker_client import ProcessWorker, WorkerClient
from minigpt.errors import InputError
from minigpt.experiments.requests import GenerationRequest, Task
from minigpt.models.info import LanguageModel, ModelInfo

DisconnectCheck = Callable[[], Awaitable[bool]]


def get_default_worker_count() -> int:
    """Two, given two cores. A container may report its host's cores; Spaces sets CPU_CORES."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(2, int(float(os.environ.get("CPU_CORES") or cores or 1))))


class Engine:
    """Starts loading at once; `get_model_infos` waits for it. Use the rest from one event loop."""

    def __init__(
        self,
        names: Sequence[str],
        worker_count: int | None = None,
        in_memory: Sequence[LanguageModel] = (),
    ) -> None:
        count = (worker_count or get_default_worker_count()) if names else 0
        self._snapshot, self._in_memory_worker = Snapshot(), None
        sources = read_sources()
        self.workers: list[WorkerClient] = [
            ProcessWorker(sources, self._snapshot, names, is_loader=i == 0) for i in range(count)
        ]
        if in_memory:
            from minigpt.engine.in_memory import InMemoryWorker  # it imports torch

            self._in_memory_worker = InMemoryWorker(in_memory)
            self.workers.append(self._in_memory_worker)
        executors = [Executor(w, queue, w.model_names) for w in self.workers for queue in QUEUES]
        self.scheduler = Scheduler(executors)
        for worker in self.workers:
            worker.on_reply, worker.on_exit = self.scheduler.process_reply, self._handle_exit
        self._names, self._cache = names, CompletionCache()
        self._request_count, self._is_closed = 0, False

    def get_model_infos(self) -> list[ModelInfo]:
        """Those of the named models, then those of the models in memory."""
        return [info for worker in self.workers for info in worker.get_model_infos()]

    async def get_weights_version(self) -> int:
        """A number that changes when the weights of a model in memory do."""
        worker = self._in_memory_worker
        return await asyncio.to_thread(worker.get_weights_version) if worker else 0

    def close(self) -> None:
        self._is_closed = True
        for worker in self.workers:
            worker.close()
        self._snapshot.close()

    @property
    def backlog(self) -> float:
        """The GFLOP of all unfinished jobs."""
        return sum(job.task.gflop for job in self.scheduler.jobs.values())

    def _handle_exit(self, worker: WorkerClient) -> None:
        jobs = list(self.scheduler.jobs.values())
        if self._is_closed:
            self.scheduler.fail_jobs(jobs)
        elif worker.has_started:
            self.scheduler.fail_jobs(
                [j for j in jobs if j.executor and j.executor.worker is worker]
            )
        else:
            self.scheduler.suspend_worker(worker)

    def _admit_request(self, gflop: float) -> None:
        if self._is_closed:
            raise InputError("stopped")
        limits.check_capacity(self._request_count, self.backlog, gflop)
        for worker in self.workers:
            worker.attach_to_running_loop()
        self.scheduler.resume_workers()

    async def _subscribe(
        self, jobs: Collection[Job], is_disconnected: DisconnectCheck | None, has_update: bool
    ) -> AsyncGenerator[None, None]:
        """Yield after each non-final reply. Cancel jobs that have no subscriber."""
        update_event = asyncio.Event()
        if has_update:
            update_event.set()
        self._request_count += 1
        try:
            for job in jobs:
                job.subscribers.add(update_event)
            while jobs:
                await _wait_for_update(update_event, is_disconnected)
                if error := next((job.error for job in jobs if job.error), None):
                    raise error
                if all(job.is_finished for job in jobs):
                    return
                yield
        finally:
            self._request_count -= 1
            for job in jobs:
                job.subscribers.discard(update_event)
                if not job.subscribers:
                    self.scheduler.remove_job(job)
            self.scheduler.schedule()

    async def run_task(
        self, task: Task, is_disconnected: DisconnectCheck | None = None
    ) -> list[Any]:
        """All the outputs of one task."""
        self._admit_request(task.gflop)
        outputs: list[Any] = []
        self.scheduler.add_job(job := Job(task, outputs.extend))
        async for _ in self._subscribe([job], is_disconnected, has_update=False):
            pass
        return outputs

    async def stream_request(
        self,
        request: GenerationRequest,
        foreground: Container[int] = (),
        is_disconnected: DisconnectCheck | None = None,
    ) -> AsyncGenerator[None, None]:
        """Fill the completions, the `foreground` indices first. Yield whenever they have grown."""
        model, gflop, count = request.info.name, request.gflop, len(request.sequences)
        limits.check_cost(gflop, request.info)
        # A model in memory can change in ways that no check would detect, so it shares nothing.
        cache = self._cache if model in self._names else CompletionCache()
        hits = cache.share_completions(request, foreground)
        misses = [i for i in range(count) if i not in hits]
        self._admit_request(gflop * len(misses) / count)
        jobs = set(filter(None, hits.values()))
        for is_foreground in (True, False):
            indices = [i for i in misses if (i in foreground) == is_foreground]
            batches = request.create_batches(indices, self.scheduler.count_idle_workers(model) or 1)
            for batch in batches:
                job = Job(batch.task, batch.append_outputs, is_foreground, len(batches))
                self.scheduler.add_job(job)
                cache.add_batch(request, batch, job)
                jobs.add(job)
        async with aclosing(self._subscribe(jobs, is_disconnected, bool(hits))) as updates:
            async for _ in updates:
                yield


async def _wait_for_update(event: asyncio.Event, is_disconnected: DisconnectCheck | None) -> None:
    """Meanwhile, check twice a second that the client is still connected."""
    while not (is_disconnected and await is_disconnected()):
        with suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                await event.wait()
            return event.clear()
    raise InputError("stopped")
