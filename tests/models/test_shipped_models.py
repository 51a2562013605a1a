"""Checks the shipped models against their training corpora."""

import math
from collections import Counter
from dataclasses import astuple, replace

import pytest
import torch

from minigpt import generate, load, rate_repetition
from minigpt.settings import GPTConfig
from minigpt.text.corpus import read_text, split_train_validation
from minigpt.text.metrics import list_words, measure_reference
from minigpt.text.reference import measure_reference_table
from minigpt.training.evaluation import compute_validation_loss

CORPORA = {"shakespeare": ("tinyshakespeare.txt", 1.45), "korean": ("korean-novels.txt", 2.48)}


@pytest.fixture(scope="module", params=CORPORA)
def shipped(request, corpora):
    name, max_loss = CORPORA[request.param]
    return load(request.param), *split_train_validation(read_text(corpora / name)), max_loss


def test_config_word_list_and_loss_match_corpus(shipped):
    lm, train_text, val_text, max_loss = shipped
    assert lm.model.config == GPTConfig(len(set(train_text + val_text)), 512, 128, 4, 4)
    assert sorted(lm.info.words) == sorted(words := list_words(train_text))
    assert lm.info.words[:20] == words[:20] and lm.info.training["device"] == "cpu"
    assert replace(lm.info.reference, surprise=None) == measure_reference(
        val_text, lm.info.word_list
    )
    loss = compute_validation_loss(lm.model, torch.tensor(lm.tokenizer.encode(val_text)), 256)
    assert loss <= max_loss
    assert lm.info.reference.surprise == pytest.approx(loss / math.log(2), abs=0.01)


def test_reference_matches_direct_measurement_at_any_length(shipped):
    lm, _, val_text, _ = shipped
    assert lm.info.reference_by_length == measure_reference_table(val_text, lm.info.word_list)
    for length in (14, 35, 140, 450, 750):
        expected = astuple(measure_reference(val_text, lm.info.word_list, length))[:3]
        assert astuple(lm.info.get_reference(length))[:3] == pytest.approx(expected, abs=0.005)


def get_uncalibrated_half(val_text):
    """The repetition metric was calibrated on the first half of the validation split."""
    return val_text[len(val_text) // 2 :]


def test_real_text_is_rated_none(shipped):
    _, train_text, val_text, _ = shipped
    for text in (get_uncalibrated_half(val_text), train_text):
        windows = (text[i : i + 200] for i in range(0, len(text) - 200, 200))
        print(ratings := Counter(map(rate_repetition, windows)))
        assert ratings["none"] >= 0.95 * ratings.total()
        assert ratings["severe"] <= 0.01 * ratings.total()


def test_greedy_completions_are_rated_repetitive(shipped):
    lm, _, val_text, _ = shipped
    text = get_uncalibrated_half(val_text)
    starts = range(0, 300 * (len(text) // 300), len(text) // 300)
    prompts = torch.tensor([lm.tokenizer.encode(text[i : i + 20]) for i in starts])
    output = torch.cat([generate(lm.model, batch, 200, greedy=True) for batch in prompts.split(30)])
    ratings = Counter(rate_repetition(lm.tokenizer.decode(row[20:])) for row in output.tolist())
    print(ratings)
    assert ratings.total() == 300 and ratings["none"] <= 0.15 * 300
