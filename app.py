"""What Hugging Face Spaces and `python app.py` run."""

import os

if __name__ == "__main__":
    gpu_function = None
    if os.environ.get("SPACES_ZERO_GPU"):
        import spaces

        # ZeroGPU starts only apps with a GPU function. Ours does nothing and is never called.
        gpu_function = spaces.GPU(lambda: None)

    from minigpt import serve
    from minigpt.cli.console import run_as_command

    with run_as_command():
        serve(unused_handler=gpu_function)
