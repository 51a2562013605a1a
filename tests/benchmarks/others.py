"""Wrapped and Hub models: against their usual generation code, and through each interface."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from minigpt import compare, load, next_token_probs
from minigpt.backends.adapter import ModelAdapter
from minigpt.settings import PRESETS, GPTConfig
from tests.benchmarks import page
from tests.benchmarks.common import (
    compare_timings,
    create_prompt,
    generate_with_baseline,
    load_cached,
    measure_medians,
    measure_seconds,
    print_timing,
)
from tests.benchmarks.library import LLAMA_BENCH, time_llama_cpp, write_gguf
from tests.benchmarks.load import get_processes, get_pss_megabytes
from tests.support.api_client import ApiClient
from tests.support.processes import MINIGPT, ROOT, check_output, start_server

SMOL = "HuggingFaceTB/SmolLM2-135M"
# Models with the Shakespeare model's characters and a module for each head.
MODEL_FILE_TEMPLATE = f"""
import sys
sys.path.append({str(ROOT)!r})
from torch import nn
from minigpt import load, wrap
from tests.support import custom_models

tokenizer = load().tokenizer
codec = tokenizer.encode, tokenizer.decode
custom_models.WIDTH, custom_models.CONTEXT = {{width}}, {{context}}
model = custom_models.CustomModel(65).eval()
layers = (custom_models.Layer(custom_models.PerHeadAttention) for _ in range({{blocks}}))
model.stack = nn.Sequential(*layers)
for layer in model.stack:
    width = custom_models.WIDTH
    layer.ffwd = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))
lm = wrap(model, *codec, block_size=custom_models.CONTEXT)
"""
SHAPES = {
    "small": {"blocks": 2, "width": 64, "context": 32},
    "large": {"blocks": 6, "width": 384, "context": 256},
}


@torch.no_grad()
def _run_tutorial_loop(lm, text):
    """A call per preset, with three sequences if sampling, and no KV cache."""
    for params in PRESETS.values():
        idx = torch.tensor([lm.tokenizer.encode(text)] * (1 if params.greedy else 3))
        for _ in range(200):
            logits, _ = lm.model(idx[:, -lm.model.block_size :])
            probs = next_token_probs(logits[:, -1], **params.to_kwargs())
            idx = torch.cat([idx, torch.multinomial(probs, 1)], dim=1)


def _compare_with_tutorial_loop(name):
    lm = load(name)
    compare_timings(
        f"compare, {Path(name).name}",
        lambda: measure_seconds(compare, lm, create_prompt()),
        lambda: measure_seconds(_run_tutorial_loop, lm, create_prompt()),
        "a tutorial's loop",
        rounds=1,
    )


def _export_smol_gguf(path):
    """Only its time is used, so the order of the rotary weights does not matter."""
    import gguf

    inner = load_cached(SMOL).model.inner
    config, writer = inner.config, gguf.GGUFWriter(path, "llama")
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    config_values = GPTConfig(
        config.vocab_size,
        8192,
        config.hidden_size,
        config.num_attention_heads,
        config.num_hidden_layers,
    )
    write_gguf(writer, gguf.MODEL_ARCH.LLAMA, config_values, dict(inner.named_parameters()))


def benchmark_chat_model():
    smol = load_cached(SMOL)
    without_eos = ModelAdapter(smol.model.inner, smol.model.block_size, smol.model.vocab_size)
    without_eos.is_transformers = True

    def time_transformers(dtype):
        text = create_prompt()
        return measure_seconds(
            lambda: [
                generate_with_baseline(SMOL, text, params, 3, 50, dtype)
                for params in PRESETS.values()
            ]
        )

    with tempfile.TemporaryDirectory() as directory:
        baselines = {
            "transformers": lambda: time_transformers(torch.float32),
            "transformers in bfloat16": lambda: time_transformers(torch.bfloat16),
        }
        if shutil.which(LLAMA_BENCH):
            _export_smol_gguf(path := Path(directory, "smol.gguf"))
            baselines["llama.cpp"] = lambda: time_llama_cpp(
                path, sequence_count=16, prompt_length=5, length=50
            )
        lm = replace(smol, model=without_eos)
        minigpt_seconds, *baseline_seconds = measure_medians(
            [lambda: measure_seconds(compare, lm, create_prompt(), 50), *baselines.values()], 3
        )
    for baseline_name, elapsed in zip(baselines, baseline_seconds, strict=True):
        print_timing(
            "compare, SmolLM2-135M, 50 tokens",
            minigpt_seconds,
            f"{baseline_name} {elapsed * 1000:,.0f} ms: {elapsed / minigpt_seconds:.1f}x",
        )
    for workers in (1, 2, 3):
        with start_server("--model", SMOL, "--workers", str(workers)) as server:
            api_client = ApiClient(server.url)
            with ThreadPoolExecutor(6) as pool:  # enough to keep every worker busy
                list(
                    pool.map(
                        lambda _, client=api_client: client.compare(
                            create_prompt(), max_new_tokens=5
                        ),
                        range(6),
                    )
                )
            memory = get_pss_megabytes(get_processes(server))
            print(f"a server with SmolLM2-135M and {workers} workers: PSS {memory:.0f} MB")


def _time_each_interface(name, length):
    lm = load(name)
    compare(lm, "warm", 5)
    with page.open_playground("--model", name) as (playground, server):
        playground.fill_number("max_new_tokens", length)
        playground.wait_until_idle()
        playground.open_tab("inside")
        playground("#inside-curve").wait_for()
        for prompt_length in (20, 1500):
            command = [
                *MINIGPT,
                "compare",
                create_prompt(length=prompt_length),
                "--model",
                name,
                "--max-new-tokens",
                length,
            ]
            for label, elapsed in {
                "Python compare": measure_seconds(
                    compare, lm, create_prompt(length=prompt_length), length
                ),
                "minigpt compare": measure_seconds(check_output, *command),
                "HTTP /compare": measure_seconds(
                    ApiClient(server.url).compare,
                    create_prompt(length=prompt_length),
                    None,
                    0,
                    length,
                ),
                "Playground, custom completion": page.time_generate(
                    playground, prompt_length, "#card-own footer"
                ),
                "Playground, foreground completions": page.time_generate(
                    playground, prompt_length, page.FOREGROUND_SELECTOR
                ),
                "Playground, ratings": page.time_generate(playground, prompt_length),
                "knob": page.time_slider_move(playground, "#card-own footer", prompt_length),
                "token click": page.time_token_click(playground),
                "Inside tab": page.time_tab_switch(playground, "inside", prompt_length),
            }.items():
                print_timing(f"{Path(name).name}: {label}, prompt of {prompt_length}", elapsed)


def benchmark_custom_models():
    with tempfile.TemporaryDirectory() as directory:
        for size, config_values in SHAPES.items():
            Path(directory, f"{size}.py").write_text(
                MODEL_FILE_TEMPLATE.format(**config_values), encoding="utf-8"
            )
            _compare_with_tutorial_loop(f"{directory}/{size}.py:lm")
            _time_each_interface(f"{directory}/{size}.py:lm", 200 if size == "small" else 128)
    _time_each_interface(f"{SMOL}-Instruct", 50)
