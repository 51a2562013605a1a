"""The models that a host serves, and their public names."""

import os
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from minigpt.models import names
from minigpt.models.info import LanguageModel, ModelInfo, validate_language_model

ModelSource: TypeAlias = str | os.PathLike[str] | LanguageModel  # a name, a path or a model
ModelList: TypeAlias = list[str | LanguageModel]


def _make_unique_name(name: str, used_names: Container[str], position: int) -> str:
    """Append the model's list position to a duplicate name. Shared links contain these names."""
    while name in used_names:
        name = f"{name} ({position})"
    return name


def normalize_models(models: Any) -> ModelList:
    """Return `models` as a list. A loaded model loses `source`, as it may have been modified."""
    sources = models if isinstance(models, list | tuple) else [] if models is None else [models]
    result: ModelList = []
    for model in sources or (*names.SHIPPED, names.UNTRAINED):
        if not isinstance(model, str | os.PathLike):
            model = validate_language_model(model)
            result.append(replace(model, info=replace(model.info, source=None)))
        elif (source := names.normalize_source(model)) not in result:
            result.append(source)
    return result


def prepare_local_models(models: ModelList) -> ModelList:
    """Load Python files and give in-process models unique names.

    A model that a Python file defines cannot be sent to a worker process.
    """
    used_names, result = {model for model in models if isinstance(model, str)}, models.copy()
    for i, model in enumerate(models):
        if isinstance(model, str) and names.PYTHON_FILE_PATTERN.fullmatch(model):
            from minigpt.models.loading import load

            model = load(model)
        if not isinstance(model, str):
            used_names.add(name := _make_unique_name(model.info.name, used_names, i + 1))
            result[i] = replace(model, info=replace(model.info, name=name))
    return result


def _is_in_cwd(name: str) -> bool:
    path = Path(name).absolute()
    return path.is_relative_to(Path.cwd()) and ".." not in path.parts


def _get_public_path(name: str) -> str:
    """Return a path that reveals nothing outside the host's working directory."""
    path = Path(name).absolute()
    return path.relative_to(Path.cwd()).as_posix() if _is_in_cwd(name) else path.name


def _resolve_file(source: str) -> str:
    """Return the real path of the file or directory in `source`, without any ":variable"."""
    match = names.PYTHON_FILE_PATTERN.fullmatch(source)
    return os.path.realpath(match["path"] if match else source)


def get_public_source(info: ModelInfo, infos: Iterable[ModelInfo]) -> str | None:
    """Return the argument of `load` to show for `info`, one of the served `infos`.

    It never names another model. If a hidden directory makes it ambiguous, a placeholder with
    the model's position replaces that directory.
    """
    if info.source is None or info.source in names.BUILT_IN:
        return info.source
    public_path, sources = _get_public_path(info.source), [other.source for other in infos]
    if _is_in_cwd(info.source):
        return f"./{public_path}" if public_path in names.BUILT_IN else public_path
    file, local_file = _resolve_file(info.source), _resolve_file(public_path)
    files = {_resolve_file(s) for s in sources if s and _get_public_path(s) == public_path}
    if os.path.exists(local_file):
        files.add(local_file)
    if files == {file} and public_path not in names.BUILT_IN:
        return public_path
    return f"/path/to/model-{sources.index(info.source) + 1}/{public_path}"


def index_by_public_name(models: ModelList, infos: Sequence[ModelInfo]) -> dict[str, ModelInfo]:
    """Key `infos` by public name, in the order of `models`."""
    by_name, result = {info.name: info for info in infos}, dict[str, ModelInfo]()
    for position, model in enumerate(models, 1):
        info = by_name[model if isinstance(model, str) else model.info.name]
        result[_make_unique_name(_get_public_path(info.name), result, position)] = info
    return result
