"""The ONNX backend: a small model's decode step as one call instead of a hundred torch calls.

Prefill runs in torch, and both share one `KVCache`. A graph holds a copy of the weights, so it is
rebuilt whenever the trace or the weights differ from those that it was built from.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray as Array
from torch.utils.weak import WeakIdKeyDictionary

from minigpt.backends import require
from minigpt.backends.adapter import Model
from minigpt.backends.traced import TracedBackend
from minigpt.backends.tracer import IDS, POSITIONS, Node, Trace
from minigpt.errors import UnsupportedModelError, format_exception

MAX_PARAMETERS = 20_000_000  # a larger model gains little, and a copy of it costs too much memory
SINGLE_THREAD_PARAMETERS = 2_000_000  # below this, synchronizing threads costs more than it saves


class _GraphCache(NamedTuple):
    nodes: list[Node]
    weights: list[Array]
    sessions: dict[int, Any]  # by thread count: an InferenceSession, or why there is none


_graph_caches = WeakIdKeyDictionary()  # by a model's first weight, which its shallow copies share
_disabled_models: WeakSet[Model] = WeakSet()


def disable_onnx(model: Model) -> None:
    """For a model with one small job: building its graph would take longer than it saves."""
    _disabled_models.add(model)


def _create_session(trace: Trace, thread_count: int) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import; telemetry is on by default
    import onnxruntime

    from minigpt.backends.onnx_graph import build_graph

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Its threads would keep spinning after a step, on cores that torch may need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(build_graph(trace), options, ["CPUExecutionProvider"])


def _get_session(trace: Trace, thread_count: int) -> Any:
    tensors = list(trace.weights.values())
    weights, cached = [tensor.detach().numpy() for tensor in tensors], _graph_caches.get(tensors[0])
    same_nodes = cached and cached.nodes == trace.nodes
    if not (same_nodes and all(map(np.array_equal, cached.weights, weights))):
        copies = [array.copy("K") for array in weights]
        cached = _graph_caches[tensors[0]] = _GraphCache(trace.nodes, copies, {})
    if thread_count not in cached.sessions:
        try:
            cached.sessions[thread_count] = _create_session(trace, thread_count)
        except Exception as error:
            cached.sessions[thread_count] = format_exception(error)
    if isinstance(session := cached.sessions[thread_count], str):
        raise UnsupportedModelError(session)
    return session


class OnnxBackend(TracedBackend):
    name = "onnx"
    _run_step: Callable[[Array], Array] | None = None  # bound to the cache's current buffers

    def __init__(self, model: Model, trace: Trace) -> None:
        tensors = trace.weights.values()
        parameter_count = sum(tensor.numel() for tensor in tensors)
        require(model not in _disabled_models, "it is disabled for this model")
        require(parameter_count <= MAX_PARAMETERS, f"over {MAX_PARAMETERS:,} parameters")
        is_float32 = all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
        require(is_float32, "the weights are not all float32 on the CPU")
        is_small = parameter_count <= SINGLE_THREAD_PARAMETERS
        thread_count = 1 if is_small else min(2, torch.get_num_threads())
        self._session = _get_session(trace, thread_count)
        super().__init__(model, trace)
        # The graph has its own kernels, so a patched torch function must trigger verification too.
        self.fingerprint = self._session, super().forward(np.zeros((1, 1), np.int64)).tobytes()

    def forward(self, input_ids: Array, use_cache: bool = False) -> Array:
        if self.cache is None:
            self._run_step, logits = None, super().forward(input_ids, use_cache)
            self._vocab_size = logits.shape[-1]
            return logits
        self._run_step = self._run_step or self._bind_buffers(len(input_ids))
        return self._run_step(input_ids)

    def select_cache_rows(self, indices: Sequence[int]) -> None:
        super().select_cache_rows(indices)
        self._run_step = None

    def _bind_buffers(self, row_count: int) -> Callable[[Array], Array]:
        """A function (B, 1) -> (B, V) that extends the cache in place."""
        from onnxruntime import OrtValue

        ids, position = np.empty((row_count, 1), np.int64), np.empty((1, 1), np.int64)
        cache_length = np.empty(1, np.int32)
        logits = np.empty((row_count, 1, self._vocab_size), np.float32)
        session, cache, binding = self._session, self.cache, self._session.io_binding()
        binding.bind_ortvalue_output("logits", OrtValue.ortvalue_from_numpy(logits))
        for name, array in {IDS: ids, POSITIONS: position, "cache_length": cache_length}.items():
            binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))
        for i, array in enumerate(array for layer in cache.layers for array in layer.numpy()):
            binding.bind_ortvalue_input(f"past{i}", buffer := OrtValue.ortvalue_from_numpy(array))
            binding.bind_ortvalue_output(f"present{i}", buffer)

        def run_step(token_ids: Array) -> Array:
            ids[:], position[:], cache_length[:] = token_ids, cache.length, cache.length
            cache.length += 1
            session.run_with_iobinding(binding)
            return logits[:, 0].copy()

        return run_step
