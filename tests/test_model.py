import math

import pytest
import torch

from minigpt import GPT
from tests.support.references import convert_to_transformers


def test_logits_and_loss_match_transformers(tiny_model):
    idx = torch.randint(23, (3, 16), generator=torch.Generator().manual_seed(0))
    reference = convert_to_transformers(tiny_model)(idx, labels=idx)
    logits, loss = tiny_model(idx)
    assert loss is None
    torch.testing.assert_close(logits, reference.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(tiny_model(idx[:, :-1], idx[:, 1:])[1], reference.loss)


def test_new_model_has_tied_weights_and_loss_near_ln_vocab_size():
    torch.manual_seed(0)
    model = GPT(65, 64)
    idx, targets = torch.randint(65, (2, 8, 64))
    assert model.lm_head.weight is model.tok_emb.weight and model.lm_head.bias is None
    assert model(idx, targets)[1].item() == pytest.approx(math.log(65), abs=0.1)
    assert model.blocks[0].mlp.up.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert not model.blocks[0].mlp.up.bias.any()


def test_attention_is_causal(tiny_model):
    a, b = tiny_model(torch.tensor([[1, 2, 3, 4], [1, 2, 9, 9]]))[0]
    torch.testing.assert_close(a[:2], b[:2])
    assert not torch.allclose(a[2:], b[2:])


def test_model_rejects_long_input_and_indivisible_n_head(tiny_model):
    with pytest.raises(ValueError, match="17 tokens, but block_size is 16"):
        tiny_model(torch.zeros(1, 17, dtype=torch.long))
    with pytest.raises(ValueError, match=r"d_model \(10\).*n_head \(4\)"):
        GPT(5, 5, d_model=10)
