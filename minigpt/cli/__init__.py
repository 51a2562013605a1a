"""The `minigpt` command. Each command imports what it needs, so `--help` never waits for torch."""

from typing import Annotated

import typer
from typer import Option

import minigpt
from minigpt.cli import experiments, training
from minigpt.cli.console import MODEL_HELP, run_as_command

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.command()
def serve(
    model: Annotated[
        list[str] | None,
        Option(help=f"{MODEL_HELP} Repeat to serve several.", show_default="the first three"),
    ] = None,
    port: Annotated[int | None, Option(min=1, max=65535, show_default="7860")] = None,
    host: Annotated[
        str | None, Option(help="Use 0.0.0.0 to serve your network.", show_default="127.0.0.1")
    ] = None,
    share: Annotated[bool, Option("--share", help="Get a temporary public link.")] = False,
    workers: Annotated[
        int | None, Option(min=1, help="Number of worker processes.", show_default="2")
    ] = None,
) -> None:
    """Serve the playground."""
    minigpt.serve(model, block=True, port=port, host=host, share=share, workers=workers)


app.command()(experiments.generate)
app.command()(experiments.compare)
app.command()(experiments.sweep)
app.command()(experiments.score)
app.command()(training.train)
app.command()(training.ablate)
app.command("eval")(training.evaluate)
app.command("import")(training.import_checkpoint)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """See how sampling changes what a small GPT generates."""
    if version:
        typer.echo(minigpt.__version__)
        raise typer.Exit


def main() -> None:
    with run_as_command():
        # On Windows, Click would expand ~, * and %NAME% inside a prompt.
        app(prog_name="minigpt", windows_expand_args=False)
