"""Checks `wrap` against a reference loop over the original model, `encode` and `decode`."""

import copy
import json
from functools import partial

import pytest
import torch
from torch import nn

from minigpt import GPT, compare, generate, load, sweep, wrap
from minigpt.experiments.introspection import inspect_forward_pass
from minigpt.experiments.prompts import build_prompt
from minigpt.ui.playground.controls import get_example_prompts
from tests.support.custom_models import (
    CONTEXT,
    MODELS,
    TEXT,
    TOKENIZERS,
    CustomModel,
    create_byte_pair_tokenizer,
    create_character_tokenizer,
    create_punctuation_tokenizer,
    create_stripping_tokenizer,
    create_word_suffix_tokenizer,
    create_word_tokenizer,
    wrap_custom_model,
    write_model_file,
)
from tests.support.inputs import join_notices
from tests.support.processes import MINIGPT, ROOT, check_output, run_command
from tests.support.references import PRESET_KNOBS, generate_reference


def generate_with_original_model(model, ids, steps, seed, **knobs):
    def forward(idx):
        output = model(idx)
        output = getattr(output, "logits", output)
        return (output[0] if isinstance(output, tuple) else output).float()

    forward.block_size = CONTEXT
    model = copy.deepcopy(model).eval()
    return generate_reference(forward, ids, steps, seed, **knobs)


@pytest.mark.parametrize("layout", MODELS)
def test_wrapped_model_matches_reference_and_is_not_modified(layout):
    vocab_size, encode, decode = create_character_tokenizer()
    model = MODELS[layout](vocab_size)
    state_dict, attributes = copy.deepcopy(model.state_dict()), set(vars(model))
    table = compare(wrap(model, encode, decode, CONTEXT), "the ", 20, runs=2)
    assert list(table.text) == [
        decode(generate_with_original_model(model, encode("the "), 20, seed, **knobs))
        for knobs in PRESET_KNOBS.values()
        for seed in (0, 1)
    ]
    torch.testing.assert_close(model.state_dict(), state_dict, atol=0, rtol=0)
    assert set(vars(model)) == attributes and all(m.training for m in model.modules())


@pytest.mark.parametrize("kind", [*TOKENIZERS, "strict bytes"])
def test_completion_matches_decode_of_any_tokenizer(kind):
    vocab_size, encode, decode = TOKENIZERS.get(kind, create_byte_pair_tokenizer)()
    wrapped_decode = decode
    if kind == "strict bytes":
        wrapped_decode = create_byte_pair_tokenizer("strict")[2]
    model, ids = CustomModel(vocab_size), encode("the cat")
    lm = wrap(model, encode, wrapped_decode, CONTEXT)
    table = sweep(lm, "the cat", 30, runs=3, temperatures=[1])
    for seed in range(3):
        new_ids = generate_with_original_model(model, ids, 30, seed)
        new_ids = [i for i in new_ids if i < 261]  # the byte-pair tokenizer has 261 tokens
        assert ("the cat" + table.text[seed]).rstrip() == decode(ids + new_ids).rstrip()


def test_wrap_shares_weights_with_original_model():
    lm = wrap_custom_model()
    before = compare(lm, "a", 8).text[0]
    lm.model.inner.out.bias.data[lm.tokenizer.encode("c")] = 99
    assert before != compare(lm, "a", 8).text[0] == "c" * 8


def test_wrapped_gpt_matches_loaded_gpt(shakespeare):
    lm = wrap(shakespeare.model, shakespeare.tokenizer.encode, shakespeare.tokenizer.decode)
    assert list(compare(lm, "My ").text) == list(compare(shakespeare, "My ").text)
    assert lm.info.size.estimate_gflop(20, 200, 16) == pytest.approx(
        shakespeare.info.size.estimate_gflop(20, 200, 16), rel=0.02
    )
    expected, actual = (inspect_forward_pass(m, [1, 2, 3], 1, 0) for m in (shakespeare, lm))
    assert expected == actual


def test_cost_estimates_follow_parameters_and_kv_cache():
    uncached, cached = (
        wrap_custom_model(model=MODELS[name]) for name in ("mixes batch rows", "fused attention")
    )
    body, head = sum(p.numel() for p in uncached.model.inner.stack.parameters()), 16 * 23
    assert uncached.tokenizer.vocab_size == 23
    # The five generation steps process 10 + 11 + 12 + 12 + 12 = 57 tokens.
    assert uncached.info.size.estimate_gflop(10, 5, 3) == pytest.approx(
        3 * 57 * 2 * (body + head) / 1e9
    )
    assert cached.info.size.estimate_cache_bytes(5, 3) == 15 * 2 * 2 * 16 * 4


def test_text_argument_provides_word_list_and_reference_metrics():
    with_text, without_text = wrap_custom_model(text=TEXT), wrap_custom_model()
    assert {"cat", "고양이가"} <= set(with_text.info.words)
    assert with_text.info.reference.broken_words == 0
    assert compare(with_text, "a").broken_words.max() > 0.5
    assert compare(without_text, "a").broken_words.isna().all()


@pytest.mark.parametrize(
    ("tokenizer", "prompt_text", "expected", "notice"),
    [
        (create_character_tokenizer, "The cät!", "the cat", "T → t, ä → a"),
        (create_character_tokenizer, "the ", "the ", ""),
        (create_word_tokenizer, "the rat sat", "the sat", "vocabulary: rat"),
        (create_punctuation_tokenizer, "the rat, cat,rat .", "the, cat,.", "vocabulary: rat"),
        (create_word_suffix_tokenizer, "the cat sat", "the cat sat", ""),
        (create_stripping_tokenizer, "the cat\nsat", "the cat\nsat", ""),
        (create_word_tokenizer, "the cat ", "the cat", "The trailing space"),
        (lambda: create_word_tokenizer("<unk>"), "the rat", "the <unk>", "as “the <unk>”"),
        (create_byte_pair_tokenizer, "한 😀 the ", "한 😀 the", "The trailing space"),
        (create_byte_pair_tokenizer, "", "\n", "starts from ↵"),
    ],
)
def test_every_prompt_change_has_a_notice(tokenizer, prompt_text, expected, notice):
    prompt = build_prompt(wrap_custom_model(tokenizer).info, prompt_text)
    assert prompt.text == expected
    assert notice in join_notices(prompt) and bool(notice) == bool(prompt.notices)


@pytest.mark.parametrize(
    "text",
    ["床前明月光，疑是地上霜。" * 50, "GATTACA" * 99, "3141592653" * 50, TEXT],
    ids=["Chinese", "DNA", "digits", "words"],
)
@pytest.mark.parametrize("pass_text", [True, False])
def test_example_prompts_encode_unchanged(text, pass_text):
    tokenizer = partial(create_character_tokenizer, text)
    info = wrap_custom_model(tokenizer, text=text if pass_text else None).info
    examples = get_example_prompts(info)
    assert all(build_prompt(info, example).text == example for example in examples if example)
    if pass_text and not text.isdecimal():
        assert examples != [""]


def test_inspection_finds_modules_with_other_names():
    lm = wrap_custom_model()
    inspection = inspect_forward_pass(lm, [1, 2, 3], 1, 0)
    assert len(inspection["attention"]) == 2 and inspection["attention"][0]["map"][0] == [1, 0, 0]
    assert inspection["activations"]["name"] == "ReLU"
    assert inspection["shapes"]["widened"] == (1, 3, 40)
    assert inspection["layer_norm"] and not inspection["tied"]
    assert len(inspection["logit_lens"]) == 3
    assert inspection["parameters"]["attn"] == 2 * 2 * 3 * 16 * 8
    assert sum(inspection["parameters"].values()) == sum(p.numel() for p in lm.model.parameters())


def test_example_prompts_are_empty_if_not_encodable():
    assert get_example_prompts(wrap_custom_model(create_word_tokenizer).info) == [""]


@pytest.mark.parametrize("layout", ["fused attention", "last position only"])
def test_loss_covers_every_position(layout):
    idx, full_model = torch.arange(10).view(2, 5), MODELS["fused attention"](23)
    expected = nn.functional.cross_entropy(full_model(idx)[0].mT, idx + 1)
    torch.testing.assert_close(
        wrap_custom_model(model=MODELS[layout]).model(idx, idx + 1)[1], expected
    )


def test_encode_may_return_tensor():
    vocab_size, encode, decode = create_character_tokenizer()
    lm = wrap(CustomModel(vocab_size), lambda text: torch.tensor([encode(text)]), decode, CONTEXT)
    output = generate(lm.model, torch.tensor([lm.tokenizer.encode("cat")]), 0)
    assert lm.tokenizer.decode(output) == "cat"


def test_invalid_arguments_raise_specific_errors():
    vocab_size, encode, decode = create_character_tokenizer()
    model = CustomModel(vocab_size)
    for call, message in [
        (lambda: wrap(model, encode, decode), "block_size=N"),
        (lambda: wrap(model, encode, decode, CONTEXT + 1), "block_size is probably too large"),
        (lambda: wrap(model, decode, encode, CONTEXT), r"order is wrap\(model, encode, decode\)"),
        (lambda: wrap(model, encode, lambda ids: ids.tolist(), CONTEXT), "list of ids"),
        (lambda: wrap(model, lambda _: [99], decode, CONTEXT), "id 99, but the model has only 23"),
        (lambda: wrap(model.state_dict(), encode, decode), "nn.Module, not a OrderedDict"),
        (lambda: wrap(nn.Linear(3, 3), encode, decode, 4), r"model\(idx\) failed"),
        (lambda: wrap(model, encode, decode, CONTEXT, text=ROOT), "text must be a string"),
        (lambda: compare(GPT(9, 9), "a"), r"not a GPT.*wrap\(model"),
        (lambda: sweep("korean", "a"), r"load\(name\)"),
        (lambda: load(model), r"wrap\(model"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.subprocess
def test_commands_load_model_from_python_file(tmp_path):
    model, options = write_model_file(tmp_path), {"cwd": tmp_path}
    stdout = check_output(*MINIGPT, "compare", "a", "--model", model, "--format", "json", **options)
    assert [r["text"] for r in json.loads(stdout)] == list(compare(wrap_custom_model(), "a").text)

    (tmp_path / "text.txt").write_text(TEXT + "the cat sat ", encoding="utf-8")  # splits "sat"
    arguments = ["eval", "text.txt", "--model", "my gpt.py:words"]
    assert "Validation loss" in check_output(*MINIGPT, *arguments, **options)
    for name, message in [("my gpt.py", "my gpt.py:lm"), ("my gpt.py:model", "These are: lm")]:
        result = run_command(*MINIGPT, "generate", "--model", name, **options)
        assert result.returncode == 1 and "Traceback" not in result.stderr
        assert message in result.stderr
