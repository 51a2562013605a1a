"""Finding out which backend runs a model, and why the tracer rejects one."""

import numpy as np
import torch

from minigpt import generate
from minigpt.backends.selection import select_backend
from tests.support.references import generate_reference


def get_selection(model):
    return select_backend(model, np.array([[1, 2]]), 10)


def get_backend_name(model):
    """The selected backend, after checking that it generates the reference loop's tokens."""
    output = generate(model, torch.tensor([[1, 2]]), 10, seed=0)
    assert output[0, 2:].tolist() == generate_reference(model, [1, 2], 10, 0)
    return get_selection(model).backend.name


def get_tracer_rejection(model):
    return get_selection(model).rejections["traced"]
