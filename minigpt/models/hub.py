"""Downloading from the Hugging Face Hub, and loading GPT-2's weights into our `GPT` class."""

import json
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError
from safetensors.torch import load_file
from spellchecker import SpellChecker
from tokenizers import Tokenizer

from minigpt.errors import InputError, format_exception
from minigpt.models.checkpoint import build_model
from minigpt.models.importers import rename_weights
from minigpt.models.info import LanguageModel, ModelInfo, ModelSize
from minigpt.models.tokenizers import HubTokenizer
from minigpt.settings import GPTConfig


@cache
def load_english_words() -> tuple[str, ...]:
    """Return a dictionary as the word list of a model whose training text is unavailable."""
    return tuple(SpellChecker(language="en").word_frequency.dictionary)


def convert_download_error(name: str, error: BaseException) -> InputError:
    if isinstance(error, GatedRepoError):
        return InputError("hub_gated", name=name)
    if isinstance(error, RepositoryNotFoundError):
        return InputError("hub_missing", name=name)
    if isinstance(error, RemoteEntryNotFoundError):
        return InputError("hub_no_config", name=name)
    if response := getattr(error, "response", None):
        return InputError("hub_refused", name=name, status=response.status_code)
    return InputError("download", name=name, reason=format_exception(error))


def _download_file(repo: str, filename: str) -> Path:
    """GPT-2's files never change, so a cached copy is used without a network request."""
    if isinstance(cached_path := try_to_load_from_cache(repo, filename), str):
        return Path(cached_path)
    try:
        return Path(hf_hub_download(repo, filename))
    except Exception as error:  # raised by huggingface_hub or by its HTTP client
        raise convert_download_error(repo, error) from error


def load_gpt2(repo: str) -> LanguageModel:
    hf_config = json.loads(_download_file(repo, "config.json").read_bytes())
    keys = ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")
    config = GPTConfig(*(hf_config[key] for key in keys), gelu="tanh")  # type: ignore[misc]
    tokenizer_json = _download_file(repo, "tokenizer.json").read_text(encoding="utf-8")
    tokenizer = HubTokenizer(Tokenizer.from_str(tokenizer_json), config.vocab_size)
    state_dict = load_file(_download_file(repo, "model.safetensors"))
    # GPT-2 stores a block's matrices as (in, out); nn.Linear expects (out, in).
    weights = {
        name: tensor.T if name.startswith("blocks.") and tensor.ndim == 2 else tensor
        for name, tensor in rename_weights(state_dict).items()
        if name != "lm_head.weight"
    }
    model = build_model(config, weights, repo)
    tokenizer.start_id = hf_config["bos_token_id"]
    model.end_ids = tokenizer.end_ids = frozenset([hf_config["eos_token_id"]])
    info = ModelInfo(
        repo, ModelSize.from_config(config), tokenizer, load_english_words(), uses_dictionary=True
    )
    return LanguageModel(model, info)
