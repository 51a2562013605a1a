"""Hand-written attention and norms are traced. Code that only resembles them is rejected."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from minigpt import generate
from minigpt.backends.adapter import ModelAdapter
from tests.backends.helpers import get_backend_name, get_tracer_rejection
from tests.support.custom_models import CONTEXT, WIDTH, CustomModel, PerHeadAttention
from tests.support.references import generate_reference

INF = math.inf


def create_causal_mask(T):
    return torch.ones((T, T)).tril()


class ManualAttention(nn.Module):
    """`compute_weights(self, scores, T)` turns q @ k.mT into weights."""

    def __init__(self, compute_weights, is_fused):
        super().__init__()
        self.compute_weights, self.is_fused = compute_weights, is_fused
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.register_buffer(
            "causal_mask", create_causal_mask(CONTEXT).view(1, 1, CONTEXT, CONTEXT)
        )
        self.register_buffer("future_mask", 1 - create_causal_mask(CONTEXT))
        self.register_buffer("band", create_causal_mask(CONTEXT).triu(-6))

    def forward(self, x):
        B, T, C = x.shape
        projections = (
            self.qkv(x).chunk(3, -1)
            if self.is_fused
            else [projection(x) for projection in self.projections]
        )
        q, k, v = (projection.view(B, T, 2, C // 2).transpose(1, 2) for projection in projections)
        weights = self.compute_weights(self, torch.matmul(q, k.transpose(-2, -1)), T)
        return 3 * (weights @ v).transpose(1, 2).reshape(B, T, C)


def mask_in_place(m, s, T):
    s.masked_fill_(m.future_mask.bool()[:T, :T], -torch.inf)
    s /= 3
    return torch.softmax(s, dim=-1)


def discard_masked_scores(m, s, T):
    s.masked_fill(m.future_mask[:T, :T] == 1, -INF)  # its result is dropped, so nothing is masked
    return s.softmax(-1)


CAUSAL = {
    "a buffer": lambda m, s, T: F.softmax(
        (s * 0.4).masked_fill(m.causal_mask[:, :, :T, :T] == 0, -INF), -1
    ),
    "in place": mask_in_place,
    "scaled by a tensor": lambda m, s, T: mask_in_place(m, s / torch.sqrt(torch.tensor(8.0)), T),
    "created in forward": lambda m, s, T: (
        (2 * s).masked_fill(~create_causal_mask(T).bool(), -1e9).softmax(3)
    ),
    "added": lambda m, s, T: (s + nn.Transformer.generate_square_subsequent_mask(T)).softmax(-1),
}
# The bands differ from causal attention only in a text of eight tokens or more.
NOT_CAUSAL = {
    "no mask": lambda m, s, T: s.softmax(-1),
    "a dropped mask": discard_masked_scores,
    "a band": lambda m, s, T: s.masked_fill(m.band[:T, :T] == 0, -INF).softmax(-1),
    "a band created in forward": lambda m, s, T: s.masked_fill(
        create_causal_mask(T).triu(-6) == 0, -INF
    ).softmax(-1),
    "sees one ahead": lambda m, s, T: s.masked_fill(torch.ones((T, T)).tril(1) == 0, -INF).softmax(
        -1
    ),
    "a weak mask": lambda m, s, T: s.masked_fill(create_causal_mask(T) == 0, -9).softmax(-1),
    "a mask scaled away": lambda m, s, T: (
        s.masked_fill(create_causal_mask(T) == 0, -1e9) / 1e8
    ).softmax(-1),
    "the wrong axis": lambda m, s, T: s.masked_fill(create_causal_mask(T) == 0, -INF).softmax(-2),
    "no softmax": lambda m, s, T: s.masked_fill(create_causal_mask(T) == 0, 0),
    "masked afterwards": lambda m, s, T: s.softmax(-1).masked_fill(create_causal_mask(T) == 0, 0),
    "weights doubled": lambda m, s, T: (
        2 * s.masked_fill(create_causal_mask(T) == 0, -INF).softmax(-1)
    ),
    "scaled by length": lambda m, s, T: (
        (s / s.size(-1)).masked_fill(create_causal_mask(T) == 0, -INF).softmax(-1)
    ),
    "by the mask's length": lambda m, s, T: CAUSAL["added"](
        m, s / create_causal_mask(T).shape[0], T
    ),
    "a bias": lambda m, s, T: CAUSAL["added"](m, s + m.band[:T, :T], T),
}


class TorchMultiHead(nn.Module):
    def __init__(self, mask="future_mask", **options):
        super().__init__()
        self.attn, self.mask = nn.MultiheadAttention(WIDTH, 2, 0.1, **options), mask
        self.register_buffer("future_mask", create_causal_mask(CONTEXT) == 0)
        self.register_buffer("band", create_causal_mask(CONTEXT).triu(-6) == 0)

    def forward(self, x):
        T, mask = x.size(1), getattr(self, self.mask)
        if self.attn.batch_first:
            return 3 * self.attn(x, x, x, attn_mask=mask[:T, :T], need_weights=False)[0]
        x = x.transpose(0, 1)
        y, _ = self.attn(x, x, x, attn_mask=mask[:T, :T])
        return 3 * y.transpose(0, 1)


class MaskedSdpa(ManualAttention):
    def forward(self, x):
        B, T, C = x.shape
        q, k, v = (
            projection(x).view(B, T, 2, -1).transpose(1, 2) for projection in self.projections
        )
        y = F.scaled_dot_product_attention(q, k, v, self.compute_weights(self, T))
        return y.transpose(1, 2).reshape(B, T, C)


def create_factories(variants):
    return {
        f"{name}, {is_fused=}": lambda function=function, is_fused=is_fused: ManualAttention(
            function, is_fused
        )
        for name, function in variants.items()
        for is_fused in (False, True)
    }


SUPPORTED = create_factories(CAUSAL) | {
    "one module per head": PerHeadAttention,
    "MultiheadAttention": lambda: TorchMultiHead(batch_first=True),
    "MultiheadAttention, tokens first, no bias": lambda: TorchMultiHead(bias=False),
    "SDPA with a mask": lambda: MaskedSdpa(lambda m, T: create_causal_mask(T).bool(), False),
}
UNSUPPORTED = create_factories(NOT_CAUSAL) | {
    "MultiheadAttention in a band": lambda: TorchMultiHead("band", batch_first=True),
    "MultiheadAttention with one more key": lambda: TorchMultiHead(add_bias_kv=True),
    "MultiheadAttention with a zero key": lambda: TorchMultiHead(add_zero_attn=True),
    "SDPA in a band": lambda: MaskedSdpa(lambda m, T: m.band[:T, :T].bool(), False),
    "SDPA with a mask of ones": lambda: MaskedSdpa(lambda m, T: create_causal_mask(T), False),
}


NOT_CAUSAL_CAUSE = "not masked by exactly the causal mask"
CAUSES = {  # of those in UNSUPPORTED that have another one
    "the wrong axis": "softmax: only softmax(dim=-1)",
    "no softmax": "matmul: the attention scores have no softmax",
    "weights doubled": "mul: it changes attention weights",
    "scaled by length": "size: it reads the shape of a mask or of scores",
    "by the mask's length": "shape: it reads the shape of a mask or of scores",
    "MultiheadAttention with one more key": "it has extra or padded keys",
    "MultiheadAttention with a zero key": "it has extra or padded keys",
}


def create_model(attention):
    return ModelAdapter(CustomModel(11, attention).eval(), CONTEXT, 11)


@pytest.mark.parametrize("name", SUPPORTED)
def test_causal_attention_in_any_spelling_runs_in_onnx(name):
    model = create_model(SUPPORTED[name])
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert get_backend_name(model) == "onnx"
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_other_attention_is_rejected_with_its_cause(name):
    model = create_model(UNSUPPORTED[name])
    assert model(torch.tensor([[1, 2]]))[0].shape == (1, 2, 11)
    assert CAUSES.get(name.partition(",")[0], NOT_CAUSAL_CAUSE) in get_tracer_rejection(model)


@given(
    name=st.sampled_from(list(SUPPORTED)),
    dtype=st.sampled_from([torch.float32, torch.float64]),  # the ONNX and the traced backend
    prompt=st.lists(st.integers(0, 10), min_size=1, max_size=CONTEXT + 2),
    seed=st.integers(0, 99),
)
@settings(max_examples=60)
def test_traced_model_generates_the_reference_tokens(name, dtype, prompt, seed):
    model = create_model(SUPPORTED[name]).to(dtype)
    out = generate(model, torch.tensor([prompt] * 3), 9, seed=seed)[:, len(prompt) :]
    assert out.tolist() == [generate_reference(model, prompt, 9, seed + i) for i in range(3)]


def test_modified_mask_is_detected():
    model = create_model(PerHeadAttention)
    assert get_backend_name(model) == "onnx"
    model.inner.stack[1].sa[0].future_mask[-1, 0] = True
    assert NOT_CAUSAL_CAUSE in get_tracer_rejection(model)


@pytest.mark.parametrize("name", ["one module per head", "MultiheadAttention"])
def test_unfused_attention_in_16_bits_is_rejected(name):
    assert "in 16 bits" in get_tracer_rejection(create_model(SUPPORTED[name]).bfloat16())


def test_attention_weights_kept_for_a_plot_are_real():
    kept = {}

    def keep_weights(m, s, T):
        kept["weights"] = CAUSAL["added"](m, s, T)
        return kept["weights"]

    model = create_model(lambda: ManualAttention(keep_weights, True))
    generate(model, torch.tensor([[1, 2]]), 4)
    torch.testing.assert_close(kept["weights"].sum(-1), torch.ones(1, 2, 5))
    assert get_tracer_rejection(model) == "forward keeps its attention weights"


@pytest.mark.parametrize(
    ("select", "has_later_layer", "backend"),
    [
        (lambda x: x[:, [-1], :], 0, "traced"),
        (lambda x: x[:, -1:], 0, "traced"),
        (lambda x: x[:, -1:], 1, "vmap"),
        (lambda x: x[:, [0], :], 0, "vmap"),
        (lambda x: x.transpose(0, 1)[:, -1:].transpose(0, 1), 0, "vmap"),
    ],
)
def test_only_a_final_slice_of_the_last_position_is_traced(
    monkeypatch, select, has_later_layer, backend
):
    def forward(self, idx):
        x = self.token_embedding(idx) + self.position_embedding(
            torch.arange(0, idx.size(1)).unsqueeze(0)
        )
        x = select(self.stack(x))
        x = self.stack[0](x) if has_later_layer else x
        return self.out(x + 0.1 * torch.pow(x, 3.0))

    monkeypatch.setattr(CustomModel, "forward", forward)
    assert get_backend_name(create_model(PerHeadAttention)) == backend


def apply_layer_norm(x):
    return (x - x.mean(dim=-1, keepdim=True)) / torch.sqrt(
        x.var(dim=-1, keepdim=True, unbiased=False) + 1e-5
    )


def apply_gelu(x):
    inner = torch.sqrt(torch.tensor(2.0 / torch.pi)) * (x + 0.044715 * torch.pow(x, 3))
    return 0.5 * x * (1 + torch.tanh(inner))


def scale_by_mutated_scalar(x):
    scalar = torch.tensor(2.0)
    y = x * scalar
    scalar += 1
    return y


POSITION_WISE = {
    "LayerNorm": apply_layer_norm,
    "LayerNorm by std": lambda x: (x - torch.mean(x, -1, keepdim=True)) / x.std(2, keepdim=True),
    "RMSNorm": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    "RMSNorm by powers": lambda x: x / (x**2).mean(-1, keepdim=True).sqrt(),
    "GELU": apply_gelu,
}
NOT_OVER_CHANNELS, NOT_A_SCALAR = "it is not over C", "tensor: it is not a constant scalar"
NOT_POSITION_WISE = {  # each with the cause of its rejection
    "over the tokens": (lambda x: x - x.mean(1, keepdim=True), NOT_OVER_CHANNELS),
    "over the rows": (lambda x: x - x.mean(dim=0, keepdim=True), NOT_OVER_CHANNELS),
    "over tokens and channels": (lambda x: x - x.mean((1, 2), keepdim=True), NOT_OVER_CHANNELS),
    "over everything": (lambda x: x / x.std(), NOT_OVER_CHANNELS),
    "transposed": (lambda x: x - x.mT.mean(-1, keepdim=True).mT, NOT_OVER_CHANNELS),
    "by its length": (lambda x: x / torch.tensor(x.size(1)), NOT_A_SCALAR),
    "a mutated scalar": (scale_by_mutated_scalar, "add_: this operation is supported only on"),
    "a list of numbers": (lambda x: x * torch.tensor([2.0] * WIDTH), NOT_A_SCALAR),
}


def create_model_with_norm(function):
    model = create_model(PerHeadAttention)
    for layer in model.inner.stack:
        layer.norm1.forward = function
    return model


@pytest.mark.parametrize("name", POSITION_WISE)
def test_hand_written_norm_or_gelu_is_traced(name):
    model = create_model_with_norm(POSITION_WISE[name])
    out = generate(model, torch.tensor([[1, 2]] * 3), CONTEXT + 3, seed=0)[:, 2:]
    assert out.tolist() == [
        generate_reference(model, [1, 2], CONTEXT + 3, seed) for seed in range(3)
    ]
    assert get_backend_name(model) == "traced"


@pytest.mark.parametrize("name", NOT_POSITION_WISE)
def test_other_reductions_and_constants_are_rejected_with_their_cause(name):
    function, cause = NOT_POSITION_WISE[name]
    model = create_model_with_norm(function)
    assert model(torch.tensor([[1, 2]]))[0].shape == (1, 2, 11)
    assert cause in get_tracer_rejection(model)
