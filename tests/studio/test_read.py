"""The studio's Read page: its server, and the page in real Chromium."""

import io
import sys
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import openpyxl
import pytest
from PIL import Image
from playwright.sync_api import expect

from inkfit.imaging.decode import decode_image
from inkfit.ocr.document import Cell, Document
from testkit.drawings import create_paper
from testkit.files import encode_image, write_file
from testkit.studio import open_studio, run_server
from tests.studio.test_browser import HTML_INJECTION
from tests.studio.test_server import create_client, read_file_tree

PHOTO = encode_image(create_paper(300, 200))

TWO_PAGES = encode_image(
    create_paper(300, 200), "TIFF", save_all=True, append_images=[Image.new("L", (9, 9))]
)


def stub_read_page(image, path, page, _):
    """Stub OCR: a line above a table whose cells 2 and 3 are unsure. A tiny page raises."""
    if len(decode_image(image).pixels) < 10:
        raise ValueError("too small")

    def cell(text, x, y, unsure=False):
        crop = np.zeros((8, 8), np.uint8) if unsure else None
        return Cell(text, 0.5, unsure, (x, y, x + 90, y + 40), crop)

    rows = [
        [cell("007", 10, 60), cell("71", 100, 60, unsure=True)],
        [cell("?", 10, 100, unsure=True), cell("8.5", 100, 100)],
    ]
    return Document(path, page, "", [cell(HTML_INJECTION, 10, 10)], [rows])


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr("inkfit.api.read.read_page", stub_read_page)
    return create_client(None)


def post_request(client, route, json=None, **query):
    return client.post(f"/api/read/{route}", params=query, json=json)


def upload_file(client, name="marks.png", content=PHOTO):
    added = client.post("/api/read/add", params={"name": name}, content=content).json()
    for number in range(1, len(added["pages"]) + 1):
        post_request(client, "page", file=added["id"], page=number)
    return added["id"]


def list_uploads(client):
    return client.get("/api/read/files").json()["files"]


def download_spreadsheet(client, kind, **query):
    return client.get("/api/read/spreadsheet", params={"kind": kind, **query})


def test_nothing_is_written_before_the_first_upload(client):
    assert list_uploads(client) == []
    assert not list(Path().iterdir())
    upload_file(client, "../../marks.png")
    assert {path.parent.parent for path in read_file_tree()} == {Path("drawings/.inkfit/read")}
    assert client.get("/api/state").json()["classes"] == []


def test_corrections_survive_a_restart_and_apply_to_the_download(client):
    def list_unsure_cells(client):
        sheet = openpyxl.load_workbook(
            io.BytesIO(download_spreadsheet(client, "xlsx").content)
        ).active
        highlighted = [cell.coordinate for row in sheet for cell in row if cell.fill.fill_type]
        assert len(sheet._images) == len(highlighted)
        return highlighted

    address = {"file": upload_file(client), "page": 1}
    assert list_unsure_cells(client) == ["B1", "A2"]
    post_request(client, "correct", {"text": "71"}, cell=2, **address)
    post_request(client, "correct", {"text": "=1+1"}, cell=3, **address)
    post_request(client, "correct", {"text": ""}, cell=4, **address)

    restarted = create_client(None)
    assert list_unsure_cells(restarted) == []
    assert download_spreadsheet(restarted, "csv").text.split() == ["007,71", "'=1+1,"]
    post_request(restarted, "correct", {"text": None, "previous": "=1+1"}, cell=3, **address)
    assert list_unsure_cells(restarted) == ["A2"]


def test_a_page_is_read_only_once(client, monkeypatch):
    file = upload_file(client)
    monkeypatch.setattr("inkfit.api.read.read_page", None)
    assert (
        post_request(client, "page", file=file, page=1).json()["tables"][0][0][0]["text"] == "007"
    )


def test_bad_pages_are_named_and_the_others_are_read(client):
    upload_file(client, "notes.txt", b"hello"), upload_file(client, "scan.tiff", TWO_PAGES)
    notes, scan = list_uploads(client)
    assert "PNG" in notes["pages"][0]["error"]
    assert notes["pages"][0]["translations"].keys() == {"en", "ko"}
    assert "too small" in scan["pages"][1]["error"]
    assert download_spreadsheet(client, "csv").text.split() == ["007,71", "?,8.5"]


def test_files_of_one_name_stay_apart_and_removing_can_be_undone(client):
    first, second = upload_file(client), upload_file(client)
    assert "marks-2.png,007,71" in download_spreadsheet(client, "csv").text
    assert "marks" not in download_spreadsheet(client, "csv", file=second).text
    before = read_file_tree()
    post_request(client, "remove", file=first)
    assert [file["name"] for file in list_uploads(client)] == ["marks-2.png"]
    post_request(client, "undo")
    assert read_file_tree() == before


@pytest.mark.parametrize("has_crashed", [False, True])
def test_a_removed_upload_is_erased_at_shutdown_or_at_the_next_start(client, has_crashed):
    removed, kept = upload_file(client), upload_file(client)
    write_file(
        "drawings/.inkfit/read/20260101-000000-000000/original", PHOTO
    )  # an incomplete upload
    post_request(client, "remove", file=removed)
    if has_crashed:
        create_client(None)
    else:
        with client:
            pass
    assert [path.name for path in Path("drawings/.inkfit/read").iterdir()] == [kept]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")
def test_uploads_are_private_to_the_user(client):
    post_request(client, "correct", {"text": "1"}, file=upload_file(client), page=1, cell=2)
    directory = Path("drawings/.inkfit/read")
    assert not any(path.stat().st_mode & 0o077 for path in [directory, *directory.rglob("*")])
    directory.chmod(0o755)
    create_client(None)
    assert directory.stat().st_mode & 0o777 == 0o700


@pytest.fixture
def context(browser):
    """Its tabs share local storage. Failed requests are allowed, but script errors are not."""
    context, errors = browser.new_context(locale="en"), []
    context.on("weberror", lambda error: errors.append(error.error))
    yield context
    context.close()
    assert not errors


def open_read_tab(context, url):
    page = context.new_page()
    page.goto(f"{url}#read")
    expect(page.locator("#cell-text")).to_be_focused()
    return page


def confirm_cell(page, text):
    page.locator("#cell-text").fill(text)
    page.locator("#cell-text").press("Enter")


def download_csv(page):
    with page.expect_download() as download_info:
        page.get_by_role("button", name="Download .csv").click()
    return download_info.value.path().read_text("utf-8-sig").split()


def test_a_stale_tab_does_not_overwrite_a_correction(client, context):
    upload_file(client)
    with run_server() as url:
        first, second = open_read_tab(context, url), open_read_tab(context, url)
        confirm_cell(first, "17")
        assert download_csv(first)[0] == "007,17"
        confirm_cell(second, "71")
        expect(second.locator("#toast")).to_contain_text("another tab changed that cell to “17”")
        assert download_csv(second)[0] == "007,17"
        second.locator("#grid").get_by_text("17").click()
        confirm_cell(second, "77")
        assert download_csv(second)[0] == "007,77"
        first.evaluate("dispatchEvent(new Event('focus'))")
        expect(first.locator("#grid .checked")).to_have_text("77")


def test_typed_text_survives_a_reload_and_skip_discards_it(client, page):
    upload_file(client)
    text_input, unsure_count = page.locator("#cell-text"), page.locator("#cells-left")
    with open_studio(page, "read"):
        page.locator("#cell-skip").click()
        page.keyboard.type("4")
        page.reload()
        expect(text_input).to_have_value("4")
        page.keyboard.type("2")
        expect(text_input).to_have_value("42")
        page.locator("#cell-skip").click()
        for key in ("9", "Escape", "Tab", "Tab", "Tab", "Enter"):  # Skip, by keyboard
            page.keyboard.press(key)
        expect(text_input).to_have_value("?")
        page.reload()
        expect(text_input).to_have_value("71")
        expect(unsure_count).to_have_text("2 left to check")


@pytest.mark.parametrize("closes_tab", [False, True])
def test_corrections_made_while_the_server_is_down_are_saved_later(client, context, closes_tab):
    upload_file(client)
    with run_server() as old_url:
        page = open_read_tab(context, old_url)
    confirm_cell(page, "17"), confirm_cell(page, "5")
    expect(page.locator("#pending-corrections")).to_contain_text("not saved yet: 2")
    with run_server(port=urlsplit(old_url).port) as url:
        expect(page.locator("#pending-corrections")).to_contain_text("no valid token")
        if closes_tab:
            page.close()
        new_page = open_read_tab(context, url)
        open_read_tab(context, old_url)  # an expired token does not replace the valid one
        page = new_page if closes_tab else page
        expect(page.locator("#pending-corrections")).to_be_hidden()
        assert download_csv(page) == ["007,17", "5,8.5"]


def test_each_port_has_its_own_token(client, context):
    upload_file(client)
    with run_server() as first_url, run_server() as second_url:
        first, second = context.new_page(), open_read_tab(context, second_url)
        first.goto(first_url.partition("?")[0])
        expect(first.locator("#toast")).to_contain_text("no valid token")
        open_read_tab(context, first_url)
        expect(first.locator("#try-page")).to_be_visible()
        second.reload()
        assert download_csv(second) == ["007,71", "?,8.5"]
        assert "token" not in second.url
        assert context.cookies() == []


@pytest.mark.parametrize("is_checked_first", [False, True])
def test_only_this_file_is_the_file_that_was_just_checked(client, page, is_checked_first):
    upload_file(client, "first.png"), upload_file(client, "second.png")
    with open_studio(page, "read"):
        page.get_by_label("Only this file: first.png").set_checked(is_checked_first)
        confirm_cell(page, "1"), confirm_cell(page, "2")
        page.get_by_label("Only this file: first.png").check()
        expect(page.locator("#photo-title")).to_have_text("first.png")
        assert download_csv(page) == ["007,1", "2,8.5"]


def test_only_pages_of_uploads_are_accessible(client):
    file = upload_file(client)
    write_file("drawings/.inkfit/about.json", b'{"pages": 1}')
    for address in [{"file": "..", "page": 1}, {"file": "1", "page": 1}, {"file": file, "page": 2}]:
        assert client.get("/api/read/image", params=address).status_code == 404
        assert post_request(client, "correct", {"text": "1"}, cell=0, **address).status_code == 404


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_a_box_stays_on_its_writing_in_the_shrunk_and_upright_image(client, monkeypatch, turn):
    photo = np.full((1000, 4000), 255, np.uint8)
    photo[100:300, 400:1000] = 0
    document = Document("", 1, "", [Cell("1", 1, False, (400, 100, 1000, 300))], [], turn)
    monkeypatch.setattr("inkfit.api.read.read_page", lambda *_: document)
    address = {"file": upload_file(client, content=encode_image(photo)), "page": 1}
    actual = Image.open(io.BytesIO(client.get("/api/read/image", params=address).content))
    expected = Image.fromarray(photo[::2, ::2]).rotate(-turn, expand=True)
    page = list_uploads(client)[0]["pages"][0]
    assert tuple(page["size"]) == actual.size == expected.size
    for image in (actual, expected):
        assert list(image.point(lambda grey: grey < 128).getbbox()) == page["lines"][0]["box"]


def test_checking_by_keyboard_in_a_browser(client, page):
    upload_file(client, HTML_INJECTION), upload_file(client, "둘째.png")
    unchecked_count, text_input, keys = (
        page.locator("#cells-left"),
        page.locator("#cell-text"),
        page.keyboard,
    )
    cells = page.locator("#grid button")
    with open_studio(page, "read"):
        expect(unchecked_count).to_have_text("4 left to check")
        expect(text_input).to_be_focused()
        keys.down("Enter"), keys.down("Enter"), keys.up("Enter")  # held, it confirms only one
        expect(unchecked_count).to_have_text("3 left to check")

        method = page.context.new_cdp_session(page)
        method.send(
            "Input.imeSetComposition", {"text": "기", "selectionStart": 1, "selectionEnd": 1}
        )
        text_input.dispatch_event("keydown", {"key": "ArrowUp", "isComposing": True})
        keys.insert_text("김")
        keys.press("Enter")
        expect(page.locator("#photo-title")).to_have_text("둘째.png")

        keys.press("Shift+Enter"), keys.press("ArrowRight"), keys.type("9"), keys.press("ArrowUp")
        keys.type("0"), keys.press("Escape")
        expect(text_input).to_have_value("71")
        page.get_by_label("Only this file").check()
        with page.expect_download() as saved:
            page.get_by_role("button", name="Download .csv").click()
        assert saved.value.path().read_text("utf-8-sig").split() == ["007,71", "김,9"]

        text_input.fill("17")  # typing is kept by a click elsewhere, which still works
        page.locator("#read-list").get_by_text("Page 1").last.click()
        expect(page.locator("#photo-title")).to_have_text("둘째.png")

        page.set_viewport_size({"width": 340, "height": 700})
        page.reload()
        expect(unchecked_count).to_have_text("2 left to check")
        page.get_by_role("button", name="Remove 둘째.png").click()
        expect(cells).to_have_text([HTML_INJECTION, "007", "17", "김", "9"])
        expect(unchecked_count).to_have_text("Nothing left to check")
        page.locator("#toast").get_by_text("Undo").click()
        expect(unchecked_count).to_have_text("2 left to check")

        page.get_by_role("button", name="한국어").click()
        page.set_input_files("#read-files", write_file("notes.png", b"hello"))
        expect(page.locator("#read-failures")).to_contain_text("notes.png: 읽지 못했습니다")
        expect(page.locator("#read-failures")).to_contain_text("이미지 파일이 아닙니다")
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
