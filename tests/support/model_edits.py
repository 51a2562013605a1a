"""Edits that a learner might make to the GPT, each as `edit(model, monkeypatch)`."""

import math
from contextlib import suppress

import torch
from torch import nn
from torch.nn import functional as F

from minigpt import GPT
from minigpt.model import Attention, Block, FeedForward

FORWARD, ATTENTION, LAYER_NORM = GPT.forward, F.scaled_dot_product_attention, torch.layer_norm


def forward_without_positions(self, idx, targets=None):
    x = self.tok_emb(idx)
    for block in self.blocks:
        x = block(x)
    return self.lm_head(self.ln_f(x)), None


def apply_sliding_window_attention(self, x):
    """Each token attends to itself and the two before it."""
    T = x.size(1)
    q, k, v = (t.unflatten(-1, (self.n_head, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
    allowed = torch.ones(T, T, dtype=torch.bool).tril().triu(-2)
    weights = (q @ k.mT / math.sqrt(q.size(-1))).masked_fill(~allowed, -math.inf).softmax(-1)
    return self.proj((weights @ v).transpose(1, 2).flatten(2))


def apply_block_in_place(self, x):
    x += self.attn(self.ln1(x))
    x *= 2
    return x + self.mlp(self.ln2(x))


def apply_gelu_suppressing_errors(self, x):
    with suppress(Exception):
        x = x.clamp(-0.5, 0.5)
    return F.gelu(x)


def create_logits_edit(transform):
    """An edit of `GPT.forward` that returns transform(logits, idx)."""

    def forward(self, idx, targets=None):
        return transform(FORWARD(self, idx)[0], idx), None

    return lambda model, patch: patch.setattr(GPT, "forward", forward)


def create_attention_edit(**options):
    def attend(q, k, v, **kwargs):
        return ATTENTION(q, k, v, **kwargs | options)

    return lambda model, patch: patch.setattr(F, "scaled_dot_product_attention", attend)


def create_class_edit(module_class, forward):
    return lambda model, patch: patch.setattr(module_class, "forward", forward)


def register_global_hook(model, patch):
    hooks = nn.modules.module._global_forward_hooks
    patch.setitem(hooks, -1, lambda module, x, y: -y if module is model.ln_f else None)


EDITS = {
    "weights": lambda m, _: m.ln_f.weight.data.neg_(),
    "untied head": lambda m, _: setattr(m.lm_head, "weight", nn.Parameter(-m.tok_emb.weight)),
    "one block fewer": lambda m, _: m.blocks.pop(1),
    "blocks swapped": lambda m, _: m.blocks.append(m.blocks.pop(0)),
    "relu module": lambda m, _: [setattr(b.mlp, "gelu", nn.ReLU()) for b in m.blocks],
    "tanh module": lambda m, _: setattr(m.blocks[0].mlp, "gelu", nn.Tanh()),
    "unknown module": lambda m, _: setattr(m.blocks[0].mlp, "gelu", nn.Softplus()),
    "no norm": lambda m, _: setattr(m.blocks[0], "ln1", nn.Identity()),
    "eps": lambda m, _: setattr(m.blocks[0].ln1, "eps", 1.0),
    "heads": lambda m, _: setattr(m.blocks[0].attn, "n_head", 1),
    "shorter context": lambda m, _: setattr(m, "block_size", 3),
    "one block's forward": lambda m, _: setattr(m.blocks[0], "forward", lambda x: 3 * x),
    "hook on the model": lambda m, _: m.register_forward_hook(lambda _, x, y: (-y[0], None)),
    "hook on a layer": lambda m, _: m.ln_f.register_forward_pre_hook(lambda _, x: x[0].flip(-1)),
    "global hook": register_global_hook,
    "F.gelu": lambda _, patch: patch.setattr(F, "gelu", lambda x, **_: F.relu(x)),
    "below F": lambda _, patch: patch.setattr(torch, "layer_norm", lambda *a: 2 * LAYER_NORM(*a)),
    "attention scale": create_attention_edit(scale=0.01),
    "no causal mask": create_attention_edit(is_causal=False),
    "manual attention": create_class_edit(Attention, apply_sliding_window_attention),
    "no positions": create_class_edit(GPT, forward_without_positions),
    "no residuals": create_class_edit(Block, lambda b, x: b.mlp(b.ln2(b.attn(b.ln1(x))))),
    "in place": create_class_edit(Block, apply_block_in_place),
    "no activation": create_class_edit(FeedForward, lambda f, x: f.down(f.up(x))),
    "non-causal activation": create_class_edit(
        nn.GELU, lambda _, x: F.gelu(x) - x.mean(1, keepdim=True)
    ),
    "mixes rows": create_class_edit(nn.GELU, lambda _, x: F.gelu(x) - 0.1 * x.mean((0, 1))),
    "by keyword": create_class_edit(nn.GELU, lambda _, x: F.gelu(x).add(other=x)),
    "catches errors": create_class_edit(nn.GELU, apply_gelu_suppressing_errors),
    "TorchScript": lambda m, _: setattr(m.blocks[0], "mlp", torch.jit.script(m.blocks[1].mlp)),
    "cuts tokens itself": create_logits_edit(
        lambda y, idx: y.masked_fill(y < y.amax(-1, True), -math.inf)
    ),
    "scaled logits": create_logits_edit(lambda y, idx: y / 5),
    # A short or fixed verification input would not reveal these edits.
    "only when long": create_logits_edit(lambda y, idx: y * -1 if idx.size(1) > 20 else y),
    "only at one length": create_logits_edit(lambda y, idx: y * -1 if idx.shape[1] == 21 else y),
    "scaled by length": create_logits_edit(lambda y, idx: y / math.sqrt(idx.size(1))),
    "only after a space": create_logits_edit(lambda y, idx: y * -1 if idx[0, -1] == 1 else y),
    "last tokens only": create_class_edit(nn.GELU, lambda _, x: F.gelu(x) * len(x[0, -9:]) / 3),
}
