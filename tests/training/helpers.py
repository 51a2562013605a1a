"""Helpers shared by the training tests."""

from dataclasses import replace

from minigpt import load
from minigpt.training.config import TRAINING_PRESETS

TINY_CONFIG = replace(
    TRAINING_PRESETS["quick"], n_layer=1, d_model=24, block_size=96, steps=40, batch_tokens=512
)


def train_to_end(trainer):
    list(trainer.run())
    trainer.save()
    return load(trainer.output_path)
