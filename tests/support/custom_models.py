"""Models and tokenizers like those that learners write, all structured differently from ours."""

import math
import re
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

from minigpt import wrap
from tests.support.processes import ROOT

TEXT = "the cat sat on a mat , and the dog ran .\n고양이가 앉았다 .\n" * 40
WIDTH, CONTEXT = 16, 12


class AttentionHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH // 2, bias=False) for _ in range(3))
        self.register_buffer("future_mask", torch.ones(CONTEXT, CONTEXT).triu(1).bool())
        self.drop = nn.Dropout(0.3)

    def forward(self, x):
        T = x.shape[1]
        scores = self.q(x) @ self.k(x).transpose(1, 2) / math.sqrt(WIDTH)
        weights = F.softmax(scores.masked_fill(self.future_mask[:T, :T], -math.inf), dim=-1)
        return self.drop(weights) @ self.v(x)


class PerHeadAttention(nn.ModuleList):
    def __init__(self):
        super().__init__([AttentionHead(), AttentionHead()])

    def forward(self, x):
        return torch.cat([head(x) for head in self], dim=-1)


class FusedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_proj = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = (t.view(B, T, 2, C // 2).transpose(1, 2) for t in self.in_proj(x).split(C, 2))
        output = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return output.transpose(1, 2).contiguous().view(B, T, C)


class Layer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.norm1, self.norm2, self.sa = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), attention()
        self.ffwd = nn.Sequential(nn.Linear(WIDTH, 40), nn.ReLU(), nn.Linear(40, WIDTH))

    def forward(self, x):
        x = x + self.sa(self.norm1(x))
        return x + self.ffwd(self.norm2(x))


class CustomModel(nn.Module):
    """ReLU, an untied head with a bias, and no `block_size`. Returns `format_output(logits)`."""

    def __init__(self, vocab_size, attention=PerHeadAttention, format_output=lambda logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.token_embedding = nn.Embedding(vocab_size, WIDTH)
        self.position_embedding = nn.Embedding(CONTEXT, WIDTH)
        self.stack = nn.Sequential(Layer(attention), Layer(attention))
        self.out, self.format_output = nn.Linear(WIDTH, vocab_size), format_output

    def forward(self, idx):
        positions = self.position_embedding(torch.arange(0, idx.shape[1], device=idx.device))
        return self.format_output(self.out(self.stack(self.token_embedding(idx) + positions)))


class RecurrentModel(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.lstm = nn.Embedding(vocab_size, WIDTH), nn.LSTM(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, vocab_size)

    def forward(self, idx):
        return self.out(self.lstm(self.embedding(idx.T))[0]).transpose(0, 1)


MODELS = {
    "per-head attention": CustomModel,
    "fused attention": lambda size: CustomModel(size, FusedAttention, lambda y: (y, None)),
    "last position only": lambda size: CustomModel(
        size, FusedAttention, lambda y: (y[:, [-1]], None)
    ),
    "output object": lambda size: CustomModel(
        size, format_output=lambda y: SimpleNamespace(logits=y)
    ),
    "mixes batch rows": lambda size: CustomModel(
        size, format_output=lambda y: 3 * y - 2 * y.mean(0)
    ),
    "data-dependent branch": lambda size: CustomModel(
        size, format_output=lambda y: y if y.mean() > 0 else -y
    ),
    "bfloat16": lambda size: CustomModel(size).bfloat16(),
    "recurrent": RecurrentModel,
}


def create_character_tokenizer(text=TEXT):
    chars = sorted(set(text))
    return len(chars), lambda s: [chars.index(c) for c in s], lambda x: "".join(chars[i] for i in x)


def create_word_tokenizer(unknown_token=None):
    words = [*sorted(set(TEXT.split())), *filter(None, [unknown_token])]

    def encode(text):
        return [
            words.index(w if w in words or not unknown_token else unknown_token)
            for w in text.split()
        ]

    return len(words), encode, lambda x: re.sub(r" ([,.])", r"\1", " ".join(words[i] for i in x))


def create_byte_pair_tokenizer(errors="replace"):
    """Like tiktoken: byte-level merges, and `decode` raises for an id outside the vocabulary."""
    tokens = [bytes([i]) for i in range(256)] + [b" the", b" cat", b" sat", b" \xea\xb3", b"at"]
    longest_first = re.compile(b"|".join(map(re.escape, tokens[::-1])))

    def encode(text):
        return [tokens.index(token) for token in longest_first.findall(text.encode())]

    return len(tokens) + 59, encode, lambda x: b"".join(tokens[i] for i in x).decode(errors=errors)


def create_word_suffix_tokenizer():
    """Like the original BPE: the last token of a word includes the trailing space."""
    tokens = [char + end for end in ("", " ") for char in sorted(set("".join(TEXT.split())))]

    def encode(text):
        return [tokens.index(t) for w in text.split() for t in (*w[:-1], w[-1] + " ")]

    return len(tokens), encode, lambda x: "".join(tokens[i] for i in x).strip()


def create_stripping_tokenizer():
    size, encode, decode = create_character_tokenizer()
    return size, encode, lambda ids: decode(ids).strip()


def create_punctuation_tokenizer():
    size, encode, decode = create_word_tokenizer()
    return size, lambda text: encode(re.sub("([,.])", r" \1 ", text)), decode


TOKENIZERS = {
    "characters": create_character_tokenizer,
    "words": create_word_tokenizer,
    "byte pairs": create_byte_pair_tokenizer,
    "word suffixes": create_word_suffix_tokenizer,
    "stripping": create_stripping_tokenizer,
}


MODEL_FILE_SOURCE = f"""
import argparse, sys
sys.path.append({str(ROOT)!r})
from sibling import TEXT, CustomModel, create_character_tokenizer, create_word_tokenizer
from minigpt import wrap

argparse.ArgumentParser().parse_args()
print("step 0: loss 4.2")
size, encode, decode = create_character_tokenizer()
model = CustomModel(size)
lm = wrap(model, encode, decode, block_size=12, text=TEXT, name="내 모델")
size, encode, decode = create_word_tokenizer()
words = wrap(CustomModel(size), encode, decode, block_size=12)
if __name__ == "__main__":
    raise SystemExit("the __main__ block must not run")
"""


def write_model_file(directory):
    (directory / "sibling.py").write_text("from tests.support.custom_models import *")
    (directory / "my gpt.py").write_text(MODEL_FILE_SOURCE, encoding="utf-8-sig", newline="\r\n")
    return "my gpt.py:lm"


def wrap_custom_model(tokenizer=create_character_tokenizer, model=CustomModel, **options):
    size, encode, decode = tokenizer()
    return wrap(model(size), encode, decode, **{"block_size": CONTEXT} | options)


class Bigram(nn.Module):
    """Not a GPT. It caches a table on its first call, as models with RoPE do."""

    block_size, table = 4, None

    def __init__(self, format_output=lambda logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.scores, self.drop = nn.Embedding(7, 7), nn.Dropout(0.5)
        self.format_output = format_output

    def forward(self, idx):
        if self.table is None:
            self.table = torch.linspace(1, 2, self.block_size)[:, None]
        logits = self.drop(self.scores(idx) * self.table[: idx.size(1)]).cumsum(1)
        return self.format_output(logits)
