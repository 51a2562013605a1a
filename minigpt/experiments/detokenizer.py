"""Streaming detokenization: the text that each new token adds."""

from collections.abc import Sequence

from minigpt.models.tokenizers import REPLACEMENT_CHARACTER
from minigpt.tokenizer import CharTokenizer, Tokenizer


def _is_complete(text: str) -> bool:
    return not text.endswith(REPLACEMENT_CHARACTER)


class IncrementalDetokenizer:
    """A token's text depends on its neighbours: it may complete a character or lose a space."""

    def __init__(self, tokenizer: Tokenizer, prefix_ids: Sequence[int] = ()) -> None:
        self.ids: list[int] = []
        self.pieces: list[str] = []  # per token: the characters that it completed
        self.labels: dict[int, str] = {}  # by index, for tokens that decode to no character
        self.continuation_indices: list[int] = []  # tokens that continue an incomplete character
        self._tokenizer = tokenizer
        if isinstance(tokenizer, CharTokenizer):
            return  # each token decodes independently
        # `_window` holds the newest tokens after a short prefix whose text is already emitted.
        self._window, self._pending_text = list(prefix_ids), ""
        while not _is_complete(tokenizer.decode_raw(self._window)):
            self._window.pop()
        self._prefix_length = len(self._window)
        self._read_offset = len(tokenizer.decode_raw(self._window))  # characters emitted
        for token_id in prefix_ids[self._prefix_length :]:
            self._decode_token(token_id)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def add_tokens(self, token_ids: Sequence[int]) -> None:
        if isinstance(self._tokenizer, CharTokenizer):
            self.ids += token_ids
            self.pieces += map(self._tokenizer.characters.__getitem__, token_ids)
            return
        for token_id in token_ids:
            if self._pending_text and self.ids:
                self.continuation_indices.append(len(self.ids))
            self._append_token(token_id, self._decode_token(token_id))

    def flush(self, end_id: int | None = None) -> None:
        """End the stream: emit an incomplete character as it is, then append `end_id`."""
        if isinstance(self._tokenizer, CharTokenizer):
            return
        if self._pending_text and self.ids:
            self.pieces[-1] += self._pending_text
            self._label_invalid_bytes()
        remainder, self._pending_text = "" if self.ids else self._pending_text, ""
        if end_id is not None:
            self._append_token(end_id, remainder)

    def _decode_token(self, token_id: int) -> str:
        self._window.append(token_id)
        text = self._tokenizer.decode_raw(self._window)
        piece = text.rstrip(REPLACEMENT_CHARACTER)[self._read_offset :]
        if not piece and _is_complete(text):
            space = self._tokenizer.get_token_text(token_id)
            piece = space if space.isspace() else ""  # `decode_raw` strips it until text follows
        self._read_offset += len(piece)
        placeholder = "" if _is_complete(text) else REPLACEMENT_CHARACTER
        self._pending_text = text[self._read_offset :] or placeholder
        if piece.strip() and not self._pending_text:
            self._window = self._window[self._prefix_length :]
            dropped_length = len(text) - len(self._tokenizer.decode_raw(self._window))
            self._prefix_length = len(self._window)
            self._read_offset -= dropped_length
        return piece

    def _append_token(self, token_id: int, piece: str) -> None:
        if not piece and not self._pending_text:
            self.labels[len(self.ids)] = self._tokenizer.get_label(token_id)
        self.ids.append(token_id)
        self.pieces.append(piece)
        if REPLACEMENT_CHARACTER in piece:
            self._label_invalid_bytes()

    def _label_invalid_bytes(self) -> None:
        """The newest tokens do not form a valid character, so label each one separately."""
        for index in reversed(range(len(self.ids))):
            text = self._tokenizer.decode_raw([self.ids[index]])
            if not text or REPLACEMENT_CHARACTER in text:
                self.labels[index] = self._tokenizer.get_label(self.ids[index])
            if self.continuation_indices[-1:] != [index]:
                return
            self.continuation_indices.pop()
            if self.pieces[index - 1].strip():  # that token completed an earlier character
                return
