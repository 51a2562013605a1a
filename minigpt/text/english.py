"""The word list of a model whose training text is unavailable: an English dictionary.

It must not count another language's words as broken, but must count gibberish.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import regex

from minigpt.text.metrics import WordList, WordMatch

MIN_KNOWN_FRACTION = 0.9  # of words; with this many in the dictionary, a text is English
PREFIX_LENGTH = 5  # letters that a word must share with an English one to resemble it
MIN_SENTENCE_WORDS = 6  # a shorter sentence is assumed to have the language of the whole text

_SENTENCE_BOUNDARY = regex.compile(r'[.!?:]\s|[\n"“”«»]')
# What concatenating random tokens or letters produces: an inner capital, or a run of consonants.
_MALFORMED_WORD = regex.compile(r"\p{Ll}\p{Lu}|[b-df-hj-np-tv-xz]{6}")
# The dictionary is American. Each entry converts one British spelling pattern.
_AMERICAN_SPELLINGS = {
    r"(?<=(?:arb|ard|arm|behavi|cand|clam|col|demean|endeav|fav|ferv|flav|harb|hon|hum|lab|neighb"
    r"|od|parl|ranc|rig|rum|savi?|splend|succ|tum|val|vap|vig))our": "or",
    r"(?<=\w{3}[iy])s(?=e|ing|ation|able)": "z",
    r"(?<=\w\w[bght])re(?=s?$|piece|line|glass)": "er",
    r"(?<=\w\w[btv])r(?=ed$|ing$)": "er",
    r"(?<=def|off|pret|lic)ence": "ense",
    r"(?<=\w\w[aeio])ll(?=ed|en|ing|er|or|ous)": "l",
    r"(?<=^(?:enro|fulfi|insta|insti|disti|ski|wi))l(?=s?$|ment|ful)": "ll",
    r"(?<=^(?:an|arch|encyclop|gyn|h|leuk|orthop|p))ae(?=[cdmos])": "e",
    r"(?<=^(?:|diarrh|f))oe(?=[ast])": "e",
    r"(?<=gram)me": "",
    r"manoeuv(?:re|e?r)": "maneuver",
    r"(?<=^(?:m|sm))oul(?=[dt])": "ol",
    "^plough": "plow",
    "^sceptic": "skeptic",
    "^sulph": "sulf",
    "^practis": "practic",
    "^aluminium": "aluminum",
    "^jewelery": "jewelry",
    "^cheque": "check",
    "^cosy": "cozy",
    "^pyjama": "pajama",
    "^aeroplane": "airplane",
    "^tyre": "tire",
    "^kerb": "curb",
    "^ageing": "aging",
    "^artefact": "artifact",
    "^moustache": "mustache",
    "^speciali(?=t)": "special",
    "^draught": "draft",
    "^gaol": "jail",
    "^maths$": "math",
}
_SPELLING_RULES = [(regex.compile(pattern), text) for pattern, text in _AMERICAN_SPELLINGS.items()]


@lru_cache(maxsize=4096)
def _list_american_spellings(word: str) -> list[str]:
    """Apply the conversions cumulatively, since "colourise" needs two, and list each result."""
    spellings = [word]
    for pattern, replacement in _SPELLING_RULES:
        if pattern.search(spellings[-1]):
            spellings.append(pattern.sub(replacement, spellings[-1]))
    return spellings[1:]


def _split_sentences(text: str, matches: Sequence[WordMatch]) -> list[list[WordMatch]]:
    sentences: list[list[WordMatch]] = []
    for match in matches:
        if not sentences or _SENTENCE_BOUNDARY.search(text, sentences[-1][-1].end(), match.start()):
            sentences.append([])
        sentences[-1].append(match)
    return sentences


class EnglishDictionary(WordList):
    """Accepts American and British spelling, and covers no sentence in another language."""

    def __contains__(self, word: str) -> bool:
        contains = super().__contains__
        return contains(word) or any(map(contains, _list_american_spellings(word.lower())))

    @cached_property
    def _prefixes(self) -> frozenset[str]:
        return frozenset(word[:PREFIX_LENGTH] for word in self._words)

    def _is_gibberish(self, words: Sequence[str]) -> bool:
        """Random tokens give malformed words, or English-like words with few short ones.

        A language that resembles English has many short words. docs/metrics.md has the calibration.
        """
        count = len(words)
        if sum(bool(_MALFORMED_WORD.search(word)) for word in words) >= max(2, 0.15 * count):
            return True
        if count < 10 or sum(len(word) <= 3 for word in words) > 0.15 * count:
            return False
        return sum(word[:PREFIX_LENGTH].lower() in self._prefixes for word in words) >= 0.6 * count

    def _is_other_language(self, matches: Sequence[WordMatch]) -> bool:
        import chardet  # imported lazily: most completions do not need it

        words = [match[0] for match in matches]
        known_fraction = sum(word in self for word in words) / len(words) if words else 1
        if known_fraction >= MIN_KNOWN_FRACTION or self._is_gibberish(words):
            return False
        if len(words) < MIN_SENTENCE_WORDS:  # too few for the detector
            return known_fraction <= 0.5
        # Only the words: curly quotes and dashes mislead the detector.
        return chardet.detect(" ".join(words).replace("’", "'").encode())["language"] != "en"

    def select_covered(self, text: str, matches: Sequence[WordMatch]) -> list[WordMatch]:
        if self._is_other_language(covered := super().select_covered(text, matches)):
            return []
        return [
            match
            for sentence in _split_sentences(text, covered)
            if len(sentence) < MIN_SENTENCE_WORDS or not self._is_other_language(sentence)
            for match in sentence
        ]
