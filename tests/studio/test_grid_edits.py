"""Repairing a grid on the Read page: its server, and the page in real Chromium."""

import csv
import io

import numpy as np
import openpyxl
import pytest
from PIL import Image
from playwright.sync_api import expect

from inkfit.i18n import Message
from inkfit.ocr.document import Cell, Document, PageWarning
from testkit.files import encode_image, write_file
from testkit.studio import PHONE, open_studio
from tests.studio.test_read import (
    download_csv,
    download_spreadsheet,
    list_uploads,
    post_request,
    upload_file,
)
from tests.studio.test_server import create_client

# A cell's id is its index, after the line's 0. A text that ends with ? is unsure.
TEXTS = [["6", "1", "42 43"], ["7", "2?", ""], ["8 9", "Kim", "55"]]
ORIGINAL = "6,1,42 43|7,2,|8 9,Kim,55"
WARNING = Message(
    "studio.edited_width_differs", found=3, expected=4
)  # any message with a parameter

PHOTO = np.full((300, 400), 255, np.uint8)
PHOTO[100:140, 110:210] = 0  # only the unsure cell is black


def create_document(texts, warnings=()):
    def create_cell(text, row, column):
        left, top = 10 + 100 * column, 60 + 40 * row
        return Cell(text.rstrip("?"), 0.5, text.endswith("?"), (left, top, left + 100, top + 40))

    table = [[create_cell(text, y, x) for x, text in enumerate(row)] for y, row in enumerate(texts)]
    return Document("", 1, "", [create_cell("Class 3", -1, 0)], [table], 0, list(warnings))


@pytest.fixture
def client(monkeypatch):
    document = create_document(TEXTS, [PageWarning(WARNING, (20, 200, 120, 240))])
    monkeypatch.setattr("inkfit.api.read.read_page", lambda *_: document)
    return create_client(None)


@pytest.fixture
def address(client):
    return {"file": upload_file(client, content=encode_image(PHOTO)), "page": 1}


def read_csv(client):
    text = download_spreadsheet(client, "csv").content.decode("utf-8-sig")
    return "|".join(map(",".join, csv.reader(io.StringIO(text))))


def load_workbook(client):
    return openpyxl.load_workbook(io.BytesIO(download_spreadsheet(client, "xlsx").content))


@pytest.mark.parametrize(
    ("action", "cell", "expected_csv", "expected_unsure"),
    [
        ("insert_row_before", 4, "6,1,42 43|,,|7,2,|8 9,Kim,55", "B3"),
        ("insert_row_after", 7, "6,1,42 43|7,2,|8 9,Kim,55|,,", "B2"),
        ("insert_column_before", 1, ",6,1,42 43|,7,2,|,8 9,Kim,55", "C2"),
        ("insert_column_after", 1, "6,,1,42 43|7,,2,|8 9,,Kim,55", "C2"),
        ("delete_row", 1, "7,2,|8 9,Kim,55", "B1"),
        ("delete_column", 5, "6,42 43|7,|8 9,55", ""),
        ("split_row", 1, "6,1,42|,,43|7,2,|8 9,Kim,55", "A1 B1 A2 B2 B3"),
        ("split_column", 3, "6,1,42,43|7,2,,|8 9,Kim,55,", "B2 C3 D3"),
        ("join_row", 1, "6 7,1 2,42 43|8 9,Kim,55", "B1"),
        ("join_column", 1, "61,42 43|72,|8 9 Kim,55", "A2"),
        ("omit", 1, "Class 3", ""),
    ],
)
def test_an_edit_reaches_both_downloads_and_can_be_undone(
    client, address, action, cell, expected_csv, expected_unsure
):
    post_request(client, "edit", action=action, cell=cell, **address).raise_for_status()
    assert read_csv(create_client(None)) == expected_csv  # after a restart
    sheet = load_workbook(client)["Tables"]
    unsure_cells = [cell for row in sheet for cell in row if cell.fill.fill_type]
    assert [cell.coordinate for cell in unsure_cells] == expected_unsure.split()
    for cell, image in zip(unsure_cells, sheet._images, strict=True):
        assert (image.anchor._from.row + 1, image.anchor._from.col + 1) == (cell.row, cell.column)
        is_black_cell = str(cell.value).endswith("2")
        assert (np.mean(np.asarray(Image.open(image.ref))) < 200) == is_black_cell
    assert post_request(client, "undo").json()["can_undo"] is False
    assert read_csv(client) == ORIGINAL


def test_corrections_follow_their_cells_and_are_undone_in_order(client, address):
    post_request(client, "correct", {"text": "3"}, cell=5, **address)
    joined = post_request(client, "edit", action="join_column", cell=4, **address).json()
    post_request(client, "correct", {"text": "70"}, **joined["edit"]["address"])
    post_request(client, "edit", action="delete_row", cell=3, **address)
    post_request(client, "remove")
    history = []
    for _ in range(6):
        edit = post_request(client, "undo").json()["edit"]
        history.append((edit and edit["action"], read_csv(client).removesuffix("|8 9 Kim,55")))
    assert history == [
        ("remove_all", "70,"),
        ("delete_row", "61,42 43|70,"),
        ("correct", "61,42 43|73,"),
        ("join_column", "6,1,42 43|7,3,|8 9,Kim,55"),
        ("correct", ORIGINAL),
        (None, ORIGINAL),
    ]


def test_an_edit_that_does_not_apply_is_refused(client, address):
    for action, cell in ("join_row", 7), ("join_column", 3), ("delete_row", 0):
        assert post_request(client, "edit", action=action, cell=cell, **address).status_code == 400
    assert read_csv(client) == ORIGINAL
    for cell in 1, 4, 7:
        post_request(client, "edit", action="delete_row", cell=cell, **address)
    assert list_uploads(client)[0]["pages"][0]["tables"] == []
    assert post_request(client, "correct", {"text": "1"}, cell=1, **address).status_code == 404
    assert post_request(client, "edit", action="omit", cell=1, **address).status_code == 404
    post_request(client, "edit", action="omit", cell=0, **address)
    assert read_csv(client) == ""


def click_tool(page, group, name):
    page.get_by_role("group", name=group).get_by_role("button", name=name).click()
    expect(page.locator("#cell-text")).to_be_focused()
    expect(page.locator("#cell-text")).to_be_editable()


def expect_grid(page, texts):
    cells = page.locator("#grid table:not(.line) button")
    expect(cells).to_have_text(texts.replace("|", ",").split(","))


def test_repairing_a_grid_and_undoing_it_in_a_browser(client, address, page):
    steps = [
        ("Row", "Insert above", "6,1,42 43|,,|7,2,|8 9,Kim,55"),
        ("Row", "Delete", ORIGINAL),
        ("Column", "Insert right", "6,1,,42 43|7,2,,|8 9,Kim,,55"),
        ("Column", "Join next", "6,1,42 43|7,2,|8 9,Kim,55"),
        ("Column", "Split", "6,1,42,43|7,2,,|8 9,Kim,55,"),
        ("Row", "Join next", "6,1,42,43|7 8 9,2 Kim,55,"),
        ("Row", "Split", "6,1,42,43|7,2,55,|8 9,Kim,,"),
        ("Column", "Delete", "6,1,43|7,2,|8 9,Kim,"),
        ("Column", "Insert left", "6,1,,43|7,2,,|8 9,Kim,,"),
        ("Row", "Insert below", "6,1,,43|7,2,,|,,,|8 9,Kim,,"),
    ]
    with open_studio(page, "read"):
        for group, name, expected in steps:
            click_tool(page, group, name)
            expect_grid(page, expected)
            assert read_csv(client) == expected
        page.keyboard.type("5")
        page.get_by_role("button", name="Leave out table").click()
        expect(page.locator("#cells-left")).to_have_text("Nothing left to check")
        assert read_csv(client) == "Class 3"
        page.get_by_role("button", name="Include table").click()
        page.locator("#grid").get_by_text("Class 3").click()
        page.get_by_role("button", name="Leave out line").click()
        expect(page.locator("#grid .omitted")).to_have_text("Class 3")
        assert "Lines" not in load_workbook(client)
        assert read_csv(client) == "6,1,,43|7,2,,|,,5,|8 9,Kim,,"

        page.get_by_role("button", name="Remove all").click()
        expect(page.locator("#read-undo")).to_be_focused()
        assert list_uploads(client) == []
        page.reload()
        page.locator("#read-undo").click()
        expect(page.locator("#toast")).to_have_text("Undone: Removed all files.")
        for _ in range(len(steps) + 4):
            page.keyboard.press("Control+z")
        expect(page.locator("#read-undo")).to_be_disabled()
        expect_grid(page, ORIGINAL)
        assert "Lines" in load_workbook(client)


def test_pages_of_one_form_are_aligned_until_their_grid_is_edited(client, page, monkeypatch):
    documents = [
        create_document([["Number", "Quiz", "Test"], ["1", "7", "88"], ["2", "9", "71"]]),
        create_document([["Number", "Test"], ["3", "64"], ["4", "52"]]),
    ]
    monkeypatch.setattr("inkfit.api.read.read_page", lambda *_: documents.pop(0))
    upload_file(client)
    with open_studio(page, "read"):
        page.set_input_files("#read-files", write_file("second.png", PHOTO))
        expect_grid(page, "Number,,Test|3,,64|4,,52")
        assert read_csv(client).endswith("|second.png,3,,64|second.png,4,,52")
        page.locator("#grid button").nth(-2).click()
        page.keyboard.type("5")
        assert download_csv(page)[-1] == "second.png,4,5,52"
        assert "Warnings" not in load_workbook(client)
        click_tool(page, "Column", "Delete")
        expect(page.locator("#page-warnings")).to_contain_text("has 2 columns")
        assert read_csv(client).endswith("|second.png,4,52,")
        assert "Warnings" in load_workbook(client)


def test_tab_composition_paste_and_warnings_in_korean_on_a_phone(client, address, page):
    text_input, keys = page.locator("#cell-text"), page.keyboard
    session = page.context.new_cdp_session(page)

    def compose_text(text):
        selection = {"selectionStart": 1, "selectionEnd": 1}
        session.send("Input.imeSetComposition", {"text": text, **selection})

    def paste_image(text):
        script = """([text, bytes]) => {
          const clipboardData = new DataTransfer();
          clipboardData.items.add(new File([new Uint8Array(bytes)], "image.png"));
          if (text) clipboardData.setData("text/plain", text);
          dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
        }"""
        page.evaluate(script, [text, list(encode_image(PHOTO))])

    page.set_viewport_size(PHONE)
    with open_studio(page, "read"):
        expect(page.locator("#page-warnings")).to_have_text(WARNING.render("en"))
        page.get_by_role("button", name="한국어").click()
        expect(page.locator("#page-warnings")).to_have_text(WARNING.render("ko"))
        bounds = page.locator("#warning-boxes rect").evaluate("rect => rect.outerHTML")
        assert 'x="19" y="199" width="102" height="42"' in bounds
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

        page.locator("#grid .unsure").click()
        keys.type("3"), keys.press("Tab"), keys.type("4"), keys.press("Tab")
        expect(text_input).to_have_value("8 9")
        compose_text("김")
        keys.press("Shift+Tab")
        expect(page.locator("#cell-place")).to_have_text("2행 3열")
        compose_text("이")
        keys.press("Tab")
        expect(page.locator("#cell-place")).to_have_text("3행 1열")
        compose_text("박")
        click_tool(page, "행", "아래에 삽입")
        expect_grid(page, "6,1,42 43|7,3,이|박,Kim,55|,,")
        expect(text_input).to_have_value("")

        keys.press("Escape")
        for _ in range(6):  # Confirm, Back, Insert above, Insert below, Delete, Split
            keys.press("Tab")
        keys.press("Shift+Tab"), keys.press("Enter")
        expect(page.locator("#toast")).to_contain_text("행을 삭제했습니다.")
        assert read_csv(client) == "6,1,42 43|7,3,이|박,Kim,55"

        paste_image("88\r\n"), paste_image("")  # a spreadsheet's cell, then a screenshot
        expect(page.locator("#photo-title")).to_have_text("image.png")
        expect(page.locator("#read-busy")).to_be_hidden()
        assert [file["name"] for file in list_uploads(client)] == ["marks.png", "image.png"]
