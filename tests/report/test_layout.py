"""The report in a browser: on a phone, in print, and in Korean."""

import io
import os
import re
from pathlib import Path

import matplotlib
import numpy as np
import pypdfium2
import pytest
from playwright.sync_api import expect

import inkfit
from testkit.browser import find_chromium
from testkit.files import write_file

CLASSES = [f"아주길게지은한글클래스이름{number:02}" for number in range(40)]
MIXED_CLASSES = ["N", "Z", "ㄱ", "가", "동그라미", "정사각형모양", "triangle", CLASSES[0]]

PRINTED_WIDTH = 703  # A4 minus its margins, in CSS pixels

CHART_FONT_SIZE = 8 * 96 / 72  # a chart's smallest font at its natural size, in CSS pixels


# Lists the elements whose content overflows without a scroll bar.
OVERFLOW_SCRIPT = """[...document.querySelectorAll("html, section, .scroll, li, th, td")]
  .filter((element) => element.scrollWidth > element.clientWidth + 1)
  .filter((element) => getComputedStyle(element).overflowX !== "auto")
  .map((element) => element.outerHTML.slice(0, 200))"""

HEADER_SCRIPT = """(elements) => elements.map((element) => {
  const range = document.createRange(), style = getComputedStyle(element);
  range.selectNodeContents(element);
  return {text: element.textContent, lineCount: range.getClientRects().length,
    isVertical: style.writingMode !== "horizontal-tb", orientation: style.textOrientation};
})"""


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    """A sweep over 40 classes with long names, in which one learning rate diverges."""
    directory = tmp_path_factory.mktemp("layout")
    images = np.random.default_rng(0).integers(0, 256, (400, 8, 8), np.uint8)
    data = inkfit.load_data((images, np.arange(400) % 40), classes=CLASSES)
    grid = {"lr": [0.01, 1e9], "batch_size": [32]}
    sweep = inkfit.sweep(data, "mlp-deep", grid, seeds=2, jobs=1, epochs=2, out=directory / "sweep")
    return inkfit.write_report(sweep, data=data).as_uri()


def test_phone_layout_has_no_overflow_and_legible_fonts(page, report_url):
    page.set_viewport_size({"width": 390, "height": 664})
    page.goto(report_url)
    assert page.evaluate(OVERFLOW_SCRIPT) == []
    font_sizes = page.locator("body *").evaluate_all(
        "(elements) => elements.map((element) => parseFloat(getComputedStyle(element).fontSize))"
    )
    assert min(font_sizes) >= 11
    scales = page.locator("figure img").evaluate_all(
        "(elements) => elements.map((chart) => chart.width / chart.naturalWidth)"
    )
    assert len(scales) == 7 and CHART_FONT_SIZE * min(scales) >= 9


def test_collapsed_content_expands_on_click(page, report_url):
    page.goto(report_url)
    assert page.evaluate(OVERFLOW_SCRIPT) == []
    expect(page.locator(".classes tbody tr:visible")).to_have_count(20)
    page.get_by_text("Show the other 20 classes").click()
    expect(page.locator(".classes tbody tr:visible")).to_have_count(40)


def test_print_layout_is_expanded_and_has_no_overflow(page, report_url):
    page.set_viewport_size({"width": PRINTED_WIDTH, "height": 1000})
    page.emulate_media(media="print")
    page.goto(report_url)
    assert page.evaluate(OVERFLOW_SCRIPT) == []
    expect(page.locator(".classes tbody tr:visible")).to_have_count(40)
    expect(page.get_by_text("batch_size = 32")).to_be_visible()


def test_no_printed_page_ends_on_a_heading_or_its_explanation(page, report_url):
    page.goto(report_url)
    # These markers locate each heading and the start of its content in the PDF's text.
    page.locator("section:has(header ~ * *)").evaluate_all(
        """(elements) => elements.forEach((section) => {
          section.querySelector("h2").append(" HEADING");
          const content = section.querySelector("header ~ :not(p)");
          (content.querySelector("li, th, .legend") ?? content).append(" CONTENT");
        })"""
    )
    with pypdfium2.PdfDocument(io.BytesIO(page.pdf(format="A4"))) as pdf:
        texts = ["".join(pdf_page.get_textpage().get_text_bounded().split()) for pdf_page in pdf]
    heading_counts = [text.count("HEADING") for text in texts]
    assert sum(heading_counts) >= 12
    assert heading_counts == [text.count("CONTENT") for text in texts]


@pytest.fixture(scope="module")
def korean_report_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("korean")
    images = np.random.default_rng(0).integers(0, 256, (160, 8, 8), np.uint8)
    data = inkfit.load_data((images, np.arange(160) % 8), classes=MIXED_CLASSES)
    model = inkfit.train(data, "softmax", epochs=1, out=directory / "실행")
    return inkfit.write_report(model, language="ko").as_uri()


def count_embedded_glyphs(page, selector):
    """For each matching element, how many glyphs Chromium drew in a font of the page."""
    session = page.context.new_cdp_session(page)
    root = session.send("DOM.getDocument")["root"]["nodeId"]
    session.send("CSS.enable")
    nodes = session.send("DOM.querySelectorAll", {"nodeId": root, "selector": selector})["nodeIds"]
    fonts = (session.send("CSS.getPlatformFontsForNode", {"nodeId": node}) for node in nodes)
    return [
        sum(font["glyphCount"] for font in result["fonts"] if font["isCustomFont"])
        for result in fonts
    ]


def test_hangul_is_drawn_in_the_embedded_font_without_a_system_font(browser, korean_report_url):
    latin_font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    directory = write_file("fonts/latin.ttf", latin_font.read_bytes()).parent.resolve()
    config = f"<fontconfig><dir>{directory}</dir><cachedir>{directory}</cachedir></fontconfig>"
    environment = os.environ | {
        "FONTCONFIG_FILE": str(write_file("fonts.conf", config.encode()).resolve())
    }
    with browser.browser_type.launch(executable_path=find_chromium(), env=environment) as isolated:
        page = isolated.new_page()
        page.goto(korean_report_url)
        page.evaluate("document.fonts.ready")
        selector = "h1, h2, p, dt, .matrix span"
        texts = page.locator(selector).all_text_contents()
        glyph_counts = count_embedded_glyphs(page, selector)
    assert "inkfit 보고서" in texts and "혼동 행렬" in texts
    assert glyph_counts == [len(re.findall("[ㄱ-힣]", text)) for text in texts]


@pytest.mark.parametrize("width", [390, 1000])
def test_the_confusion_matrix_has_whole_names_and_upright_letters(page, korean_report_url, width):
    page.set_viewport_size({"width": width, "height": 664})
    page.goto(korean_report_url)
    assert page.evaluate(OVERFLOW_SCRIPT) == []
    headers = page.locator(".matrix span").evaluate_all(HEADER_SCRIPT)
    assert [header["text"] for header in headers] == 2 * MIXED_CLASSES
    assert [header["text"] for header in headers if header["isVertical"]] == MIXED_CLASSES[4:]
    assert {header["orientation"] for header in headers} == {"mixed"}  # Hangul stays upright
    assert {header["text"] for header in headers if header["lineCount"] > 1} == {CLASSES[0]}


@pytest.mark.parametrize(
    ("scheme", "media", "expected"),
    [("light", "screen", 255), ("dark", "screen", 30), ("dark", "print", 255)],
)
def test_colors_follow_the_scheme_without_light_dark(page, report_url, scheme, media, expected):
    page.emulate_media(color_scheme=scheme, media=media)
    page.goto(report_url)
    assert "light-dark(" not in page.content()  # Safari before 17.5 lacks it
    expect(page.locator("section").first).to_have_css(
        "background-color", re.compile(rf"rgb\({expected},")
    )
