"""Running commands, servers and browsers as subprocesses."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
MINIGPT = [sys.executable, "-m", "minigpt"]


def run_command(*command, env=None, **options):
    environment = os.environ | (env or {})
    options = {"encoding": "utf-8"} | options
    return subprocess.run(list(map(str, command)), capture_output=True, env=environment, **options)


def check_output(*command, **options):
    result = run_command(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def find_program(*names):
    """Return the path of the first of `names` on the PATH, or skip the test."""
    path = next(filter(None, map(shutil.which, names)), None)
    return path or pytest.skip(f"needs {' or '.join(names)} on the PATH")


def run_in_shell(command, shell=None, **options):
    """Return the output of a `minigpt` command line run in `shell`: by default sh, or cmd."""
    command_line = f'"{sys.executable}" -m {command}'
    if shell is None:
        return subprocess.check_output(command_line, shell=True, encoding="utf-8", **options)
    if shell == "pwsh":
        env = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
        return check_output(
            find_program(shell), "-NoProfile", "-c", f"& {command_line}", env=env, **options
        )
    # An interactive shell, so that ! triggers history expansion.
    return check_output(find_program(shell), "-fic", command_line, **options)


def copy_checkout(destination):
    patterns = ".*", "__pycache__", "*.egg-info", "build", "tests", "node_modules"
    return shutil.copytree(ROOT, destination, ignore=shutil.ignore_patterns(*patterns))


def create_edited_checkout(directory, edits):
    """Copy the checkout and apply {file: {old: new}}. Return the subprocess options that use it."""
    checkout = copy_checkout(directory / "edited")
    for name, replacements in edits.items():
        source = (checkout / name).read_text(encoding="utf-8")
        for old, new in replacements.items():
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        (checkout / name).write_text(source, encoding="utf-8")
    return {"cwd": checkout, "env": {"PYTHONPATH": str(checkout)}}


class Server:
    def __init__(self, process, url, log):
        self.process, self.url, self._log = process, url, log

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8")

    def get_workers(self):
        children = psutil.Process(self.process.pid).children(recursive=True)
        return [child for child in children if "spawn_main" in " ".join(child.cmdline())]

    def get_cpu_seconds(self):
        workers = self.get_workers()
        assert workers, "found no worker process, so every CPU check would pass"
        return sum(sum(worker.cpu_times()[:2]) for worker in workers)

    def wait_until_busy(self):
        before, deadline = self.get_cpu_seconds(), time.monotonic() + 60
        while self.get_cpu_seconds() < before + 0.5:
            assert time.monotonic() < deadline, "the workers never started"
            time.sleep(0.05)

    def wait_until_idle(self, timeout):
        """Return whether the workers stop computing within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            before = self.get_cpu_seconds()
            time.sleep(0.4)
            if self.get_cpu_seconds() - before < 0.03:
                return True
        return False


@contextmanager
def start_server(*arguments, command=(*MINIGPT, "serve"), env=None, cwd=ROOT):
    """Start a server process on a free loopback port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"GRADIO_SERVER_PORT": str(port)} | (env or {})
    # Windows cannot delete the log until the workers, which exit a moment later, close it.
    temporary_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with temporary_directory as directory, Path(directory, "log").open("wb") as log:
        process = subprocess.Popen(
            [*map(str, command), *map(str, arguments)],
            env=environment,
            cwd=cwd,
            stdout=log,
            stderr=log,
        )
        server = Server(process, f"http://127.0.0.1:{port}", Path(log.name))
        try:
            deadline = time.monotonic() + 180
            while "Running on" not in server.log:
                assert process.poll() is None and time.monotonic() < deadline, server.log
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()
            process.wait()


def find_chromium():
    """Return MINIGPT_CHROMIUM, or a Chromium-based browser on the PATH."""
    names = ("chromium", "chromium-browser", "google-chrome", "chrome", "msedge")
    return os.environ.get("MINIGPT_CHROMIUM") or next(filter(None, map(shutil.which, names)), None)


def launch_chromium(playwright):
    args = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    return playwright.chromium.launch(executable_path=find_chromium(), args=args)
