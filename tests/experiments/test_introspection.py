import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn

from minigpt import wrap
from minigpt.backends.tracer import trace_model
from minigpt.experiments.introspection import inspect_forward_pass
from minigpt.experiments.prompts import build_prompt_from_ids
from minigpt.model import GPT, Attention, Block
from minigpt.ui.inside import render_inspection
from tests.support.custom_models import Bigram
from tests.support.model_edits import (
    EDITS,
    apply_block_in_place,
    apply_sliding_window_attention,
    create_logits_edit,
)
from tests.support.references import convert_to_transformers

IDS = list(range(10, 40))
DETAIL_SECTIONS = {"layer_norm", "attention", "activations"}


def test_inspection_matches_transformers_and_removes_hooks(shakespeare):
    ids = shakespeare.tokenizer.encode("What light through yonder window")
    reference_model = convert_to_transformers(shakespeare.model)
    reference_model.set_attn_implementation("eager")
    idx = torch.tensor([ids])
    reference = reference_model(idx, labels=idx, output_attentions=True, output_hidden_states=True)
    inspection = inspect_forward_pass(shakespeare, ids, block=2, distance=1)
    stream = reference.hidden_states[2][0, -2]
    for head, weights in zip(inspection["attention"], reference.attentions[2][0], strict=True):
        torch.testing.assert_close(torch.tensor(head["map"]), weights[-20:, -20:])
        torch.testing.assert_close(torch.tensor(head["earlier"]), weights[-20:, :-20].sum(-1))
        ranked = sorted(enumerate(weights[-2].tolist()), key=lambda pair: -pair[1])
        assert head["top_weights"] == [
            {
                "label": shakespeare.tokenizer.get_label(ids[i]),
                "back": len(ids) - 2 - i,
                "weight": pytest.approx(w, abs=1e-5),
            }
            for i, w in ranked[:3]
        ]
    assert inspection["residual_norms"][2][1]["before"] == pytest.approx(
        stream.norm().item(), rel=1e-4
    )
    assert inspection["layer_norm"]["rows"]["before"]["mean"] == pytest.approx(
        stream.mean().item(), abs=1e-5
    )
    lens_logits = [
        reference_model.lm_head(reference_model.transformer.ln_f(x))
        for x in reference.hidden_states[:-1]
    ]
    top_probs = [
        logits[0, -2].softmax(-1).max().item() for logits in (*lens_logits, reference.logits)
    ]
    assert [prediction["prob"] for prediction in inspection["logit_lens"]] == pytest.approx(
        top_probs, abs=1e-4
    )
    assert inspection["loss"] == pytest.approx(reference.loss.item(), abs=1e-4)
    assert (
        sum(inspection["parameters"].values()) == reference_model.num_parameters()
        and inspection["tied"]
    )
    assert inspection["shapes"]["weights"] == (1, 4, 32, 32)
    modules = shakespeare.model.modules()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def test_block_output_equals_mlp_update_without_residuals(lm, monkeypatch):
    EDITS["no residuals"](lm.model, monkeypatch)
    norms = dict(inspect_forward_pass(lm, IDS, 0, 0)["residual_norms"]).values()
    assert [norm["after"] for norm in norms] == [norm["mlp_update"] for norm in norms]


def test_in_place_block_reports_unmodified_input(lm, monkeypatch):
    before = inspect_forward_pass(lm, IDS, 0, 0)["residual_norms"][0][1]["before"]
    monkeypatch.setattr(Block, "forward", apply_block_in_place)
    assert inspect_forward_pass(lm, IDS, 0, 0)["residual_norms"][0][1]["before"] == before


def test_attention_map_uses_model_mask_and_scale(lm, monkeypatch):
    def get_attention_maps():
        return torch.tensor(
            [head["map"] for head in inspect_forward_pass(lm, IDS[:8], 1, 0)["attention"]]
        )

    EDITS["no causal mask"](lm.model, monkeypatch)
    assert get_attention_maps().triu(1).sum() > 1
    monkeypatch.setattr(Attention, "forward", apply_sliding_window_attention)
    assert (get_attention_maps() > 0).equal(torch.ones(4, 8, 8, dtype=torch.bool).tril().triu(-2))
    monkeypatch.undo()
    EDITS["attention scale"](lm.model, monkeypatch)
    assert get_attention_maps()[:, -1].sub(1 / 8).abs().max() < 0.1


def test_activation_curve_uses_model_activation(lm):
    lm.model.blocks[0].mlp.gelu = nn.Tanh()
    activation = inspect_forward_pass(lm, IDS, 0, 0)["activations"]
    assert activation["name"] == "Tanh"
    assert activation["curve"] == pytest.approx(torch.tensor(activation["x"]).tanh().tolist())


@pytest.mark.parametrize(
    ("edit", "missing_count"),
    [
        ("weights", 0),
        ("one block fewer", 0),
        ("no norm", 0),  # ln2 is then the first
        ("no activation", 1),
        ("one block's forward", 3),
    ],
)
def test_tab_marks_modules_that_did_not_run(lm, monkeypatch, edit, missing_count):
    EDITS[edit](lm.model, monkeypatch)
    prompt = build_prompt_from_ids(lm.info, IDS)
    html = render_inspection("mine", lm.info, prompt, 0, inspect_forward_pass(lm, IDS, 0, 0))
    assert html.count("inside.missing") == missing_count
    assert html.count('data-action="block"') == len(lm.model.blocks)


def run_blocks_twice(self, idx):
    x = self.tok_emb(idx) + self.pos_emb.weight[: idx.size(1)]
    for block in [*self.blocks, *self.blocks]:
        x = block(x=x)
    return self.lm_head(self.ln_f(x))


def test_repeated_blocks_are_reported_per_call(lm, monkeypatch):
    once = inspect_forward_pass(lm, IDS, 1, 0)
    monkeypatch.setattr(GPT, "forward", run_blocks_twice)
    inspection = inspect_forward_pass(lm, IDS, 1, 0)
    assert [index for index, _ in inspection["residual_norms"]] == [0, 1, 2, 3] * 2
    assert inspection["residual_norms"][:4] == once["residual_norms"]
    assert inspection["attention"] == once["attention"]
    assert inspection["logit_lens"][4]["prob"] == pytest.approx(
        once["logit_lens"][4]["prob"], abs=1e-5
    )


@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_model_gives_same_inspection_and_stays_compiled(lm, in_place):
    torch.compiler.reset()
    expected, compiled_calls = inspect_forward_pass(lm, IDS, 1, 2), []

    def compile_graph(graph, inputs):
        return lambda *arguments: compiled_calls.append(1) or graph(*arguments)

    options = {"backend": compile_graph, "fullgraph": True}
    if in_place:
        lm.model.compile(**options)
    else:
        lm = replace(lm, model=torch.compile(lm.model, **options))
    assert inspect_forward_pass(lm, IDS, 1, 2) == expected
    trace_model(lm.model)
    lm.model(torch.tensor([IDS]))
    assert compiled_calls == [1]


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize(
    ("edit", "omitted"),
    [
        (create_logits_edit(lambda y, idx: y[:, -1:]), {"loss"}),
        (create_logits_edit(lambda y, idx: y + 0 * y[:, 3:4].sum(1) * idx[0, 3]), set()),
        (create_logits_edit(lambda y, idx: y.cumsum(1)), {"logit_lens"}),
        (lambda m, _: m.blocks.insert(0, torch.jit.script(m.blocks.pop(0).mlp)), DETAIL_SECTIONS),
    ],
    ids=["last position only", "needs four tokens", "head mixes positions", "TorchScript block"],
)
def test_inspection_omits_only_unobservable_sections(lm, monkeypatch, edit, omitted):
    edit(lm.model, monkeypatch)
    inspection = inspect_forward_pass(lm, IDS, 0, 1)
    assert {
        name for name, section in inspection.items() if section is None or section == []
    } == omitted
    html = render_inspection("mine", lm.info, build_prompt_from_ids(lm.info, IDS), 1, inspection)
    assert html.count("inside.missing") == len(omitted - {"loss"})
    assert ("inside.curve.loss" in html) == ("loss" not in omitted)


def test_inspection_of_unknown_architecture_reports_shapes_and_loss(shakespeare):
    lm = wrap(Bigram(), shakespeare.tokenizer.encode, shakespeare.tokenizer.decode)
    inspection = inspect_forward_pass(lm, [1, 2, 3], 2, 0)
    assert inspection["shapes"] == {"ids": (1, 3), "logits": (1, 3, 7)} and inspection["loss"] > 0
    assert inspection["parameters"] == {"tok_emb": 49} and not inspection["tied"]
    prompt = build_prompt_from_ids(lm.info, [1, 2, 3])
    assert render_inspection("mine", lm.info, prompt, 0, inspection).count("inside.missing") == 5


def test_inspection_ignores_and_does_not_block_other_threads(lm, monkeypatch):
    """During the inspected forward pass, another thread calls and traces the model."""
    expected, forward, results = inspect_forward_pass(lm, IDS, 0, 0), Block.forward, []
    idx = torch.tensor([[1, 2]])
    logits = lm.model(idx)[0]

    def forward_with_concurrent_call(self, x):
        if self is lm.model.blocks[3] and threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                results.append(
                    pool.submit(lambda: (lm.model(idx)[0], trace_model(lm.model))).result()
                )
        return forward(self, x)

    monkeypatch.setattr(Block, "forward", forward_with_concurrent_call)
    assert inspect_forward_pass(lm, IDS, 0, 0) == expected
    assert results and all(other_logits.equal(logits) and trace for other_logits, trace in results)
