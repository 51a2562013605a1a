"""Loads a Hub model or a `save_pretrained` directory with transformers, without remote code."""

from datetime import datetime
from functools import partial
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from minigpt.backends.adapter import ModelAdapter
from minigpt.backends.rotary import serialize_rotary_embeddings
from minigpt.errors import InputError
from minigpt.models import pretrained_checks as checks
from minigpt.models.hub import load_english_words
from minigpt.models.info import LanguageModel, ModelInfo
from minigpt.models.tokenizers import HubTokenizer, WrappedTokenizer
from minigpt.models.wrapping import measure_model_size
from minigpt.module_utils import evaluation_mode
from minigpt.tokenizer import ChatTemplate, Tokenizer

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
_DEFAULT_BLOCK_SIZE = 2048  # for a config that has none of these keys
# What a chat template gets as today's date, so that a seed gives the same text on every day.
# It is the date that Llama 3's templates use when they have no clock.
_TEMPLATE_DATE = datetime(2024, 7, 26)
_DATE_CODES = "aAbBcdDeFHIjmMpRSTuwxXyYzZ"


def _attends_to_future(model: ModelAdapter) -> bool:
    with evaluation_mode(model):
        first, second = (model(torch.tensor([[1, 2, last]]))[0][0, 0] for last in (3, 4))
    return not torch.allclose(first, second, atol=1e-3, rtol=1e-3, equal_nan=True)


def _define_fixed_clock() -> str:
    """A Jinja macro that shadows `strftime_now`: a template's variables cannot be functions."""
    fields = {f"%{code}": _TEMPLATE_DATE.strftime(f"%{code}") for code in _DATE_CODES}
    fields |= {f"%-{code}": str(int(fields[f"%{code}"])) for code in "dmHIMS"}  # without padding
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _extract_chat_template(hf_tokenizer: Any) -> ChatTemplate | None:
    """Render the template with a placeholder message, so that using it needs no transformers."""
    if not hf_tokenizer.chat_template:
        return None
    placeholder = "MESSAGE\ue000"
    apply = partial(
        hf_tokenizer.apply_chat_template,
        chat_template=_define_fixed_clock() + hf_tokenizer.get_chat_template(),
        add_generation_prompt=True,
        tokenize=False,
    )

    def render(content: str) -> str:
        user = {"role": "user", "content": content}
        try:
            return apply([user])
        except TemplateError:  # some templates require a system message
            return apply([{"role": "system", "content": ""}, user])

    rendered = render(placeholder)
    trims_whitespace = render(f" {placeholder} ") == rendered
    return ChatTemplate(tuple(rendered.split(placeholder)), trims_whitespace)


def _list_end_ids(model: Any, hf_tokenizer: Any, config_json: dict[str, Any]) -> list[int]:
    """Those of generation_config.json, the tokenizer and config.json, in that order.

    `model.config` is not used: it fills in its class's default, which may be any ordinary token.
    """
    values = (
        model.generation_config.eos_token_id,
        hf_tokenizer.eos_token_id,
        config_json.get("eos_token_id"),
        (config_json.get("text_config") or {}).get("eos_token_id"),
    )
    ids = (i for value in values for i in ([value] if isinstance(value, int) else value or []))
    return [token for token in ids if 0 <= token < model.config.get_text_config().vocab_size]


def _convert_tokenizer(hf_tokenizer: Any, model: ModelAdapter, end_ids: list[int]) -> Tokenizer:
    tokenizer: Tokenizer
    if hasattr(hf_tokenizer, "backend_tokenizer"):
        tokenizer = HubTokenizer(hf_tokenizer.backend_tokenizer, model.vocab_size)
    else:
        encode = partial(hf_tokenizer.encode, add_special_tokens=False)
        tokenizer = WrappedTokenizer(encode, hf_tokenizer.decode, model.vocab_size)
    probe_ids = hf_tokenizer.encode("a")
    tokenizer.prefix = tuple(probe_ids[: probe_ids.index(tokenizer.encode_raw("a")[0])])
    start_ids = (hf_tokenizer.bos_token_id, *end_ids, tokenizer.start_id)
    tokenizer.start_id = next(token for token in start_ids if token is not None)
    tokenizer.end_ids, tokenizer.template = model.end_ids, _extract_chat_template(hf_tokenizer)
    return tokenizer


def _load_tokenizer(name: str, options: dict[str, Any]) -> Any:
    with checks.detect_incomplete_download(name, ("tokenizer.json",)):
        hf_tokenizer: Any = AutoTokenizer.from_pretrained(name, **options)
        # Without tokenizer files, transformers creates an empty tokenizer.
        if not hf_tokenizer.decode(hf_tokenizer.encode("a"), skip_special_tokens=True):
            raise InputError("hub_no_tokenizer", name=name)
    return hf_tokenizer


def _load_weights(name: str, options: dict[str, Any]) -> Any:
    with checks.detect_incomplete_download(name, checks.WEIGHT_FILES):
        result: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32,
            attn_implementation=None,  # config.json could select a remote kernel
            output_loading_info=True,
            **options,
        )
    model, loading_info = result
    checks.check_weights(name, model, loading_info)
    serialize_rotary_embeddings(model)
    return model


def load_pretrained(name: str) -> LanguageModel:
    local_files_only = checks.is_local_only(name)
    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": local_files_only}
    with checks.silence_and_convert_errors(name):
        checks.check_config(name, AutoConfig.from_pretrained(name, **options))
        checks.reject_adapter(name, local_files_only)
        config_json, _ = PreTrainedConfig.get_config_dict(name, local_files_only=True)
        hf_tokenizer, inner = _load_tokenizer(name, options), _load_weights(name, options)

        config = inner.config.get_text_config()
        lengths = (getattr(config, key, None) or 0 for key in _CONTEXT_KEYS)
        block_size = next((length for length in lengths if length > 0), _DEFAULT_BLOCK_SIZE)
        end_ids = _list_end_ids(inner, hf_tokenizer, config_json)
        model = ModelAdapter(inner, block_size, config.vocab_size, end_ids, is_transformers=True)
        if _attends_to_future(model):
            raise InputError("hub_not_causal", name=name, kind=config.model_type)
        size = measure_model_size(model)
        tokenizer = _convert_tokenizer(hf_tokenizer, model, end_ids)
    info = ModelInfo(name, size, tokenizer, load_english_words(), uses_dictionary=True)
    return LanguageModel(model, info)
