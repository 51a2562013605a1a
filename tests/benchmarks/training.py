"""`minigpt train` with no options, against nanoGPT's CPU config, and on larger corpora."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from minigpt import load, wrap
from tests.benchmarks.common import measure_medians, measure_seconds, print_timing
from tests.support.processes import MINIGPT, run_command
from tests.support.references import get_gpt2_state_dict

NANOGPT_ARGUMENTS = (
    "train.py config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=20 "
    "--log_interval=1 --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 "
    "--max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
)


def _measure_time_and_memory(*command):
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.05)
    assert process.returncode == 0
    return time.perf_counter() - start, f"peak {peak / 1e6:.0f} MB"


def benchmark_training():
    if "MINIGPT_CORPORA" not in os.environ:
        print("training skipped: set MINIGPT_CORPORA to the directory with tinyshakespeare.txt")
        return
    corpus_path = Path(os.environ["MINIGPT_CORPORA"], "tinyshakespeare.txt")
    with tempfile.TemporaryDirectory() as directory:
        output_path, large_path = Path(directory, "m.safetensors"), Path(directory, "large.txt")
        command = [*MINIGPT, "train", "--out", output_path, "--force", "--device", "cpu"]
        timers = [lambda: measure_seconds(run_command, *command, corpus_path, check=True)]
        if checkout := os.environ.get("NANOGPT"):  # with its shakespeare_char data prepared
            nanogpt_command = [sys.executable, *NANOGPT_ARGUMENTS.split()]
            timers.append(
                lambda: measure_seconds(run_command, *nanogpt_command, cwd=checkout, check=True)
            )
        minigpt_seconds, *nanogpt_seconds = measure_medians(timers, rounds=1)
        note = (
            f"nanoGPT {nanogpt_seconds[0]:.1f} s: {nanogpt_seconds[0] / minigpt_seconds:.1f}x"
            if nanogpt_seconds
            else "NANOGPT not set"
        )
        print_timing("minigpt train, whole command", minigpt_seconds, note)
        print(
            run_command(
                *MINIGPT, "eval", corpus_path, "--model", output_path, "--context", 64
            ).stdout,
            end="",
        )
        for copies in (1, 9, 27):
            large_path.write_bytes(corpus_path.read_bytes() * copies)
            size = large_path.stat().st_size / 1e6
            print_timing(
                f"minigpt train, {size:.0f} MB", *_measure_time_and_memory(*command, large_path)
            )


def benchmark_corpus_commands():
    """Time everything else that reads a corpus, on Tiny Shakespeare and on ten copies of it."""
    if "MINIGPT_CORPORA" not in os.environ:
        print("skipped: set MINIGPT_CORPORA to the directory with tinyshakespeare.txt")
        return
    corpus = Path(os.environ["MINIGPT_CORPORA"], "tinyshakespeare.txt").read_text(encoding="utf-8")
    lm = load()
    with tempfile.TemporaryDirectory() as directory:
        corpus_path, state_dict_path, output_path = (
            Path(directory, name) for name in ("t.txt", "m.pt", "m.safetensors")
        )
        torch.save(get_gpt2_state_dict(lm.model), state_dict_path)
        for copies in (1, 10):
            corpus_path.write_text(corpus * copies, encoding="utf-16")
            codec = lm.tokenizer.encode, lm.tokenizer.decode
            print_timing(
                f"wrap, {copies} times the text",
                measure_seconds(wrap, lm.model, *codec, text=corpus * copies),
            )
            for command in (
                ["eval", corpus_path],
                ["import", state_dict_path, "--text", corpus_path, "--out", output_path, "--force"],
                ["ablate", corpus_path],
            ):
                print_timing(
                    f"{command[0]}, {copies} times the text",
                    *_measure_time_and_memory(*MINIGPT, *command),
                )
