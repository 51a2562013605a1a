"""The `train`, `eval`, `import` and `ablate` commands."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

import minigpt
from minigpt.cli import console
from minigpt.cli.console import EncodingOption, FormatOption, ModelOption, print_status
from minigpt.errors import InputError, Message
from minigpt.training.config import TRAINING_PRESETS

if TYPE_CHECKING:
    from torch import Tensor

    from minigpt.models.info import LanguageModel
    from minigpt.training.trainer import Trainer

TextFileArgument = Annotated[Path, Argument(exists=True, dir_okay=False, help="A plain text file.")]
OutOption = Annotated[Path, Option(help="The .safetensors file to write.")]
ForceOption = Annotated[
    bool, Option("--force", help="Overwrite --out once the new checkpoint is complete.")
]
DeviceOption = Annotated[str | None, Option(help="cuda, mps or cpu.", show_default="best")]
PresetOverride = Annotated[int | None, Option(show_default="the preset's")]


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Yield a list that collects the numbers of stop signals instead of letting them interrupt."""
    received: list[int] = []
    # Ctrl-C, `kill` or a shutdown, a closed terminal, and Ctrl-Break on Windows.
    names = [name for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    if "SIGHUP" in names and signal.getsignal(signal.Signals["SIGHUP"]) == signal.SIG_IGN:
        names.remove("SIGHUP")  # running under nohup
    numbers = [signal.Signals[name] for name in names]
    previous_handlers = {n: signal.signal(n, lambda n, _: received.append(n)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _train_and_save(trainer: "Trainer") -> None:
    """Train and save. On a stop signal, finish the step, save and exit with 128 + its number."""
    parameter_count = sum(p.numel() for p in trainer.model.parameters())
    with _defer_signals() as signals:
        print_status(
            f"{len(trainer.text):,} characters, vocab_size={trainer.info.size.vocab_size}; "
            f"{parameter_count:,} parameters on {trainer.device}. Ctrl-C saves and stops."
        )
        console.print_notices(trainer.notices)
        if trainer.checkpoint_path != trainer.output_path:
            print_status(f"Saving to {trainer.checkpoint_path} until training finishes.")
        with console.create_progress_bar() as bar:
            steps = trainer.config.steps
            task = bar.add_task("Training", total=steps, completed=trainer.step, status="")
            for loss in trainer.run():
                if signals:  # check before printing: the terminal may be closed
                    break
                status = f"loss {loss:.2f}, validation {trainer.curve[-1].val_loss:.2f}"
                bar.update(task, completed=trainer.step, status=status)
                if not bar.console.is_terminal and trainer.curve[-1].step == trainer.step:
                    print_status(f"step {trainer.step}/{steps}: {status}")
            trainer.save()
    if not trainer.is_finished:
        print_status(f"Saved at step {trainer.step}. Repeat the command with --resume to continue.")
        raise typer.Exit(128 + signals[0])


def _encode_validation_split(lm: "LanguageModel", text: str) -> tuple["Tensor", list[Message]]:
    """Replace or drop what the vocabulary lacks, as `score` does. Return the ids and notices."""
    import torch

    from minigpt.experiments.prompts import sanitize_text
    from minigpt.text import corpus

    val_text = corpus.split_train_validation(text)[1]
    known_text, notices = sanitize_text("text", val_text, lm.tokenizer)
    if 2 * len("".join(known_text.split())) < len("".join(val_text.split())):
        raise InputError("validation_unknown", notice=notices[-1].translate())
    ids = torch.tensor(lm.tokenizer.encode(known_text))
    if len(ids) < 2:
        raise InputError("validation_short")
    return ids, notices


def _format_validation_loss(lm: "LanguageModel", text: str, context: int | None = None) -> str:
    from minigpt.training.evaluation import compute_validation_loss, get_default_context

    ids, notices = _encode_validation_split(lm, text)
    console.print_notices(notices)
    context = get_default_context(lm.model) if context is None else context
    loss = compute_validation_loss(lm.model, ids, context)
    return f"Validation loss {loss:.4f} (nats per token; {len(ids):,} tokens, context={context})"


def _print_model_summary(out: Path, text: str) -> None:
    """Reload the checkpoint, and print its validation loss, a sample and the serve command."""
    import torch

    from minigpt.backends.onnx import disable_onnx
    from minigpt.experiments.snippets import quote_for_shell
    from minigpt.models.checkpoint import load_checkpoint

    lm, _ = load_checkpoint(out)
    disable_onnx(lm.model)
    typer.echo(_format_validation_loss(lm, text))
    prompt_ids = torch.tensor([[lm.tokenizer.start_id]])
    sample = minigpt.generate(lm.model, prompt_ids, 200, temperature=0.8, seed=0)[0, 1:]
    typer.echo(f"\n{lm.tokenizer.decode(sample)}\n")
    command = f"minigpt serve --model {quote_for_shell(str(out))}"
    typer.echo(f"Saved. To open the playground:\n  {command}")


def train(
    text_file: TextFileArgument,
    out: OutOption,
    preset_name: Annotated[
        Literal["quick", "shipped"] | None,
        Option(
            "--preset",
            help="quick takes seconds; shipped trained the built-in models.",
            show_default="quick",
        ),
    ] = None,
    steps: PresetOverride = None,
    block_size: PresetOverride = None,
    n_layer: PresetOverride = None,
    n_head: PresetOverride = None,
    d_model: PresetOverride = None,
    dropout: Annotated[float | None, Option(show_default="the preset's")] = None,
    seed: PresetOverride = None,
    device: DeviceOption = None,
    resume: Annotated[bool, Option("--resume", help="Resume the run saved at --out.")] = False,
    force: ForceOption = False,
    encoding: EncodingOption = None,
) -> None:
    """Train a character-level GPT on your own text."""
    options: dict = {"steps": steps, "block_size": block_size, "n_layer": n_layer}
    options |= {"n_head": n_head, "d_model": d_model, "dropout": dropout, "seed": seed}
    overrides = {name: value for name, value in options.items() if value is not None}

    from minigpt.models.output_files import lock_output_file
    from minigpt.text import corpus
    from minigpt.training.memory import convert_memory_errors
    from minigpt.training.trainer import Trainer

    config = TRAINING_PRESETS[preset_name or "quick"]
    with lock_output_file(out, force or resume, input_paths=[text_file]), convert_memory_errors():
        if resume:
            shape = {"n_layer": config.n_layer, "d_model": config.d_model} if preset_name else {}
            trainer = Trainer.resume(text_file, out, shape | overrides, device, encoding)
        else:
            text = corpus.read_text(text_file, encoding)
            config = replace(config, **{"steps": config.choose_step_count(len(text)), **overrides})
            trainer = Trainer.start(text, out, config, device)
        _train_and_save(trainer)
    print_status(f"Kept the weights of step {trainer.best_step} (lowest validation loss).")
    _print_model_summary(out, trainer.text)


def evaluate(
    text_file: TextFileArgument,
    model: ModelOption = "shakespeare",
    context: Annotated[int | None, Option(help="Tokens per window.", show_default="256")] = None,
    encoding: EncodingOption = None,
) -> None:
    """Print the loss on the validation split: the last 10% of the text."""
    from minigpt.text.corpus import read_text

    text = read_text(text_file, encoding)
    typer.echo(_format_validation_loss(minigpt.load(model), text, context))


def import_checkpoint(
    source: Annotated[
        Path, Argument(metavar="CHECKPOINT", exists=True, help="A torch.save or safetensors file.")
    ],
    out: OutOption,
    text: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="The model's training text.")
    ] = None,
    n_head: Annotated[int | None, Option(help="Attention heads.", show_default="detected")] = None,
    layer_norm: Annotated[
        bool, Option("--layer-norm", help="Its norms without biases are LayerNorm, not RMSNorm.")
    ] = False,
    force: ForceOption = False,
    encoding: EncodingOption = None,
) -> None:
    """Convert a tutorial GPT's state dict or nanoGPT's ckpt.pt. For any other, use wrap."""
    from minigpt.models import checkpoint, importers, output_files
    from minigpt.models.info import CurvePoint
    from minigpt.text import corpus
    from minigpt.training.evaluation import compute_validation_loss

    with output_files.lock_output_file(out, overwrite=force, input_paths=[source, text]):
        file = corpus.read_file(text, encoding, min_length=20) if text else None
        lm, is_trained = importers.import_checkpoint(source, file, n_head, layer_norm)
        assert isinstance(lm.model, minigpt.GPT) and file
        val_ids, _ = _encode_validation_split(lm, file.text)
        loss = compute_validation_loss(lm.model, val_ids, max_tokens=2**14)
        info = replace(lm.info, curve=(CurvePoint(0, None, loss),))  # sets the reference surprise
        config = lm.model.config
        checkpoint.save_checkpoint(out, config, checkpoint.copy_weights(lm.model), info)
    print_status(f"Imported with n_layer={config.n_layer}, n_head={config.n_head}.")
    if not is_trained:
        print_status("The loss is too high to verify the architecture and the vocabulary.")
    _print_model_summary(out, file.text)


def ablate(
    text_file: TextFileArgument,
    n_layer: Annotated[
        list[int] | None, Option(help="Depth. Repeat to compare depths.", show_default="2")
    ] = None,
    runs: Annotated[int, Option(help="Number of seeds per variant.")] = 1,
    seed: int = 0,
    steps: Annotated[int | None, Option(show_default="400, or fewer for a small text")] = None,
    output_format: FormatOption = "table",
    device: DeviceOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Train variants that each lack one part of the block, and print their losses and samples."""
    from minigpt.experiments.ablation import Ablation
    from minigpt.text.corpus import read_text
    from minigpt.training.memory import convert_memory_errors

    ablation = Ablation(read_text(text_file, encoding), n_layer or [2], seed, runs, steps, device)
    with console.create_progress_bar(transient=True) as bar, convert_memory_errors():
        task = bar.add_task("Training", total=1, status="")
        for progress in ablation.run():
            bar.update(task, completed=progress, status=f"{len(ablation.records)} variants done")
    if output_format != "json":
        for record in ablation.records:
            del record["curve"]
    console.print_records(ablation.records, output_format)
    print_status("val_loss is in nats per character, and lower is better. Samples are at T = 0.8.")
