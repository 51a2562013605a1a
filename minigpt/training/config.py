"""Training hyperparameters and the two training presets."""

import math
from dataclasses import dataclass

from minigpt.errors import validate_float, validate_int
from minigpt.settings import GPTConfig

SHORT_WINDOW_LENGTH = 64


@dataclass(frozen=True)
class TrainingConfig:
    """Checkpoints store these fields by name, under `training.recipe`."""

    n_layer: int
    n_head: int
    d_model: int
    block_size: int
    steps: int
    batch_tokens: int  # tokens per training step, for any window length
    muon_rate: float  # learning rate of the blocks' matrices
    adam_rate: float  # learning rate of everything else
    weight_decay: float
    dropout: float
    position_scale: float  # amplitude of the sinusoids that initialize the position embedding
    seed: int = 0

    def __post_init__(self) -> None:
        self.create_model_config(vocab_size=1)
        validate_int("steps", self.steps, 1, 10**15)
        validate_int("batch_tokens", self.batch_tokens, 1)
        validate_int("seed", self.seed, 0, 2**32 - 1)
        validate_float("dropout", self.dropout, 0, 0.9)

    def create_model_config(self, vocab_size: int) -> GPTConfig:
        return GPTConfig(vocab_size, self.block_size, self.d_model, self.n_head, self.n_layer)

    def get_lr_factor(self, step: int) -> float:
        """The schedule: linear warmup, constant, then linear decay to zero over the last 70%."""
        warmup_steps = min(50, self.steps / 20)
        return min(1.0, (step + 1) / warmup_steps, (1 - step / self.steps) / 0.7)

    def get_window_length(self, step: int) -> int:
        """Short windows are cheaper and teach spelling faster; long ones train distant positions.

        They alternate, because a model that sees long windows only at the end does not recover.
        """
        is_long = step % 4 == 0 or step >= 0.88 * self.steps
        return self.block_size if is_long else min(SHORT_WINDOW_LENGTH, self.block_size)

    def choose_step_count(self, text_length: int) -> int:
        """Limit a short text to 64 epochs, after which the model only overfits."""
        return min(self.steps, max(100, math.ceil(64 * text_length / self.batch_tokens)))


TRAINING_PRESETS = {
    "quick": TrainingConfig(
        n_layer=2, n_head=3, d_model=96, block_size=256, steps=550, batch_tokens=2048,
        muon_rate=0.024, adam_rate=0.01, weight_decay=0.03, dropout=0.0, position_scale=0.2,
    ),
    "shipped": TrainingConfig(
        n_layer=4, n_head=4, d_model=128, block_size=512, steps=14000, batch_tokens=4096,
        muon_rate=0.008, adam_rate=0.003, weight_decay=0.1, dropout=0.05, position_scale=0.3,
    ),
}  # fmt: skip
