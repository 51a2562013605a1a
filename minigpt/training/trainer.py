"""The training step, which `ablate` shares, and the loop that validates, saves and resumes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from minigpt.backends.adapter import Model
from minigpt.errors import InputError, Message
from minigpt.model import GPT
from minigpt.models import checkpoint
from minigpt.models.info import CurvePoint, ModelInfo, ModelSize, create_model_info
from minigpt.models.output_files import get_unfinished_path, rename_with_suffix
from minigpt.text import corpus
from minigpt.tokenizer import CharTokenizer, escape_invisible
from minigpt.training.config import TrainingConfig
from minigpt.training.evaluation import compute_validation_loss
from minigpt.training.memory import check_memory
from minigpt.training.optimizer import Optimizer, choose_device


def split_ids(text: str, tokenizer: CharTokenizer, config: TrainingConfig) -> tuple[Tensor, Tensor]:
    """Return the token ids of the training split and of the validation split."""
    splits = corpus.split_train_validation(text)
    train_ids, val_ids = (torch.from_numpy(tokenizer.encode_array(split)) for split in splits)
    if len(train_ids) <= config.block_size:
        minimum = math.ceil((config.block_size + 1) / 0.9)
        raise InputError("text_context", length=len(text), minimum=minimum)
    return train_ids, val_ids


def create_sinusoids(T: int, d_model: int) -> Tensor:
    """Return (T, d_model) encodings. Nearby positions start out similar, which speeds learning."""
    angles = torch.arange(T)[:, None] * 10_000 ** -(torch.arange(0, d_model, 2) / d_model)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :d_model]


def create_model(config: TrainingConfig, vocab_size: int) -> GPT:
    torch.manual_seed(config.seed)
    model = GPT(**asdict(config.create_model_config(vocab_size)), dropout=config.dropout)
    positions = create_sinusoids(config.block_size, config.d_model)
    model.pos_emb.weight.data.copy_(config.position_scale * positions)
    return model


def run_training_step(optimizer: Optimizer, ids: Tensor, step: int) -> float:
    """Train on one batch of random windows of `ids`, and return its loss."""
    config, device = optimizer.config, optimizer.model.tok_emb.weight.device
    # Seed each step, so that a resumed run gets the batches and dropout of an uninterrupted one.
    torch.manual_seed((config.seed * 1_000_003 + step + 1) % 2**32)
    T = config.get_window_length(step)
    B = max(1, config.batch_tokens // T)
    starts = torch.randint(len(ids) - T, (B, 1))
    windows = ids[starts + torch.arange(T + 1)].long().to(device)  # (B, T + 1)
    return optimizer.step(step, windows[:, :-1], windows[:, 1:])  # the targets are shifted by one


class Trainer:
    """A training run. Create it with `start` or `resume`, iterate over `run`, then `save`.

    If `output_path` exists, it is replaced at the end; until then, saves go to `checkpoint_path`.
    """

    def __init__(
        self,
        text: str,
        output_path: Path,
        checkpoint_path: Path,
        config: TrainingConfig,
        info: ModelInfo,
        device_name: str | None,
    ) -> None:
        assert isinstance(info.tokenizer, CharTokenizer)
        self.text, self.output_path, self.checkpoint_path = text, output_path, checkpoint_path
        self.config, self.info, self.device = config, info, choose_device(device_name)
        check_memory(config, info.size.vocab_size, self.device)
        self.text_sha256 = corpus.compute_sha256(text)
        self.train_ids, self.val_ids = split_ids(text, info.tokenizer, config)
        self.model = create_model(config, info.size.vocab_size).to(self.device)
        self.optimizer = Optimizer(self.model, config)
        self.curve = list(info.curve)
        self.step = self.curve[-1].step if self.curve else 0
        self.best_weights = checkpoint.copy_weights(self.model)
        self.best_step, self._best_loss = self.step, math.inf
        self._losses: list[float] = []
        self.notices: list[Message] = []

    @classmethod
    def start(
        cls, text: str, output_path: Path, config: TrainingConfig, device_name: str | None = None
    ) -> "Trainer":
        tokenizer = CharTokenizer.from_text(text)
        size = ModelSize.from_config(config.create_model_config(tokenizer.vocab_size))
        info = create_model_info(str(output_path), size, tokenizer, text)
        unfinished_path = get_unfinished_path(output_path)
        checkpoint_path = unfinished_path if output_path.exists() else output_path
        trainer = cls(text, output_path, checkpoint_path, config, info, device_name)
        trainer._validate()
        if unfinished_path.exists():  # keep it: --force may have been a mistake for --resume
            backup_path = rename_with_suffix(unfinished_path)
            trainer.notices.append(Message("notice.moved", {"path": backup_path}))
        return trainer

    @classmethod
    def resume(
        cls,
        text_file: Path,
        output_path: Path,
        overrides: Mapping[str, float],
        device_name: str | None = None,
        encoding: str | None = None,
    ) -> "Trainer":
        """Resume the run saved for `output_path`. Only `steps` may differ from its saved config."""
        if not (path := get_unfinished_path(output_path)).exists():
            path = output_path
        if not path.exists():
            raise InputError("resume_missing", path=path)
        saved, resume_state = checkpoint.load_checkpoint(path)
        metadata = saved.info.training
        if "recipe" not in metadata:
            raise InputError("resume_imported", path=path)
        match = corpus.read_matching_text(text_file, metadata["text_sha256"], encoding)
        if match is None:
            raise InputError("resume_text", path=path)
        (text, used_encoding), saved_config = match, metadata["recipe"]
        for name, value in overrides.items():
            if name != "steps" and value != saved_config[name]:
                raise InputError("resume_setting", name=name, saved=saved_config[name], value=value)
        config = TrainingConfig(**{**saved_config, **overrides})
        # Not the saved word list: an older version's can reproduce the training text.
        info = create_model_info(saved.info.name, saved.info.size, saved.tokenizer, text)
        info = replace(info, curve=saved.info.curve)
        trainer = cls(text, output_path, path, config, info, device_name)
        if trainer.is_finished:
            raise InputError("resume_finished", path=path, steps=trainer.step)
        trainer.best_weights = checkpoint.copy_weights(saved.model)
        trainer.best_step = metadata["best_step"]
        # Recompute the loss, because the validation sample depends on `config.steps`.
        trainer._best_loss = trainer._estimate_loss(saved.model.to(trainer.device))
        # A finished run stores only its best weights, and resumes from those.
        weights = {k: resume_state.get(f"model.{k}", w) for k, w in trainer.best_weights.items()}
        trainer.model.load_state_dict(weights, strict=False)  # not strict: lm_head is tied
        trainer.optimizer.load_state_dict(resume_state)
        if encoding is None and not used_encoding.startswith("utf"):
            non_ascii = "".join(c for c in saved.tokenizer.characters or "" if not c.isascii())
            values = {"encoding": used_encoding, "characters": escape_invisible(non_ascii[:12])}
            trainer.notices.append(Message("notice.resumed_as", values))
        return trainer

    @property
    def is_finished(self) -> bool:
        return self.step >= self.config.steps

    def _estimate_loss(self, model: Model) -> float:
        """Use a sample of the validation split: enough to rank weights, and cheap in short runs."""
        max_tokens = max(8192, 8 * self.config.steps)
        return compute_validation_loss(model, self.val_ids, max_tokens=max_tokens)

    def _validate(self) -> None:
        loss = self._estimate_loss(self.model)
        train_loss = fmean(self._losses) if self._losses else None
        self.curve.append(CurvePoint(self.step, train_loss, loss))
        self._losses = []
        if loss < self._best_loss:
            self.best_step, self._best_loss = self.step, loss
            self.best_weights = checkpoint.copy_weights(self.model)

    def run(self) -> Iterator[float]:
        """Run the remaining training steps and yield each loss. It is safe to stop at any yield."""
        # A short text is overfitted within a few epochs, so validate about once per epoch.
        steps_per_epoch = len(self.train_ids) // self.config.batch_tokens
        interval = max(5, min(max(50, self.config.steps // 40), steps_per_epoch))
        while not self.is_finished:
            loss = run_training_step(self.optimizer, self.train_ids, self.step)
            if not math.isfinite(loss):
                raise InputError("diverged", loss=loss, step=self.step)
            self._losses.append(loss)
            self.step += 1
            if self.step % interval == 0 and not self.is_finished:
                self.save()
            yield loss

    def save(self) -> None:
        """Validate, then save the best weights and, if unfinished, the resume state."""
        if self._losses:
            self._validate()
        training = {
            "recipe": asdict(self.config),
            "text_sha256": self.text_sha256,
            "device": self.device.type,
            "best_step": self.best_step,
        }
        state = {}
        if not self.is_finished:
            weights = checkpoint.copy_weights(self.model)
            state = {f"model.{k}": w for k, w in weights.items()} | self.optimizer.state_dict()
        info = replace(self.info, curve=tuple(self.curve), training=training)
        path, other = self.checkpoint_path, self.output_path  # a new `path` gets `other`'s mode
        if self.is_finished:
            path, other = other, path
        checkpoint.save_checkpoint(path, self.model.config, self.best_weights, info, state, other)
        if path != self.checkpoint_path:
            self.checkpoint_path.unlink(missing_ok=True)
