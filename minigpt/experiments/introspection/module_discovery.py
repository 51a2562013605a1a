"""Finding the parts of any transformer: by conventional names, or else by what they compute."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from minigpt.backends.adapter import Model
from minigpt.experiments.introspection.activation import NONLINEAR_FUNCTIONS
from minigpt.experiments.introspection.hooks import ModuleCall

_BLOCK_CLASS = re.compile(r".*(Block|Layer)")
_ATTENTION_NAME = re.compile(r".*att(n|ention).*|att|sa(_.*)?|mha", re.I)
_MLP_NAME = re.compile(r"mlp|ff(n|wd)?|feed_?forward|.*moe", re.I)
_MLP_LAYER_NAME = re.compile(
    r"(linear|fc)_?\d"
)  # directly in the block: nn.TransformerEncoderLayer
_POSITION_NAME = re.compile(r"(^|[._])(pos(?!t)|wpe)", re.I)
_STATISTIC_FUNCTIONS = {"layer_norm", "rms_norm", "mean", "var", "std", "norm", "normalize"}

Sublayers = dict[str, list[ModuleCall]]  # the calls that make up "attn" and "mlp"


def _has_matrix(module: nn.Module) -> bool:
    """A quantized Linear holds its matrix outside its parameters."""
    has_linear = any(hasattr(descendant, "in_features") for descendant in module.modules())
    return has_linear or any(parameter.ndim > 1 for parameter in module.parameters())


def is_normalization(call: ModuleCall) -> bool:
    return bool(call.function_names & _STATISTIC_FUNCTIONS) and not _has_matrix(call.module)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The largest group of sibling modules that consist of layers. A norm or Linear is no block."""

    def list_blocks(parent: nn.Module) -> list[nn.Module]:
        is_list = isinstance(parent, nn.ModuleList | nn.Sequential)
        return [
            child
            for child in parent.children()
            if (is_list or _BLOCK_CLASS.fullmatch(type(child).__name__))
            and any(map(_has_matrix, child.children()))
        ]

    def count_weights(blocks: list[nn.Module]) -> int:
        return sum(parameter.numel() for block in blocks for parameter in block.parameters())

    return max(map(list_blocks, model.modules()), key=count_weights)


def find_sublayers(block: ModuleCall) -> Sublayers:
    names = {module: name for name, module in block.module.named_modules()}

    def classify_call(call: ModuleCall) -> str | None:
        path = names.get(call.module, "")
        name, has_activation = path.rpartition(".")[2], call.function_names & NONLINEAR_FUNCTIONS
        if _MLP_NAME.fullmatch(name) or _MLP_LAYER_NAME.fullmatch(path):
            return "mlp"
        if _ATTENTION_NAME.fullmatch(name) and (call.children or call.has_attention):
            return "attn"
        if call.has_attention:
            return None if has_activation else "attn"  # with both, it contains both sublayers
        return "mlp" if has_activation and block.has_attention else None

    def search_children(parent: ModuleCall) -> Iterator[tuple[str, ModuleCall]]:
        for call in parent.children:
            if _has_matrix(call.module):
                role = classify_call(call)
                yield from [(role, call)] if role else search_children(call)

    found = list(search_children(block))
    return {role: [call for r, call in found if r == role] for role in ("attn", "mlp")}


def _find_token_embedding(model: Model) -> nn.Embedding | None:
    """Its rows may be padded beyond the vocabulary."""
    embeddings = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and not _POSITION_NAME.search(name)
        if module.num_embeddings >= model.vocab_size
    ]
    return min(embeddings, key=lambda embedding: embedding.num_embeddings, default=None)


def _find_output_layer(model: Model) -> nn.Linear | None:
    embedding = _find_token_embedding(model)
    sizes = model.vocab_size, embedding and embedding.num_embeddings
    linears = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features in sizes]
    return linears[-1] if linears else None


def count_parameters(model: Model, sublayers: Sequence[Sublayers]) -> Counter[str]:
    """By category. A shared parameter counts in the first category that has it."""

    def list_parameters(*modules: nn.Module | None) -> list[nn.Parameter]:
        return [p for module in modules if module is not None for p in module.parameters()]

    positions = [p for n, p in model.named_parameters() if p.ndim > 1 and _POSITION_NAME.search(n)]
    embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding))
    positions += list_parameters(*(m for m in embeddings if m.num_embeddings == model.block_size))
    categories = {
        "tok_emb": list_parameters(_find_token_embedding(model)),
        **{
            role: list_parameters(*(call.module for block in sublayers for call in block[role]))
            for role in ("attn", "mlp")
        },
        "pos_emb": positions,
        "norms": list_parameters(
            *(m for m in model.modules() if type(m).__name__.endswith("Norm"))
        ),
        "lm_head": list_parameters(_find_output_layer(model)),
        "other": list_parameters(model),
    }
    counts, counted = Counter({"tok_emb": 0, "pos_emb": 0}), set[nn.Parameter]()  # in table order
    for category, parameters in categories.items():
        counts[category] = sum(parameter.numel() for parameter in {*parameters} - counted)
        counted |= {*parameters}
    return +counts


def is_tied(model: Model) -> bool:
    embedding, output_layer = _find_token_embedding(model), _find_output_layer(model)
    return bool(embedding and output_layer and output_layer.weight is embedding.weight)
