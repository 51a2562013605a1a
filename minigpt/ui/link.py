"""A link's query parameters -> control values. An invalid one gets its default and a notice."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any
from urllib.parse import parse_qsl

from minigpt import errors
from minigpt.errors import LANGUAGES, InputError, Message, format_value
from minigpt.experiments.builders import parse_knobs
from minigpt.settings import KNOBS, MAX_SEED, PRESETS, SamplingParams, create_seeds
from minigpt.ui.context import AppContext, JsonResponse, Payload
from minigpt.ui.playground import completions, controls

TABS = ("playground", "sweep", "inside", "lesson")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def _parse_param(context: AppContext, name: str, text: str) -> Any:
    """Raise ValueError or KeyError if the parameter's control cannot hold the value."""
    if name == "model":
        return context.get_model_name(Payload(model=text))
    if name in PRESETS:
        return SamplingParams.from_dict(parse_knobs(text)).to_kwargs()
    # An overlong prompt is accepted here, so that the user can shorten it.
    if name in ("lang", "tab", "sweep", "prompt"):
        return text
    if name in ("seed", "show_seed"):
        return errors.validate_int(name, int(text), 0, MAX_SEED)
    if name not in controls.SLIDERS:
        return _BOOLEANS[text.lower()]
    low, high, step = controls.SLIDERS[name]
    if step == 1:
        return errors.validate_int(name, float(text), int(low), high)
    return errors.validate_float(name, float(text), low, high)


def _match_language(tag: str) -> str:
    """Return the catalog for a tag such as pt-BR: an exact match, else pt, else English."""
    languages = {language.lower(): language for language in LANGUAGES}
    return languages.get(tag.lower()) or languages.get(tag.lower().split("-")[0], "en")


async def parse_link(context: AppContext, payload: Payload) -> JsonResponse:
    query, browser_language = payload.get("query", ""), payload.get("browser_language", "")
    for name, value in (("query", query), ("browser_language", browser_language)):
        if not isinstance(value, str):
            raise InputError("request", name=name, type="str", value=format_value(value))
    params = dict(parse_qsl(query.removeprefix("?"), keep_blank_values=True))
    notices = []

    def get_param(name: str, default: Any, choices: Sequence[Any] = ()) -> Any:
        try:
            value = _parse_param(context, name, params[name]) if name in params else default
            return choices[choices.index(value)] if choices else value
        except (ValueError, KeyError):
            value, fallback = format_value(params[name]), format_value(default)
            details = {"name": name, "value": value, "default": fallback}
            notices.append(asdict(Message("notice.link", details)))
            return default

    language = get_param("lang", _match_language(browser_language), LANGUAGES)
    model = get_param("model", context.get_default_model(language))
    defaults = controls.get_default_values(model, context.models[model])
    del defaults["model"]
    values = {name: get_param(name, default) for name, default in defaults.items()}
    values["weights_version"] = await context.engine.get_weights_version()
    seeds = create_seeds(values["seed"], completions.SEED_COUNT)
    presets = {name: PRESETS[name].to_kwargs() for name in PRESETS if name in params}
    pinned = {name: get_param(name, knobs) for name, knobs in presets.items()}
    return {
        "language": language,
        "pinned": {name: knobs for name, knobs in pinned.items() if knobs != presets[name]},
        "sweepKnob": get_param("sweep", "", ["", *KNOBS]),
        "writing": get_param("write", False),
        "tab": get_param("tab", TABS[0], TABS),
        "controls": {"model": model, **values},
        "seedIndex": seeds.index(get_param("show_seed", seeds[0], seeds)),
        "notices": notices,
    }
