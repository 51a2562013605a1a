"""A `forward` that draws random numbers gives one text for one seed, on every path."""

import threading
from zlib import crc32

import pytest
import torch
from torch.nn import functional as F

from minigpt import compare, generate, score
from minigpt.experiments.explanation import explain_token
from minigpt.experiments.introspection import inspect_forward_pass
from minigpt.settings import SamplingParams
from minigpt.training.evaluation import compute_validation_loss
from tests.support.custom_models import CONTEXT, CustomModel, wrap_custom_model
from tests.support.references import generate_reference

RANDOM_OPERATIONS = {
    "dropout": lambda y: F.dropout(y, 0.3),
    "attention dropout": lambda y: F.scaled_dot_product_attention(y, y, y, None, 0.3, True),
    "noisy router": lambda y: y + torch.randn_like(y),
    "layer drop": lambda y: -y if torch.rand(1).item() < 0.3 else y,
}


def wrap_random_model(operation):
    output = RANDOM_OPERATIONS[operation]
    return wrap_custom_model(model=lambda size: CustomModel(size, format_output=output).eval())


@pytest.mark.parametrize("operation", RANDOM_OPERATIONS)
def test_seed_fixes_the_text_and_the_cause_is_logged_once(operation, caplog):
    lm, prompt = wrap_random_model(operation), torch.tensor([[1, 2]])

    def forward(idx):
        with torch.random.fork_rng([]):
            torch.manual_seed(crc32(idx.numpy().tobytes()))
            return lm.model.inner(idx)

    forward.block_size = CONTEXT
    expected = [generate_reference(forward, [1, 2], 15, seed) for seed in (3, 4)]
    state = torch.get_rng_state()
    assert generate(lm.model, prompt.repeat(2, 1), 15, seed=3)[:, 2:].tolist() == expected
    assert torch.get_rng_state().equal(state)
    (message,) = (message for message in caplog.messages if "random numbers" in message)
    assert message.startswith("CustomModel draws random numbers in eval mode (test_randomness.py")


def test_score_table_and_inspection_see_the_logits_of_generation():
    lm = wrap_random_model("dropout")
    row = compare(lm, "the ", 8, runs=1).iloc[0]  # greedy
    scores = score(lm, row.text, "the ")
    assert scores.surprise.mean() == pytest.approx(row.surprise) and set(scores["rank"]) == {1}
    ids = lm.tokenizer.encode("the ")
    top_token = explain_token(lm, ids, SamplingParams())["tokens"][0]
    assert top_token["probs"][0] == pytest.approx(scores.probability[0])
    assert inspect_forward_pass(lm, ids, 0, 0) == inspect_forward_pass(lm, ids, 0, 0)
    assert len({compute_validation_loss(lm.model, torch.tensor(ids * 9)) for _ in range(2)}) == 1


def test_edited_gpt_is_reproducible_from_its_first_call(lm):
    lm.model.drop.forward, idx = lambda x: F.dropout(x, 0.3), torch.tensor([[1]])
    outputs = []
    for _ in range(2):
        torch.manual_seed(5)
        outputs.append(generate(lm.model, idx, 20))
    assert outputs[0].equal(outputs[1])


class Identity(torch.autograd.Function):
    """`vmap` raises for it, although it is not random."""

    @staticmethod
    def forward(context, x):
        return x


@pytest.mark.parametrize("function", [torch.clone, Identity.apply])
def test_random_numbers_of_another_thread_are_not_blamed_on_the_model(lm, caplog, function):
    drawn, lm.model.drop.forward = [], function

    def draw_on_another_thread(*_):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(1).item()))
        thread.start()
        thread.join()

    lm.model.register_forward_hook(draw_on_another_thread)
    torch.manual_seed(0)
    generate(lm.model, torch.tensor([[1]]), 3, seed=0)
    torch.manual_seed(0)
    assert drawn == [torch.rand(1).item() for _ in drawn] != []
    assert not [message for message in caplog.messages if "random numbers" in message]
