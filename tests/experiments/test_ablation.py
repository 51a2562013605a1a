import json
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from minigpt import ASSETS, ablate, load
from minigpt.experiments.variants import VARIANTS
from minigpt.text.corpus import read_text, split_train_validation
from minigpt.training.config import TRAINING_PRESETS
from minigpt.training.evaluation import compute_validation_loss
from minigpt.training.trainer import Trainer, create_model

SHIPPED_RESULTS = json.loads((ASSETS / "ablations.json").read_bytes())


def compute_reference_logits(baseline, idx, variant):
    """A forward pass with the baseline's weights and the variant's one change."""

    def normalize(x):
        return x if variant == "no_layer_norm" else F.layer_norm(x, x.shape[-1:])

    activation = {"no_gelu": lambda x: x, "relu": F.relu}.get(variant, F.gelu)
    hidden_size, has_residual = 96 if variant == "narrow" else 384, variant != "no_residual"
    x = baseline.tok_emb(idx) + baseline.pos_emb.weight[: idx.size(1)]
    for block in baseline.blocks:
        x = has_residual * x + block.attn(normalize(x))
        x = (
            has_residual * x
            + activation(block.mlp.up(normalize(x)))[..., :hidden_size]
            @ block.mlp.down.weight[:, :hidden_size].T
        )
    return normalize(x) @ baseline.tok_emb.weight.T


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_reference_forward(variant):
    baseline, model = (create_model(TRAINING_PRESETS["quick"], 11) for _ in range(2))
    VARIANTS[variant](model)
    idx = torch.tensor([[1, 5, 2, 9]])
    torch.testing.assert_close(model(idx)[0], compute_reference_logits(baseline, idx, variant))
    assert model(idx)[0].equal(baseline(idx)[0]) == (variant == "whole")


def test_ablate_baseline_matches_trainer_and_preserves_rng_state(tmp_path, small_text):
    torch.manual_seed(5)
    rng_state = torch.get_rng_state()
    table = ablate(small_text, n_layer=1, seed=3, steps=6, device="cpu")
    assert torch.get_rng_state().equal(rng_state) and list(table.variant) == list(VARIANTS)
    assert table.val_loss.is_unique and {len(text) for text in table.text} == {200}

    config = replace(TRAINING_PRESETS["quick"], n_layer=1, seed=3, steps=6)
    trainer = Trainer.start(small_text, tmp_path / "m", config, "cpu")
    list(trainer.run())
    ids = torch.tensor(trainer.info.tokenizer.encode(split_train_validation(small_text)[1]))
    assert table.val_loss[0] == pytest.approx(compute_validation_loss(trainer.model, ids), abs=1e-4)


def test_ablate_records_diverged_variant(small_text, monkeypatch):
    variants = {"bad": lambda model: model.ln_f.bias.data.fill_(torch.nan)}
    monkeypatch.setattr("minigpt.experiments.ablation.VARIANTS", variants)
    table = ablate(small_text, steps=1)
    assert table.val_loss.isna().all() and list(table.text) == [""]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("my.txt", {}, "the text itself"),
        ("ab" * 600, {"n_layer": 10**6}, "GB"),
        ("ab" * 600, {"n_layer": []}, "n_layer"),
    ],
    ids=["path", "deep", "no depth"],
)
def test_ablate_rejects_invalid_arguments(text, options, message):
    with pytest.raises(ValueError, match=message):
        ablate(text, **options)


def test_shipped_results_cover_every_variant():
    expected = [(v, depth, seed) for depth in (2, 6) for seed in range(3) for v in VARIANTS]
    assert [(r["variant"], r["n_layer"], r["seed"]) for r in SHIPPED_RESULTS] == expected
    vocabulary = set(load().tokenizer.characters)
    assert all(
        r["curve"][-1] == [400, r["val_loss"]] and set(r["text"]) <= vocabulary
        for r in SHIPPED_RESULTS
    )


def test_shipped_result_is_reproducible(corpora, monkeypatch):
    monkeypatch.setattr("minigpt.experiments.ablation.VARIANTS", {"no_gelu": VARIANTS["no_gelu"]})
    (loss,) = ablate(read_text(corpora / "tinyshakespeare.txt")).val_loss
    assert loss == pytest.approx(SHIPPED_RESULTS[2]["val_loss"], abs=0.02)
