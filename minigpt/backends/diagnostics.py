"""Tells a model's owner, once, what its `forward` does that has a cost, and where."""

import logging
import traceback
from pathlib import Path

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from minigpt.backends.adapter import ModelAdapter
from minigpt.module_utils import get_model_key

_INTERNAL_MODULES = ("torch.", "minigpt.backends", "minigpt.module_utils", "contextlib")

logger = logging.getLogger("minigpt")
_logged_messages = WeakIdKeyDictionary()


def format_source_line(error: Exception) -> str:
    """The innermost line of the model's own source in a traceback, as " (file, line n)"."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not frame.f_globals.get("__name__", "").startswith(_INTERNAL_MODULES):
            return f" ({Path(frame.f_code.co_filename).name}, line {line})"
    return ""


def log_once(model: nn.Module, message: str) -> None:
    """Log a warning that starts with the model's class name and continues with `message`."""
    logged = _logged_messages.setdefault(get_model_key(model), set())
    if message not in logged:
        logged.add(message)
        name = type(model.inner if isinstance(model, ModelAdapter) else model).__name__
        logger.warning(f"{name} {message}")
