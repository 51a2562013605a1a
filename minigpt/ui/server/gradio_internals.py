"""All Python code that relies on undocumented Gradio behaviour. Check it on every Gradio upgrade.

Code that relies on Gradio's markup is in assets/css/gradio.css and assets/js/gradio.js.
"""

import inspect
import json
import os
import re
from functools import partial
from types import SimpleNamespace
from typing import Any

import gradio.blocks
import httpx
from gradio.block_function import BlockFunction
from gradio.blocks import Blocks
from gradio.context import LocalContext
from gradio.queueing import Event
from starlette.requests import Request

from minigpt.errors import InputError, format_value, validate_choice

# The routes that the page and the API clients use.
_PAGE_PATHS = r"/(config/?|theme\.css|favicon\.ico|manifest\.json|robots\.txt)?"
_FILE_PATHS = r"/(assets|static|svelte)/.+"
_METADATA_PATHS = r"/gradio_api/(info/?|openapi\.json|app_id|startup-events|heartbeat/[^/]+)"
_RESULT_PATHS = r"/gradio_api/(queue/data|call/(v2/)?\w+/(?P<event>\w+))"
# Result paths are allowed separately: see `get_fetched_session`.
GET_ROUTES = re.compile(f"{_PAGE_PATHS}|{_FILE_PATHS}|{_METADATA_PATHS}")
POST_ROUTES = re.compile(
    r"/gradio_api/(?P<route>queue/join|cancel|reset|call(/v2)?(?=/\w))"
    r"(/(?P<endpoint>\w+))?/?"
)
_MAX_SESSION_HASH_LENGTH = 64  # Gradio retains every session hash
_NESTED_ARGUMENTS = ("presets", "values")  # the only non-scalar arguments
_MAX_UNREAD_MESSAGES = 3000  # per session; a call produces three


def _encode_nested_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Gradio searches lists and dicts for files to fetch, so pass them as JSON strings."""
    nested = (name for name in _NESTED_ARGUMENTS if arguments.get(name) is not None)
    return arguments | {name: json.dumps(arguments[name]) for name in nested}


def decode_nested_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | {k: json.loads(arguments[k]) for k in _NESTED_ARGUMENTS if k in arguments}


def _validate_arguments(endpoint: str, names: list[str], arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in names:
            values = {"name": format_value(name), "choices": ", ".join(names)}
            raise InputError("argument_unknown", endpoint=endpoint, **values)
        if isinstance(value, dict | list):  # Gradio would search it for files to fetch
            raise InputError("argument_nested", name=name, value=format_value(value))
    if names and "prompt" not in arguments:
        raise InputError("argument_prompt", endpoint=endpoint)


def _validate_call(function: BlockFunction, data: Any, data_type: type[dict | list]) -> None:
    """Also rewrite `data` in place, into the form that Gradio accepts."""
    if not (function.fn and isinstance(data, data_type)):
        raise InputError("request", name="data", type=data_type.__name__, value=format_value(data))
    endpoint = str(function.api_name)
    names = list(inspect.signature(function.fn).parameters)[: len(function.inputs)]
    if isinstance(data, dict):
        data |= _encode_nested_arguments(data)
        return _validate_arguments(endpoint, names, data)
    if len(data) > len(names):
        raise InputError("argument_count", endpoint=endpoint, most=len(names), given=len(data))
    arguments = _encode_nested_arguments(dict(zip(names, data, strict=False)))
    data[:] = map(arguments.get, names)  # Gradio requires every argument; None means the default
    return _validate_arguments(endpoint, names, arguments)


def validate_body(request: Request, match: re.Match[str], body: Any) -> None:
    """Raise InputError for a POST to POST_ROUTES that is invalid or would crash Gradio."""
    if not isinstance(body, dict):
        raise InputError("request", name="body", type="JSON object", value=format_value(body))
    session = body.get("session_hash") or ""
    if not isinstance(session, str) or len(session) > _MAX_SESSION_HASH_LENGTH:
        expected = f"str (len <= {_MAX_SESSION_HASH_LENGTH})"
        raise InputError("request", name="session_hash", type=expected, value=format_value(session))
    blocks, route, endpoint = request.app.get_blocks(), match["route"], match["endpoint"]
    endpoints = {f.api_name: f for f in blocks.fns.values() if f.api_visibility == "public"}

    unread = blocks._queue.pending_messages_per_session.get(session)
    if route != "cancel" and unread and unread.qsize() > _MAX_UNREAD_MESSAGES:
        raise InputError("busy")

    if route == "queue/join":
        # The other events run in the browser, or exist only for ZeroGPU to find.
        indices = [i for i, function in blocks.fns.items() if function in endpoints.values()]
        if (index := body.get("fn_index")) not in indices:
            expected = f"int in {indices}"
            raise InputError("request", name="fn_index", type=expected, value=format_value(index))
        return _validate_call(blocks.fns[index], body.get("data"), list)
    if not endpoint:
        return None
    validate_choice("endpoint", endpoint, endpoints)
    if route == "call/v2":
        return _validate_call(endpoints[endpoint], body, dict)
    return _validate_call(endpoints[endpoint], body.get("data"), list)


def get_fetched_session(request: Request, path: str) -> str | None:
    """Return the session whose results this GET fetches. None for another path or unknown event."""
    if not (match := re.fullmatch(_RESULT_PATHS, path)):
        return None
    if not match["event"]:
        return request.query_params.get("session_hash")
    queue = request.app.get_blocks()._queue
    owners = (s for s, ids in queue.pending_event_ids_session.items() if match["event"] in ids)
    session = next(owners, None)
    return session if session in queue.pending_messages_per_session else None


def evict_old_sessions(request: Request) -> None:
    """Gradio keeps the messages of the latest 2,000 sessions, but the ids of all."""
    queue = request.app.get_blocks()._queue
    ids, messages = queue.pending_event_ids_session, queue.pending_messages_per_session
    if len(ids) > 2 * messages.max_size:
        for session in ids.keys() - messages.keys():
            del ids[session]


def _get_current_event() -> Event | None:
    blocks, event_id = LocalContext.blocks.get(None), LocalContext.event_id.get(None)
    return blocks._queue.event_ids_to_events.get(event_id) if blocks and event_id else None


def get_current_call() -> tuple[str, int] | None:
    """Return the session hash and body size in bytes, if called from a public endpoint."""
    event = _get_current_event()
    return (event.session_hash, len(event.request._body)) if event else None


async def is_client_disconnected() -> bool:
    """Return whether the caller is a public endpoint whose HTTP client has disconnected.

    Gradio acts on a disconnect only at a generator's next yield, and has no public API for it.
    """
    event = _get_current_event()
    return event is not None and not event.alive


def launch_blocks(demo: Blocks, max_header_size: int, **options: Any) -> None:
    """Call `demo.launch`, but keep it from sending its two self-check requests through a proxy.

    Its requests for a share link still use the proxy.
    """
    direct_httpx = SimpleNamespace(**vars(httpx) | {"get": partial(httpx.get, trust_env=False)})
    vars(gradio.blocks)["httpx"] = direct_httpx
    try:
        demo.launch(**options, _frontend=False)  # skips the second, which only verifies the first
    finally:
        vars(gradio.blocks)["httpx"] = httpx
    # By default the server rejects a URL and headers over 16 KB that arrive in several packets.
    demo.server.config.h11_max_incomplete_event_size = max_header_size


def disable_event_history() -> None:
    """Gradio stores past events and aggregates them even when monitoring is disabled."""
    os.environ.setdefault("GRADIO_ANALYTICS_MAX_EVENTS", "1")
    os.environ.setdefault("GRADIO_ANALYTICS_CACHE_FREQUENCY", str(10**9))
