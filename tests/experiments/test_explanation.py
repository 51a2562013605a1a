import math
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minigpt import generate, generation
from minigpt.experiments.explanation import compute_window_logits, explain_token
from minigpt.settings import SamplingParams
from tests.support.inputs import knob_strategy
from tests.support.references import compute_reference_probs


@given(knob_strategy)
def test_explain_token_matches_sampled_probabilities(shakespeare, knobs):
    sampled_probs, sample_tokens = [], generation.sample_tokens

    def record_and_sample(probs, noise):
        sampled_probs.append(probs[0])
        return sample_tokens(probs, noise)

    prompt = shakespeare.tokenizer.encode("Speak, ")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generation, "sample_tokens", record_and_sample)
        ids = generate(shakespeare.model, torch.tensor([prompt]), 4, seed=1, **knobs)[0].tolist()
    assert len(sampled_probs) == 4
    for position, probs in enumerate(sampled_probs, len(prompt)):
        generated, params = ids[len(prompt) : position], SamplingParams(**knobs)
        table = explain_token(shakespeare, prompt, params, generated, ids[position])
        displayed = {token["id"]: token["probs"][-1] for token in table["tokens"]}
        assert displayed == pytest.approx({i: probs[i].item() for i in displayed}, abs=1e-4)
        assert displayed[ids[position]] > 0
        for column, remainder in enumerate(table["others"]["probs"]):
            total = remainder + sum(token["probs"][column] for token in table["tokens"])
            assert total == pytest.approx(1, abs=1e-5)


def test_explain_token_reports_cuts_survivors_entropy_and_counts(shakespeare):
    ids = shakespeare.tokenizer.encode("and the ")
    table = explain_token(shakespeare, ids, SamplingParams(top_k=8, top_p=0.6), draw_seed=0)
    tokens, kept = table["tokens"], table["survivors"][-1]
    assert table["stages"] == ["model", "temperature", "top_k", "top_p"]
    assert table["survivors"][:3] == [65, 65, 8] and 1 < kept < 8
    assert [t["cut_by"] for t in tokens] == [None] * kept + ["top_p"] * (8 - kept) + ["top_k"] * 4
    assert [t["rank"] for t in tokens] == list(range(1, 13))
    final = [t["probs"][-1] for t in tokens[:kept]]
    assert table["entropy_after"] == pytest.approx(-sum(p * math.log2(p) for p in final))
    assert sum(t["count"] for t in tokens[:kept]) == 1000
    assert [t["count"] / 1000 for t in tokens[:kept]] == pytest.approx(final, abs=0.06)


@given(knob_strategy, st.lists(st.integers(0, 1558), max_size=2), st.integers(0, 1558))
def test_table_and_strip_each_cover_vocabulary(korean, knobs, expanded, sampled_id):
    ids = korean.tokenizer.encode("그는 ")
    table = explain_token(
        korean, ids[:1], SamplingParams(**knobs), ids[1:], sampled_id, expanded=expanded
    )
    expected = compute_reference_probs(
        torch.tensor(compute_window_logits(korean.model, tuple(ids))[0]),
        ids,
        prompt_length=1,
        **knobs,
    )
    rows = sorted(table["tokens"] + table["gaps"], key=lambda row: row["place"])
    assert [row["place"] for row in rows] == [0, *accumulate(row["size"] for row in rows)][:-1]
    assert sum(row["probs"][-1] for row in rows) == pytest.approx(1, abs=1e-4)
    listed = {token["id"]: token["probs"][-1] for token in table["tokens"]}
    assert sampled_id in listed
    assert listed == pytest.approx({i: expected[i].item() for i in listed}, abs=1e-4)

    slices = table["strip"]["slices"]
    assert sum(segment["size"] for segment in slices) == 1559
    assert sum(segment["prob"] for segment in slices) == pytest.approx(1, abs=1e-4)
    assert sum(segment["size"] for segment in slices if segment["kept"]) == table["survivors"][-1]
    assert [segment["label"] for segment in slices if segment["drawn"]] == [
        korean.tokenizer.get_label(sampled_id)
    ]


def test_low_ranked_cutoff_appears_in_strip_and_expanded_table(korean):
    ids, params = korean.tokenizer.encode("그는 "), SamplingParams(temperature=2, top_k=532)
    logits = korean.model(torch.tensor([ids]))[0][0, -1].detach()
    table = explain_token(korean, ids, params, expanded=[12])
    assert table["strip"]["held"] == pytest.approx(
        (logits / 2).softmax(-1).topk(532).values.sum().item()
    )
    near_cutoff = [(t["rank"], t["cut_by"]) for t in table["tokens"] if t["place"] >= 112]
    assert near_cutoff == [(531, None), (532, None), (533, "top_k"), (534, "top_k")]
    assert table["tokens"][0]["logit"] == pytest.approx(logits.max().item(), abs=1e-4)


def test_explain_token_passes_window_to_model_and_full_history_to_penalties(shakespeare):
    top_id = explain_token(shakespeare, [1] * 512, SamplingParams())["tokens"][0]["id"]
    windows = []

    def get_logits(model, window):
        windows.append(window)
        return compute_window_logits(model, window)

    ids, params = [top_id] * 9 + [1] * 512, SamplingParams(frequency_penalty=2)
    table = explain_token(shakespeare, [1], params, ids, get_logits=get_logits)
    assert windows == [(1,) * 512] and top_id != 1 and table["tokens"][0]["id"] != top_id
