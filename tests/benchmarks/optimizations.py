"""The same job with and without each optimization. One that gains under 10% should be deleted."""

from unittest.mock import Mock, patch

import numpy as np
import torch

from minigpt import compare, generate, sampling, wrap
from minigpt.backends import kernels, noise, selection, traced
from minigpt.backends.traced import TraceInterpreter
from minigpt.errors import UnsupportedModelError
from minigpt.experiments import requests, runner
from minigpt.experiments.explanation import compute_window_logits
from tests.benchmarks import common
from tests.support import custom_models


def _time_compare(name, prompt_length=20, max_new_tokens=200):
    def timer():
        lm, prompt = common.load_cached(name), common.create_prompt(name, prompt_length)
        return common.measure_seconds(compare, lm, prompt, max_new_tokens)

    return timer


def _time_generate(name, prompt_length, row_count, max_new_tokens):
    def timer():
        lm = common.load_cached(name)
        idx = torch.tensor(
            [lm.tokenizer.encode(common.create_prompt(name, prompt_length))] * row_count
        )
        return common.measure_seconds(generate, lm.model, idx, max_new_tokens, seed=0)

    return timer


def _print_gain(label, timer, disabling_patch, rounds=11):
    enabled, disabled = common.measure_medians([timer, disabling_patch(timer)], rounds)
    common.print_timing(
        label, enabled, f"without it {disabled * 1000:,.1f} ms: {disabled / enabled:.2f}x"
    )


def _keep_top_p_by_sorting_ids(logits, p, history):
    order = np.argsort(-logits, kind="stable")
    probs = np.take_along_axis(sampling.softmax(logits), order, -1)
    is_cut = np.empty(logits.shape, bool)
    np.put_along_axis(is_cut, order, probs.cumsum(-1) - probs > p, -1)
    return np.where(is_cut, sampling.CUT, logits)


def _create_full_interpreter(trace):
    interpreter = TraceInterpreter(trace)
    interpreter._last_layer = None
    return interpreter


def _reject(owner, name):
    return patch.object(owner, name, Mock(side_effect=UnsupportedModelError("disabled")))


def benchmark_optimizations():
    shakespeare, gpt2 = _time_compare("shakespeare"), _time_compare("distilbert/distilgpt2", 20, 20)
    sliding, korean_row = (
        _time_generate("shakespeare", 512, 8, 20),
        _time_generate("korean", 20, 1, 200),
    )
    size, encode, decode = custom_models.create_character_tokenizer()
    untraceable = custom_models.CustomModel(size, format_output=torch.sin).eval()
    wrapped = wrap(untraceable, encode, decode, custom_models.CONTEXT)

    def time_one_pass():
        model = common.load_cached("shakespeare").model
        return common.measure_seconds(compute_window_logits, model, tuple(range(20)))

    def time_wrapped():
        return common.measure_seconds(compare, wrapped, "the ")

    for arguments in [
        ("KV cache and ONNX, Shakespeare", shakespeare, _reject(selection, "trace_model"), 3),
        ("ONNX, Shakespeare", shakespeare, _reject(selection, "OnnxBackend")),
        (
            "two batches at once, Shakespeare",
            shakespeare,
            patch.object(runner, "get_concurrency", lambda *_: 1),
            21,
        ),
        (
            "batches that fit the CPU cache",
            _time_compare("shakespeare", 313),
            patch.object(requests, "_CPU_CACHE_BYTES", 2**28),
        ),
        ("eager for one small pass", time_one_pass, patch.object(selection, "_SMALL_PASS", 0), 99),
        (
            "noise cache, one Korean row",
            korean_row,
            patch.object(noise, "_generate_chunk", noise._generate_chunk.__wrapped__),
            41,
        ),
        (
            "top-p sorts logits, distilgpt2",
            gpt2,
            patch.dict(sampling.FILTERS, top_p=_keep_top_p_by_sorting_ids),
            5,
        ),
        (
            "last position only, sliding",
            sliding,
            patch.object(traced, "TraceInterpreter", _create_full_interpreter),
            5,
        ),
        ("oneDNN, distilgpt2", gpt2, patch.object(kernels, "HAS_ONEDNN", False), 5),
        ("vmap, a tiny wrapped model", time_wrapped, _reject(selection.VmapBackend, "__init__"), 3),
    ]:
        _print_gain(*arguments)
