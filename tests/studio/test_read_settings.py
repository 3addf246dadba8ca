"""The Read page's column kinds, roster and notes: its server, and the page in real Chromium."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from inkfit.i18n import Message
from inkfit.ocr.columns import ColumnSpec
from inkfit.ocr.document import PageWarning
from inkfit.studio.models import DIGITS_PATH
from testkit.files import encode_image, write_file
from testkit.studio import PHONE, SHAPES_RUN, open_studio
from tests.studio.test_grid_edits import (
    PHOTO,
    WARNING,
    create_document,
    expect_grid,
    load_workbook,
    read_csv,
)
from tests.studio.test_read import list_uploads, post_request, upload_file
from tests.studio.test_server import create_client

# A cell's id is its index, after the line's 0. Cell 5 is empty and unsure, and black in PHOTO.
TEXTS = [["Name", "Quiz", "Here"], ["김민준", "?", "0"], ["이서연", "27", "1?"]]
SYMBOLS = {"0": "O", "1?": "/"}


@pytest.fixture
def read_options(monkeypatch):
    """The options of each reading. With a kind for the third column, its digits are symbols."""
    calls = []

    def stub_read_page(image, path, page, options):
        calls.append(options)
        symbols = SYMBOLS if 2 in options.columns else {}
        texts = [[symbols.get(text, text) for text in row] for row in TEXTS]
        return create_document(texts, [PageWarning(WARNING, (20, 200, 120, 240))])

    monkeypatch.setattr("inkfit.api.read.read_page", stub_read_page)
    return calls


@pytest.fixture
def client(read_options):
    return create_client(None)


@pytest.fixture
def address(client):
    return {"file": upload_file(client, content=encode_image(PHOTO)), "page": 1}


def post_settings(client, columns, roster=""):
    return post_request(client, "settings", {"columns": columns, "roster": roster})


def test_reading_again_keeps_corrections_and_grid_edits(client, address, read_options):
    post_request(client, "correct", {"text": "72"}, cell=8, **address)
    post_request(client, "edit", action="delete_row", cell=1, **address)
    post_request(client, "edit", action="insert_column_before", cell=4, **address)
    columns = {1: {"kind": "range", "minimum": 0, "maximum": 1.125}, 2: {"kind": "symbols"}}
    assert post_settings(client, columns).json()["files"][0]["pages"][0]["is_stale"]
    restarted = create_client(None)
    for _ in range(2):
        assert not post_request(restarted, "page", **address).json()["is_stale"]
    assert [options.columns for options in read_options] == [
        {},
        {1: ColumnSpec("numbers", (0, 1.125)), 2: ColumnSpec("symbols")},
    ]
    assert read_csv(client) == ",김민준,,O|,이서연,72,/"
    post_request(client, "undo")
    post_request(client, "page", **address)
    assert read_csv(client) == ",김민준,,0|,이서연,72,1"


def test_an_edited_page_keeps_its_reading_if_the_layout_changes(client, address, monkeypatch):
    post_request(client, "correct", {"text": "72"}, cell=8, **address)
    unedited = upload_file(client)
    post_settings(client, {2: {"kind": "symbols"}})
    document = replace(create_document(TEXTS[1:]), lines=[])
    monkeypatch.setattr("inkfit.api.read.read_page", lambda *_: document)
    assert post_request(client, "page", **address).json()["code"] == "studio.layout_changed"
    assert "|marks.png,이서연,72,1|" in read_csv(client)
    assert post_request(client, "page", file=unedited, page=1).json()["lines"] == []


def test_a_column_keeps_the_model_that_the_server_chose(read_options):
    client = create_client(SHAPES_RUN)
    address = {"file": upload_file(client), "page": 1}
    shapes_path = Path(client.get("/api/state").json()["model"]["path"])
    post_settings(client, {2: {"kind": "model", "model_path": str(DIGITS_PATH)}})
    client.post("/api/activate-model", params={"path": str(DIGITS_PATH)}).raise_for_status()
    post_settings(client, {1: {"kind": "model"}, 2: {"kind": "saved_model"}})
    post_request(client, "page", **address)
    model_paths = {index: spec.model.path for index, spec in read_options[-1].columns.items()}
    assert model_paths == {1: DIGITS_PATH, 2: shapes_path}


@pytest.mark.parametrize(
    ("column", "expected_status"),
    [
        ({"kind": str(SHAPES_RUN)}, 422),
        ({"kind": "saved_model"}, 400),
        ({"kind": "range", "minimum": 30, "maximum": 0}, 400),
        ({"kind": "range", "minimum": 30}, 400),
    ],
)
def test_invalid_settings_are_refused(client, address, column, expected_status):
    assert post_settings(client, {1: column}).status_code == expected_status
    assert not list_uploads(client)[0]["pages"][0]["is_stale"]


@pytest.mark.parametrize("is_remove_all", [False, True])
def test_the_roster_is_erased_with_the_last_file(client, address, is_remove_all):
    post_settings(client, {}, "김민준\n박지호")
    post_request(client, "remove", **({} if is_remove_all else {"file": address["file"]}))
    assert Path("drawings/.inkfit/read/settings.json").read_text() == "{}"
    assert post_request(client, "undo").json()["settings"]["roster"] == ["김민준", "박지호"]


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("Kim Minsu\n\nLee Ann\n", ["Kim Minsu", "Lee Ann"]),
        ("Kim Minsu", ["Kim Minsu"]),
        ("Kim, Minsu\nLee Ann", ["Kim, Minsu", "Lee Ann"]),
        ("번호\t이름\n1\t김민준\n2\t이서연", ["김민준", "이서연"]),
        ("김민준, 이서연", ["김민준", "이서연"]),
    ],
)
def test_pasted_names_are_parsed(client, address, text, expected_names):
    assert post_settings(client, {}, text).json()["settings"]["roster"] == expected_names


def test_a_near_match_takes_a_name_that_no_earlier_page_has(client, address, monkeypatch):
    post_settings(client, {}, "김민준\n김민중\n이서연\n박지호\n최유나")
    post_request(client, "page", **address)
    document = create_document([TEXTS[0], ["김민주?", "9", "0"], ["박지호?", "8", "1"]])
    monkeypatch.setattr("inkfit.api.read.read_page", lambda *_: document)
    upload_file(client)
    _, *rows = list_uploads(client)[1]["pages"][0]["tables"][0]
    assert [(row[0]["text"], row[0]["unsure"]) for row in rows] == [
        ("김민중", True),
        ("박지호", False),
    ]
    assert list(load_workbook(client)["Missing"].values) == [("최유나",)]


def test_csv_notes_follow_the_edits(client, address):
    def list_notes():
        return [note["translations"]["en"] for note in client.get("/api/read/csv-notes").json()]

    unsure_note, line_note, warning_note = list_notes()
    assert "B2, C3" in unsure_note
    assert "“Class 3”" in line_note
    assert len(load_workbook(client)["Tables"]._images) == 2  # the empty cell's too
    post_request(client, "edit", action="omit", cell=0, **address)
    post_request(client, "edit", action="delete_column", cell=5, **address)
    post_request(client, "correct", {"text": "1"}, cell=9, **address)
    assert list_notes() == [warning_note]


def test_settings_and_notes_by_keyboard_in_korean_on_a_phone(client, address, page, read_options):
    keys, missing_names = page.keyboard, page.locator("#roster-missing")
    page.set_viewport_size(PHONE)
    with open_studio(page, "read"):
        page.get_by_role("button", name="한국어").click()
        error_rate = Message("studio.ui.unflagged_error_rate").render("ko")
        expect(page.get_by_text(error_rate)).to_be_visible()
        expect(page.locator("#empty-cell-hint")).to_be_visible()
        screenshot = page.locator("#grid").get_by_label("불확실한 칸").screenshot()
        pixels = np.asarray(Image.open(io.BytesIO(screenshot)).convert("L"))
        assert pixels[len(pixels) // 2, pixels.shape[1] // 2] < 50

        page.locator("#read-settings summary").press("Enter")
        for key in ("Tab", "Tab", "ArrowDown", "ArrowDown", "Tab", "0", "Tab", "3", "0", "Tab"):
            keys.press(key)
        for _ in range(5):
            keys.press("ArrowDown")
        roster_file = write_file("names.csv", "김민준\n박지호\n이서연\n".encode("cp949"))
        page.set_input_files("#roster-file", roster_file)
        expect(page.locator("#roster-names")).to_have_value("김민준\n박지호\n이서연")
        keys.press("Tab"), keys.press("Control+End"), keys.insert_text("\n<b>최유나</b>")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        assert len(read_options) == 1
        keys.press("Tab"), keys.press("Tab"), keys.press("Enter")
        expect_grid(page, "Name,Quiz,Here|김민준,,O|이서연,27,/")
        assert read_options[-1].columns == {
            1: ColumnSpec("numbers", (0, 30)),
            2: ColumnSpec("symbols"),
        }
        assert list(read_options[-1].roster) == ["김민준", "박지호", "이서연", "<b>최유나</b>"]
        expect(missing_names).to_contain_text(": 박지호, <b>최유나</b>")

        page.locator("#grid").get_by_text("이서연").click()
        keys.insert_text("박지호"), keys.press("Enter")
        expect(missing_names).to_contain_text(": 이서연, <b>최유나</b>")
        with page.expect_download():
            page.locator("#get-csv").click()
        expect(page.locator("#csv-notes li")).to_contain_text(["B2", "Class 3", "경고"])

        keys.press("Control+z"), keys.press("Control+z")
        expect_grid(page, "Name,Quiz,Here|김민준,,0|이서연,27,1")
        expect(missing_names).to_be_hidden()


def test_a_page_that_cannot_be_read_again_is_named_once(client, address, browser, monkeypatch):
    calls = []
    monkeypatch.setattr("inkfit.api.read.read_page", lambda *_: calls.append(1) or 1 / 0)
    post_settings(client, {2: {"kind": "symbols"}})
    # The `page` fixture allows no failed request.
    with browser.new_page(locale="en") as page, open_studio(page, "read"):
        expect(page.locator("#read-failures")).to_contain_text("keeps its earlier reading")
        with page.expect_response("**/api/read/files*"):
            page.evaluate("dispatchEvent(new Event('focus'))")
        with page.expect_download():
            page.locator("#get-csv").click()
        expect_grid(page, "Name,Quiz,Here|김민준,,0|이서연,27,1")
    assert len(calls) == 1
