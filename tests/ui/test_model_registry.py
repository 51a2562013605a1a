"""The `load` argument that "Code" shows for each served model."""

from dataclasses import replace

import pytest

from minigpt.ui.model_registry import get_public_source


@pytest.mark.parametrize(
    ("sources", "local_file", "expected"),
    [
        (["korean", "org/name", "a/m.bin"], None, ["korean", "org/name", "a/m.bin"]),
        (["a/m.bin", "b/m.bin"], None, ["a/m.bin", "b/m.bin"]),
        (["../a/m.bin", "../b/n.bin"], None, ["m.bin", "n.bin"]),
        (["../a/m.bin", "../b/m.bin"], None, ["/path/to/model-1/m.bin", "/path/to/model-2/m.bin"]),
        (["m.bin", "../b/m.bin"], "m.bin", ["m.bin", "/path/to/model-2/m.bin"]),
        (["../b/m.bin"], "m.bin", ["/path/to/model-1/m.bin"]),
        (["../cwd/m.bin"], "m.bin", ["m.bin"]),
        (["../b/m.py:lm"], "m.py", ["/path/to/model-1/m.py:lm"]),
        (["../b/m.py:one", "../b/m.py:two"], None, ["m.py:one", "m.py:two"]),
        (["./korean", "../b/untrained"], "korean", ["./korean", "/path/to/model-2/untrained"]),
        ([None], None, [None]),
    ],
)
def test_public_source_never_names_another_model(
    shakespeare, tmp_path, monkeypatch, sources, local_file, expected
):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    if local_file:
        (tmp_path / "cwd" / local_file).touch()
    infos = [replace(shakespeare.info, source=source) for source in sources]
    assert [get_public_source(info, infos) for info in infos] == expected
