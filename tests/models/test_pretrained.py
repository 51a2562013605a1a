"""Checks Hub models and `save_pretrained` directories against transformers' `generate`."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from minigpt import compare, generate, load, score
from minigpt.experiments.introspection import inspect_forward_pass
from minigpt.experiments.prompts import build_prompt
from tests.backends.helpers import get_selection
from tests.models.helpers import mark_slow
from tests.support.hub import load_from_hub
from tests.support.inputs import QUESTION
from tests.support.pretrained_models import (
    LOAD_SCRIPT,
    edit_config,
    save_tiny_pretrained,
    start_fake_hub,
)
from tests.support.processes import MINIGPT, check_output, run_command
from tests.support.references import PRESET_KNOBS, generate_reference


def generate_with_transformers(name, prompt, steps, seeds, chat):
    """Return the prompt's ids, the completion's ids for each preset and seed, and the tokenizer."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer(prompt).input_ids
    if chat:
        message = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(message, add_generation_prompt=True).input_ids
    completions = []
    for knobs in PRESET_KNOBS.values():
        options = {} if knobs.get("greedy") else {"do_sample": True, "top_k": 0} | knobs
        for seed in seeds:
            torch.manual_seed(seed)
            output = model.generate(torch.tensor([ids]), max_new_tokens=steps, **options)
            completions.append(output[0, len(ids) :].tolist())
    return ids, completions, tokenizer


def generate_with_minigpt(lm, ids, steps, seeds):
    """Generate one batch per preset, and yield each completion up to its first end token."""
    for knobs in PRESET_KNOBS.values():
        output = generate(lm.model, torch.tensor([ids] * len(seeds)), steps, seed=seeds[0], **knobs)
        for sequence in output[:, len(ids) :].tolist():
            ends = [i + 1 for i, token in enumerate(sequence) if token in lm.tokenizer.end_ids]
            yield sequence[: min(ends, default=steps)]


CONFIG_OVERRIDES = {
    "llama": {},
    "qwen3": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "sliding_window": 4},
    "gpt_neox": {},
    "gpt2": {},
    "bloom": {},
    "mamba": {"state_size": 4},
}


@pytest.mark.parametrize("model_type", ["llama", *mark_slow(*list(CONFIG_OVERRIDES)[1:])])
def test_seeded_tokens_match_transformers(tmp_path, model_type):
    lm = load(save_tiny_pretrained(tmp_path, model_type, **CONFIG_OVERRIDES[model_type]))
    ids, expected, _ = generate_with_transformers(tmp_path, "the 한 cat", 25, range(3), chat=False)
    assert lm.tokenizer.encode("the 한 cat") == ids and ids[0] == 1
    assert list(generate_with_minigpt(lm, ids, 25, range(3))) == expected
    assert get_selection(lm.model).backend.name == "transformers"
    assert {p.dtype for p in lm.model.parameters()} == {torch.float32}


@pytest.mark.slow
def test_chat_matches_transformers_with_unused_ids_and_two_end_tokens(chat_model_directory):
    lm = load(chat_model_directory)
    ids, expected, tokenizer = generate_with_transformers(
        chat_model_directory, " the cat ", 40, range(20), chat=True
    )
    assert list(build_prompt(lm.info, " the cat ").ids) == ids
    assert list(generate_with_minigpt(lm, ids, 40, range(20))) == expected
    assert {2, 3} <= {sequence[-1] for sequence in expected}
    assert max(map(max, expected)) >= len(tokenizer)
    labels = [lm.tokenizer.get_label(token) for token in (2, 3, 383, 4 + 0xED, 314)]
    assert labels == ["<end> </s>", "<end> <|done|>", "<#383>", "<ED>", "␣the"]


def test_sentencepiece_completion_keeps_leading_space(chat_model_directory):
    lm = load(chat_model_directory)
    lm.model.inner.lm_head.register_forward_hook(
        lambda _, x, y: y + 99 * (torch.arange(384) == 314)
    )
    assert compare(lm, "a", 2, chat=False).text[0] == " the the"
    assert compare(lm, "", 2, chat=False).text[0] == "the the"
    assert lm.tokenizer.decode(lm.tokenizer.encode("the 한")) == "the 한"


def test_generation_slides_window_past_block_size(chat_model_directory):
    lm = load(chat_model_directory)
    lm.model.end_ids, ids = frozenset(), list(range(260, 320))
    output = generate(lm.model, torch.tensor([ids, ids[::-1]]), 10, seed=0)[:, 60:].tolist()
    assert output == [
        generate_reference(lm.model, ids, 10, 0),
        generate_reference(lm.model, ids[::-1], 10, 1),
    ]


def test_block_size_is_read_from_max_seq_len(tmp_path):
    overrides = {"max_position_embeddings": None, "max_seq_len": 10}
    lm = load(save_tiny_pretrained(tmp_path, "mpt", **overrides))
    assert lm.model.block_size == 10 and len(compare(lm, "a", 20)) == 18


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].content }}, {{ messages[0].content }}?", "hi, hi?"),
        ("{{ raise_exception('no') if messages | length < 2 }}[{{ messages[1].content }}]", "[hi]"),
    ],
)
def test_chat_template_may_repeat_message_or_require_system_role(tmp_path, template, expected):
    (save_tiny_pretrained(tmp_path) / "chat_template.jinja").write_text(template)
    assert build_prompt(load(tmp_path).info, "hi").text == expected


def test_load_supports_python_tokenizer(tmp_path):
    lm = load(save_tiny_pretrained(tmp_path, tokenizer=transformers.ByT5Tokenizer()))
    assert build_prompt(lm.info, "é").ids == (0xC3 + 3, 0xA9 + 3) and len(compare(lm, "é", 5)) == 18


def test_model_size_and_attention_maps_match_model(chat_model_directory):
    lm = load(chat_model_directory)
    layer_parameters = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32
    size = lm.info.size
    assert size.body_parameters == 2 * layer_parameters + 32
    assert (size.head_parameters, size.block_size) == (32 * 384, 64)
    assert size.cache_bytes_per_token == 2 * 2 * 16 * 4
    inspection = inspect_forward_pass(lm, [1, 270, 280], 1, 0)
    hf_model = AutoModelForCausalLM.from_pretrained(
        chat_model_directory, dtype=torch.float32, attn_implementation="eager"
    )
    weights = hf_model(torch.tensor([[1, 270, 280]]), output_attentions=True).attentions[1][0]
    actual = torch.tensor([head["map"] for head in inspection["attention"]])
    torch.testing.assert_close(actual, weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["SmolLM2-135M", "SmolLM2-135M-Instruct"])
@pytest.mark.network
def test_smollm2_matches_transformers(name):
    lm, chat = load_from_hub(f"HuggingFaceTB/{name}"), name.endswith("Instruct")
    _, expected, tokenizer = generate_with_transformers(lm.info.name, QUESTION, 12, [0], chat)
    texts = tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert list(compare(lm, QUESTION, 12, runs=1).text) == texts


@pytest.mark.subprocess
def test_generate_command_matches_compare_with_and_without_chat(chat_model_directory):
    lm = load(chat_model_directory)
    for flags, chat in ([], True), (["--no-chat"], False):
        table = compare(lm, "the cat", 9, chat=chat)
        assert table.attrs["prompt"] == ("[Q] the cat<|done|>[A]" if chat else "the cat")
        options = ["--max-new-tokens", 9, "--model", chat_model_directory, *flags]
        result = run_command(*MINIGPT, "generate", "the cat", *options, encoding=None)
        assert result.stdout.decode() == f"{table.attrs['prompt']}{table.text[6]}\n"
        assert result.returncode == 0 and not result.stderr


def test_end_tokens_come_from_all_three_sources(tmp_path):
    save_tiny_pretrained(tmp_path, eos_token_id=3)  # the tokenizer's is 2
    edit_config(tmp_path, eos_token_id=[5, 50256])
    lm = load(tmp_path)
    assert lm.tokenizer.end_ids == {2, 3, 5}
    for token in (2, 3, 5):
        output = generate(lm.model, torch.tensor([[1]]), 3, first_tokens=[token])
        assert output[0, 1:].tolist() == [token] * 3


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("strftime_now('%d %b %Y') if strftime_now is defined", "26 Jul 2024"),
        ("strftime_now('%A, %B %-d, ') + strftime_now('%Y-%m')", "Friday, July 26, 2024-07"),
    ],
)
def test_chat_template_gets_fixed_date(tmp_path, expression, expected):
    template = "\n{{ " + expression + " }}: {{ messages[0].content }}"
    (save_tiny_pretrained(tmp_path) / "chat_template.jinja").write_text(template)
    assert build_prompt(load(tmp_path).info, "hi").text == f"\n{expected}: hi"


LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 4,
    "long_factor": [2.0, 4.0, 8.0, 16.0],
    "original_max_position_embeddings": 16,
}


def save_longrope_model(directory):
    overrides = {"rope_parameters": dict(LONGROPE), "original_max_position_embeddings": 16}
    return save_tiny_pretrained(directory, "phi3", **overrides)


def assert_tokens_match_uncached_loop(lm, directory, prompt_length):
    hf_model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)

    def forward(idx):
        return hf_model(idx, use_cache=False).logits

    forward.block_size, lm.model.end_ids = lm.model.block_size, frozenset()
    ids = list(range(270, 270 + prompt_length))
    output = generate(lm.model, torch.tensor([ids]), 20, seed=0)[0, len(ids) :].tolist()
    assert output == generate_reference(forward, ids, 20, 0)
    assert get_selection(lm.model).backend.name == "transformers"


@pytest.mark.parametrize("prompt_length", [10, *mark_slow(16, 17)])
def test_longrope_matches_uncached_loop_across_original_length(tmp_path, prompt_length):
    assert_tokens_match_uncached_loop(load(save_longrope_model(tmp_path)), tmp_path, prompt_length)


@pytest.mark.parametrize("block_size", [16, 40])
def test_dynamic_rope_matches_uncached_loop(tmp_path, block_size):
    rope = {"rope_type": "dynamic", "factor": 8.0}
    lm = load(save_tiny_pretrained(tmp_path, rope_parameters=rope, max_position_embeddings=16))
    lm.model.block_size = block_size
    assert_tokens_match_uncached_loop(lm, tmp_path, 10)


def test_longrope_score_matches_uncached_loop(tmp_path):
    lm, text = load(save_longrope_model(tmp_path)), "a cat sat on a mat and left"
    ids = torch.tensor([lm.tokenizer.encode(text)])
    expected = [
        lm.model(ids[:, :end])[0][0, -1].softmax(-1)[ids[0, end]].item()
        for end in range(1, ids.size(1))
    ]
    assert list(score(lm, text).probability) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_longrope_model_is_shared_by_threads_with_short_and_long_sequences(tmp_path):
    model = load(save_longrope_model(tmp_path)).model
    inputs = [torch.arange(length)[None] for length in (8, 30)]
    expected = [model(idx)[0] for idx in inputs]
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda idx: model(idx)[0].detach(), inputs * 200)
        torch.testing.assert_close(list(outputs), expected * 200)


def add_remote_code(directory, **overrides):
    (directory / "mine.py").write_text(f"open({str(directory / 'ran')!r}, 'w')", encoding="utf-8")
    code = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    edit_config(directory, auto_map=code, **overrides)


LFS_POINTER = "version https://git-lfs..."
CORRUPTIONS = {
    "no config.json": lambda path: (path / "config.json").unlink(),
    "has no tokenizer": lambda path: [file.unlink() for file in path.glob("token*")],
    "git lfs pull": lambda path: (path / "model.safetensors").write_text(LFS_POINTER),
    "Could not load": lambda path: (path / "model.safetensors").write_bytes(bytes(99)),
    r"\(bert\) is not a causal": lambda path: edit_config(path, model_type="bert"),
    r"\(t5\) is not a causal": lambda path: transformers.T5Config().save_pretrained(path),
    "no weights for model.layers.2": lambda path: edit_config(path, num_hidden_layers=3),
    r"needs about [\d,]+ GB": lambda path: edit_config(path, intermediate_size=10**11),
    "never runs": lambda path: add_remote_code(path, model_type="mine"),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_load_rejects_invalid_directory(chat_model_directory, tmp_path, message):
    directory = Path(shutil.copytree(chat_model_directory, tmp_path / "copy"))
    CORRUPTIONS[message](directory)
    with pytest.raises(ValueError, match=message):
        load(directory)
    assert not (directory / "ran").exists()


def test_load_ignores_remote_code_of_known_architecture(chat_model_directory, tmp_path):
    directory = Path(shutil.copytree(chat_model_directory, tmp_path / "copy"))
    add_remote_code(directory, attn_implementation="someone/kernel")
    assert len(compare(load(directory), "a", 2)) == 18 and not (directory / "ran").exists()


@pytest.mark.subprocess
def test_download_shows_progress_and_then_loads_offline(chat_model_directory, tmp_path):
    command = [sys.executable, "-c", LOAD_SCRIPT]
    with start_fake_hub(chat_model_directory) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_XET": "1"}
        env["TQDM_POSITION"] = "-1"  # draw bars as on a terminal
        result = run_command(*command, "us/tiny", "us/gated", "us/typo", env=env)
    assert result.returncode == 0, result.stderr
    loaded, gated, missing = result.stdout.splitlines()
    assert loaded == "<|done|>[A]" and "model.safetensors: " in result.stderr
    assert "Accept its terms" in gated and "no such model" in missing
    cached, uncached = check_output(*command, "us/tiny", "us/new", env=env).splitlines()
    assert cached == loaded and "needs an internet connection" in uncached
