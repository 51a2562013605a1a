"""`load`: resolves a name or a path to a `LanguageModel`."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

import torch

from minigpt import CHECKPOINTS
from minigpt.errors import InputError
from minigpt.model import GPT
from minigpt.models import checkpoint, names
from minigpt.models.info import LanguageModel


def _create_untrained_model() -> LanguageModel:
    """Return the Shakespeare model's config and vocabulary with random weights (fixed seed)."""
    trained = load("shakespeare")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = GPT(**asdict(cast(GPT, trained.model).config)).eval()
    reference = replace(trained.info.reference, surprise=None)
    info = replace(trained.info, name=names.UNTRAINED, reference=reference, curve=(), training={})
    return LanguageModel(model, info)


def _load_source(name: str) -> LanguageModel:
    """Loaders are imported lazily, so that a checkpoint loads without importing transformers."""
    if name in names.SHIPPED:
        return checkpoint.load_checkpoint(CHECKPOINTS / f"{name}.safetensors", name)[0]
    if name == names.UNTRAINED:
        return _create_untrained_model()
    if name in names.GPT2:
        from minigpt.models.hub import load_gpt2

        return load_gpt2(name)
    if (match := names.PYTHON_FILE_PATTERN.fullmatch(name)) and os.path.isfile(match["path"]):
        from minigpt.models.wrapping import load_python_file

        return load_python_file(Path(match["path"]), match["variable"])
    if os.path.isfile(name):
        return checkpoint.load_checkpoint(Path(name), name)[0]
    if os.path.isdir(name) or names.HUB_ID_PATTERN.fullmatch(name):
        from minigpt.models.pretrained import load_pretrained

        return load_pretrained(name)
    raise InputError("model_unknown", name=name, choices=", ".join(names.BUILT_IN))


def load(name: str | os.PathLike[str] = "shakespeare") -> LanguageModel:
    """Load a built-in model, a checkpoint, a directory, a Hub id or "file.py:variable"."""
    if not isinstance(name, str | os.PathLike):
        raise InputError("not_a_name", kind=type(name).__name__)
    lm = _load_source(source := names.normalize_source(name))
    return replace(lm, info=replace(lm.info, source=source))
