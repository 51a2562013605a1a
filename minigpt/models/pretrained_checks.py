"""Rejects a transformers model that cannot be loaded correctly, and names the cause."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import find_adapter_config_file

from minigpt.errors import InputError, format_exception, format_value
from minigpt.models.checkpoint import reject_lfs_pointer
from minigpt.models.hub import convert_download_error
from minigpt.models.memory import format_gigabytes, get_total_memory

WEIGHT_FILES = (  # in the order that transformers tries them
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_NO_TOKENIZER_ERROR = "instantiate the backend tokenizer"  # a part of transformers' message
# Weights that the logits of a text do not depend on: old checkpoints' masks, and whole components.
_MASK_BUFFER = re.compile(r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$")
_AUXILIARY_COMPONENT = re.compile(
    r"\w*(head|vision|visual|image|audio|modal|mm_projector|vqmodel|cross_attn|crossattention)\w*"
    r"|mtp\w*|score|classifier|pooler|seq_relationship|encoder"
)


def reject_adapter(name: str, local_files_only: bool) -> None:
    """transformers would ignore an adapter, unless the package peft happens to be installed."""
    if find_adapter_config_file(name, local_files_only=local_files_only):
        raise InputError("hub_adapter", name=name)


def is_local_only(name: str) -> bool:
    """Return True for a directory, or for a cached model if one request to the Hub fails."""
    if os.path.isdir(name):
        if not Path(name, "config.json").is_file():
            reject_adapter(name, local_files_only=True)
            raise InputError("hub_no_config", name=name)
        for path in Path(name).glob("*.*"):
            reject_lfs_pointer(path)
        return True
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"))
    except Exception as error:  # raised by huggingface_hub or by its HTTP client
        if isinstance(try_to_load_from_cache(name, "config.json"), str):
            return True
        if isinstance(error, RemoteEntryNotFoundError):
            with silence_and_convert_errors(name):
                reject_adapter(name, local_files_only=False)
        raise convert_download_error(name, error) from error
    return False


def _find_missing_file(name: str, alternatives: tuple[str, ...]) -> str | None:
    """A file that should exist but was not downloaded: one of `alternatives`, or a shard of it."""
    is_directory = os.path.isdir(name)

    def locate_file(filename: str) -> object:
        """Its path; None if it is missing; any other value if the Hub is known to lack it."""
        if is_directory:
            return str(path) if (path := Path(name, filename)).is_file() else None
        return try_to_load_from_cache(name, filename)

    for filename in alternatives:
        if isinstance(path := locate_file(filename), str):
            if not filename.endswith(".index.json"):
                return None
            shards = sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values()))
            return next((shard for shard in shards if locate_file(shard) is None), None)
    # `hf download --local-dir` keeps its partial files in this directory.
    if is_directory and not any(Path(name, ".cache/huggingface").rglob("*.incomplete")):
        return None
    return next((filename for filename in alternatives if locate_file(filename) is None), None)


@contextmanager
def detect_incomplete_download(name: str, alternatives: tuple[str, ...]) -> Iterator[None]:
    """transformers reports a file that it failed to download as one that the model lacks."""
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:
        is_missing = isinstance(error, OSError | InputError) or _NO_TOKENIZER_ERROR in str(error)
        if is_missing and (filename := _find_missing_file(name, alternatives)):
            raise InputError("hub_incomplete", name=name, file=filename) from error
        raise


@contextmanager
def silence_and_convert_errors(name: str) -> Iterator[None]:
    """Raise `InputError`s, and hide transformers' logs and progress bars. Downloads keep theirs."""
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"  # else the Hub is asked to convert files
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    except InputError:
        raise
    except SafetensorError as error:
        raise InputError("hub_damaged", name=name, reason=format_exception(error)) from error
    except Exception as error:  # transformers raises many exception types
        if "trust_remote_code" in str(error):
            raise InputError("hub_code", name=name) from error
        if _NO_TOKENIZER_ERROR in str(error):
            raise InputError("hub_no_tokenizer", name=name) from error
        raise InputError("hub_failed", name=name, reason=format_exception(error)) from error
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def _check_architecture(name: str, config: Any) -> None:
    config_class = type(config)
    is_causal = config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_bidirectional = config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder or (is_bidirectional and not getattr(config, "is_decoder", False)):
        raise InputError("hub_not_causal", name=name, kind=config.model_type)
    if not is_causal:
        is_multimodal = config_class in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
        key = "hub_multimodal" if is_multimodal else "hub_not_causal"
        raise InputError(key, name=name, kind=config.model_type)


def _check_quantization(name: str, config: Any) -> None:
    """transformers loads the weights of an unknown method as they are, without their scales."""
    for part in (config, config.get_text_config()):
        if not (quantization := getattr(part, "quantization_config", None)):
            continue
        method = quantization.get("quant_method")
        is_named = method or quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
        if not (is_named and AutoHfQuantizer.supports_quant_method(quantization)):
            raise InputError("hub_quantized", name=name, method=format_value(method))


def check_config(name: str, config: Any) -> None:
    """Reject a model that is unsupported or exceeds the memory, before downloading its weights."""
    _check_architecture(name, config)
    _check_quantization(name, config)
    with torch.device("meta"):  # shapes only
        meta_model = AutoModelForCausalLM.from_config(
            config, trust_remote_code=False, attn_implementation=None
        )
    if (needed := 4 * meta_model.num_parameters()) > (memory := get_total_memory()):
        sizes = {"needed": format_gigabytes(needed), "memory": format_gigabytes(memory)}
        raise InputError("hub_too_large", name=name, **sizes)


def check_weights(name: str, model: Any, loading_info: Mapping[str, Any]) -> None:
    """Reject a checkpoint that lacks a weight, or has one that the model should use but ignores."""
    if missing := sorted(loading_info["missing_keys"]):  # they would be randomly initialized
        raise InputError("hub_weights", name=name, tensor=missing[0])
    components = {part for key in model.state_dict() for part in key.split(".")}
    config = model.config.get_text_config()
    # Multi-token prediction layers follow the others, and serve only speculative decoding.
    draft_count = getattr(config, "num_nextn_predict_layers", None) or 0
    draft_layers = [f"layers.{config.num_hidden_layers + i}." for i in range(draft_count)]
    for key in sorted(loading_info["unexpected_keys"]):
        unknown_parts = [part for part in key.split(".")[:-1] if part not in components]
        if not (
            _MASK_BUFFER.search(key)
            or any(map(_AUXILIARY_COMPONENT.fullmatch, unknown_parts))
            or any(layer in key for layer in draft_layers)
        ):
            raise InputError("hub_unused_weights", name=name, tensor=key)
