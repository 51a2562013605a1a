"""`LanguageModel`, and its metadata: all except the weights. This module does not import torch."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from minigpt.errors import InputError, validate_int
from minigpt.settings import GPTConfig
from minigpt.text.corpus import split_train_validation
from minigpt.text.english import EnglishDictionary
from minigpt.text.metrics import (
    REFERENCE_WINDOW_LENGTH,
    ReferenceMetrics,
    WordList,
    list_words,
    measure_reference,
)
from minigpt.text.reference import ReferenceTable, interpolate_reference, measure_reference_table
from minigpt.tokenizer import Tokenizer

if TYPE_CHECKING:
    from minigpt.backends.adapter import Model


class CurvePoint(NamedTuple):
    step: int
    train_loss: float | None  # the mean since the previous point; None at step 0
    val_loss: float


@dataclass(frozen=True)
class ModelSize:
    """The dimensions that determine the compute and memory cost of generation."""

    vocab_size: int
    block_size: int
    body_parameters: int  # multiplied with every token
    head_parameters: int  # multiplied with the last token only, to get the logits
    cache_bytes_per_token: int  # 0 if the model runs without a KV cache

    @classmethod
    def from_config(cls, c: GPTConfig) -> "ModelSize":
        body, cache_bytes = 12 * c.n_layer * c.d_model**2, 2 * 4 * c.n_layer * c.d_model
        return cls(c.vocab_size, c.block_size, body, c.d_model * c.vocab_size, cache_bytes)

    def estimate_gflop(self, prompt_length: int, new_tokens: int, batch_size: int) -> float:
        """Estimate the GFLOP of generating `new_tokens` for `batch_size` copies of one prompt.

        With a KV cache, a generation step processes one token until the context window is full,
        and `block_size` tokens after that. Without one, every step processes the whole window.
        """
        body, head = self.body_parameters, self.head_parameters
        prefill_tokens = min(prompt_length, self.block_size)
        growing_steps = min(new_tokens, self.block_size - prefill_tokens + 1)
        sliding_tokens = (new_tokens - growing_steps) * self.block_size
        if self.cache_bytes_per_token:
            total_tokens = prefill_tokens + batch_size * (growing_steps + sliding_tokens)
            return 2 * (total_tokens * body + batch_size * new_tokens * head) / 1e9
        growing_tokens = growing_steps * (2 * max(prefill_tokens, 1) + growing_steps - 1) // 2
        return 2 * batch_size * (growing_tokens + sliding_tokens) * (body + head) / 1e9

    def estimate_cache_bytes(self, sequence_length: int, batch_size: int) -> int:
        return self.cache_bytes_per_token * min(sequence_length, self.block_size) * batch_size

    @property
    def default_max_new_tokens(self) -> int:
        """Lower for large models: a GPT-2 token costs 100 times ours and holds 4 characters."""
        return 200 if self.estimate_gflop(0, 200, 1) < 30 else 50

    def resolve_max_new_tokens(self, requested: object) -> int:
        if requested is None:
            return self.default_max_new_tokens
        return validate_int("max_new_tokens", requested, 1)


@dataclass(frozen=True, repr=False)
class ModelInfo:
    name: str
    size: ModelSize
    tokenizer: Tokenizer
    words: tuple[str, ...] = ()  # the word list for the broken-words metric, most frequent first
    reference: ReferenceMetrics = field(default_factory=ReferenceMetrics)
    curve: tuple[CurvePoint, ...] = ()
    training: dict[str, Any] = field(default_factory=dict)
    source: str | None = None  # the argument that makes `load` return this model
    # Token ids of real text. A wrapped model's weights can change, so surprise is computed on use.
    validation_windows: tuple[tuple[int, ...], ...] = ()
    reference_by_length: ReferenceTable = field(default_factory=dict)
    uses_dictionary: bool = False  # `words` is an English dictionary, not the training text's

    @cached_property
    def word_list(self) -> WordList:
        return EnglishDictionary(self.words) if self.uses_dictionary else WordList(self.words)

    def get_reference(self, length: int) -> ReferenceMetrics:
        """The metrics of `length` characters of real text. Surprise is the same at any length."""
        metrics = interpolate_reference(self.reference_by_length, validate_int("length", length, 0))
        return replace(metrics, surprise=self.reference.surprise)


def create_model_info(name: str, size: ModelSize, tokenizer: Tokenizer, text: str) -> ModelInfo:
    """Take the word list from the training split, and the reference metrics from the other."""
    train_text, val_text = split_train_validation(text)
    words = list_words(train_text)
    word_list = WordList(words)
    table = measure_reference_table(val_text, word_list)
    reference = table.get(REFERENCE_WINDOW_LENGTH) or measure_reference(val_text, word_list)
    return ModelInfo(name, size, tokenizer, words, reference, reference_by_length=table)


@dataclass(frozen=True, repr=False)
class LanguageModel:
    """A model with its tokenizer and metadata: the return type of `load` and `wrap`."""

    model: "Model"
    info: ModelInfo

    @property
    def tokenizer(self) -> Tokenizer:
        return self.info.tokenizer

    def __repr__(self) -> str:
        size = self.info.size
        return f"<{self.info.name}: vocab_size={size.vocab_size}, block_size={size.block_size}>"


def validate_language_model(lm: object) -> LanguageModel:
    if not isinstance(lm, LanguageModel):
        raise InputError("not_wrapped", kind=type(lm).__name__)
    return lm
