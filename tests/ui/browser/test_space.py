"""A rehearsal of a Space: the documented upload, a Space's variables, and the page in an iframe.

Tests in other modules join it with `@on_every_deployment`. `make rehearse` runs them all on a clean
Python 3.12, whose path it sets in MINIGPT_SPACE_PYTHON.
"""

import sys

import pytest
import yaml
from playwright.sync_api import expect

from tests.support.api_client import ApiClient
from tests.support.processes import ROOT, check_output
from tests.ui.browser.deployments import SPACE_PYTHON, on_every_space

pytestmark = [pytest.mark.space, pytest.mark.subprocess]


def test_upload_contains_space_and_no_private_files(hub):
    assert b"private" not in hub.files.values()
    card = yaml.safe_load(hub.files["README.md"].split(b"---")[1])
    assert (card["sdk"], card["python_version"]) == ("gradio", "3.12")
    assert card["app_file"] in hub.files and len(card["short_description"]) <= 60
    assert f"gradio=={card['sdk_version']}" in hub.files["requirements.txt"].decode().splitlines()


@on_every_space
def test_client_can_call_public_endpoints_but_not_gpu_function(deployment):
    api_client = ApiClient(deployment.server.url)

    def can_join_queue(index):
        body = {"fn_index": index, "session_hash": "s", "event_data": {}}
        bodies = (body | {"data": data} for data in ([], [5]))
        return any(api_client.post("/queue/join", body).is_success for body in bodies)

    callable_names = {
        name for name, index in api_client.fn_indices.items() if can_join_queue(index)
    }
    assert callable_names == {"generate", "compare", "next_token", "sweep", "score"}


@on_every_space
@pytest.mark.parametrize("width", [1440, 390])
def test_panel_and_dialog_open_inside_parent_viewport(open_page, width):
    ui = open_page(context_options={"viewport": {"width": width, "height": 800}})
    ui("body").evaluate("() => new Promise(r => setInterval(() => window.parentIFrame && r(), 50))")
    ui.click_token("F", 3)
    expect(ui("#stages .drawn")).to_be_in_viewport(ratio=0.99)
    ui("#card-F [data-action=code]").dispatch_event("click")
    expect(ui("#dialog")).to_be_in_viewport(ratio=0.99)
    assert ui.page.locator("iframe").bounding_box()["height"] == 750


@pytest.mark.network
@pytest.mark.skipif(not SPACE_PYTHON, reason="needs the clean interpreter of `make rehearse`")
@pytest.mark.parametrize("model", ["distilgpt2", "smol_chat"])
def test_requirements_alone_run_hub_model(request, model):
    """A library that these models need must come from requirements.txt, not the dev extras."""
    name = request.getfixturevalue(model).info.name
    command = ["-m", "minigpt", "generate", "한 and", "--model", name]
    assert check_output(SPACE_PYTHON, *command, cwd=ROOT) == check_output(sys.executable, *command)
