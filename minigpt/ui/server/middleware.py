"""The first check on every request: is the route allowed, and are the arguments valid?

Gradio has routes that upload, proxy or report data, and no launch option removes them all.
It would answer a misspelt argument or an unknown event with "Internal Server Error".
"""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minigpt.engine import limits
from minigpt.errors import InputError
from minigpt.ui.server import gradio_internals
from minigpt.ui.server.gradio_internals import GET_ROUTES, POST_ROUTES


async def read_json(request: Request) -> Any:
    """Return the parsed body. Invalid JSON is returned as bytes, for an error to quote."""
    try:
        return await request.json()
    except (ValueError, RecursionError):
        return await request.body()
    except ClientDisconnect:
        return None


async def _validate_post(request: Request, match: re.Match[str]) -> Receive:
    """Reading consumes the body, so return a `receive` callable that replays it."""
    body = await read_json(request)
    gradio_internals.validate_body(request, match, body)
    gradio_internals.evict_old_sessions(request)
    bodies, receive = [json.dumps(body).encode()], request.receive

    async def replay_body() -> Message:
        return {"type": "http.request", "body": bodies.pop()} if bodies else await receive()

    return replay_body


def _get_route_path(scope: Scope) -> str:
    """Remove `root_path` in whole segments, as the router does: /gradio_api is not in /gradio."""
    root, path = scope.get("root_path", "").rstrip("/"), scope["path"]
    return (path.removeprefix(root) or "/") if f"{path}/".startswith(f"{root}/") else path


class PendingCalls:
    """Defers the work of a posted endpoint call until a client fetches its session's results.

    So a call that is never fetched costs no compute, and a late fetch still gets its result.
    """

    def __init__(self) -> None:
        self._fetch_counts = Counter[str]()
        self._pending: dict[asyncio.Future[bool], tuple[str, int]] = {}  # oldest first

    def _release(self, future: asyncio.Future[bool], fetched: bool) -> None:
        del self._pending[future]
        if not future.done():  # it may just have been cancelled
            future.set_result(fetched)

    @contextmanager
    def track_fetch(self, session: str) -> Iterator[None]:
        for future, (call_session, _) in list(self._pending.items()):
            if call_session == session:
                self._release(future, fetched=True)
        self._fetch_counts += Counter([session])
        try:
            yield
        finally:
            self._fetch_counts -= Counter([session])

    async def wait_for_fetch(self, session: str, size: int) -> None:
        """`size` is the call's body in bytes. Over the limits, the oldest call is rejected."""
        if session in self._fetch_counts:
            return
        self._pending[future := asyncio.get_running_loop().create_future()] = session, size
        while (
            len(self._pending) > limits.MAX_UNFETCHED_CALLS
            or sum(size for _, size in self._pending.values()) > limits.MAX_UNFETCHED_BYTES
        ):
            self._release(next(iter(self._pending)), fetched=False)
        try:
            if not await future:
                raise InputError("not_fetched")
        finally:
            self._pending.pop(future, None)


@dataclass(frozen=True)
class RouteAllowlistMiddleware:
    """Runs before all routes, and responds with 404 to any route that is not allowlisted."""

    app: ASGIApp
    own_routes: Sequence[Route]  # these validate their own requests
    pending_calls: PendingCalls

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        own_matches = (route.matches(scope)[0] == Match.FULL for route in self.own_routes)
        if scope["type"] == "lifespan" or any(own_matches):
            return await self.app(scope, receive, send)
        method, path = scope.get("method"), _get_route_path(scope)

        if method in ("GET", "HEAD") and GET_ROUTES.fullmatch(path):
            return await self.app(scope, receive, send)
        session = method == "GET" and gradio_internals.get_fetched_session(Request(scope), path)
        if session:
            with self.pending_calls.track_fetch(session):
                return await self.app(scope, receive, send)
        app: ASGIApp = JSONResponse({"detail": "Not Found"}, 404)
        if method == "POST" and (match := POST_ROUTES.fullmatch(path)):
            try:
                app, receive = self.app, await _validate_post(Request(scope, receive), match)
            except InputError as error:
                app = JSONResponse({"detail": str(error)}, 422)
        return await app(scope, receive, send)
