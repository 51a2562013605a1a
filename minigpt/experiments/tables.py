"""Records -> pandas tables, and tables -> escaped CSV and Markdown."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import pandas as pd

from minigpt.errors import format_value
from minigpt.text.metrics import ReferenceMetrics, get_rating
from minigpt.tokenizer import escape_invisible

METRICS = ["repetition", "broken_words", "diversity", "surprise"]
_FLOAT_COLUMNS = {*METRICS, "val_loss", "probability"}


class TextDataFrame(pd.DataFrame):
    """Shows the `text` column in full in a notebook. pandas truncates it at 50 characters."""

    @property
    def _constructor(self) -> type["TextDataFrame"]:
        return TextDataFrame

    def _repr_html_(self) -> str | None:
        if list(self.columns).count("text") != 1:
            return pd.DataFrame(self)._repr_html_()  # type: ignore[operator]
        cell_style = "white-space: pre-wrap; text-align: start; min-width: 24em"
        text_cells = f"td.col{self.columns.get_loc('text')}"
        style = self.style.format(precision=2, na_rep="–", escape="html")
        style.format_index(escape="html").format_index(escape="html", axis="columns")
        style.set_table_styles([{"selector": text_cells, "props": cell_style}])
        style.set_table_attributes('class="tex2jax_ignore mathjax_ignore"')  # $...$ is no formula
        return style.to_html(max_rows=pd.get_option("display.max_rows"))


def create_table(records: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """An undefined metric (None) becomes NaN."""
    columns: dict[str, Any] = {name: [record[name] for record in records] for name in records[0]}
    for name in _FLOAT_COLUMNS & {*columns}:
        columns[name] = pd.array(columns[name], dtype="float64")
    return pd.DataFrame(columns)


def format_table(table: pd.DataFrame) -> pd.DataFrame:
    """Round and escape the columns for display."""
    formatters: dict[str, Any] = dict.fromkeys(_FLOAT_COLUMNS, format_score)
    formatters |= {"probability": format_percent, "token": escape_invisible}
    formatters["cut_by"] = lambda stage: "" if pd.isna(stage) else stage
    names = formatters.keys() & {*table}
    return table.assign(**{name: table[name].map(formatters[name]) for name in names})


def compute_means(records: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    means = {}
    for metric in METRICS:
        values = [record[metric] for record in records if record[metric] is not None]
        means[metric] = fmean(values) if values else None
    return means


def summarize_presets(
    records: Sequence[Mapping[str, Any]], reference: ReferenceMetrics
) -> list[dict[str, Any]]:
    """A row per preset with its mean metrics and their rating, then one for `reference`."""
    rows = []
    for preset in dict.fromkeys(record["preset"] for record in records):
        preset_records = [record for record in records if record["preset"] == preset]
        texts = {record["text"] for record in preset_records}
        rows.append({"preset": preset, **compute_means(preset_records), "different": len(texts)})
    rows.append({"preset": "real", **asdict(reference), "different": None})
    for row in rows:
        row["rating"] = None if row["repetition"] is None else get_rating(row["repetition"])
    return rows


def format_knob_value(value: float) -> str:
    """An integer value may overflow a float, so it is formatted separately."""
    return format_value(value) if isinstance(value, int) else f"{value:g}"


def format_percent(fraction: float | None) -> str:
    """Round to 0.1%. Only exactly 0 and 1 are shown as 0% and 100%."""
    if fraction is None or pd.isna(fraction):
        return "–"
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    return "<0.1%" if fraction < 0.0005 else ">99.9%" if fraction >= 0.9995 else f"{fraction:.1%}"


def format_score(value: float | None) -> str:
    return "–" if value is None or pd.isna(value) else f"{value:.2f}"


def _escape_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@＝＋－＠]", cell)
    return f"'{cell}" if is_formula else cell


def to_csv(table: pd.DataFrame) -> str:
    """CSV for Excel, which needs a byte-order mark to read anything but ASCII as UTF-8."""
    text = table.map(_escape_formula).to_csv(index=False, lineterminator="\r\n")
    return text if text.isascii() else "\ufeff" + text


def escape_markdown(text: str) -> str:
    """Text that renders as itself, on one line of source, so it also fits a table cell."""
    escaped = re.sub(r"[\\`*_\[\]<>|&~$#]|^[-+=]|(?<=^\d)[.)](?!\S)", r"\\\g<0>", text)
    return re.sub(r"\r\n?|\n", "<br>", escaped)


def to_markdown(table: pd.DataFrame) -> str:
    rows = [tuple(table.columns), *table.itertuples(index=False)]
    lines = [[escape_markdown(str(cell)) for cell in row] for row in rows]
    lines.insert(1, ["---"] * len(table.columns))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
