"""The commands generate, compare, sweep and score."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import minigpt
from minigpt.cli import console
from minigpt.cli.console import EncodingOption, FormatOption, ModelOption, print_status
from minigpt.errors import InputError, Message, load_catalog
from minigpt.settings import KNOBS, SamplingParams

if TYPE_CHECKING:
    from minigpt.experiments.requests import GenerationRequest
    from minigpt.models.info import LanguageModel

PromptArgument = Annotated[str, Argument(help="The text to continue. It may be empty.")]
SeedOption = Annotated[int, Option(help="The same seed gives the same text.")]
MaxNewTokensOption = Annotated[
    int | None, Option(help="Tokens to generate.", show_default="200, or 50 if slow")
]
ChatOption = Annotated[
    bool, Option(help="Put the prompt in the model's chat template, if it has one.")
]


def _add_knob_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace **knobs by an option for each knob. The command gets those that the user gave."""

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        knobs = {name: value for name in KNOBS if (value := arguments.pop(name)) is not None}
        SamplingParams.from_dict(knobs)  # fail before the model is loaded
        command(**arguments, **knobs)

    *parameters, _ = signature(command).parameters.values()
    for name, knob in KNOBS.items():
        flag, text = "--" + name.replace("_", "-"), load_catalog()[f"knob.{name}.info"]
        default = knob.off is not False and str(knob.off)
        option = Option(flag, help=text, show_default=default, rich_help_panel="Sampling")
        hint = Annotated[type(knob.off) | None, option]  # type: ignore[valid-type]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=hint))
    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run_command


def _run_request(
    lm: "LanguageModel", request: "GenerationRequest", interval: int
) -> Iterator[float]:
    from minigpt.backends.onnx import disable_onnx
    from minigpt.experiments.runner import run_request

    console.print_notices(request.prompt.notices)
    if request.max_new_tokens * len(request.sequences) <= 8000:  # the graph would not pay off
        disable_onnx(lm.model)
    return run_request(lm, request, interval)


def _run_with_progress(lm: "LanguageModel", request: "GenerationRequest") -> None:
    updates = _run_request(lm, request, interval=10)
    with console.create_progress_bar(transient=True) as bar:
        task = bar.add_task("Generating", total=1, status="")
        for progress in updates:
            bar.update(task, completed=progress)


def _format_knobs(knobs: dict[str, Any]) -> str:
    return ", ".join(name if value is True else f"{name} {value}" for name, value in knobs.items())


def _print_reference(lm: "LanguageModel", length: int) -> dict[str, float | None]:
    from minigpt.experiments import scoring, tables

    metrics = asdict(lm.info.get_reference(length))
    metrics["surprise"] = scoring.compute_reference_surprise(lm)
    summary = ", ".join(f"{name} {tables.format_score(value)}" for name, value in metrics.items())
    print_status(f"Real text of {length:,} characters: {summary}.")
    return metrics


@_add_knob_options
def generate(
    prompt: PromptArgument = "",
    model: ModelOption = "shakespeare",
    seed: SeedOption = 0,
    max_new_tokens: MaxNewTokensOption = None,
    ids: Annotated[str | None, Option(help='The prompt as token ids: "30 27 25".')] = None,
    first_tokens: Annotated[str, Option(help="Token ids that replace the first draws.")] = "",
    chat: ChatOption = True,
    **knobs: Any,
) -> None:
    """Print the prompt and its continuation."""
    if ids is not None and prompt:
        raise InputError("prompt_and_ids")

    from minigpt.experiments.builders import build_generate_request
    from minigpt.experiments.prompts import build_prompt_from_ids, parse_ids

    lm = minigpt.load(model)
    source = prompt if ids is None else build_prompt_from_ids(lm.info, parse_ids(ids))
    options = {"max_new_tokens": max_new_tokens, "seed": seed, "chat": chat}
    request = build_generate_request(lm.info, source, knobs, first_tokens=first_tokens, **options)
    updates, pieces, printed_count = _run_request(lm, request, 1), request.completions[0].pieces, 0
    sys.stdout.write(request.prompt.text)
    for _ in updates:
        print("".join(pieces[printed_count:]), end="", flush=True)
        printed_count = len(pieces)
    print()


def compare(
    prompt: PromptArgument = "",
    model: ModelOption = "shakespeare",
    seed: SeedOption = 0,
    runs: Annotated[int, Option(help="Seeds per preset.")] = 3,
    max_new_tokens: MaxNewTokensOption = None,
    preset: Annotated[
        list[str] | None,
        Option(help='Replaces A-F: "mine:temperature=1.3,top_k=4", or a letter. Repeat it.'),
    ] = None,
    output_format: FormatOption = "table",
    chat: ChatOption = True,
) -> None:
    """Generate and rate presets A-F: greedy, T 0.5, T 1, T 1.5, top-k 10 and top-p 0.9."""
    from minigpt.experiments import builders

    presets = builders.parse_presets(preset) if preset else None
    builders.create_preset_groups(presets)  # fail before the model is loaded
    lm = minigpt.load(model)
    options = {"max_new_tokens": max_new_tokens, "seed": seed, "runs": runs, "chat": chat}
    request = builders.build_compare_request(lm.info, prompt, presets, **options)
    _run_with_progress(lm, request)
    console.print_records(request.to_records(), output_format)
    if output_format in console.HUMAN_READABLE_FORMATS:
        _print_reference(lm, request.mean_text_length)


@_add_knob_options
def sweep(
    prompt: PromptArgument = "",
    model: ModelOption = "shakespeare",
    seed: SeedOption = 0,
    runs: Annotated[int | None, Option(help="Seeds per point.", show_default="2 to 6")] = None,
    max_new_tokens: MaxNewTokensOption = None,
    knob: Annotated[
        str | None, Option(help="The knob to sweep, such as top_p. The others stay fixed.")
    ] = None,
    values: Annotated[str | None, Option(help='Its values: "0.6 0.8".')] = None,
    output_format: FormatOption = "table",
    chat: ChatOption = True,
    **knobs: Any,
) -> None:
    """Measure temperatures 0 to 2 with no filter, top-k 10 and top-p 0.9, or sweep any --knob."""
    from minigpt.experiments import sweeps
    from minigpt.experiments.builders import build_sweep_request, parse_value

    parsed = None if values is None else list(map(parse_value, values.replace(",", " ").split()))
    lm, knob = minigpt.load(model), knob and knob.replace("-", "_")
    options = {"max_new_tokens": max_new_tokens, "seed": seed, "runs": runs, "chat": chat}
    request = build_sweep_request(lm.info, prompt, knobs, knob, parsed, **options)
    _run_with_progress(lm, request)
    points = sweeps.collect_points(request)
    if held_knobs := sweeps.get_held_knobs(request):
        print_status(f"Held: {_format_knobs(held_knobs)}.")
    if sweeps.is_overridden_by_greedy(request):
        console.print_notices([Message("sweep.greedy")])
    if output_format == "table":  # too many completions to read: a line per point
        means = [{**point.group.labels, **point.means} for point in points]
        console.print_records(means, output_format)
    else:
        records = [record for point in points for record in point.records]
        console.print_records(records, output_format)
    if output_format not in console.HUMAN_READABLE_FORMATS:
        return
    if closest := sweeps.sort_by_distance(points, _print_reference(lm, request.mean_text_length)):
        print_status(f"Closest to it: {_format_knobs({**closest[0].group.labels, **held_knobs})}.")


@_add_knob_options
def score(
    text: Annotated[str | None, Argument(help="The text to score.", show_default=False)] = None,
    prompt: Annotated[str | None, Option(help="The prompt that precedes the text.")] = None,
    file: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Read the text from this file.")
    ] = None,
    encoding: EncodingOption = None,
    model: ModelOption = "shakespeare",
    output_format: FormatOption = "table",
    chat: ChatOption = True,
    **knobs: Any,
) -> None:
    """Print each token's probability, rank and surprise, and which filter would have cut it."""
    if (text is None) == (file is None):
        raise InputError("text_or_file")

    from minigpt.experiments import builders, completions, scoring, tables
    from minigpt.text.corpus import read_file

    text = read_file(file, encoding, min_length=1).text if file else text
    lm = minigpt.load(model)
    request = builders.build_score_request(lm.info, text, prompt, knobs, chat)
    console.print_notices(request.notices)
    with console.create_progress_bar(transient=True) as bar:
        task = bar.add_task("Scoring", status="")
        stream = scoring.score_tokens(lm, *request.arguments)
        scores = list(bar.track(stream, len(request.token_ids), task_id=task))
    console.print_records(request.to_records(scores), output_format)
    if output_format in console.HUMAN_READABLE_FORMATS:
        surprises = [score.surprise for score in scores]
        mean = tables.format_score(completions.compute_mean_surprise(surprises))
        print_status(f"Mean surprise {mean} bits a token, over {len(scores):,} tokens.")
        print_status(f"Real text: {tables.format_score(scoring.compute_reference_surprise(lm))}.")
