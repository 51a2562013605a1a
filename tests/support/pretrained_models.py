"""Tiny transformers models with random weights, and a fake Hub that serves one."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from zlib import crc32

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|done|>"]
CHAT_TEMPLATE = "{{ bos_token }}[Q] {{ messages[0].content | trim }}<|done|>[A]"
TINY_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "vocab_size": 384,  # the tokenizer has fewer
    "bos_token_id": 1,
    "eos_token_id": [2, 3],
    "pad_token_id": None,
}


LOAD_SCRIPT = """
import sys, minigpt
for name in sys.argv[1:]:
    try:
        print(minigpt.load(name).tokenizer.template.around[-1])
    except ValueError as error:
        print(error)
"""


def create_sentencepiece_tokenizer():
    """▁ encodes a space, every text starts with <s>, and unknown characters fall back to bytes."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    merges = [("▁", letter) for letter in letters] + [("h", "e"), ("▁t", "he")]
    tokens = [
        *SPECIAL_TOKENS,
        *(f"<0x{i:02X}>" for i in range(256)),
        "▁",
        *letters,
        *map("".join, merges),
    ]
    ids = {token: i for i, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*stages, decoders.Strip(" ", 1, 0)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save_tiny_pretrained(directory, model_type="llama", tokenizer=None, **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TINY_CONFIG | overrides)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(directory)
    (tokenizer or create_sentencepiece_tokenizer()).save_pretrained(directory)
    return directory


def edit_config(directory, **overrides):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | overrides))


@contextmanager
def start_fake_hub(directory, requested_paths=None, failing_files=()):
    """Serve `directory` as the repository us/tiny on loopback. us/gated is a gated repository."""
    requested_paths = [] if requested_paths is None else requested_paths

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            file = Path(directory, self.path.partition("/resolve/")[2].partition("/")[2])
            status, code, body = 404, "EntryNotFound", b""
            if "us/tiny" not in self.path:
                status, code = 401, "GatedRepo" if "us/gated" in self.path else "RepoNotFound"
            elif file.name in failing_files:
                status, code = 400, ""
            elif file.is_file():
                status, code, body = 200, "", file.read_bytes()
            self.send_response(status)
            headers = {"X-Error-Code": code, "X-Repo-Commit": "1" * 40, "ETag": crc32(body)}
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{hub.server_port}"
        hub.shutdown()
