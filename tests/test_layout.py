"""The rules of docs/architecture.md."""

import ast
import re

import pytest
import torch

from minigpt import generate, next_token_probs
from minigpt.sampling import FILTERS
from minigpt.settings import KNOBS
from tests.support.processes import ROOT

PACKAGE = ROOT / "minigpt"
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8")
    for path in PACKAGE.rglob("*.py")
}


def list_imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_part_imports_only_from_those_above_it_in_the_docs():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    order = re.findall(r"^\| `(\w+)(?:\.py|/)` \|", page, re.M)
    parts = {name: re.split(r"[./]", name)[0] for name in SOURCES if not name.startswith("__")}
    assert set(order) == set(parts.values())
    for name, part in parts.items():
        used = {i.split(".")[1] for i in list_imports(SOURCES[name]) if i.startswith("minigpt.")}
        assert not used & set(order[order.index(part) + 1 :]), name


def test_only_one_file_uses_gradio_internals():
    private = re.compile(
        r"from gradio\.|import gradio\.|\._(data|queue)\b|\.get_blocks|gradio_api/"
    )
    assert [name for name in SOURCES if private.search(SOURCES[name])] == [
        "ui/server/gradio_internals.py"
    ]


def test_only_the_store_has_a_module_level_variable():
    found = [
        (path.name, variable)
        for path in (ROOT / "assets/js").glob("*.js")
        for variable in re.findall(r"^(?:export )?(?:let|var) (\w+)", path.read_text("utf-8"), re.M)
    ]
    assert found == [("store.js", "state")]


def test_no_test_module_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        imported = list_imports(path.read_text(encoding="utf-8"))
        assert [name for name in imported if re.match(r"tests\..*\btest_", name)] == [], path


@pytest.mark.parametrize("knob", KNOBS)
def test_knob_has_a_filter_and_is_forwarded_by_the_python_functions(tiny_model, monkeypatch, knob):
    assert knob in FILTERS
    received = []
    monkeypatch.setitem(FILTERS, knob, lambda x, value, history: received.append(value) or x)
    values = (
        value for value in KNOBS[knob].get_sweep_values() if value and value != KNOBS[knob].off
    )
    knobs = {"temperature": 0.75, knob: next(values)}
    next_token_probs(torch.zeros(4), history=[1], **knobs)
    generate(tiny_model, torch.tensor([[1]]), 1, **knobs)
    assert received == 2 * [0.75 if knob == "temperature_last" else knobs[knob]]
