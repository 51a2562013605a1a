"""`serve` from Python: in a script, during training, and in a notebook's kernel."""

import re
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import MethodType

import httpx
import nbformat
import pytest
import torch
from gradio_client import Client
from nbclient import NotebookClient
from torch import nn

from minigpt import compare, load, serve
from tests.support.api_client import ApiClient
from tests.support.custom_models import wrap_custom_model, write_model_file
from tests.support.processes import ROOT, check_output, start_server


def compare_over_http(url, prompt, model=None):
    return [
        record["text"]
        for record in ApiClient(url).compare(prompt, model, max_new_tokens=20)["data"][0]
    ]


def compare_in_process(lm, prompt):
    return list(compare(lm, prompt, 20).text)


def is_running_package_code(thread):
    frame = sys._current_frames().get(thread.ident)
    frames = traceback.walk_stack(frame) if frame else ()
    return any(frame.f_globals["__name__"].startswith("minigpt.") for frame, _ in frames)


@pytest.mark.subprocess
def test_serve_offers_names_paths_and_models_in_order_until_closed(lm, korean):
    custom_lm, path = wrap_custom_model(name="<b>mine</b>"), ROOT / "checkpoints/korean.safetensors"
    lm.model.ln_f.weight.data.neg_()
    threads_before = set(threading.enumerate())
    with closing(
        serve([custom_lm, "shakespeare", lm, path, custom_lm], block=False, workers=1)
    ) as server:
        error = ApiClient(server.url).call("stream_completions", {"model": "?"})["error"]
        choices = error["values"]["choices"]
        pattern = r"<b>mine</b>, shakespeare, shakespeare \(3\), \S*korean.safetensors, .* \(5\)"
        assert re.fullmatch(pattern, choices)
        expected = [custom_lm, load(), lm, korean, custom_lm]
        for name, model in zip(choices.split(", "), expected, strict=True):
            assert compare_over_http(server.url, " ", name) == compare_in_process(model, " ")
        code = ApiClient(server.url).call("export_code", {"model": "shakespeare (3)"})["texts"]
        assert list(code) == ["card.python"] and "load(" not in code["card.python"]
        server_threads = set(threading.enumerate()) - threads_before
        assert any(map(is_running_package_code, server_threads))
    # A thread that is still inside torch when the interpreter exits can abort the process.
    assert not list(filter(is_running_package_code, server_threads))
    with pytest.raises(httpx.ConnectError):
        httpx.get(server.url)
    for thread in server_threads:
        thread.join(timeout=15)
    assert not set(threading.enumerate()) - threads_before


@pytest.mark.subprocess
def test_serve_tracks_weight_changes_and_keeps_training_mode():
    custom_lm, training_flags, thread_count = wrap_custom_model(), [], torch.get_num_threads()
    model = custom_lm.model.inner
    model.cached_tensor = (
        model.out.weight * 2
    )  # as after `self.scores = scores`; deepcopy refuses it
    model.lock = threading.Lock()
    original = weakref.ref(model)  # the server would redirect a plain reference to its copy
    model.out.register_forward_hook(
        lambda *_: training_flags.extend(m.training for m in original().modules())
    )
    with closing(serve(custom_lm, block=False)) as server:
        api_client, first_texts = ApiClient(server.url), compare_over_http(server.url, "a")
        with ThreadPoolExecutor(1) as pool:
            assert (
                torch.get_num_threads()
                == pool.submit(torch.get_num_threads).result()
                == thread_count
            )
        assert (
            training_flags
            and all(training_flags)
            and first_texts == compare_in_process(custom_lm, "a")
        )
        before = [
            api_client.call(name, {"prompt": "a"})
            for name in ("get_weights_version", "explain_position")
        ]
        assert api_client.call("get_weights_version", {}) == before[0]
        model.out.bias.data[3] += 9
        assert (
            first_texts != compare_over_http(server.url, "a") == compare_in_process(custom_lm, "a")
        )
        assert api_client.call("get_weights_version", {}) != before[0]
        assert api_client.call("explain_position", {"prompt": "a"}) != before[1]


@pytest.mark.parametrize(
    "reference_kind", ["closure", "default", "method", "old forward", "compiled", "uncopyable"]
)
@pytest.mark.subprocess
def test_serve_disables_dropout_however_forward_references_layers(reference_kind):
    custom_lm = wrap_custom_model()
    model, layer = custom_lm.model.inner, custom_lm.model.inner.stack[0]
    if reference_kind == "compiled":
        model.stack = torch.compile(model.stack, backend="eager")
    elif reference_kind == "uncopyable":
        model.locks = [threading.Lock()]
    else:
        old = layer.forward
        layer.forward = {
            "old forward": lambda x: 9 * old(x),
            "closure": lambda x: x + 9 * layer.sa(x),
            "default": lambda x, captured=layer: x + 9 * captured.sa(x),
            "method": MethodType(lambda self, x: x + 9 * self.sa(x), layer),
        }[reference_kind]
    with closing(serve(custom_lm, block=False)) as server:
        assert compare_over_http(server.url, "a") == compare_in_process(custom_lm, "a")
    assert all(module.training for module in model.modules())


@pytest.mark.subprocess
def test_serve_reports_exception_in_forward(capsys):
    custom_lm = wrap_custom_model()
    with closing(serve(custom_lm, block=False)) as server:
        custom_lm.model.inner.format_output = lambda logits: 1 / 0
        error = ApiClient(server.url).call("stream_completions", {"prompt": "a"})["error"]
    assert error == {"key": "error.model_failed", "values": {"kind": "ZeroDivisionError"}}
    assert "1 / 0" in capsys.readouterr().err


def test_serve_rejects_unwrapped_module_and_suggests_wrap():
    with pytest.raises(ValueError, match=r"not a Linear.*wrap\(model"):
        serve(nn.Linear(1, 1))


@pytest.mark.subprocess
def test_serve_needs_no_main_guard_and_accepts_single_name(tmp_path, korean):
    (tmp_path / "mine.py").write_text(
        "from gradio_client import Client; from minigpt import serve; print('once')\n"
        "client = Client(serve('korean', block=False).url, verbose=False)\n"
        "print(ascii(client.predict(' ', max_new_tokens=20, api_name='/compare')[0]['text']))"
    )
    stdout = check_output(sys.executable, "mine.py", cwd=tmp_path, timeout=120)
    assert stdout.count("once") == 1 and ascii(compare_in_process(korean, " ")[0]) in stdout


@pytest.mark.subprocess
def test_python_model_file_runs_once_and_exported_code_loads_it(tmp_path):
    name = write_model_file(tmp_path)
    with start_server("--model", name, "--model", "korean", cwd=tmp_path) as server:
        assert compare_over_http(server.url, "a", "내 모델") == compare_in_process(
            wrap_custom_model(), "a"
        )
        code = ApiClient(server.url).call("export_code", {"prompt": "a"})["texts"]
        assert f'load("{name}")' in code["card.python"] and f'"{name}"' in code["card.command"]
        assert server.log.count("step 0") == 1


@pytest.mark.subprocess
def test_chat_model_over_http_matches_python_api(chat_model_directory):
    lm = load(chat_model_directory)
    with start_server("--model", chat_model_directory, "--workers", 1) as server:
        client = Client(server.url, verbose=False)
        for chat in (True, False):
            table = compare(lm, "the", 9, chat=chat)
            records = client.predict("the", max_new_tokens=9, chat=chat, api_name="/compare")
            assert [record["text"] for record in records] == list(table.text)
            assert records[0]["prompt"] == table.attrs["prompt"]
        response = ApiClient(server.url).call("stream_completions", {"chat": "no"})
        assert response["error"]["key"] == "error.choice"


CHECK_CELL = """
from gradio_client import Client
records = Client(page.url, verbose=False).predict("The ", max_new_tokens=30, api_name="/compare")
completions.append([record["text"] for record in records])
assert completions[-1] == list(compare(lm, "The ", 30).text)
"""


@pytest.mark.subprocess
def test_notebook_runs_in_a_kernel():
    notebook = nbformat.read(ROOT / "docs/your_own_gpt.ipynb", 4)
    *_, table_cell, serve_cell, training_cell = (
        cell for cell in notebook.cells if cell.cell_type == "code"
    )
    new_code_cell, index = nbformat.v4.new_code_cell, notebook.cells.index(training_cell)
    notebook.cells[index:] = [
        new_code_cell(f"completions = []; first = page{CHECK_CELL}"),
        training_cell,
        new_code_cell(f"{CHECK_CELL}assert completions[0] != completions[1]"),
        new_code_cell(f"try: serve('koraen')\nexcept ValueError: pass{CHECK_CELL}"),
        new_code_cell(serve_cell.source),
        new_code_cell(
            f"{CHECK_CELL}assert page.url == first.url and page is not first\npage.close()"
        ),
    ]
    NotebookClient(notebook, timeout=300).execute()

    def get_html(cell):
        return "".join(output.get("data", {}).get("text/html", "") for output in cell.outputs)

    assert re.search(r'<iframe src="http://127.0.0.1:\d+/"', get_html(serve_cell))
    assert len(re.findall(r"col2\" >[^<]{200,}</td>", get_html(table_cell))) == 6
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
