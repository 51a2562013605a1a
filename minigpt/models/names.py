"""The model names and patterns that `load` accepts. This module does not import torch."""

import os
import re

SHIPPED = ("shakespeare", "korean")
UNTRAINED = "untrained"
GPT2 = ("distilbert/distilgpt2", "openai-community/gpt2")
BUILT_IN = (*SHIPPED, UNTRAINED, *GPT2)
HUB_ID_PATTERN = re.compile(r"(?!.*\.(safetensors|pth?|py)$)\w[\w.-]*/\w[\w.-]*", re.ASCII)
PYTHON_FILE_PATTERN = re.compile(r"(?P<path>.+\.py)(:(?P<variable>\w*))?", re.DOTALL)


def normalize_source(name: str | os.PathLike[str]) -> str:
    """Convert `name` to `str`. Prefix "./" to a path that looks like a built-in name or Hub id."""
    source = os.fspath(name)
    ambiguous = not isinstance(name, str) and (
        source in BUILT_IN or HUB_ID_PATTERN.fullmatch(source)
    )
    return os.path.join(os.curdir, source) if ambiguous else source
