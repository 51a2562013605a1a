"""Models downloaded from huggingface.co."""

import pytest

from minigpt import load


def load_from_hub(name):
    """Skip the test if the Hub is unreachable."""
    try:
        return load(name)
    except ValueError as error:
        if error.message.key not in ("error.download", "error.hub_refused"):
            raise
        pytest.skip(f"needs huggingface.co: {error}")
