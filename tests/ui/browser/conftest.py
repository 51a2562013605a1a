import os

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import find_chromium, launch_chromium
from tests.ui.browser.deployments import Deployment, start_space, upload_checkout
from tests.ui.browser.fake_hub import start_fake_hub
from tests.ui.browser.playground_page import PlaygroundPage

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "needs Chromium on the PATH, or its path in MINIGPT_CHROMIUM"
        )
    with sync_playwright() as playwright:
        yield launch_chromium(playwright)


@pytest.fixture(scope="package")
def hub(tmp_path_factory):
    """A fake Hub to which this checkout has been uploaded."""
    with start_fake_hub() as fake_hub:
        upload_checkout(fake_hub, tmp_path_factory.mktemp("home"))
        yield fake_hub


@pytest.fixture(scope="package")
def cpu_space(hub, tmp_path_factory):
    with start_space(hub, tmp_path_factory.mktemp("space"), zero_gpu=False) as server:
        yield server


@pytest.fixture(scope="package")
def zero_gpu_space(hub, tmp_path_factory):
    with start_space(hub, tmp_path_factory.mktemp("space"), zero_gpu=True) as server:
        yield server


@pytest.fixture
def deployment(request, server):
    """The local server, unless a decorator from deployments.py selects a Space."""
    fixture_name = getattr(request, "param", "server")
    if fixture_name == "server":
        return Deployment(server)
    hub, space = request.getfixturevalue("hub"), request.getfixturevalue(fixture_name)
    hub.space_url = space.url
    return Deployment(space, parent_url=hub.url)


@pytest.fixture
def open_page(browser, deployment):
    """A function that opens the page. Script errors and requests to other hosts fail the test."""
    pages = []

    def open_url(url=None, context_options=None, context=None, **query):
        """Pass another page's `context` to share its storage, as a second browser tab does."""
        options = {"viewport": {"width": 1366, "height": 768}} | (context_options or {})
        page = (context or browser.new_context(**options)).new_page()
        url = url or deployment.parent_url or deployment.server.url
        pages.append(PlaygroundPage(page, url, query, framed=url == deployment.parent_url))
        return pages[-1]

    yield open_url
    for context in {ui.page.context for ui in pages}:
        context.close()
    assert [error for ui in pages for error in ui.errors] == []


@pytest.fixture
def phone_options():
    return {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
