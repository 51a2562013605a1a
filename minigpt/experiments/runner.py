"""Runs a request's batches in this process. A server schedules the same batches in engine/."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch

from minigpt.backends.onnx import SINGLE_THREAD_PARAMETERS, OnnxBackend
from minigpt.backends.selection import select_backend
from minigpt.experiments.completions import StepOutput
from minigpt.experiments.requests import GenerationRequest
from minigpt.generation import generate_steps
from minigpt.models.info import LanguageModel
from minigpt.sampling import compute_surprise
from minigpt.settings import SequenceSpec


def generate_batch(
    lm: LanguageModel,
    prompt_ids: Sequence[int],
    sequences: Sequence[SequenceSpec],
    max_new_tokens: int,
    first_tokens: Sequence[int] = (),
) -> Iterator[StepOutput]:
    prompt = np.array([prompt_ids], np.int64)
    for ids, logits in generate_steps(lm.model, prompt, sequences, max_new_tokens, first_tokens):
        yield StepOutput(ids[:, 0].tolist(), compute_surprise(logits, ids).tolist())


def get_concurrency(lm: LanguageModel, request: GenerationRequest) -> int:
    """A single-threaded ONNX step leaves a core for a second batch. A third waits for the GIL."""
    size, length = lm.info.size, len(request.prompt.ids) + request.max_new_tokens - 1
    is_small = size.body_parameters + size.head_parameters <= SINGLE_THREAD_PARAMETERS
    has_parallel_work = len(request.sequences) > 1 and torch.get_num_threads() > 1
    if not (is_small and has_parallel_work and length <= lm.model.block_size):
        return 1
    selection = select_backend(lm.model, np.array([request.prompt.ids]), request.max_new_tokens)
    return 2 if isinstance(selection.backend, OnnxBackend) else 1


def run_request(
    lm: LanguageModel, request: GenerationRequest, interval: int = 200
) -> Iterator[float]:
    """Fill the request's completions, yielding its progress every `interval` steps."""
    concurrency = get_concurrency(lm, request)
    batches = request.create_batches(range(len(request.sequences)), concurrency)

    def take_outputs(stream: Iterator[StepOutput], count: int = interval) -> list[StepOutput]:
        return list(islice(stream, count))

    with ThreadPoolExecutor() as pool:
        for start in range(0, len(batches), concurrency):
            running = batches[start : start + concurrency]
            streams = [generate_batch(lm, *batch.task.arguments) for batch in running]
            # The first step calls the model's own code, so it stays on the caller's thread.
            chunks = [take_outputs(stream, 1) for stream in streams]
            while any(chunks):
                for batch, outputs in zip(running, chunks, strict=True):
                    batch.append_outputs(outputs)
                yield request.progress
                others = pool.map(take_outputs, streams[1:])
                chunks = [take_outputs(streams[0]), *others]
