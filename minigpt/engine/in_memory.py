"""A worker in the server's own process, for models that exist only there, as in a notebook.

Their owner may continue training them, so each job takes a model as it is at that moment.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from threading import Event, Thread
from typing import Any
from zlib import crc32

import torch

from minigpt.engine.module_copy import copy_modules
from minigpt.engine.worker import FUNCTIONS, run_queue
from minigpt.engine.worker_client import WorkerClient
from minigpt.experiments.requests import Task
from minigpt.models.info import LanguageModel, ModelInfo

_SAMPLE_SIZE = 2**18  # elements of each weight that `get_weights_version` reads


class InMemoryWorker(WorkerClient):
    def __init__(self, models: Sequence[LanguageModel]) -> None:
        self._models = {lm.info.name: lm for lm in models}
        super().__init__(list(self._models))

    def get_model_infos(self) -> list[ModelInfo]:
        return [lm.info for lm in self._models.values()]

    def get_weights_version(self) -> int:
        """A number that changes when the weights do."""
        weights = [w.detach() for lm in self._models.values() for w in lm.model.parameters()]
        sums = [w.flatten()[:: 1 + w.numel() // _SAMPLE_SIZE].float().sum().item() for w in weights]
        return crc32(repr(sums).encode())

    def _run_task(self, task: Task) -> Any:
        lm = self._models[task.model]
        return FUNCTIONS[task.function](replace(lm, model=copy_modules(lm.model)), *task.arguments)

    def _start(self, pipes: Mapping[str, Any]) -> None:
        owner_thread_count, is_configured = torch.get_num_threads(), Event()

        def run_quick_queue() -> None:
            """On one core, because synchronizing threads would dominate a small step."""
            torch.get_num_threads()  # initializes this thread, which would undo the next line
            torch.set_num_threads(1)
            is_configured.set()
            run_queue(pipes["quick"], self._run_task)

        self._threads = [
            Thread(target=run_quick_queue, daemon=True),
            Thread(target=run_queue, args=(pipes["slow"], self._run_task), daemon=True),
        ]
        for thread in self._threads:
            thread.start()
        is_configured.wait()
        torch.set_num_threads(owner_thread_count)  # restores the default for all other threads

    def _stop(self) -> None:
        for queue, pipe in self._pipes.items():
            self._senders[queue].shutdown()
            with suppress(OSError):
                pipe.send(None)
        for thread in self._threads:
            thread.join()
