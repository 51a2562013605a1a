"""The GPT, top to bottom: attention, feed-forward, block, model.

`GPT.forward` is the only forward pass in the project. Edit it, and generation and the page follow.

Shapes: B rows in the batch, T tokens, C channels (`d_model`), H heads, V vocabulary size.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from minigpt.settings import GPTConfig


class Attention(nn.Module):
    """Each token gathers information from itself and the tokens before it."""

    def __init__(self, d_model: int, n_head: int) -> None:
        super().__init__()
        self.n_head = n_head
        self.qkv = nn.Linear(d_model, 3 * d_model)
        self.proj = nn.Linear(d_model, d_model)

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        qkv = self.qkv(x).view(B, T, 3, self.n_head, C // self.n_head)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()  # queries, keys, values: (B, H, T, C/H)
        # softmax(q @ k.mT / sqrt(C/H)) @ v, where no token may look at a later one
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.proj(y.transpose(1, 2).flatten(2))  # (B, H, T, C/H) -> (B, T, C)


class FeedForward(nn.Module):
    """Each token on its own: a wider layer, GELU, and back to the usual width."""

    def __init__(self, d_model: int, gelu: str) -> None:
        super().__init__()
        self.up = nn.Linear(d_model, 4 * d_model)
        self.gelu = nn.GELU(approximate="tanh" if gelu == "tanh" else "none")
        self.down = nn.Linear(4 * d_model, d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.gelu(self.up(x)))  # (B, T, C) -> (B, T, 4C) -> (B, T, C)


class Block(nn.Module):
    """Two updates, each computed from a normalized copy of `x` and added back to `x`."""

    def __init__(self, config: GPTConfig, dropout: float) -> None:
        super().__init__()
        self.ln1 = nn.LayerNorm(config.d_model)
        self.attn = Attention(config.d_model, config.n_head)
        self.ln2 = nn.LayerNorm(config.d_model)
        self.mlp = FeedForward(config.d_model, config.gelu)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attn(self.ln1(x)))
        return x + self.drop(self.mlp(self.ln2(x)))


class GPT(nn.Module):
    """Token ids (B, T) in, logits (B, T, V) out."""

    def __init__(
        self,
        vocab_size: int,
        block_size: int,
        d_model: int = 128,
        n_head: int = 4,
        n_layer: int = 4,
        dropout: float = 0.0,
        *,
        gelu: str = "exact",  # GPT-2 was trained with the "tanh" approximation
    ) -> None:
        super().__init__()
        self.config = GPTConfig(vocab_size, block_size, d_model, n_head, n_layer, gelu)
        self.vocab_size, self.block_size = vocab_size, block_size
        self.end_ids: frozenset[int] = frozenset()  # such as GPT-2's end-of-text: they end a text
        self.tok_emb = nn.Embedding(vocab_size, d_model)
        self.pos_emb = nn.Embedding(block_size, d_model)
        self.drop = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(self.config, dropout) for _ in range(n_layer))
        self.ln_f = nn.LayerNorm(d_model)
        self.lm_head = nn.Linear(d_model, vocab_size, bias=False)
        self.lm_head.weight = self.tok_emb.weight  # tied: one matrix reads and writes tokens

        # Small weights give near-equal logits, so the first loss is close to ln V.
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Logits at every position, and the loss if `targets` (already shifted) are given."""
        T = idx.size(1)
        if self.block_size < T:
            raise ValueError(
                f"The input has {T} tokens, but block_size is {self.block_size}. "
                f"Pass the last {self.block_size}: idx[:, -{self.block_size}:]."
            )
        positions = torch.arange(T, device=idx.device)
        x = self.drop(self.tok_emb(idx) + self.pos_emb(positions))  # (B, T) -> (B, T, C)
        for block in self.blocks:
            x = block(x)
        logits = self.lm_head(self.ln_f(x))  # (B, T, C) -> (B, T, V)
        if targets is None:
            return logits, None
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())
