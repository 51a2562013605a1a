"""`import` reproduces the original model's logits and vocabulary, or reports why it cannot.

Each import evaluates about 50 candidate models, so most parameter values are in the slow tier.
"""

import copy
import math
import unicodedata
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from minigpt import load
from minigpt.experiments.prompts import build_prompt
from minigpt.models import architecture_detection
from minigpt.models.architecture_detection import evaluate_candidate
from minigpt.models.importers import import_checkpoint
from minigpt.text.corpus import read_file
from tests.models.helpers import mark_slow
from tests.support.processes import MINIGPT, check_output, run_command
from tests.support.references import get_gpt2_state_dict
from tests.support.tutorial_model import PROSE, TEXT, TutorialGPT, train_tutorial_model

IDX = torch.arange(16)[None]


@pytest.fixture
def import_model(tmp_path):
    def save_and_import(content, text=PROSE, n_head=None, is_layer_norm=False):
        path, text_file = tmp_path / "ckpt.pt", tmp_path / "text.txt"
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        text_file.write_bytes(text.encode() if isinstance(text, str) else text or b"")
        file = read_file(text_file, min_length=20) if text else None
        return import_checkpoint(path, file, n_head, is_layer_norm)[0]

    torch.manual_seed(0)
    return save_and_import


def raises_import_error(message):
    return pytest.raises(ValueError, match=rf"{message}.*\n.*wrap\(model, encode, decode\)")


def assert_same_logits(lm, expected):
    torch.testing.assert_close(lm.model(IDX)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "prefix", ["model._orig_mod.", *mark_slow("", "module._orig_mod.", "model.", "net.gpt.")]
)
def test_import_detects_head_count(import_model, prefix):
    state_dict = {prefix + k: v for k, v in train_tutorial_model().state_dict().items()}
    assert_same_logits(import_model(state_dict), train_tutorial_model()(IDX))


@pytest.mark.parametrize("seed", [0, *mark_slow(1, 2)])
@pytest.mark.parametrize("steps", [10, *mark_slow(0, 1, 3, 30, 100)])
def test_import_accepts_barely_trained_model(import_model, steps, seed):
    original = train_tutorial_model(steps, seed)
    assert_same_logits(import_model(original.state_dict(), n_head=3), original(IDX))


def test_untrained_model_with_default_init_requires_n_head(import_model):
    original = TutorialGPT()
    assert_same_logits(import_model(original.state_dict(), n_head=3), original(IDX))
    with raises_import_error("Add --n-head"):
        import_model(original.state_dict())


@pytest.mark.parametrize("n_head", [None, 3])
@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ({"activation": nn.ReLU}, "ReLU"),
        ({"activation": nn.SiLU}, "SiLU"),
        ({"post_norm": True}, "post-norm"),
        ({"norm": nn.RMSNorm}, "RMSNorm instead"),
        ({"parallel": True}, "in parallel"),
        ({"activation": nn.Tanh}, "tanh"),
    ],
)
@pytest.mark.slow  # trains one model per architecture
def test_import_rejects_other_architecture(import_model, architecture, message, n_head):
    with raises_import_error(message):
        import_model(train_tutorial_model(**architecture).state_dict(), n_head=n_head)


@pytest.mark.parametrize(("factor", "message"), [(8**-0.5, "unscaled"), (3**0.5, "d_model")])
def test_import_rejects_other_attention_scale(import_model, factor, message):
    """Scaling the queries by `factor` gives an equivalent model under the other attention scale."""
    state_dict = copy.deepcopy(train_tutorial_model().state_dict())
    for name in (name for name in state_dict if "in_proj" in name):
        state_dict[name][:24] *= factor
    with raises_import_error(message):
        import_model(state_dict, n_head=3)


@pytest.mark.slow
def test_import_rejects_interleaved_qkv_and_scaled_embeddings(import_model):
    """Each edit of the weights gives an equivalent model under the other architecture."""
    original = train_tutorial_model().state_dict()
    order = torch.arange(72).view(3, 3, 8).transpose(0, 1).flatten()
    interleaved = {name: w[order] for name, w in original.items() if "in_proj" in name}
    with raises_import_error("interleaved per head"):
        import_model(original | interleaved, n_head=3)
    scaled = {name: original[name] / 24**0.5 for name in ("tok_emb.weight", "lm_head.weight")}
    scaled |= {name: original[name] * 24**0.5 for name in ("ln_f.weight", "ln_f.bias")}
    with raises_import_error("embeddings multiplied"):
        import_model(original | scaled, n_head=3)


@pytest.mark.parametrize("steps", [30, *mark_slow(0, 3, 100)])
def test_import_rejects_barely_trained_rms_norm_model(import_model, steps):
    with raises_import_error("RMSNorm"):
        import_model(train_tutorial_model(steps, norm=nn.RMSNorm).state_dict(), n_head=3)


@pytest.mark.slow
def test_import_accepts_layer_norm_without_bias(import_model):
    norm = partial(nn.LayerNorm, bias=False)
    original = train_tutorial_model(norm=norm)
    assert_same_logits(import_model(original.state_dict()), original(IDX))
    original = train_tutorial_model(10, norm=norm)
    with raises_import_error("add --layer-norm"):
        import_model(original.state_dict(), n_head=3)
    assert_same_logits(import_model(original.state_dict(), PROSE, 3, True), original(IDX))
    saved = {"model": original.state_dict(), "model_args": {"n_head": 3, "bias": False}}
    assert_same_logits(import_model(saved), original(IDX))


@pytest.mark.parametrize(
    ("gain", "is_inferred"), [(0.02, False), pytest.param(0.04, True, marks=pytest.mark.slow)]
)
def test_head_count_is_inferred_only_from_a_wide_margin(
    import_model, monkeypatch, gain, is_inferred
):
    def favor_six_heads(config, weights, ids, *arguments):
        candidate = evaluate_candidate(replace(config, n_head=3), weights, ids, *arguments)
        losses = candidate.losses - gain * (config.n_head == 6)
        return candidate._replace(n_head=config.n_head, losses=losses)

    monkeypatch.setattr(architecture_detection, "evaluate_candidate", favor_six_heads)
    state_dict = train_tutorial_model().state_dict()
    if is_inferred:
        assert import_model(state_dict).model.config.n_head == 6
        return
    with raises_import_error("Add --n-head"):
        import_model(state_dict)
    assert import_model(state_dict, n_head=3).model.config.n_head == 3


@pytest.mark.parametrize("saved", [{}, *mark_slow({"chars": sorted(set(PROSE))})])
def test_import_removes_vocabulary_padding(import_model, saved):
    original = train_tutorial_model()
    weight = torch.cat([original.tok_emb.weight, 0.02 * torch.randn(9, 24)])
    state_dict = original.state_dict() | {"tok_emb.weight": weight, "lm_head.weight": weight}
    assert_same_logits(import_model(saved | {"model": state_dict}), original(IDX))


@pytest.mark.parametrize("missing", ["t", *mark_slow("a", "q", "rs", "\n")])
def test_text_that_lacks_characters_is_not_mistaken_for_padding(import_model, missing):
    words = [word for word in PROSE.split(" ") if not set(word) & set(missing)]
    text = " ".join([*words, *sorted(set(PROSE) - set(missing))])
    with raises_import_error(f"23 tokens, but the text has {23 - len(missing)}"):
        import_model(train_tutorial_model().state_dict(), text, n_head=3)


@pytest.mark.parametrize("n_head", [2, *mark_slow(1, 4, 6, 24)])
def test_import_rejects_wrong_head_count(import_model, n_head):
    with raises_import_error(f"3 heads, not {n_head}"):
        import_model(train_tutorial_model().state_dict(), n_head=n_head)


def permute_token_ids(order):
    """Return the trained state dict in which token id i has the weights of id `order[i]`."""
    state_dict = train_tutorial_model().state_dict()
    weight = state_dict["tok_emb.weight"][order]
    return state_dict | {"tok_emb.weight": weight, "lm_head.weight": weight}


@pytest.mark.slow
def test_unsorted_vocabulary_requires_saved_tokens(import_model):
    order = torch.randperm(23)
    state_dict, chars = permute_token_ids(order), "".join(sorted(set(PROSE))[i] for i in order)
    with raises_import_error("worse than guessing"):
        import_model(state_dict, n_head=3)
    for saved in (
        {"stoi": {char: i for i, char in sorted(enumerate(chars), key=lambda pair: pair[1])}},
        {"meta": {"itos": dict(enumerate(chars))}},
        {"chars": list(chars)},
        {"chars": np.array(list(chars))},
    ):
        assert import_model({"model": state_dict} | saved).tokenizer.characters == chars
    with raises_import_error("saved vocabulary lacks: !"):
        import_model({"model": state_dict, "chars": chars}, PROSE + "!")
    with raises_import_error("the token the"):
        import_model({"model": state_dict, "vocab": ["the", *chars[1:]]})


@pytest.mark.parametrize("n_head", [None, 3])
@pytest.mark.parametrize(
    "order", [[1, 0], *mark_slow([0, 1, 6, 3, 4, 5, 2], [0, 1, 3, 4, 2])], ids=str
)
def test_import_rejects_nearly_sorted_vocabulary(import_model, order, n_head):
    state_dict = permute_token_ids([*order, *range(len(order), 23)])
    with raises_import_error("another order"):
        import_model(state_dict, n_head=n_head)


def replace_last_letters(*replacements):
    """Replace the last letters of PROSE's alphabet. The sort order is kept, so the weights fit."""
    return PROSE.translate(dict(zip(b"stu"[-len(replacements) :], replacements, strict=True)))


@pytest.mark.parametrize(
    ("text", "prompt_text"),
    [
        ("\ufeff" + replace_last_letters("\ufeff"), "a"),  # `open` keeps the byte-order mark
        (replace_last_letters("\u0301"), "é"),  # decomposed
        (replace_last_letters("\u1100", "\u1161"), "가"),
        (replace_last_letters("\u9f8d", "\uf914"), "\u6a02"),  # NFC would swap their order
    ],
    ids=["BOM", "accents", "Hangul", "Hanja"],
)
def test_import_keeps_bom_and_unicode_form_of_vocabulary(import_model, text, prompt_text):
    lm = import_model(train_tutorial_model().state_dict(), text)
    assert lm.tokenizer.characters == "".join(sorted(set(text)))
    prompt = build_prompt(lm.info, prompt_text)
    assert unicodedata.normalize("NFC", prompt.text) == prompt_text and not prompt.notices


@pytest.mark.parametrize("encoding", ["utf-16", *mark_slow("utf-8", "utf-8-sig", "cp949")])
@pytest.mark.parametrize("form", ["NFD", *mark_slow("NFC")])
def test_import_is_independent_of_text_encoding(import_model, encoding, form):
    text = PROSE.translate(
        dict(zip(TEXT[:21].encode(), "가고그기나는다도를리모사서아어에은을의이하", strict=True))
    )
    saved = unicodedata.normalize("NFC" if encoding == "cp949" else form, text)
    lm = import_model(
        train_tutorial_model().state_dict(), saved.replace("\n", "\r\n").encode(encoding)
    )
    assert lm.tokenizer.characters == "".join(sorted(set(text)))


@pytest.mark.parametrize("bias", [False, *mark_slow(True)])
def test_import_reads_nanogpt_checkpoint(import_model, bias):
    model = import_model(train_tutorial_model().state_dict()).model
    for name, parameter in model.named_parameters():
        parameter.data.mul_(bias or not name.endswith("bias"))
    state_dict = {
        f"_orig_mod.{k}": v
        for k, v in get_gpt2_state_dict(model).items()
        if bias or "bias" not in k
    }
    state_dict["_orig_mod.transformer.h.0.attn.bias"] = torch.ones(1, 1, 16, 16).tril()
    model_args = {"n_head": 3, "bias": bias}
    saved = {"optimizer": {"state": {}}, "model": state_dict, "model_args": model_args}
    assert_same_logits(import_model(saved), model(IDX)[0])
    with raises_import_error("says it has 3 heads, not 4"):
        import_model(saved, n_head=4)


def test_import_allows_metadata_next_to_weights(import_model):
    original = train_tutorial_model(3)
    args = Namespace(num_heads=np.int64(3), out=Path("runs"))
    metadata = {"loss": np.float64(1.5), "losses": np.ones(3, np.float32), "args": args}
    metadata |= {"torch": torch.__version__, "ema": train_tutorial_model(10).state_dict()}
    assert_same_logits(import_model(metadata | {"model": original.state_dict()}), original(IDX))


def test_import_reads_tied_weights_from_safetensors(import_model, tmp_path):
    safetensors.torch.save_model(train_tutorial_model(3), tmp_path / "m", metadata={"n_head": "3"})
    assert_same_logits(import_model((tmp_path / "m").read_bytes()), train_tutorial_model(3)(IDX))


NAN_WEIGHT = torch.full((23, 24), math.nan)


@pytest.mark.parametrize(
    ("extra", "text", "n_head", "message"),
    [
        ({}, None, 3, "--text"),
        ({}, PROSE, 5, "multiple of n_head"),
        ({}, PROSE + "!", 3, "23 tokens, but the text has 24"),
        ({"lm_head.weight": torch.ones(23, 24)}, PROSE, 3, "ties lm_head"),
        ({"lm_head.weight": NAN_WEIGHT, "tok_emb.weight": NAN_WEIGHT}, PROSE, 3, "NaN"),
        (
            {"layers.0.ln1.weight": torch.ones(24)},
            PROSE,
            3,
            "no parameter of our GPT: layers.0.ln1.weight",
        ),
        ({"pos_emb.weight": torch.ones(2)}, PROSE, 3, "needs: pos_emb"),
        ({"ln_f.weight": torch.ones(2)}, PROSE, 3, "should have shape"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_import_rejects_mismatched_input(import_model, extra, text, n_head, message):
    with raises_import_error(message):
        import_model(TutorialGPT().state_dict() | extra, text, n_head)


def test_import_identifies_file_without_state_dict(import_model, tmp_path):
    torch.save(TutorialGPT().state_dict(), tmp_path / "complete")
    for content, message in [
        (TutorialGPT(), "Python objects .*Tutorial.*state_dict"),
        ((tmp_path / "complete").read_bytes()[:999], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:1\n", "git lfs pull"),
        (b"<!doctype html>", "not a torch checkpoint"),
        ([1, 2], "no state dict"),
    ]:
        with raises_import_error(message):
            import_model(content)
    with raises_import_error("pass it as --model"):
        import_checkpoint(tmp_path, None, None)


@pytest.mark.subprocess
def test_import_command_writes_checkpoint(tmp_path, text_file):
    output_path, text = tmp_path / "m.safetensors", replace_last_letters("\u0301")
    text_file.write_bytes(text.encode())
    command = [*MINIGPT, "import", tmp_path / "ckpt.pt", "--out", output_path, "--text", text_file]
    torch.save(
        {"epoch": 3, "model_state_dict": train_tutorial_model().state_dict()}, tmp_path / "ckpt.pt"
    )
    result = run_command(*command, "--n-head", 2)
    assert result.returncode == 1 and not output_path.exists()
    assert "3 heads, not 2" in result.stderr and "wrap(" in result.stderr
    assert "Validation loss" in check_output(*command)
    assert load(output_path).tokenizer.encode("\n a") == [0, 1, 2]
    assert_same_logits(load(output_path), train_tutorial_model()(IDX))
