import io
import json
import re
import shlex
import sys
from types import SimpleNamespace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt import compare, load, score, sweep
from minigpt.cli import main
from minigpt.experiments.prompts import Prompt, build_prompt
from minigpt.experiments.snippets import Snippet, quote_for_powershell, quote_for_shell
from minigpt.settings import SamplingParams, SequenceSpec
from minigpt.tokenizer import CharTokenizer
from tests.support.inputs import LONG_PROMPT
from tests.support.processes import MINIGPT, ROOT, check_output, run_command, run_in_shell
from tests.support.references import generate_reference_text


@pytest.fixture
def call_main(monkeypatch, capsys):
    """Run the CLI in this process. Return the argument of `sys.exit`, stdout and stderr."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["minigpt", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def run_cli(call_main):
    """Run a command that must exit with code 0. Return its `stdout` and `stderr`."""

    def run(*arguments):
        code, stdout, stderr = call_main(*arguments)
        assert code == 0, stderr
        return SimpleNamespace(stdout=stdout, stderr=stderr)

    return run


@pytest.mark.subprocess
def test_help_and_server_do_not_import_torch():
    result = run_command(sys.executable, "-X", "importtime", "-m", "minigpt", "--help")
    assert result.returncode == 0, result.stderr
    assert "compare" in result.stdout and "torch" not in result.stderr
    check = "import sys, minigpt.ui.server.launch; sys.exit('torch' in sys.modules)"
    assert run_command(sys.executable, "-c", check).returncode == 0


@pytest.mark.subprocess
def test_default_model_imports_neither_transformers_nor_hub():
    result = run_command(sys.executable, "-X", "importtime", "-m", "minigpt", "compare", "a")
    assert result.returncode == 0 and "Real text" in result.stderr, result.stderr[-2000:]
    assert re.search(r"\| +torch\b", result.stderr)
    assert not re.search(r"\| +(transformers|huggingface_hub)\b", result.stderr)


def test_generate_prints_completion_to_stdout_and_notices_to_stderr(run_cli, shakespeare):
    knobs = {"temperature": 1.3, "top_k": 9, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2}
    knobs |= {"frequency_penalty": 0.05, "presence_penalty": -0.5}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in knobs.items()]
    result = run_cli("generate", "’Tis", *options, "--temperature-last", "--seed", 4)
    expected = generate_reference_text(shakespeare, "'Tis", 200, 4, temperature_last=True, **knobs)
    assert result.stdout == f"'Tis{expected}\n" and "’ → '" in result.stderr


@pytest.mark.slow
def test_only_generate_keeps_long_prompt_untruncated(run_cli, shakespeare):
    result = run_cli("generate", LONG_PROMPT, "--max-new-tokens", 30)
    expected = generate_reference_text(shakespeare, LONG_PROMPT, 30, 0)
    assert result.stdout == f"{LONG_PROMPT}{expected}\n"
    assert "Removed" not in result.stderr
    expected = generate_reference_text(shakespeare, LONG_PROMPT[-483:], 30, 0, greedy=True)
    options = ["--max-new-tokens", 30, "--runs", 1, "--format", "json"]
    for command in ("compare", "sweep"):
        result = run_cli(command, LONG_PROMPT, *options)
        assert json.loads(result.stdout)[0]["text"] == expected
        assert "first 1017 tokens" in result.stderr


def test_output_formats_contain_same_records(run_cli, shakespeare):
    def get_output(output_format):
        return run_cli("compare", "My ", "--max-new-tokens", 30, "--format", output_format).stdout

    expected = compare(shakespeare, "My ", 30)
    assert [record["text"] for record in json.loads(get_output("json"))] == list(expected.text)
    assert list(pd.read_csv(io.StringIO(get_output("csv"))).text) == list(expected.text)
    assert len(get_output("markdown").splitlines()) == 20
    assert expected.text[0].split()[0] in get_output("table")


def test_sweep_and_eval_print_results(run_cli, tmp_path):
    assert run_cli("sweep", "O", "--max-new-tokens", 9, "--runs", 2).stdout.count("top_k") == 9
    (tmp_path / "t.txt").write_bytes(b"the king is dead\n" * 100)
    assert (
        "Validation loss 4." in run_cli("eval", tmp_path / "t.txt", "--model", "untrained").stdout
    )


def test_eval_replaces_unknown_characters_like_score(run_cli, call_main, tmp_path):
    text, path = "the king's men are dead\n" * 100, tmp_path / "t.txt"
    path.write_bytes(text.encode())
    expected = run_cli("eval", path).stdout
    path.write_bytes((text[:-24] + "the\xa0king’s men are déad\n").encode())
    result = run_cli("eval", path)
    assert result.stdout == expected and "<U+00A0> → ␣" in result.stderr
    path.write_bytes("고양이가 조용히 앉았다.\n".encode() * 100)
    code, _, stderr = call_main("eval", path)
    assert "lacks most" in f"{code}{stderr}"


def test_compare_sweep_and_score_match_python_api(run_cli, shakespeare, tmp_path):
    def get_column(name, *arguments):
        return [
            record[name] for record in json.loads(run_cli(*arguments, "--format", "json").stdout)
        ]

    compared = compare(shakespeare, "O", presets={"mine": {"top_k": 4}, "A": {"greedy": True}})
    presets = ["--preset", "mine:top_k=4", "--preset", "A"]
    assert get_column("text", "compare", "O", *presets) == list(compared.text)
    options = ["--knob", "top-p", "--values", "0.6,0.8", "--temperature", 2, "--max-new-tokens", 20]
    swept = sweep(shakespeare, "O", 20, knob="top_p", values=[0.6, 0.8], temperature=2)
    assert get_column("text", "sweep", "O", *options) == list(swept.text)
    status = run_cli("sweep", "O", *options, "--temperature-last").stderr
    assert "Held: temperature_last, temperature 2.0." in status
    assert "Closest to it: top_p 0." in status and status.count("temperature_last") == 2

    (tmp_path / "t").write_bytes("my\r\nlord".encode("utf-16"))
    scores = score(shakespeare, "my\nlord", "O ")
    for source in (["my\nlord"], ["--file", tmp_path / "t"]):
        assert get_column("rank", "score", *source, "--prompt", "O ") == list(scores["rank"])
    result = run_cli("score", "my\nlord", "--prompt", "O ", "--top-k", 1)
    assert "top_k" in result.stdout and "↵" in result.stdout
    assert f"{scores.surprise.mean():.2f} bits" in result.stderr


@pytest.mark.parametrize(
    ("knobs", "options"),
    [({}, []), ({"top_k": 0}, ["--top-k", 0]), ({"greedy": True}, ["--greedy"])],
)
def test_score_has_cut_by_exactly_when_a_knob_is_given(run_cli, shakespeare, knobs, options):
    records = json.loads(run_cli("score", "My lord", "--format", "json", *options).stdout)
    assert list(records[0]) == list(score(shakespeare, "My lord", **knobs).columns)
    assert ("cut_by" in records[0]) == bool(knobs)


def test_ablate_prints_loss_and_sample_per_variant(run_cli, text_file):
    options = ["ablate", text_file, "--n-layer", 1, "--steps", 2, "--format"]
    records, table = json.loads(run_cli(*options, "json").stdout), run_cli(*options, "csv").stdout
    assert len(records) == 6 and all(len(r["text"]) == 200 and r["curve"] for r in records)
    assert list(pd.read_csv(io.StringIO(table)).val_loss) == [r["val_loss"] for r in records]


def test_train_eval_and_import_accept_encoding(call_main, run_cli, tmp_path):
    text, out = ROOT / "tests/fixtures/texts/cp1252-french.txt", tmp_path / "m"
    for command in (
        ["train", text, "--out", out, "--steps", 2],
        ["eval", text, "--model", out],
        ["import", out, "--text", text, "--n-head", 3, "--out", tmp_path / "imported"],
    ):
        assert "add --encoding cp1252" in call_main(*command)[0]
        assert "Validation loss" in run_cli(*command, "--encoding", "cp1252").stdout
    surprises = [load(path).info.reference.surprise for path in (out, tmp_path / "imported")]
    assert surprises[0] == pytest.approx(surprises[1], abs=1e-3)
    assert set("àéè") < set(load(tmp_path / "imported").tokenizer.characters)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["generate", "a", "--temperature", "nan"], "temperature must be"),
        (["generate", "a", "--seed", "-1"], "0 to 4294967295"),
        (["generate", "--ids", "1 x"], "token id"),
        (["compare", "a", "--model", "nope"], "no model, file or directory called nope"),
        (["compare", "a", "--runs", "0"], "runs must be"),
        (["compare", "a", "--preset", "m:topk=3"], "called 'topk'"),
        (["sweep", "a", "--knob", "top_p", "--values", "x"], "top_p must be"),
        (["score"], "text to score, or --file"),
        pytest.param(
            ["serve", "--model", "nope"],
            "no model, file or directory called nope",
            marks=pytest.mark.subprocess,
        ),
    ],
)
def test_invalid_input_exits_with_message(call_main, arguments, expected):
    message, stdout, _ = call_main(*arguments)
    assert message.startswith("Error: ") and expected in message and stdout == ""


def test_korean_output_and_paths_work_in_legacy_locale(tmp_path, korean, legacy_locale, small_text):
    env, encode_argument = legacy_locale

    def run_in_locale(*arguments):
        return check_output(*MINIGPT, *map(encode_argument, arguments), env=env, cwd=tmp_path)

    expected = f"그는{generate_reference_text(korean, '그는', 200, 0)}\n"
    assert run_in_locale("generate", "그는", "--model", "korean") == expected
    (tmp_path / encode_argument("내 글.txt")).write_bytes(small_text.encode())
    train_output = run_in_locale(
        "train", "내 글.txt", "--out", "내 모델.safetensors", "--steps", "1"
    )
    assert 'minigpt serve --model "내 모델.safetensors"' in train_output
    assert run_in_locale("generate", "고양이", "--model", "내 모델.safetensors").startswith(
        "고양이"
    )


@given(st.text("a한 '\"$`\\!%(){}-;&\n\t😀“\u2028", min_size=1))
def test_snippets_quote_any_prompt(prompt):
    tokenizer = CharTokenizer.from_text(prompt)
    ids = tokenizer.encode(prompt)
    snippet = Snippet(
        "my model.safetensors", tokenizer, Prompt(ids, prompt), SequenceSpec(SamplingParams(), 0), 5
    )
    arguments = shlex.split(snippet.format_command())
    assert arguments[2] == prompt or arguments[2:4] == ["--ids", " ".join(map(str, ids))]
    assert not set(snippet.format_command()) & set("$`\\!%&\n“")
    literal = snippet.format_python().split(".encode(", 1)[1].rsplit(")])\n", 1)[0]
    assert eval(literal) == prompt


@pytest.mark.subprocess
@pytest.mark.parametrize(
    ("shell", "quote"), [("zsh", quote_for_shell), ("pwsh", quote_for_powershell)]
)
@pytest.mark.parametrize(
    ("name", "user_text"),
    [("my model", "그는, 'a' (1); 왜? "), ("$it's ‘내’ “모델”!", '"어디"\n가!'), ("-a", "")],
)
def test_shell_snippet_runs_in_zsh_and_powershell(korean, tmp_path, shell, quote, name, user_text):
    model = f"{name}.safetensors"
    (tmp_path / model).write_bytes((ROOT / "checkpoints/korean.safetensors").read_bytes())
    prompt, knobs = build_prompt(korean.info, user_text), {"presence_penalty": -0.5, "min_p": 1e-5}
    snippet = Snippet(
        model, korean.tokenizer, prompt, SequenceSpec(SamplingParams(**knobs), 4), 20, [900, 7]
    )
    expected = generate_reference_text(korean, prompt.text, 20, 4, first_tokens=[900, 7], **knobs)
    assert (
        run_in_shell(snippet.format_command(quote), shell, cwd=tmp_path)
        == f"{prompt.text}{expected}\n"
    )


def test_table_format_does_not_truncate_korean_text(run_cli):
    out = run_cli("compare", "그는 고개를 들고 ", "--model", "korean").stdout
    displayed = "".join(line.split("│")[3] for line in out.splitlines() if line.startswith("│"))
    expected = "".join(compare(load("korean"), "그는 고개를 들고 ").text)
    assert "".join(displayed.split()) == "".join(expected.split())
