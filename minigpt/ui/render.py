"""HTML from the templates in assets/templates. Everything is escaped unless marked otherwise.

The HTML contains catalog keys instead of text, and the browser translates them. So switching
the language needs no request and keeps the current results.
"""

import json
import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any

import gradio as gr
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from minigpt import ASSETS
from minigpt.experiments import sweeps, tables
from minigpt.experiments.completions import Completion
from minigpt.models.tokenizers import REPLACEMENT_CHARACTER
from minigpt.settings import PRESETS
from minigpt.tokenizer import escape_invisible
from minigpt.ui.charts import compute_ticks


def _render_message(key: str, tag: str = "span", /, **values: Any) -> Markup:
    attribute = Markup(' data-values="{}"').format(json.dumps(values)) if values else ""
    return Markup('<{0} data-t="{1}"{2}></{0}>').format(tag, key, attribute)


def get_token_classes(completion: Completion) -> list[str]:
    """Return each token's CSS classes: whether it is in a repetition or a broken word."""
    # A GPT-2 token may begin with a space, so assign each token by its last character.
    ends = list(accumulate(map(len, completion.pieces)))
    classes = [""] * len(ends)
    for name, finding in (("repeat", completion.repetition), ("broken", completion.broken_words)):
        for start, end in finding.spans:
            for i in range(bisect_right(ends, start), bisect_right(ends, end)):
                classes[i] = f"{classes[i]} {name}".lstrip()
    return classes


def _split_by_class(completion: Completion) -> Iterator[tuple[str, str]]:
    """Yield (CSS class, text) for each run of tokens with the same class."""
    pieces = completion.pieces
    if completion.labels:
        stripped = (piece.replace(REPLACEMENT_CHARACTER, "") for piece in pieces)
        pieces = [piece + completion.labels.get(i, "") for i, piece in enumerate(stripped)]
    classes = get_token_classes(completion)
    for css_class, pairs in groupby(zip(classes, pieces, strict=True), lambda pair: pair[0]):
        yield css_class, "".join(piece for _, piece in pairs)


_environment = Environment(
    loader=FileSystemLoader(ASSETS / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals.update(t=_render_message, split_by_class=_split_by_class, PRESETS=PRESETS)
_environment.globals.update(compute_ticks=compute_ticks, log2=math.log2)
_environment.globals.update(is_overridden_by_greedy=sweeps.is_overridden_by_greedy)
_environment.filters.update(
    knob_value=tables.format_knob_value,
    percent=tables.format_percent,
    score=tables.format_score,
    count="{:,}".format,
    visible=escape_invisible,
)


def render(template: str, /, **values: Any) -> str:
    return _environment.get_template(f"{template}.html").render(values)


def create_view(name: str, /, **values: Any) -> gr.HTML:
    """Create a static container from templates/views, which the page's JavaScript fills.

    Gradio evaluates it as a JavaScript template, so `values` must not contain user input.
    """
    return gr.HTML(
        html_template=render(f"views/{name}", **values),
        js_on_load=build_js_call(f"mountView('{name}', element)"),
        apply_default_css=False,
        elem_id=f"view-{name}",
        elem_classes="view",
    )


def render_macro(name: str, *arguments: Any) -> str:
    """Render one macro of macros.html."""
    return str(getattr(_environment.get_template("macros.html").module, name)(*arguments))


def build_js_call(call: str) -> str:
    """Return JavaScript that runs a call such as `f(x)` in main.js and gives a promise of it."""
    return f"window.minigpt.then((main) => main.{call})"
