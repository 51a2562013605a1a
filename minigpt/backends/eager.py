"""Backends without a KV cache: every step runs `forward` on each row's whole context window."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray as Array
from torch import Tensor

from minigpt import module_utils
from minigpt.backends.adapter import ModelAdapter
from minigpt.backends.randomness import call_reproducibly

_TOKENS_PER_PASS = 1024  # bounds the activation memory, whatever the batch size


def map_in_chunks(forward: Callable[[Array], Array], input_ids: Array) -> Array:
    """`forward(input_ids)`, a few rows at a time."""
    row_count = max(1, _TOKENS_PER_PASS // input_ids.shape[1])
    chunks = np.split(input_ids, range(row_count, len(input_ids), row_count))
    return np.concatenate([forward(chunk) for chunk in chunks])


class EagerBackend:
    """The reference. It runs any module that has a `block_size`."""

    name = "eager"

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, module_utils.get_device(model)

    def prefill(self, input_ids: Array) -> Array:
        self.input_ids = input_ids
        return self.forward(input_ids[:, -self.model.block_size :])

    def decode(self, token_ids: Array) -> Array:
        return self.prefill(np.concatenate([self.input_ids, token_ids], axis=1))

    def select_rows(self, indices: Sequence[int]) -> None:
        self.input_ids = self.input_ids[list(indices)]

    def forward(self, input_ids: Array) -> Array:
        """One row at a time, so that no row can depend on the others in its batch."""
        with module_utils.evaluation_mode(self.model):
            logits = []
            for row in torch.tensor(input_ids, device=self.device):
                output = call_reproducibly(self.model, row, partial(self.forward_row, row))
                logits.append(output.to("cpu", torch.float32, copy=True))
        return torch.stack(logits).numpy()

    def forward_row(self, row: Tensor) -> Tensor:
        return module_utils.extract_logits(self.model(row[None]))[0, -1]  # (T,) -> (V,)


class VmapBackend(EagerBackend):
    """All rows in one call. Under `vmap`, `forward` still sees a single row.

    `vmap` fails if `forward` reads a value, draws a random number or stores something.
    """

    name = "vmap"

    def __init__(self, model: ModelAdapter, on_error: Literal["raise", "loop"]) -> None:
        """With "loop", a failure on some later input switches to one row at a time."""
        super().__init__(model)
        # `vmap` loops over the rows for a few operations, which is no slower than eager. For a
        # quantized one, its warning would bypass Python's filters and be printed at every call.
        torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
        self.fingerprint = model.list_forward_methods()
        self._on_error, self._has_failed = on_error, False

    def forward(self, input_ids: Array) -> Array:
        if len(input_ids) > 1 and not self._has_failed:
            try:
                return map_in_chunks(self._forward_vectorized, input_ids)
            except Exception:
                if self._on_error == "raise":
                    raise
                self._has_failed = True
        return super().forward(input_ids)

    def _forward_vectorized(self, input_ids: Array) -> Array:
        with module_utils.forbid_side_effects(self.model):
            logits = torch.vmap(self.forward_row)(torch.tensor(input_ids, device=self.device))
        return logits.to("cpu", torch.float32, copy=True).numpy()
