"""`inkfit export --to web`, and its page in real Chromium."""

import base64
import json
import shutil
import sys
import threading
from pathlib import Path
from typing import override

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

import inkfit
from inkfit.exporters.web import CDN
from inkfit.imaging.decode import decode_image
from testkit.browser import (
    QuietHandler,
    classify_file_in_page,
    launch_with_camera,
    read_shown_label,
    serve_directory,
)
from testkit.commands import invoke_cli
from testkit.drawings import create_paper, draw_strokes, draw_symbol, simulate_photo
from testkit.files import ROOT, encode_image, write_file
from testkit.studio import draw_on_pad
from tests.conftest import CHROMIUM_ARGUMENTS
from tests.studio.test_browser import HTML_INJECTION


@pytest.fixture
def open_export(page, npm_package):
    """Returns a function that exports a model to a subdirectory, with a runtime, and opens it."""
    with serve_directory(Path.cwd()) as url:

        def open_export(model, **options):
            inkfit.export(model, to="web", out="my/site", onnxruntime_web=npm_package, **options)
            page.goto(f"{url}my/site/")
            assert read_shown_label(page) is None

        yield open_export
        page.close()  # before the server, or a late request would find it gone


def measure_input_difference(page, model, content):
    """The mean absolute difference, in grey levels, between the page's and `predict`'s input."""
    expected = model.predict(content)
    assert classify_file_in_page(page, content) == expected.label
    seen = decode_image(
        base64.b64decode(page.locator("#seen").get_attribute("src").partition(",")[2])
    )
    return np.abs(seen.pixels.astype(int) - expected.seen).mean()


def test_the_page_gives_the_labels_that_predict_gives(page, open_export, mnist):
    open_export("digits")
    model, random, labels = inkfit.load("digits"), np.random.default_rng(0), []
    for index, digit in enumerate(mnist.test.array[:100]):
        side = 1300 if index % 25 == 0 else int(random.integers(24, 400))
        ink = cv2.resize(digit, (side, int(side * random.uniform(0.8, 1.3))))
        image = ink if index % 3 == 1 else simulate_photo(np.dstack([255 - ink] * 3), 0.2)
        content = encode_image(image, "PNG" if index % 2 else "JPEG")
        labels.append((classify_file_in_page(page, content), model.predict(content).label))
    assert sum(actual == expected for actual, expected in labels) >= 99
    assert {actual for actual, _ in labels} >= set(model.classes)


def test_images_are_decoded_as_inkfit_decodes_them(page, open_export):
    open_export("digits")
    seven, exif = draw_symbol("7", side=200, pen=8), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    alpha = 255 - seven[..., :1]
    files = {
        "sideways": encode_image(np.rot90(seven), "JPEG", exif=exif),
        "black on transparent": encode_image(np.dstack([seven * 0, alpha])),
        "white on transparent": encode_image(np.dstack([seven * 0 + 255, alpha])),
        "huge": encode_image(
            draw_strokes(create_paper(4000, 3000), "7", 1500, 900, 1200, 8), "JPEG"
        ),
    }
    model = inkfit.load("digits")
    for name, content in files.items():
        assert measure_input_difference(page, model, content) < 3, name
        assert read_shown_label(page) == "7", name
    assert page.locator("#try-image").evaluate("(image) => image.naturalWidth") == 1000
    for orientation in range(1, 9):
        exif[ExifTags.Base.Orientation] = orientation
        content = encode_image(seven[20:], "WEBP", exif=exif, lossless=True)
        assert measure_input_difference(page, model, content) < 1, orientation


def test_several_symbols_and_a_lone_dot_are_flagged(page, open_export):
    open_export("digits")
    model = inkfit.load("digits")
    twelve = [[(70, 80), (70, 240)], [(140, 110), (190, 80), (240, 120), (140, 240), (250, 240)]]
    minus_seven = [[(40, 160), (110, 160)], [(150, 80), (270, 80), (190, 240)]]
    broken_five = [
        [(120, 80), (110, 150), (200, 160), (200, 220), (110, 240)],
        [(145, 75), (220, 70)],
    ]
    for strokes, is_several in (twelve, True), (minus_seven, True), (broken_five, False):
        lines = [np.array(stroke) for stroke in strokes]
        content = encode_image(cv2.polylines(create_paper(320, 320), lines, False, (0, 0, 0), 12))
        assert (model.predict(content).note is not None) == is_several
        classify_file_in_page(page, content)
        assert ("several symbols" in page.locator("#sureness").text_content()) == is_several
        assert ("unsure" in page.locator("#answer").get_attribute("class")) == is_several
    page.locator("#try-clear").click()
    page.locator("#try-pad").click()
    assert read_shown_label(page) is None
    expect(page.locator("#sureness")).to_contain_text("only a dot")


@pytest.mark.parametrize(
    "settings",
    [{"preparation": "photo", "colour": True}, {"keep_position": True}],
    ids=["photo", "ink with traits"],
)
def test_the_page_shows_what_other_kinds_of_model_see(page, open_export, shapes, settings):
    model = inkfit.train(shapes, epoch_size=64, holdout=0, **settings)
    open_export(model)
    assert (
        measure_input_difference(page, model, encode_image(draw_symbol("cross", ink=(200, 0, 0))))
        < 1
    )
    if "colour" in settings:  # this browser has no camera
        expect(page.locator("#placeholder")).to_contain_text("No camera was found")


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_of_an_earlier_format_exports(page, open_export, version):
    model = inkfit.load(ROOT / f"tests/fixtures/format-{version}")
    open_export(model)
    assert measure_input_difference(page, model, encode_image(draw_symbol("cross"))) < 1


def test_drawing_on_a_phone_in_both_languages(page, open_export):
    page.set_viewport_size({"width": 390, "height": 664})
    open_export("digits")
    pad_bounds = page.locator("#try-pad").bounding_box()
    draw_on_pad(page, "#try-pad", "3")
    assert read_shown_label(page) == "3"
    assert page.locator("#try-pad").bounding_box() == pad_bounds
    for part in ("#answer", "#sureness", "#seen", "#try-pad", "#try-clear"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    page.get_by_role("button", name="한국어").click()
    expect(page.locator("#sureness")).to_contain_text("확신도")
    assert page.evaluate("document.fonts.load('9px Hangul', '확').then((all) => all.length)") == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.get_by_role("button", name="지우기").click()
    assert read_shown_label(page) is None


def test_blank_unreadable_dropped_and_pasted_files(page, open_export):
    open_export("digits")
    assert classify_file_in_page(page, encode_image(create_paper(90, 60))) is None
    expect(page.locator("#sureness")).to_contain_text("blank")
    assert classify_file_in_page(page, b"not an image") is None
    expect(page.locator("#sureness")).to_contain_text("cannot read that file")
    send = """([kind, bytes]) => {
      const data = new DataTransfer();
      data.items.add(new File([new Uint8Array(bytes)], "image.png"));
      dispatchEvent(kind === "drop"
        ? new DragEvent(kind, { dataTransfer: data })
        : new ClipboardEvent(kind, { clipboardData: data }));
    }"""
    for kind, name in ("drop", "7"), ("paste", "3"):
        page.evaluate(send, [kind, list(encode_image(draw_symbol(name)))])
        assert read_shown_label(page) == name


def test_class_names_and_the_title_stay_text_and_are_shown_whole(page, open_export, shapes):
    names = ["동그라미", HTML_INJECTION, '</script>"']
    title = f"도형 </title>{HTML_INJECTION} (page.js)"
    dataset = inkfit.load_data(shapes, classes=names)
    open_export(inkfit.train(dataset, "quick", epoch_size=1280, holdout=0), title=title)
    assert page.title() == page.locator("h1").text_content().strip() == title
    expect(page.locator("#description")).to_contain_text(
        f"symbol, from 3 classes: {', '.join(names)}"
    )
    for name, shape in zip(names, ("circle", "cross", "triangle"), strict=True):
        assert classify_file_in_page(page, encode_image(draw_symbol(shape, 99))) == name
    assert page.locator(".bar > :first-child").all_text_contents() == names
    render_bars = """async (names) => {
      const urls = performance.getEntriesByType("resource").map(({ name }) => name);
      const { renderPrediction } = await import(urls.find((url) => url.includes("prediction.js")));
      renderPrediction(null, names, () => document.createElement("div"));
      return [...document.querySelectorAll(".bar > :first-child")].map((node) =>
        [node.scrollWidth <= node.clientWidth, node.clientHeight < 30]);
    }"""
    assert page.evaluate(render_bars, ["동그라미"]) == [[True, True]]  # whole, on one line
    assert page.evaluate(render_bars, ["동그라미" * 4]) == [[True, False]]


@pytest.mark.parametrize("altered", [None, ".mjs", ".wasm"])
def test_the_runtime_comes_from_the_cdn_and_only_unaltered(browser, npm_package, altered):
    def serve_from_package(route):
        name = route.request.url.removeprefix(CDN)
        body = (npm_package / "dist" / name).read_bytes()
        if altered and name.endswith(altered):  # with changes that would still run
            body += b"\n" if altered == ".mjs" else b"\0\2\1x"
        route.fulfill(body=body, headers={"Access-Control-Allow-Origin": "*"})

    site = inkfit.export("digits", out="site")
    assert not list(site.glob("ort*"))
    for request in json.loads((site / "settings.json").read_bytes())["files"].values():
        if request["url"].startswith(CDN):
            path = npm_package / "dist" / request["url"].removeprefix(CDN)
            assert request["size"] == path.stat().st_size
    with serve_directory(site) as url, browser.new_page(locale="en") as page:
        page.route(
            lambda target: target.startswith("http") and url not in target, serve_from_package
        )
        page.goto(url)
        read_shown_label(page)
        if altered:
            expect(page.locator("#sureness")).to_contain_text("could not be loaded")
        else:
            assert classify_file_in_page(page, encode_image(draw_symbol("7"))) == "7"


def test_opened_as_a_file_the_page_says_how_to_serve_it(page):
    page.goto((inkfit.export("digits", out="site") / "index.html").resolve().as_uri())
    expect(page.get_by_text("python -m http.server")).to_be_visible()
    expect(page.locator("#try-pad")).to_be_hidden()


def test_no_path_of_this_machine_is_published(small_mnist, npm_package, tmp_path):
    first = inkfit.train(small_mnist, "softmax", epochs=1, out=tmp_path / "first")
    model = inkfit.train(small_mnist, "softmax", epochs=1, weights=str(first.path.parent))
    site = inkfit.export(model.path.resolve(), out=tmp_path / "site", onnxruntime_web=npm_package)
    for published in site.iterdir():
        for private in (tmp_path.name, str(ROOT), sys.prefix + "/lib"):
            assert private.encode() not in published.read_bytes(), published


def test_a_directory_is_written_into_only_with_overwrite():
    user_file, page = write_file("site/CNAME", b"mine"), write_file("site/index.html", b"old")
    command = ("export", "digits", "--to", "web", "--out", "site")
    assert "--overwrite" in invoke_cli(*command, status=1).stderr
    assert page.read_bytes() == b"old"
    assert invoke_cli(*command, "--overwrite", "--title", "A & B").stdout == "site\n"
    assert b"<title>A &amp; B</title>" in page.read_bytes()
    assert user_file.read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("digits", {"to": "wbe"}, "Did you mean 'web'"),
        ("digits", {"onnxruntime_web": "run"}, "npm install onnxruntime-web@"),
        ("digits", {"to": "script", "title": "Digits"}, "--title has no effect"),
        ("digits", {"out": "run/run.json"}, "run.json"),
        ("digits", {"out": "run", "overwrite": True}, "holds the model or a run"),
        ("model.onnx", {"out": ".", "overwrite": True}, "holds the model or a run"),
    ],
)
def test_an_invalid_option_is_rejected_and_changes_nothing(model, options, message):
    shutil.copy(shutil.copytree(ROOT / "tests/fixtures/format-2", Path("run")) / "model.onnx", ".")

    def read_file_tree():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = read_file_tree()
    with pytest.raises(inkfit.InkfitError, match=message):
        inkfit.export(model, **{"out": "site", **options})
    assert read_file_tree() == before


def test_a_model_of_features_is_rejected():
    model = inkfit.train((np.array([[-1.0, 2], [3, -4]] * 5), [0, 1] * 5), "softmax", epochs=1)
    with pytest.raises(inkfit.InkfitError, match="takes rows of numbers"):
        inkfit.export(model, out="site")
    assert not Path("site").exists()


def test_the_page_works_offline_and_runs_the_latest_export_despite_caching(browser, npm_package):
    paths, is_online = [], True

    class CachingHandler(QuietHandler):
        @override
        def do_GET(self):
            if is_online:  # otherwise the connection closes without a response
                paths.append(self.path)
                super().do_GET()

        def end_headers(self):
            self.send_header("Cache-Control", "max-age=3600")
            super().end_headers()

    list_stored_models = """async () => {
      const requests = await (await caches.open((await caches.keys())[0])).keys();
      return requests.filter(({ url }) => url.includes("model.onnx")).length;
    }"""
    image = encode_image(draw_symbol("cross"))
    with serve_directory(Path.cwd(), CachingHandler) as url, browser.new_page() as page:
        for title, source in ("first", "digits"), ("second", ROOT / "tests/fixtures/format-2"):
            model = inkfit.load(source)
            inkfit.export(
                model, out="site", overwrite=True, onnxruntime_web=npm_package, title=title
            )
            for is_online in True, False:
                page.goto(f"{url}site/" if is_online else f"{url}site/index.html?offline")
                expect(page.locator("#offline-note")).to_be_visible(timeout=30_000)
                assert page.title() == title
                assert classify_file_in_page(page, image) == model.predict(image).label
                assert page.evaluate(list_stored_models) == 1
                if is_online and title == "second":
                    page.context.new_cdp_session(page).send("Network.clearBrowserCache")
    assert {path for path in paths if "?" not in path} == {"/site/", "/site/service-worker.js"}
    assert sum(".wasm?" in path for path in paths) == 1


def test_the_page_shows_the_progress_of_the_download(page, npm_package):
    may_finish = threading.Event()

    class PausingHandler(QuietHandler):
        def copyfile(self, source, output):
            output.write(source.read(5_000_000))
            if remainder := source.read():
                may_finish.wait(30)
                output.write(remainder)

    site = inkfit.export("digits", out="site", onnxruntime_web=npm_package)
    sizes = [
        path.stat().st_size for path in site.iterdir() if path.suffix in (".onnx", ".mjs", ".wasm")
    ]
    loaded_bytes = sum(min(size, 5_000_000) for size in sizes)
    with serve_directory(site, PausingHandler) as url:
        page.goto(url)
        expected = f"{loaded_bytes / 1e6:.1f} of {sum(sizes) / 1e6:.1f} MB"
        expect(page.locator("#sureness")).to_contain_text(expected, timeout=30_000)
        expect(page.locator("#download")).to_have_js_property("value", loaded_bytes)
        may_finish.set()
        read_shown_label(page)
        expect(page.locator("#download")).to_be_hidden()
        page.close()


@pytest.fixture(scope="module")
def color_model(tmp_path_factory):
    labels = np.arange(40) % 2
    images = np.random.default_rng(0).integers(60, 120, (40, 16, 16, 3), np.uint8)
    images[np.arange(40), ..., 2 * labels] += 120
    dataset = inkfit.load_data((images, np.array(["red", "blue"])[labels]))
    return inkfit.train(dataset, "softmax", epochs=30, out=tmp_path_factory.mktemp("colors"))


def encode_color_photo(color, format="PNG"):
    image = create_paper(320, 240, color)
    image[::2] -= 30  # a uniform image is blank
    image[:120] -= 30
    return encode_image(image, format)


def test_a_photo_model_reads_the_camera_live_or_else_files(browser, npm_package, color_model):
    red, blue = (220, 100, 100), (100, 100, 220)
    frames = encode_color_photo(red, "JPEG") * 30 + encode_color_photo(blue, "JPEG") * 30
    video = write_file("camera.mjpeg", frames).resolve()
    site = inkfit.export(color_model, out="site", onnxruntime_web=npm_package)
    with (
        serve_directory(site) as url,
        launch_with_camera(browser.browser_type, video, *CHROMIUM_ARGUMENTS) as camera_browser,
    ):
        page = camera_browser.new_page(locale="en", permissions=[])
        page.add_init_script("delete window.WebAssembly")  # inference must stay off this thread
        page.goto(url)
        assert read_shown_label(page) is None
        expect(page.locator("#description")).to_contain_text(
            "photo into one of 2 classes: blue, red"
        )
        expect(page.locator("#placeholder")).to_contain_text("not allowed")
        expect(page.locator("canvas")).to_have_count(0)
        assert classify_file_in_page(page, encode_color_photo(blue)) == "blue"

        page.context.grant_permissions(["camera"])
        page.reload()
        for label in "red", "blue", "red":
            page.wait_for_function(f"document.getElementById('answer').textContent === '{label}'")
        page.evaluate("window.stream = document.querySelector('video').srcObject")
        assert classify_file_in_page(page, encode_color_photo(blue)) == "blue"
        assert not page.evaluate("stream.active")
        page.get_by_role("button", name="Use the camera").click()
        page.wait_for_function("document.getElementById('answer').textContent === 'red'")
        expect(page.locator("#try-image")).to_be_hidden()


def test_only_a_large_photo_model_suggests_the_quick_recipe(color_model, monkeypatch, caplog):
    inkfit.export(color_model, out="small")
    monkeypatch.setattr("inkfit.exporters.web._LARGE_MODEL_BYTES", 1000)
    inkfit.export("digits", out="digits")
    assert not caplog.messages
    assert "--recipe quick" in invoke_cli("export", color_model.path, "--out", "large").stderr


def test_the_shared_assets_avoid_what_fails_in_safari(page):
    site = inkfit.export("digits", out="site")
    assert "light-dark(" not in (site / "style.css").read_text()
    write_file(
        "site/test.html",
        b'<link rel="icon" href="icon.svg"><link rel="stylesheet" href="style.css">',
    )
    download = """async () => {
      let url;
      HTMLAnchorElement.prototype.click = function () { url = this.href; };
      (await import("./dom.js")).saveBlob(new Blob(["content"]), "file.txt");
      await new Promise((resolve) => setTimeout(resolve));
      return (await fetch(url)).text();
    }"""
    with serve_directory(site) as url:
        page.goto(f"{url}test.html")
        for scheme, color in ("light", "rgb(244, 245, 249)"), ("dark", "rgb(20, 23, 30)"):
            page.emulate_media(color_scheme=scheme)
            expect(page.locator("body")).to_have_css("background-color", color)
        assert page.evaluate(download) == "content"
