"""The exported page in Chromium: its agreement with `predict`, its latency and its frame rate."""

import sys

import cv2
import numpy as np

import inkfit
from inkfit.imaging.decode import decode_image, read_encoded
from testkit.browser import (
    NPM_PACKAGE,
    classify_file_in_page,
    find_chromium,
    launch_with_camera,
    read_shown_label,
    serve_directory,
)
from testkit.files import encode_image, write_file

# Records the milliseconds from each pointer event until the page shows its prediction.
_LATENCY_PROBE = """() => {
  const reading = document.getElementById("reading");
  let moveTime;
  window.latencies = [];
  addEventListener("pointermove", () => (moveTime = performance.now()), true);
  const recordLatency = () =>
    reading.ariaBusy === "false" && latencies.push(performance.now() - moveTime);
  new MutationObserver(recordLatency).observe(reading, { attributeFilter: ["aria-busy"] });
}"""

# Counts the predictions that the page renders in five seconds.
_FRAME_RATE_PROBE = """async () => {
  let [frameCount, startTime] = [0, performance.now()];
  const observer = new MutationObserver(() => frameCount++);
  observer.observe(document.getElementById("bars"), { childList: true });
  await new Promise((resolve) => setTimeout(resolve, 5000));
  return (1000 * frameCount) / (performance.now() - startTime);
}"""


def _measure_stroke_latencies(page):
    page.locator("#try-clear").click()
    box = page.locator("#try-pad").bounding_box()
    angles = np.linspace(0, 2 * np.pi, 100)
    ellipse = np.stack([0.5 + 0.22 * np.cos(angles), 0.5 + 0.34 * np.sin(angles)], axis=1)
    first, *rest = ellipse * box["width"] + (box["x"], box["y"])
    page.mouse.move(*first)
    page.mouse.down()
    read_shown_label(page)
    page.evaluate(_LATENCY_PROBE)
    for point in rest:
        page.mouse.move(*point)
        read_shown_label(page)
    return page.evaluate("latencies")


def _measure_photo_page(bench, playwright, name, *options, minimum_frame_rate=None):
    data = bench.find_dataset("flowers")
    images = inkfit.load_data(data).test.images
    contents = [read_encoded(images[index]) for index in range(0, len(images), len(images) // 50)]
    frames = [cv2.resize(decode_image(content).pixels, (640, 480)) for content in contents[:10]]
    video = b"".join(encode_image(frame, "JPEG") for frame in frames)
    video_path = write_file(bench.create_directory() / "camera.mjpeg", video)
    model = inkfit.load(bench.run_training(data, *options, "--seed", 0)["model"])
    site = inkfit.export(model, out=bench.create_directory(), onnxruntime_web=NPM_PACKAGE)
    with (
        serve_directory(site) as url,
        launch_with_camera(playwright.chromium, video_path) as browser,
    ):
        page = browser.new_page(permissions=["camera"])
        page.goto(url)
        page.locator("#offline-note").wait_for()
        frame_rate = page.evaluate(_FRAME_RATE_PROBE)
        matches = _compare_labels(page, model, contents)
    bench.print_rate(f"flowers, {name}: same label as predict", matches, minimum=95)
    bench.print_metric(f"flowers, {name}: frames a second", frame_rate, minimum=minimum_frame_rate)


def _compare_labels(page, model, contents):
    return [
        classify_file_in_page(page, content) == model.predict(content).label for content in contents
    ]


def measure_web_page(bench):
    from playwright.sync_api import sync_playwright

    if not find_chromium() or not NPM_PACKAGE.is_dir():
        sys.exit("This section needs chromium on PATH, and npm for `make benchmark`.")
    contents, random = [], np.random.default_rng(0)
    for name in ("pen-digits", "wild-digits"):
        images = inkfit.load_data(bench.find_dataset(name)).train.images
        contents += [read_encoded(images[index]) for index in random.permutation(len(images))[:50]]
    model = inkfit.load("digits")
    site = inkfit.export(model, out=bench.create_directory(), onnxruntime_web=NPM_PACKAGE)
    with serve_directory(site) as url, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_chromium()).new_page()
        page.goto(url)
        read_shown_label(page)
        matches = _compare_labels(page, model, contents)
        latencies = _measure_stroke_latencies(page)
    bench.print_rate("web page: same label as predict", matches, minimum=99)
    note = f"95th percentile {np.percentile(latencies, 95):.0f} ms"
    bench.print_metric("prediction latency, median", np.median(latencies), "ms", note, maximum=30)
    with sync_playwright() as playwright:
        _measure_photo_page(bench, playwright, "quick", "--recipe", "quick", minimum_frame_rate=15)
        _measure_photo_page(bench, playwright, "auto")
