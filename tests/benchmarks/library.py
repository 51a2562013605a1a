"""The Python interface against transformers and llama.cpp."""

import json
import shutil
import tempfile
from pathlib import Path

import torch

from minigpt import compare, generate, sweep
from minigpt.settings import PRESETS
from tests.benchmarks.common import (
    compare_timings,
    create_prompt,
    generate_with_baseline,
    load_cached,
    measure_seconds,
    time_baseline_job,
)
from tests.support.processes import run_command
from tests.support.references import get_gpt2_state_dict

LLAMA_BENCH = "llama-batched-bench"


def _create_compare_timer(name, length=20):
    return lambda: measure_seconds(compare, load_cached(name), create_prompt(name, length))


def _time_single_sequence():
    idx = torch.tensor([load_cached("shakespeare").tokenizer.encode(create_prompt())])
    return measure_seconds(generate, load_cached("shakespeare").model, idx, 200, seed=0)


def write_gguf(writer, architecture, config, tensors):
    """Write a float32 model for llama.cpp."""
    import gguf

    writer.add_context_length(config.block_size)
    writer.add_embedding_length(config.d_model)
    writer.add_block_count(config.n_layer)
    writer.add_head_count(config.n_head)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(architecture, config.n_layer)
    for name, tensor in tensors.items():
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), tensor.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _export_shakespeare_gguf(path):
    import gguf

    gpt, writer = load_cached("shakespeare").model, gguf.GGUFWriter(path, "gpt2")
    writer.add_feed_forward_length(4 * gpt.config.d_model)
    writer.add_layer_norm_eps(1e-5)
    write_gguf(writer, gguf.MODEL_ARCH.GPT2, gpt.config, get_gpt2_state_dict(gpt))


def time_llama_cpp(path, sequence_count, prompt_length=20, length=200):
    """Return llama.cpp's reported prefill and decode time, which excludes loading and sampling."""
    options = f"-c 9216 -npp {prompt_length} -ntg {length} -npl {sequence_count}"
    options += f" -t {torch.get_num_threads()}"
    result = run_command(
        LLAMA_BENCH, "-m", path, *options.split(), "--output-format", "jsonl", check=True
    )
    return json.loads(next(line for line in result.stdout.splitlines() if line.startswith("{")))[
        "t"
    ]


def benchmark_shipped_models():
    for name in ("shakespeare", "korean"):
        compare_timings(
            f"compare, {name}",
            _create_compare_timer(name),
            lambda n=name: time_baseline_job(n),
            "transformers",
            9,
        )
    compare_timings(
        "compare, prompt of 1,500",
        _create_compare_timer("shakespeare", 1500),
        time_baseline_job,
        "P",
    )

    def time_long_sweep():
        return measure_seconds(sweep, load_cached("shakespeare"), create_prompt(length=1500))

    compare_timings("sweep, prompt of 1,500", time_long_sweep, time_baseline_job, "P")

    def time_baseline_sequence():
        return measure_seconds(
            generate_with_baseline, "shakespeare", create_prompt(), PRESETS["C"], sequence_count=1
        )

    compare_timings(
        "one sequence of 200 tokens", _time_single_sequence, time_baseline_sequence, "transformers"
    )
    if not shutil.which(LLAMA_BENCH):
        print("llama.cpp skipped: llama-batched-bench is not on the PATH")
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.gguf")
        _export_shakespeare_gguf(path)
        compare_timings(
            "compare, 18 sequences",
            _create_compare_timer("shakespeare"),
            lambda: time_llama_cpp(path, 18),
            "llama.cpp",
        )
        compare_timings(
            "one sequence of 200 tokens",
            _time_single_sequence,
            lambda: time_llama_cpp(path, 1),
            "llama.cpp",
        )


def benchmark_gpt2():
    name = "distilbert/distilgpt2"
    compare_timings(
        "compare, distilgpt2",
        _create_compare_timer(name),
        lambda: time_baseline_job(name),
        "transformers",
        rounds=3,
    )
