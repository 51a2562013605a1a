import itertools
import sys
from dataclasses import replace

import pytest
import torch

from minigpt import load
from minigpt.experiments.snippets import quote_for_shell
from minigpt.models import checkpoint
from minigpt.text.corpus import read_text, split_train_validation
from minigpt.training import memory, optimizer
from minigpt.training.config import TRAINING_PRESETS
from minigpt.training.evaluation import compute_validation_loss
from minigpt.training.trainer import Trainer
from tests.support.processes import MINIGPT, ROOT, check_output, run_command
from tests.training.helpers import TINY_CONFIG, train_to_end


def test_validation_loss_matches_reference_loop(tiny_model):
    ids = torch.randint(23, (30,), generator=torch.Generator().manual_seed(0))
    losses = [
        -tiny_model(ids[None, i // 8 * 8 : i + 1])[0][0, -1].log_softmax(-1)[ids[i + 1]].item()
        for i in range(29)
    ]
    assert compute_validation_loss(tiny_model, ids, 8) == pytest.approx(sum(losses) / 29, abs=1e-5)


def test_resumed_run_matches_uninterrupted_run(tmp_path, text_file, small_text):
    config = replace(TINY_CONFIG, dropout=0.1)
    uninterrupted = train_to_end(Trainer.start(small_text, tmp_path / "a", config, "cpu"))
    first = Trainer.start(small_text, tmp_path / "b", config, "cpu")
    list(itertools.islice(first.run(), 13))
    first.save()
    resumed = train_to_end(Trainer.resume(text_file, tmp_path / "b", {}, "cpu"))
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict())
    assert uninterrupted.info.curve[-1].val_loss < uninterrupted.info.curve[0].val_loss - 0.5
    assert not checkpoint.load_checkpoint(tmp_path / "b")[1]


def test_training_uses_only_float32_without_bfloat16_support(tmp_path, small_text, monkeypatch):
    monkeypatch.setattr(optimizer, "has_bfloat16", lambda device: False)
    trainer = Trainer.start(small_text, tmp_path / "m", TINY_CONFIG, "cpu")
    with torch.profiler.profile(record_shapes=True) as profile:
        next(trainer.run())
    events = profile.profiler.kineto_results.events()
    dtypes = {dtype for event in events for dtype in event.dtypes()}
    assert "float" in dtypes and "c10::BFloat16" not in dtypes
    curve = train_to_end(trainer).info.curve
    assert curve[-1].val_loss < curve[0].val_loss - 0.5


def test_resume_rejects_changed_text_config_or_finished_run(tmp_path, text_file, small_text):
    output_path = tmp_path / "m"
    train_to_end(Trainer.start(small_text, output_path, TINY_CONFIG))
    (other_file := tmp_path / "other").write_bytes(text_file.read_bytes() + b"a")
    for text, overrides, message in [
        (other_file, {}, "different text"),
        (text_file, {"d_model": 48}, "d_model 24, not 48"),
        (text_file, {}, "already done 40 steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            Trainer.resume(text, output_path, overrides)
    extended = train_to_end(Trainer.resume(text_file, output_path, {"steps": 45}))
    assert extended.info.curve[-1].step == 45


def test_format_1_fixture_resumes(tmp_path, text_file):
    output_path = tmp_path / "m"
    output_path.write_bytes((ROOT / "tests/fixtures/format-1.safetensors").read_bytes())
    assert train_to_end(Trainer.resume(text_file, output_path, {})).info.curve[-1].step == 40


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("cp1252-french", "cp1252"), ("cp1252-french", "cp1250"), ("utf8-times-table", "cp949")],
)
def test_resume_uses_original_encoding(tmp_path, name, encoding):
    """Version 0.1 misdetected the last two encodings, and its unfinished runs must resume."""
    path = ROOT / f"tests/fixtures/texts/{name}.txt"
    text = read_text(path, encoding)
    Trainer.start(text, tmp_path / "m", TINY_CONFIG).save()
    resumed = Trainer.resume(path, tmp_path / "m", {})
    assert resumed.text == text and f"as {encoding}" in resumed.notices[0].translate()


def test_trainer_keeps_best_weights_and_excludes_validation_split(tmp_path):
    text = "ab" * 900 + "cb" * 100  # learning "ab" raises the loss on the validation split
    trainer = Trainer.start(text, tmp_path / "m", TINY_CONFIG)
    lm = train_to_end(trainer)
    val_ids = torch.tensor(lm.tokenizer.encode(split_train_validation(text)[1]))
    loss = compute_validation_loss(lm.model, val_ids)
    assert loss == pytest.approx(min(point.val_loss for point in lm.info.curve), abs=1e-4)
    assert lm.info.curve[-1].val_loss > loss + 0.2


@pytest.mark.subprocess
def test_default_train_command_reaches_target_loss(tmp_path, corpora):
    text, output_path = corpora / "tinyshakespeare.txt", tmp_path / "my.safetensors"
    result = run_command(*MINIGPT, "train", text, "--out", output_path)
    assert result.returncode == 0, result.stderr
    assert f"minigpt serve --model {quote_for_shell(str(output_path))}" in result.stdout
    lm = load(output_path)
    ids = torch.tensor(lm.tokenizer.encode(split_train_validation(read_text(text))[1]))
    assert compute_validation_loss(lm.model, ids, 64) <= 1.80


def test_resume_recomputes_best_loss_on_new_validation_sample(tmp_path, text_file, small_text):
    """A short run samples part of this validation split, and a long run uses all of it."""
    text_file.write_bytes((small_text * 60).encode())
    first = train_to_end(Trainer.start(small_text * 60, tmp_path / "m", TINY_CONFIG, "cpu"))
    trainer = Trainer.resume(text_file, tmp_path / "m", {"steps": 5000}, "cpu")
    full_loss = pytest.approx(compute_validation_loss(first.model, trainer.val_ids), abs=1e-5)
    assert trainer._best_loss == full_loss != min(point.val_loss for point in first.info.curve)


@pytest.mark.parametrize(
    ("option", "value"),
    [("d_model", 96000), ("block_size", 10**6), ("n_layer", 10**6), ("n_layer", 10**400)],
    ids=lambda value: str(value)[:10],
)
def test_oversized_config_is_rejected_with_memory_estimate(
    tmp_path, small_text, monkeypatch, option, value
):
    monkeypatch.setattr(memory, "get_total_memory", lambda: 8 * 10**9)
    config = replace(TRAINING_PRESETS["quick"], **{option: value})
    with pytest.raises(ValueError, match=r"needs about \S+ GB of RAM, and there are 8.0 GB"):
        Trainer.start(small_text, tmp_path / "m", config, "cpu")


PEAK_MEMORY_SCRIPT = """
import dataclasses, pathlib, sys, torch._dynamo
from minigpt.training.config import TRAINING_PRESETS
from minigpt.training.memory import estimate_memory
from minigpt.training.trainer import Trainer
def read_status_bytes(field):
    return 1024 * int(open("/proc/self/status").read().split(field)[1].split()[0])
config = dataclasses.replace(TRAINING_PRESETS["quick"], **eval(sys.argv[1]))
baseline = read_status_bytes("VmRSS:")
trainer = Trainer.start("abcdefg" * 9000, pathlib.Path("m"), config, "cpu")
next(trainer.run()); trainer.save()
print(sum(estimate_memory(config, 7, trainer.device)) / (read_status_bytes("VmHWM:") - baseline))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    "shape", [{"d_model": 576}, {"block_size": 4000}, {"n_layer": 24}], ids=str
)
@pytest.mark.subprocess
def test_memory_estimate_is_close_to_measured_peak(tmp_path, shape):
    ratio = float(check_output(sys.executable, "-c", PEAK_MEMORY_SCRIPT, shape, cwd=tmp_path))
    assert 0.5 < ratio < 1.6


def test_failed_allocation_raises_input_error():
    with pytest.raises(ValueError, match="Out of memory"), memory.convert_memory_errors():
        torch.empty(2**60, dtype=torch.uint8)
