"""A model and its info as one safetensors file. docs/checkpoints.md describes the format."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from minigpt.errors import InputError, format_value, validate_float, validate_int
from minigpt.model import GPT
from minigpt.models.info import CurvePoint, LanguageModel, ModelInfo, ModelSize
from minigpt.models.output_files import write_atomically
from minigpt.module_utils import FunctionOverrideMode
from minigpt.settings import GPTConfig
from minigpt.text.metrics import REFERENCE_WINDOW_LENGTH, ReferenceMetrics
from minigpt.tokenizer import CharTokenizer

FORMAT_VERSION = 1
_RESUME_PREFIX = "resume."  # marks the tensors that only an unfinished training run needs


def copy_weights(model: nn.Module) -> dict[str, Tensor]:
    """Copy the weights to the CPU. The tied matrix is included once."""
    return {name: p.detach().to("cpu", copy=True) for name, p in model.named_parameters()}


def check_finite(weights: Mapping[str, Tensor], path: object) -> None:
    for name, tensor in sorted(weights.items()):
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise InputError("weights_nan", path=path, tensor=name)


def build_model(config: GPTConfig, weights: Mapping[str, Tensor], path: object) -> GPT:
    """Build a GPT in eval mode without copying `weights`. Names and shapes must match `config`."""
    if config.n_layer > len(weights):
        raise InputError("weights_count", path=path, blocks=config.n_layer, tensors=len(weights))
    # Shapes only. Random initialization takes a second even on the "meta" device, so skip it.
    initializers = (nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_)
    with torch.device("meta"), FunctionOverrideMode(dict.fromkeys(initializers, lambda **_: None)):
        model = GPT(**asdict(config))
    expected = {name: tuple(p.shape) for name, p in model.named_parameters()}
    actual = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    for name in sorted(expected | actual):
        if expected.get(name) != actual.get(name):
            shapes = {"needed": expected.get(name, "-"), "found": actual.get(name, "-")}
            raise InputError("weights_shape", path=path, tensor=name, **shapes)
    check_finite(weights, path)
    model.load_state_dict({k: v.float() for k, v in weights.items()}, strict=False, assign=True)
    model.lm_head.weight = model.tok_emb.weight
    return model.eval()


def _serialize_reference(reference: ReferenceMetrics) -> dict[str, float | None]:
    return {name: value for name, value in asdict(reference).items() if name != "surprise"}


def _parse_reference(values: Mapping[str, object]) -> ReferenceMetrics:
    fractions = {k: v if v is None else validate_float(k, v, 0, 1) for k, v in values.items()}
    return ReferenceMetrics(**fractions)


def save_checkpoint(
    path: Path,
    config: GPTConfig,
    weights: Mapping[str, Tensor],
    info: ModelInfo,
    resume_state: Mapping[str, Tensor] | None = None,
    permissions_from: Path | None = None,
) -> None:
    assert isinstance(info.tokenizer, CharTokenizer)
    fields = {
        "format_version": FORMAT_VERSION,
        "config": asdict(config),
        "vocabulary": info.tokenizer.characters,
        "words": info.words,
        "reference": _serialize_reference(info.reference),
        "reference_by_length": {
            length: _serialize_reference(row) for length, row in info.reference_by_length.items()
        },
        "curve": info.curve,
        "training": info.training,
    }
    metadata = {
        k: json.dumps(v, ensure_ascii=False, separators=(",", ":")) for k, v in fields.items()
    }
    tensors = {**weights, **{_RESUME_PREFIX + k: v for k, v in (resume_state or {}).items()}}
    data = safetensors.torch.save({k: v.cpu().contiguous() for k, v in tensors.items()}, metadata)
    write_atomically(path, data, permissions_from)


def _parse_metadata(name: str, metadata: Mapping[str, str]) -> tuple[GPTConfig, ModelInfo]:
    fields = {key: json.loads(value) for key, value in metadata.items()}
    config, vocabulary = GPTConfig(**fields["config"]), fields["vocabulary"]
    if not len(set(vocabulary)) == len(vocabulary) == config.vocab_size:
        raise ValueError(f"len(vocabulary)={len(vocabulary)}, vocab_size={config.vocab_size}")
    if not all(isinstance(text, str) for text in (vocabulary, *fields["words"])):
        raise ValueError("vocabulary and words must contain only strings")
    # Older files have only `reference`, which was measured at one length.
    rows = fields.get("reference_by_length", {REFERENCE_WINDOW_LENGTH: fields["reference"]})
    table = {validate_int("length", int(n), 1): _parse_reference(row) for n, row in rows.items()}
    curve = [
        CurvePoint(validate_int("step", i, 0), train if train is None else float(train), float(val))
        for i, train, val in fields["curve"]
    ]
    training = dict(fields["training"])
    # The stored weights are from `best_step`, so its validation loss is the reference surprise.
    best_points = [point for point in curve if point.step == training.get("best_step")]
    loss = min((point.val_loss for point in best_points or curve), default=math.nan)
    surprise = loss / math.log(2) if 0 <= loss < math.inf else None
    size, tokenizer = ModelSize.from_config(config), CharTokenizer(vocabulary)
    reference = replace(_parse_reference(fields["reference"]), surprise=surprise)
    info = ModelInfo(
        name, size, tokenizer, tuple(fields["words"]), reference, tuple(curve), training
    )
    return config, replace(info, reference_by_length=table)


def reject_lfs_pointer(path: Path) -> None:
    """Without Git LFS, a clone contains a short pointer file instead of each large file."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise InputError("lfs_pointer", path=path)


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError("unreadable", path=path, reason=error.strerror) from None
    except (SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
        reason = f"missing key {error}" if isinstance(error, KeyError) else error
        raise InputError("checkpoint_damaged", path=path, reason=reason) from None


def read_metadata(path: Path) -> dict[str, str]:
    """Parse the header (a length, then JSON) directly: `safe_open` rejects non-UTF-8 paths."""
    with path.open("rb") as file:
        if (header_size := int.from_bytes(file.read(8), "little")) > path.stat().st_size:
            raise ValueError(f"header size {header_size} exceeds the file size")
        return json.loads(file.read(header_size)).get("__metadata__") or {}


def load_checkpoint(path: Path, name: str | None = None) -> tuple[LanguageModel, dict[str, Tensor]]:
    """Return the model and its resume state, which is empty unless training is unfinished."""
    reject_lfs_pointer(path)
    with _convert_read_errors(path):
        metadata = read_metadata(path)
        version = metadata.get("format_version")
    if version is None:
        raise InputError("checkpoint_foreign", path=path)
    if version != str(FORMAT_VERSION):
        found = format_value(version)
        raise InputError("checkpoint_newer", path=path, found=found, known=FORMAT_VERSION)
    with _convert_read_errors(path):
        config, info = _parse_metadata(name or str(path), metadata)
        # Clone, because memory that torch allocates is aligned for SIMD instructions.
        tensors = {k: v.clone() for k, v in safetensors.torch.load(path.read_bytes()).items()}
    resume_keys = [key for key in tensors if key.startswith(_RESUME_PREFIX)]
    resume_state = {key.removeprefix(_RESUME_PREFIX): tensors.pop(key) for key in resume_keys}
    return LanguageModel(build_model(config, tensors, path), info), resume_state
