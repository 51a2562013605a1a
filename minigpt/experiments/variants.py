"""Ablation variants of the GPT. Each function modifies an untrained model in place."""

from collections.abc import Callable

from torch import Tensor, nn

from minigpt.model import GPT, Block


def _get_blocks(model: GPT) -> list[Block]:
    return [module for module in model.modules() if isinstance(module, Block)]


class _BlockWithoutResidual(Block):
    """Each sublayer's output replaces `x`, instead of being added to it."""

    def forward(self, x: Tensor) -> Tensor:
        x = self.drop(self.attn(self.ln1(x)))
        return self.drop(self.mlp(self.ln2(x)))


def whole(model: GPT) -> None:
    """The baseline: the unmodified model."""


def no_residual(model: GPT) -> None:
    for block in _get_blocks(model):
        block.__class__ = _BlockWithoutResidual


def no_gelu(model: GPT) -> None:
    for block in _get_blocks(model):
        block.mlp.add_module("gelu", nn.Identity())


def no_layer_norm(model: GPT) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.LayerNorm):
            model.set_submodule(name, nn.Identity())


def narrow(model: GPT) -> None:
    """The MLP keeps the first C of its 4C hidden units."""
    C = model.config.d_model
    for block in _get_blocks(model):
        up, down = block.mlp.up, block.mlp.down
        up.weight, up.bias = nn.Parameter(up.weight[:C].clone()), nn.Parameter(up.bias[:C].clone())
        down.weight = nn.Parameter(down.weight[:, :C].clone())
        up.out_features = down.in_features = C


def relu(model: GPT) -> None:
    for block in _get_blocks(model):
        block.mlp.add_module("gelu", nn.ReLU())


VARIANTS: dict[str, Callable[[GPT], None]] = {
    fn.__name__: fn for fn in (whole, no_residual, no_gelu, no_layer_norm, narrow, relu)
}
