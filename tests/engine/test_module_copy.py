"""A copy runs without dropout however a function reaches the modules, and spares the original."""

from functools import partial, wraps
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from minigpt.engine.module_copy import copy_modules
from tests.support.custom_models import CustomModel

NOTEBOOK_EDITS = {
    "bound method": "old = block.forward; block.forward = lambda x: old(x)",
    "edited twice": "a = block.forward; b = lambda x: a(x); block.forward = lambda x: b(x)",
    "wraps": "old = block.forward; block.forward = wraps(old)(lambda x: old(x))",
    "partial": "block.forward = partial(lambda old, x: old(x), block.forward)",
    "global partial": "old = partial(type(block).forward, block); block.forward = lambda x: old(x)",
    "keyword default": "block.forward = lambda x, *, old=block.forward: old(x)",
    "closure": "block.forward = (lambda old: lambda x: old(x))(block.forward)",
    "dict": "olds = {0: block.forward}; block.forward = lambda x: olds[0](x)",
    "list": "olds = [block.forward]; block.forward = lambda x: [olds[i](x) for i in [0]][0]",
    "object": "saved = SimpleNamespace(old=block.forward); block.forward = lambda x: saved.old(x)",
    "new container": "outer = nn.Sequential(block.sa); block.forward = lambda x: outer(x)",
    "decorator": "block.forward = torch.no_grad()(block.forward)",
    "compiled": "block.forward = torch.compile(block.forward, backend='eager')",
    "callable": "old = block.forward\nclass Patch:\n def __call__(self, x): return old(x)\n"
    "block.forward = Patch()",
    "new module": "old = block.forward\nclass Patch(nn.Module):\n"
    " def forward(self, x): return old(x)\nmodel.kept, model.stack[0] = block, Patch()",
    "hook": "block.register_forward_hook(lambda _, x, y: y + block.sa(y))",
    "hook on one module": "model.out.register_forward_hook(lambda m, x, y: y * (m is model.out))",
}


@pytest.mark.parametrize("edit", NOTEBOOK_EDITS)
def test_copy_in_eval_mode_never_calls_the_original_modules(edit):
    model, idx = CustomModel(9), torch.tensor([[1, 2, 3, 4]])
    names = {"partial": partial, "wraps": wraps, "SimpleNamespace": SimpleNamespace, "nn": nn}
    exec(NOTEBOOK_EDITS[edit], names | {"torch": torch, "model": model, "block": model.stack[0]})
    model_copy = copy_modules(model).eval()
    assert all(module.training for module in model.modules())
    assert model_copy.out.weight is model.out.weight
    torch.testing.assert_close(model_copy(idx), model.eval()(idx))


def test_hook_of_a_copy_appends_to_the_original_list():
    model, lengths = CustomModel(9), []
    model.out.register_forward_hook(lambda m, x, y: lengths.append((m is model.out, y.size(1))))
    copy_modules(model)(torch.tensor([[1, 2]]))
    assert lengths == [(True, 2)]


def test_global_named_like_an_attribute_is_not_searched():
    class Unsearchable(list):
        def __iter__(self):
            pytest.fail("The global `data` was searched.")

    model = CustomModel(9)
    exec("model.format_output = lambda y: y.data", {"model": model, "data": Unsearchable()})
    assert copy_modules(model) is not model
