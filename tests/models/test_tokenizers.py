"""Start tokens, continuations and byte fallback, for wrapped and Hub tokenizers."""

import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from torch import nn

from minigpt import compare, load, score, wrap
from minigpt.experiments.builders import build_score_request
from minigpt.experiments.detokenizer import IncrementalDetokenizer
from minigpt.experiments.prompts import build_prompt
from tests.support.pretrained_models import create_sentencepiece_tokenizer
from tests.support.references import generate_reference

LETTERS = "abcdefghijklmnopqrstuvwxyz"
CHARACTERS = LETTERS + " \n"
BOS, LANGUAGE, EOS = range(len(CHARACTERS), len(CHARACTERS) + 3)
BYTE_OFFSET = 4  # the id of <0x00> in create_sentencepiece_tokenizer


class CumulativeModel(nn.Module):
    """Every earlier token changes the logits."""

    block_size = 32

    def __init__(self, vocab_size):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(vocab_size, vocab_size)

    def forward(self, idx):
        return 0.3 * self.table(idx).cumsum(1)


def encode_characters(text):
    return [CHARACTERS.index(char) for char in text]


def wrap_with_affixes(prefix, suffix, decode_kind, **options):
    tokens = [*CHARACTERS, "<s>", "<en>", "</s>"]
    decode = {
        "prints": lambda ids: "".join(tokens[i] for i in ids),
        "hides": lambda ids: "".join(tokens[i] for i in ids if i < BOS),
        "raises": lambda ids: "".join(CHARACTERS[i] for i in ids),
        "slices": lambda ids: "".join(tokens[i] for i in ids[len(prefix) : -len(suffix) or None]),
    }[decode_kind]
    model = CumulativeModel(len(tokens))
    return wrap(model, lambda text: prefix + encode_characters(text) + suffix, decode, **options)


@pytest.mark.parametrize("decode_kind", ["prints", "hides", "raises", "slices"])
@pytest.mark.parametrize(("prefix", "suffix"), [([BOS], []), ([BOS, LANGUAGE], [EOS])])
def test_wrapped_prefix_starts_every_sequence_once(prefix, suffix, decode_kind):
    lm = wrap_with_affixes(prefix, suffix, decode_kind)
    ids, model = prefix + encode_characters("cat"), lm.model.inner
    probs = model(torch.tensor([ids]))[0].softmax(-1)
    expected = [probs[i - 1, ids[i]].item() for i in range(len(prefix), len(ids))]
    for prompt, text in (None, "cat"), ("", "cat"), ("c", "at"):
        table = score(lm, text, prompt)
        assert list(table.token) == list(text)
        assert list(table.probability) == pytest.approx(expected[-len(text) :], rel=1e-4)
    assert build_prompt(lm.info, "").ids == tuple(prefix)
    prompt = build_prompt(lm.info, "cat")
    assert (list(prompt.ids), prompt.text, prompt.notices) == (ids, "cat", ())
    new_ids = generate_reference(lm.model, ids, 8, 0)
    text = compare(lm, "cat", 8, runs=1, presets={"plain": {}}).text[0]
    assert text == lm.tokenizer.decode_raw(new_ids)


def test_wrapped_suffix_is_dropped_without_prefix():
    lm = wrap_with_affixes([], [EOS], "prints")
    assert list(build_prompt(lm.info, "cat").ids) == encode_characters("cat")
    assert list(score(lm, "cat").token) == ["a", "t"]


def test_wrapped_prefix_is_found_if_encode_rejects_empty_text():
    words = ["<s>", "the", "cat", "sat"]
    lm = wrap(
        CumulativeModel(4),
        lambda text: [0, *map(words.index, text.split(" "))],
        lambda ids: " ".join(words[i] for i in ids),
    )
    assert list(score(lm, "the cat").token) == ["the", " cat"]
    assert lm.tokenizer.encode("<s> the") == [0, 1]


def test_wrapped_prefix_of_ordinary_text_may_be_typed_again():
    lm = wrap_with_affixes(encode_characters("\n"), [], "prints")
    assert lm.tokenizer.encode("\na") == encode_characters("\n\na")


def test_validation_windows_start_with_wrapped_prefix():
    lm = wrap_with_affixes([BOS, LANGUAGE], [EOS], "hides", text="the cat sat " * 200)
    assert {window[:2] for window in lm.info.validation_windows} == {(BOS, LANGUAGE)}


@pytest.fixture(scope="module", params=["loaded", "wrapped"])
def sentencepiece_lm(request, chat_model_directory):
    if request.param == "loaded":
        return load(chat_model_directory)
    tokenizer = create_sentencepiece_tokenizer()
    return wrap(CumulativeModel(len(tokenizer)), tokenizer.encode, tokenizer.decode)


def test_typed_bos_is_not_repeated(sentencepiece_lm):
    lm, expected = sentencepiece_lm, create_sentencepiece_tokenizer().encode("the cat")
    assert lm.tokenizer.encode("<s> the cat") == expected
    assert list(build_prompt(lm.info, "<s> the cat", chat=False).ids) == expected
    assert score(lm, "<s> the cat").equals(score(lm, "the cat"))


def test_score_continues_sentencepiece_word(sentencepiece_lm):
    table = score(sentencepiece_lm, "e fox", prompt="a th", chat=False)
    assert list(table.token) == ["e", " f", "o", "x"] and not table.attrs["notices"]


@given(
    st.text("the w한.\n", max_size=6).map("a{}h".format),
    st.text("the w한.\n", min_size=1, max_size=8),
    st.booleans(),
)
def test_scored_tokens_spell_text(sentencepiece_lm, prompt, text, chat):
    request = build_score_request(sentencepiece_lm.info, text, prompt, {}, chat)
    decode = sentencepiece_lm.tokenizer.decode
    assert decode([*request.prompt.ids, *request.token_ids]) == request.prompt.text + text
    assert not request.notices


def create_subword_tokenizer(kind):
    """Each one lowercases, and encodes "brown" as one token."""
    words = ["the", "quick", "brown", "bro", "fox", *LETTERS]
    if kind == "WordPiece":
        tokens = ["[UNK]", *words, *(f"##{letter}" for letter in LETTERS)]
        tokenizer = Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens)}))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
    else:
        space = "▁" if kind == "Unigram" else "Ġ"
        tokens = ["<unk>", space, *LETTERS, *(space + word for word in words)]
        tokenizer = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], unk_id=0))
        name = "Metaspace" if kind == "Unigram" else "ByteLevel"  # both prepend a space
        tokenizer.pre_tokenizer = getattr(pre_tokenizers, name)()
        tokenizer.decoder = getattr(decoders, name)()
    tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


@pytest.mark.parametrize("kind", ["Unigram", "WordPiece", "ByteLevel"])
@pytest.mark.parametrize("text", ["wn fox", "wn Fox", " fox"])
def test_score_continues_word_of_any_subword_tokenizer(kind, text):
    tokenizer = create_subword_tokenizer(kind)
    lm = wrap(CumulativeModel(tokenizer.get_vocab_size()), tokenizer.encode, tokenizer.decode)
    with warnings.catch_warnings(action="ignore"):  # ByteLevel reads a space before the prompt
        assert "".join(score(lm, text, prompt="the quick bro").token) == text.lower()


def test_score_reports_space_that_word_tokenizer_inserts():
    words = ["the", "cat", "<unk>"]
    lm = wrap(
        CumulativeModel(3),
        lambda text: [words.index(word) if word in words else 2 for word in text.split()],
        lambda ids: " ".join(words[i] for i in ids),
    )
    with pytest.warns(UserWarning, match="as “ cat the”"):
        assert list(score(lm, "cat the", prompt="the <unk>").token) == [" cat", " the"]


BYTE_STRINGS = [*(char.encode() for char in "깰똠😀a"), b"\x80", b"\xff", b"\xea\xb9"]


def assert_bytes_decode_as_utf8(tokenizer, data):
    ids, expected = [BYTE_OFFSET + byte for byte in data], data.decode("utf-8", "replace")
    detokenizer = IncrementalDetokenizer(tokenizer)
    for token_id in ids:
        detokenizer.add_tokens([token_id])
        assert expected.startswith(detokenizer.text)
    detokenizer.flush()
    assert tokenizer.decode(ids) == detokenizer.text == expected


def test_stray_byte_does_not_hide_its_neighbours(sentencepiece_lm):
    data = "깰".encode() + b"\x80" + "똠방".encode()
    assert_bytes_decode_as_utf8(sentencepiece_lm.tokenizer, data)


@given(st.lists(st.sampled_from(BYTE_STRINGS), max_size=8).map(b"".join))
def test_byte_fallback_matches_utf8_decoding(sentencepiece_lm, data):
    assert_bytes_decode_as_utf8(sentencepiece_lm.tokenizer, data)
