"""Launching Gradio with every feature that the page does not need disabled."""

import os
from collections.abc import Callable
from typing import Any

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from minigpt import ASSETS
from minigpt.engine import limits
from minigpt.ui import page
from minigpt.ui.context import AppContext
from minigpt.ui.server import gradio_internals, routes
from minigpt.ui.server.middleware import RouteAllowlistMiddleware


def _create_theme() -> gr.themes.Base:
    """Gradio serves IBM Plex itself, so the page makes no third-party requests."""
    # Plex's file for weight 600 has no Latin letters, and none of its files has Hangul.
    korean = ["Apple SD Gothic Neo", "Malgun Gothic", "Noto Sans CJK KR"]
    sans: list[Any] = [gr.themes.LocalFont("IBM Plex Sans", (400, 700)), *korean, "sans-serif"]
    mono: list[Any] = [gr.themes.LocalFont("IBM Plex Mono", (400, 700)), *korean, "monospace"]
    return gr.themes.Base(primary_hue="indigo", neutral_hue="slate", font=sans, font_mono=mono).set(
        body_background_fill="*neutral_50",
        body_text_color_subdued="*neutral_600",
        body_text_color_subdued_dark="*neutral_300",
        block_title_text_color="*body_text_color",
        block_title_text_color_dark="*body_text_color",
        block_title_text_weight="700",
        button_primary_background_fill="*primary_600",
        button_primary_background_fill_hover="*primary_700",
        button_primary_background_fill_dark="*primary_600",
        input_border_width="1px",
        slider_color_dark="*primary_400",
    )


def launch_server(
    context: AppContext,
    port: int | None,
    host: str,
    share: bool,
    inline: bool,
    unused_handler: Callable[[], None] | None,
) -> gr.Blocks:
    gradio_internals.disable_event_history()
    with gr.Blocks(title="minigpt playground", analytics_enabled=False, fill_width=True) as demo:
        page.build_page(context)
        if unused_handler:
            gr.Button(visible=False).click(unused_handler, api_visibility="private")
    # The engine queues requests, up to `limits.MAX_REQUESTS`. Gradio's queue only forwards them.
    demo.queue(api_open=False, default_concurrency_limit=None, max_size=2 * limits.MAX_REQUESTS)
    body_limit = Middleware(RequestBodyLimitMiddleware, max_body_size=limits.MAX_BODY_BYTES)
    own_routes = [routes.MODULE_ROUTE, routes.create_handler_route(context, page.HANDLERS)]
    allowlist = Middleware(RouteAllowlistMiddleware, own_routes, context.pending_calls)
    gradio_internals.launch_blocks(
        demo,
        max_header_size=limits.MAX_HEADER_BYTES,
        server_name=host,
        server_port=port,
        share=share,
        # With a trailing slash, the router would not remove the prefix from a path.
        root_path=os.environ.get("GRADIO_ROOT_PATH", "").rstrip("/"),
        inline=inline,
        height=800,
        prevent_thread_lock=True,
        quiet=True,  # it would advertise options that `minigpt serve` spells differently
        theme=_create_theme(),
        head=routes.build_head(page.build_page_data(context)),
        favicon_path=ASSETS / "favicon.svg",
        footer_links=["api"],
        max_threads=2 * limits.MAX_REQUESTS + limits.MAX_UNFETCHED_CALLS,
        max_file_size=1,
        state_session_capacity=2,  # we keep no state, but Gradio stores each call's input there
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        mcp_server=False,
        pwa=False,
        app_kwargs={"middleware": [body_limit, allowlist], "routes": own_routes},
    )
    return demo
