"""Selects the fastest backend that agrees with a model's `forward` as it is at this call."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray as Array
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from minigpt.backends import Backend, require
from minigpt.backends.adapter import Model, ModelAdapter
from minigpt.backends.diagnostics import log_once
from minigpt.backends.eager import EagerBackend, VmapBackend
from minigpt.backends.kv_cache import CachedBackend
from minigpt.backends.onnx import OnnxBackend
from minigpt.backends.traced import TracedBackend
from minigpt.backends.tracer import trace_model
from minigpt.backends.transformers import TransformersBackend
from minigpt.errors import InputError, UnsupportedModelError, format_exception
from minigpt.module_utils import find_hooked_module, get_model_key

_SMALL_PASS = 1e8  # tokens times parameters; such a pass takes less time than tracing it
_PROBE_LENGTH = 4  # not the length of the tracer's example input

_verified_fingerprints = WeakIdKeyDictionary()
_frozen_selections: dict[nn.Module, dict[bool, "BackendSelection"]] = {}


class BackendSelection(NamedTuple):
    backend: Backend
    rejections: dict[str, str]  # the name of each faster backend -> why it is not used


def _copy_backend(backend: Any, capacity: int) -> Any:
    """A backend that shares the trace or the graph, but not the batch."""
    backend = copy.copy(backend)
    if isinstance(backend, CachedBackend):
        backend.reserve_capacity(capacity)
    return backend


def verify_backend(backend: Backend, model: Model) -> None:
    """Raise unless prefill, select_rows and decode give the eager backend's logits."""
    length = max(1, min(_PROBE_LENGTH, model.block_size - 1))
    ids = np.arange(1, 2 * length + 4, dtype=np.int64) % model.vocab_size
    prompts, token_ids = ids[:-3].reshape(2, length), ids[-3:, None]
    backend, reference = _copy_backend(backend, length + 1), EagerBackend(model)
    actual = [backend.prefill(prompts)[1]]
    backend.select_rows([1, 0, 1])
    actual.append(backend.decode(token_ids)[0])
    expected = [reference.prefill(prompts[1:])[0], reference.decode(token_ids[:1])[0]]
    dtypes = {torch.float32, *(p.dtype for p in model.parameters() if p.is_floating_point())}
    eps = max(torch.finfo(dtype).eps for dtype in dtypes)
    rounding = 8 * eps * np.abs(expected).max(initial=0, where=np.isfinite(expected))
    agrees = np.allclose(actual, expected, rtol=eps**0.5, atol=eps**0.5 + rounding, equal_nan=True)
    require(agrees, "its logits differ from those of forward")


def _try_backends(model: Any, use_onnx: bool) -> BackendSelection:
    """From the fastest backend to the slowest."""
    rejections: dict[str, str] = {}
    fallback = EagerBackend(model)

    @contextmanager
    def record_rejection(name: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedModelError as error:
            rejections[name] = str(error)
        except Exception as error:  # a bug in the model is raised again when it runs eagerly
            rejections[name] = format_exception(error)

    def verify_once(backend: CachedBackend | VmapBackend) -> BackendSelection:
        verified = _verified_fingerprints.setdefault(get_model_key(model), {})
        if verified.get(backend.name) != backend.fingerprint:
            verify_backend(backend, backend.model)
            verified[backend.name] = backend.fingerprint
        return BackendSelection(backend, rejections)

    with record_rejection("traced"):
        # Another module may not expect to be called on a probe input.
        require(isinstance(model, Model), "only a GPT, or the .model of wrap(...), is traced")
        require(not (hooked := find_hooked_module(model)), f"{hooked} has a forward hook")
    if not rejections:
        if isinstance(model, ModelAdapter) and model.is_transformers:
            with record_rejection("transformers"):
                return verify_once(TransformersBackend(model))
        with record_rejection("traced"):
            trace = trace_model(model)
            if use_onnx:
                with record_rejection("onnx"):
                    return verify_once(OnnxBackend(model, trace))
            return verify_once(TracedBackend(model, trace))
        if isinstance(model, ModelAdapter):
            with record_rejection("vmap"):
                verify_once(VmapBackend(model, on_error="raise"))
                fallback = VmapBackend(model, on_error="loop")
    reason = rejections.get("transformers") or rejections["traced"]
    log_once(model, f"runs without a KV cache, up to 70 times slower. Cause: {reason}")
    return BackendSelection(fallback, rejections)


def _get_selection(model: nn.Module, use_onnx: bool) -> BackendSelection:
    selections = _frozen_selections.get(model, {})
    if use_onnx not in selections:
        selections[use_onnx] = _try_backends(model, use_onnx)
    return selections[use_onnx]


def freeze_model(model: Model) -> None:
    """Declare that a model never changes, as in a worker process: select its backend only once."""
    _frozen_selections[model] = {}
    if not can_extend_cache(model):
        with suppress(InputError):  # finds out whether it is random, before two threads call it
            EagerBackend(model).prefill(
                np.zeros((1, min(_PROBE_LENGTH, model.block_size)), np.int64)
            )


def can_extend_cache(model: Model, lengths: Iterable[int] = ()) -> bool:
    """Whether the model runs with a KV cache, which stays valid after each of these lengths."""
    backend = _get_selection(model, use_onnx=False).backend
    if not isinstance(backend, CachedBackend):
        return False
    return not any(length in backend.stale_lengths for length in lengths)


def select_backend(model: Any, input_ids: Array, max_new_tokens: int) -> BackendSelection:
    """A new backend for generating up to `max_new_tokens` after `input_ids` (B, T)."""
    T = input_ids.shape[1]
    if max_new_tokens == 1:
        work = input_ids.size * sum(parameter.numel() for parameter in model.parameters())
        if work < _SMALL_PASS:
            return BackendSelection(EagerBackend(model), {"traced": "one small pass is faster"})
    # ONNX speeds up only the decode steps that use the cache.
    backend, rejections = _get_selection(model, max_new_tokens > 1 and model.block_size > T)
    return BackendSelection(_copy_backend(backend, T + max_new_tokens - 1), rejections)


def compute_next_logits(model: Model, input_ids: Array) -> Array:
    """(B, T) -> (B, V), in a single pass."""
    return select_backend(model, input_ids, 1).backend.prefill(input_ids)


def measure_cache_bytes(model: Model) -> int:
    """What one token adds to the KV cache. It is 0 only if the model runs without a cache."""
    backend = _copy_backend(_get_selection(model, use_onnx=False).backend, capacity=1)
    return max(1, backend.measure_cache_bytes()) if isinstance(backend, CachedBackend) else 0
