"""What the commands share: options, tables on stdout, and messages and progress on stderr."""

import atexit
import gc
import io
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text
from typer import Option

from minigpt.errors import InputError, Message

MODEL_HELP = (
    "shakespeare, korean, untrained, a checkpoint, a Hub model id, "
    "a save_pretrained directory, or file.py:name for a model made with wrap."
)
ModelOption = Annotated[str, Option(help=MODEL_HELP)]
EncodingOption = Annotated[
    str | None,
    Option(help="The text's encoding, such as cp949 or cp1252.", show_default="detected"),
]
Format = Literal["table", "csv", "json", "markdown"]
FormatOption = Annotated[Format, Option("--format", help="Output format.")]
HUMAN_READABLE_FORMATS = ("table", "markdown")


@contextmanager
def run_as_command() -> Iterator[None]:
    """Print in UTF-8, and exit on InputError or OSError with a message instead of a traceback."""
    atexit.register(gc.freeze)  # skip the garbage collection at exit, which torch makes slow
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Redirected output defaults to the locale's encoding, which may lack Hangul.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")


def print_status(line: str) -> None:
    typer.echo(line, err=True)


def print_notices(notices: Iterable[Message]) -> None:
    for notice in notices:
        print_status(f"Note: {notice.translate()}")


def print_records(records: Sequence[Mapping[str, Any]], output_format: Format) -> None:
    """JSON and CSV keep full precision. The other formats are rounded."""
    if output_format == "json":
        print(json.dumps(records, ensure_ascii=False, indent=2))
        return

    from minigpt.experiments import tables

    table = tables.create_table(records)
    if output_format == "csv":
        sys.stdout.write(tables.to_csv(table))
    elif output_format == "markdown":
        sys.stdout.write(tables.to_markdown(tables.format_table(table)))
    else:
        # By default, Rich truncates a long word or a line of wide characters with "…".
        columns = (Column(name, overflow="fold") for name in table.columns)
        rich_table = Table(*columns, show_lines="text" in table.columns)
        for row in tables.format_table(table).itertuples(index=False):
            rich_table.add_row(*(Text(str(cell)) for cell in row))  # Text: not parsed as markup
        Console(width=None if sys.stdout.isatty() else 120).print(rich_table)


def create_progress_bar(transient: bool = False) -> Progress:
    """A transient bar is erased when done, and disabled unless stderr is a terminal."""
    console = Console(stderr=True)
    is_disabled = transient and not console.is_terminal
    status = TextColumn("{task.fields[status]}")
    columns = (*Progress.get_default_columns(), TimeElapsedColumn(), status)
    return Progress(
        *columns, console=console, refresh_per_second=4, transient=transient, disable=is_disabled
    )
