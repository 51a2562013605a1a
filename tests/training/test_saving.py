"""Stopping or repeating `minigpt train` never loses a checkpoint."""

import itertools
import os
import signal
import stat
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from minigpt import load
from minigpt.models.output_files import get_unfinished_path, lock_output_file
from minigpt.training.trainer import Trainer
from tests.support.processes import MINIGPT, ROOT, check_output, run_command
from tests.training.helpers import TINY_CONFIG, train_to_end

OLD_CHECKPOINT = (ROOT / "tests/fixtures/format-1.safetensors").read_bytes()
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals or modes")


@pytest.fixture
def output_path(text_file):
    return text_file.with_name("내 모델.safetensors")


@pytest.fixture
def command(text_file, output_path):
    shape = ["--n-layer", "1", "--d-model", "24", "--block-size", "32"]
    return [*MINIGPT, "train", text_file, "--out", output_path, *shape]


@contextmanager
def start_training(*command):
    """Start a long training run, and wait until it has saved at step 10."""
    with subprocess.Popen([*command, "--steps", "99999"], stderr=subprocess.PIPE) as process:
        try:
            next(line for line in process.stderr if line.startswith(b"step 10/"))
            yield process
        finally:
            process.kill()


def read_last_step(path):
    return load(path).info.curve[-1].step


@posix_only
@pytest.mark.parametrize(
    ("signal_name", "exit_code", "overwrite"),
    [
        ("SIGINT", 130, True),
        ("SIGKILL", -9, True),
        ("SIGKILL", -9, False),
        ("SIGTERM", 143, False),
    ],
)
@pytest.mark.subprocess
def test_stopped_run_resumes_and_keeps_old_file(
    command, text_file, output_path, signal_name, exit_code, overwrite
):
    if overwrite:
        output_path.write_bytes(OLD_CHECKPOINT)
        command.append("--force")
    with start_training(*command) as process:
        process.send_signal(getattr(signal, signal_name))
        stderr = process.communicate()[1].decode()
    step = read_last_step(get_unfinished_path(output_path) if overwrite else output_path)
    assert process.returncode == exit_code and step >= 10
    assert (f"Saved at step {step}." in stderr) == (signal_name != "SIGKILL")
    assert (output_path.read_bytes() == OLD_CHECKPOINT) == overwrite
    check_output(*command, "--resume", "--steps", step + 3)
    assert read_last_step(output_path) == step + 3
    assert set(output_path.parent.iterdir()) == {text_file, output_path}


@posix_only
@pytest.mark.subprocess
def test_closed_terminal_saves_checkpoint(command, text_file, output_path):
    """With this much text, no periodic save happens during the test."""
    text_file.write_bytes(text_file.read_bytes() * 3000)
    master_fd, slave_fd = os.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave_fd)
    restore_sighup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # in case of nohup
    command += ["--steps", "99999"]
    with subprocess.Popen(command, preexec_fn=restore_sighup, **streams) as process:
        os.close(slave_fd)
        output = b""
        while b"loss" not in output:
            output += os.read(master_fd, 4096)
        os.close(master_fd)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) != -signal.SIGHUP
    assert 0 < read_last_step(output_path) < 2000


@posix_only
@pytest.mark.subprocess
def test_nohup_ignores_sighup_and_lock_rejects_second_run(command, output_path):
    with start_training("nohup", *command) as process:
        process.send_signal(signal.SIGHUP)
        output_path.unlink()
        for options in ([], ["--force"]):
            second = run_command(*command, *options)
            assert second.returncode == 1 and "already writing" in second.stderr
        time.sleep(0.2)
        assert process.poll() is None


def test_resumed_forced_run_matches_uninterrupted_run(tmp_path, text_file, small_text, output_path):
    output_path.write_bytes(OLD_CHECKPOINT)
    first = Trainer.start(small_text, output_path, TINY_CONFIG, "cpu")
    list(itertools.islice(first.run(), 13))
    first.save()
    assert output_path.read_bytes() == OLD_CHECKPOINT
    resumed = train_to_end(Trainer.resume(text_file, output_path, {}, "cpu"))
    uninterrupted = train_to_end(
        Trainer.start(small_text, tmp_path / "uninterrupted", TINY_CONFIG, "cpu")
    )
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict())


def test_second_forced_run_renames_unfinished_checkpoint(text_file, small_text, output_path):
    output_path.write_bytes(OLD_CHECKPOINT)
    for steps in (13, 1):
        trainer = Trainer.start(small_text, output_path, TINY_CONFIG)
        list(itertools.islice(trainer.run(), steps))
        trainer.save()
    backup_path = trainer.notices[0].values["path"]
    assert output_path.read_bytes() == OLD_CHECKPOINT
    assert read_last_step(backup_path) == 13
    assert read_last_step(get_unfinished_path(output_path)) == 1
    assert Trainer.resume(text_file, backup_path, {}).step == 13


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_save_preserves_file_mode_and_symlink(tmp_path, small_text, output_path, mode):
    (target := tmp_path / "elsewhere" / "real").parent.mkdir()
    target.write_bytes(OLD_CHECKPOINT)
    target.chmod(mode)
    output_path.symlink_to("elsewhere/real")
    with lock_output_file(output_path, overwrite=True):
        with (
            pytest.raises(ValueError, match="already writing"),
            lock_output_file(target, overwrite=True),
        ):
            pass
        trainer = Trainer.start(small_text, output_path, TINY_CONFIG)
        trainer.save()
        assert stat.S_IMODE(trainer.checkpoint_path.stat().st_mode) == mode
        train_to_end(trainer)
    assert output_path.is_symlink() and read_last_step(target) == 40
    assert stat.S_IMODE(target.stat().st_mode) == mode and list(target.parent.iterdir()) == [target]


def test_lock_output_file_rejects_invalid_path(text_file, output_path):
    directory = text_file.parent
    output_path.write_bytes(b"existing")
    get_unfinished_path(directory / "paused").touch()
    original_files = set(directory.iterdir())
    for path, overwrite, message in [
        (output_path, False, "already exists"),
        (directory / "paused", False, "paused.unfinished already exists"),
        (text_file, True, "also an input"),
        (directory, True, "is a directory"),
        (directory / "missing" / "m", False, "Cannot write"),
        (directory / ("m" * 245), False, "Cannot write"),
    ]:
        with (
            pytest.raises(ValueError, match=message),
            lock_output_file(path, overwrite, [text_file]),
        ):
            pass
    assert output_path.read_bytes() == b"existing" and set(directory.iterdir()) == original_files


@pytest.mark.subprocess
def test_train_command_requires_force_to_overwrite(command, text_file, output_path):
    output_path.write_bytes(b"existing")
    result = run_command(*command)
    assert result.returncode == 1 and "--force" in result.stderr
    assert output_path.read_bytes() == b"existing"
    assert set(output_path.parent.iterdir()) == {text_file, output_path}
