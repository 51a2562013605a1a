"""Behind a proxy, the server must call itself directly and download through the proxy."""

import socket

import pytest

from tests.support.api_client import ApiClient
from tests.support.pretrained_models import start_fake_hub
from tests.support.processes import start_server

pytestmark = pytest.mark.subprocess


def build_proxy_env(proxies):
    """Set only these proxy variables, in both cases: Windows treats the two as one name."""
    proxies = {f"{kind}_proxy": "" for kind in ("http", "https", "all", "no")} | proxies
    return proxies | {name.upper(): value for name, value in proxies.items()}


@pytest.fixture
def closed_address():
    """A loopback port that the test reserves, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize(
    "variables",
    [
        {"http_proxy": "http://{}", "https_proxy": "http://{}"},
        {"all_proxy": "socks5://{}"},
        {"all_proxy": "socks://{}/", "no_proxy": "localhost,127.0.0.0/8,[::1]"},  # as GNOME sets it
    ],
    ids=["http", "socks5", "gnome"],
)
def test_server_starts_behind_unreachable_proxy(closed_address, variables):
    env = build_proxy_env({name: value.format(closed_address) for name, value in variables.items()})
    with start_server("--model", "shakespeare", "--workers", 1, env=env) as server:
        assert len(ApiClient(server.url).compare("a", max_new_tokens=2)["data"][0]) == 18
        assert "Traceback" not in server.log


def test_model_download_uses_proxy(chat_model_directory, tmp_path, closed_address):
    """The fake Hub acts as the proxy. Nothing listens at HF_ENDPOINT itself."""
    with start_fake_hub(chat_model_directory, requested_urls := []) as proxy:
        env = build_proxy_env({"http_proxy": proxy}) | {"HF_ENDPOINT": f"http://{closed_address}"}
        env |= {"HF_HOME": str(tmp_path), "HF_HUB_DISABLE_XET": "1"}
        with start_server("--model", "us/tiny", env=env) as server:
            assert "done" in ApiClient(server.url).call(
                "stream_completions", {"prompt": "a", "max_new_tokens": 2}
            )
    assert requested_urls and all(
        url.startswith(f"http://{closed_address}/") for url in requested_urls
    )


@pytest.mark.parametrize("root_path", ["/gradio", "/user/me/proxy/7860/"])
def test_server_works_under_root_path(root_path):
    """A reverse proxy may strip the prefix from a request's path, or keep it."""
    env = {"GRADIO_ROOT_PATH": root_path}
    with start_server("--model", "shakespeare", "--workers", 1, env=env) as server:
        for url in (server.url, server.url + root_path.rstrip("/")):
            api_client = ApiClient(url)
            assert len(api_client.compare("a", max_new_tokens=2)["data"][0]) == 18
            assert "done" in api_client.call("stream_completions", {"max_new_tokens": 2})
            for path in ("/", "/theme.css", "/js/main.js"):
                assert api_client.http.get(url + path).status_code == 200
            assert api_client.post("/upload", {}).status_code == 404
        assert "Traceback" not in server.log
