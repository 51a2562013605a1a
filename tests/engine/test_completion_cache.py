"""Equal sequences are generated once, foreground ones first, and neither changes any token."""

import asyncio
import gc
import weakref
from contextlib import aclosing, closing, suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from minigpt.engine import completion_cache
from minigpt.engine.completion_cache import CompletionCache
from minigpt.engine.engine import Engine
from tests.engine.helpers import create_request, run_concurrently, run_request
from tests.support.references import PRESET_KNOBS, generate_reference

OWN = {"own": {"temperature": 0.8}}
LONG_PROMPT = "So " * 200  # untruncated, it makes the window slide at every step


@pytest.fixture
def jobs(engine, monkeypatch):
    """Those that the scheduler gets, from an engine with an empty cache."""
    added, add_job = [], engine.scheduler.add_job
    monkeypatch.setattr(engine.scheduler, "add_job", lambda job: added.append(job) or add_job(job))
    monkeypatch.setattr(engine, "_cache", CompletionCache())
    return added


def get_batch_sizes(jobs):
    return [len(job.task.arguments[1]) for job in jobs]


def get_foreground(request):
    return {indices[0] for indices in request.sequence_indices}


def assert_equals_reference(lm, request):
    start = lm.model, request.prompt.ids, request.max_new_tokens
    for spec, completion in zip(request.sequences, request.completions, strict=True):
        assert completion.ids == generate_reference(*start, spec.seed, **spec.params.to_kwargs())


def test_equal_requests_generate_each_sequence_once(engine, jobs, shakespeare):
    requests = run_concurrently(engine, [create_request(engine) for _ in range(30)])
    requests += run_concurrently(engine, [create_request(engine)])  # after the others finished
    assert sum(get_batch_sizes(jobs)) == 16
    assert all(request.to_records() == requests[0].to_records() for request in requests)
    assert_equals_reference(shakespeare, requests[-1])


def test_only_uncached_sequences_are_generated(engine, jobs, shakespeare):
    run_concurrently(engine, [create_request(engine)])
    pinned = create_request(engine, presets=PRESET_KNOBS | {"F": OWN["own"]})
    for request in (pinned, create_request(engine, seed=1)):
        assert_equals_reference(shakespeare, *run_concurrently(engine, [request]))
    assert sum(get_batch_sizes(jobs)) == 16 + 3 + 5  # greedy does not depend on the seed


@pytest.mark.parametrize(
    "change", [{"prompt": "A "}, {"max_new_tokens": 21}, {"seed": 9}, {"first_tokens": [5]}]
)
def test_every_input_of_a_completion_is_in_its_key(engine, jobs, change):
    first, second = (create_request(engine, presets=OWN, runs=1, **c) for c in ({}, change))
    run_concurrently(engine, [first, second])
    assert get_batch_sizes(jobs) == [1, 1]
    assert first.completions[0].ids != second.completions[0].ids


def create_slow_request(engine, presets=OWN, max_new_tokens=100, runs=1):
    return create_request(engine, LONG_PROMPT, presets, max_new_tokens, runs=runs, truncate=False)


@pytest.mark.parametrize("cancelled_index", [0, 1])
def test_shared_job_outlives_one_of_its_subscribers(engine, jobs, shakespeare, cancelled_index):
    requests = [create_slow_request(engine) for _ in range(2)]

    async def run_scenario():
        tasks = [asyncio.create_task(run_request(engine, request)) for request in requests]
        while not requests[0].completions[0].ids:
            await asyncio.sleep(0.005)
        assert tasks.pop(cancelled_index).cancel()
        return await tasks[0]

    assert_equals_reference(shakespeare, asyncio.run(run_scenario()))
    assert get_batch_sizes(jobs) == [1] and engine.backlog == 0


def test_cancelled_completion_is_generated_again(engine, jobs, shakespeare):
    cancelled, repeated = (create_slow_request(engine) for _ in range(2))

    async def run_scenario():
        async with aclosing(engine.stream_request(cancelled)) as updates:
            await anext(updates)
        assert engine.backlog == 0
        await run_request(engine, repeated)

    asyncio.run(run_scenario())
    assert 0 < len(cancelled.completions[0].ids) < 100
    assert_equals_reference(shakespeare, repeated)


def test_single_sequence_does_not_join_a_large_batch(engine, jobs):
    large, single = (
        create_slow_request(engine, None, 300, 3),
        create_slow_request(engine, {"C": {}}, 300),
    )

    async def run_scenario():
        streams = [engine.stream_request(request) for request in (large, single)]
        async with aclosing(streams[0]), aclosing(streams[1]):
            await anext(streams[0]), await anext(streams[1])

    asyncio.run(run_scenario())
    assert sum(get_batch_sizes(jobs)) == 17 and single.completions[0] not in large.completions


def test_foreground_sequence_does_not_join_a_background_job(engine, jobs):
    first, second = (create_request(engine, presets=OWN, seed=seed) for seed in (0, 1))

    async def run_scenario():
        await asyncio.gather(*(run_request(engine, r, get_foreground(r)) for r in (first, second)))

    asyncio.run(run_scenario())
    assert [s.seed for job in jobs if job.is_foreground for s in job.task.arguments[1]] == [0, 1]
    assert second.completions[1] is first.completions[2]


def test_cached_completion_does_not_keep_its_batch_alive(engine, monkeypatch):
    monkeypatch.setattr(completion_cache, "MAX_TOKENS", 200)
    (request,) = run_concurrently(engine, [create_request(engine, "Once")])
    references = list(map(weakref.ref, request.completions))
    del request
    gc.collect()
    assert sum(reference() is not None for reference in references) == 1


def test_least_recently_used_completion_is_evicted(engine, jobs, monkeypatch):
    monkeypatch.setattr(completion_cache, "MAX_TOKENS", 2 * (completion_cache._ENTRY_OVERHEAD + 21))
    for prompt in "abacab":
        run_concurrently(engine, [create_request(engine, prompt, OWN, runs=1)])
    tokenizer = engine.get_model_infos()[0].tokenizer
    assert [tokenizer.decode(job.task.arguments[0]) for job in jobs] == list("abcb")


def test_model_in_memory_is_not_cached_across_a_weight_change(lm):
    with closing(Engine([], in_memory=[lm])) as engine:
        (before,) = run_concurrently(engine, [create_request(engine, "a")])
        with torch.no_grad():
            lm.model.ln_f.weight.data *= -9
        (after,) = run_concurrently(engine, [create_request(engine, "a")])
    assert before.to_records() != after.to_records()
    assert_equals_reference(lm, after)


def test_detokenizer_error_fails_its_request_and_is_not_cached(engine, jobs, monkeypatch):
    request = create_request(engine)
    monkeypatch.setattr(request.completions[0], "add_tokens", lambda token_ids: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_concurrently(engine, [request])
    assert engine.backlog == 0
    (repeated,) = run_concurrently(engine, [create_request(engine)])
    assert all(completion.is_finished for completion in repeated.completions)


def test_own_completion_finishes_before_the_presets_and_the_other_seeds(engine, jobs, monkeypatch):
    monkeypatch.setattr(engine.scheduler, "executors", engine.scheduler.executors[:2])  # one worker
    presets, own = (create_slow_request(engine, each, 80, 3) for each in (None, OWN))
    order = []

    async def record_order(name, request):
        async for _ in engine.stream_request(request, foreground := get_foreground(request)):
            if all(request.completions[i].is_finished for i in foreground) and name not in order:
                order.append(name)
                assert name != "own" or not any(c.is_finished for c in presets.completions)
        order.append("rating")

    async def run_scenario():
        await asyncio.gather(record_order("presets", presets), record_order("own", own))

    asyncio.run(run_scenario())
    assert order == ["own", "presets", "rating", "rating"]


CLIENTS = st.tuples(
    st.sampled_from(["O", "A"]),
    st.lists(st.sampled_from([*map(PRESET_KNOBS.get, "ABC"), OWN["own"]]), min_size=1, max_size=3),
    st.integers(0, 1),  # the seed
    st.sampled_from([0, 0.001, 0.01]),  # seconds until the request is sent
    st.sampled_from([None, None, 0, 0.003]),  # and then until it is cancelled
)


@settings(max_examples=40)
@given(st.lists(CLIENTS, min_size=2, max_size=8))
def test_concurrent_clients_get_the_reference_tokens(engine, shakespeare, clients):
    async def run_client(prompt, knobs, seed, delay, timeout):
        await asyncio.sleep(delay)
        request = create_request(
            engine, prompt, dict(zip("xyz", knobs, strict=False)), 4, seed=seed, runs=2
        )
        with suppress(TimeoutError):
            return await asyncio.wait_for(
                run_request(engine, request, get_foreground(request)), timeout
            )

    async def run_scenario():
        return await asyncio.gather(*(run_client(*client) for client in clients))

    engine._cache = CompletionCache()
    for request, (*_, timeout) in zip(asyncio.run(run_scenario()), clients, strict=True):
        if request or timeout is None:
            assert_equals_reference(shakespeare, request)
    assert engine.backlog == engine._request_count == 0
