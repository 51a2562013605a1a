"""The one scheduler: it decides which job each worker thread runs for the next time slice."""

import asyncio
import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from minigpt.engine.protocol import PREEMPT, Reply
from minigpt.errors import InputError
from minigpt.experiments.requests import Task

QUICK_GFLOP = 20  # three default requests, or a sixth of a second
BACKGROUND_FACTOR = 16  # background jobs are prioritized as if they cost this many times as much
OLDEST_JOB_SHARE = 0.1  # of each executor's time, so that a costly job does not starve
CACHE_BUDGET_BYTES = 2**29  # for the KV caches of one executor's started jobs
SMALL_CACHE_BYTES = 2**26  # a job this small may always start

_job_ids = itertools.count()


@dataclass(eq=False)
class Job:
    task: Task
    on_outputs: Callable[[list[Any]], None]
    is_foreground: bool = True  # whether a client displays its outputs as they arrive
    sibling_count: int = 1  # how many such jobs its request needs before it can display them
    id: int = field(default_factory=_job_ids.__next__)
    subscribers: set[asyncio.Event] = field(default_factory=set)  # one for each request
    executor: "Executor | None" = None  # a started job stays with its KV cache
    is_started: bool = False
    is_finished: bool = False
    error: Exception | None = None

    @property
    def queue(self) -> str:
        return "quick" if self.task.gflop <= QUICK_GFLOP else "slow"


@dataclass(eq=False)
class Executor:
    """One thread of one worker. It runs one job at a time."""

    worker: Any  # has `send(queue, message)`
    queue: str
    models: Container[str]
    job: Job | None = None
    is_preempted: bool = False
    is_suspended: bool = False  # its worker has failed to start
    oldest_job_due: float = 0.0  # when the oldest job next overrides the priorities
    oldest_job_since: float | None = None  # when it did, if this time slice is its turn

    def can_run(self, job: Job) -> bool:
        is_available = job.executor in (None, self) and not self.is_suspended
        return is_available and job.queue == self.queue and job.task.model in self.models


def get_priority(job: Job) -> tuple[int, int]:
    """The lowest runs first: a client's own completion, the displayed presets, the other seeds.

    Costs within a factor of about 4 tie, and then the older job wins. Otherwise a slightly longer
    prompt would starve in a busy class.
    """
    cost = job.task.gflop * job.sibling_count * (1 if job.is_foreground else BACKGROUND_FACTOR)
    return math.floor(math.log(max(cost, 1e-9), 4)), job.id


class Scheduler:
    def __init__(self, executors: Sequence[Executor]) -> None:
        self.executors = executors
        self.jobs: dict[int, Job] = {}  # the unfinished ones, oldest first

    def count_idle_workers(self, model: str) -> int:
        workers = {executor.worker for executor in self.executors if model in executor.models}
        return len(workers - {executor.worker for executor in self.executors if executor.job})

    def add_job(self, job: Job) -> None:
        self.jobs[job.id] = job
        self.schedule()
        preemptible = (e for e in self.executors if e.can_run(job) and not e.is_preempted)
        running = {executor.job: executor for executor in preemptible if executor.job}
        if job.executor is None and (last := max([job, *running], key=get_priority)) is not job:
            running[last].is_preempted = True
            running[last].worker.send(job.queue, PREEMPT)

    def remove_job(self, job: Job) -> None:
        """Cancel it, if it is unfinished. Its executor idles until the next `schedule`."""
        if self.jobs.pop(job.id, None) and (executor := job.executor):
            if executor.job is job:
                executor.job = None
            if not job.is_finished:
                executor.worker.send(job.queue, job.id)

    def schedule(self) -> None:
        """Give each idle executor its next job, starting with those of idle workers."""
        busy_workers = {executor.worker for executor in self.executors if executor.job}
        for executor in sorted(self.executors, key=lambda e: e.worker in busy_workers):
            if executor.job is None and (job := self.select_next_job(executor)):
                job.executor, executor.job, executor.is_preempted = executor, job, False
                executor.worker.send(job.queue, (job.id, job.task))

    def select_next_job(self, executor: Executor) -> Job | None:
        jobs = [job for job in self.jobs.values() if executor.can_run(job)]
        used_bytes = sum(job.task.cache_bytes for job in jobs if job.is_started)
        max_bytes = max(CACHE_BUDGET_BYTES - used_bytes, SMALL_CACHE_BYTES)
        jobs = [job for job in jobs if job.is_started or job.task.cache_bytes <= max_bytes] or jobs
        best, now = min(jobs, key=get_priority, default=None), perf_counter()
        is_oldest_due = jobs and now >= executor.oldest_job_due and not executor.is_preempted
        executor.oldest_job_since = now if is_oldest_due else None
        return jobs[0] if is_oldest_due else best

    def process_reply(self, reply: Reply) -> None:
        """A time slice has ended. Its executor gets more work before the outputs are decoded."""
        if (job := self.jobs.get(reply.job_id)) is None or (executor := job.executor) is None:
            return  # it was cancelled
        if (since := executor.oldest_job_since) is not None:
            executor.oldest_job_due = since + (perf_counter() - since) / OLDEST_JOB_SHARE
        executor.job, job.is_finished, job.error = None, reply.is_finished, reply.error
        job.is_started |= bool(reply.outputs)
        if job.is_finished:
            self.remove_job(job)
        elif not job.is_started:
            job.executor = None
        self.schedule()
        try:
            job.on_outputs(reply.outputs)
        except Exception as error:  # a wrapped model's `decode` can raise anything
            job.error = error
            self.remove_job(job)
        for update_event in job.subscribers:
            update_event.set()

    def suspend_worker(self, worker: Any) -> None:
        """It has failed to start. Its jobs go to other workers, and those that have none fail."""
        for executor in self.executors:
            if executor.worker is worker:
                executor.job, executor.is_suspended = None, True
        for job in self.jobs.values():
            if job.executor and job.executor.is_suspended:
                job.executor = None
        jobs = self.jobs.values()
        self.fail_jobs([job for job in jobs if not any(e.can_run(job) for e in self.executors)])

    def resume_workers(self) -> None:
        """Let a suspended worker try to start again, once no job is waiting for its models."""
        for executor in self.executors:
            if executor.is_suspended:
                models = (job.task.model for job in self.jobs.values())
                executor.is_suspended = any(model in executor.models for model in models)

    def fail_jobs(self, jobs: Sequence[Job]) -> None:
        """Their worker has exited, for example because it ran out of memory."""
        for job in jobs:
            job.is_finished, job.error = True, InputError("worker")
            self.remove_job(job)
            for update_event in job.subscribers:
                update_event.set()
        self.schedule()
