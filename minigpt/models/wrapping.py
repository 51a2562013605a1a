"""`wrap`: turns any `nn.Module` and its `encode` and `decode` into a `LanguageModel`."""

import importlib.util
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from minigpt.backends.adapter import ModelAdapter
from minigpt.backends.randomness import call_reproducibly
from minigpt.backends.selection import measure_cache_bytes
from minigpt.errors import InputError, format_exception, format_value, validate_int
from minigpt.models.calling_convention import PROBE_LENGTH, check_calling_convention
from minigpt.models.info import LanguageModel, ModelInfo, ModelSize, create_model_info
from minigpt.models.tokenizers import WrappedTokenizer
from minigpt.module_utils import disable_compilation, evaluation_mode, get_device
from minigpt.text import corpus
from minigpt.tokenizer import Tokenizer

_MAX_PROBE_GFLOP = 500  # `wrap` tests block_size with one forward pass only if that costs less
_MAX_VALIDATION_GFLOP = 15  # per computation of the reference surprise


def measure_model_size(model: ModelAdapter) -> ModelSize:
    """The head is the last Linear with `vocab_size` outputs. Embedding lookups cost no FLOP."""
    linears = [m for m in model.modules() if isinstance(m, nn.Linear)]
    heads = [m for m in linears if m.out_features == model.vocab_size][-1:]
    embeddings = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    excluded_ids = {id(p) for module in heads + embeddings for p in module.parameters()}
    body = sum(p.numel() for p in model.parameters() if id(p) not in excluded_ids)
    head = sum(m.in_features * m.out_features for m in heads) or model.vocab_size
    return ModelSize(model.vocab_size, model.block_size, body, head, measure_cache_bytes(model))


def _try_forward(model: nn.Module, length: int) -> Exception | None:
    """Return what `forward` raises for `length` tokens, if anything."""
    idx = torch.zeros(1, length, dtype=torch.long, device=get_device(model))
    try:
        with evaluation_mode(model), disable_compilation():
            call_reproducibly(model, idx, lambda: model(idx))
    except Exception as error:
        return error
    return None


def _create_adapter(model: nn.Module, block_size: int) -> ModelAdapter:
    behavior = check_calling_convention(model, block_size)
    lengths = (length for length in range(1, PROBE_LENGTH) if not _try_forward(model, length))
    min_length = next(lengths, PROBE_LENGTH)  # nanochat, for one, asserts T > 1
    return ModelAdapter(
        model, block_size, behavior.vocab_size, min_length=min_length, is_causal=behavior.is_causal
    )


def _sample_windows(
    text: str, tokenizer: Tokenizer, size: ModelSize
) -> tuple[tuple[int, ...], ...]:
    """Encode evenly spaced windows of `text`, few enough to be evaluated repeatedly."""

    def try_encode(part: str) -> list[int]:
        """Return [] if `part` contains a word that the tokenizer rejects."""
        with suppress(InputError):
            return tokenizer.encode_raw(part)
        return []

    length, parameter_count = min(size.block_size, 256), size.body_parameters + size.head_parameters
    max_tokens = min(8192, _MAX_VALIDATION_GFLOP * 1e9 / (2 * parameter_count))
    window_count = int(min(max(max_tokens // length, 1), 64))
    windows = []
    for start in range(0, len(text), max(len(text) // window_count, length)):
        chunk = text[start : start + 8 * length]
        if not tokenizer.characters:  # the first and last words may be truncated
            chunk = " ".join(chunk.split(" ")[1:-1]) or chunk
        if not (ids := try_encode(chunk)):  # retry without the rejected words
            ids = try_encode(re.sub(r" ?\S+", lambda m: m[0] if try_encode(m[0]) else "", chunk))
        windows.append((*tokenizer.prefix, *ids)[: length + 1])
    return tuple(w for w in windows[:window_count] if len(w) > tokenizer.first_scored_index)


def wrap(
    model: nn.Module,
    encode: Callable[[str], Any],
    decode: Callable[[list[int]], str],
    block_size: int | None = None,
    text: str | None = None,
    name: str | None = None,
) -> LanguageModel:
    """Adapt your model for `compare`, `sweep` and `serve`, without copying or modifying it.

    `model(idx)` returns logits (B, T, V), a tuple starting with them, or an object with `.logits`.
    `text` is the training text, from which the word list and the reference metrics are computed.
    """
    if not isinstance(model, nn.Module):
        raise InputError("wrap_model", kind=type(model).__name__)
    for argument, value in {"text": text, "name": name}.items():
        if not isinstance(value, str | None):
            raise InputError("not_text", name=argument, value=format_value(value))
    config = getattr(model, "config", None)
    declared = getattr(model, "block_size", getattr(config, "block_size", None))
    if block_size is None and declared is None:
        raise InputError("wrap_block_size")
    block_size = validate_int("block_size", declared if block_size is None else block_size, 1)

    adapter = _create_adapter(model, block_size)
    size = measure_model_size(adapter)
    is_affordable = size.estimate_gflop(block_size, 1, 1) < _MAX_PROBE_GFLOP
    if block_size != declared and is_affordable and (error := _try_forward(model, block_size)):
        reason = format_exception(error)
        raise InputError("wrap_block_size_long", tokens=block_size, reason=reason) from error
    tokenizer = WrappedTokenizer(encode, decode, size.vocab_size)
    tokenizer.check_round_trip()
    name = name or type(getattr(model, "_orig_mod", model)).__name__
    if not text:
        return LanguageModel(adapter, ModelInfo(name, size, tokenizer))
    info = create_model_info(name, size, tokenizer, text)
    windows = _sample_windows(corpus.split_train_validation(text)[1], tokenizer, size)
    return LanguageModel(adapter, replace(info, validation_windows=windows))


def load_python_file(path: Path, variable: str | None) -> LanguageModel:
    """Execute the file as a module, so that its `if __name__ == "__main__"` block is skipped."""
    if not variable:
        raise InputError("file_variable", path=path)
    spec = importlib.util.spec_from_file_location(f"minigpt_model_{len(sys.modules)}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (directory := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, directory)  # it may import sibling modules
    original_argv, sys.argv = sys.argv, [str(path)]  # hide our options from its argument parser
    try:
        with redirect_stdout(sys.stderr):  # stdout is reserved for the command's output
            spec.loader.exec_module(module)
    finally:
        sys.argv = original_argv
    models = {name: v for name, v in vars(module).items() if isinstance(v, LanguageModel)}
    if variable not in models:
        key = "file_other_variable" if models else "file_not_wrapped"
        raise InputError(key, path=path, variable=variable, choices=", ".join(models))
    return models[variable]
