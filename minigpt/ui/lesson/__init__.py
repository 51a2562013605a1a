"""The Lesson tab. Its text is in the catalogs; tests/ui/test_lesson.py checks the claims in it."""

from dataclasses import asdict, dataclass
from typing import Any

from minigpt.errors import LANGUAGES, load_catalog
from minigpt.experiments.builders import build_request, create_preset_groups
from minigpt.experiments.requests import SampleGroup
from minigpt.settings import PRESETS, SamplingParams
from minigpt.ui.context import AppContext, JsonResponse, Payload
from minigpt.ui.playground import controls
from minigpt.ui.render import render


@dataclass(frozen=True)
class LessonStep:
    name: str  # its section in the catalogs
    minutes: int
    params: SamplingParams = PRESETS["C"]
    prompt_key: str = "open"  # its key under lesson.prompt in the catalogs
    tab: str = "playground"
    shows_scoring: bool = False  # whether the scoring view replaces the completions
    section: str | None = None  # the DOM id to scroll to


# Between greedy and preset B, so that the quiz has a moderately repetitive completion.
_QUIZ_STEP = LessonStep("rate", 4, SamplingParams(temperature=0.2))
STEPS = (
    LessonStep("odds", 4, prompt_key="sure"),
    LessonStep("greedy", 4, SamplingParams(greedy=True)),
    LessonStep("temperature", 5),
    _QUIZ_STEP,
    LessonStep("filters", 5, SamplingParams(top_p=0.9)),
    LessonStep("rescue", 5, tab="sweep"),
    LessonStep("write", 6, SamplingParams(top_p=0.9), shows_scoring=True),
    LessonStep("norm", 4, tab="inside"),
    LessonStep("residual", 7, tab="inside", section="inside-ablation"),
)
WORKSHEET_MINUTES = 6
CHAT_STEP = LessonStep("chat", 5, SamplingParams(greedy=True))  # optional: not in the 50 minutes


def _find_chat_model(context: AppContext) -> str | None:
    return next((name for name, info in context.models.items() if info.tokenizer.template), None)


def get_lesson_steps(context: AppContext) -> tuple[LessonStep, ...]:
    return (*STEPS, CHAT_STEP) if _find_chat_model(context) else STEPS


def _get_controls(context: AppContext, language: str, step: LessonStep) -> dict[str, Any]:
    """Use the language's shipped model, or the default model if that one is not served."""
    catalog = load_catalog(language)
    name = catalog["language.model"]
    overrides = {"prompt": catalog[f"lesson.prompt.{step.prompt_key}"]}
    if step is CHAT_STEP:  # the model's first example prompt is the question
        name, overrides = str(_find_chat_model(context)), {}
    elif name not in context.models:
        name, overrides = context.get_default_model(language), {}
    defaults = controls.get_default_values(name, context.models[name])
    return defaults | asdict(step.params) | overrides


def build_step_setups(context: AppContext) -> list[dict[str, Any]]:
    """Return each lesson step's tab, and its control values per language."""
    return [
        {
            "name": step.name,
            "tab": step.tab,
            "writing": step.shows_scoring,
            "section": step.section,
            "controls": {
                language: _get_controls(context, language, step) for language in LANGUAGES
            },
        }
        for step in get_lesson_steps(context)
    ]


async def create_quiz(context: AppContext, payload: Payload) -> JsonResponse:
    """Render three completions to rate: a moderately, the least and the most repetitive."""
    values = _get_controls(context, payload.get_language(), _QUIZ_STEP)
    groups = [*create_preset_groups(None), SampleGroup({"preset": ""}, _QUIZ_STEP.params)]
    request = context.build_request(build_request, Payload(values), groups, runs=3)
    await context.run_request(request)
    samples = [
        (completion.repetition.score or 0, group, completion)
        for i, group in enumerate(request.groups)
        for completion in request.get_group_completions(i)
    ]
    samples.sort(key=lambda sample: sample[0])
    intermediate = min(samples[1:-1], key=lambda sample: abs(sample[0] - 0.25))
    selected = [intermediate, samples[0], samples[-1]]
    return {"html": render("quiz", model=values["model"], prompt=request.prompt, samples=selected)}
