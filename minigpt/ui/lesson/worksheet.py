"""The worksheet: the page's current results as a table to submit. Nothing is written to disk."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from minigpt.engine import limits
from minigpt.errors import InputError, format_value, load_catalog
from minigpt.experiments import tables
from minigpt.settings import MAX_SEED, PRESETS, SamplingParams, get_knobs
from minigpt.text.metrics import get_rating
from minigpt.text.reference import compute_mean_length
from minigpt.ui.context import AppContext, JsonResponse, Payload
from minigpt.ui.render import render


def _replace_surrogates(text: Any) -> Any:
    """Replace lone surrogates with U+FFFD. Browser truncation leaves them; UTF-8 rejects them."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text) if isinstance(text, str) else text


_Fraction = Annotated[float, Field(ge=0, le=1)]
_Text = Annotated[str, BeforeValidator(_replace_surrogates)]


class _Record(BaseModel):
    preset: Literal["A", "B", "C", "D", "E", "F", "own"]
    seed: int = Field(ge=0, le=MAX_SEED)
    text: _Text
    repetition: _Fraction
    broken_words: _Fraction | None
    diversity: _Fraction | None
    surprise: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None


class _Worksheet(BaseModel):
    """The browser holds the results and sends them back, so they need validation."""

    records: list[_Record] = Field(min_length=1, max_length=21)
    conclusion: _Text = Field("", max_length=limits.MAX_CONCLUSION_CHARACTERS)
    format: Literal["md", "csv"] = "md"


def _parse_worksheet(payload: Payload) -> _Worksheet:
    try:
        return _Worksheet.model_validate(payload)
    except ValidationError as error:
        first = error.errors()[0]
    name, message = ".".join(map(str, first["loc"])), first["msg"]
    if name == "conclusion" and first["type"].endswith("too_long"):
        raise InputError("conclusion_long", limit=f"{limits.MAX_CONCLUSION_CHARACTERS:,}")
    if first["type"] == "missing":
        raise InputError("request", name=name, type="a value", value=None)
    expected = re.sub(r"^\w+ should \w+ ", "", message)  # from "Input should be a valid integer"
    raise InputError("request", name=name, type=expected, value=format_value(first["input"]))


def _format_params(params: SamplingParams, catalog: dict[str, str]) -> str:
    stages = params.get_active_stages()
    if not (params.is_greedy or stages.keys() & {"temperature", "temperature_last"}):
        stages = {"temperature": 1.0} | stages
    values = {stage: tables.format_knob_value(value) for stage, value in stages.items()}
    return ", ".join(catalog[f"knob.{stage}.stage"].format(value=v) for stage, v in values.items())


async def _build_tables(
    context: AppContext, payload: Payload, worksheet: _Worksheet
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the summary and the completions, with headings and ratings in the user's language."""
    catalog = load_catalog(payload.get_language())
    records = [record.model_dump() for record in worksheet.records]
    length = compute_mean_length(record.text for record in worksheet.records)
    reference = await context.get_reference(context.models[context.get_model_name(payload)], length)
    knobs = payload.get_presets() | {"own": get_knobs(payload)}
    captions = {
        name: _format_params(SamplingParams.from_dict(knobs[name]), catalog) for name in knobs
    }
    if reference.repetition is not None:
        captions["real"] = catalog["worksheet.real_length"].format(length=length)

    def build_row(record: Mapping[str, Any], **extra_cells: object) -> dict[str, object]:
        preset, repetition = record["preset"], record["repetition"]
        rating = "–" if repetition is None else catalog[f"rating.{get_rating(repetition)}"]
        cells = {
            "preset": preset if preset in PRESETS else catalog[f"preset.{preset}"],
            "settings": captions.get(preset, ""),
            "repetition": rating,
            "score": tables.format_score(repetition),
            "broken_words": tables.format_percent(record["broken_words"]),
            "diversity": tables.format_score(record["diversity"]),
            "surprise": tables.format_score(record["surprise"]),
        }
        return {catalog[f"column.{name}"]: cell for name, cell in (cells | extra_cells).items()}

    means = tables.summarize_presets(records, reference)
    summary = [build_row(record, different=record["different"] or "–") for record in means]
    rows = [build_row(record, seed=record["seed"], text=record["text"]) for record in records]
    return pd.DataFrame(summary), pd.DataFrame(rows)


async def render_worksheet(context: AppContext, payload: Payload) -> JsonResponse:
    summary, completions = await _build_tables(context, payload, _parse_worksheet(payload))
    _, prompt = context.build_truncated_prompt(payload)
    values = {"model": context.get_model_name(payload), "prompt": prompt}
    return {"html": render("worksheet", summary=summary, completions=completions, **values)}


def _format_code_block(text: str) -> str:
    fence = "`" * max([3, *(len(match) + 1 for match in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}\n"


async def export_worksheet(context: AppContext, payload: Payload) -> JsonResponse:
    worksheet, catalog = _parse_worksheet(payload), load_catalog(payload.get_language())
    summary, completions = await _build_tables(context, payload, worksheet)
    fields = {
        catalog["control.model.label"]: context.get_model_name(payload),
        catalog["control.prompt.label"]: context.build_truncated_prompt(payload)[1].text,
        catalog["worksheet.conclusion"]: worksheet.conclusion,
    }
    if worksheet.format == "csv":
        # A single table, so that a spreadsheet can sort and filter it: means, completions, notes.
        notes = pd.DataFrame(
            {catalog["column.preset"]: list(fields), catalog["column.text"]: list(fields.values())}
        )
        means = summary.assign(**{catalog["column.seed"]: catalog["worksheet.mean"]})
        table = pd.concat([part.astype(object) for part in (means, completions, notes)]).fillna("")
        return {"content": "\ufeff" + tables.to_csv(table).removeprefix("\ufeff")}

    model, prompt, conclusion = (f"## {k}\n\n{_format_code_block(v)}" for k, v in fields.items())
    sections = [f"# {catalog['worksheet.title']}\n", model, prompt, tables.to_markdown(summary)]
    sections += [f"{catalog['worksheet.questions']}\n", conclusion]
    sections.append(f"## {catalog['worksheet.texts']}\n")
    for *cells, text in completions.itertuples(index=False):
        caption = ", ".join(f"{k}: {v}" for k, v in zip(completions.columns, cells, strict=False))
        sections.append(f"{tables.escape_markdown(caption)}\n\n{_format_code_block(text)}")
    return {"content": "\n".join(sections)}
