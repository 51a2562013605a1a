"""Where a browser test runs: on the local server, or in a rehearsed Hugging Face Space."""

import os
import re
import shlex
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

from tests.support.processes import ROOT, Server, check_output, copy_checkout, start_server

SPACE_PYTHON = os.environ.get("MINIGPT_SPACE_PYTHON")
PRIVATE_FILES = [
    "my.txt",
    "my.safetensors",
    ".env",
    ".venv/lib/minigpt/x.py",
    "minigpt/__pycache__/x.pyc",
]

# Decorators that repeat a test. Each parameter names a server fixture.
_SPACES = [pytest.param(name, marks=pytest.mark.space) for name in ("cpu_space", "zero_gpu_space")]
on_every_space = pytest.mark.parametrize("deployment", _SPACES, indirect=True)
on_every_deployment = pytest.mark.parametrize("deployment", ["server", *_SPACES], indirect=True)


@dataclass(frozen=True)
class Deployment:
    server: Server
    parent_url: str | None = None  # of the page that embeds the server's in an iframe


def upload_checkout(hub, directory):
    """Run the `hf upload` command of docs/deploying.md on a checkout that has PRIVATE_FILES."""
    checkout = copy_checkout(directory / "minigpt")
    for name in PRIVATE_FILES:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_bytes(b"private")
    docs = (ROOT / "docs/deploying.md").read_text("utf-8")
    (command,) = re.findall("^hf (upload .*)", docs, re.M)
    arguments = shlex.split(command.replace("YOUR-NAME/YOUR-SPACE", "teacher/minigpt"))
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(directory / "hf"), "HF_TOKEN": "hf_rehearsal"}
    env |= {f"HF_HUB_DISABLE_{name}": "1" for name in ("XET", "UPDATE_CHECK", "TELEMETRY")}
    check_output(sys.executable, "-m", "huggingface_hub.cli.hf", *arguments, cwd=checkout, env=env)


@contextmanager
def start_space(hub, directory, zero_gpu):
    """Start the files that were uploaded to `hub`, with a Space's environment variables."""
    if zero_gpu and not SPACE_PYTHON and not torch.version.cuda:
        pytest.skip("ZeroGPU's package needs a CUDA build of torch: `make rehearse` installs one")
    for name, content in hub.files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    env = {"SYSTEM": "spaces", "SPACE_ID": "teacher/minigpt", "CPU_CORES": "2"}
    env |= {"GRADIO_SSR_MODE": "true", "HF_HUB_OFFLINE": "1"}
    if zero_gpu:
        env |= {"SPACES_ZERO_GPU": "true", "SPACES_ZERO_DEVICE_API_URL": hub.url}
        env |= {"ZEROGPU_OFFLOAD_DIR": str(directory / "offload")}
    hub.posted_paths.clear()
    command = [SPACE_PYTHON or sys.executable, "app.py"]
    with start_server(command=command, env=env, cwd=directory) as server:
        assert hub.posted_paths == ["/startup-report"] * zero_gpu
        assert len(server.get_workers()) == 2
        yield server
        assert "Traceback" not in server.log, server.log
