import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from minigpt import compare, generate, load
from minigpt.experiments import prompts
from minigpt.experiments.completions import Completion
from tests.support.processes import MINIGPT, run_command

DISTILGPT2 = "distilbert/distilgpt2"


@pytest.mark.parametrize("name", [DISTILGPT2, "openai-community/gpt2"])
def test_gpt2_tokens_logits_and_samples_match_transformers(distilgpt2, name):
    lm, hf_model = load(name), AutoModelForCausalLM.from_pretrained(name).eval()
    text = "Tea for two, 한글 😀 and"
    ids = lm.tokenizer.encode(text)
    assert ids == AutoTokenizer.from_pretrained(name).encode(text)
    assert lm.tokenizer.decode(ids) == text
    idx = torch.tensor([ids])
    torch.testing.assert_close(lm.model(idx)[0], hf_model(idx).logits, atol=1e-3, rtol=1e-4)
    knobs = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2}
    torch.manual_seed(3)
    expected = hf_model.generate(idx, max_new_tokens=20, do_sample=True, **knobs)
    assert generate(lm.model, idx, 20, seed=3, **knobs)[:, : expected.size(1)].equal(expected)


def test_every_token_decodes_as_in_transformers(distilgpt2):
    ids = range(50256)
    expected = AutoTokenizer.from_pretrained(DISTILGPT2).backend_tokenizer.decode_batch(
        [[i] for i in ids]
    )
    assert [distilgpt2.tokenizer.decode([i]) for i in ids] == expected


def test_completion_buffers_partial_characters_and_stops_at_end_token(distilgpt2):
    tokenizer = distilgpt2.tokenizer
    ids = tokenizer.encode("한😀")
    completion = Completion(
        distilgpt2.info, prompts.build_prompt_from_ids(distilgpt2.info, ids[:1]), 50
    )
    for token in [*ids[1:], 50256, 13]:
        completion.extend([token], [0.5])
    assert [piece for piece in completion.pieces if piece] == ["한", "😀"]
    assert completion.ids[-1] == 50256
    assert [tokenizer.get_label(i) for i in (ids[0], 262, 50256)] == ["<ED><95>", "␣the", "<end>"]


def test_gpt2_uses_english_word_list_and_has_no_reference_metrics(distilgpt2):
    table = compare(distilgpt2, "", max_new_tokens=12, runs=1)
    assert table.broken_words.min() == 0 and table.diversity.isna().all()
    assert "window" in distilgpt2.info.word_list and distilgpt2.info.reference.repetition is None


@pytest.mark.subprocess
def test_offline_download_fails_without_traceback(tmp_path):
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = run_command(*MINIGPT, "generate", "Hi", "--model", DISTILGPT2, env=env)
    assert (
        result.returncode == 1 and "internet" in result.stderr and "Traceback" not in result.stderr
    )


def test_high_temperature_is_rated_broken(distilgpt2):
    table = compare(distilgpt2, "The city is", 40, presets={"hot": {"temperature": 3}})
    assert table.broken_words.notna().all() and table.broken_words.mean() > 0.2
