"""The limits of a server. Python and the command line have no such limits."""

from collections.abc import Mapping
from typing import Any

from minigpt.errors import InputError, validate_int
from minigpt.models.info import ModelInfo

MAX_PROMPT_CHARACTERS = 2000  # also of a text to score
MAX_NEW_TOKENS = 1000
MAX_SEEDS = 10
MAX_GROUPS = 12  # presets in a comparison, or values in a sweep
MAX_REQUEST_GFLOP = 12_000  # with the shipped models, enough for anything the controls allow
MAX_REQUESTS = 180  # at once, from all clients; a page makes three
MAX_BACKLOG_GFLOP = 30_000  # beyond this, only light requests are admitted
LIGHT_GFLOP = 100
MAX_UNFETCHED_CALLS = 1000  # API calls whose results no client has requested yet
MAX_UNFETCHED_BYTES = 2**23
MAX_HEADER_BYTES = 2**16  # a link with the longest prompt takes 24,000
MAX_BODY_BYTES = 2**20
MAX_CONCLUSION_CHARACTERS = 10_000


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """The upper bounds only: experiments/builders.py validates everything else."""
    for name, key in {"prompt": "prompt_long", "text": "text_long"}.items():
        if isinstance(text := arguments.get(name), str) and len(text) > MAX_PROMPT_CHARACTERS:
            raise InputError(key, length=f"{len(text):,}", limit=f"{MAX_PROMPT_CHARACTERS:,}")
    for name, limit in {"max_new_tokens": MAX_NEW_TOKENS, "runs": MAX_SEEDS}.items():
        if arguments.get(name) is not None:
            validate_int(name, arguments[name], 1, limit)
    for name in ("presets", "values"):
        if isinstance(items := arguments.get(name), dict | list) and len(items) > MAX_GROUPS:
            raise InputError("too_many", name=name, given=len(items), limit=MAX_GROUPS)


def check_cost(cost: float, info: ModelInfo) -> None:
    if cost > MAX_REQUEST_GFLOP:
        values = {"cost": f"{cost:,.0f}", "limit": f"{MAX_REQUEST_GFLOP:,}"}
        context = info.size.block_size
        raise InputError("too_costly", **values, context=context, half=max(context // 2, 1))


def check_capacity(request_count: int, backlog: float, cost: float) -> None:
    if request_count >= MAX_REQUESTS or (cost > LIGHT_GFLOP and backlog + cost > MAX_BACKLOG_GFLOP):
        raise InputError("busy")
