"""A raw HTTP client for the page's handlers and Gradio's queue, with no client-side checks."""

import json
import uuid
from contextlib import closing

import httpx

JSON_HEADERS = {"content-type": "application/json"}


def parse_events(response):
    buffer = b""
    for chunk in response.raise_for_status().iter_bytes():
        *lines, buffer = (buffer + chunk).split(b"\n\n")
        yield from (json.loads(line.removeprefix(b"data: ")) for line in lines)


class ApiClient:
    def __init__(self, url):
        # The server closes an idle connection after 5 s. Unlike a browser, httpx would not retry.
        self.url, limits = url, httpx.Limits(max_connections=None, keepalive_expiry=2)
        self.http = httpx.Client(base_url=f"{url}/gradio_api", timeout=300, limits=limits)
        config = self.http.get(f"{url}/config").json()
        self.fn_indices = {event["api_name"]: event["id"] for event in config["dependencies"]}

    def post(self, path, body):
        """Unlike httpx's own encoder, json's sends NaN and lone surrogates."""
        return self.http.post(path, content=json.dumps(body), headers=JSON_HEADERS)

    def stream_events(self, name, payload):
        """Yield the events of a page handler. Closing the generator disconnects."""
        url, content = f"{self.url}/page/{name}", json.dumps(payload)
        with self.http.stream("POST", url, content=content, headers=JSON_HEADERS) as response:
            yield from parse_events(response)

    def call(self, name, payload):
        """Return the last event of a page handler."""
        return list(self.stream_events(name, payload))[-1]

    def stream_queue_messages(self, endpoint, data):
        session = uuid.uuid4().hex
        body = {"fn_index": self.fn_indices[endpoint], "data": list(data), "session_hash": session}
        self.post("/queue/join", body).raise_for_status()
        with self.http.stream("GET", "/queue/data", params={"session_hash": session}) as response:
            yield from parse_events(response)

    def compare(self, prompt, model=None, seed=0, max_new_tokens=None, runs=3):
        messages = self.stream_queue_messages(
            "compare", [prompt, model, seed, max_new_tokens, runs]
        )
        with closing(messages):
            return next(m["output"] for m in messages if m["msg"] == "process_completed")


def disconnect_after_start(events):
    """Disconnect at the first event that shows the work has started. Return whether one came."""
    with closing(events):
        return any("metadata" in event or event.get("msg") == "process_starts" for event in events)
