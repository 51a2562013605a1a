"""The examples in the docs run, and their links resolve."""

import inspect
import re
import shlex

import pytest
import torch

import minigpt
from tests.support.api_client import ApiClient
from tests.support.processes import MINIGPT, ROOT, check_output, start_server
from tests.support.tutorial_model import PROSE, train_tutorial_model

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def get_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def get_anchors(page):
    """The anchor that GitHub generates for each heading outside code blocks."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def describe_parameters(signature):
    """Callers never use the name of a `**` parameter, so it is not compared."""
    return [
        (None if p.kind is p.VAR_KEYWORD else p.name, p.kind, p.default)
        for p in signature.parameters.values()
    ]


def get_commands(page):
    lines = [line for block in get_code_blocks(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("minigpt ")]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if get_code_blocks(p, "python")], ids=lambda p: p.name
)
def test_python_examples_run(page, server, capsys, request):
    namespace = {}
    for block in get_code_blocks(page, "python"):
        if "SmolLM2" in block:
            request.getfixturevalue("smol_chat")
        exec(block.replace("http://127.0.0.1:7860", server.url), namespace)
    assert capsys.readouterr().out


@pytest.mark.subprocess
@pytest.mark.parametrize("page", [p for p in PAGES if get_commands(p)], ids=lambda p: p.name)
def test_shell_examples_run(page, tmp_path, request):
    """Run each command as written, except that `train` gets few steps and `serve` a free port."""
    torch.save(train_tutorial_model().state_dict(), tmp_path / "model.pt")
    for name in ("my.txt", "tinyshakespeare.txt", "korean-novels.txt"):
        (tmp_path / name).write_bytes(PROSE.encode())
    for arguments in get_commands(page):
        if any("SmolLM2" in word for word in arguments):
            request.getfixturevalue("smol_chat")  # skips the rest without huggingface.co
        if arguments[0] == "serve":
            options = shlex.split(re.sub(r"--port \d+", "", shlex.join(arguments[1:])))
            with start_server(*options, cwd=tmp_path) as server:
                assert "done" in ApiClient(server.url).call(
                    "stream_completions", {"max_new_tokens": 2}
                )
        else:
            steps = (
                ["--steps", 2 if "--resume" in arguments else 1] if arguments[0] == "train" else []
            )
            assert check_output(*MINIGPT, *arguments, *steps, cwd=tmp_path)


def test_example_link_parses_without_notices(api_client):
    teaching = (ROOT / "docs/teaching.md").read_text(encoding="utf-8")
    (query,) = re.findall(r"^http://127.0.0.1:7860/(\?.*)", teaching, re.M)
    link = api_client.call("parse_link", {"query": query})
    assert link["notices"] == [] and link["controls"]["prompt"] == "My lord"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8"))
    broken_links = []
    for path, anchor in links:
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            broken_links.append((path, anchor))
    assert broken_links == []


@pytest.mark.parametrize("name", minigpt.__all__)
def test_reference_signature_matches_source(name):
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    (parameter_list,) = re.findall(rf"^\| `{name}\((.*?)\)` \|", reference, re.M)
    documented = inspect.signature(eval(f"lambda {parameter_list}: None"))
    assert describe_parameters(documented) == describe_parameters(
        inspect.signature(getattr(minigpt, name))
    )
