"""The Python code and the shell command that reproduce a completion."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from minigpt.errors import InputError
from minigpt.experiments.prompts import Prompt
from minigpt.settings import SequenceSpec
from minigpt.tokenizer import Tokenizer

# Characters that are safe between double quotes in bash, zsh, PowerShell and cmd.
_QUOTABLE = re.compile(r"(?!-)[\w .,:;?'()/-]+")
_UNSAFE_IN_PATH = re.compile(r'[$`"“”„!%]|\\(\\|$)')


def quote_for_shell(path: str) -> str:
    """A model's name or path as one argument: in every shell if possible, else in bash and zsh."""
    if re.fullmatch(r"(?!-)[\w./:-]+", path):
        return path
    if _UNSAFE_IN_PATH.search(path):
        return "'" + path.replace("'", "'\\''") + "'"
    return f'"{path}"'


def quote_for_powershell(path: str) -> str:
    """PowerShell escapes a quote by doubling it, and treats curly quotes as quotes."""
    if _UNSAFE_IN_PATH.search(path):
        return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", path) + "'"
    return quote_for_shell(path)


def _format_string_literal(text: str) -> str:
    is_printable = text.replace("\n", "").isprintable()
    return json.dumps(text, ensure_ascii=False) if is_printable else repr(text)


def _quote_ids(ids: Sequence[int]) -> str:
    return f'"{" ".join(map(str, ids))}"'


@dataclass(frozen=True)
class Snippet:
    model: str | None  # the argument of `load`; None for a model that is only in memory
    tokenizer: Tokenizer
    prompt: Prompt
    sequence: SequenceSpec
    max_new_tokens: int
    first_tokens: Sequence[int] = ()  # of a branch: up to and including the replaced token

    @property
    def _prompt_text(self) -> str | None:
        """The user's text, or None if it does not encode to the prompt's token ids."""
        text, tokenizer = self.prompt.user_text, self.tokenizer
        encode = tokenizer.encode if self.prompt.message is None else tokenizer.encode_chat
        with suppress(InputError):
            if encode(text) == list(self.prompt.ids):
                return text
        return None

    @property
    def _is_empty(self) -> bool:
        """Whether the prompt is only a start token, which decodes to no text."""
        return not self.prompt.text and not self.tokenizer.decode(self.prompt.ids)

    def _format_prompt_arguments(self) -> str:
        """No quoting is safe in every shell, so a prompt that needs escaping is passed as --ids."""
        no_chat = " --no-chat" if self.tokenizer.template and self.prompt.message is None else ""
        if self._is_empty:
            return no_chat
        if self._prompt_text and _QUOTABLE.fullmatch(self._prompt_text):
            return f' "{self._prompt_text}"{no_chat}'
        return f" --ids {_quote_ids(self.prompt.ids)}"

    def format_command(self, quote: Callable[[str], str] = quote_for_shell) -> str:
        assert self.model
        args = [f"minigpt generate{self._format_prompt_arguments()}", "--model", quote(self.model)]
        for name, value in self.sequence.params.to_kwargs().items():
            args.append("--" + name.replace("_", "-") + ("" if value is True else f" {value}"))
        args.append(f"--seed {self.sequence.seed} --max-new-tokens {self.max_new_tokens}")
        if self.first_tokens:
            args.append(f"--first-tokens {_quote_ids(self.first_tokens)}")
        return " ".join(args)

    def format_python(self) -> str:
        encode = "encode" if self.prompt.message is None else "encode_chat"
        ids_expression = str(list(self.prompt.ids))
        if self._prompt_text:
            ids_expression = f"lm.tokenizer.{encode}({_format_string_literal(self._prompt_text)})"
        options = self.sequence.params.to_kwargs() | {"seed": self.sequence.seed}
        keywords = [f"{name}={value!r}" for name, value in options.items()]
        lines = ["import torch"]
        if self.model:
            lines.append("from minigpt import generate, load\n")
            lines.append(f"lm = load({_format_string_literal(self.model)})")
        else:
            lines += "from minigpt import generate\n", "# lm is the model that you serve"
        lines.append(f"idx = torch.tensor([{ids_expression}])")
        if self.first_tokens:
            lines.append(f"first = {list(self.first_tokens)}  # the last is the one that you chose")
            keywords.append("first_tokens=first")
        lines.append(f"out = generate(lm.model, idx, {self.max_new_tokens}, {', '.join(keywords)})")
        output_expression = f"out[0, {len(self.prompt.ids)}:]" if self._is_empty else "out[0]"
        return "\n".join([*lines, f"print(lm.tokenizer.decode({output_expression}))"])
