"""Independent reference implementations that the tests compare against."""

import torch


def compute_reference_probs(
    logits,
    history=(),
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    greedy=False,
    min_p=0.0,
    repetition_penalty=1.0,
    frequency_penalty=0.0,
    presence_penalty=0.0,
    temperature_last=False,
    prompt_length=0,
):
    """The sampling rules as a learner would write them, for one row of logits."""
    logits = logits.clone()
    for token in set(history) if repetition_penalty != 1 else ():
        logits[token] *= repetition_penalty if logits[token] < 0 else 1 / repetition_penalty
    generated = list(history)[prompt_length:]
    for token in set(generated):
        logits[token] -= generated.count(token) * frequency_penalty
        logits[token] -= presence_penalty
    if greedy or temperature == 0:
        return torch.nn.functional.one_hot(logits.argmax(), len(logits)).float()
    if not temperature_last:
        logits /= temperature
    if 0 < top_k < len(logits):
        logits[logits < logits.topk(top_k).values[-1]] = -torch.inf
    if top_p < 1:
        sorted_logits, order = logits.sort(descending=True, stable=True)
        logits[order[1:][sorted_logits.softmax(-1).cumsum(-1)[:-1] > top_p]] = -torch.inf
    logits[logits.softmax(-1) < min_p * logits.softmax(-1).max()] = -torch.inf
    return (logits / temperature if temperature_last else logits).softmax(-1)


@torch.no_grad()
def generate_reference(model, ids, max_new_tokens, seed, first_tokens=(), **knobs):
    """One sequence, no KV cache, torch's global generator. Return the new token ids."""
    torch.manual_seed(seed)
    sequence = list(ids)
    for step in range(max_new_tokens):
        output = model(torch.tensor([sequence[-model.block_size :]]))
        logits = output[0] if isinstance(output, tuple) else output
        probs = compute_reference_probs(logits[0, -1], sequence, prompt_length=len(ids), **knobs)
        sequence.append(torch.multinomial(probs, 1).item())
        if step < len(first_tokens):
            sequence[-1] = first_tokens[step]
    return sequence[len(ids) :]


def convert_to_transformers(model):
    """transformers' GPT-2 with the weights of one of our models."""
    from transformers import GPT2Config, GPT2LMHeadModel

    c = model.config
    dimensions = {"n_positions": c.block_size, "n_embd": c.d_model, "n_layer": c.n_layer}
    config = GPT2Config(
        vocab_size=c.vocab_size,
        n_head=c.n_head,
        activation_function="gelu",
        bos_token_id=None,
        eos_token_id=None,
        **dimensions,
    )
    reference_model = GPT2LMHeadModel(config).eval()
    weights = get_gpt2_state_dict(model)
    reference_model.load_state_dict(
        {k: w.T if ".h." in k and w.ndim == 2 else w for k, w in weights.items()}
    )
    return reference_model


def get_gpt2_state_dict(model):
    """Our state dict under the names that GPT-2 and nanoGPT use."""
    gpt2_names = {
        "tok_emb": "transformer.wte",
        "pos_emb": "transformer.wpe",
        "blocks": "transformer.h",
        "ln_f": "transformer.ln_f",
        "ln1": "ln_1",
        "ln2": "ln_2",
        "qkv": "c_attn",
        "proj": "c_proj",
        "up": "c_fc",
        "down": "c_proj",
    }
    return {
        ".".join(gpt2_names.get(part, part) for part in name.split(".")): tensor
        for name, tensor in model.state_dict().items()
    }


PRESET_KNOBS = {
    "A": {"greedy": True},
    "B": {"temperature": 0.5},
    "C": {},
    "D": {"temperature": 1.5},
    "E": {"top_k": 10},
    "F": {"top_p": 0.9},
}


def generate_reference_text(lm, prompt, max_new_tokens, seed, **knobs):
    ids = generate_reference(lm.model, lm.tokenizer.encode(prompt), max_new_tokens, seed, **knobs)
    return lm.tokenizer.decode(ids)
