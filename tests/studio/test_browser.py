"""The studio and the report, in real Chromium."""

from pathlib import Path

import numpy as np
from playwright.sync_api import expect

import inkfit
from testkit.datasets import write_color_dataset
from testkit.drawings import create_paper, draw_strokes, draw_symbol
from testkit.files import write_file
from testkit.studio import (
    PHONE,
    delay_requests,
    draw_on_pad,
    drop_files,
    open_studio,
    stub_training,
)

HTML_INJECTION = "<img src=x onerror=alert(1)>"

TRAINING_TIMEOUT_MS = 180_000

SHORT_TRAINING = """
import functools, sys, inkfit
from inkfit.studio import worker
inkfit.train = functools.partial(inkfit.train, epochs=1, epoch_size=128)
worker.run_training(**request)
sys.exit()
"""


def test_try_by_mouse_keyboard_and_file(page):
    with open_studio(page, "try"):
        draw_on_pad(page, "#try-pad", "3")
        expect(page.locator("#answer")).to_have_text("3")
        page.get_by_title("Keep as an example of 8").click()
        expect(page.locator("#toast")).to_contain_text("Kept")
        (saved_file,) = Path("drawings/8").resolve().glob("*.png")
        expect(page.locator("#toast")).to_contain_text(str(saved_file))

        page.locator("#try-pad").focus()
        for key in ["Delete", *["ArrowUp"] * 5, "Space", *["ArrowDown"] * 10]:
            page.keyboard.press(key)
        expect(page.locator("#answer")).to_have_text("1")

        two_digits = draw_strokes(
            draw_strokes(create_paper(400, 200), "7", 50, 50, 80, 5), "3", 140, 50, 80, 5
        )
        with delay_requests(page, "predict-file"):
            page.set_input_files("#try-file", write_file("page.png", two_digits))
            expect(page.locator("#try-busy")).to_be_visible()
        expect(page.locator("#answer")).to_have_text("73")
        expect(page.locator("#try-busy")).to_be_hidden()
        page.get_by_label("One symbol").check()
        expect(page.locator("#answer")).to_have_text(
            inkfit.load("digits").predict("page.png").label
        )

        page.set_viewport_size({"width": 340, "height": 700})
        page.get_by_role("button", name="한국어").click()
        assert (
            page.evaluate("document.fonts.load('9px Hangul', '동').then(([f]) => f.status)")
            == "loaded"
        )
        for tab in ("가르치기", "바로잡기", "써 보기"):
            page.locator("nav").get_by_text(tab).click()
            assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_disconnected_symbol_gets_the_label_from_predict(page):
    broken = draw_symbol("3", side=300, pen=8)
    broken[140:175] = 255
    model = inkfit.load("digits")
    assert len(model.read_page(broken).symbols) > 1
    with open_studio(page, "try"):
        page.set_input_files("#try-file", write_file("broken.png", broken))
        expect(page.locator("#answer")).to_have_text(model.predict(broken).label)
        page.get_by_label("A page of symbols").check()
        expect(page.locator("#answer")).to_have_text(model.read_page(broken).text)


def test_on_a_phone_sized_page_a_selection_interrupts_no_stroke_and_the_prediction_is_in_view(page):
    page.set_viewport_size(PHONE)
    with open_studio(page, "try"):
        pad_bounds = page.locator("#try-pad").bounding_box()
        page.locator("#try-pad").click()
        expect(page.locator("#sureness")).to_contain_text("only a dot")
        expect(page.locator("#answer")).to_be_empty()
        page.locator("#try-clear").click()
        page.locator("#model-note").drag_to(page.locator("#try-clear"))
        page.keyboard.press("ControlOrMeta+a")
        draw_on_pad(page, "#try-pad", "7")
        expect(page.locator("#answer")).to_have_text("7")
        expect(page.locator("#answer")).to_be_in_viewport(ratio=1)
        assert page.locator("#try-pad").bounding_box() == pad_bounds

        lines, image = ["737", "373", "773", "337", "377"], create_paper(400, 620)
        for row, line in enumerate(lines):
            for column, digit in enumerate(line):
                draw_strokes(image, digit, 60 + 80 * column, 50 + 110 * row, 70, 5)
        for quarter_turns in (1, 2):
            page.locator("#try-clear").click()
            expect(page.locator("#answer")).to_be_empty()
            page.set_input_files(
                "#try-file", write_file("page.png", np.rot90(image, quarter_turns))
            )
            expect(page.locator("#answer")).to_have_text("\n".join(lines))
        expect(page.locator("#try-image")).to_have_js_property("naturalHeight", 620)
        page.evaluate("scrollTo(0, 0)")
        expect(page.locator("#answer")).to_be_in_viewport(ratio=1)


def test_teach_a_new_directory_and_go_back_to_digits(page, monkeypatch):
    names = {"동그라미": "cross", HTML_INJECTION: "triangle"}
    with open_studio(page, "teach", "new"):
        for name, shape in names.items():
            page.get_by_label("Name of a new class").fill(name)
            page.keyboard.press("Enter")
            draw_on_pad(page, "#teach-pad", shape)
            page.get_by_role("button", name="Add drawing").click()
        expect(page.locator("#plan")).to_contain_text("only your 2 examples")
        page.get_by_label("Build on digits").check()
        expect(page.locator("#plan")).to_contain_text("all that digits knows, and your 2 examples")

        stub_training(monkeypatch, "import threading; threading.Event().wait()")
        page.locator("#train").click()
        page.locator("#cancel").click()
        expect(page.locator("#training-note")).to_contain_text("Cancelled")

        stub_training(monkeypatch, SHORT_TRAINING)
        page.locator("#train").click()
        expect(page.locator("#training-note")).to_contain_text(
            "Trained", timeout=TRAINING_TIMEOUT_MS
        )
        expect(page.locator("#curves polyline[points]")).to_have_count(4)
        expect(page.locator("#changes")).to_contain_text("On 2 of your examples: 0.0% right before")
        expect(page.locator("#models .chosen")).to_contain_text("12 classes")
        with page.expect_download() as download:
            page.locator("#download").click()
        download.value.save_as("mine.onnx")

        page.locator("#models").get_by_label("digits").check()
        expect(page.locator("#changes li")).to_have_count(0)
        page.reload()
        expect(page.locator(".examples img")).to_have_count(2)
        expect(page.locator("#models .chosen")).to_contain_text("10 classes")
    assert set(inkfit.load("mine.onnx").classes[10:]) == set(names)


def test_photos_train_the_chosen_model(page, monkeypatch):
    write_color_dataset(Path("photos"), 12, (128, 96))
    stub_training(monkeypatch, SHORT_TRAINING)
    with open_studio(page, "teach"):
        expect(page.locator("#photo-model")).to_be_hidden()
        drop_files(page, "#teach-pad", "photos")
        expect(page.locator("#plan")).to_contain_text("only your 12 examples")
        expect(page.get_by_label("Accurate model")).to_be_checked()
        page.get_by_label("for a live camera").check()
        page.locator("#train").click()
        expect(page.locator("#training-note")).to_contain_text(
            "Trained", timeout=TRAINING_TIMEOUT_MS
        )
        expect(page.locator("#models .chosen")).to_contain_text(" MB")
        page.reload()
        expect(page.get_by_label("for a live camera")).to_be_checked()
    (run_directory,) = Path("drawings/.inkfit/runs").iterdir()
    recipe = inkfit.load(run_directory).run.recipe
    assert (recipe.name, recipe.inputs.preparation) == ("quick", "photo")


def test_the_report_opens_offline_in_korean(page, shapes):
    dataset = inkfit.load_data(shapes, classes=["동그라미", HTML_INJECTION, "../x"])
    report = inkfit.write_report(inkfit.train(dataset, "softmax"), language="ko")
    requests = []
    page.on(
        "request", lambda request: request.url.startswith("data:") or requests.append(request.url)
    )
    page.goto(report.resolve().as_uri())
    expect(page.get_by_role("cell", name=HTML_INJECTION)).to_be_visible()
    expect(page.get_by_role("heading", name="혼동 행렬")).to_be_visible()
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert (
        page.evaluate("document.fonts.load('9px Hangul', '동').then((fonts) => fonts.length)") == 1
    )
    assert requests == [report.resolve().as_uri()]
