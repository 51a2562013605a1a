import asyncio
import multiprocessing
import shutil
import sys
import threading
import time
from contextlib import aclosing, closing, suppress
from os.path import dirname
from tempfile import gettempdir

import psutil
import pytest
import torch

from minigpt import compare, load
from minigpt.engine import limits, worker, worker_client
from minigpt.engine.engine import Engine
from minigpt.engine.protocol import PREEMPT, Reply
from minigpt.engine.snapshot import Snapshot
from minigpt.experiments.builders import build_compare_request
from minigpt.experiments.requests import Task
from tests.engine.helpers import create_request, get_texts, run_concurrently, run_request
from tests.support.api_client import ApiClient
from tests.support.pretrained_models import save_tiny_pretrained
from tests.support.processes import ROOT, create_edited_checkout, start_server

COSTLY = "a" * 600  # with 500 new tokens, the window slides at every step


async def generate_texts(engine, prompt, max_new_tokens=30):
    return get_texts(
        await run_request(engine, create_request(engine, prompt, None, max_new_tokens))
    )


def kill_workers(engine):
    for client in engine.workers:
        client.process.kill()
        client.process.join()


def test_quick_requests_finish_while_a_costly_one_runs(engine, shakespeare):
    prompts = [f"{'O' * i} my" for i in range(12)]

    async def run_scenario():
        costly = asyncio.create_task(generate_texts(engine, COSTLY, 500))
        results = await asyncio.gather(*(generate_texts(engine, prompt) for prompt in prompts))
        assert not costly.done()
        costly.cancel()
        with pytest.raises(asyncio.CancelledError):
            await costly
        return results

    assert asyncio.run(run_scenario()) == [list(compare(shakespeare, p, 30).text) for p in prompts]
    assert engine.backlog == 0


def test_quick_queue_overtakes_the_slow_queue_in_mid_step(monkeypatch):
    """The slow job's only step cannot end until the quick job has run."""
    started, overtaken = threading.Event(), threading.Event()
    functions = {"slow": lambda lm: started.set() or overtaken.wait(30), "quick": lambda lm: "done"}
    monkeypatch.setattr(worker, "FUNCTIONS", functions)
    monkeypatch.setattr(worker.torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(worker.gc, "freeze", lambda: None)
    (quick, quick_end), (slow, slow_end) = multiprocessing.Pipe(), multiprocessing.Pipe()
    ends = {"quick": quick_end, "slow": slow_end}
    threading.Thread(target=worker.run_queues, args=(ends, {"m": None}), daemon=True).start()
    with quick, slow:
        slow.send((0, Task("slow", "m", (), 170)))
        assert started.wait(30)
        quick.send((1, Task("quick", "m", (), 6)))
        assert quick.recv().outputs == ["done"]
        overtaken.set()
        assert slow.recv().outputs == [True]


def test_worker_resumes_a_preempted_job_and_frees_a_cancelled_one(monkeypatch):
    monkeypatch.setattr(worker, "TIME_SLICE_SECONDS", 60)
    server_end, worker_end = multiprocessing.Pipe()
    task, closed = Task("f", "m", (), 1, output_count=9), threading.Event()

    def count_and_preempt(task):
        try:
            for i in range(9):
                server_end.send(PREEMPT)
                yield i
        finally:
            closed.set()

    threading.Thread(target=worker.run_queue, args=(worker_end, count_and_preempt)).start()
    with server_end:
        for i in range(2):
            server_end.send((7, task))
            assert server_end.recv() == Reply(7, [i], is_finished=False)
        assert not closed.is_set()
        server_end.send(7)
        assert closed.wait(30)


def test_request_stops_when_its_client_disconnects(engine):
    answers = iter([False, False, True])

    async def is_disconnected():
        return next(answers)

    with pytest.raises(ValueError, match="Stopped"):
        asyncio.run(
            run_request(engine, create_request(engine, COSTLY, None, 500), (), is_disconnected)
        )
    assert engine.backlog == 0


def test_waiting_jobs_are_spread_over_both_workers(engine, shakespeare, monkeypatch):
    prompts, finished_by = [f"{'O' * i} me" for i in range(6)], set()
    for client in engine.workers:
        monkeypatch.setattr(
            client,
            "on_reply",
            lambda reply, c=client: finished_by.add(c) or engine.scheduler.process_reply(reply),
        )
    requests = run_concurrently(engine, [create_request(engine, p, None, 200) for p in prompts])
    assert list(map(get_texts, requests)) == [list(compare(shakespeare, p).text) for p in prompts]
    assert finished_by == set(engine.workers)


def test_closing_a_stream_cancels_its_jobs(engine):
    async def run_scenario():
        async with aclosing(
            engine.stream_request(create_request(engine, COSTLY, None, 500))
        ) as updates:
            await anext(updates)
            assert engine.backlog > 1000

    asyncio.run(run_scenario())
    assert engine.backlog == 0


def test_request_beyond_the_limit_is_rejected(engine, monkeypatch):
    async def run_scenario():
        calls = (generate_texts(engine, "a") for _ in range(3))
        return await asyncio.gather(*calls, return_exceptions=True)

    monkeypatch.setattr(limits, "MAX_REQUESTS", 2)
    first, second, third = asyncio.run(run_scenario())
    assert first == second and third.message.key == "error.busy"


def test_dead_worker_fails_its_request_and_is_replaced(engine, shakespeare):
    async def run_scenario():
        interrupted = asyncio.create_task(generate_texts(engine, COSTLY, 500))
        await asyncio.sleep(0.1)
        kill_workers(engine)
        with pytest.raises(ValueError, match="failed"):
            await interrupted
        return await generate_texts(engine, "So")

    assert asyncio.run(run_scenario()) == list(compare(shakespeare, "So", 30).text)


def test_closing_the_engine_fails_running_and_waiting_requests(lm):
    async def run_scenario():
        tasks = [asyncio.create_task(generate_texts(engine, f"{i * 'O'} a", 200)) for i in range(4)]
        await asyncio.sleep(0)
        engine.close()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 30)

    engine = Engine([], in_memory=[lm])
    assert {error.message.key for error in asyncio.run(run_scenario())} == {"error.worker"}


@pytest.mark.subprocess
@pytest.mark.parametrize("change", ["retrained", "deleted"])
def test_replacement_worker_has_the_models_from_startup(tmp_path, change):
    file, directory = tmp_path / "m.safetensors", save_tiny_pretrained(tmp_path / "directory")
    shutil.copy(ROOT / "tests/fixtures/format-1.safetensors", file)
    names = [str(file), "shakespeare", str(directory)]
    expected = [list(compare(load(name), "a cat", 9).text) for name in names]
    with closing(Engine(names, worker_count=2)) as engine:
        infos = engine.get_model_infos()
        if change == "retrained":
            shutil.copy(ROOT / "checkpoints/korean.safetensors", file)
            save_tiny_pretrained(directory, num_hidden_layers=1)
        else:
            shutil.rmtree(tmp_path)
        kill_workers(engine)
        requests = [build_compare_request(info, "a cat", max_new_tokens=9) for info in infos]
        assert list(map(get_texts, run_concurrently(engine, requests))) == expected


@pytest.mark.subprocess
def test_replacement_worker_runs_the_code_from_startup(tmp_path, shakespeare):
    options = create_edited_checkout(tmp_path, {})
    package = options["cwd"] / "minigpt"
    with start_server("--model", "shakespeare", "--workers", 1, **options) as server:
        api_client = ApiClient(server.url)
        source = (package / "model.py").read_text(encoding="utf-8")
        (package / "model.py").write_text(source.replace("x + self", "x - self"), encoding="utf-8")
        (package / "settings.py").write_text("syntax error", encoding="utf-8")
        (package / "sampling.py").unlink()
        (process,) = server.get_workers()
        process.kill()
        api_client.compare("a", max_new_tokens=1)  # fails if it arrives before the exit is detected
        records = api_client.compare("So", max_new_tokens=20)["data"][0]
    assert [record["text"] for record in records] == list(compare(shakespeare, "So", 20).text)


@pytest.mark.subprocess
@pytest.mark.parametrize("failure", ["spawn", "exit"])
def test_retry_returns_while_replacement_fails_to_start(monkeypatch, shakespeare, failure):
    def raise_os_error(process):
        raise OSError("Cannot allocate memory")

    def retry_request():
        return asyncio.run(asyncio.wait_for(generate_texts(engine, "So"), 120))

    with closing(Engine(["shakespeare"], worker_count=1)) as engine:
        engine.get_model_infos()
        kill_workers(engine)
        with monkeypatch.context() as patch:
            if failure == "spawn":
                patch.setattr(multiprocessing.context.SpawnProcess, "start", raise_os_error)
            else:
                patch.setattr(worker_client, "run_process", abs)  # raises TypeError in the child
            for _ in range(3):
                with pytest.raises(ValueError, match="worker process"):
                    retry_request()
        assert retry_request() == list(compare(shakespeare, "So", 30).text)


@pytest.mark.subprocess
@pytest.mark.parametrize("worker_count", [1, 2])
def test_waiting_requests_end_after_one_failed_start(monkeypatch, shakespeare, worker_count):
    """They fail if no worker is left, and otherwise the other worker runs them."""
    prompts, starts = [f"{'O' * count} a" for count in range(8)], []

    def fail_to_start(process):
        starts.append(process)
        raise OSError("Cannot allocate memory")

    async def run_scenario():
        calls = (generate_texts(engine, prompt, 5) for prompt in prompts)
        return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 120)

    with closing(Engine(["shakespeare"], worker_count)) as engine:
        engine.get_model_infos()
        engine.workers[0].process.kill()
        engine.workers[0].process.join()
        monkeypatch.setattr(multiprocessing.context.SpawnProcess, "start", fail_to_start)
        results = asyncio.run(run_scenario())
    if worker_count == 1:
        assert {error.message.key for error in results} == {"error.worker"} and starts
    else:
        assert results == [list(compare(shakespeare, prompt, 5).text) for prompt in prompts]
        assert len(starts) == 1


def test_closed_pipe_is_detected_without_an_event_loop(lm):
    """A worker that fails closes its pipes before its process exits."""
    with closing(Engine([], in_memory=[lm])) as engine:
        (client,) = engine.workers
        client.send("quick", None)  # ends that queue's thread
        assert client._pipe_closed.wait(30) and client.is_alive()
        client.send("slow", None)
        texts = asyncio.run(asyncio.wait_for(generate_texts(engine, "So"), 60))
    assert texts == list(compare(lm, "So", 30).text)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's map of a process's memory")
def test_no_worker_copies_a_hub_models_weights(distilgpt2):
    weights = sum(weight.nbytes for weight in distilgpt2.model.parameters())
    with closing(Engine(["distilbert/distilgpt2"], worker_count=2)) as engine:
        asyncio.run(generate_texts(engine, "Hello", 3))
        for client in engine.workers:
            maps = psutil.Process(client.process.pid).memory_maps(grouped=False)
            (mapped,) = [m for m in maps if dirname(m.path) == gettempdir() and m.size > weights]
            assert mapped.rss > 0.9 * weights and mapped.anonymous == 0
            assert sum(m.anonymous for m in maps) < weights


def test_snapshot_keeps_tied_weights_strides_and_dtypes(lm):
    up = lm.model.blocks[0].mlp.up
    up.weight.data = up.weight.data.T.contiguous().T
    extras = [
        torch.tensor(3),
        torch.ones(3).bool(),
        torch.empty(0),
        torch.rand(5, 4).bfloat16()[1:, ::2],
    ]
    for i, tensor in enumerate([*extras, torch.rand(2, 3, 4).permute(1, 2, 0)]):
        lm.model.register_buffer(f"extra{i}", tensor)
    with closing(Snapshot()) as snapshot:
        snapshot.write_models([lm])
        snapshot.write_signal.close()
        model = snapshot.read_models()[0].model
    torch.testing.assert_close(model.state_dict(), lm.model.state_dict(), atol=0, rtol=0)
    assert model.lm_head.weight is model.tok_emb.weight
    assert model.blocks[0].mlp.up.weight.stride() == up.weight.stride()


@pytest.mark.subprocess
def test_busy_workers_exit_quietly_when_the_server_is_killed():
    with start_server(env={"CPU_CORES": "1"}) as server:
        (process,) = server.get_workers()
        next(call := ApiClient(server.url).stream_queue_messages("compare", [COSTLY, None, 0, 500]))
        server.wait_until_busy()
        server.process.kill()
        deadline = time.monotonic() + 30
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, "the worker outlived its server"
                time.sleep(0.1)
        call.close()
        assert "terminate called" not in server.log and "Traceback" not in server.log
