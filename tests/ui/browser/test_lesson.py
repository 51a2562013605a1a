"""The lesson's steps, its quiz and worksheet, and printing."""

import csv
import io
from unicodedata import normalize

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect
from pypdf import PdfReader

from minigpt import compare, rate_repetition
from minigpt.errors import load_catalog
from minigpt.ui.lesson import STEPS
from tests.support.references import generate_reference_text
from tests.ui.browser.deployments import on_every_deployment
from tests.ui.browser.playground_page import DEFAULT_KNOBS

IS_TOPMOST_JS = """element => {
    const {x, y, width, height} = element.getBoundingClientRect();
    return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""


@pytest.mark.parametrize(("language", "model"), [("en", "shakespeare"), ("ko", "korean")])
def test_step_bar_advances_through_all_steps_by_keyboard(open_page, language, model):
    ui = open_page(lang=language, model="untrained", top_k=3, tab="lesson")
    catalog = load_catalog(language)
    ui.click_action("setUp", STEPS[0].name)
    for i, step in enumerate(STEPS):
        if i:
            expect(ui("#step-words")).to_contain_text(catalog[f"lesson.{step.name}.predict"])
            ui("#step-action").press("Enter")
        expect(ui("#step-words")).to_contain_text(catalog[f"lesson.{step.name}.try"])
        expect(ui(f"[data-tab-id={step.tab}]")).to_have_attribute("aria-selected", "true")
        expect(ui("#model input")).to_have_value(model)
        expect(ui("#prompt textarea")).to_have_value(catalog[f"lesson.prompt.{step.prompt_key}"])
        expect(ui("#top_p input[type=number]")).to_have_value(f"{step.params.top_p:g}")
        ui.page.keyboard.press("Enter")
        expect(ui("#step-words")).to_contain_text(catalog[f"lesson.{step.name}.answer"])
        ui.page.keyboard.press("Tab")
        ui.page.keyboard.press("Enter")
    expect(ui("#worksheet")).to_be_focused()
    ui.click_action("previousStep")
    expect(ui(f"#step-{STEPS[-1].name}")).to_be_focused()


def test_step_bar_stays_visible_on_phone(open_page, phone_options):
    ui = open_page(context_options=phone_options, tab="lesson")
    ui.run_and_wait(lambda: ui.click_action("setUp", "temperature"))
    ui.click_token("F", 3)
    for selector in (
        "#step-words",
        "[data-action=nextStep]",
        "#stages .drawn",
        "#card-F .selected",
    ):
        expect(ui(selector)).to_be_in_viewport(ratio=0.99)
        assert ui(selector).evaluate(IS_TOPMOST_JS)


def test_language_switch_sets_up_step_again_and_keeps_quiz(open_page):
    ui = open_page(tab="lesson")
    ui.click_action("rate", "severe")
    quiz_completions = ui("#quiz .text").all_text_contents()
    ui.run_and_wait(lambda: ui.click_action("setUp", "odds"))
    ui.set_number("top_k", 7)
    ui.run_and_wait(lambda: ui.click_action("language"))
    expect(ui("#top_k [type=number]")).to_have_value("7")
    expect(ui("#step-words")).to_contain_text(load_catalog("ko")["lesson.odds.try"])
    expect(ui("#prompt textarea")).to_have_value(load_catalog("ko")["lesson.prompt.sure"])
    expect(ui("#model input")).to_have_value("korean")
    ui.open_tab("lesson")
    expect(ui("#quiz [aria-pressed=true]")).to_have_text("심함")
    assert ui("#quiz .text").all_text_contents() == quiz_completions


def test_link_resets_step_setup(open_page, server):
    ui = open_page(tab="lesson")
    ui.run_and_wait(lambda: ui.click_action("setUp", "odds"))
    ui.page.goto(f"{server.url}/?prompt=Teacher")
    expect(ui("#step-action")).to_have_text("Set it up")
    ui("[data-action=leaveLesson]").press("Enter")
    expect(ui("[data-tab-id=playground]")).to_be_focused()


def remove_whitespace(text):
    return "".join(text.split())


def print_to_pdf(ui):
    pages = PdfReader(io.BytesIO(ui.page.pdf(prefer_css_page_size=True))).pages
    return len(pages), normalize(
        "NFKC", remove_whitespace("".join(page.extract_text() for page in pages))
    )


def test_playground_prints_on_one_page(open_page):
    ui = open_page(context_options={"color_scheme": "dark"})
    page_count, text = print_to_pdf(ui)
    assert page_count == 1 and "Generate" not in text and "Realtext" in text
    assert all(
        remove_whitespace(completion) in text.replace("↵", "")
        for completion in ui.get_completions()
    )
    ui.page.emulate_media(media="print")
    expect(ui("#card-A")).to_have_css("background-color", "rgb(255, 255, 255)")
    for selector in ("#card-A .text", "#top_k [data-testid=block-info]"):
        expect(ui(selector)).to_have_css("color", "rgb(15, 23, 42)")


def test_lesson_prints_questions_answers_or_worksheet(open_page):
    ui = open_page(tab="lesson")
    ui("#step-odds summary").click()
    ui("#conclusion").fill("line\n" * 30 + "The end of it.")
    expect(ui("#worksheet-body table").first).to_be_visible()
    ui.page.evaluate("window.print = () => {}")

    def find_step_texts(text, phase):
        return [
            remove_whitespace(load_catalog()[f"lesson.{step.name}.{phase}"]) in text
            for step in STEPS
        ]

    for mode in ("questions", "answers", "worksheet"):
        ui.click_action("print", mode)
        _, text = print_to_pdf(ui)
        assert set(find_step_texts(text, "try")) == {mode != "worksheet"}
        assert set(find_step_texts(text, "answer")) == {mode == "answers"}
        assert (
            ("Theendofit." in text)
            == (remove_whitespace(ui.get_completion("own")) in text)
            == (mode == "worksheet")
        )
        assert "Setitup" not in text


def test_quiz_reveals_rating_after_answer(open_page):
    ui = open_page()
    ui.open_tab("lesson")
    expect(ui(".question")).to_have_count(3)
    for question in ui(".question").all():
        expect(question.locator(".verdict")).to_be_hidden()
        question.get_by_role("button", name="some").click()
        expect(question.locator(".verdict")).to_be_visible()
        text = (
            question.locator(".text")
            .text_content()
            .removeprefix(load_catalog()["lesson.prompt.open"])
        )
        expect(question.locator(".verdict .badge")).to_have_text(rate_repetition(text))
    assert ui(".verdict .badge").all_text_contents() == ["some", "none", "severe"]


@on_every_deployment
def test_worksheet_download_keeps_korean_and_escapes_formulas(open_page, korean):
    ui = open_page(lang="ko", prompt="그는 ")
    ui.open_tab("lesson")
    expect(ui("#worksheet-body table").first.locator("tbody tr")).to_have_count(8)
    expect(ui("#conclusion")).to_have_value("내 실험에서는 ")
    conclusion = '=1+1 내 실험에서는 <b>"온도"</b>\n```\n# ${6*7}'
    ui("#conclusion").fill(conclusion)

    def download_worksheet(extension):
        with ui.page.expect_download() as download_info:
            ui(f"[data-action=download][data-value={extension}]").click()
        return download_info.value.path().read_bytes()

    table, data = compare(korean, "그는 "), download_worksheet("csv")
    completions = [
        *table.text,
        *(
            generate_reference_text(korean, "그는 ", 200, seed, **DEFAULT_KNOBS)
            for seed in range(3)
        ),
    ]
    assert data.startswith(b"\xef\xbb\xbf")
    rows = list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))
    assert [row["글"] for row in rows[8:29]] == completions and rows[-1]["글"] == "'" + conclusion
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
    assert rows[3]["다양성"] == f"{table.diversity[9:12].mean():.2f}"
    assert (rows[6]["프리셋"], rows[6]["설정"]) == ("내 설정", "T = 0.8, top-k 10, top-p 0.9")
    code_blocks = [
        token.content[:-1]
        for token in MarkdownIt().parse(download_worksheet("md").decode())
        if token.type == "fence"
    ]
    assert code_blocks == ["korean", "그는 ", conclusion, *completions]
