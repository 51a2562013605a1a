"""`wrap` refuses a model that `model(idx)` would call wrongly, with an adapter that works."""

import math

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic

from minigpt import compare, generate, score, wrap
from minigpt.experiments.introspection import inspect_forward_pass
from minigpt.experiments.scoring import compute_reference_surprise
from tests.backends.helpers import get_backend_name
from tests.support.custom_models import (
    CONTEXT,
    TEXT,
    CustomModel,
    create_character_tokenizer,
    wrap_custom_model,
)
from tests.support.references import generate_reference

VOCAB_SIZE, encode, decode = create_character_tokenizer()
create_additive_mask = nn.Transformer.generate_square_subsequent_mask


class EncoderModel(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCAB_SIZE, 16), nn.Linear(16, VOCAB_SIZE)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, src, src_mask=None):
        return self.head(self.encoder(self.embedding(src), src_mask))


class RequiredMaskModel(EncoderModel):
    def forward(self, src, m):
        return super().forward(src, m)


class TimeFirstRecurrentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(VOCAB_SIZE, 16), nn.LSTM(16, VOCAB_SIZE)

    def forward(self, idx, state=None):
        return self.lstm(self.embedding(idx), state)


class ManualMaskModel(nn.Module):
    def __init__(self, apply_mask):
        super().__init__()
        self.embedding, self.apply_mask = nn.Embedding(VOCAB_SIZE, VOCAB_SIZE), apply_mask
        self.head = nn.Linear(VOCAB_SIZE, VOCAB_SIZE)

    def forward(self, ids, targets=None, mask=None):
        x = self.embedding(ids)
        for _ in range(2):
            scores = x @ x.mT / 20
            x = x + (scores if mask is None else self.apply_mask(scores, mask)).softmax(-1) @ x
        return self.head(x), None


class LastPositionModel(ManualMaskModel):
    def forward(self, ids, mask=None):
        return super().forward(ids, mask=mask)[0][:, -1:]


class ScriptableModel(EncoderModel):
    def forward(self, src, mask: torch.Tensor | None = None):
        return self.head(self.encoder(self.embedding(src), mask))


def create_tril(idx):
    return torch.ones(idx.size(1), idx.size(1)).tril()


# Each: the model, how its owner gets logits (B, T, V) from it, and the cause in the error.
MISCALLED_MODELS = {
    "time-first": (TimeFirstRecurrentModel, lambda m, x: m(x.T)[0].transpose(0, 1), r"\(T, B\)"),
    "time-first with a mask": (
        lambda: EncoderModel(batch_first=False),
        lambda m, x: m(x.T, create_additive_mask(x.size(1))).transpose(0, 1),
        r"\(T, B\)",
    ),
    "optional mask": (
        lambda: EncoderModel(batch_first=True),
        lambda m, x: m(x, create_additive_mask(x.size(1))),
        "causal mask",
    ),
    "required mask": (
        lambda: RequiredMaskModel(batch_first=True),
        lambda m, x: m(x, create_additive_mask(x.size(1))),
        "causal mask",
    ),
    "mask of ones": (
        lambda: ManualMaskModel(lambda scores, mask: scores.masked_fill(mask == 0, -1e9)),
        lambda m, x: m(x, mask=create_tril(x))[0],
        "causal mask",
    ),
    "additive mask": (
        lambda: ManualMaskModel(torch.add),
        lambda m, x: m(x, mask=create_tril(x).log())[0],
        "causal mask",
    ),
    "four-dimensional mask": (
        lambda: ManualMaskModel(lambda scores, mask: scores.where(mask[:, 0, :, :], -math.inf)),
        lambda m, x: m(x, mask=create_tril(x).bool()[None, None])[0],
        "causal mask",
    ),
    "mask under DataParallel": (
        lambda: nn.DataParallel(ManualMaskModel(torch.add)),
        lambda m, x: m(x, mask=create_tril(x).log())[0],
        "causal mask",
    ),
    "mask in TorchScript": (
        lambda: torch.jit.script(ScriptableModel(batch_first=True)),
        lambda m, x: m(x, create_additive_mask(x.size(1))),
        "causal mask",
    ),
    "additive mask, last position only": (
        lambda: LastPositionModel(torch.add),
        lambda m, x: m(x, mask=create_tril(x).log()),
        "causal mask",
    ),
    "mask of ones, last position only": (
        lambda: LastPositionModel(lambda scores, mask: scores.masked_fill(mask == 0, -1e9)),
        lambda m, x: m(x, mask=create_tril(x)),
        "causal mask",
    ),
    "quantized, time-first": (
        lambda: quantize_dynamic(TimeFirstRecurrentModel()),
        lambda m, x: m(x.T)[0].transpose(0, 1),
        r"\(T, B\)",
    ),
    "quantized, with a mask": (
        lambda: quantize_dynamic(ManualMaskModel(torch.add)),
        lambda m, x: m(x, mask=create_tril(x).log())[0],
        "causal mask",
    ),
    "(B, V, T)": (
        lambda: CustomModel(VOCAB_SIZE, format_output=lambda y: y.mT),
        lambda m, x: m(x).mT,
        "not in the order",
    ),
    "(T, B, V)": (
        lambda: CustomModel(VOCAB_SIZE, format_output=lambda y: y.transpose(0, 1)),
        lambda m, x: m(x).transpose(0, 1),
        "not in the order",
    ),
    "probabilities": (
        lambda: nn.Sequential(nn.Embedding(VOCAB_SIZE, VOCAB_SIZE), nn.Softmax(-1)),
        lambda m, x: m(x).log(),
        "probabilities, not logits",
    ),
}


def assert_generates_own_loop(lm, compute_logits):
    def forward(idx):
        return compute_logits(idx)

    forward.block_size = CONTEXT
    for ids in ([1], [1, 2, 3]):
        output = generate(lm.model, torch.tensor([ids]), 14, temperature=0.3, seed=0)
        expected = generate_reference(forward, ids, 14, 0, temperature=0.3)
        assert output[0, len(ids) :].tolist() == expected


@pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:.*deprecated")
@pytest.mark.parametrize("name", MISCALLED_MODELS)
def test_refusal_shows_an_adapter_that_gives_the_models_own_loop(name):
    create_model, call_model, cause = MISCALLED_MODELS[name]
    torch.manual_seed(0)
    model = create_model().train()
    with pytest.raises(ValueError, match=cause) as error:
        wrap(model, encode, decode, CONTEXT)
    assert all(module.training for module in model.modules())
    names = {"torch": torch, "wrap": wrap, "model": model, "encode": encode, "decode": decode}
    exec(str(error.value).partition("\n\n")[2], names)
    assert_generates_own_loop(names["lm"], lambda idx: call_model(model.eval(), idx))


class OwnMaskModel(EncoderModel):
    def forward(self, src, src_mask=None):
        self.mask = create_additive_mask(src.size(1)) if src_mask is None else src_mask
        return super().forward(src, self.mask)


class OptionalPositionsModel(CustomModel):
    def forward(self, idx, return_all=None):
        return super().forward(idx)[:, -1 if return_all is None else 0 :]


class OwnMaskLastPositionModel(OwnMaskModel):
    def forward(self, src, src_mask=None):
        return super().forward(src, src_mask)[:, -1:]


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: OwnMaskModel(batch_first=True),
        lambda: nn.Embedding(VOCAB_SIZE, VOCAB_SIZE),
        lambda: nn.Sequential(CustomModel(VOCAB_SIZE), nn.LogSoftmax(-1)),
        lambda: ManualMaskModel(lambda scores, mask: scores),
        lambda: OptionalPositionsModel(VOCAB_SIZE),
        lambda: OwnMaskLastPositionModel(batch_first=True),
        lambda: quantize_dynamic(CustomModel(VOCAB_SIZE)),
        lambda: quantize_dynamic(
            nn.Sequential(nn.Embedding(VOCAB_SIZE, 9), nn.Linear(9, VOCAB_SIZE))
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_model_that_is_called_rightly_opens(create_model):
    torch.manual_seed(0)
    model = create_model().eval()
    assert_generates_own_loop(wrap(model, encode, decode, CONTEXT), model)


class MinimumLengthModel(CustomModel):
    def forward(self, idx):
        assert idx.size(1) > 1, "training needs two tokens"
        return super().forward(idx)


def test_model_that_rejects_one_token_equals_one_that_accepts_it():
    strict, plain = wrap_custom_model(model=MinimumLengthModel), wrap_custom_model()
    strict.model.eval()
    assert get_backend_name(strict.model) == "onnx"
    strict.model.inner.register_forward_hook(lambda *_: None)  # from here on, it runs eagerly
    for prompt in ("", "t", "the"):
        assert list(compare(strict, prompt, 5).text) == list(compare(plain, prompt, 5).text)
    expected = list(score(plain, "the cat").surprise)
    assert list(score(strict, "the cat").surprise) == pytest.approx(expected, abs=1e-5)
    assert inspect_forward_pass(strict, [1, 2], 0, 0) == inspect_forward_pass(plain, [1, 2], 0, 0)
    with pytest.raises(ValueError, match="at least 2 tokens, and got 1"):
        inspect_forward_pass(strict, [1], 0, 0)


def test_short_prompt_is_refused_if_padding_would_change_the_result():
    def center(logits):
        return logits - logits.mean(1, keepdim=True)

    lm = wrap_custom_model(
        model=lambda size: MinimumLengthModel(size, format_output=center), text=TEXT
    )
    row = compare(lm, "th", 3).iloc[0]
    assert score(lm, row.text, "th").surprise.mean() == pytest.approx(row.surprise)
    assert compute_reference_surprise(lm) > 0
    with pytest.raises(ValueError, match="at least 2 tokens, and got 1"):
        compare(lm, "t", 3)
