"""Converts state dicts that use a tutorial's, nanoGPT's or GPT-2's weight names to our GPT."""

import re
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from os.path import commonprefix
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minigpt.errors import InputError
from minigpt.models import architecture_detection as detection
from minigpt.models.checkpoint import build_model, check_finite
from minigpt.models.info import LanguageModel, ModelSize, create_model_info
from minigpt.models.torch_files import find_values, iterate_dicts, read_torch_file
from minigpt.models.vocabulary import find_saved_vocabularies, list_text_forms, list_vocabularies
from minigpt.settings import GPTConfig
from minigpt.text import corpus
from minigpt.tokenizer import CharTokenizer

_RENAME_RULES = {
    r"^((_orig_mod|module|transformer)\.)+": "",
    # nanoGPT and GPT-2
    r"^wte\.": "tok_emb.",
    r"^wpe\.": "pos_emb.",
    r"^h\.": "blocks.",
    r"\.ln_([12])\.": r".ln\1.",
    r"\.attn\.c_attn\.": ".attn.qkv.",
    r"\.attn\.(c_proj|out_proj)\.": ".attn.proj.",
    r"\.mlp\.(c_fc|0)\.": ".mlp.up.",
    r"\.mlp\.(c_proj|2)\.": ".mlp.down.",
    # nn.MultiheadAttention keeps queries, keys and values in one matrix, as we do
    r"\.attn\.in_proj_": ".attn.qkv.",
}
_CAUSAL_MASK_PATTERN = re.compile(r"blocks\.\d+\.(mask|attn\.(masked_)?bias)")
_WEIGHT_NAME_PATTERN = re.compile(
    r"(tok_emb|pos_emb|ln_f|lm_head|blocks\.\d+\.(ln[12]|attn\.(qkv|proj)|mlp\.(up|down)))"
    r"\.(weight|bias)"
)
_N_HEAD_KEYS = ("n_head", "n_heads", "num_heads", "nhead")


def rename_weights(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Map the keys to our weight names, and drop the causal masks, which are not weights."""
    renamed = {}
    for name, tensor in state_dict.items():
        for pattern, replacement in _RENAME_RULES.items():
            name = re.sub(pattern, replacement, name)
        if not _CAUSAL_MASK_PATTERN.fullmatch(name):
            renamed[name] = tensor
    return renamed


def _find_state_dict(saved: Any, path: Path) -> dict[str, Tensor]:
    """Return the dict with the most tensors: `saved` or one nested in it. "model" wins a tie."""
    preferred = find_values(saved, "model", "state_dict", "model_state_dict")
    candidates = [
        {str(name): value.detach() for name, value in entries.items() if isinstance(value, Tensor)}
        for entries in [*preferred, *iterate_dicts(saved)]
        if isinstance(entries, dict)
    ]
    if not (state_dict := max(candidates, key=len, default=None)):
        raise InputError("import_no_weights", path=path)
    return state_dict


def _strip_common_prefix(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Remove the attribute names of wrapper modules, such as Lightning's "model."."""
    prefix_length = commonprefix(list(state_dict)).rfind(".") + 1  # noqa: RUF071 (not paths)
    return {name[prefix_length:]: tensor for name, tensor in state_dict.items()}


def _convert_weights(state_dict: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    for name in state_dict:
        if not all(map(_WEIGHT_NAME_PATTERN.fullmatch, rename_weights({name: state_dict[name]}))):
            raise InputError("import_layout", path=path, tensor=name)
    weights = rename_weights(state_dict)
    check_finite(weights, path)
    head, head_bias = weights.pop("lm_head.weight", None), weights.pop("lm_head.bias", None)
    if head is not None:  # safetensors stores a tied matrix once, under either name
        weights.setdefault("tok_emb.weight", head)
    for required_name in ("tok_emb.weight", "pos_emb.weight", "blocks.0.attn.qkv.weight"):
        if weights.get(required_name, torch.empty(0)).ndim != 2:
            raise InputError("import_missing", path=path, tensor=required_name)
    untied = head is not None and not torch.equal(head, weights["tok_emb.weight"])
    if untied or (head_bias is not None and head_bias.any()):
        raise InputError("import_untied", path=path)
    for name, tensor in list(weights.items()):
        if name.startswith(("blocks.", "ln_f.")) and name.endswith(".weight"):
            # A missing bias is equivalent to a zero bias.
            weights.setdefault(name.removesuffix("weight") + "bias", torch.zeros(tensor.shape[:1]))
    return weights


def _select_vocabulary(
    saved: Any, config: GPTConfig, weights: Mapping[str, Tensor], text_file: corpus.TextFile
) -> tuple[Tensor, CharTokenizer, str]:
    """Return the training split's ids, the tokenizer and the text form that fit the model best."""

    def compute_loss(candidate: tuple[Tensor, CharTokenizer, str]) -> float:
        truncated = detection.truncate_vocabulary(config, weights, candidate[1].vocab_size)
        return detection.evaluate_candidate(*truncated, candidate[0]).loss

    candidates = []
    for tokenizer, text in list_vocabularies(saved, list_text_forms(text_file), config.vocab_size):
        train_text, _ = corpus.split_train_validation(text)
        candidates.append((torch.from_numpy(tokenizer.encode_array(train_text)), tokenizer, text))
    ids, tokenizer, text = min(candidates, key=compute_loss) if candidates[1:] else candidates[0]
    if (size := tokenizer.vocab_size) < config.vocab_size:
        is_padded = detection.verify_padding(config, weights, ids, size)
        is_saved = list(tokenizer.characters) in find_saved_vocabularies(saved)
        if not (is_saved if is_padded is None else is_padded):
            raise InputError("import_vocabulary", saved=config.vocab_size, found=size)
    return ids, tokenizer, text


def _convert_checkpoint(
    path: Path, text_file: corpus.TextFile | None, n_head: int | None, is_layer_norm: bool
) -> tuple[LanguageModel, bool]:
    saved = read_torch_file(path)
    state_dict = _strip_common_prefix(_find_state_dict(saved, path))
    weights = _convert_weights(state_dict, path)
    head_counts = (n for n in find_values(saved, *_N_HEAD_KEYS) if isinstance(n, Integral))
    saved_n_head = next(map(int, head_counts), None)
    if None not in (n_head, saved_n_head) and n_head != saved_n_head:
        raise InputError("import_heads_differ", path=path, saved=saved_n_head, given=n_head)
    n_head = saved_n_head if n_head is None else n_head
    vocab_size, d_model = weights["tok_emb.weight"].shape
    n_layer = len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
    sizes = vocab_size, len(weights["pos_emb.weight"]), d_model
    config = GPTConfig(*sizes, n_head=1 if n_head is None else n_head, n_layer=n_layer)
    build_model(config, weights, path)  # raises if a shape is wrong
    if text_file is None:
        raise InputError("import_needs_text")

    ids, tokenizer, text = _select_vocabulary(saved, config, weights, text_file)
    config, weights = detection.truncate_vocabulary(config, weights, tokenizer.vocab_size)
    n_head, is_trained = detection.detect_head_count(
        config, weights, ids, n_head, tokenizer.get_label
    )
    config = replace(config, n_head=n_head)
    if not (is_layer_norm or "ln_f.bias" in rename_weights(state_dict)):
        # nanoGPT saves `bias=False`, which selects its LayerNorm without a bias.
        is_declared = any(value is False for value in find_values(saved, "bias"))
        detection.check_layer_norm(config, weights, ids, is_declared)
    info = create_model_info(str(path), ModelSize.from_config(config), tokenizer, text)
    return LanguageModel(build_model(config, weights, path), info), is_trained


def import_checkpoint(
    path: Path, text_file: corpus.TextFile | None, n_head: int | None, is_layer_norm: bool = False
) -> tuple[LanguageModel, bool]:
    """Return the model, and whether it is trained enough for the text to confirm the conversion."""
    try:
        return _convert_checkpoint(path, text_file, n_head, is_layer_norm)
    except InputError as error:
        raise InputError("import_refused", reason=error) from None
