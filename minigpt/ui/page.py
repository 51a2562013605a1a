"""The layout, and the event bindings between Gradio's components and the page's JavaScript."""

import json
from typing import Any

import gradio as gr

from minigpt.errors import LANGUAGES, load_catalog
from minigpt.settings import KNOBS
from minigpt.ui import inside, lesson, link, sweep
from minigpt.ui.context import AppContext
from minigpt.ui.inside import ablation
from minigpt.ui.lesson import worksheet
from minigpt.ui.playground import completions, controls, probability_table, scoring
from minigpt.ui.render import build_js_call, create_view
from minigpt.ui.server import api
from minigpt.ui.server.routes import Handler

# The page's JavaScript calls these by function name.
HANDLERS: tuple[Handler, ...] = (
    link.parse_link,
    completions.stream_completions,
    completions.export_code,
    completions.get_weights_version,
    probability_table.explain_position,
    scoring.generate_baselines,
    scoring.score_texts,
    sweep.run_sweep,
    inside.inspect_model,
    ablation.render_ablation,
    lesson.create_quiz,
    worksheet.render_worksheet,
    worksheet.export_worksheet,
)


def build_page_data(context: AppContext) -> dict[str, Any]:
    """Return the initial data for the page's JavaScript."""
    return {
        "catalogs": {language: load_catalog(language) for language in LANGUAGES},
        "knobs": list(KNOBS),
        "off": {name: knob.off for name, knob in KNOBS.items()},
        "sliders": list(controls.SLIDERS),
        "seeds": completions.SEED_COUNT,
        "mostOpened": probability_table.MAX_EXPANDED_GAPS,
        "models": {
            name: {
                "examples": controls.get_example_prompts(info),
                "length": info.size.default_max_new_tokens,
                "chat": bool(info.tokenizer.template),
                "letters": bool(info.tokenizer.characters),
                "mayChange": info.source is None,
            }
            for name, info in context.models.items()
        },
        "steps": lesson.build_step_setups(context),
    }


def _bind_js(event: Any, call: str, inputs: Any = None, outputs: Any = None) -> None:
    """Run `call` in main.js on `event`. The values of `inputs` are in scope as `values`."""
    js = f"(...values) => {build_js_call(call)}"
    event(None, inputs, outputs, js=js, show_progress="hidden", trigger_mode="multiple")


def _bind_events(
    inputs: dict[str, Any], buttons: dict[str, Any], tab_group: gr.Tabs, tabs: dict[str, gr.Tab]
) -> None:
    """Synchronize Gradio's components with the page's state, without requests to the server."""
    names, components = json.dumps(list(inputs)), list(inputs.values())
    for name, component in inputs.items():
        _bind_js(component.change, f"handleControlChange('{name}', values[0])", component)
    for event, action in (
        (buttons["generate"].click, "generate"),
        (inputs["prompt"].submit, "generate"),
        (buttons["new_seed"].click, "newSeed"),
    ):
        _bind_js(event, f"handleButtonClick('{action}', {names}, values)", components)
    for name in tabs:
        _bind_js(tabs[name].select, f"selectTab('{name}')")

    # gr.HTML accepts a custom event only if its name is quoted somewhere in js_on_load.
    events = "'set_controls', 'set_tab', 'set_language'"
    on_load = f"{build_js_call('connectGradio(trigger)')}; // our events: {events}"
    sender = gr.HTML(html_template="", js_on_load=on_load, elem_id="sender")
    _bind_js(sender.set_controls, f"getControlValues({names})", outputs=components)
    selections = {name: gr.update(selected=name) for name in tabs}
    _bind_js(sender.set_tab, f"selectByState('tab', {json.dumps(selections)})", outputs=tab_group)
    labeled = inputs | buttons | {f"tab_{name}": tabs[name] for name in tabs}
    labels = {
        code: [controls.build_label_update(name, code) for name in labeled] for code in LANGUAGES
    }
    select_labels = f"selectByState('language', {json.dumps(labels)})"
    _bind_js(sender.set_language, select_labels, outputs=[*labeled.values()])


def build_page(context: AppContext) -> None:
    catalog, default_model = load_catalog("en"), context.get_default_model()
    tabs: dict[str, gr.Tab] = {}

    def add_tab(name: str) -> gr.Tab:
        tabs[name] = gr.Tab(catalog[f"control.tab_{name}.label"], id=name)
        return tabs[name]

    with gr.Column(elem_id="page"):
        create_view("step")
        create_view("title")
        model = gr.Dropdown(
            list(context.models),
            value=default_model,
            label=catalog["control.model.label"],
            filterable=False,
            interactive=True,
            elem_id="model",
            elem_classes=["long-names"] if max(map(len, context.models)) > 20 else [],
        )
        names = {language: load_catalog(language)["language.name"] for language in LANGUAGES}
        create_view("corner", language_names=names)
        create_view("overlays")
        with gr.Tabs(elem_id="tabs", overflow_behavior="wrap") as tab_group:
            with add_tab("playground"):
                defaults = controls.get_default_values(default_model, context.models[default_model])
                inputs, buttons = controls.build_controls(defaults)
                create_view("playground")
                create_view("writing")
            with add_tab("sweep"):
                create_view("sweep", knobs=sorted(KNOBS, key=lambda name: not KNOBS[name].basic))
            with add_tab("inside"):
                create_view("inside")
            with add_tab("lesson"):
                steps = lesson.get_lesson_steps(context)
                create_view("lesson", steps=steps, worksheet_minutes=lesson.WORKSHEET_MINUTES)
    _bind_events(inputs | {"model": model}, buttons, tab_group, tabs)
    api.add_endpoints(context)
