"""Encoding user text as a prompt, with a notice for each change that encoding needed."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from minigpt.errors import InputError, Message, format_value, validate_bool
from minigpt.experiments.detokenizer import IncrementalDetokenizer
from minigpt.models.info import ModelInfo
from minigpt.models.tokenizers import REPLACEMENT_CHARACTER
from minigpt.text.corpus import normalize_text
from minigpt.tokenizer import Tokenizer, count_common_prefix, escape_invisible

_MAX_LISTED_ITEMS = 12  # per notice
_CONTEXT_LENGTH = 8  # tokens or characters of a prompt that may affect how the next ones are read
_SEPARATORS = "\n.0qzx"  # common characters that rarely merge with what follows
_REPLACEMENTS = {  # a group of similar characters -> the characters to try instead, in order
    "‘’‚ʼ´`": "'",
    '“”„«»"「」『』': "\"'",
    "‐‑‒–—―−": "-",
    "。": ".",
    "、": ",",
    "\t\n": " ",
}


@dataclass(frozen=True)
class Prompt:
    """What the model reads. After `truncate_prompt`, `ids`, `text` and `message` are shorter."""

    ids: tuple[int, ...]  # never empty
    text: str  # `ids`, decoded
    notices: tuple[Message, ...] = ()
    message: str | None = None  # the user message, if `text` wraps it in a chat template
    original_ids: tuple[int, ...] = ()  # `ids` before truncation; empty if there was none
    truncated_count: int = 0  # tokens removed from the start of the user's text

    @property
    def user_text(self) -> str:
        return self.text if self.message is None else self.message


def normalize_unicode(text: str, tokenizer: Tokenizer) -> str:
    """Map unknown characters of NFC `text` to canonically equivalent ones in the vocabulary."""
    unknown = [char for char in set(text) if not tokenizer.can_encode(char)]
    if not unknown:
        return text
    forms = {unicodedata.normalize("NFC", char): char for char in tokenizer.characters or ""}
    equivalents = {char: forms.get(char) or unicodedata.normalize("NFD", char) for char in unknown}
    known = {c: e for c, e in equivalents.items() if all(map(tokenizer.can_encode, e))}
    return text.translate(str.maketrans(known))


def _find_replacement(char: str, tokenizer: Tokenizer) -> str:
    """The closest encodable text (’ -> ', é -> e, … -> ...), or "" if there is none."""
    base = "".join(c for c in unicodedata.normalize("NFKD", char) if not unicodedata.combining(c))
    similar = next((chars for group, chars in _REPLACEMENTS.items() if char in group), "")
    candidates = (*similar, unicodedata.normalize("NFC", base), base.swapcase())
    return next((text for text in candidates if all(map(tokenizer.can_encode, text))), "")


def parse_ids(value: object) -> Any:
    """Split space-separated token ids. Other values pass through, for `validate_ids` to reject."""
    if not isinstance(value, str):
        return value
    return [int(word) if word.isdecimal() and len(word) < 20 else word for word in value.split()]


def _format_list(items: Sequence[str], separator: str) -> str:
    """Join the first items, and append the count of the rest."""
    omitted = len(items) - _MAX_LISTED_ITEMS
    return separator.join(items[:_MAX_LISTED_ITEMS]) + (f" … (+{omitted})" if omitted > 0 else "")


def _is_encodable(tokenizer: Tokenizer, text: str) -> bool:
    try:
        tokenizer.encode_raw(text)
    except InputError as error:
        if error.message.key == "error.tokenizer_larger":
            raise
        return False
    return True


def _drop_unknown_words(text: str, tokenizer: Tokenizer) -> tuple[str, list[str]]:
    """The text without the words that cannot be encoded, and those words."""
    replacements, unknown = dict[str, str](), list[str]()
    for word in dict.fromkeys(text.split()):
        if not _is_encodable(tokenizer, word):  # its punctuation may be encodable
            parts = re.findall(r"\w+|\W", word)
            unknown_parts = [part for part in parts if not _is_encodable(tokenizer, part)]
            remainder = "".join(part for part in parts if part not in unknown_parts)
            replacements[word] = remainder if _is_encodable(tokenizer, remainder) else ""
            unknown += unknown_parts if replacements[word] else [word]

    def replace_word(match: re.Match[str]) -> str:
        word = replacements.get(match[2], match[2])
        keeps_space = word[:1].isalnum() or word == match[2]  # no space before bare punctuation
        return match[1] + word if keeps_space else word

    return re.sub(r"( ?)(\S+)", replace_word, text), unknown


def sanitize_text(name: str, value: object, tokenizer: Tokenizer) -> tuple[str, list[Message]]:
    """Normalize `value`, and replace or drop the characters and words outside the vocabulary."""
    if not isinstance(value, str):
        raise InputError("not_text", name=name, value=format_value(value))
    text = normalize_unicode(normalize_text(value), tokenizer)
    unknown_chars = [char for char in dict.fromkeys(text) if not tokenizer.can_encode(char)]
    replacements = {char: _find_replacement(char, tokenizer) for char in unknown_chars}
    text = text.translate(str.maketrans(replacements))
    if not _is_encodable(tokenizer, text):
        text, unknown_words = _drop_unknown_words(text, tokenizer)
        replacements |= {word: "" for word in unknown_words if word not in replacements}

    replaced = [" → ".join(map(escape_invisible, pair)) for pair in replacements.items() if pair[1]]
    dropped = [escape_invisible(old[:24]) for old, new in replacements.items() if not new]
    changes = {
        "notice.replaced": _format_list(replaced, ", "),
        "notice.dropped": _format_list(dropped, " "),
    }
    return text, [Message(key, {"characters": items}) for key, items in changes.items() if items]


def _check_round_trip(text: str, decoded: str) -> list[Message]:
    """A notice if `text` decodes to another text, as when a word was encoded as <unk>."""
    if decoded == text:
        return []
    start = max(count_common_prefix(decoded, text) - 12, 0)
    excerpt = "…" * (start > 0) + decoded[start : start + 48] + "…" * (len(decoded) > start + 48)
    return [Message("notice.read_as", {"text": excerpt})]


def build_prompt_from_ids(
    info: ModelInfo, ids: Iterable[object], notices: Iterable[Message] = ()
) -> Prompt:
    tokenizer, block_size = info.tokenizer, info.size.block_size
    token_ids, notices = tokenizer.validate_ids(ids), list(notices)
    text = tokenizer.decode_raw(tokenizer.strip_prefix(token_ids))
    if text.endswith(REPLACEMENT_CHARACTER):  # the first new token will complete this character
        detokenizer = IncrementalDetokenizer(tokenizer)
        detokenizer.add_tokens(tokenizer.strip_prefix(token_ids))
        text = detokenizer.text
    if not tokenizer.strip_prefix(token_ids):
        token_ids = list(tokenizer.prefix) or [tokenizer.start_id]
        text = tokenizer.decode(token_ids)
        notices.append(Message("notice.empty", {"token": tokenizer.get_label(token_ids[-1])}))
    if len(token_ids) > block_size:
        start = tokenizer.decode_raw(token_ids[-block_size:]).strip(REPLACEMENT_CHARACTER)[:24]
        values = {"total": len(token_ids), "seen": block_size, "start": escape_invisible(start)}
        notices.append(Message("notice.long", values))
    return Prompt(tuple(token_ids), text, tuple(notices))


def build_prompt(info: ModelInfo, value: object, chat: object = True) -> Prompt:
    """With `chat`, the text is a user's message in the model's chat template, if it has one."""
    tokenizer = info.tokenizer
    text, notices = sanitize_text("prompt", value, tokenizer)
    if validate_bool("chat", chat) and tokenizer.template:
        prompt = build_prompt_from_ids(info, tokenizer.encode_chat(text), notices)
        return replace(prompt, message=text)
    if text.endswith(" ") and tokenizer.has_leading_spaces:
        text = text.rstrip(" ")
        notices.append(Message("notice.space"))
    ids = tokenizer.encode_raw(text) if text else []
    notices += _check_round_trip(text, tokenizer.decode_raw(ids))
    return build_prompt_from_ids(info, tokenizer.add_prefix(ids), notices)


def _find_character_boundary(tokenizer: Tokenizer, ids: Sequence[int], start: int) -> int:
    """The first index from `start` that is not inside a multi-byte character."""
    for index in range(start, len(ids))[:8]:
        if not tokenizer.decode_raw(ids[index:]).startswith(REPLACEMENT_CHARACTER):
            return index
    return start


def truncate_prompt(info: ModelInfo, prompt: Prompt, max_new_tokens: object) -> Prompt:
    """Drop the start of the user's text, so that the prompt and the new tokens fit in the context.

    Start tokens and the chat template stay. A sliding window would lose them, and makes each token
    cost a hundred times as much. The prompt is not truncated if too little of it would remain:
    if the new tokens fill over half the window, or if the template fills the rest.
    """
    tokenizer, block_size = info.tokenizer, info.size.block_size
    new_token_count = info.size.resolve_max_new_tokens(max_new_tokens)
    max_length = block_size - new_token_count + 1
    if len(prompt.ids) <= max_length or 2 * new_token_count > block_size:
        return prompt
    ids, message, cut = prompt.ids, prompt.message, 0
    user_ids = tokenizer.strip_prefix(ids) if message is None else tokenizer.encode_raw(message)
    start_ids = ids[: len(ids) - len(user_ids)]
    # A template may repeat the message, and may merge tokens with it, so measure each result.
    copy_count = 1
    if message is not None and tokenizer.template:
        copy_count = max(len(tokenizer.template.around) - 1, 1)
    while (excess := len(ids) - max_length) > 0:
        cut = _find_character_boundary(tokenizer, user_ids, cut + math.ceil(excess / copy_count))
        if cut >= len(user_ids):
            return prompt
        if message is None:
            ids = (*start_ids, *user_ids[cut:])
        else:
            message = tokenizer.decode_raw(user_ids[cut:])
            ids = tuple(tokenizer.encode_chat(message))
    notices = [notice for notice in prompt.notices if notice.key != "notice.long"]
    values = {"cut": cut, "new": new_token_count, "context": block_size}
    notices.append(Message("notice.truncated", values))
    text = build_prompt_from_ids(info, ids).text
    return Prompt(ids, text, tuple(notices), message, prompt.ids, cut)


def _decode_after(tokenizer: Tokenizer, context_ids: Sequence[int], ids: Sequence[int]) -> str:
    """The text that `ids` add to that of `context_ids`."""
    context, joined = tokenizer.decode_raw(context_ids), tokenizer.decode_raw([*context_ids, *ids])
    return joined[count_common_prefix(context, joined) :]


def _list_encodings(tokenizer: Tokenizer, context: str, text: str) -> Iterator[list[int]]:
    """Encodings of `text` after `context`, alone, and after separators that it cannot merge with.

    They differ: SentencePiece starts a text with a space, and WordPiece marks a word's later parts.
    """
    for before in dict.fromkeys((context, "", *_SEPARATORS, *context[-_CONTEXT_LENGTH:])):
        with suppress(InputError):
            before_ids = tokenizer.encode_raw(before) if before else []
            ids = tokenizer.encode_raw(before + text)
            if ids[: len(before_ids)] == before_ids:
                yield ids[len(before_ids) :]


def _encode_after(tokenizer: Tokenizer, prompt: Prompt, text: str) -> tuple[list[int], str]:
    """The ids that spell `text` after `prompt`, or else come closest, and what they spell."""
    context_ids = tokenizer.strip_prefix(prompt.ids)[-_CONTEXT_LENGTH:]
    candidates = []
    for ids in _list_encodings(tokenizer, prompt.text, text):
        if (decoded := _decode_after(tokenizer, context_ids, ids)) == text:
            return ids, decoded
        candidates.append((ids, decoded))
    # The tokenizer is lossy. Prefer to keep every word, and then the space or its absence.
    standalone_ids = tokenizer.encode_raw(text)
    expected = "".join(tokenizer.decode_raw(standalone_ids).split())

    def rank_candidate(candidate: tuple[list[int], str]) -> tuple[bool, bool]:
        decoded = candidate[1]
        return "".join(decoded.split()) != expected, decoded[:1].isspace() != text[0].isspace()

    return min(candidates, key=rank_candidate)


def encode_continuation(
    info: ModelInfo, prompt: Prompt | None, value: object
) -> tuple[list[int], list[Message]]:
    """Encode a text that follows `prompt`, or only the start tokens. Return its ids and notices."""
    tokenizer = info.tokenizer
    text, notices = sanitize_text("text", value, tokenizer)
    if not text:
        return [], notices
    if prompt is None or prompt.ids == tokenizer.prefix:
        ids = tokenizer.encode_raw(text)
        decoded = tokenizer.decode_raw(ids)
        ids = tokenizer.add_prefix(ids)[len(tokenizer.prefix) :]
    else:
        if Message("notice.space") in prompt.notices and not text[0].isspace():
            text = " " + text  # restore the trailing space that was stripped from the prompt
        ids, decoded = _encode_after(tokenizer, prompt, text)
    return ids, notices + _check_round_trip(text.rstrip(), decoded.rstrip())
