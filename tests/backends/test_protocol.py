"""Every backend gives the eager backend's logits, after any sequence of protocol calls."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from minigpt import load
from minigpt.backends.adapter import ModelAdapter
from minigpt.backends.eager import EagerBackend, VmapBackend
from minigpt.backends.kv_cache import CachedBackend, KVCache
from minigpt.backends.onnx import OnnxBackend
from minigpt.backends.selection import verify_backend
from minigpt.backends.traced import TracedBackend
from minigpt.backends.tracer import trace_model
from minigpt.backends.transformers import TransformersBackend
from minigpt.errors import UnsupportedModelError
from tests.support.pretrained_models import save_tiny_pretrained

BLOCK_SIZE = 16  # of both models


@pytest.fixture(scope="module")
def backend_factories(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("llama")
    llama = load(save_tiny_pretrained(directory, max_position_embeddings=BLOCK_SIZE)).model
    adapter = ModelAdapter(tiny_model, BLOCK_SIZE, tiny_model.vocab_size)
    return {
        "traced": partial(TracedBackend, tiny_model, trace_model(tiny_model)),
        "onnx": partial(OnnxBackend, tiny_model, trace_model(tiny_model)),
        "vmap": partial(VmapBackend, adapter, on_error="raise"),
        "transformers": partial(TransformersBackend, llama),
    }


def draw_ids(data, row_count, length):
    generator = np.random.default_rng(data.draw(st.integers(0, 999)))
    return generator.integers(0, 23, (row_count, length))


@pytest.mark.parametrize("name", ["traced", "onnx", "vmap", "transformers"])
@given(data=st.data())
@settings(max_examples=25)
def test_random_operations_agree_with_eager(backend_factories, name, data):
    backend = backend_factories[name]()
    reference, row_count = EagerBackend(backend.model), 0
    if isinstance(backend, CachedBackend):  # also too small, so that sequences outgrow it
        backend.reserve_capacity(data.draw(st.sampled_from([BLOCK_SIZE, BLOCK_SIZE, 6])))
    operations = st.sampled_from(["decode", "select_rows", "decode", "decode", "prefill"])
    for operation in ["prefill", *data.draw(st.lists(operations, min_size=4, max_size=12))]:
        if operation == "select_rows":
            argument = data.draw(st.lists(st.integers(0, row_count - 1), min_size=1, max_size=4))
        elif operation == "decode":
            argument = draw_ids(data, row_count, 1)
        else:
            length = data.draw(st.sampled_from([1, 3, BLOCK_SIZE - 2, BLOCK_SIZE + 2]))
            argument = draw_ids(data, data.draw(st.integers(1, 3)), length)
        row_count = len(argument)
        actual, expected = (getattr(b, operation)(argument) for b in (backend, reference))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_eager_backend_follows_reordered_rows(tiny_model):
    backend = EagerBackend(tiny_model)
    backend.prefill(np.array([[1, 2], [3, 4], [5, 6]]))
    backend.select_rows([2, 0, 0])
    expected = tiny_model(torch.tensor([[5, 6, 7], [1, 2, 8], [1, 2, 9]]))[0][:, -1]
    torch.testing.assert_close(backend.decode(np.array([[7], [8], [9]])), expected.numpy())


def test_kv_cache_returns_all_tokens_of_the_selected_rows():
    cache, keys = KVCache(capacity=4), torch.tensor([[1.0, 2], [3, 4]]).view(2, 1, 2, 1)
    cache.append(0, keys, -keys)
    cache.length += 2
    cache.select_rows([1, 1, 0])
    new_keys = torch.tensor([5.0, 6, 7]).view(3, 1, 1, 1)
    k, v = cache.append(0, new_keys, -new_keys)
    assert k.squeeze().tolist() == [[3, 4, 5], [3, 4, 6], [1, 2, 7]] and v.equal(-k)


@pytest.mark.parametrize("name", ["traced", "onnx", "transformers"])
def test_verify_backend_rejects_a_cache_that_ignores_row_order(
    backend_factories, monkeypatch, name
):
    backend = backend_factories[name]()
    verify_backend(backend, backend.model)
    select = type(backend).select_cache_rows
    monkeypatch.setattr(type(backend), "select_cache_rows", lambda b, rows: select(b, sorted(rows)))
    with pytest.raises(UnsupportedModelError, match="logits differ"):
        verify_backend(backend, backend.model)


def test_vmap_backend_loops_over_rows_after_a_late_failure(tiny_model):
    model = copy.deepcopy(tiny_model)
    model.ln_f.forward = lambda x: -x if x.size(1) > 2 and x.sum() > 0 else x
    adapter, ids = ModelAdapter(model, BLOCK_SIZE, 23), np.array([[1, 2, 3], [4, 5, 6]])
    with pytest.raises(RuntimeError, match="vmap"):
        VmapBackend(adapter, on_error="raise").prefill(ids)
    actual = VmapBackend(adapter, on_error="loop").prefill(ids)
    np.testing.assert_array_equal(actual, EagerBackend(adapter).prefill(ids))
