"""After any edit to the model, everything agrees with a reference loop over its own `forward`."""

import copy
import itertools
import math
import random
import re
import sys

import pytest
import torch
from torch.nn import functional as F

from minigpt import GPT, compare, generate, score
from minigpt.errors import load_catalog
from minigpt.experiments.explanation import explain_token
from minigpt.experiments.introspection import inspect_forward_pass
from minigpt.settings import SamplingParams
from minigpt.ui.playground.probability_table import render_probability_table
from tests.backends.helpers import get_tracer_rejection
from tests.support.api_client import ApiClient
from tests.support.model_edits import EDITS, FORWARD, create_logits_edit
from tests.support.processes import (
    MINIGPT,
    ROOT,
    check_output,
    create_edited_checkout,
    run_command,
    start_server,
)
from tests.support.references import PRESET_KNOBS, generate_reference

PROMPT, MAX_NEW_TOKENS = "My good lord, I ", 16


def check_interfaces(lm):
    """Check each interface against the model's `forward`, and return the generated ids."""
    model, ids = lm.model, lm.tokenizer.encode(PROMPT)
    output = generate(model, torch.tensor([ids]), MAX_NEW_TOKENS, seed=0)[0, len(ids) :].tolist()
    assert output == generate_reference(model, ids, MAX_NEW_TOKENS, 0)

    table = compare(lm, PROMPT[-3:], 6, runs=1)
    expected = [
        generate_reference(model, ids[-3:], 6, 0, **knobs) for knobs in PRESET_KNOBS.values()
    ]
    assert list(table.text) == list(map(lm.tokenizer.decode, expected))

    window = torch.tensor([(ids + output)[-model.block_size :]])
    with torch.no_grad():
        logits = model(window)[0][0]
    probs = logits[-1].softmax(-1)
    table_probs = {
        t["id"]: t["probs"][0] for t in explain_token(lm, ids + output, SamplingParams())["tokens"]
    }
    assert table_probs == pytest.approx({i: probs[i].item() for i in table_probs}, abs=1e-4)
    assert probs.argmax().item() in table_probs
    long_ids = (ids * 9)[-model.block_size :]  # long enough to leave the eager backend
    best = model(torch.tensor([long_ids]))[0][0, -1].softmax(-1).max().item()
    assert explain_token(lm, long_ids, SamplingParams())["tokens"][0]["probs"][0] == pytest.approx(
        best, abs=1e-4
    )

    sequence = ids + output
    with torch.no_grad():
        prefixes = (sequence[:end][-model.block_size :] for end in range(1, len(sequence)))
        rows = [model(torch.tensor([prefix]))[0][0, -1].softmax(-1) for prefix in prefixes]
    assert list(score(lm, lm.tokenizer.decode(sequence)).probability) == pytest.approx(
        [row[token].item() for row, token in zip(rows, sequence[1:], strict=True)], abs=1e-4
    )

    inspection = inspect_forward_pass(lm, ids + output, block=0, distance=0)
    assert inspection["loss"] == pytest.approx(F.cross_entropy(logits[:-1], window[0, 1:]).item())
    assert inspection["logit_lens"][-1]["prob"] == pytest.approx(probs.max().item())
    return output


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("when", ["before", "after"])
def test_interfaces_follow_an_edit_before_or_after_the_first_call(
    lm, shakespeare, monkeypatch, edit, when
):
    ids = lm.tokenizer.encode(PROMPT)
    original = (
        check_interfaces(lm)
        if when == "after"
        else generate_reference(shakespeare.model, ids, MAX_NEW_TOKENS, 0)
    )
    EDITS[edit](lm.model, monkeypatch)
    assert check_interfaces(lm) != original


def test_explain_token_follows_an_edit_at_the_same_position(lm):
    before = explain_token(lm, [1, 2], SamplingParams())
    EDITS["weights"](lm.model, None)
    assert (
        explain_token(lm, [1, 2], SamplingParams())["tokens"][0]["id"] != before["tokens"][0]["id"]
    )


def test_hook_sees_every_step_and_nothing_else(lm):
    lengths = []
    lm.model.blocks[2].register_forward_hook(lambda _, x, y: lengths.append(y.size(1)))
    generate(lm.model, torch.tensor([[1, 2]]), 4)
    assert lengths == [2, 3, 4, 5]


def count_in_attribute(model):
    model.calls = getattr(model, "calls", 0) + 1
    return model.calls


def count_in_list(model):
    model.call_log.append(None)
    return len(model.call_log)


@pytest.mark.parametrize("count", [count_in_attribute, count_in_list])
def test_stateful_forward_is_called_as_in_the_reference_loop(lm, monkeypatch, count):
    monkeypatch.setattr(GPT, "forward", lambda m, x: FORWARD(m, x)[0] * (1 if count(m) < 6 else -1))
    lm.model.call_log = []
    model_copy = copy.deepcopy(lm.model)
    output = generate(lm.model, torch.tensor([[1]]), 12, seed=0)
    assert (
        output[0, 1:].tolist() == generate_reference(model_copy, [1], 12, 0)
        and count(lm.model) == 13
    )


def test_forward_with_side_effects_is_not_traced(lm, monkeypatch):
    calls = itertools.count(1)
    scales = {
        "random module": lambda: 1 + (random.random() < 1e-9),
        "logits differ": calls.__next__,
    }
    for cause, scale in scales.items():
        create_logits_edit(lambda y, idx, scale=scale: y * scale())(lm.model, monkeypatch)
        assert cause in get_tracer_rejection(lm.model)
    monkeypatch.undo()
    lm.model.tok_emb.max_norm, before = 0.1, lm.model.tok_emb.weight.clone()
    assert "max_norm" in get_tracer_rejection(lm.model) and lm.model.tok_emb.weight.equal(before)


@pytest.mark.parametrize("where", ["around", "inside"])
def test_autocast_applies_to_generate_too(lm, monkeypatch, where):
    if where == "inside":
        monkeypatch.setattr(GPT, "forward", torch.autocast("cpu", torch.bfloat16)(FORWARD))
    with torch.autocast("cpu", torch.bfloat16, enabled=where == "around"):
        output = generate(lm.model, torch.tensor([[1]]), 40, greedy=True)
        assert output[0, 1:].tolist() == generate_reference(lm.model, [1], 40, 0, greedy=True)
        assert "autocast is enabled" in get_tracer_rejection(lm.model)


@pytest.mark.parametrize("tensor", ["ln_f.bias", "blocks.0.attn.qkv.weight", "pos_emb.weight"])
@pytest.mark.parametrize("greedy", [False, True])
def test_nan_weights_are_refused(lm, tensor, greedy):
    idx = torch.tensor([[1]])
    generate(lm.model, idx, 3)
    lm.model.get_parameter(tensor).data[5] = math.nan  # in pos_emb: only from the sixth token on
    for call in (
        lambda: generate(lm.model, idx, 20, greedy=greedy),
        lambda: compare(lm, "a", 20),
        lambda: explain_token(lm, [1] * 20, SamplingParams(greedy=greedy)),
        lambda: inspect_forward_pass(lm, [1] * 20, 0, 0),
    ):
        with pytest.raises(ValueError, match="its weights for NaN"):
            call()


def test_edit_of_model_py_reaches_the_command_and_the_server(tmp_path, shakespeare, api_client):
    edits = {"x = x + self.drop(": "x = self.drop(", "return x + self.drop(": "return self.drop("}
    options = create_edited_checkout(tmp_path, {"minigpt/model.py": edits})
    code = (
        "import sys, minigpt; sys.path.append(sys.argv[1]); "
        "from tests.support.references import generate_reference; "
        "lm = minigpt.load(); print(lm.tokenizer.decode(generate_reference(lm.model, [1], 30, 0)))"
    )
    expected = check_output(sys.executable, "-c", code, ROOT, **options)[:-1]
    assert expected != shakespeare.tokenizer.decode(
        generate_reference(shakespeare.model, [1], 30, 0)
    )
    assert (
        check_output(*MINIGPT, "generate", " ", "--max-new-tokens", 30, **options)
        == f" {expected}\n"
    )
    with start_server(**options) as server:
        edited = ApiClient(server.url)
        assert edited.compare(" ", max_new_tokens=30)["data"][0][6]["text"] == expected
        for call in ("explain_position", "inspect_model"):
            payload = {"prompt": PROMPT}
            assert edited.call(call, payload)["html"] != api_client.call(call, payload)["html"]


@pytest.mark.subprocess
def test_nan_from_an_edit_is_reported_by_the_command_and_the_server(tmp_path):
    edits = {"self.ln_f(x))": "self.ln_f(x).log())"}
    options = create_edited_checkout(tmp_path, {"minigpt/model.py": edits})
    result = run_command(*MINIGPT, "compare", "a", **options)
    warning, error = result.stderr.splitlines()
    assert result.returncode == 1 and error.startswith("Error: The logits contain NaN")
    assert "Cause: log: the tracer does not support this operation (model.py" in warning
    with start_server(**options) as server:
        assert (
            ApiClient(server.url).call("stream_completions", {})["error"]["key"] == "error.logits"
        )
        assert "Traceback" not in server.log
        assert server.log.count("Cause: log:") == 3  # once for each model, not for each worker


def test_probability_table_names_a_cut_made_by_the_model(lm, monkeypatch):
    EDITS["cuts tokens itself"](lm.model, monkeypatch)
    table = explain_token(lm, [1], SamplingParams())
    values = {"model": "", "context": "", "sampled_id": None}
    values |= {"is_expanded": False, "has_long_tokens": False}
    html = render_probability_table(table, SamplingParams(), character=None, **values)
    assert html.count('data-cut="model"') == 11 + 1  # the listed tokens, and "others"
    assert set(re.findall(r'data-t="(.*?)"', html)) <= load_catalog().keys()
