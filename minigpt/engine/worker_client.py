"""The server's side of a worker: it sends messages, and delivers replies to the event loop."""

import asyncio
import multiprocessing
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import wait
from types import ModuleType
from typing import Any, cast

from minigpt.engine.bootstrap import SourceFile, run_process
from minigpt.engine.protocol import QUEUES, Pipes, Reply
from minigpt.engine.snapshot import Snapshot
from minigpt.errors import InputError
from minigpt.models.info import ModelInfo


class WorkerClient(ABC):
    on_reply: Callable[[Reply], None]
    on_exit: Callable[["WorkerClient"], None]
    has_started = True  # False while a process is loading the models, and if it exits doing so

    def __init__(self, model_names: Sequence[str]) -> None:
        self.model_names = model_names
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_closed = False
        # A full pipe must block neither the event loop nor the other queue.
        self._senders = {queue: ThreadPoolExecutor(1) for queue in QUEUES}
        self._connect()

    @abstractmethod
    def get_model_infos(self) -> list[ModelInfo]:
        """Wait until the worker is ready. Return the models that it has loaded."""

    @abstractmethod
    def _start(self, pipes: Pipes) -> None:
        """Start the worker at these ends of the pipes."""

    @abstractmethod
    def _stop(self) -> None: ...

    def is_alive(self) -> bool:
        return True

    def _connect(self) -> None:
        self._pipes, worker_pipes, self._has_exited = {}, {}, False
        for queue in QUEUES:
            self._pipes[queue], worker_pipes[queue] = multiprocessing.Pipe()
        self._start(worker_pipes)
        self._pipe_closed = threading.Event()
        arguments = self._pipes, self._pipe_closed
        threading.Thread(target=self._receive_replies, args=arguments, daemon=True).start()

    def _receive_replies(self, pipes: Pipes, pipe_closed: threading.Event) -> None:
        """Runs on its own thread for as long as the worker lives."""
        with suppress(EOFError, OSError):
            while True:
                for pipe in cast(list[Any], wait(pipes.values())):
                    reply = pipe.recv()
                    self._call_on_loop(self.on_reply, reply)
        pipe_closed.set()  # for `attach_to_running_loop`, in case no loop is attached now
        self._call_on_loop(self._report_exit, pipes)

    def _call_on_loop(self, callback: Any, argument: Any) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed: the server is shutting down
                self._loop.call_soon_threadsafe(callback, argument)

    def _report_exit(self, pipes: Pipes) -> None:
        if pipes is self._pipes and not self._has_exited:
            self._has_exited = True
            self.on_exit(self)

    def attach_to_running_loop(self) -> None:
        """Call this before adding a job, so that an earlier exit does not fail that job."""
        self._loop = asyncio.get_running_loop()
        if self._pipe_closed.is_set() or not self.is_alive():
            self._report_exit(self._pipes)

    def send(self, queue: str, message: Any) -> None:
        """Replace a worker that has exited, unless `message` only cancels or preempts a job."""
        if self._has_exited and not self._is_closed and isinstance(message, tuple):
            self._connect()
        if not self._is_closed:
            self._senders[queue].submit(self._pipes[queue].send, message)

    def close(self) -> None:
        self._is_closed = True
        self._stop()
        for sender in self._senders.values():
            sender.shutdown(wait=False)


class ProcessWorker(WorkerClient):
    """A worker in its own process. The loader writes the snapshot that all workers then map."""

    def __init__(
        self,
        sources: dict[str, SourceFile],
        snapshot: Snapshot,
        names: Sequence[str],
        is_loader: bool,
    ) -> None:
        self._sources = sources
        self._snapshot, self._names_to_load = snapshot, list(names) if is_loader else []
        self._infos: Future[list[ModelInfo] | InputError] = Future()
        super().__init__(names)

    def get_model_infos(self) -> list[ModelInfo]:
        if isinstance(infos := self._infos.result(), InputError):
            raise infos
        return infos

    def _start(self, pipes: Pipes) -> None:
        context = multiprocessing.get_context("spawn")  # the only method that Windows has
        names, self._names_to_load = self._names_to_load, []  # a replacement uses the snapshot
        write_signal = self._snapshot.write_signal if names else None
        arguments = (pipes, self._snapshot, names, write_signal)
        self.has_started = False
        self.process = context.Process(target=run_process, args=arguments, daemon=True)
        # A spawned process first runs the main script again, which may train a model or serve.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            self.process.start()
        except OSError:  # closing the pipes reports it as an exit, which fails the worker's jobs
            traceback.print_exc()
        finally:
            sys.modules["__main__"] = main
        for pipe in filter(None, [*pipes.values(), write_signal]):
            pipe.close()
        # Not in `arguments`: if they exceed a pipe's buffer, `start` blocks until they are read.
        self._senders["quick"].submit(self._pipes["quick"].send, self._sources)

    def _receive_replies(self, pipes: Pipes, pipe_closed: threading.Event) -> None:
        try:
            infos = pipes["quick"].recv()
            self.has_started = True
        except (EOFError, OSError):
            infos = InputError("worker")
        if not self._infos.done():
            self._infos.set_result(infos)
        super()._receive_replies(pipes, pipe_closed)

    def is_alive(self) -> bool:
        return self.process.is_alive()

    def _stop(self) -> None:
        if self.process.is_alive():
            self.process.terminate()
            self.process.join()
