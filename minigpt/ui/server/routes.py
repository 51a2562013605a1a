"""Our own routes: POST /page/NAME calls a handler, and GET /js/NAME serves a JavaScript module.

A handler's response is a stream of server-sent events, the last with `done` or `error`. Closing
the connection cancels the work. Gradio's events are not used, because Gradio reloads the page
after a lost connection.
"""

import inspect
import json
import traceback
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import Route

from minigpt import ASSETS
from minigpt.errors import InputError, Message, format_value, load_catalog
from minigpt.ui.context import AppContext, JsonResponse, Payload
from minigpt.ui.server.middleware import read_json

Handler = Callable[[AppContext, Payload], Any]  # a coroutine or async generator function

_STREAM_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_JS_MODULES = {path.name: path for path in sorted((ASSETS / "js").glob("*.js"))}
_BOOTSTRAP_SCRIPT = """
// Before the modules load: a Space's iframe would grow meanwhile, and it never shrinks.
document.documentElement.classList.toggle("framed", window.self !== window.top);
window.minigpt = import("./js/main.js");
"""


async def ping(context: AppContext, payload: Payload) -> JsonResponse:
    return {}


def _serialize_error(error: InputError) -> JsonResponse:
    """Name a control by its translated label, and report a None value as an empty field."""
    key, values = error.message.key, error.message.values
    labels = (f"{section}.{values.get('name')}.label" for section in ("knob", "control"))
    if label := next(filter(load_catalog().__contains__, labels), None):
        values = values | {"name": Message(label)}
        key = "error.empty" if values.get("value") == "None" else key
    return {"error": asdict(Message(key, values))}


def _format_event(event: JsonResponse) -> str:
    return f"data: {json.dumps(event, separators=(',', ':'))}\n\n"


async def _stream_events(
    handler: Handler, context: AppContext, body: Any
) -> AsyncGenerator[str, None]:
    try:
        if not isinstance(body, dict):
            raise InputError("request", name="body", type="JSON object", value=format_value(body))
        if inspect.iscoroutinefunction(handler):
            yield _format_event(await handler(context, Payload(body)) | {"done": True})
            return
        async with aclosing(handler(context, Payload(body))) as events:
            async for event in events:
                yield _format_event(event)
    except InputError as error:
        yield _format_event(_serialize_error(error))
    except Exception:  # otherwise the page would assume a lost connection and retry
        traceback.print_exc()
        yield _format_event(_serialize_error(InputError("worker")))


def create_handler_route(context: AppContext, handlers: Sequence[Handler]) -> Route:
    handlers_by_name = {handler.__name__: handler for handler in (*handlers, ping)}

    async def handle_post(request: Request) -> Response:
        handler = handlers_by_name.get(request.path_params["name"])
        # Requiring JSON forces a CORS preflight on cross-site requests.
        if handler is None or request.headers.get("content-type") != "application/json":
            return Response(status_code=404)
        events = _stream_events(handler, context, await read_json(request))

        async def close() -> None:  # immediately, also if the client disconnected mid-stream
            await events.aclose()

        media_type = "text/event-stream"  # proxies do not buffer this type
        return StreamingResponse(events, 200, _STREAM_HEADERS, media_type, BackgroundTask(close))

    return Route("/page/{name}", handle_post, methods=["POST"])


async def _serve_module(request: Request) -> Response:
    if (path := _JS_MODULES.get(request.path_params["name"])) is None:
        return Response(status_code=404)
    # Windows may guess a MIME type that browsers reject. With no-cache, a reload shows edits.
    return FileResponse(path, media_type="text/javascript", headers={"Cache-Control": "no-cache"})


MODULE_ROUTE = Route("/js/{name}", _serve_module)


def build_head(data: dict[str, Any]) -> str:
    """Return the tags that embed the CSS and `data`, and preload all modules in parallel."""
    literal = json.dumps(data).replace("<", "\\u003c")
    tags = [f'<link rel="modulepreload" href="js/{name}">' for name in _JS_MODULES]
    tags.append(f'<script type="application/json" id="minigpt-data">{literal}</script>')
    # Not through Gradio's `css`, which rewrites selectors and drops print rules.
    styles = (path.read_text(encoding="utf-8") for path in sorted((ASSETS / "css").glob("*.css")))
    tags.append(f"<style>{''.join(styles)}</style>")
    return "\n".join([*tags, f"<script>{_BOOTSTRAP_SCRIPT}</script>"])
