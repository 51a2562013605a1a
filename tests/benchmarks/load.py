"""Concurrent clients on loopback: a class of 30, the costliest request, and a soak test."""

import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import psutil

from minigpt import compare
from tests.benchmarks.common import (
    create_prompt,
    format_relative_to_p,
    load_cached,
    measure_medians,
    measure_p,
    measure_seconds,
    print_timing,
    time_baseline_job,
)
from tests.support.api_client import ApiClient, disconnect_after_start
from tests.support.processes import start_server

USER_KNOBS = {"temperature": 0.8, "top_k": 10, "top_p": 0.9}


def get_processes(server):
    main = psutil.Process(server.process.pid)
    return [main, *main.children(recursive=True)]


def _get_rss_megabytes(processes):
    """Return total RSS, in which shared libraries count once per process."""
    return sum(process.memory_info().rss for process in processes) / 1e6


def get_pss_megabytes(processes):
    """Return total PSS, in which shared pages count once. Slow to read, and Linux only."""
    return sum(getattr(process.memory_full_info(), "pss", 0) for process in processes) / 1e6


def _stream_completions(api_client, payload):
    """Return the last event, the time when the first seed finished, and the time when all did."""
    pending_rows = None
    for event in api_client.stream_events("stream_completions", payload):
        if "metadata" in event:
            pending_rows = {group["rows"][0] for group in event["metadata"]["groups"].values()}
        if pending_rows:
            pending_rows -= {row for row, *_, metrics in event["deltas"] if metrics}
            foreground_time = time.perf_counter()
    return event, foreground_time, time.perf_counter()


def _run_class_round(api_client, processes, name, through_page, prompts=None):
    """Time 30 users until all have their custom completion, all seven shown, and the ratings."""
    prompts = prompts or [create_prompt(name) for _ in range(30)]

    def simulate_user(text):
        if not through_page:
            records = api_client.compare(text, name)["data"][0]
            return [record["text"] for record in records], [time.perf_counter()] * 3
        payload = {"prompt": text, "model": name}
        presets_future = pool.submit(_stream_completions, api_client, payload | {"presets": True})
        _, custom_time, custom_rated_time = _stream_completions(api_client, payload | USER_KNOBS)
        presets, foreground_time, rated_time = presets_future.result()
        timestamps = (
            custom_time,
            max(custom_time, foreground_time),
            max(custom_rated_time, rated_time),
        )
        return [record["text"] for record in presets["records"]], timestamps

    slider_latencies, peak = [0], 0
    with ThreadPoolExecutor(60) as pool:
        start = time.perf_counter()
        futures = [pool.submit(simulate_user, text) for text in prompts]
        while wait(futures, timeout=0.1).not_done:
            payload = {"prompt": create_prompt(name), "model": name, **USER_KNOBS}
            slider_latencies.append(measure_seconds(api_client.call, "explain_position", payload))
            peak = max(peak, _get_rss_megabytes(processes))
    texts, timestamps = zip(*(future.result() for future in futures), strict=True)
    expected = {text: list(compare(load_cached(name), text).text) for text in set(prompts)}
    mismatches = sum(actual != expected[text] for actual, text in zip(texts, prompts, strict=True))
    custom_time, foreground_time, rated_time = (
        max(column) - start for column in zip(*timestamps, strict=True)
    )
    return rated_time, foreground_time, custom_time, max(slider_latencies), peak, mismatches


def _run_slider_round(api_client, name):
    """Each user requests a completion and its table, and the next as soon as it finishes."""

    def simulate_user(text):
        latencies = []
        for step in range(10, 20):
            payload = {"prompt": text, "model": name, **USER_KNOBS, "temperature": step / 20}
            table = pool.submit(api_client.call, "explain_position", payload)
            latencies.append(
                measure_seconds(api_client.call, "stream_completions", payload | {"runs": 1})
            )
            assert "html" in table.result()
        return latencies

    with ThreadPoolExecutor(60) as pool:
        prompts = [create_prompt(name, random.randint(5, 60)) for _ in range(30)]
        latencies = [
            latency
            for user_latencies in pool.map(simulate_user, prompts)
            for latency in user_latencies
        ]
    return statistics.median(latencies), max(latencies)


def benchmark_classroom():
    """P is measured again before every round, because the machine's speed drifts."""
    time_baseline_job()
    with start_server() as server:
        api_client, processes = ApiClient(server.url), get_processes(server)

        def run_rounds(timer):
            rounds = [(time_baseline_job(), *timer()) for _ in range(5)]
            return zip(*rounds, strict=True)

        for name, through_page, same_prompt in [
            ("shakespeare", True, False),
            ("shakespeare", False, False),
            ("korean", True, False),
            ("shakespeare", True, True),
            ("shakespeare", False, True),
        ]:
            *times, peaks, mismatches = run_rounds(
                lambda n=name, through_page=through_page, same_prompt=same_prompt: _run_class_round(
                    api_client, processes, n, through_page, [create_prompt(n)] * 30 * same_prompt
                )
            )
            p, *times = map(statistics.median, times)
            print(
                f"30 users, {name}, {'page' if through_page else '/compare'}"
                f"{', one prompt' * same_prompt}: P {p * 1000:,.0f} ms; "
                f"{sum(mismatches)} mismatches; "
                f"peak RSS {max(peaks):.0f} MB, PSS after {get_pss_megabytes(processes):.0f}"
            )
            names = (
                "all ratings",
                "all foreground completions",
                "all custom completions",
                "slowest slider",
            )
            for label, elapsed in zip(names, times, strict=True):
                if through_page or "completions" not in label:
                    print_timing(f"  {label}", elapsed, format_relative_to_p(elapsed, p))
        for name in ("shakespeare", "korean"):
            p, *latencies = map(
                statistics.median, run_rounds(lambda n=name: _run_slider_round(api_client, n))
            )
            for label, elapsed in zip(("median", "longest"), latencies, strict=True):
                print_timing(
                    f"30 users dragging, {name}: {label} latency",
                    elapsed,
                    format_relative_to_p(elapsed, p),
                )


def _run_under_load(server, api_client, name, payload, p):
    """Time ordinary requests while another client repeats the costliest allowed sweep."""
    stop_event = threading.Event()

    def sweep_until_stopped():
        while not stop_event.is_set():
            with closing(
                api_client.stream_events(
                    "run_sweep", payload | {"model": name, "seed": random.randrange(10**6)}
                )
            ) as events:
                for event in events:
                    assert "error" not in event
                    if stop_event.is_set():
                        break

    def time_same_model():
        return measure_seconds(
            api_client.call,
            "stream_completions",
            {"prompt": create_prompt(), "model": name, "presets": True},
        )

    (unloaded_seconds,) = measure_medians([time_same_model], rounds=3)
    with ThreadPoolExecutor(1) as pool:
        sweep_future = pool.submit(sweep_until_stopped)
        time.sleep(1)
        generate_latencies, slider_latencies = [], []
        for _ in range(10):
            generate_latencies.append(
                measure_seconds(
                    api_client.call,
                    "stream_completions",
                    {"prompt": create_prompt(), "presets": True},
                )
            )
            time.sleep(random.random() / 4)
            slider_latencies.append(
                measure_seconds(api_client.call, "explain_position", {"prompt": create_prompt()})
            )
        loaded_seconds = max(time_same_model() for _ in range(3))
        class_seconds, *_, mismatches = _run_class_round(
            api_client, get_processes(server), "shakespeare", True
        )
        stop_event.set()
        sweep_future.result()
    assert server.wait_until_idle(timeout=10)
    print_timing(
        f"under load on {name}: slowest of ten requests",
        max(generate_latencies),
        format_relative_to_p(max(generate_latencies), p),
    )
    print_timing(
        f"under load on {name}: slowest of ten sliders",
        max(slider_latencies),
        format_relative_to_p(max(slider_latencies), p),
    )
    print_timing(
        f"under load on {name}: slowest of three on that model",
        loaded_seconds,
        f"alone {unloaded_seconds * 1000:,.0f} ms",
    )
    print_timing(
        f"under load on {name}: 30 users",
        class_seconds,
        f"{format_relative_to_p(class_seconds, p)}; {mismatches} mismatches",
    )


def benchmark_costliest_request():
    p, gpt2 = measure_p(), "openai-community/gpt2"
    with start_server("--model", "shakespeare", "--model", gpt2) as server:
        api_client = ApiClient(server.url)
        for name, text, length in [
            ("shakespeare", create_prompt(length=2000), 590),
            (gpt2, create_prompt("korean", 2000), 512),  # several times GPT-2's context window
        ]:
            _run_under_load(server, api_client, name, {"prompt": text, "max_new_tokens": length}, p)


def _send_random_request(api_client, seed):
    """Send one request of a random kind. Return whether it ended as expected."""
    rng = random.Random(seed)
    name = rng.choice(["shakespeare", "korean"])
    payload = {"prompt": create_prompt(name, rng.randint(1, 80)), "model": name, "seed": seed}
    payload["presets"] = True
    invalid_fields = rng.choice(
        [{"prompt": "a" * 3000}, {"model": "/etc"}, {"runs": 0}, {"seed": "x"}]
    )
    weighted_actions = [
        (20, lambda: "done" in api_client.call("stream_completions", payload)),
        (10, lambda: len(api_client.compare(payload["prompt"], name)["data"][0]) == 18),
        (30, lambda: "html" in api_client.call("explain_position", payload)),
        (10, lambda: "html" in api_client.call("inspect_model", payload)),
        (3, lambda: "done" in api_client.call("run_sweep", payload | {"max_new_tokens": 40})),
        (
            12,
            lambda: (
                api_client.call("stream_completions", payload | invalid_fields)["error"]["key"]
                != "error.worker"
            ),
        ),
        (3, lambda: api_client.post("/call/v2/generate", {"promt": "a"}).status_code == 422),
        (
            9,
            lambda: disconnect_after_start(
                api_client.stream_events("stream_completions", payload | {"max_new_tokens": 600})
            ),
        ),
        (
            3,
            lambda: disconnect_after_start(
                api_client.stream_queue_messages("compare", [payload["prompt"], name, seed, 600])
            ),
        ),
    ]
    weights, actions = zip(*weighted_actions, strict=True)
    return rng.choices(actions, weights)[0]()


def run_soak_test():
    with start_server() as server, ThreadPoolExecutor(8) as pool:
        api_client, processes, memory, outcomes = (
            ApiClient(server.url),
            get_processes(server),
            [],
            [],
        )
        for seeds in (range(300), range(300, 1300)):  # warm-up, then the soak
            start = time.perf_counter()
            outcomes += pool.map(
                lambda seed: _send_random_request(api_client, seed), seeds, timeout=600
            )
            elapsed = time.perf_counter() - start
            assert server.wait_until_idle(timeout=10), "abandoned work is still running"
            memory.append(_get_rss_megabytes(processes))
        errors = outcomes.count(False) + server.log.count("Traceback")
        growth = f"{memory[0]:.0f} -> {memory[1]:.0f} MB ({memory[1] / memory[0] - 1:+.1%})"
        print_timing("1,000 mixed requests", elapsed, f"{errors} unexpected errors; {growth}")
