"""Prompts and Hypothesis strategies."""

from hypothesis import strategies as st

_SENTENCES = [f"Now is the winter {'of our' * (i % 3)} discontent. " for i in range(50)]
LONG_PROMPT = "".join(_SENTENCES)[:1500]
QUESTION = "What is the capital of France?"


knob_strategy = st.fixed_dictionaries(
    {},
    optional={
        "temperature": st.floats(0.1, 3),
        "top_k": st.integers(0, 45),
        "top_p": st.floats(0, 0.99),
        "min_p": st.floats(0, 0.99),
        "repetition_penalty": st.floats(0.5, 3),
        "frequency_penalty": st.floats(-2, 2),
        "presence_penalty": st.floats(-2, 2),
        "temperature_last": st.booleans(),
    },
)


def join_notices(prompt):
    return " ".join(notice.translate() for notice in prompt.notices)
