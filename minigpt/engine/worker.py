"""A worker: it holds the models and runs the scheduler's tasks, on a thread per queue."""

import gc
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from tempfile import gettempdir
from threading import Thread
from time import perf_counter
from typing import Any

import torch

from minigpt.backends.diagnostics import logger
from minigpt.backends.selection import freeze_model
from minigpt.engine.protocol import Pipes, Reply
from minigpt.engine.snapshot import Snapshot
from minigpt.errors import InputError
from minigpt.experiments.explanation import compute_window_logits, explain_token
from minigpt.experiments.introspection import inspect_forward_pass
from minigpt.experiments.requests import Task
from minigpt.experiments.runner import generate_batch
from minigpt.experiments.scoring import compute_reference_surprise, score_tokens
from minigpt.models.info import LanguageModel, ModelInfo
from minigpt.models.loading import load
from minigpt.settings import SamplingParams, SequenceSpec

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "generate_batch": generate_batch,
    "explain_token": explain_token,
    "inspect_forward_pass": inspect_forward_pass,
    "score_tokens": score_tokens,
    "compute_reference_surprise": compute_reference_surprise,
}
TIME_SLICE_SECONDS = 0.08  # also the interval between two updates of a streamed completion
_POLL_SECONDS = 0.003


def _iterate_outputs(task: Task, run_task: Callable[[Task], Any]) -> Iterator[tuple[int, Any]]:
    result = run_task(task)
    yield from enumerate(result if isinstance(result, Iterator) else [result], 1)


def _run_time_slice(job_id: int, task: Task, stream: Iterator[tuple[int, Any]], pipe: Any) -> Reply:
    """Take at least one output, and continue until the slice ends or a message is waiting."""
    deadline, next_poll, outputs = perf_counter() + TIME_SLICE_SECONDS, 0.0, []
    try:
        for count, output in stream:
            outputs.append(output)
            if count < task.output_count and (now := perf_counter()) > next_poll:
                if now > deadline or pipe.poll():
                    return Reply(job_id, outputs, is_finished=False)
                next_poll = now + _POLL_SECONDS
    except InputError as error:
        return Reply(job_id, [], is_finished=True, error=error)
    except Exception as error:  # one client's failure must not end the others' jobs
        traceback.print_exc()
        # Only the type: the message may hold a path or a text of the host's.
        return Reply(job_id, [], True, InputError("model_failed", kind=type(error).__name__))
    return Reply(job_id, outputs, is_finished=True)


def run_queue(pipe: Any, run_task: Callable[[Task], Any]) -> None:
    """Follow the messages of protocol.py until the pipe closes or brings None."""
    streams: dict[int, Iterator[tuple[int, Any]]] = {}  # the started jobs, by id
    with pipe, suppress(EOFError, ConnectionError):
        while (message := pipe.recv()) is not None:
            if not isinstance(message, tuple):
                streams.pop(message, None)
                continue
            job_id, task = message
            reply = Reply(job_id, [], is_finished=False)
            if not pipe.poll():  # or else it has already been preempted or cancelled
                streams.setdefault(job_id, _iterate_outputs(task, run_task))
                reply = _run_time_slice(job_id, task, streams[job_id], pipe)
            pipe.send(reply)
            if reply.is_finished:
                del streams[job_id]


def _run_slow_queue(pipe: Any, run_task: Callable[[Task], Any]) -> None:
    torch.set_num_threads(1)
    if sys.platform == "linux":  # elsewhere this would also lower the quick queue's priority
        with suppress(PermissionError):
            os.nice(10)
    run_queue(pipe, run_task)


def run_queues(pipes: Pipes, models: Mapping[str, LanguageModel]) -> None:
    gc.freeze()  # the models are never freed, so the garbage collector can skip them
    gc.enable()
    # Moving a slider changes the stages, not the logits, and these models never change.
    get_logits = lru_cache(maxsize=128)(compute_window_logits)
    functions = FUNCTIONS | {"explain_token": partial(explain_token, get_logits=get_logits)}

    def run_task(task: Task) -> Any:
        return functions[task.function](models[task.model], *task.arguments)

    # torch releases the GIL while it multiplies, so a quick job can overtake a slow step.
    Thread(target=_run_slow_queue, args=(pipes["slow"], run_task), daemon=True).start()
    run_queue(pipes["quick"], run_task)


def _write_snapshot(names: Sequence[str], snapshot: Snapshot) -> list[ModelInfo]:
    """Load the models into the snapshot. Only the server needs their large word lists."""
    models = [load(name) for name in names]
    try:
        snapshot.write_models([replace(lm, info=replace(lm.info, words=())) for lm in models])
    except OSError as error:
        os.ftruncate(snapshot.file.fileno(), 0)
        raise InputError("no_disk_space", directory=gettempdir(), reason=error.strerror) from None
    return [lm.info for lm in models]


def run_worker(pipes: Pipes, snapshot: Snapshot, names: Sequence[str], write_signal: Any) -> None:
    """The main function of a worker process. Only the loader has `names` and `write_signal`."""
    torch.set_num_threads(1)
    logger.disabled = True
    if names:
        with write_signal:
            try:
                pipes["quick"].send(_write_snapshot(names, snapshot))
            except InputError as error:
                pipes["quick"].send(error)
        gc.collect()  # frees this worker's private copy of the weights
    logger.disabled = not names  # only the loader reports a slow model, in `freeze_model`
    if not (models := snapshot.read_models()):
        return
    for lm in models:
        freeze_model(lm.model)
    # Warm up. If that fails, the first client gets the error.
    with suppress(InputError):
        list(generate_batch(models[0], [0], [SequenceSpec(SamplingParams(), 0)], 2))
    if not names:
        pipes["quick"].send([])
    run_queues(pipes, {lm.info.name: lm for lm in models})
