"""A checkpoint's metadata does not reproduce its training text."""

import random
from dataclasses import replace

import pytest

from minigpt.models.checkpoint import read_metadata
from minigpt.text.metrics import list_words
from minigpt.training.trainer import Trainer
from tests.training.helpers import TINY_CONFIG, train_to_end

CONFIG = replace(TINY_CONFIG, steps=2)


def create_text(alphabet, run_length, separator):
    rng = random.Random(0)
    runs = ("".join(rng.choices(alphabet, k=run_length)) for _ in range(3000 // run_length))
    return separator.join(runs)


TEXTS = {
    "Chinese": create_text("天地玄黄宇宙洪荒日月盈昃", 9, "，"),
    "Thai": create_text("กขคงจฉชซ", 20, " "),
    "unspaced Korean": create_text("강난달람밥삿앙잔", 15, "."),
    "DNA": create_text("acgt", 3000, ""),
    "FASTA": "gattaca\n" + create_text("ACGT", 60, "\n"),
    "GenBank": create_text("acgt", 10, " "),
}


def assert_no_excerpt_stored(path, text):
    """Compare letters only, because JSON separates the entries in another way than the text."""
    stored, letters = (
        "".join(filter(str.isalpha, value)).lower()
        for value in ("".join(read_metadata(path).values()), text)
    )
    assert not any(letters[i : i + 30] in stored for i in range(len(letters) - 30))


@pytest.mark.parametrize("kind", TEXTS)
def test_checkpoint_stores_no_excerpt(tmp_path, kind):
    lm = train_to_end(Trainer.start(TEXTS[kind], path := tmp_path / "m", CONFIG, "cpu"))
    assert_no_excerpt_stored(path, TEXTS[kind])
    if kind != "GenBank":  # its groups have a word's length
        assert lm.info.words == () and lm.info.reference.broken_words is None


def test_resume_removes_text_from_old_checkpoint(tmp_path):
    (text_file := tmp_path / "dna.txt").write_text(text := TEXTS["DNA"], encoding="utf-8")
    trainer = Trainer.start(text, path := tmp_path / "m", CONFIG, "cpu")
    trainer.info = replace(trainer.info, words=(text[:2700],))  # as version 0.7 stored it
    assert train_to_end(trainer).info.words == (text[:2700],)
    lm = train_to_end(Trainer.resume(text_file, path, {"steps": 4}, "cpu"))
    assert_no_excerpt_stored(path, text)
    assert [point.step for point in lm.info.curve] == [0, 2, 4]


def test_word_list_of_dna_in_short_lines_is_empty():
    assert list_words(create_text("ACGT", 30, "\n")) == ()


def test_word_list_keeps_words_next_to_long_runs():
    text = (
        f"the Geschwindigkeitsbegrenzung, {'acgt' * 9} 漢字 the cat and the dog and"
        + " the and" * 9
    )
    assert list_words(text) == ("the", "and", "cat", "dog", "geschwindigkeitsbegrenzung")
