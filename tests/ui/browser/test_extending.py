"""A learner adds a knob and a language, by following docs/architecture.md."""

import re

import pytest
import torch
from gradio_client import Client
from playwright.sync_api import expect

from tests.support.processes import (
    MINIGPT,
    ROOT,
    check_output,
    create_edited_checkout,
    start_server,
)

FRENCH_CATALOG = """\ufeff[language]
name = "Français"
model = "untrained"
[control]
generate.value = "Écrire"
[lesson.prompt]
sure = "Bonjou"
"""


@pytest.fixture(scope="module")
def checkout_options(tmp_path_factory):
    docs = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    declaration, function, catalog_entries = re.findall(
        r"^```text\n# .*?\n(.*?)^```", docs, re.M | re.S
    )
    edits = {
        "minigpt/settings.py": {
            "    temperature_last: ": f"    {declaration}    temperature_last: "
        },
        "minigpt/sampling.py": {"def next_token_probs(": f"{function}\n\ndef next_token_probs("},
        "assets/text/en.toml": {"[knob]\n": f"[knob]\n{catalog_entries}"},
    }
    checkout_options = create_edited_checkout(tmp_path_factory.mktemp("extended"), edits)
    (checkout_options["cwd"] / "assets/text/fr.toml").write_text(
        FRENCH_CATALOG, encoding="utf-8", newline="\r\n"
    )
    return checkout_options


@pytest.fixture(scope="module")
def server(checkout_options):
    with start_server(**checkout_options) as running_server:
        yield running_server


def test_new_knob_reaches_every_interface(open_page, server, checkout_options, shakespeare):
    logits = shakespeare.model(torch.tensor([shakespeare.tokenizer.encode("My ")]))[0][0, -1]
    third_token = shakespeare.tokenizer.decode(logits.topk(3).indices[-1])
    options = ["--skip-top", 2, "--top-p", 1, "--temperature", 0.01, "--max-new-tokens", 1]
    output = check_output(*MINIGPT, "generate", "My ", *options, **checkout_options)
    assert output == f"My {third_token}\n"
    knobs = {"skip_top": 2, "temperature": 0.01}
    client = Client(server.url, verbose=False)
    assert client.predict("My ", **knobs, api_name="/generate")["text"][0] == third_token

    ui = open_page(prompt="My ", top_k=0, top_p=1, lang="ko", model="shakespeare", **knobs)
    assert ui.get_completion("own")[0] == third_token
    expect(ui("#card-own .caption")).to_contain_text("skip 2")
    expect(ui("#stages [data-cut=skip_top]")).to_have_count(2)
    ui.set_number("skip_top", 4)
    expect(ui("#stages [data-cut=skip_top]")).to_have_count(4)
    assert "skip_top=4" in ui.get_share_link()


def test_new_language_needs_only_a_catalog_file(open_page):
    ui = open_page(context_options={"locale": "fr-CA"})
    expect(ui(".languages button")).to_have_text(["English", "Français", "한국어"])
    expect(ui("#generate")).to_have_text("Écrire")
    expect(ui("#new_seed")).to_have_text("New seed")  # not translated yet
    expect(ui("#model input")).to_have_value("untrained")
    ui.open_tab("lesson")
    ui.run_and_wait(lambda: ui.click_action("setUp", "odds"))
    expect(ui("#prompt textarea")).to_have_value("Bonjou")
