"""Reads `torch.save` and safetensors files without executing code from them."""

import json
import pickle
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PosixPath, WindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch.torch_version import TorchVersion

from minigpt.errors import InputError
from minigpt.models.checkpoint import read_metadata, reject_lfs_pointer

# The unpickling allowlist: data-only types often saved with weights, such as a loss or CLI options.
_NUMPY_LOADERS = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
_ALLOWED: list[Any] = [Namespace, SimpleNamespace, PosixPath, WindowsPath, np.ndarray, np.dtype]
_ALLOWED += [TorchVersion, *_NUMPY_LOADERS, *(type(np.dtype(code)) for code in "?bhilqBHILQefdU")]
_ALLOWED += [(f, f"numpy.core.multiarray.{f.__name__}") for f in _NUMPY_LOADERS]  # type: ignore[union-attr]


def _parse_json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _create_unpickling_error(path: Path) -> InputError:
    with suppress(Exception), torch.serialization.safe_globals(_ALLOWED):
        if names := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            return InputError("import_unsafe", path=path, kinds=", ".join(sorted(names)[:3]))
    return InputError("import_unreadable", path=path, reason="UnpicklingError")


def read_torch_file(path: Path) -> Any:
    if path.is_dir():
        raise InputError("import_directory", path=path)
    reject_lfs_pointer(path)
    try:
        with path.open("rb") as file:
            if file.read(9).endswith(b"{"):  # safetensors: a length, and then JSON
                metadata = {k: _parse_json_or_text(v) for k, v in read_metadata(path).items()}
                return metadata | {"state_dict": safetensors.torch.load(path.read_bytes())}
            file.seek(0)
            with torch.serialization.safe_globals(_ALLOWED):
                return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise _create_unpickling_error(path) from None
    except Exception as error:  # a corrupt pickle can raise almost any exception
        raise InputError("import_unreadable", path=path, reason=type(error).__name__) from None


def iterate_dicts(saved: Any, depth: int = 2) -> Iterator[Mapping[Any, Any]]:
    """Yield `saved` and the dicts and namespaces nested in it, up to `depth` levels down."""
    entries = vars(saved) if isinstance(saved, Namespace | SimpleNamespace) else saved
    if isinstance(entries, dict):
        yield entries
        for value in entries.values() if depth else ():
            yield from iterate_dicts(value, depth - 1)


def find_values(saved: Any, *keys: str) -> Iterator[Any]:
    """Yield the values stored under any of `keys`, in `saved` or in a dict nested in it."""
    return (entries[key] for entries in iterate_dicts(saved) for key in keys if key in entries)
