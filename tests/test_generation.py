import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from minigpt import GPT, compare, generate
from minigpt.generation import generate_steps
from minigpt.settings import SamplingParams, SequenceSpec
from tests.support.custom_models import Bigram
from tests.support.inputs import knob_strategy
from tests.support.references import generate_reference

sequence_strategy = st.tuples(
    knob_strategy | st.just({"greedy": True}), st.sampled_from([0, 1, 2**32 - 1])
)


@given(
    st.lists(st.integers(0, 22), min_size=1, max_size=20),
    st.lists(sequence_strategy, min_size=1, max_size=4),
)
def test_mixed_batch_equals_reference_loops_also_past_the_context(tiny_model, prompt, batch):
    steps = generate_steps(
        tiny_model, np.array([prompt]), [SequenceSpec(SamplingParams(**k), s) for k, s in batch], 24
    )
    actual = np.hstack([step.token_ids for step in steps]).tolist()
    assert actual == [
        generate_reference(tiny_model, prompt, 24, seed, **knobs) for knobs, seed in batch
    ]


def test_row_i_has_seed_plus_i_and_its_own_prompt(tiny_model):
    idx = torch.tensor([[1, 2], [3, 4], [1, 2]])
    output = generate(tiny_model, idx, 20, top_k=8, seed=7)
    expected = [
        p + generate_reference(tiny_model, p, 20, 7 + i, top_k=8)
        for i, p in enumerate(idx.tolist())
    ]
    assert output.tolist() == expected


@given(st.integers(0, 19), st.integers(0, 22), knob_strategy)
def test_first_tokens_leave_later_draws_unchanged(tiny_model, position, token, knobs):
    def generate_with(first):
        return generate(tiny_model, torch.tensor([[1]]), 20, seed=3, first_tokens=first, **knobs)[
            0, 1:
        ]

    original = generate_with(())
    assert generate_with(original[: position + 1]).equal(original)
    first = [*original[:position].tolist(), token]
    assert generate_with(first).tolist() == generate_reference(
        tiny_model, [1], 20, 3, first, **knobs
    )


@pytest.mark.parametrize(
    ("first", "message"),
    [([1, 2, 3], "max_new_tokens is only 2"), ([23], "0 to 22"), ("12", "list of token ids")],
)
def test_invalid_first_tokens_are_rejected(tiny_model, first, message):
    with pytest.raises(ValueError, match=message):
        generate(tiny_model, torch.tensor([[1]]), 2, first_tokens=first)


def test_shipped_model_equals_the_reference_loop_across_the_end_of_its_context(shakespeare):
    ids = shakespeare.tokenizer.encode("Good morrow, sweet lord. " * 20)
    output = generate(shakespeare.model, torch.tensor([ids]), 30, top_p=0.9, seed=3)
    assert output[0, 500:].tolist() == generate_reference(shakespeare.model, ids, 30, 3, top_p=0.9)


def test_only_an_unseeded_draw_uses_the_global_generator(tiny_model):
    idx = torch.tensor([[1]])
    torch.manual_seed(4)
    generate(tiny_model, idx, 5, seed=0)
    generate(tiny_model, idx, 5, greedy=True)
    assert generate(tiny_model, idx, 9)[0, 1:].tolist() == generate_reference(tiny_model, [1], 9, 4)


def test_generate_switches_dropout_off_and_restores_the_mode():
    model, idx = GPT(9, 8, d_model=8, dropout=0.5), torch.tensor([[1]])
    output = generate(model, idx, 7, seed=0)
    assert all(module.training for module in model.modules())
    model(output)[0].sum().backward()  # the result is an ordinary tensor, fit for training on
    assert output[0, 1:].tolist() == generate_reference(model.eval(), [1], 7, 0)


def test_generate_steps_leaves_gradients_on_between_steps_and_may_change_threads(tiny_model):
    steps = generate_steps(tiny_model, np.array([[1]]), [SequenceSpec(SamplingParams(), 0)], 2)
    first = next(steps)
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(next, steps).result()
    assert [first.token_ids.item(), second.token_ids.item()] == generate_reference(
        tiny_model, [1], 2, 0
    )


def test_end_token_finishes_a_row(tiny_model):
    unbounded = generate_reference(tiny_model, [1], 12, 0)
    model = copy.deepcopy(tiny_model)
    model.end_ids = {unbounded[4], unbounded[9]}
    end = min(map(unbounded.index, model.end_ids))
    output = generate(model, torch.tensor([[1]]), 12, seed=0)
    assert output[0, 1:].tolist() == unbounded[:end] + [unbounded[end]] * (12 - end)


@pytest.mark.parametrize(
    ("idx", "options", "message"),
    [
        (torch.tensor([1]), {}, r"shape \(B, T\)"),
        (torch.zeros(1, 0, dtype=torch.long), {}, "at least one token"),
        (torch.tensor([[23]]), {}, "0 to 22, not 23"),
        (torch.tensor([[1]]), {"seed": 2**32}, "seed"),
        (torch.tensor([[1]]), {"max_new_tokens": -1}, "max_new_tokens"),
    ],
)
def test_invalid_arguments_are_rejected(tiny_model, idx, options, message):
    with pytest.raises(ValueError, match=message):
        generate(tiny_model, idx, **{"max_new_tokens": 3} | options)


def test_zero_new_tokens_returns_the_prompt(tiny_model):
    assert generate(tiny_model, torch.tensor([[1, 2]]), 0).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "format_output",
    [lambda x: x, lambda x: (x, None), lambda x: (x[:, -1:], None), lambda x: x - x.mean(0) + x],
    ids=["logits", "with a loss", "last position only", "rows that affect each other"],
)
def test_any_module_with_a_block_size_generates_and_can_still_be_trained(format_output):
    model = Bigram(format_output)
    output = generate(model, torch.tensor([[1], [2]]), 12, top_k=4, seed=3)
    model.format_output = lambda x: x
    model(output[:, :4]).sum().backward()
    assert model.drop.training and model.scores.weight.grad.any()
    model.eval().format_output = format_output
    assert output[:, 1:].tolist() == [
        generate_reference(model, [1 + i], 12, 3 + i, top_k=4) for i in (0, 1)
    ]


def test_invalid_model_is_rejected_with_the_cause(shakespeare):
    for model, message in [
        (nn.Embedding(3, 3), "set model.block_size"),
        (shakespeare, "pass lm.model"),
        (Bigram(lambda x: x[0]), r"It returned \(1, 7\)"),
        (Bigram(lambda x: {"scores": x}), "It returned dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            generate(model, torch.tensor([[1]]), 2)


@pytest.mark.parametrize("compiled", ["wrapper", "in place", "one block"])
def test_compiled_model_generates_and_is_not_modified(tiny_model, compiled):
    model = callable_model = copy.deepcopy(tiny_model).train()
    if compiled == "wrapper":
        callable_model = torch.compile(model, backend="eager")
    else:
        (model if compiled == "in place" else model.blocks[1]).compile(backend="eager")
    output = generate(callable_model, torch.tensor([[1, 2]]), 5, seed=0)
    assert output[0, 2:].tolist() == generate_reference(tiny_model, [1, 2], 5, 0)
    torch.testing.assert_close(model.state_dict(), tiny_model.state_dict(), atol=0, rtol=0)
    assert all(module.training for module in callable_model.modules())


def test_first_thread_to_finish_leaves_dropout_off_for_the_other():
    first_entered, second_entered, first_exited = (threading.Event() for _ in range(3))
    model, modes = GPT(9, 8, d_model=8, dropout=0.5), []

    def synchronize_threads(module, args):
        if threading.current_thread() is threading.main_thread():
            second_entered.set()
            assert first_exited.wait(30)
            modes.extend(module.training for each in model.modules())
        else:
            first_entered.set()
            assert second_entered.wait(30)

    model.register_forward_pre_hook(synchronize_threads)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(generate, model, torch.tensor([[1]]), 1, seed=0)
        first.add_done_callback(lambda _: first_exited.set())
        assert first_entered.wait(30)
        assert generate(model, torch.tensor([[1]]), 1, seed=0).equal(first.result())
    assert modes and not any(modes)
    assert all(module.training for module in model.modules())


def test_threads_share_a_model_in_train_mode(tiny_model):
    model = copy.deepcopy(tiny_model).train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.5

    def generate_tokens(seed):
        return generate(model, torch.tensor([[1]]), 5 + seed, seed=seed)[0, 1:].tolist()

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(generate_tokens, range(24)))
    assert actual == [generate_reference(tiny_model, [1], 5 + seed, seed) for seed in range(24)]
    assert all(module.training for module in model.modules())


def test_decode_takes_a_tensor_of_one_row(shakespeare):
    decode, idx = shakespeare.tokenizer.decode, torch.tensor([shakespeare.tokenizer.encode("Go")])
    assert [decode(x) for x in (idx, idx[0], idx[0, 1], idx[0].numpy())] == ["Go", "Go", "o", "Go"]
    with pytest.raises(ValueError, match=r"one row of ids, not the shape \(2, 2\)"):
        decode(idx.repeat(2, 1))
    with pytest.raises(ValueError, match="0 to 64, not 65"):
        decode(torch.tensor([65]))


def test_frequency_penalty_lets_a_chat_model_end_its_answer(smol_chat):
    """The chat template holds the end token, which a penalty on the prompt would suppress."""
    presets = {"penalized": {"greedy": True, "frequency_penalty": 1}}
    table = compare(smol_chat, "What is the capital of France?", 30, runs=1, presets=presets)
    assert table.text[0] == "The capital of France is Paris."
