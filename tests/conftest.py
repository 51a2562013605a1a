import copy
import os
import random
import sys
from dataclasses import replace
from pathlib import Path
from urllib.request import getproxies

import pytest
import torch
from hypothesis import settings

from minigpt import GPT, load
from tests.support.api_client import ApiClient
from tests.support.hub import load_from_hub
from tests.support.processes import check_output, start_server

# The tests' own clients reach their servers directly, whatever proxy this machine has.
os.environ["no_proxy"] = ",".join(["127.0.0.1,localhost", getproxies().get("no", "")]).rstrip(",")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

FIXTURES_BY_MARKER = {
    "browser": {"browser"},
    "network": {"distilgpt2", "smol_chat"},
    "corpus": {"corpora"},
    "subprocess": {"server", "engine", "legacy_locale"},
}


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    """Derive each test's markers from its fixtures, and `slow` from its markers."""
    for item in items:
        for marker, fixtures in FIXTURES_BY_MARKER.items():
            if fixtures & set(item.fixturenames):
                item.add_marker(marker)
        markers = {marker.name for marker in item.iter_markers()}
        if markers & FIXTURES_BY_MARKER.keys() and "smoke" not in markers:
            item.add_marker("slow")


@pytest.fixture(scope="session")
def corpora():
    if not (directory := os.environ.get("MINIGPT_CORPORA")):
        pytest.skip("needs the training texts: set MINIGPT_CORPORA to their directory")
    return Path(directory)


@pytest.fixture(scope="session")
def shakespeare():
    return load("shakespeare")


@pytest.fixture
def lm(shakespeare):
    """A copy of the Shakespeare model that a test may edit."""
    return replace(shakespeare, model=copy.deepcopy(shakespeare.model))


@pytest.fixture(scope="session")
def korean():
    return load("korean")


@pytest.fixture(scope="session")
def distilgpt2():
    return load_from_hub("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def smol_chat():
    return load_from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def chat_model_directory(tmp_path_factory):
    """A tiny chat model as `save_pretrained` writes it."""
    from tests.support.pretrained_models import save_tiny_pretrained

    return str(save_tiny_pretrained(tmp_path_factory.mktemp("models") / "내 챗봇"))


@pytest.fixture(scope="session")
def tiny_model():
    """Random weights, large enough that every position and token matters."""
    torch.manual_seed(0)
    model = GPT(23, 16, d_model=24, n_head=3, n_layer=2).eval()
    for parameter in model.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model


@pytest.fixture(scope="session")
def small_text():
    words = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran", "고양이가", "앉았다", "똠방각하"]
    choose_words = random.Random(0).choices
    return "".join(" ".join(choose_words(words, k=6)) + ".\n" for _ in range(200))


@pytest.fixture
def text_file(tmp_path, small_text):
    path = tmp_path / "내 글.txt"
    path.write_bytes(small_text.encode())
    return path


@pytest.fixture(scope="session")
def legacy_locale(tmp_path_factory):
    """Environment variables for a non-UTF-8 locale, and a function that encodes arguments in it."""
    env = {"PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    if sys.platform == "win32":  # the default "ANSI" code page is not UTF-8
        return env, str
    if not Path("/usr/share/i18n/locales/ko_KR").exists():
        pytest.skip("needs glibc's locale sources: the `locales` package")
    directory = tmp_path_factory.mktemp("locale")
    check_output("localedef", "-i", "ko_KR", "-f", "EUC-KR", directory / "ko_KR.EUC-KR")
    env |= {"LOCPATH": str(directory), "LC_ALL": "ko_KR.EUC-KR"}
    return env, lambda text: os.fsdecode(text.encode("euc-kr"))


@pytest.fixture(scope="session")
def server():
    with start_server() as running_server:
        yield running_server
        assert "Traceback" not in running_server.log, running_server.log


@pytest.fixture(scope="session")
def api_client(server):
    return ApiClient(server.url)
