"""Ablation study: train variants that each lack one component, and compare their losses."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from minigpt.backends.onnx import disable_onnx
from minigpt.errors import InputError, format_value, validate_int
from minigpt.experiments import tables
from minigpt.experiments.variants import VARIANTS
from minigpt.generation import generate
from minigpt.settings import create_seeds
from minigpt.text import corpus
from minigpt.tokenizer import CharTokenizer
from minigpt.training.config import TRAINING_PRESETS, TrainingConfig
from minigpt.training.evaluation import compute_validation_loss
from minigpt.training.memory import check_memory
from minigpt.training.optimizer import Optimizer, choose_device
from minigpt.training.trainer import create_model, run_training_step, split_ids

_BASE_CONFIG = replace(TRAINING_PRESETS["quick"], steps=400)
_EVAL_COUNT = 10  # points on a loss curve, after the one at training step 0
_EVAL_TOKENS = 2**15  # from the validation split, the same tokens at every point


class Ablation:
    """Variants share their initial weights and batches, so only the ablated component differs."""

    def __init__(
        self,
        text: str,
        depths: Sequence[int],
        seed: int,
        runs: int,
        steps: int | None,
        device: str | None,
    ) -> None:
        steps = _BASE_CONFIG.choose_step_count(len(text)) if steps is None else steps
        seeds = create_seeds(seed, validate_int("runs", runs, 1, 1000))
        self.configs = [
            replace(_BASE_CONFIG, n_layer=depth, seed=run_seed, steps=steps)
            for depth in dict.fromkeys(depths)
            for run_seed in seeds
        ]
        self.tokenizer, self.device = CharTokenizer.from_text(text), choose_device(device)
        for config in self.configs:
            check_memory(config, self.tokenizer.vocab_size, self.device)
        self.train_ids, self.val_ids = split_ids(text, self.tokenizer, _BASE_CONFIG)
        self.records: list[dict[str, Any]] = []

    def _train_variant(self, config: TrainingConfig, variant: str) -> Iterator[None]:
        """Yield after each training step. If it diverges, record val_loss=None and no text."""
        model = create_model(config, self.tokenizer.vocab_size)
        VARIANTS[variant](model)
        optimizer = Optimizer(model.to(self.device), config)
        eval_steps = {config.steps * i // _EVAL_COUNT for i in range(_EVAL_COUNT + 1)}
        curve: list[tuple[int, float | None]] = []
        for step in range(config.steps + 1):
            if step in eval_steps:
                loss = compute_validation_loss(model, self.val_ids, max_tokens=_EVAL_TOKENS)
                curve.append((step, round(loss, 4) if math.isfinite(loss) else None))
            if step < config.steps:
                run_training_step(optimizer, self.train_ids, step)
                yield

        disable_onnx(model)
        start, text = torch.tensor([[self.tokenizer.start_id]]), ""
        if curve[-1][1] is not None:
            text = self.tokenizer.decode(generate(model, start, 200, 0.8, seed=0)[0, 1:])
        record = {"variant": variant, "n_layer": config.n_layer, "seed": config.seed}
        record |= {"parameters": sum(p.numel() for p in model.parameters())}
        self.records.append(record | {"val_loss": curve[-1][1], "text": text, "curve": curve})

    def run(self) -> Iterator[float]:
        """Train every variant, yielding the completed fraction of the work."""
        completed, total = 0, len(VARIANTS) * sum(c.steps * c.n_layer for c in self.configs)
        for config in self.configs:
            for variant in VARIANTS:
                for _ in self._train_variant(config, variant):
                    completed += config.n_layer
                    yield completed / total


def ablate(
    text: str,
    n_layer: int | Sequence[int] = 2,
    seed: int = 0,
    runs: int = 1,
    steps: int | None = None,
    device: str | None = None,
) -> pd.DataFrame:
    """Train GPT variants on `text`. Return a row per variant, depth and seed."""
    if not isinstance(text, str) or len(text) < corpus.MIN_CHARACTERS:
        minimum = f"{corpus.MIN_CHARACTERS:,}"
        raise InputError("ablate_text", value=format_value(text), minimum=minimum)
    depths = list(n_layer) if isinstance(n_layer, Sequence) and n_layer else [n_layer]
    depths = [validate_int("n_layer", depth, 1) for depth in depths]
    ablation = Ablation(corpus.normalize_text(text), depths, seed, runs, steps, device)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        for _ in ablation.run():
            pass
    return tables.TextDataFrame(tables.create_table(ablation.records))
