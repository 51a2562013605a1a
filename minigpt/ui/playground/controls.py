"""The prompt box and the knobs. Their values reach Python inside the browser's requests."""

import tomllib
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import gradio as gr

from minigpt import ASSETS
from minigpt.errors import InputError, load_catalog
from minigpt.experiments import prompts
from minigpt.models import names
from minigpt.models.info import ModelInfo
from minigpt.settings import KNOBS, PENALTIES, SamplingParams, Slider
from minigpt.text.corpus import normalize_text
from minigpt.ui.render import create_view

SLIDERS = {name: knob.slider for name, knob in KNOBS.items() if knob.slider}
SLIDERS["max_new_tokens"] = Slider(1, 500, 1)
# Both filters start enabled, so that the first probability table shows filtered tokens.
INITIAL_PARAMS = SamplingParams(temperature=0.8, top_k=10, top_p=0.9)
_EXAMPLES: dict[str, list[str]] = tomllib.loads((ASSETS / "examples.toml").read_text("utf-8"))


def get_example_prompts(info: ModelInfo) -> list[str]:
    """Return normalized example prompts. A user's corpus gives its most frequent long words."""
    if info.tokenizer.template:
        return _EXAMPLES["chat"]
    if info.name in (*names.SHIPPED, names.UNTRAINED):
        texts = _EXAMPLES["shakespeare" if info.name == names.UNTRAINED else info.name]
    elif info.reference.repetition is None:  # the training corpus is unknown
        texts = _EXAMPLES["english"]
    else:
        long_words = [word for word in info.words[:500] if len(word) > 2]
        letters = list(filter(str.isalpha, info.tokenizer.characters or ""))  # of Chinese or DNA
        texts = [f"{word[:24]} " for word in long_words[:3]] or letters[:3]
    normalized = (_normalize_example(info, example) for example in texts)
    return list(dict.fromkeys(filter(str.strip, normalized))) or [""]


def _normalize_example(info: ModelInfo, text: str) -> str:
    """Adapt letter case and trailing space to the tokenizer. Return "" if it cannot encode it."""
    with suppress(InputError):
        normalized = normalize_text(prompts.build_prompt(info, text).text)
        if normalized.strip().lower() == text.strip().lower():
            return normalized
    return ""


def get_default_values(name: str, info: ModelInfo) -> dict[str, Any]:
    """Return every control's default value for this model."""
    values = {"model": name, "prompt": get_example_prompts(info)[0]}
    length = info.size.default_max_new_tokens
    return {**values, "max_new_tokens": length, "seed": 0, "chat": True, **asdict(INITIAL_PARAMS)}


def _get_catalog_key(control: str) -> str:
    return f"knob.{control}" if control in KNOBS else f"control.{control}"


def build_label_update(control: str, language: str) -> dict[str, Any]:
    """Return the Gradio update that translates a component into `language`."""
    catalog, key = load_catalog(language), _get_catalog_key(control)
    texts = {p: catalog.get(f"{key}.{p}") for p in ("label", "info", "value", "placeholder")}
    return gr.update(**{p: text for p, text in texts.items() if text})  # type: ignore[arg-type]


def build_controls(values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Lay out a row of controls, and a second under "More". Return the inputs and the buttons."""
    catalog = load_catalog("en")
    inputs: dict[str, Any] = {}

    def add_input(name: str, component_type: Any, **options: Any) -> None:
        key = _get_catalog_key(name)
        options |= {"label": catalog[f"{key}.label"], "info": catalog.get(f"{key}.info")}
        inputs[name] = component_type(value=values[name], elem_id=name, interactive=True, **options)

    def add_knobs(basic: bool) -> None:
        knob_names = [name for name, knob in KNOBS.items() if knob.basic == basic]
        for name in sorted(knob_names, key=lambda name: name not in SLIDERS):  # checkboxes last
            classes = [] if name in (*PENALTIES, "greedy") else ["skipped-by-greedy"]
            if name in SLIDERS:
                add_slider(name, classes)
            else:
                add_input(name, gr.Checkbox, elem_classes=["switch", *classes])

    def add_slider(name: str, classes: list[str]) -> None:
        classes = ["slider", *classes]
        add_input(name, gr.Slider, buttons=[], elem_classes=classes, **SLIDERS[name]._asdict())

    def create_button(name: str, **options: Any) -> gr.Button:
        return gr.Button(catalog[f"control.{name}.value"], elem_id=name, **options)

    with gr.Column(elem_id="controls"):
        with gr.Row(elem_id="basic"):
            with gr.Column(elem_id="prompt-box"):
                placeholder = catalog["control.prompt.placeholder"]
                add_input("prompt", gr.Textbox, lines=2, max_lines=6, placeholder=placeholder)
                create_view("examples")
            add_knobs(basic=True)
            buttons = {"generate": create_button("generate", variant="primary")}
            buttons["new_seed"] = create_button("new_seed")
            create_view("more")
        with gr.Row(elem_id="extra"):
            add_slider("max_new_tokens", [])
            add_input("seed", gr.Number, precision=0)
            add_knobs(basic=False)
            add_input("chat", gr.Checkbox, elem_classes="switch")
            create_view("start_over")
    return inputs, buttons
