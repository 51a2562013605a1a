"""A transformers checkpoint gives its own logits, or is rejected with the cause."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minigpt import generate, load, wrap
from tests.models.helpers import mark_slow
from tests.support.pretrained_models import (
    LOAD_SCRIPT,
    TINY_CONFIG,
    create_sentencepiece_tokenizer,
    edit_config,
    save_tiny_pretrained,
    start_fake_hub,
)
from tests.support.processes import check_output

VISION_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


@pytest.fixture
def directory(chat_model_directory, tmp_path):
    return Path(shutil.copytree(chat_model_directory, tmp_path / "copy"))


def add_weights(directory, *keys):
    path = directory / "model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(path).items()}
    shutil.move(path, directory / "original")
    save_file(weights | {key: torch.ones(1) for key in keys}, path, {"format": "pt"})


@pytest.mark.parametrize("quantization", [{"quant_method": "mine"}, {"bits": 4}])
def test_load_rejects_unknown_quantization(directory, quantization):
    edit_config(directory, quantization_config=quantization)
    with pytest.raises(ValueError, match=f"quant_method={quantization.get('quant_method')!r}"):
        load(directory)


@pytest.mark.parametrize(
    "key",
    [
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.0.self_attn.head_scale",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
    ],
)
def test_load_rejects_weight_that_model_would_ignore(directory, key):
    add_weights(directory, key)
    with pytest.raises(ValueError, match=f"has a weight, {key},"):
        load(directory)


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("llama", ["v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]),
        ("llama", ["model.vision_tower.proj.weight", "model.layers.2.eh_proj.weight"]),
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
    ],
)
def test_load_ignores_weights_that_logits_do_not_depend_on(tmp_path, model_type, keys):
    add_weights(save_tiny_pretrained(tmp_path, model_type, num_nextn_predict_layers=1), *keys)
    assert load(tmp_path).model.vocab_size == 384


@pytest.mark.parametrize("has_base_model", [True, False])
def test_load_rejects_adapter(directory, has_base_model):
    (directory / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    if not has_base_model:
        (directory / "config.json").unlink()
    with pytest.raises(ValueError, match="has an adapter such as LoRA"):
        load(directory)


def save_multimodal_model(directory, model_type):
    text_config = TINY_CONFIG | {"head_dim": 8}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text_config, vision_config=dict(VISION_CONFIG)
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(directory)
    create_sentencepiece_tokenizer().save_pretrained(directory)
    return model


@pytest.mark.slow
def test_multimodal_model_is_named_and_can_be_wrapped(tmp_path):
    model, tokenizer = save_multimodal_model(tmp_path, "llava"), create_sentencepiece_tokenizer()
    with pytest.raises(ValueError, match=r"\(llava\) is a multimodal model"):
        load(tmp_path)
    lm, ids = wrap(model, tokenizer.encode, tokenizer.decode, 64), torch.tensor([[1, 314]])
    assert generate(lm.model, ids, 1, greedy=True)[0, -1] == model(ids).logits[0, -1].argmax()


@pytest.mark.parametrize("model_type", mark_slow("gemma3", "llama4"))
def test_multimodal_model_with_causal_class_loads(tmp_path, model_type):
    model, ids = save_multimodal_model(tmp_path, model_type), torch.tensor([[1, 314, 270]])
    torch.testing.assert_close(load(tmp_path).model(ids)[0], model(ids).logits)


def test_load_names_missing_shard(directory):
    model = load(directory).model.inner
    model.save_pretrained(directory / "sharded", max_shard_size="60KB")
    create_sentencepiece_tokenizer().save_pretrained(directory / "sharded")
    (shard := max((directory / "sharded").glob("model-*"))).unlink()
    with pytest.raises(ValueError, match=f"incomplete: {shard.name} is missing"):
        load(directory / "sharded")


def test_load_names_truncated_weights(directory):
    path = directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged or truncated"):
        load(directory)


def load_in_subprocess(url, cache_directory):
    env = {"HF_ENDPOINT": url, "HF_HOME": str(cache_directory), "HF_HUB_DISABLE_XET": "1"}
    return check_output(sys.executable, "-c", LOAD_SCRIPT, "us/tiny", env=env)


@pytest.mark.subprocess
@pytest.mark.parametrize("filename", ["tokenizer.json", "model.safetensors"])
def test_interrupted_download_is_named_and_resumes(directory, tmp_path, filename):
    expected = f"incomplete: {filename} is missing"
    with start_fake_hub(directory, failing_files=[filename]) as url:
        assert expected in load_in_subprocess(url, tmp_path / "cache")
    assert expected in load_in_subprocess(url, tmp_path / "cache")  # offline
    with start_fake_hub(directory) as url:
        assert load_in_subprocess(url, tmp_path / "cache") == "<|done|>[A]\n"


@pytest.mark.subprocess
@pytest.mark.parametrize(
    ("removed", "added", "expected"),
    [
        ("config.json", "adapter_config.json", "has an adapter"),
        ("generation_config.json", "adapter_config.json", "has an adapter"),
        ("token*", "README.md", "has no tokenizer"),
        ("model.safetensors", "README.md", "Could not load"),
    ],
)
def test_complete_repository_is_rejected_with_cause(directory, tmp_path, removed, added, expected):
    for path in directory.glob(removed):
        path.unlink()
    (directory / added).write_text("{}")
    with start_fake_hub(directory) as url:
        assert expected in load_in_subprocess(url, tmp_path / "cache")


@pytest.mark.subprocess
def test_unsupported_tokenizer_is_not_reported_as_incomplete_download(directory, tmp_path):
    config = '{"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", null]}}'
    (directory / "tokenizer_config.json").write_text(config)
    edit_config(directory, model_type="helium")
    with start_fake_hub(directory) as url:
        assert "never runs" in load_in_subprocess(url, tmp_path / "cache")
