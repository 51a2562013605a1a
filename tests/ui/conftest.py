import asyncio
import json

import httpx
import pytest
from starlette.applications import Starlette

from minigpt.engine.engine import Engine
from minigpt.ui.context import AppContext
from minigpt.ui.page import HANDLERS
from minigpt.ui.server.routes import create_handler_route
from tests.support.api_client import JSON_HEADERS, parse_events


@pytest.fixture(scope="module")
def app_context(shakespeare, korean):
    """The shipped models, in this process."""
    engine = Engine([], None, [shakespeare, korean])
    yield AppContext(engine, {info.name: info for info in engine.get_model_infos()})
    engine.close()


@pytest.fixture(scope="module")
def call_handler(app_context):
    """Like `ApiClient.call`, through the same route, but without a socket or a subprocess."""
    app = Starlette(routes=[create_handler_route(app_context, HANDLERS)])
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")
    with asyncio.Runner() as runner:  # the engine requires a single event loop

        def call(name, payload):
            post = client.post(f"/page/{name}", content=json.dumps(payload), headers=JSON_HEADERS)
            return list(parse_events(runner.run(post)))[-1]

        yield call
