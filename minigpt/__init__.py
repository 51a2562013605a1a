"""A small GPT, written from scratch, for seeing how sampling changes what it writes."""

# ruff: noqa: F401 (the imports below are for type checkers and editors)

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minigpt.experiments.ablation import ablate
    from minigpt.experiments.api import compare, score, sweep
    from minigpt.generation import generate
    from minigpt.model import GPT
    from minigpt.models.loading import load
    from minigpt.models.wrapping import wrap
    from minigpt.sampling import next_token_probs
    from minigpt.text.metrics import rate_repetition
    from minigpt.ui import serve

__version__ = "0.8.0"

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries both directories inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "assets").is_dir() else _PACKAGE.parent
ASSETS = _ROOT / "assets"
CHECKPOINTS = _ROOT / "checkpoints"

_MODULES = {
    "GPT": "model",
    "ablate": "experiments.ablation",
    "compare": "experiments.api",
    "generate": "generation",
    "load": "models.loading",
    "next_token_probs": "sampling",
    "rate_repetition": "text.metrics",
    "score": "experiments.api",
    "serve": "ui",
    "sweep": "experiments.api",
    "wrap": "models.wrapping",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    """Import on first use: torch takes a second, and neither `--help` nor the page needs it."""
    if name not in _MODULES:
        raise AttributeError(f"module 'minigpt' has no attribute {name!r}")
    return getattr(import_module(f"minigpt.{_MODULES[name]}"), name)
