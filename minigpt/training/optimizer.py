"""The optimizer, mixed precision and device selection."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from minigpt.errors import validate_choice
from minigpt.model import GPT
from minigpt.module_utils import FunctionOverrideMode
from minigpt.training.config import TrainingConfig


def choose_device(name: str | None) -> torch.device:
    accelerators = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    choices = [*(device for device, is_available in accelerators.items() if is_available), "cpu"]
    return torch.device(choices[0] if name is None else validate_choice("device", name, choices))


def has_bfloat16(device: torch.device) -> bool:
    """Return whether bfloat16 is supported natively. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def uses_math_attention(device: torch.device) -> bool:
    """Return whether attention is unfused, and so materializes each head's (T, T) scores."""
    return device.type == "cpu" and has_bfloat16(device)


@contextmanager
def use_mixed_precision(device: torch.device) -> Iterator[None]:
    """Run matrix multiplications in bfloat16 where that is faster. The weights stay float32."""
    with ExitStack() as stack:
        if has_bfloat16(device):
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
        if uses_math_attention(device):
            # At our head sizes, unfused bfloat16 attention is faster than the CPU's fused kernel.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            # The flag is in `torch.backends.cuda`, but it also applies to the CPU.
            was_allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
            stack.callback(torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp, was_allowed)
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        yield


class Optimizer:
    """Muon for the blocks' matrices; AdamW for embeddings, biases and LayerNorms."""

    def __init__(self, model: GPT, config: TrainingConfig) -> None:
        self.model, self.config = model, config
        matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
        embeddings = [model.tok_emb.weight, model.pos_emb.weight]
        vectors = [p for p in model.parameters() if p.ndim == 1]
        decay = config.weight_decay
        groups: list[dict] = [{"params": embeddings}, {"params": vectors, "weight_decay": 0.0}]
        self.optimizers = {
            "muon": torch.optim.Muon(matrices, config.muon_rate, decay, momentum=0.9),
            "adam": torch.optim.AdamW(
                groups, config.adam_rate, betas=(0.9, 0.99), weight_decay=decay, fused=True
            ),
        }

    def step(self, step: int, inputs: Tensor, targets: Tensor) -> float:
        """Update the weights on one batch, and return its loss."""
        with use_mixed_precision(inputs.device):
            _, loss = self.model(inputs, targets)
        loss.backward()
        # torch's Muon casts to bfloat16, which most laptops emulate ten times slower.
        overrides = {} if has_bfloat16(inputs.device) else {Tensor.bfloat16: Tensor.clone}
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * self.config.get_lr_factor(step)
            with FunctionOverrideMode(overrides):
                optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    def state_dict(self) -> dict[str, Tensor]:
        """Return both optimizers' state as a flat dict of tensors, which safetensors can store."""
        return {
            f"{name}.{index}.{key}": tensor
            for name, optimizer in self.optimizers.items()
            for index, state in optimizer.state_dict()["state"].items()
            for key, tensor in state.items()
        }

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        for name, optimizer in self.optimizers.items():
            state_dict = optimizer.state_dict()
            for flat_key, tensor in tensors.items():
                if flat_key.startswith(f"{name}."):
                    _, index, key = flat_key.split(".")
                    state_dict["state"].setdefault(int(index), {})[key] = tensor
            optimizer.load_state_dict(state_dict)
