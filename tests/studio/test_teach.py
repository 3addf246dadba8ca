"""The studio's Teach and Correct pages, in real Chromium."""

import re
import shutil
import unicodedata
from pathlib import Path

import onnxruntime
import pytest
from playwright.sync_api import expect

import inkfit
from inkfit import limits
from inkfit.studio.payloads import serialize_error
from testkit.datasets import write_shapes_dataset
from testkit.drawings import create_paper, draw_sheet, draw_symbol
from testkit.files import encode_image, write_file
from testkit.studio import (
    PHONE,
    count_images_by_class,
    delay_requests,
    draw_on_pad,
    draw_repeated_parts,
    drop_files,
    open_studio,
    simulate_case_insensitive_disk,
    stub_run,
    stub_training,
)


@pytest.fixture
def page(browser):
    """Unlike the default page, this one allows error responses and prompt dialogs."""
    page, errors = browser.new_page(locale="en", viewport={"width": 1000, "height": 900}), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def click_button(page, name, within="body"):
    page.locator(within).get_by_role("button", name=name, exact=True).first.click()


def expect_toast(page, text):
    expect(page.locator("#toast")).to_contain_text(text)


def get_class_selector(name):
    return f'#classes li[data-name="{name}"]'


def rename_class(page, name, to):
    page.once("dialog", lambda dialog: dialog.accept(to))
    page.locator(f"{get_class_selector(name)} .row button").first.click()


def undo_change(page, description):
    page.locator(".undo:visible").click()
    expect_toast(page, f"Undone: {description}")


def add_drawing(page, seed=None):
    draw_on_pad(page, "#teach-pad", "7", seed)
    page.locator("#add-drawing").click()


def test_the_pad_the_bars_and_the_label_issues_follow_a_rename_and_a_merge(page, monkeypatch):
    write_shapes_dataset("data", 2)
    stub_run(monkeypatch, {"cross/000.png": ("cross", "triangle")})
    issues, bars = page.locator("#suspects li"), page.locator(".bar span:first-child")
    with open_studio(page, "teach", "data"):
        page.locator(f"{get_class_selector('triangle')} label").click()
        with delay_requests(page, "rename-class"):
            rename_class(page, "triangle", "세모")
            add_drawing(page)
        expect_toast(page, "Kept as an example of 세모")
        assert count_images_by_class() == {"circle": 2, "cross": 2, "세모": 3}
        with page.expect_download() as download:
            click_button(page, "Download model")
        download.value.save_as("renamed.onnx")
        assert inkfit.load("renamed.onnx").classes == ("circle", "cross", "세모")
        pixels = draw_symbol("triangle").transpose(2, 0, 1)[None].astype("float32")
        session = onnxruntime.InferenceSession("renamed.onnx")
        assert session.run(["label"], {"input": pixels})[0].tolist() == ["세모"]
        rename_class(page, "cross", "circle")
        expect_toast(page, "Merged cross into circle")
        undo_change(page, "Merged cross into circle")
        assert count_images_by_class() == {"circle": 2, "cross": 2, "세모": 3}
        rename_class(page, "cross", "circle")
        expect(bars).to_have_text(["circle", "세모"])
        click_button(page, "Download model")
        expect_toast(page, "both named circle")
    with open_studio(page, "correct", "data"):
        expect(bars).to_have_text(["circle", "세모"])
        expect(issues).to_contain_text("Labelled circle, looks like 세모circle/000-2.png")
        click_button(page, "Move to 세모")
        expect(issues).to_have_count(0)
    assert count_images_by_class() == {"circle": 3, "세모": 4}


def test_every_label_issue_is_offered_and_a_confirmed_label_is_remembered(page, monkeypatch):
    decomposed = unicodedata.normalize("NFD", "train/세모/그림.png")
    write_shapes_dataset("data/train", 1)
    for seed, name in enumerate([decomposed, "val/cross/a.png", "val/cross/b.png"]):
        write_file(f"data/{name}", draw_symbol("circle", seed))
    labels_by_file = {"train/세모/그림.png": ("세모", "circle")}
    stub_run(
        monkeypatch, labels_by_file | {f"val/cross/{n}.png": ("cross", "circle") for n in "ab"}
    )
    stub_training(monkeypatch)
    issues = page.locator("#suspects li")
    with open_studio(page, "correct", "data"):
        expect(issues).to_have_count(3)
        click_button(page, "It is right")
        expect(issues).to_have_count(2)
        undo_change(page, "Marked")
        expect(issues).to_have_count(3)
        click_button(page, "It is right")
        expect(issues).to_have_count(2)
        page.get_by_role("button", name="Move to circle").first.dblclick(delay=100)
        expect_toast(page, "Moved 1 example to circle")
    assert count_images_by_class("data/val") == {"circle": 1, "cross": 1}
    with open_studio(page, "teach", "data"):
        click_button(page, "Train")
        expect(page.locator("#training-note")).to_contain_text("Trained")
        expect(issues).to_contain_text(["val/cross/b.png"])
        expect(issues).to_have_count(1)


def test_a_double_click_is_one_action_and_undo_reverts_it(page):
    write_shapes_dataset("data", 2)
    paths = [write_file(f"new/{seed}.png", draw_symbol("square", seed)) for seed in range(5)]
    with open_studio(page, "teach", "data"):
        draw_on_pad(page, "#teach-pad", "7")
        page.locator("#add-drawing").dblclick()
        page.locator("#class-name").fill("star")
        page.get_by_role("button", name="Add class").dblclick()
        expect_toast(page, "Added the class star")
        undo_change(page, "Added the class star")
        drop_files(page, get_class_selector("cross"), *paths)
        expect_toast(page, "Added 5 examples to cross")
        undo_change(page, "Added 5 examples to cross")
        assert count_images_by_class() == {"circle": 3, "cross": 2, "triangle": 2}

        page.locator(".examples button").first.dblclick(delay=100)
        click_button(page, "Remove", within="#selection")
        expect_toast(page, "Removed 1 example")
        page.locator(get_class_selector("cross")).get_by_text("Remove").dblclick(delay=100)
        undo_change(page, "Removed the class cross")
    assert count_images_by_class() == {"circle": 2, "cross": 2, "triangle": 2}


def test_training_waits_for_uploads_and_drawing_does_not(page, monkeypatch):
    write_shapes_dataset("data", 1)
    stub_training(monkeypatch)
    paths = [write_file(f"new/{seed}.png", draw_symbol("square", seed)) for seed in range(3)]
    with open_studio(page, "teach", "data"):
        with delay_requests(page, "add-"):
            page.set_input_files("#teach-files", paths)
            expect(page.locator("#adding")).to_contain_text("file 1 of 3")
            add_drawing(page)
            click_button(page, "Train")
            draw_on_pad(page, "#teach-pad", "3")
        expect(page.locator("#warnings")).to_contain_text("Learned 7 images")
        expect(page.locator("#curves svg").first.locator("text")).to_have_text(
            ["0", "1", "2", "step 8"]
        )
        click_button(page, "Add drawing")
        expect(page.locator("#outdated")).to_be_visible()
    assert count_images_by_class()["circle"] == 6


def test_classes_that_hold_their_own_splits_train_on_what_is_added_or_moved(page):
    for name in ("circle", "cross"):
        write_file(f"data/{name}/train/{name}.png", draw_symbol(name, 1))
        write_file(f"data/{name}/test/{name}.png", draw_symbol(name, 2))
    with open_studio(page, "teach", "data"):
        add_drawing(page)
        page.get_by_title("cross/train/cross.png").click()
        page.locator("#move-selected").select_option("circle")
        page.locator("#class-name").fill("star")
        click_button(page, "Add class")
        add_drawing(page, seed=1)
        expect(page.locator("#classes label .note")).to_have_text(
            ["3 examples", "0 examples", "1 example"]
        )
    dataset = inkfit.load_data("data")
    assert (dataset.count_by_class().tolist(), len(dataset.test)) == ([3, 0, 1], 2)


def test_dropped_files_become_examples_or_errors(page, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UPLOAD_BYTES", 1 << 20)
    write_shapes_dataset("set/train", 2)
    write_file("set/.DS_Store", b"metadata")
    Path("empty").mkdir()
    invalid_files = {
        "blank.png": (encode_image(create_paper(99, 99)), "빈 이미지"),
        "notes.txt": (b"hello", "이미지 파일이 아닙니다"),
        "nothing.png": (b"", "빈 파일"),
        "cut.png": (encode_image(draw_symbol("7"))[:200], "손상"),
        "huge.png": (bytes(2 << 20), "1MB 제한"),
    }
    with open_studio(page, "teach", "data"):
        drop_files(page, "#teach-pad", "empty")
        expect_toast(page, "holds no files")
        drop_files(page, "#teach-pad", "set")
        expect_toast(page, "Added 6 examples to circle, cross, triangle")
        drop_files(
            page,
            get_class_selector("triangle"),
            write_file("sheet.png", draw_sheet("triangle", rows=1, columns=6)),
        )
        expect_toast(page, "sheet.png held 6")
        click_button(page, "한국어")
        drop_files(
            page,
            "#teach-pad",
            *(write_file(name, content) for name, (content, _) in invalid_files.items()),
        )
        errors = page.locator("#toast li")
        expect(errors).to_contain_text([f"{name}: " for name in invalid_files])
        expect(errors).to_contain_text([cause for _, cause in invalid_files.values()])
        add_drawing(page)
        expect(errors).to_have_count(0)
    assert count_images_by_class() == {"circle": 3, "cross": 2, "triangle": 8}


def test_a_large_set_can_be_seen_and_moved_with_the_pad_in_reach(page):
    image = encode_image(draw_symbol("7"))
    for number in range(80):
        write_file(f"data/00/{number:02}.png", image)
        write_file(f"data/{number // 2:02}/x.png", image)
    page.set_viewport_size(PHONE)
    with open_studio(page, "teach", "data"):
        page.locator("#class-choice").select_option("39")
        for control in ("#teach-pad", "#add-drawing"):
            expect(page.locator(control)).to_be_in_viewport(ratio=1)
        click_button(page, "Show 51 more", within=get_class_selector("00"))
        expect(page.locator(f"{get_class_selector('00')} img")).to_have_count(81)
        page.get_by_title("00/00.png").click(), page.get_by_title("00/79.png").click()
        page.locator("#move-selected").select_option("39")
        expect_toast(page, "Moved 2 examples to 39")
        page.locator("#class-choice").select_option("00")
        add_drawing(page)  # its name sorts between 20.png and 21.png
        newest = page.locator(f"{get_class_selector('00')} .examples button").first
        expect(newest).to_have_attribute("title", re.compile(r"00/\d{8}-"))
    assert count_images_by_class()["39"] == 3


def test_errors_name_their_file_and_follow_the_language(page, monkeypatch):
    write_file("data/a/x.png", b"hello")
    write_file("data/b/y.png", b"hello")
    write_file("data/taken", b"")
    write_file("bad.onnx", b"hello")
    failing_calls = {
        "a/x.png": lambda: inkfit.load_data("data").train.preprocess(
            inkfit.load("digits").metadata.transform
        ),
        "bad.onnx": lambda: inkfit.load("bad.onnx"),
        "gone.png": Path("gone.png").read_bytes,
    }
    stub_training(monkeypatch, "raise SystemExit(1)")
    localize_script = "async (message) => (await import('./i18n.js')).localize(message)"
    with open_studio(page, "teach", "data"):
        click_button(page, "한국어")
        for file_name, cause in failing_calls.items():
            with pytest.raises((inkfit.InkfitError, OSError)) as error:
                cause()
            text = page.evaluate(localize_script, serialize_error(error.value))
            assert file_name in text
            assert re.search("[가-힣]", text)
        click_button(page, "학습하기")
        expect(page.locator("#training-note")).to_contain_text("학습이 중단되었습니다")
        rename_class(page, "a", "taken")
        expect_toast(page, "이름이 'taken'인 파일이 이미 있습니다")
        click_button(page, "English")
        expect_toast(page, "A file named 'taken' already exists")
        rename_class(page, "a", "free")
        expect(page.locator("#toast li")).to_have_count(0)
        expect(page.locator("#training-note")).to_be_empty()


def test_a_drawing_goes_to_a_new_class_whose_name_is_escaped_or_normalized(page):
    write_shapes_dataset("data", 1)
    with open_studio(page, "teach", "data"):
        for typed_name, name in {"테스트": "테스트", "red\u00a0star": "red star"}.items():
            page.locator("#class-name").fill(typed_name)
            click_button(page, "Add class")
            expect_toast(page, f"Added the class {name}")
            add_drawing(page, seed=len(name))
            expect(page.locator(f"{get_class_selector(name)} img")).to_have_count(1)


def test_a_thumbnail_shows_the_file_that_now_has_its_path(page, monkeypatch):
    write_file("data/circle/1.png", draw_symbol("cross", side=60))
    write_file("data/cross/1.png", draw_symbol("circle", side=90))
    stub_run(monkeypatch, {"circle/1.png": ("circle", "cross"), "cross/1.png": ("cross", "circle")})
    thumbnail = page.locator(f"{get_class_selector('circle')} img")
    with open_studio(page, "teach", "data"):
        expect(thumbnail).to_have_js_property("naturalWidth", 60)
        page.locator("nav").get_by_text("Correct").click()
        click_button(page, "Move to cross")
        click_button(page, "Move to circle")
        expect_toast(page, "Moved 1 example to circle")
        page.locator("nav").get_by_text("Teach").click()
        expect(thumbnail).to_have_js_property("naturalWidth", 90)


@pytest.mark.parametrize("tab", ["teach", "correct"])
def test_a_class_selected_by_keyboard_needs_confirmation(page, monkeypatch, tab):
    write_shapes_dataset("data", 1), write_file("data/star/1.png", draw_symbol("7"))
    stub_run(monkeypatch, {"cross/000.png": ("cross", "circle")})
    with open_studio(page, tab, "data"):
        if tab == "teach":
            page.get_by_title("cross/000.png").click()
        menu = page.locator("#move-selected" if tab == "teach" else "#suspects select")
        confirm_button = page.locator(".confirm-class:visible")
        expect(confirm_button).to_have_count(0)
        for key in ("ArrowDown", "End", "s"):
            menu.press(key)
        expect(menu).to_have_value("star")
        expect(confirm_button).to_have_count(1)
        menu.press("Enter")
        expect_toast(page, "Moved 1 example to star")
    assert count_images_by_class() == {"circle": 1, "cross": 0, "star": 2, "triangle": 1}


def test_a_zip_that_is_opened_again_shows_the_earlier_work(page):
    archive = shutil.make_archive("shapes", "zip", write_shapes_dataset("data", 1))
    with open_studio(page, "teach", archive):
        add_drawing(page)
        expect_toast(page, "Kept")
    with open_studio(page, "teach", archive):
        expect(page.locator(".examples img")).to_have_count(4)


def test_repeated_parts_stay_whole_and_a_duplicate_gets_one_label(page):
    Path("data/a").mkdir(parents=True), Path("data/b").mkdir()
    paths = [write_file(f"{name}.png", draw_repeated_parts(name)) for name in ("川", "ㅋㅋㅋ")]
    row = write_file("row.png", draw_sheet("circle", rows=1, columns=3))
    counts = page.locator("#classes label .note")
    with open_studio(page, "teach", "data"):
        drop_files(page, "#teach-pad", *paths, row)
        expect_toast(page, "Added 5 examples to a. row.png held 3. To keep an image whole")
        undo_change(page, "Added 5 examples")
        page.get_by_label("An image is").select_option("one example")
        drop_files(page, "#teach-pad", row, row)
        expect_toast(page, ".png: This image is already an example of a: a/")
        page.get_by_label("An image is").select_option("a sheet of examples")
        drop_files(page, get_class_selector("b"), paths[1])
        expect(counts).to_have_text(["1 example", "3 examples"])

        page.locator("nav").get_by_text("Try").click()
        draw_on_pad(page, "#try-pad", "3")
        page.get_by_title("Keep as an example of 8").click()
        page.get_by_title("Keep as an example of 3").click()
        expect_toast(page, "Moved 1 example to 3")
        page.get_by_title("Keep as an example of 3").click()
        expect_toast(page, "already an example of 3")
    assert count_images_by_class() == {"3": 1, "8": 0, "a": 1, "b": 3}


def test_class_names_are_typed_through_an_input_method_on_a_case_insensitive_disk(
    page, monkeypatch
):
    simulate_case_insensitive_disk(monkeypatch)
    name_input, session = page.locator("#class-name"), page.context.new_cdp_session(page)
    names = page.locator("#classes label span:not(.note)")

    def compose_syllable(*steps):
        for text in steps:
            selection = {"selectionStart": 1, "selectionEnd": 1}
            session.send("Input.imeSetComposition", {"text": text, **selection})

    def commit_syllable(text):
        session.send("Input.insertText", {"text": text})

    with open_studio(page, "teach", "data"):
        with delay_requests(page, "add-class"):
            name_input.fill("a"), name_input.press("Enter")
            compose_syllable("ㅅ", "세", "셈")
        expect(names).to_have_text(["a"])  # rendered during the composition
        commit_syllable("세"), compose_syllable("모")
        enter = {"key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 229}
        session.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", **enter})
        commit_syllable("모"), page.keyboard.press("Enter")
        expect(names).to_have_text(["a", "세모"])
        expect(name_input).to_have_value("")

        compose_syllable("ㅂ", "벼", "별")
        # Safari does not focus a clicked button, so the composition outlives the click.
        page.get_by_role("button", name="Add class").dispatch_event("click")
        expect(names).to_have_text(["a", "별", "세모"])
        compose_syllable("ㅇ", "워", "원")
        click_button(page, "Add class")
        expect(names).to_have_text(["a", "별", "세모", "원"])
        expect(name_input).to_have_value("")
        rename_class(page, "원", "A")
        add_drawing(page)
        expect_toast(page, "Kept as an example of A")
    assert count_images_by_class() == {"%41": 1, "a": 0, "별": 0, "세모": 0}
