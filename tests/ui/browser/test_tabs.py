"""The Sweep and Inside tabs, and markup escaping on every tab."""

import csv
import math
import sys

import pytest
import torch
from playwright.sync_api import expect

from minigpt import GPT, compare, sweep
from minigpt.models import checkpoint
from minigpt.models.info import ModelSize, create_model_info
from minigpt.tokenizer import CharTokenizer
from tests.support.processes import check_output, run_in_shell, start_server
from tests.ui.browser.deployments import on_every_deployment


@on_every_deployment
def test_sweep_plots_charts_and_shows_samples_of_a_point(open_page, shakespeare):
    ui = open_page(prompt="My ", max_new_tokens=60)
    ui.open_tab("sweep")
    expect(ui("#sweep .chart")).to_have_count(5)
    expect(ui("[data-measure=broken_words] .chart :is(.line, .band)")).to_have_count(7)
    ui("[data-measure=diversity] .column").last.click()
    table = sweep(shakespeare, "My ", 60)
    expected = table.query("filter == 'top_k' and temperature == 2")
    assert ui("#samples [data-filter=top_k] .text").all_text_contents() == list(expected.text)
    cy = float(ui("[data-measure=diversity] circle.series-2").last.get_attribute("cy"))
    y_max = min(1.08 * max(table.diversity), 1)
    assert y_max * (208 - cy) / 196 == pytest.approx(expected.diversity.mean(), abs=0.001)


def test_sweep_tooltip_appears_above_tap(open_page, phone_options, shakespeare):
    ui = open_page(context_options=phone_options, prompt="My ", max_new_tokens=60, tab="sweep")
    point = ui("[data-measure=diversity] .column").last
    point.tap()
    tooltip = ui(".readout:visible")
    expect(tooltip).to_be_in_viewport(ratio=0.99)
    means = sweep(shakespeare, "My ", 60, temperatures=[2]).groupby("filter").diversity.mean()
    expect(tooltip.locator("p b")).to_have_text([f"{mean:.2f}" for mean in means])
    point_box, tooltip_box = point.bounding_box(), tooltip.bounding_box()
    assert (
        0 < point_box["y"] + point_box["height"] / 2 - tooltip_box["y"] - tooltip_box["height"] < 30
    )


@on_every_deployment
def test_inside_tab_follows_block_token_and_model(open_page):
    ui = open_page()
    ui.open_tab("inside")
    expect(ui("#inside-path")).to_contain_text("(1, 18, 65)")
    expect(ui("#inside-parameters")).to_contain_text("867,200")
    expect(ui("#inside-attention figure")).to_have_count(4)
    expect(ui("#inside-curve .line.series-1").first).to_be_visible()
    for selector in (
        "[data-action=block][data-value='2']",
        "[data-action=position][data-value='5']",
    ):
        before = ui("#inside-norm").text_content()
        ui(selector).click()
        expect(ui(selector)).to_have_attribute("aria-pressed", "true")
        assert ui("#inside-norm").text_content() != before
        expect(ui("[data-row=normalised] td")).to_have_text(["0.00", "1.00"])
    expect(ui(".strongest").first.locator("td.bar")).to_have_count(3)
    expect(ui("#served")).to_contain_text("step 13,965")
    expect(ui("#inside-curve circle.served")).to_be_visible()
    ui.switch_model("untrained")
    expect(ui("#inside-curve")).to_contain_text("no training curve")
    loss = float(ui("#inside-curve p").last.text_content().split()[-1].rstrip("."))
    assert loss == pytest.approx(math.log(65), abs=0.2)


MARKUP = "<img src=x onerror=alert(1)></script> ${6*7} {{7*7}} \\n 한"


@torch.no_grad()
def save_repeating_model(path, line):
    """Save a GPT whose embedding of position t is the one-hot of character t + 1 of `line`."""
    tokenizer = CharTokenizer.from_text(line)
    V, text = tokenizer.vocab_size, 3 * line
    model = GPT(V, block_size=len(text) - 1, d_model=V, n_head=1, n_layer=1)
    for parameter in model.parameters():
        parameter.zero_()
    model.tok_emb.weight.copy_(torch.eye(V))
    model.pos_emb.weight.copy_(10 * torch.eye(V)[tokenizer.encode(text[1:])])
    model.ln_f.weight.fill_(10)  # a logit gap of about 50, so sampling follows the arg-max too
    info = create_model_info(path.name, ModelSize.from_config(model.config), tokenizer, text)
    checkpoint.save_checkpoint(path, model.config, checkpoint.copy_weights(model), info)


@pytest.mark.skipif(sys.platform == "win32", reason="cmd has no way to quote this file name")
def test_markup_in_completion_and_model_name_is_escaped(open_page, tmp_path):
    line, name = f'=1+1 "{MARKUP}&lt;`\n', "${6+1} {{7+1}} &lt;it's.safetensors"
    save_repeating_model(tmp_path / name, line)
    with start_server("--model", name, cwd=tmp_path) as server:
        ui = open_page(server.url, prompt=line, max_new_tokens=len(line))
        assert ui.get_completion("A") == line
        expect(ui("#model input")).to_have_value(name)
        ui.click_token("A", line.index("<"))
        expect(ui("#stages .drawn .token")).to_have_text("<")
        ui.click_action("code", "A")
        expect(ui("#dialog")).to_be_visible()
        python, command, powershell_command = ui("#dialog pre").all_text_contents()
        assert "it''s" in powershell_command
        assert check_output(sys.executable, "-c", python, cwd=tmp_path) == f"{line}{line}\n"
        assert run_in_shell(command, cwd=tmp_path) == f"{line}{line}\n"
        ui.page.keyboard.press("Escape")
        for tab, selector in [
            ("sweep", "#samples"),
            ("inside", "#inside"),
            ("lesson", "#worksheet-body"),
        ]:
            ui.open_tab(tab)
            expect(ui(selector)).to_contain_text(MARKUP)
        expect(ui("#worksheet-body")).to_contain_text(name)
        expect(ui("img[src=x]")).to_have_count(0)
        with ui.page.expect_download() as download_info:
            ui("[data-action=download][data-value=csv]").click()
        with download_info.value.path().open(encoding="utf-8-sig", newline="") as file:
            assert [row["Text"] for row in csv.DictReader(file)][8] == "'" + line


def test_every_tab_works_with_gpt2_and_escapes_markup(open_page, distilgpt2):
    with start_server("--model", "distilbert/distilgpt2") as server:
        ui = open_page(server.url, prompt=MARKUP, max_new_tokens=6)
        assert ui("#card-own .read").text_content() == MARKUP
        assert ui.get_completion("D") == compare(distilgpt2, MARKUP, 6).text[9]
        expect(ui("[data-preset=real] td")).to_have_text(["–"] * 4)
        ui("#card-own .output > :not(:empty)").first.click()  # a character of several tokens
        expect(ui("#character")).to_be_visible()
        assert ui.find_token_index("own", "selected") == 0
        expect(ui("#stages")).to_contain_text("50,257")
        for tab, selector in [("sweep", "#sweep"), ("inside", "#inside"), ("lesson", "#worksheet")]:
            ui.open_tab(tab)
            expect(ui(f"{selector} .source code").last).to_have_text(MARKUP)
        expect(ui("img[src=x]")).to_have_count(0)
        assert "Traceback" not in server.log
