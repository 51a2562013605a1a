"""python -m tests.benchmarks [PART ...]. Run it on an otherwise idle machine."""

import os
import sys
import warnings

import torch
import transformers

from tests.benchmarks import library, load, optimizations, others, page, questions, training

PARTS = {
    "library": library.benchmark_shipped_models,
    "gpt2": library.benchmark_gpt2,
    "chat": others.benchmark_chat_model,
    "others": others.benchmark_custom_models,
    "questions": questions.benchmark_experiments,
    "optimizations": optimizations.benchmark_optimizations,
    "browser": page.benchmark_browser,
    "class": load.benchmark_classroom,
    "costliest": load.benchmark_costliest_request,
    "soak": load.run_soak_test,
    "sizes": page.benchmark_prompt_lengths,
    "train": training.benchmark_training,
    "texts": training.benchmark_corpus_commands,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"Unknown benchmark: {', '.join(unknown)}. Choose from: {', '.join(PARTS)}.")
    warnings.filterwarnings("ignore", "Removed the prompt|The trailing space|The prompt has")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cpu = torch.cpu.get_capabilities().get("cpu_name")
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{cpu}, {os.cpu_count()} cores; {versions}")
    for name in sys.argv[1:] or PARTS:
        print(f"\n== {name}")
        PARTS[name]()
