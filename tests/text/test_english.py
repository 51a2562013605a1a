"""Under the English dictionary, a text gets the right fraction of broken words, or none."""

import random
import string

import pytest

from minigpt import load
from minigpt.models.hub import load_english_words
from minigpt.text.english import EnglishDictionary
from minigpt.text.metrics import WordList, measure_broken_words

FRENCH = "Le chat dort sur la table pendant que les enfants jouent dans le jardin."
BRITISH_WORDS = """colour favourite neighbourhood behaviour labour's centre centred kilometres fibre
realise organisation analysed colourise defence licence travelling jewellery counsellor programme
anaemia paediatric foetus manoeuvring mould plough sceptical aluminium fulfil skilful practise
tyres"""


@pytest.fixture(scope="module")
def dictionary():
    return EnglishDictionary(load_english_words())


def list_broken_words(text, word_list):
    measurement = measure_broken_words(text := f" {text} ", word_list)
    return None if measurement.score is None else [text[a:b] for a, b in measurement.spans]


@pytest.mark.parametrize(
    "text",
    [
        FRENCH,
        "La situation économique de la France reste difficile, selon le rapport publié lundi.",
        "Die Kinder spielen im Garten, während die Katze auf dem Tisch schläft.",
        "Los niños juegan en el jardín mientras el gato duerme sobre la mesa.",
        "I bambini giocano in giardino mentre il gatto dorme sul tavolo.",
        "De kinderen spelen in de tuin terwijl de kat op de tafel slaapt.",
        "Lapset leikkivät puutarhassa, kun kissa nukkuu pöydällä.",
        "Dzieci bawią się w ogrodzie, a kot śpi na stole.",
        "Anak-anak bermain di kebun sementara kucing tidur di atas meja.",
        "Watoto wanacheza bustanini wakati paka analala mezani.",
        "Trẻ em chơi trong vườn trong khi con mèo ngủ trên bàn.",
        "Дети играют в саду, пока кошка спит на столе.",
        "Das ist gut.",
        "Il fait beau.",
        "Bonjour, comment allez-vous ?",
        f"Here it is in French: {FRENCH}",
    ],
)
def test_other_language_has_no_score(dictionary, text):
    assert list_broken_words(text, dictionary) is None


def test_sentence_in_other_language_is_excluded(dictionary):
    english = "The children were playing in the gardden, and their mother was watching them. " * 3
    assert list_broken_words(f'{english}She said: "{FRENCH}"', dictionary) == ["gardden"] * 3


def test_british_spelling_is_accepted_but_misspelling_is_not(dictionary):
    assert [word for word in BRITISH_WORDS.split() if word not in dictionary] == []
    assert not any(word in dictionary for word in ("doctour", "colur", "thre", "recieve"))
    text = "The Colour of the theatre was not what the doctour had expected."
    assert list_broken_words(text, dictionary) == ["doctour"]


def test_gibberish_is_measured(dictionary):
    rng, words = random.Random(0), load_english_words()
    fragments = (rng.choice(words)[:6] + rng.choice(["", " ", " "]) for _ in range(50))
    letters = rng.choices(string.ascii_lowercase + "   ", k=200)
    for text in ("".join(fragments), "".join(letters), "vorteLand ofKim zuPre the quasMent"):
        expected = list_broken_words(text, WordList(words))
        assert list_broken_words(text, dictionary) == expected and len(expected) > 3


def test_only_hub_models_use_the_dictionary(chat_model_directory, shakespeare):
    assert list_broken_words(FRENCH, load(chat_model_directory).info.word_list) is None
    assert "jardin" in list_broken_words(FRENCH, shakespeare.info.word_list)
