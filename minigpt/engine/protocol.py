"""The messages between the server and one thread of a worker.

The server sends `(job_id, task)`; the worker runs it for one time slice and sends a `Reply`.
Any other message ends the slice early: `PREEMPT`, a job id to cancel that job, or None to exit.
"""

from typing import Any, NamedTuple

from minigpt.errors import InputError

# Each queue has its own thread in every worker, because one step of a large model can take seconds.
QUEUES = ("quick", "slow")
PREEMPT = "preempt"
Pipes = dict[str, Any]  # a connection for each queue


class Reply(NamedTuple):
    job_id: int
    outputs: list[Any]
    is_finished: bool
    error: InputError | None = None
