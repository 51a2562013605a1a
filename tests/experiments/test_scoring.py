"""Surprise and `score`, against a reference loop and transformers."""

import math
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from minigpt import compare, load, score, sweep, wrap
from minigpt.backends import prefix_logits
from minigpt.experiments.scoring import compute_reference_surprise, score_tokens
from minigpt.models.info import LanguageModel
from minigpt.settings import SamplingParams
from minigpt.tokenizer import CharTokenizer
from tests.support.custom_models import create_word_tokenizer
from tests.support.processes import ROOT
from tests.support.references import compute_reference_probs, convert_to_transformers


@torch.no_grad()
def compute_reference_scores(model, ids, start=1, **knobs):
    """For each token: its probability, its rank, and whether it survives the filters."""
    scores = []
    for end in range(start, len(ids)):
        logits = model(torch.tensor([ids[:end][-model.block_size :]]))[0][0, -1]
        token = ids[end]
        survives = (
            compute_reference_probs(logits, ids[:end], prompt_length=start, **knobs)[token] > 0
        )
        scores.append(
            (logits.softmax(-1)[token].item(), int((logits > logits[token]).sum()) + 1, survives)
        )
    return scores


def compute_expected_surprise(lm, prompt, text):
    scores = compute_reference_scores(lm.model, lm.tokenizer.encode(prompt + text), len(prompt))
    return -sum(math.log2(p) for p, _, _ in scores) / len(scores)


def test_score_matches_transformers(shakespeare):
    text = "To be, or not to be:\nthat is the question."
    ids, table = torch.tensor([shakespeare.tokenizer.encode(text)]), score(shakespeare, text)
    assert list(table.columns) == ["token", "probability", "rank", "surprise"]
    assert "".join(table.token) == text[1:]
    loss = convert_to_transformers(shakespeare.model)(ids, labels=ids).loss.item()
    assert table.surprise.mean() == pytest.approx(loss / math.log(2), abs=1e-4)
    assert list(table.probability) == pytest.approx(list(2**-table.surprise))


@given(
    st.lists(st.integers(0, 22), min_size=2, max_size=40),
    st.integers(1, 39),
    st.sampled_from([{}, {"top_k": 4}, {"top_p": 0.7, "presence_penalty": 1.0}, {"greedy": True}]),
)
def test_score_tokens_matches_reference_for_any_split(tiny_model, shakespeare, ids, start, knobs):
    """block_size is 16, so the window slides in many examples."""
    start, lm = min(start, len(ids) - 1), LanguageModel(tiny_model, shakespeare.info)
    scores = list(score_tokens(lm, ids[:start], ids[start:], SamplingParams(**knobs)))
    probs, ranks, survives = zip(
        *compute_reference_scores(tiny_model, ids, start, **knobs), strict=True
    )
    assert [2**-token_score.surprise for token_score in scores] == pytest.approx(probs, rel=1e-3)
    assert [(token_score.rank, token_score.cut_by is None) for token_score in scores] == [
        *zip(ranks, survives, strict=True)
    ]


@given(st.lists(st.integers(0, 22), min_size=2, max_size=60), st.integers(1, 59), st.integers(2, 8))
def test_score_tokens_with_stride_conditions_on_window_start(
    tiny_model, shakespeare, ids, start, stride
):
    start, lm = min(start, len(ids) - 1), LanguageModel(tiny_model, shakespeare.info)
    scores = score_tokens(lm, ids[:start], ids[start:], SamplingParams(), stride)
    first = max(start, 17)
    for index, token_score in zip(range(start, len(ids)), scores, strict=True):
        end = 17 if index < 17 else min(index - (index - first) % stride + stride, len(ids))
        window = ids[end - 17 : index + 1]
        assert len(window) > min(index, 16 - stride)
        assert 2**-token_score.surprise == pytest.approx(
            compute_reference_scores(tiny_model, window, len(window) - 1)[0][0], rel=1e-3
        )


def test_cut_by_names_first_stage_that_cuts_token(shakespeare):
    table = score(shakespeare, "d zq", "I love the worl", top_k=10, top_p=0.5)
    assert table.cut_by.isna()[0] and table["rank"][2] > 10 and table.cut_by[2] == "top_k"
    assert "top_p" in set(score(shakespeare, "tyrant", "I love the ", top_k=20, top_p=0.3).cut_by)


@pytest.mark.parametrize(("model", "prompt"), [("shakespeare", "My lord"), ("korean", "그날 밤")])
def test_surprise_column_ignores_knobs(request, model, prompt):
    lm = request.getfixturevalue(model)
    for table in (compare(lm, prompt, 30, runs=1), sweep(lm, prompt, 30, 0, 1, [0.3, 2])):
        for row in table.itertuples():
            assert row.surprise == pytest.approx(
                compute_expected_surprise(lm, prompt, row.text), abs=1e-3
            )
            assert score(lm, row.text, prompt).surprise.mean() == pytest.approx(
                row.surprise, abs=1e-3
            )


class NonCausalModel(nn.Module):
    """Every position attends to the whole sequence, as when the causal mask is missing."""

    block_size = 8

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 3)

    def forward(self, idx):
        return (self.table(idx) + self.table(idx).mean(1, keepdim=True),)


class LastPositionModel(NonCausalModel):
    def forward(self, idx):
        return (super().forward(idx)[0][:, -1:],)


class LengthScaledModel(NonCausalModel):
    """Causal, and its first position is the same at every length."""

    def forward(self, idx):
        return (self.table(idx) * (1 + torch.arange(idx.size(1))[:, None] / idx.size(1)),)


@pytest.mark.parametrize("max_loop_gflop", [0, 2], ids=["large model", "small model"])
@pytest.mark.parametrize("model_class", [NonCausalModel, LastPositionModel, LengthScaledModel])
def test_score_matches_generation_if_one_pass_would_not(model_class, max_loop_gflop, monkeypatch):
    monkeypatch.setattr(prefix_logits, "_MAX_LOOP_GFLOP", max_loop_gflop)
    torch.manual_seed(0)
    model, tokenizer, text = model_class(), CharTokenizer("abc"), "abcabbbcacbaab"
    table = score(wrap(model, tokenizer.encode, tokenizer.decode), text)
    expected = [p for p, _, _ in compute_reference_scores(model, tokenizer.encode(text))]
    assert list(table.probability) == pytest.approx(expected, rel=1e-4)


def test_score_keeps_gpt2_word_tokens_and_labels_partial_characters(distilgpt2):
    with pytest.warns(UserWarning, match="trailing space"):
        table = score(distilgpt2, "sea한", "I love the ")
    assert table.token[0] == " sea" and all("<" in token for token in table.token[1:])
    ids = distilgpt2.tokenizer.encode("I love the sea한")
    expected = [p for p, _, _ in compute_reference_scores(distilgpt2.model, ids, 3)]
    assert list(table.probability) == pytest.approx(expected, rel=1e-3)


def test_score_uses_chat_template_and_start_token(
    chat_model_directory,
):
    lm = load(chat_model_directory)
    assert "".join(score(lm, "the cat").token) == "the cat"
    prompt_ids, table = lm.tokenizer.encode_chat("a"), score(lm, " the", "a")
    (expected,) = compute_reference_scores(
        lm.model, [*prompt_ids, *lm.tokenizer.encode_raw("the")], len(prompt_ids)
    )
    assert list(table.probability) == pytest.approx([expected[0]], rel=1e-3)


def test_surprise_excludes_end_token(smol_chat):
    question = "What is the capital of France?"
    (row,) = compare(smol_chat, question, 20, runs=1, presets={"A": {"greedy": True}}).itertuples()
    scored = score(smol_chat, row.text, question)
    assert len(scored) < 19 and row.surprise == pytest.approx(scored.surprise.mean(), abs=1e-3)


def test_word_model_warns_on_unknown_word_and_keeps_validation_windows():
    size, encode, decode = create_word_tokenizer("<unk>")
    lm = wrap(nn.Embedding(size, size), encode, decode, 8)
    with pytest.warns(UserWarning, match="sat <unk> sat"):
        assert list(score(lm, " sat mad sat", "the cat").token) == [" sat", " <unk>", " sat"]
    size, encode, decode = create_word_tokenizer()
    text = "the cat sat unheard the cat " * 2000
    assert (
        len(wrap(nn.Embedding(size, size), encode, decode, 8, text).info.validation_windows) == 64
    )


def test_reference_surprise_is_best_validation_loss_in_bits(shakespeare):
    format_1_info = load(ROOT / "tests/fixtures/format-1.safetensors").info
    for info in (shakespeare.info, format_1_info):
        best = min(point.val_loss for point in info.curve)
        assert info.reference.surprise == pytest.approx(best / math.log(2))
    assert load("untrained").info.reference.surprise is None


def test_reference_surprise_of_wrapped_model_tracks_weights():
    tokenizer, model = CharTokenizer("ab"), nn.Embedding(2, 2)
    model.weight.data.zero_()
    lm = wrap(model, tokenizer.encode, tokenizer.decode, 8, text="ab" * 500)
    assert compute_reference_surprise(lm) == pytest.approx(1)
    model.weight.data = torch.tensor([[1, 3], [3, 1]]).log()
    assert compute_reference_surprise(lm) == pytest.approx(-math.log2(0.75))
    assert (
        compute_reference_surprise(replace(lm, info=replace(lm.info, validation_windows=())))
        is None
    )


@pytest.mark.parametrize(
    ("arguments", "knobs", "message"),
    [
        (["a"], {}, "no token to score"),
        (["", "My "], {}, "no token to score"),
        ([5], {}, "text must be a string"),
        (["ab"], {"topk": 3}, "called 'topk'"),
    ],
)
def test_score_rejects_invalid_arguments(shakespeare, arguments, knobs, message):
    with pytest.raises(ValueError, match=message):
        score(shakespeare, *arguments, **knobs)


class CapacityMixture(nn.Module):
    """Top-1 routing. An expert takes its first ceil(factor * T / 4) tokens and drops the rest."""

    block_size = 64

    def __init__(self, factor):
        super().__init__()
        self.factor, self.embedding, self.router = factor, nn.Embedding(8, 8), nn.Linear(8, 4)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, idx):
        x, capacity = self.embedding(idx[0]), math.ceil(self.factor * idx.size(1) / 4)
        choices, output = self.router(x).argmax(-1), x.clone()
        for index, expert in enumerate(self.experts):
            positions = (choices == index).nonzero()[:capacity, 0]
            output[positions] += 3 * expert(x[positions])
        return (output[None],)


@pytest.mark.parametrize("max_loop_gflop", [0, 2], ids=["large model", "small model"])
@given(st.lists(st.integers(0, 7), min_size=2, max_size=65), st.sampled_from([1, 1.25, 2]))
def test_score_matches_reference_when_capacity_depends_on_length(max_loop_gflop, ids, factor):
    torch.manual_seed(0)
    model, tokenizer = CapacityMixture(factor), CharTokenizer("abcdefgh")
    lm = wrap(model, tokenizer.encode, tokenizer.decode)
    with patch.object(prefix_logits, "_MAX_LOOP_GFLOP", max_loop_gflop):
        scores = list(score_tokens(lm, ids[:1], ids[1:], SamplingParams()))
    expected = [p for p, _, _ in compute_reference_scores(model, ids)]
    assert [2**-each.surprise for each in scores] == pytest.approx(expected, rel=1e-3)


def test_large_uncached_causal_model_is_scored_without_a_pass_per_token(monkeypatch):
    monkeypatch.setattr(prefix_logits, "_MAX_LOOP_GFLOP", 0)
    model, lengths = nn.Embedding(8, 8), []
    lm = wrap(model, CharTokenizer("abcdefgh").encode, CharTokenizer("abcdefgh").decode, 256)
    model.register_forward_hook(lambda _, inputs, output: lengths.append(output.size(1)))
    list(score_tokens(lm, [0], [1] * 256, SamplingParams()))
    assert max(lengths) == 256 and sum(lengths) < 4 * 256
