"""Checks that imported weights were trained in our GPT's architecture, and detects `n_head`.

Several architectures share the same weight shapes, so each is evaluated on the training text. The
one that the weights were trained in has the lowest loss. docs/training.md explains the constants.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from minigpt.errors import InputError, Message
from minigpt.models.architecture_variants import MIN_LOSS_GAIN, VARIANTS
from minigpt.models.checkpoint import build_model
from minigpt.settings import GPTConfig

EVALUATION_TOKENS, SCREENING_TOKENS = 8192, 1024  # per finalist, and per candidate when screening
HEAD_MARGIN = 0.03  # nats by which a head count must beat the others to be inferred
RMS_NORM_MARGIN = 0.001  # nats; small, because norms without biases already suggest RMSNorm
MAX_ID_SHIFT = 64  # the most characters that `verify_padding` assumes the text may lack
UNIGRAM_MARGIN = 0.2  # a model counts as trained at this many nats below the unigram loss
UNIFORM_MARGIN = 0.25  # nats by which an untrained model's loss may exceed ln(vocab_size)


class Candidate(NamedTuple):
    n_head: int
    variant: str | None  # None for our own architecture
    losses: Tensor  # per token
    copies_input: bool  # it mostly predicts its input token, as untrained tied weights do
    swap_pairs: list[tuple[int, int]]  # the token ids whose swap would lower the loss most

    @property
    def loss(self) -> float:
        return self.losses.mean().nan_to_num(math.inf).item()

    @property
    def min_gain(self) -> float:
        """The loss reduction that shows this candidate to be right and another one wrong."""
        return VARIANTS[self.variant].min_gain if self.variant else HEAD_MARGIN

    def outperforms(self, other: "Candidate", min_gain: float) -> bool:
        """Return whether the gain exceeds both `min_gain` nats and three standard errors."""
        gain = other.losses - self.losses
        return bool(gain.mean() > max(min_gain, 3 * gain.std().item() / math.sqrt(len(gain))))


def _find_swap_pairs(logits: Tensor, targets: Tensor) -> list[tuple[int, int]]:
    """Find up to 3 pairs of token ids where each is predicted when the target is the other."""
    frequent_ids = targets.bincount().argsort(descending=True)[:200]
    totals = (targets == frequent_ids[:, None]).float() @ logits.log_softmax(-1)[:, frequent_ids]
    gains = totals - totals.diag()[:, None]  # [a, b]: log-likelihood gain from relabeling b as a
    gains = (gains + gains.T).triu(1).flatten()
    best = [i for i in gains.argsort(descending=True)[:3].tolist() if gains[i] > 0]
    count = len(frequent_ids)
    return [(int(frequent_ids[i // count]), int(frequent_ids[i % count])) for i in best]


@torch.no_grad()
def _compute_logits(
    config: GPTConfig,
    weights: Mapping[str, Tensor],
    ids: Tensor,
    variant: str | None = None,
    max_tokens: int = EVALUATION_TOKENS,
) -> tuple[Tensor, Tensor]:
    """Return evenly spaced windows of `ids`, about `max_tokens` in all, and their logits (N, V)."""
    model = build_model(config, weights, "")
    if variant:
        VARIANTS[variant].edit(model)
    length = min(config.block_size, 128, len(ids) - 1)
    windows = ids.unfold(0, length + 1, length)
    windows = windows[:: math.ceil(len(windows) * length / max_tokens)].long()
    return windows, torch.cat([model(batch[:, :-1])[0] for batch in windows.split(8)]).flatten(0, 1)


def evaluate_candidate(
    config: GPTConfig,
    weights: Mapping[str, Tensor],
    ids: Tensor,
    variant: str | None = None,
    max_tokens: int = EVALUATION_TOKENS,
) -> Candidate:
    windows, logits = _compute_logits(config, weights, ids, variant, max_tokens)
    losses = F.cross_entropy(logits, targets := windows[:, 1:].flatten(), reduction="none")
    copies_input = (logits.argmax(-1) == windows[:, :-1].flatten()).float().mean().item() > 0.5
    swap_pairs = _find_swap_pairs(logits, targets)
    return Candidate(config.n_head, variant, losses, copies_input, swap_pairs)


def _rank_candidates(
    config: GPTConfig,
    weights: Mapping[str, Tensor],
    ids: Tensor,
    specs: Iterable[tuple[int, str | None]],
    max_tokens: int,
) -> list[Candidate]:
    """Evaluate each (n_head, variant), and sort by loss plus the gain that it must show."""
    candidates = (
        evaluate_candidate(replace(config, n_head=heads), weights, ids, variant, max_tokens)
        for heads, variant in specs
    )
    return sorted(candidates, key=lambda candidate: candidate.loss + candidate.min_gain)


def _screen_head_counts(config: GPTConfig, weights: Mapping[str, Tensor], ids: Tensor) -> list[int]:
    """Return the possible head counts, the best first."""
    C = config.d_model
    specs = [(heads, None) for heads in range(1, max(C // 4, 1) + 1) if C % heads == 0]
    return [c.n_head for c in _rank_candidates(config, weights, ids, specs, SCREENING_TOKENS)]


def _compute_trained_loss(ids: Tensor) -> float:
    """Return the loss below which a model counts as trained."""
    return torch.special.entr(ids.bincount() / len(ids)).sum().item() - UNIGRAM_MARGIN


def truncate_vocabulary(
    config: GPTConfig, weights: Mapping[str, Tensor], size: int
) -> tuple[GPTConfig, dict[str, Tensor]]:
    """Keep at most the first `size` rows of `tok_emb`."""
    embeddings = weights["tok_emb.weight"][:size]
    return replace(config, vocab_size=len(embeddings)), {**weights, "tok_emb.weight": embeddings}


def verify_padding(
    config: GPTConfig, weights: Mapping[str, Tensor], ids: Tensor, size: int
) -> bool | None:
    """Return whether the rows of `tok_emb` from `size` on are padding. None if it is undertrained.

    The alternative is that the text lacks some of the model's characters. Then the ids after each
    missing one are too low, and increasing them lowers the loss.
    """
    config, weights = truncate_vocabulary(config, weights, size + MAX_ID_SHIFT)
    config = replace(config, n_head=_screen_head_counts(config, weights, ids)[0])
    windows, logits = _compute_logits(config, weights, ids)
    targets = windows[:, 1:].flatten()
    if F.cross_entropy(logits[:, :size], targets) >= _compute_trained_loss(ids):
        return None
    # [a, b]: the mean logit of id b, with positions whose target is not id a counted as zero
    totals = torch.zeros(size, config.vocab_size).index_add(0, targets, logits) / len(targets)
    shifts = range(1, config.vocab_size - size + 1)
    gains = torch.stack([totals.diagonal(shift) - totals.diagonal() for shift in shifts])
    return bool(gains.flip(1).cumsum(1).max() <= MIN_LOSS_GAIN)  # over all suffixes of the ids


def check_layer_norm(
    config: GPTConfig, weights: Mapping[str, Tensor], ids: Tensor, is_declared: bool
) -> None:
    """Raise unless norms without biases are LayerNorms. RMSNorm has the same weights.

    Unless LayerNorm's loss is lower, both must predict alike, and the file must declare LayerNorm.
    """
    ours, other = (evaluate_candidate(config, weights, ids, name) for name in (None, "rms_norm"))
    gain = ours.loss - other.loss
    is_trained = min(ours.loss, other.loss) < _compute_trained_loss(ids)
    if is_trained and gain < -RMS_NORM_MARGIN:
        return
    divergence = (ours.losses - other.losses).var().item() / 2  # approximates the KL divergence
    predict_alike = gain <= RMS_NORM_MARGIN and not (is_trained and divergence > RMS_NORM_MARGIN)
    if not (predict_alike and is_declared):
        raise InputError("import_norm_unclear")


def _create_variant_error(ours: Candidate, other: Candidate) -> InputError:
    losses = {"loss": f"{ours.loss:.3f}", "better": f"{other.loss:.3f}"}
    description = Message(f"error.import_with.{other.variant}").translate()
    return InputError("import_architecture", variant=description, **losses)


def detect_head_count(
    config: GPTConfig,
    weights: Mapping[str, Tensor],
    ids: Tensor,
    n_head: int | None,
    get_label: Callable[[int], str],
) -> tuple[int, bool]:
    """Return `n_head`, and whether the model is trained enough for the text to confirm it.

    `ids` is the training text. Raises if another architecture, token order or head count fits it
    significantly better, or if `n_head` is None and no head count wins by `HEAD_MARGIN`.
    """
    rank_specs = partial(_rank_candidates, config, weights, ids)
    finalists = _screen_head_counts(config, weights, ids)[:2]
    ranked = rank_specs(product({*finalists, n_head or finalists[0]}, [None]), EVALUATION_TOKENS)
    selected = next(c for c in ranked if n_head in (None, c.n_head))
    screened = rank_specs(product([c.n_head for c in ranked], VARIANTS), SCREENING_TOKENS)[:2]
    variants = rank_specs([(c.n_head, c.variant) for c in screened], EVALUATION_TOKENS)
    best = min(ranked + variants, key=attrgetter("loss"))

    trained_loss = _compute_trained_loss(ids)
    for a, b in ranked[0].swap_pairs:
        swapped_ids = ids.where(ids != a, b).where(ids != b, a)
        swapped = evaluate_candidate(replace(config, n_head=ranked[0].n_head), weights, swapped_ids)
        if swapped.loss < min(trained_loss, best.loss) and swapped.outperforms(
            ranked[0], MIN_LOSS_GAIN
        ):
            raise InputError("import_order", a=get_label(a), b=get_label(b))

    is_trained = best.loss < trained_loss
    losses = {"loss": f"{selected.loss:.3f}", "better": f"{ranked[0].loss:.3f}"}
    for variant in variants if is_trained else ():
        # It must beat our architecture at every head count, so that the cause is not `n_head`.
        if all(variant.outperforms(c, variant.min_gain) for c in (ranked[0], selected)):
            raise _create_variant_error(selected, variant)
    if is_trained and ranked[0].outperforms(selected, HEAD_MARGIN):
        raise InputError("import_heads_wrong", given=n_head, found=ranked[0].n_head, **losses)
    uniform_loss = math.log(config.vocab_size)
    if selected.loss > uniform_loss + UNIFORM_MARGIN and not selected.copies_input:
        raise InputError("import_guessing", loss=losses["loss"], guessing=f"{uniform_loss:.2f}")
    has_margin = all(selected.outperforms(other, HEAD_MARGIN) for other in ranked[1:])
    if n_head is None and not (is_trained and has_margin):
        raise InputError("import_needs_heads")
    return selected.n_head, is_trained
