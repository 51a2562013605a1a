"""The Gradio page. Nothing here imports torch: the models live behind `Engine`."""

import atexit
import gc
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from minigpt.engine.engine import Engine
from minigpt.ui import model_registry
from minigpt.ui.model_registry import ModelSource
from minigpt.ui.server import address


@dataclass(frozen=True)
class ServerHandle:
    """A running server."""

    url: str
    close: Callable[[], None] = field(repr=False)


_notebook_servers: dict[int | None, ServerHandle] = {}  # keyed by the `port` argument


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def serve(
    models: ModelSource | Sequence[ModelSource] | None = None,
    *,
    block: bool | None = None,
    port: int | None = None,
    host: str | None = None,
    share: bool = False,
    workers: int | None = None,
    unused_handler: Callable[[], None] | None = None,
) -> ServerHandle:
    """Serve the page. Users can choose among `models`: names, paths or loaded models.

    With `block=True`, return after Ctrl-C. In a notebook the default is not to block: the page
    is shown in the cell, and replaces the server that an earlier call started with this `port`.
    """
    in_notebook, sources = _is_notebook(), model_registry.normalize_models(models)
    block = not in_notebook if block is None else block
    host, resolved_port = address.resolve_address(host, port)
    if port not in _notebook_servers:  # fail before the models load
        address.check_port_available(host, resolved_port)
    sources = model_registry.prepare_local_models(sources)
    source_names = [source for source in sources if isinstance(source, str)]
    local_models = [source for source in sources if not isinstance(source, str)]

    engine = Engine(source_names, workers, local_models)
    warnings.filterwarnings("ignore", "IProgress not found")  # from importing Gradio in a notebook
    gc.disable()  # startup allocates little garbage, so collection only slows it
    try:
        # Import Gradio while the workers load the models: both take about as long.
        with address.disable_proxies():
            from minigpt.ui.context import AppContext
            from minigpt.ui.server.launch import launch_server

        infos = model_registry.index_by_public_name(sources, engine.get_model_infos())
        # Close the previous server last, so that an invalid argument leaves it running.
        if previous := _notebook_servers.pop(port, None):
            previous.close()
        context = AppContext(engine, infos)
        demo = launch_server(context, resolved_port, host, share, in_notebook, unused_handler)
        if block and not in_notebook:
            gc.freeze()  # startup objects live until exit, so collection can skip them
    except BaseException:
        engine.close()
        raise
    finally:
        gc.enable()

    def close() -> None:
        atexit.unregister(close)
        engine.close()  # first, so that no open response delays the web server's shutdown
        demo.close(verbose=False)

    atexit.register(close)
    handle = ServerHandle(demo.share_url or address.format_url(host, demo.server_port), close)
    print(address.format_startup_message(host, demo.server_port), flush=True)
    if block:
        try:
            demo.block_thread()
        finally:
            close()
    elif in_notebook:
        _notebook_servers[port] = handle
    return handle
