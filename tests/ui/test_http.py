"""A server process, through its public endpoints and the page's handlers."""

import json
import re
import socket
import sys
import time
import uuid
from types import SimpleNamespace
from urllib.parse import urlencode

import psutil
import pytest
import torch
from gradio_client import Client
from gradio_client.exceptions import AppError
from hypothesis import given, settings
from hypothesis import strategies as st

from minigpt import compare, next_token_probs, score, sweep
from minigpt.engine import limits
from minigpt.experiments import prompts
from minigpt.experiments.builders import build_sweep_request
from minigpt.settings import KNOBS, PRESETS
from minigpt.ui.playground.controls import SLIDERS
from minigpt.ui.server import address
from tests.support.api_client import ApiClient
from tests.support.inputs import LONG_PROMPT
from tests.support.processes import MINIGPT, ROOT, run_command, start_server
from tests.support.references import generate_reference_text
from tests.ui.helpers import (
    EXTREME_VALUES,
    FIELDS,
    PUBLIC_FIELDS,
    assert_result_or_input_error,
    json_values,
    payloads,
    short_texts,
)


@pytest.fixture(scope="module")
def client(server):
    return Client(server.url, verbose=False)


@pytest.mark.smoke
def test_generate_and_compare_endpoints_match_reference_loop(api_client, shakespeare):
    arguments = {"prompt": "My ", "max_new_tokens": 20, "seed": 3}
    status, (result,) = call_endpoint(api_client, "v2/generate", arguments | {"top_k": 5})
    assert status == "complete"
    assert result["text"] == generate_reference_text(shakespeare, "My ", 20, 3, top_k=5)
    status, (records,) = call_endpoint(api_client, "v2/compare", arguments | {"runs": 1})
    assert status == "complete"
    assert {record["preset"]: record["text"] for record in records} == {
        name: generate_reference_text(shakespeare, "My ", 20, 3, **params.to_kwargs())
        for name, params in PRESETS.items()
    }


def test_endpoints_require_only_a_prompt(client, shakespeare):
    assert set(client.view_api(return_format="dict")["named_endpoints"]) == {
        "/generate",
        "/compare",
        "/next_token",
        "/sweep",
        "/score",
    }
    result = client.predict("’Tis", api_name="/generate")
    assert result["text"] == generate_reference_text(shakespeare, "'Tis", 200, 0)
    assert result["prompt"] == "'Tis" and "’ → '" in result["notices"][0]
    records = client.predict("My ", api_name="/compare")
    assert [record["text"] for record in records] == list(compare(shakespeare, "My ").text)
    table = client.predict("My ", top_k=3, api_name="/next_token")
    logits, _ = shakespeare.model(torch.tensor([shakespeare.tokenizer.encode("My ")]))
    max_prob = next_token_probs(logits[0, -1], top_k=3).max().item()
    assert table["tokens"][0]["probs"][-1] == pytest.approx(max_prob, abs=1e-5)


def test_only_generate_keeps_long_prompt_untruncated(client, shakespeare):
    result = client.predict(LONG_PROMPT, max_new_tokens=30, api_name="/generate")
    assert result["prompt"] == LONG_PROMPT and result["text"] == generate_reference_text(
        shakespeare, LONG_PROMPT, 30, 0
    )
    for endpoint, options in [("/compare", {}), ("/sweep", {"values": [0]})]:
        first, *_ = client.predict(LONG_PROMPT, max_new_tokens=30, api_name=endpoint, **options)
        assert first["prompt"] == LONG_PROMPT[-483:] and "first 1017 tokens" in first["notices"][0]
        assert first["text"] == generate_reference_text(
            shakespeare, LONG_PROMPT[-483:], 30, 0, greedy=True
        )


def test_endpoint_arguments_keep_positions_and_new_knobs_follow(client, api_client, shakespeare):
    endpoints = client.view_api(return_format="dict")["named_endpoints"]
    names = {name: [p["parameter_name"] for p in e["parameters"]] for name, e in endpoints.items()}
    first_names = ["prompt", "model", "temperature", "top_k", "top_p", "greedy"]
    later_names = ["min_p", "repetition_penalty", "temperature_last"]
    later_names += ["frequency_penalty", "presence_penalty"]
    assert names == {
        "/generate": [*first_names, "seed", "max_new_tokens", *later_names, "first_tokens", "chat"],
        "/compare": ["prompt", "model", "seed", "max_new_tokens", "runs", "chat", "presets"],
        "/next_token": [*first_names, *later_names, "chat"],
        "/sweep": [
            "prompt",
            "model",
            "seed",
            "max_new_tokens",
            "runs",
            "chat",
            "knob",
            "values",
            *KNOBS,
        ],
        "/score": ["prompt", "model", "text", "chat", *KNOBS],
    }
    knobs = {"frequency_penalty": 0.1, "presence_penalty": 1.0}
    result = client.predict("My ", **knobs, api_name="/generate")
    assert result["text"] == generate_reference_text(shakespeare, "My ", 200, 0, **knobs)
    result = client.predict("My ", first_tokens="30 27", api_name="/generate")
    assert result["text"] == generate_reference_text(
        shakespeare, "My ", 200, 0, first_tokens=[30, 27]
    )
    table = client.predict("My ", **knobs, api_name="/next_token")
    assert table["stages"] == ["model", *knobs, "temperature", "top_k", "top_p"]
    assert (
        knobs.items()
        <= api_client.call("parse_link", {"query": urlencode(knobs)})["controls"].items()
    )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"prompt": "a" * 2001}, "limit is 2,000"),
        ({"max_new_tokens": 1001}, "1 to 1000"),
        ({"runs": 11}, "1 to 10"),
        ({"prompt": "a" * 600, "max_new_tokens": 1000}, "GFLOP"),
        ({"model": "checkpoints/korean.safetensors"}, "Choose from: shakespeare"),
        ({"model": "distilbert/distilgpt2"}, "Choose from: shakespeare"),
        ({"prompt": 5}, "must be a string"),
    ],
)
def test_compare_endpoint_rejects_arguments_over_limits(client, options, expected_message):
    with pytest.raises(AppError, match=expected_message):
        client.predict(**{"prompt": "a"} | options, api_name="/compare")


def test_compare_sweep_and_score_endpoints_match_python_api(client, api_client, shakespeare):
    def assert_records_match(records, table):
        assert [record["text"] for record in records] == list(table.text)
        assert [record["surprise"] for record in records] == pytest.approx(
            list(table.surprise), abs=1e-4
        )

    presets = {"mine": {"temperature": 1.3, "top_k": 4}, "path": {}, "meta": {"greedy": True}}
    records = client.predict("My ", presets=presets, api_name="/compare")
    assert_records_match(records, compare(shakespeare, "My ", presets=presets))
    assert call_endpoint(api_client, "v2/compare", {"prompt": "My ", "presets": presets})[1] == [
        records
    ]
    options = {"max_new_tokens": 9, "knob": "top_p", "values": [0.6, 0.8], "temperature": 1.5}
    records = client.predict("My ", **options, api_name="/sweep")
    assert_records_match(records, sweep(shakespeare, "My ", **options))
    assert all(record["held"] == {"temperature": 1.5} for record in records)
    assert_records_match(
        client.predict("O", max_new_tokens=3, api_name="/sweep"), sweep(shakespeare, "O", 3)
    )

    for response, table in [
        (client.predict("My lord", api_name="/score"), score(shakespeare, "My lord", top_k=0)),
        (
            client.predict("My ", text="zeal" * 140, top_k=3, api_name="/score"),
            score(shakespeare, "zeal" * 140, "My ", top_k=3),
        ),
    ]:
        assert response["surprise"] == pytest.approx(table.surprise.mean(), abs=1e-4)
        tokens = [
            (token["token"], token["rank"], token["cut_by"] or "") for token in response["tokens"]
        ]
        assert tokens == [*zip(table.token, table["rank"], table.cut_by.fillna(""), strict=True)]


@pytest.mark.parametrize(
    ("endpoint", "options", "expected_message"),
    [
        ("compare", {"presets": {str(i): {} for i in range(13)}}, "limit is 12"),
        ("compare", {"presets": {"a": {"topk": 1}}}, "called 'topk'"),
        (
            "compare",
            {"presets": {"path": "README.md", "meta": {"_type": "gradio.FileData"}}},
            "must be a dict",
        ),
        ("compare", {"presets": "A"}, "must be a dict"),
        ("compare", {"presets": {"\ud800": {}}}, "must be a dict"),
        ("sweep", {"knob": "top_p", "values": [0.5] * 13}, "limit is 12"),
        ("sweep", {"knob": "top_k", "values": [10**400], "max_new_tokens": 1}, "top_k"),
        ("sweep", {"runs": 11}, "1 to 10"),
        ("score", {"text": "a" * 2001}, "limit is 2,000"),
        ("score", {"text": ""}, "no token to score"),
    ],
)
def test_endpoint_error_names_invalid_argument(api_client, endpoint, options, expected_message):
    status, response = call_endpoint(api_client, f"v2/{endpoint}", {"prompt": "a"} | options)
    assert status == "error" and expected_message in response["error"]


@given(payload=payloads | json_values)
def test_quiz_returns_result_or_input_error_for_any_payload(api_client, payload):
    assert_result_or_input_error(api_client.call("create_quiz", payload))


def test_quiz_survives_huge_integer_and_lone_surrogate(api_client):
    for field in FIELDS:
        for value in EXTREME_VALUES:
            assert_result_or_input_error(api_client.call("create_quiz", {field: value}))


def call_endpoint(api_client, path, body):
    """POST the arguments, then GET the result, as with curl. Return its status and JSON."""
    response = api_client.post(f"/call/{path}", body)
    if not response.is_success:
        return response.status_code, response.json()
    lines = api_client.http.get(f"/call/{path}/{response.json()['event_id']}").text.split("\n")
    return lines[0].removeprefix("event: "), json.loads(lines[1].removeprefix("data: "))


def test_raw_http_call_applies_default_arguments(api_client, shakespeare):
    for path, body in [("generate", {"data": ["My "]}), ("v2/generate", {"prompt": "My "})]:
        status, (record,) = call_endpoint(api_client, path, body)
        assert (status, record["text"]) == (
            "complete",
            generate_reference_text(shakespeare, "My ", 200, 0),
        )


FILE_DATA = {"path": "README.md", "meta": {"_type": "gradio.FileData"}}


@pytest.mark.parametrize(
    ("path", "body", "expected_message"),
    [
        ("v2/generate", {"prompt": "a", "temprature": 1}, "no argument called 'temprature'"),
        ("v2/compare", {"seed": 1}, "needs a prompt"),
        ("v2/generate", {"prompt": FILE_DATA}, "prompt must be a single value"),
        ("compare", {"data": ["a", FILE_DATA]}, "model must be a single value"),
        ("compare", {"data": ["a"] * 8}, "at most 7 arguments, not 8"),
        ("ablate", {"data": ["a"]}, "Choose from: generate, compare, next_token"),
        ("generate", {"data": ["a"], "session_hash": "s" * 65}, "Invalid field session_hash"),
    ],
)
def test_malformed_call_gets_422_with_cause(api_client, path, body, expected_message):
    status, response = call_endpoint(api_client, path, body)
    assert status == 422 and expected_message in response["detail"]


@pytest.mark.parametrize("endpoint", ["generate", "compare", "next_token"])
@given(
    arguments=st.dictionaries(st.sampled_from(PUBLIC_FIELDS), json_values, max_size=2),
    prompt=short_texts,
)
@settings(max_examples=40)
def test_endpoint_returns_result_or_names_invalid_argument(api_client, endpoint, arguments, prompt):
    length_option = {} if endpoint == "next_token" else {"max_new_tokens": 2}
    status, response = call_endpoint(
        api_client, f"v2/{endpoint}", {"prompt": prompt} | length_option | arguments
    )
    if status == "complete":
        assert "notices" in json.dumps(response)
    else:
        assert any(name in (response.get("error") or response["detail"]) for name in arguments)


@given(body=st.fixed_dictionaries(dict.fromkeys(["fn_index", "data"], json_values)) | json_values)
def test_malformed_queue_join_is_not_a_server_error(api_client, body):
    if isinstance(body, dict):
        body |= {"session_hash": "s"}
    assert api_client.post("/queue/join", body).status_code in (200, 422)


def test_handler_route_requires_json_and_limits_body_size(server, api_client):
    assert api_client.http.post(f"{server.url}/page/ping", content="{}").status_code == 404
    assert api_client.post(f"{server.url}/page/nothing", {}).status_code == 404
    assert (
        api_client.post(
            f"{server.url}/page/stream_completions", {"prompt": "a" * 2**20}
        ).status_code
        == 413
    )


def test_longest_link_is_accepted_in_small_packets(server):
    request_head = (
        f"GET /?{urlencode({'prompt': '한' * 2000})} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode()
    )
    with socket.create_connection(("127.0.0.1", int(server.url.rsplit(":", 1)[1]))) as connection:
        for start in range(0, len(request_head), 1460):
            connection.sendall(request_head[start : start + 1460])
            time.sleep(0.02)
        assert connection.recv(12) == b"HTTP/1.1 200"


COSTLY_PROMPT = "All the world is a stage. " * 30  # with 500 new tokens, up to a minute of compute


@pytest.mark.parametrize("abort_method", ["disconnect", "cancel"])
def test_client_abort_stops_generation(server, api_client, client, abort_method):
    if abort_method == "cancel":
        job = client.submit(COSTLY_PROMPT, max_new_tokens=500, api_name="/compare")
    else:
        job = api_client.stream_queue_messages("compare", [COSTLY_PROMPT, None, 0, 500])
        next(job)
    server.wait_until_busy()
    job.cancel() if abort_method == "cancel" else job.close()
    assert server.wait_until_idle(timeout=8)


@pytest.mark.parametrize("route", ["call", "call in a session", "queue"])
def test_unfetched_calls_use_no_cpu_and_late_fetch_succeeds(server, api_client, shakespeare, route):
    def post_call(*data):
        session = {} if route == "call" else {"session_hash": uuid.uuid4().hex}
        body = {"data": data, "fn_index": api_client.fn_indices["compare"]} | session
        response = api_client.post("/queue/join" if route == "queue" else "/call/compare", body)
        return response.json()["event_id"], session

    assert server.wait_until_idle(timeout=30)
    before = server.get_cpu_seconds()
    for _ in range(5):
        post_call(COSTLY_PROMPT, None, 0, 500)
    event, session = post_call("My ", None, 0, 20)
    assert api_client.http.head(f"/call/compare/{event}").status_code == 404
    time.sleep(1.5)
    assert server.get_cpu_seconds() < before + 0.1
    assert "done" in api_client.call("run_sweep", {"prompt": "a"})
    path = "/queue/data" if route == "queue" else f"/call/compare/{event}"
    stream_text = api_client.http.get(path, params=session).text
    assert all(json.dumps(text) in stream_text for text in compare(shakespeare, "My ", 20).text)


def test_oldest_unfetched_call_is_rejected_over_limits(api_client):
    def post_call(padding):
        body = {"data": ["a"], "padding": "x" * padding}
        return api_client.post("/call/next_token", body).json()["event_id"]

    first, *_, last = (post_call(10**6) for _ in range(10))
    assert "too many were waiting" in api_client.http.get(f"/call/next_token/{first}").text
    first, *_, last = (post_call(0) for _ in range(limits.MAX_UNFETCHED_CALLS + 50))
    assert "too many were waiting" in api_client.http.get(f"/call/next_token/{first}").text
    assert "entropy_after" in api_client.http.get(f"/call/next_token/{last}").text


def test_unknown_event_id_gets_404(api_client):
    assert api_client.http.get("/call/compare/0123").status_code == 404


@pytest.mark.subprocess
@pytest.mark.parametrize("fetch", [True, False])
def test_rejected_prompts_are_not_retained_in_memory(fetch):
    with start_server("--model", "shakespeare", "--workers", 1) as server:
        api_client, body = ApiClient(server.url), {"prompt": "😀" + "a" * 10**6}
        get_memory_info = psutil.Process(server.process.pid).memory_info
        assert "limit is 2,000" in call_endpoint(api_client, "v2/generate", body)[1]["error"]
        before = get_memory_info().rss
        for _ in range(120):  # 600 MB if retained; a few are in flight at any time
            if fetch:
                call_endpoint(api_client, "v2/generate", body)
            else:
                api_client.post("/call/v2/generate", body)
        assert get_memory_info().rss - before < 150e6


def test_costliest_control_values_are_within_gflop_limit(shakespeare, korean):
    for info in (shakespeare.info, korean.info):
        prompt = prompts.build_prompt(info, " " * limits.MAX_PROMPT_CHARACTERS)
        costliest = build_sweep_request(
            info, prompt, {}, max_new_tokens=SLIDERS["max_new_tokens"].maximum
        )
        assert limits.MAX_REQUEST_GFLOP / 2 < costliest.gflop <= limits.MAX_REQUEST_GFLOP


def test_port_in_use_is_reported_without_traceback(server):
    port = server.url.rsplit(":", 1)[1]
    for command in ([*MINIGPT, "serve"], [sys.executable, ROOT / "app.py"]):
        result = run_command(*command, env={"GRADIO_SERVER_PORT": port}, timeout=60)
        assert result.returncode == 1 and result.stderr.startswith("Error: Cannot serve")
        assert port in result.stderr


def test_startup_message_lists_reachable_addresses(monkeypatch):
    def create_interface(ip, family=socket.AF_INET):
        return [SimpleNamespace(family=family, address=ip)]

    interfaces = {"lo": create_interface("127.0.0.1"), "wifi": create_interface("192.168.0.7")}
    interfaces |= {
        "unplugged": create_interface("169.254.3.4"),
        "v6": create_interface("::1", socket.AF_INET6),
    }
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    links = re.findall(r"http\S+", address.format_startup_message("0.0.0.0", 80))
    assert links == ["http://127.0.0.1:80", "http://192.168.0.7:80"]
    assert re.findall(r"http\S+", address.format_startup_message("127.0.0.1", 80)) == links[:1]


def test_unused_gradio_routes_are_blocked(server, api_client):
    assert api_client.post("/component_server", {}).status_code == 404
    assert api_client.http.post("/upload", files={"files": ("a", b"")}).status_code == 404
    for path in (
        "monitoring",
        "openapi.json",
        "gradio_api/runs",
        "gradio_api/deep_link",
        "gradio_api/file=app.py",
        "js/types.d.ts",
    ):
        assert api_client.http.get(f"{server.url}/{path}").status_code == 404
    assert api_client.http.post("/queue/join", json={"data": ["a" * 2**20]}).status_code == 413
    assert api_client.http.get(f"{server.url}/gradio_api/proxy={server.url}").status_code == 404
    # This route would bypass the queue.
    assert not api_client.http.post("/run/generate", json={"data": ["a"]}).is_success
    assert not api_client.http.get(f"{server.url}/config").json()["analytics_enabled"]


@pytest.mark.subprocess
def test_served_checkpoint_does_not_reveal_its_directory(tmp_path):
    path = tmp_path / "secret directory" / "내 모델.safetensors"
    path.parent.mkdir()
    path.write_bytes((ROOT / "tests/fixtures/format-1.safetensors").read_bytes())
    with start_server("--model", path) as server:
        api_client = ApiClient(server.url)
        controls = api_client.call("parse_link", {})["controls"]
        assert controls["model"] == path.name
        assert "done" in api_client.call("stream_completions", controls)
        assert "done" in api_client.call("run_sweep", controls)
        assert "html" in api_client.call("create_quiz", {})
        assert "html" in api_client.call("inspect_model", controls)
        error = api_client.call("explain_position", {"model": "shakespeare"})["error"]
        assert error["key"] == "error.choice"
        exposed_text = api_client.http.get(server.url).text + str(
            api_client.call("export_code", controls)
        )
        assert "secret" not in exposed_text
