"""Inside's values and statements, for architectures other than ours."""

import copy
import math
import re

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from minigpt import wrap
from minigpt.errors import load_catalog
from minigpt.experiments.introspection import inspect_forward_pass
from minigpt.experiments.prompts import build_prompt_from_ids
from minigpt.tokenizer import CharTokenizer
from minigpt.ui.inside import render_inspection
from tests.support.custom_models import create_character_tokenizer
from tests.support.pretrained_models import TINY_CONFIG

V, C, H = 11, 16, 2
IDS = [3, 1, 4, 1, 5, 9]
T, POSITION = len(IDS), -2


def create_mask(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


class HandWrittenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.offset = nn.Parameter(torch.rand(C) + 0.5), nn.Parameter(torch.randn(C))

    def forward(self, x):
        return self.gain * (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + 1e-6) + self.offset


class FeedForward(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.up, self.down, self.activation = nn.Linear(C, 40), nn.Linear(40, C), activation

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


def apply_pre_norm(block, x):
    x = x + block.attend(block.first(x))
    return x + block.think(block.second(x))


def apply_post_norm(block, x):
    x = block.first(x + block.attend(x))
    return block.second(x + block.think(x))


def apply_parallel(block, x):
    return x + block.attend(block.first(x)) + block.think(block.first(x))


def apply_scaled(block, x):
    return 0.99 * apply_pre_norm(block, x)


def apply_functional_norm_in_place(block, x):
    x += block.attend(F.rms_norm(x, (C,)))
    x += block.think(F.rms_norm(x, (C,)))
    return x


class Block(nn.Module):
    """No attribute has a conventional name."""

    def __init__(self, wiring=apply_pre_norm, norm=None, activation=F.gelu, is_masked=True):
        super().__init__()
        self.first, self.second = (norm() if norm else nn.LayerNorm(C) for _ in range(2))
        self.mixer = nn.MultiheadAttention(C, H, batch_first=True)
        self.think, self.wiring, self.is_masked = FeedForward(activation), wiring, is_masked

    def attend(self, x):
        mask = create_mask(x.size(1)) if self.is_masked else None
        return self.mixer(x, x, x, attn_mask=mask, need_weights=False)[0]

    def forward(self, x):
        return self.wiring(self, x)


class Model(nn.Module):
    """`blocks` also holds a dropout, the final norm and the head."""

    block_size = 8

    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(V, C)
        layers = Block(**options), Block(**options), nn.LayerNorm(C), nn.Linear(C, V)
        self.blocks = nn.Sequential(nn.Dropout(0.5), *layers)

    def forward(self, idx):
        return self.blocks(self.embedding(idx))


class EncoderModel(nn.Module):
    """torch's own layers, which are time-first by default."""

    block_size = 8

    def __init__(self, norm_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(C, H, 40, norm_first=norm_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.embedding, self.head = nn.Embedding(V, C), nn.Linear(C, V)

    def forward(self, idx):
        x = self.encoder(self.embedding(idx.T), create_mask(idx.size(1)))
        return self.head(x).transpose(0, 1)


def inspect_model(model, block=0):
    """The inspection, and the catalog keys of its tab."""
    _, encode, decode = create_character_tokenizer("abcdefghijk")
    lm = wrap(model, encode, decode, block_size=8)
    inspection = inspect_forward_pass(lm, IDS, block, -1 - POSITION)
    html = render_inspection("mine", lm.info, build_prompt_from_ids(lm.info, IDS), 1, inspection)
    keys = set(re.findall(r'data-t="(.*?)"', html))
    assert keys <= load_catalog().keys() and "inside.missing" not in keys
    assert sum(inspection["parameters"].values()) == sum(p.numel() for p in model.parameters())
    return inspection, keys


def get_attention_maps(inspection):
    return torch.tensor([head["map"] for head in inspection["attention"]])


@torch.no_grad()
def test_only_blocks_are_counted_and_lens_applies_the_layers_after_them():
    inspection, _ = inspect_model(model := Model().eval(), block=9)
    assert (inspection["blocks"], inspection["block"]) == ([0, 1], 1)
    streams = [model.blocks[:end](model.embedding(torch.tensor([IDS]))) for end in (1, 2, 3)]
    expected = [model.blocks[3:](x)[0, POSITION].softmax(-1).max().item() for x in streams]
    assert [guess["prob"] for guess in inspection["logit_lens"]] == pytest.approx(
        expected, abs=1e-5
    )
    assert inspection["parameters"] == {
        "tok_emb": V * C,
        "attn": 2 * 4 * (C * C + C),
        "mlp": 2 * (2 * C * 40 + 40 + C),
        "norms": 5 * 2 * C,
        "lm_head": C * V + V,
    }


def test_listed_head_with_layers_of_its_own_is_not_a_block():
    model = Model()
    model.blocks[4] = nn.Sequential(model.blocks[4])
    assert inspect_model(model)[0]["blocks"] == [0, 1]


@pytest.mark.parametrize("is_masked", [True, False])
@torch.no_grad()
def test_multihead_attention_map_matches_formula(is_masked):
    inspection, keys = inspect_model(model := Model(is_masked=is_masked))
    block = model.blocks[1]
    x = block.first(model.embedding(torch.tensor(IDS)))
    qkv = F.linear(x, block.mixer.in_proj_weight, block.mixer.in_proj_bias)
    q, k, _ = qkv.view(T, 3, H, C // H).permute(1, 2, 0, 3)
    scores = (q @ k.mT / math.sqrt(C // H)).masked_fill(create_mask(T) & is_masked, -math.inf)
    torch.testing.assert_close(get_attention_maps(inspection), scores.softmax(-1))
    assert inspection["shapes"]["heads"] == (1, H, T, C // H)
    assert ("inside.attention.about" in keys) == is_masked


@pytest.mark.parametrize(
    ("create_model", "expected"),
    [
        (Model, "added"),
        (lambda: Model(wiring=apply_parallel), "added"),
        (lambda: Model(wiring=apply_functional_norm_in_place), "added"),
        (lambda: Model().bfloat16(), "added"),
        (lambda: EncoderModel(norm_first=True), "added"),
        (lambda: Model(wiring=apply_post_norm), "post_norm"),
        (lambda: EncoderModel(norm_first=False), "post_norm"),
        (lambda: Model(wiring=apply_scaled), "other"),
    ],
)
def test_residual_statement_matches_wiring(create_model, expected):
    inspection, keys = inspect_model(create_model())
    assert {key for key in keys if key.startswith("inside.residual.")} == {
        "inside.residual.title",
        f"inside.residual.{expected}",
    }
    assert ("inside.column.attn_update" in keys) == (expected == "added")
    assert None not in inspection["residual_norms"][0][1].values()


@pytest.mark.parametrize(
    ("options", "kind", "learned_row"),
    [
        ({}, "layer_norm", "scaled"),
        ({"norm": HandWrittenNorm}, "layer_norm", "scaled"),
        ({"norm": lambda: nn.LayerNorm(C, bias=False)}, "layer_norm", "scaled_only"),
        ({"norm": lambda: nn.RMSNorm(C)}, "rms_norm", "scaled_only"),
        ({"wiring": apply_functional_norm_in_place}, "rms_norm", None),
    ],
)
@torch.no_grad()
def test_norm_section_matches_formula(options, kind, learned_row):
    inspection, keys = inspect_model(model := Model(**options))
    rows, x = inspection["layer_norm"]["rows"], model.embedding.weight[IDS[POSITION]]
    centered = x - x.mean() if kind == "layer_norm" else x
    for name, values in {
        "before": x,
        "normalised": centered / centered.square().mean().sqrt(),
    }.items():
        expected = [values.mean().item(), values.std(correction=0).item()]
        assert [rows[name]["mean"], rows[name]["std"]] == pytest.approx(expected, abs=1e-3)
    assert f"inside.norm.{kind}.title" in keys
    assert next((key[12:] for key in keys if "norm.scaled" in key), None) == learned_row


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (F.gelu, "GELU"),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x**3))), "GELU"),
        (nn.ReLU(inplace=True), "ReLU"),
        (lambda x: F.relu(x).square(), "ReLU²"),
        (lambda x: x * torch.sigmoid(x), "SiLU"),
        (nn.LeakyReLU(0.2), None),
    ],
)
@torch.no_grad()
def test_activation_section_matches_function_and_its_inputs(activation, name):
    model = Model(wiring=apply_parallel, activation=activation)
    section, block = inspect_model(model)[0]["activations"], model.blocks[1]
    assert section["name"] == name
    assert section["curve"] == pytest.approx(activation(torch.tensor(section["x"])).tolist())
    inputs = block.think.up(block.first(model.embedding(torch.tensor(IDS))))
    assert section["negative_fraction"] == pytest.approx((inputs < 0).float().mean().item())


def test_inspection_leaves_model_and_random_state_unchanged():
    model = Model(wiring=apply_functional_norm_in_place, activation=nn.PReLU()).train()
    _, encode, decode = create_character_tokenizer("abcdefghijk")
    lm = wrap(model, encode, decode)
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def list_attributes():
        return [{k: repr(v) for k, v in vars(module).items()} for module in model.modules()]

    attributes = list_attributes()
    inspect_forward_pass(lm, IDS, 0, 0)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert list_attributes() == attributes and torch.get_rng_state().equal(random_state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "overrides", "norm", "activation", "residual"),
    [
        ("gpt2", {}, "layer_norm", "GELU", "added"),
        ("llama", {}, "rms_norm", "SiLU", "added"),
        ("qwen3", {"head_dim": 16}, "rms_norm", "SiLU", "added"),
        ("phi3", {}, "rms_norm", "SiLU", "added"),
        ("mixtral", {}, "rms_norm", "SiLU", "added"),
        ("gpt_neox", {}, "layer_norm", "GELU", "added"),
        ("opt", {"ffn_dim": 48, "do_layer_norm_before": False}, "layer_norm", "ReLU", "post_norm"),
        ("gemma2", {"head_dim": 8}, "rms_norm", "GELU", "other"),
        ("olmo2", {}, "rms_norm", "SiLU", "other"),
    ],
)
@torch.no_grad()
def test_transformers_model_matches_its_own_outputs(
    model_type, overrides, norm, activation, residual
):
    torch.manual_seed(0)
    options = TINY_CONFIG | {"vocab_size": V, "eos_token_id": 2} | overrides
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    inspection, _ = inspect_model(model.eval(), block=1)
    assert inspection["layer_norm"]["kind"] == norm and inspection["residual_kind"] == residual
    assert inspection["activations"]["name"] == activation
    assert "other" not in inspection["parameters"]

    model.set_attn_implementation("eager")
    output = model(torch.tensor([IDS]), output_attentions=True, output_hidden_states=True)
    maps = get_attention_maps(inspection)
    torch.testing.assert_close(maps, output.attentions[1][0], atol=1e-5, rtol=0)
    stream_norm = output.hidden_states[1][0, POSITION].norm().item()
    assert inspection["residual_norms"][1][1]["before"] == pytest.approx(stream_norm, rel=1e-5)


def test_list_of_sublayers_is_not_shown_as_blocks():
    class SublayerListModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(10, 10)
            self.mlps = nn.ModuleList(nn.Sequential(nn.Linear(10, 10), nn.GELU()) for _ in range(2))

        def forward(self, idx):
            x = self.embedding(idx)
            for mlp in self.mlps:
                x = x + mlp(x)
            return x

    tokenizer = CharTokenizer("abcdefghij")
    lm = wrap(SublayerListModel(), tokenizer.encode, tokenizer.decode, 8)
    inspection = inspect_forward_pass(lm, IDS, 0, 0)
    assert inspection["blocks"] == inspection["residual_norms"] == []
