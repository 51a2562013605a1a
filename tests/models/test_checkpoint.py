import errno
import json
import os
from dataclasses import astuple
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from minigpt import compare, generate, load
from minigpt.errors import InputError
from minigpt.experiments import tables
from minigpt.models import checkpoint
from tests.support.processes import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
V1_PATH = FIXTURES / "format-1.safetensors"


@pytest.mark.parametrize("version", range(1, checkpoint.FORMAT_VERSION + 1))
def test_every_format_version_loads(version):
    """Never regenerate these fixtures: they represent files that users already have."""
    lm, resume_state = checkpoint.load_checkpoint(FIXTURES / f"format-{version}.safetensors")
    expected = json.loads((FIXTURES / f"format-{version}.json").read_bytes())
    idx = torch.tensor([lm.tokenizer.encode(expected["prompt"])])
    assert lm.model(idx)[0][0, -1].tolist() == pytest.approx(expected["logits"], abs=1e-4)
    assert list(lm.info.words) == expected["words"]
    assert expected["reference"].items() < vars(lm.info.reference).items()
    assert [list(point) for point in lm.info.curve] == expected["curve"]
    assert (
        lm.info.training == expected["training"] and len(resume_state) == expected["resume_tensors"]
    )


def test_checkpoint_without_reference_table_has_metrics_at_200_characters_only():
    info = load(V1_PATH).info
    assert info.get_reference(200) == info.reference and info.reference.repetition is not None
    for length in (20, 199, 201):
        assert astuple(info.get_reference(length)) == (None, None, None, info.reference.surprise)


def test_save_and_load_round_trip_with_non_ascii_path(tmp_path, korean):
    path = tmp_path / "내 모델.safetensors"
    checkpoint.save_checkpoint(
        path, korean.model.config, checkpoint.copy_weights(korean.model), korean.info
    )
    torch.manual_seed(0)
    rng_state = torch.get_rng_state()
    loaded = load(path)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not loaded.model.training and loaded.model.lm_head.weight is loaded.model.tok_emb.weight
    idx = torch.tensor([[5]])
    assert torch.equal(*(generate(lm.model, idx, 20, seed=0) for lm in (loaded, korean)))
    assert loaded.info.words == korean.info.words and list(tmp_path.iterdir()) == [path]
    stored = json.loads(checkpoint.read_metadata(path)["reference"])
    assert list(stored) == ["repetition", "broken_words", "diversity"]  # the keys of format 1
    assert loaded.info.reference_by_length == korean.info.reference_by_length


def test_full_disk_leaves_previous_checkpoint_intact(tmp_path, monkeypatch, shakespeare):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "m.safetensors"
    path.write_bytes(V1_PATH.read_bytes())
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(ValueError, match="No space left"):
        model = shakespeare.model
        checkpoint.save_checkpoint(
            path, model.config, checkpoint.copy_weights(model), shakespeare.info
        )
    assert path.read_bytes() == V1_PATH.read_bytes() and list(tmp_path.iterdir()) == [path]


@given(st.integers(0, V1_PATH.stat().st_size - 1))
def test_load_rejects_truncated_file(tmp_path_factory, size):
    path = tmp_path_factory.mktemp("truncated") / "m.safetensors"
    path.write_bytes(V1_PATH.read_bytes()[:size])
    with pytest.raises(ValueError, match="truncated"):
        load(path)


def save_modified_checkpoint(directory, modify):
    tensors = {name: tensor.clone() for name, tensor in load_file(V1_PATH).items()}
    with safe_open(V1_PATH, "pt") as file:
        metadata = file.metadata()
    modify(tensors, metadata)
    save_file(tensors, directory / "m.safetensors", metadata)
    return directory / "m.safetensors"


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda t, m: m.update(format_version="2"), "Upgrade minigpt"),
        (lambda t, m: m.pop("format_version"), "not a minigpt checkpoint"),
        (lambda t, m: m.pop("words"), "damaged.*words"),
        (lambda t, m: m.update(vocabulary='"ab"'), r"len\(vocabulary\)=2, vocab_size="),
        (lambda t, m: m.update(config="[1]"), "damaged"),
        (lambda t, m: t.pop("ln_f.bias"), "ln_f.bias should have shape"),
        (lambda t, m: t.update({"ln_f.bias": torch.zeros(3)}), r"has \(3,\)"),
        (lambda t, m: t["ln_f.bias"].fill_(torch.nan), "NaN"),
    ],
)
def test_load_rejects_inconsistent_checkpoint(tmp_path, modify, message):
    with pytest.raises(ValueError, match=message):
        load(save_modified_checkpoint(tmp_path, modify))


def assert_loads_or_error_names_path(path):
    try:
        lm = load(path)
    except InputError as error:
        assert str(path) in str(error)
    else:
        records = compare(lm, "", 3, runs=1).to_dict("records")
        assert len(tables.summarize_presets(records, lm.info.reference)) == 7
        assert all(isinstance(word, str) for word in lm.info.words)
        assert all(isinstance(point.val_loss, float) for point in lm.info.curve)


json_values = st.none() | st.integers(-1, 3) | st.floats() | st.text(max_size=2)
json_keys = st.sampled_from(["repetition", "n_head", "recipe", "20"])


@given(
    st.sampled_from(
        ["config", "vocabulary", "words", "reference", "reference_by_length", "curve", "training"]
    ),
    json_values
    | st.lists(json_values | st.lists(json_values, min_size=3, max_size=3))
    | st.dictionaries(json_keys, json_values),
)
def test_arbitrary_metadata_loads_or_raises_input_error(tmp_path_factory, key, value):
    directory = tmp_path_factory.mktemp("edited")
    assert_loads_or_error_names_path(
        save_modified_checkpoint(directory, lambda t, m: m.update({key: json.dumps(value)}))
    )


@given(
    st.integers(0, int.from_bytes(V1_PATH.read_bytes()[:8], "little")), st.sampled_from(b'09"I{\0')
)
def test_corrupt_header_byte_loads_or_raises_input_error(tmp_path_factory, index, byte):
    path, data = (
        tmp_path_factory.mktemp("flipped") / "m.safetensors",
        bytearray(V1_PATH.read_bytes()),
    )
    data[index] = byte
    path.write_bytes(data)
    assert_loads_or_error_names_path(path)


def test_load_checkpoint_reports_unreadable_path(tmp_path):
    with pytest.raises(ValueError, match="Cannot read"):
        checkpoint.load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "name", ["shakespear", "runs/my.safetensors", Path("runs/best"), "a.py:lm"]
)
def test_load_lists_choices_for_unknown_name(name):
    with pytest.raises(ValueError, match=r"no model, file or directory.*shakespeare, korean"):
        load(name)
