"""The scheduler alone: its workers are lists of the messages that they were sent."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt.engine import scheduler as scheduler_module
from minigpt.engine.protocol import PREEMPT, QUEUES, Reply
from minigpt.engine.scheduler import Executor, Job, Scheduler
from minigpt.experiments.requests import Task


class FakeWorker:
    def __init__(self):
        self.messages = []

    def send(self, queue, message):
        self.messages.append(message)


def create_scheduler(worker_count=1, oldest_job_due=float("inf")):
    workers = [FakeWorker() for _ in range(worker_count)]
    return Scheduler(
        [Executor(w, q, ["m"], oldest_job_due=oldest_job_due) for w in workers for q in QUEUES]
    )


def add_job(scheduler, gflop, cache_bytes=0, **options):
    scheduler.add_job(
        job := Job(
            Task("f", "m", (), gflop, cache_bytes=cache_bytes), lambda outputs: None, **options
        )
    )
    return job


def end_slice(scheduler, job, is_finished=True, outputs=(0,)):
    scheduler.process_reply(Reply(job.id, list(outputs), is_finished))


def drain_executor(scheduler, executor):
    order = []
    while job := executor.job:
        order.append(job)
        end_slice(scheduler, job)
    return order


def test_cheap_foreground_jobs_run_first_and_similar_costs_in_arrival_order():
    scheduler = create_scheduler()
    running, background = add_job(scheduler, 0.1), add_job(scheduler, 0.7, is_foreground=False)
    presets, longer, own = (add_job(scheduler, gflop) for gflop in (2, 0.8, 0.35))
    order = drain_executor(scheduler, scheduler.executors[0])
    assert order == [running, longer, own, presets, background]


def test_new_job_preempts_the_running_job_with_the_lowest_priority():
    scheduler = create_scheduler(worker_count=2, oldest_job_due=0)
    presets, background = add_job(scheduler, 2), add_job(scheduler, 2, is_foreground=False)
    add_job(scheduler, 19, is_foreground=False)
    assert PREEMPT not in background.executor.worker.messages
    own = add_job(scheduler, 0.3)
    assert background.executor.worker.messages[-1] == PREEMPT
    assert PREEMPT not in presets.executor.worker.messages
    end_slice(scheduler, background, is_finished=False)
    assert background.executor.job is own


@pytest.mark.parametrize(("outputs", "moves"), [([0], False), ([], True)])
def test_only_a_job_that_has_not_started_moves_to_another_worker(outputs, moves):
    scheduler = create_scheduler(worker_count=2)
    other, job = add_job(scheduler, 0.3), add_job(scheduler, 10)
    second_executor, _ = other.executor, add_job(scheduler, 0.3)
    end_slice(scheduler, job, is_finished=False, outputs=outputs)
    end_slice(scheduler, other)
    assert second_executor.job is (job if moves else None)


def test_quick_job_prefers_a_worker_without_a_slow_job():
    scheduler = create_scheduler(worker_count=2)
    slow, quick = add_job(scheduler, 5000), add_job(scheduler, 6)
    assert slow.executor.worker is not quick.executor.worker
    assert add_job(scheduler, 6).executor.worker is slow.executor.worker


def test_preempted_job_does_not_resume_as_the_oldest():
    scheduler = create_scheduler(oldest_job_due=0)
    oldest, own = add_job(scheduler, 19), add_job(scheduler, 0.3)
    scheduler.executors[0].oldest_job_since = None  # its turn is overdue
    end_slice(scheduler, oldest, is_finished=False)
    assert scheduler.executors[0].job is own


def test_oldest_job_gets_a_tenth_of_the_time(monkeypatch):
    clock, order = [0], []
    monkeypatch.setattr(scheduler_module, "perf_counter", lambda: clock[0])
    scheduler = create_scheduler(oldest_job_due=0)
    oldest, _ = add_job(scheduler, 19), add_job(scheduler, 0.1)
    for _ in range(101):
        order.append(job := scheduler.executors[0].job)
        clock[0] += 1
        end_slice(scheduler, job, is_finished=False)
    assert order[1:].count(oldest) == 10


def test_job_waits_while_the_cache_budget_is_used_up():
    scheduler = create_scheduler()
    started = add_job(scheduler, 19, cache_bytes=2**29)
    large, small = (
        add_job(scheduler, 1, cache_bytes=2**28),
        add_job(scheduler, 5, cache_bytes=2**20),
    )
    end_slice(scheduler, started, is_finished=False)
    started.is_foreground = False
    end_slice(scheduler, scheduler.executors[0].job, is_finished=False)
    assert drain_executor(scheduler, scheduler.executors[0]) == [small, started, large]


def test_cancelled_job_frees_its_executor_and_its_late_reply_is_ignored():
    scheduler = create_scheduler()
    cancelled, waiting = add_job(scheduler, 1), add_job(scheduler, 1)
    scheduler.remove_job(cancelled)
    scheduler.schedule()
    end_slice(scheduler, cancelled)
    assert cancelled.id in waiting.executor.worker.messages and waiting.executor.job is waiting


@given(st.data())
def test_no_executor_idles_beside_a_job_that_it_can_run(data):
    scheduler, start_executors = create_scheduler(worker_count=2, oldest_job_due=0), {}
    for action in data.draw(st.lists(st.sampled_from(["add", "reply", "cancel"]), max_size=30)):
        running = [executor.job for executor in scheduler.executors if executor.job]
        if action == "add" or not running:
            add_job(scheduler, data.draw(st.sampled_from([0.3, 3, 15, 500])))
        elif action == "cancel":
            scheduler.remove_job(data.draw(st.sampled_from(list(scheduler.jobs.values()))))
            scheduler.schedule()
        else:
            job, outputs = (
                data.draw(st.sampled_from(running)),
                data.draw(st.sampled_from([[], [0]])),
            )
            if outputs:  # all of a job's outputs come from the executor that holds its cache
                assert start_executors.setdefault(job, job.executor) is job.executor
            end_slice(scheduler, job, data.draw(st.booleans()), outputs)
        for executor in scheduler.executors:
            assert executor.job or not any(map(executor.can_run, scheduler.jobs.values()))
