"""A tutorial-style GPT and its training text, for the tests of `minigpt import`."""

import random
from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

TEXT = "abcdefghijklmnopqrstu \n" * 5  # 23 distinct characters

_rng = random.Random(0)
_WORDS = ["".join(_rng.choices(TEXT[:21], k=_rng.randint(3, 6))) for _ in range(60)]
PROSE = TEXT + " ".join(_rng.choices(_WORDS, k=4000))  # the same characters, in learnable words


class TutorialBlock(nn.Module):
    def __init__(self, activation, post_norm, parallel, norm):
        super().__init__()
        self.ln1, self.ln2, self.post_norm = norm(24), norm(24), post_norm
        self.parallel = parallel
        self.attn = nn.MultiheadAttention(24, 3, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(24, 96), activation(), nn.Linear(96, 24))
        self.register_buffer("mask", torch.ones(16, 16, dtype=torch.bool).triu(1))

    def attend(self, x):
        return self.attn(x, x, x, attn_mask=self.mask)[0]

    def forward(self, x):
        if self.post_norm:
            x = self.ln1(x + self.attend(x))
            return self.ln2(x + self.mlp(x))
        if self.parallel:
            return x + self.attend(self.ln1(x)) + self.mlp(self.ln2(x))
        x = x + self.attend(self.ln1(x))
        return x + self.mlp(self.ln2(x))


class TutorialGPT(nn.Module):
    def __init__(self, activation=nn.GELU, post_norm=False, parallel=False, norm=nn.LayerNorm):
        super().__init__()
        self.tok_emb, self.pos_emb = nn.Embedding(23, 24), nn.Embedding(16, 24)
        blocks = (TutorialBlock(activation, post_norm, parallel, norm) for _ in range(2))
        self.blocks = nn.Sequential(*blocks)
        self.ln_f, self.lm_head = norm(24), nn.Linear(24, 23, bias=False)
        self.lm_head.weight = self.tok_emb.weight

    def forward(self, idx):
        return self.lm_head(self.ln_f(self.blocks(self.tok_emb(idx) + self.pos_emb.weight)))


@cache
def train_tutorial_model(steps=400, seed=0, **architecture):
    """Train on PROSE, with its sorted characters as the vocabulary."""
    torch.manual_seed(seed)
    model, chars = TutorialGPT(**architecture), sorted(set(PROSE))
    for embedding in (model.tok_emb, model.pos_emb):
        nn.init.normal_(embedding.weight, std=0.02)
    windows = torch.tensor([chars.index(char) for char in PROSE]).unfold(0, 17, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (32,))]
        optimizer.zero_grad()
        F.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:]).backward()
        optimizer.step()
    return model
