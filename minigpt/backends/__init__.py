"""Ways to compute a model's next-token logits. To learn how a GPT works, you can skip all but
kv_cache.py.

There is no second model here. `EagerBackend` calls the model's own `forward` and is the reference.
selection.py picks a faster backend only after it has verified it against that reference.
"""

from collections.abc import Sequence
from typing import Protocol

from numpy.typing import NDArray as Array

from minigpt.errors import UnsupportedModelError


class Backend(Protocol):
    """Holds a batch of sequences. Logits are float32 and follow each row's last token."""

    def prefill(self, input_ids: Array) -> Array:
        """Replace the batch with these sequences: (B, T) -> (B, V)."""

    def decode(self, token_ids: Array) -> Array:
        """Append one token to each row: (B, 1) -> (B, V)."""

    def select_rows(self, indices: Sequence[int]) -> None:
        """Reorder, repeat or drop rows: the new row i is the old row `indices[i]`."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedModelError(reason)
