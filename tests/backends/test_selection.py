"""The fastest correct backend is selected, and the owner of a slow model learns the cause."""

import gc
import sys
import threading
import weakref
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minigpt import GPT, compare, generate, load, module_utils, score
from minigpt.backends import kernels, onnx, selection, tracer
from minigpt.backends.traced import TraceInterpreter
from minigpt.backends.tracer import trace_model
from minigpt.engine.module_copy import copy_modules
from tests.backends.helpers import get_backend_name, get_selection, get_tracer_rejection
from tests.support.custom_models import CustomModel, wrap_custom_model
from tests.support.model_edits import EDITS
from tests.support.pretrained_models import save_tiny_pretrained
from tests.support.processes import run_command
from tests.support.references import PRESET_KNOBS, generate_reference, generate_reference_text


def count_operators(function):
    with torch.profiler.profile() as profile:
        function()
    return Counter(event.name for event in profile.events())


@pytest.mark.parametrize("name", ["shakespeare", "korean"])
def test_shipped_model_decodes_in_onnx_and_reuses_its_graph(request, monkeypatch, name):
    model, lengths, call = request.getfixturevalue(name).model, [], TraceInterpreter.__call__
    assert get_backend_name(model) == "onnx"
    monkeypatch.setattr(onnx, "_create_session", None)
    monkeypatch.setattr(
        TraceInterpreter, "__call__", lambda *a: lengths.append(a[1].size(1)) or call(*a)
    )
    generate(model, torch.tensor([[1, 2, 3]]), 10)
    assert lengths == [1, 3]  # torch runs only the fingerprint's probe and the prefill


def test_graph_is_built_once_per_thread_count(lm, monkeypatch):
    built, create = [], onnx._create_session
    monkeypatch.setattr(onnx, "_create_session", lambda *a: built.append(a[1]) or create(*a))
    monkeypatch.setattr(onnx, "SINGLE_THREAD_PARAMETERS", 0)
    for thread_count in (1, 2, 1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda n=thread_count: n)
        generate(lm.model, torch.tensor([[1]]), 3)
    assert built == [1, 2]


def test_gpt2_is_traced_because_it_is_too_large_for_onnx(distilgpt2):
    assert get_backend_name(distilgpt2.model) == "traced"
    assert get_selection(distilgpt2.model).rejections == {"onnx": "over 20,000,000 parameters"}


@pytest.mark.parametrize(
    ("edit", "backend", "reason"),
    [
        *((e, "onnx", "") for e in ("weights", "relu module", "eps", "attention scale", "heads")),
        *((e, "onnx", "") for e in ("no positions", "no residuals", "scaled logits")),
        ("tanh module", "traced", "tanh has no ONNX converter"),
        ("below F", "traced", "its logits differ from those of forward"),
        ("no causal mask", "eager", "scaled_dot_product_attention: the attention is not masked"),
        (
            "only when long",
            "eager",
            "the sequence length is used as a number (model_edits.py, line",
        ),
        ("scaled by length", "eager", "the sequence length is used as a number"),
        ("manual attention", "eager", "torch.ones((T, T))"),
        (
            "unknown module",
            "eager",
            "softplus: the tracer does not support this operation (model.py",
        ),
        ("catches errors", "eager", "clamp: the tracer does not support this operation"),
        ("global hook", "eager", "every module has a forward hook"),
        ("hook on a layer", "eager", "ln_f has a forward hook"),
    ],
)
def test_edited_model_gets_the_fastest_correct_backend(lm, monkeypatch, edit, backend, reason):
    EDITS[edit](lm.model, monkeypatch)
    assert get_backend_name(lm.model) == backend
    rejections = get_selection(lm.model).rejections
    assert reason in " ".join(rejections.values()) and bool(rejections) == bool(reason)


@pytest.mark.parametrize(
    ("d_model", "dtype", "backend"),
    [(16, torch.float32, "onnx"), (10, torch.float32, "onnx"), (16, torch.float64, "traced")],
)
def test_selection_keeps_no_model_alive(d_model, dtype, backend):
    model = GPT(5, 20, d_model=d_model, n_head=2).to(dtype).eval()
    assert get_backend_name(model) == backend
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_fallback_is_logged_once_with_the_operation_and_its_line(caplog):
    lm = wrap_custom_model(
        model=lambda size: CustomModel(size, format_output=lambda y: y.cos()).eval()
    )
    for _ in range(2):
        compare(lm, "the ", 3)
    (message,) = caplog.messages
    assert message.startswith("CustomModel runs without a KV cache")
    assert "cos: the tracer does not support this operation (test_selection.py, line" in message
    assert get_backend_name(lm.model) == "vmap"


def test_cached_backends_log_nothing(lm, caplog):
    compare(lm, "a", 3)
    compare(wrap_custom_model(), "the ", 3)
    assert caplog.messages == []


def test_tracer_crash_is_reported_as_one(lm, monkeypatch):
    monkeypatch.setattr(tracer._Tracer, "_trace_attention", lambda *_, **__: 1 / 0)
    assert get_backend_name(lm.model) == "eager"
    assert "tracing raised ZeroDivisionError" in get_tracer_rejection(lm.model)


def test_transformers_cache_is_verified_again_after_an_edit(tmp_path):
    model = load(save_tiny_pretrained(tmp_path)).model
    assert get_backend_name(model) == "transformers"
    model.inner.model.layers[0].mlp.forward = lambda x: x.cumsum(1)  # mixes positions, uncached
    assert get_backend_name(model) in ("vmap", "eager")
    assert "logits differ" in get_selection(model).rejections["transformers"]


def test_bfloat16_transformers_model_keeps_its_cache(tmp_path):
    model = load(save_tiny_pretrained(tmp_path)).model.bfloat16()
    selection._verified_fingerprints.clear()
    assert get_selection(model).backend.name == "transformers"


def test_cache_size_is_measured_for_a_bert_style_decoder(tmp_path):
    lm = load(save_tiny_pretrained(tmp_path, "megatron-bert", is_decoder=True))
    assert lm.info.size.cache_bytes_per_token == 2 * 2 * 32 * 4  # k and v, layers, width, bytes


def test_shallow_copy_is_not_verified_again(tmp_path, monkeypatch):
    lm = load(save_tiny_pretrained(tmp_path))
    monkeypatch.setattr(selection, "verify_backend", None)
    assert get_selection(copy_modules(lm.model)).backend.name == "transformers"


def test_frozen_model_is_traced_once_per_selection(lm, monkeypatch):
    monkeypatch.setattr(selection, "_frozen_selections", {})
    selection.freeze_model(lm.model)
    first = get_selection(lm.model).backend
    monkeypatch.setattr(selection, "trace_model", None)
    assert get_backend_name(lm.model) == "onnx" and get_selection(lm.model).backend is not first


def test_two_onnx_batches_decode_at_the_same_time(shakespeare, monkeypatch):
    """Each decode step waits for the other batch's, so running them in turn breaks the barrier."""
    barrier, threads, decode = threading.Barrier(2, timeout=20), set(), onnx.OnnxBackend.decode

    def decode_together(backend, token_ids):
        threads.add(threading.get_ident())
        barrier.wait()
        return decode(backend, token_ids)

    expected = list(compare(shakespeare, "a", 5).text)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(onnx.OnnxBackend, "decode", decode_together)
    assert list(compare(shakespeare, "a", 5).text) == expected and len(threads) == 2


def test_model_code_runs_only_on_the_calling_thread(lm, monkeypatch):
    threads = set()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    lm.model.register_forward_hook(lambda *_: threads.add(threading.get_ident()))
    compare(lm, "a", 5)
    assert threads == {threading.get_ident()}


@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="oneDNN is for x86"
)
def test_large_linear_layers_run_on_onednn(korean):
    model, ids = korean.model, list(range(400))
    outputs = []
    selection.measure_cache_bytes(model)  # a new trace is verified once
    counts = count_operators(
        lambda: outputs.append(generate(model, torch.tensor([ids]), 1, seed=0))
    )
    assert counts["mkldnn::_linear_pointwise"] == 3 * 4 + 1  # the last block needs only its qkv
    assert outputs[0][0, 400:].tolist() == generate_reference(korean.model, ids, 1, 0)
    with torch.no_grad():
        idx = torch.tensor([ids])
        actual, expected = TraceInterpreter(trace_model(model))(idx), korean.model(idx)[0][:, -1]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


BIAS_LAYOUTS = {
    "none": lambda weight: None,
    "contiguous": lambda weight: weight[0],
    "strided": lambda weight: weight[:, 0],
    "expanded": lambda weight: weight[0, :1].expand(700),
    "(1, N)": lambda weight: weight[:1],
    "(1,)": lambda weight: weight[0, :1],
    "scalar": lambda weight: weight[0, 0],
}
MATRIX_LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "strided": lambda x: x.repeat_interleave(2, dim=1)[:, ::2],
    "padded rows": lambda x: x.repeat(1, 2)[:, :700],
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("bias", BIAS_LAYOUTS)
@given(
    st.integers(0, 40),
    st.tuples(*2 * [st.sampled_from(list(MATRIX_LAYOUTS))]),
    st.sampled_from([torch.no_grad, partial(torch.autocast, "cpu", torch.bfloat16)]),
)
def test_onednn_linear_equals_torch_linear(bias, row_count, layouts, context):
    generator = torch.Generator().manual_seed(row_count)
    x, weight = (torch.randn(n, 700, generator=generator) for n in (row_count, 700))
    input_layout, weight_layout = map(MATRIX_LAYOUTS.get, layouts)
    arguments = input_layout(x)[:, None], weight_layout(weight), BIAS_LAYOUTS[bias](weight)
    with context():
        expected = torch.nn.functional.linear(*arguments)
        torch.testing.assert_close(kernels.linear(*arguments), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantized_model_matches_reference_and_prints_nothing(capfd):
    def create_model(size):
        return torch.ao.quantization.quantize_dynamic(CustomModel(size).eval(), {torch.nn.Linear})

    lm = wrap_custom_model(model=create_model)
    assert list(compare(lm, "the ", 5, runs=1).text) == [
        generate_reference_text(lm, "the ", 5, 0, **knobs) for knobs in PRESET_KNOBS.values()
    ]
    assert capfd.readouterr().err == ""


MISSING_INTERNALS = {
    "oneDNN operator": lambda patch: patch.setattr(torch.ops, "mkldnn", SimpleNamespace()),
    "oneDNN signature": lambda patch: patch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", SimpleNamespace(default=lambda input: input)
    ),
    "global hook tables": lambda patch: patch.setattr(module_utils, "torch_module", object()),
    "vmap warning switch": lambda patch: patch.delattr(
        torch._C._functorch, "_set_vmap_fallback_warning_enabled"
    ),
}


@pytest.mark.parametrize("internal", MISSING_INTERNALS)
def test_missing_torch_internal_changes_no_result(lm, monkeypatch, internal):
    def compute_results():
        uncached = wrap_custom_model(model=lambda size: CustomModel(size, format_output=torch.cos))
        texts = [list(compare(each, "the cat " * 5, 3, runs=1).text) for each in (lm, uncached)]
        return texts, list(score(lm, "the cat " * 5).surprise)

    with pytest.warns(UserWarning, match="tokens"):
        expected_texts, expected_surprises = compute_results()
        MISSING_INTERNALS[internal](monkeypatch)
        monkeypatch.setattr(kernels, "HAS_ONEDNN", kernels._probe_onednn())
        assert compute_results() == (expected_texts, pytest.approx(expected_surprises, abs=1e-3))


@pytest.mark.subprocess
@pytest.mark.parametrize(("command", "uses_onnx"), [("compare", False), ("sweep", True)])
def test_command_builds_a_graph_only_for_a_large_job(command, uses_onnx):
    result = run_command(sys.executable, "-X", "importtime", "-m", "minigpt", command, "a")
    assert result.returncode == 0 and ("onnxruntime" in result.stderr) == uses_onnx


@pytest.mark.subprocess
def test_onnx_runtime_keeps_no_telemetry(tmp_path):
    """With telemetry on, it would store a device id in the user's cache directory."""
    code = (
        "import sys, minigpt as m; m.compare(m.load(), 'a', 3); print('onnxruntime' in sys.modules)"
    )
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "ORT_DISABLE_TELEMETRY": ""}
    assert run_command(sys.executable, "-c", code, env=home).stdout == "True\n"
    assert list(tmp_path.iterdir()) == []
