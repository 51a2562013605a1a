"""Scoring a text, custom presets and a knob's sweep, against transformers and on each interface."""

import pandas as pd
import torch
from gradio_client import Client

from minigpt import compare, score, sweep
from minigpt.settings import KNOBS, SamplingParams
from tests.benchmarks.common import (
    compare_timings,
    create_prompt,
    generate_with_baseline,
    load_baseline,
    load_cached,
    measure_medians,
    measure_seconds,
    print_timing,
)
from tests.benchmarks.page import open_playground, time_interaction, type_prompt
from tests.support.processes import MINIGPT, check_output

CUSTOM_PRESETS = {"mine": {"temperature": 1.3, "top_k": 4}}


@torch.inference_mode()
def _score_with_baseline(name, text):
    """Build `score`'s table with transformers. Past the context window, each token has its own."""
    lm, baseline = load_cached(name), load_baseline(name)
    ids, context = torch.tensor(lm.tokenizer.encode(text)), lm.model.block_size
    logits = [baseline(ids[None, :-1][:, :context], use_cache=False).logits[0]]
    if len(ids) > context + 1:
        for windows in ids[1:-1].unfold(0, context, 1).split(8):
            logits.append(baseline(windows, use_cache=False, logits_to_keep=1).logits[:, -1])
    log_probs = torch.cat(logits).log_softmax(-1)
    target_log_probs = log_probs.gather(-1, ids[1:, None])
    tokens = [lm.tokenizer.decode_raw([token]) for token in ids[1:].tolist()]
    columns = {
        "probability": target_log_probs[:, 0].exp(),
        "rank": 1 + (log_probs > target_log_probs).sum(-1),
        "nats": -target_log_probs[:, 0],
    }
    return pd.DataFrame({"token": tokens, **columns})


def _sweep_with_baseline():
    for p in KNOBS["top_p"].get_sweep_values():
        generate_with_baseline(
            "shakespeare", create_prompt(), SamplingParams(top_p=p), sequence_count=6
        )


def _compare_with_transformers():
    for name, length in [
        ("shakespeare", 50),
        ("shakespeare", 500),
        ("shakespeare", 1000),
        ("korean", 500),
        ("distilbert/distilgpt2", 1000),
        ("HuggingFaceTB/SmolLM2-135M", 1000),
    ]:
        corpus_name = "korean" if name == "korean" else "shakespeare"
        compare_timings(
            f"score, {name}, {length} characters",
            lambda n=name, corpus=corpus_name, size=length: measure_seconds(
                score, load_cached(n), create_prompt(corpus, size)
            ),
            lambda n=name, corpus=corpus_name, size=length: measure_seconds(
                _score_with_baseline, n, create_prompt(corpus, size)
            ),
            "transformers",
            rounds=9,
        )
    compare_timings(
        "sweep of top-p",
        lambda: measure_seconds(sweep, load_cached("shakespeare"), create_prompt(), knob="top_p"),
        lambda: measure_seconds(_sweep_with_baseline),
        "transformers",
        rounds=3,
    )


def benchmark_experiments():
    _compare_with_transformers()
    lm = load_cached("shakespeare")
    with open_playground() as (playground, server):
        client = Client(server.url, verbose=False)

        def time_endpoint(name, text, **options):
            return measure_seconds(client.predict, text, **options, api_name=name)

        def time_pin(text):
            type_prompt(playground, text)
            return time_interaction(playground, "[data-action=pin][data-value=A]", "#ratings-body")

        def time_knob_sweep(text):
            type_prompt(playground, text)
            return time_interaction(playground, "[role=tab][data-tab-id=sweep]", "#sweep-body")

        playground.open_tab("sweep")
        playground("#sweep-knob").select_option("top_p")
        playground("#held").wait_for()
        for n in (20, 300):
            timers = {
                "presets, Python": lambda text: measure_seconds(
                    compare, lm, text, presets=CUSTOM_PRESETS
                ),
                "presets, command": lambda text: measure_seconds(
                    check_output, *MINIGPT, "compare", text, "--preset", "top_k=4"
                ),
                "presets, HTTP": lambda text: time_endpoint(
                    "/compare", text, presets=CUSTOM_PRESETS
                ),
                "presets, page": lambda text: (
                    time_pin(text),
                    playground.run_and_wait(lambda: playground.click_action("unpin")),
                )[0],
                "sweep, Python": lambda text: measure_seconds(sweep, lm, text, knob="top_p"),
                "sweep, command": lambda text: measure_seconds(
                    check_output, *MINIGPT, "sweep", text, "--knob", "top_p"
                ),
                "sweep, HTTP": lambda text: time_endpoint("/sweep", text, knob="top_p"),
                "sweep, page": time_knob_sweep,
            }
            for label, timer in timers.items():
                (elapsed,) = measure_medians(
                    [lambda f=timer, size=n: f(create_prompt(length=size))], rounds=3
                )
                print_timing(f"{label}, prompt of {n}", elapsed)

        type_prompt(playground, create_prompt())
        playground.click_action("showScoring", "open")
        playground("#scored-greedy").wait_for()
        for n in (50, 450, 2000):
            timers = {
                "Python": lambda text: measure_seconds(score, lm, text),
                "command": lambda text: measure_seconds(check_output, *MINIGPT, "score", text),
                "HTTP": lambda text: time_endpoint("/score", text),
                "page": lambda text: time_interaction(
                    playground, "#continuation", "#scores-body", text
                ),
            }
            for label, timer in timers.items():
                (elapsed,) = measure_medians(
                    [lambda f=timer, size=n: f(create_prompt(length=size))], rounds=3
                )
                print_timing(f"score, {label}, text of {n}", elapsed)
