"""Where the server listens, and the URLs to give to users."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address

import psutil

from minigpt.errors import InputError, validate_int


def resolve_address(host: str | None, port: int | None) -> tuple[str, int | None]:
    """Apply the environment's defaults. If `port` stays None, Gradio searches from 7860 up."""
    host = host or os.environ.get("GRADIO_SERVER_NAME") or "127.0.0.1"
    if port is None and (text := os.environ.get("GRADIO_SERVER_PORT")):
        port = validate_int("GRADIO_SERVER_PORT", int(text) if text.isdecimal() else text, 1, 65535)
    return host, port


def check_port_available(host: str, port: int | None) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), port or 0), family=family).close()
    except OSError as error:
        raise InputError("address", reason=error.strerror) from None


def format_url(host: str, port: int) -> str:
    """Return the URL for a browser on the same machine."""
    return f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}"


def format_startup_message(host: str, port: int) -> str:
    """For 0.0.0.0, which a browser cannot open, list the address of each network interface."""
    if host != "0.0.0.0":
        return f"* Running on local URL:  {format_url(host, port)}"
    addresses = [
        ip_address(entry.address)
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family == socket.AF_INET
    ]
    reachable = [ip for ip in addresses if not (ip.is_loopback or ip.is_link_local)]
    lines = [f"* On your network:       http://{ip}:{port}" for ip in reachable]
    return "\n".join([format_startup_message("127.0.0.1", port), *lines])


@contextmanager
def disable_proxies() -> Iterator[None]:
    """Importing Gradio creates an unused HTTP client, which fails under some proxy settings."""
    previous, os.environ["no_proxy"] = os.environ.get("no_proxy"), "*"
    try:
        yield
    finally:
        del os.environ["no_proxy"]
        os.environ.update({} if previous is None else {"no_proxy": previous})
