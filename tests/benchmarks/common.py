"""Timing helpers, random prompts, and the transformers baseline, whose time is the unit P."""

import random
import statistics
import time
from functools import cache

import torch

from minigpt import load
from minigpt.settings import PRESETS
from tests.support.references import convert_to_transformers

load_cached = cache(load)


def create_prompt(name="shakespeare", length=20):
    """Return random words from the model's corpus, so that the prompt misses every cache."""
    lm = load_cached(name)
    words = [word for word in lm.info.words[:2000] if all(map(lm.tokenizer.can_encode, word))]
    return " ".join(random.choices(words, k=length))[:length]


def measure_seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def measure_medians(timers, rounds=5):
    """Return each timer's median. The timers are interleaved, after one warm-up round."""
    results = [[timer() for timer in timers] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*results, strict=True)]


@cache
def load_baseline(name, dtype=torch.float32):
    if "/" not in name:
        return convert_to_transformers(load_cached(name).model)
    from transformers import AutoModelForCausalLM

    baseline = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    baseline.generation_config.eos_token_id = None  # always generate the full length
    return baseline


def generate_with_baseline(name, text, params, sequence_count, length=200, dtype=torch.float32):
    idx = torch.tensor([load_cached(name).tokenizer.encode(text)])
    knobs = {"temperature": params.temperature, "top_k": params.top_k, "top_p": params.top_p}
    sampling = (
        {}
        if params.greedy
        else {"do_sample": True, "num_return_sequences": sequence_count, **knobs}
    )
    options = {"attention_mask": torch.ones_like(idx), "pad_token_id": 0, **sampling}
    load_baseline(name, dtype).generate(idx, max_new_tokens=length, **options)


def time_baseline_job(name="shakespeare"):
    """Time transformers' cached `generate`: a call per preset, with three sequences if sampling."""
    text = create_prompt(name)
    return measure_seconds(
        lambda: [
            generate_with_baseline(name, text, params, sequence_count=3)
            for params in PRESETS.values()
        ]
    )


def measure_p():
    (p,) = measure_medians([time_baseline_job], rounds=3)
    print_timing("P: transformers on the Shakespeare job", p)
    return p


def print_timing(label, elapsed, note=""):
    print(f"{label:<58} {elapsed * 1000:>9,.0f} ms  {note}", flush=True)


def compare_timings(label, timer, baseline_timer, baseline_name, rounds=5):
    elapsed, baseline_elapsed = measure_medians([timer, baseline_timer], rounds)
    print_timing(
        label,
        elapsed,
        f"{baseline_name} {baseline_elapsed * 1000:,.0f} ms: {baseline_elapsed / elapsed:.1f}x",
    )


def format_relative_to_p(elapsed, p):
    return f"{elapsed / p:.2f} P" if elapsed > p / 2 else f"P / {p / elapsed:.1f}"
