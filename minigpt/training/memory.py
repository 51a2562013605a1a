"""Estimates a training run's memory. The coefficients come from peaks measured on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from minigpt.errors import InputError
from minigpt.models.memory import format_gigabytes, get_total_memory
from minigpt.training.config import TrainingConfig
from minigpt.training.optimizer import uses_math_attention


def estimate_memory(
    config: TrainingConfig, vocab_size: int, device: torch.device
) -> tuple[int, int]:
    """Return the device bytes of a training step, and the additional RAM bytes of a save."""
    L, C, T = config.n_layer, config.d_model, config.block_size
    parameter_count = L * (12 * C + 13) * C + (vocab_size + T + 2) * C
    token_count = max(config.batch_tokens, T)
    step_bytes = 16 * parameter_count  # weights, gradients and momenta
    step_bytes += token_count * (64 * L * C + 14 * vocab_size)  # activations
    if uses_math_attention(device):
        step_bytes += token_count * T * config.n_head * (2 * L + 4)
    return step_bytes, 32 * parameter_count + 200_000 * L  # best and latest weights; Python objects


def check_memory(config: TrainingConfig, vocab_size: int, device: torch.device) -> None:
    step_bytes, save_bytes = estimate_memory(config, vocab_size, device)
    requirements = [("RAM", step_bytes + save_bytes, ram_bytes := get_total_memory())]
    if device.type == "cuda":
        vram_bytes = torch.cuda.mem_get_info()[1]
        requirements = [("VRAM", step_bytes, vram_bytes), ("RAM", save_bytes, ram_bytes)]
    for memory_type, needed, total in requirements:
        if needed > total:
            sizes = {"needed": format_gigabytes(needed), "memory": format_gigabytes(total)}
            raise InputError("train_too_large", memory_type=memory_type, **sizes)


@contextmanager
def convert_memory_errors() -> Iterator[None]:
    """Report a failed allocation: `check_memory` ignores what other processes are using."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "memory" in str(error):  # CPU: a plain RuntimeError
            raise InputError("train_out_of_memory") from None
        raise
