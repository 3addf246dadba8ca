"""The studio's webcam, in real Chromium with a video file as the capture device."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from testkit.browser import find_chromium
from testkit.drawings import create_paper, draw_strokes
from testkit.files import encode_image, write_file
from testkit.studio import open_studio

WATCH_STREAMS = """
window.streams = [];
const open = navigator.mediaDevices?.getUserMedia.bind(navigator.mediaDevices);
if (open) navigator.mediaDevices.getUserMedia = async (constraints) => {
  streams.push(await open(constraints));
  return streams.at(-1);
};
"""


@pytest.fixture(scope="module")
def browser(browser, tmp_path_factory):
    """The camera shows a 7, left of the centre."""
    frame = encode_image(draw_strokes(create_paper(640, 480), "7", 110, 140, 200, 16), "JPEG")
    video = write_file(tmp_path_factory.mktemp("camera") / "seven.mjpeg", frame * 2)
    flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    return browser.browser_type.launch(
        executable_path=find_chromium(), args=[*flags, f"--use-file-for-fake-video-capture={video}"]
    )


def get_stream_states(page):
    return page.evaluate("streams.map((stream) => stream.active)")


def test_bursts_are_saved_unmirrored_and_the_camera_is_released(page):
    page.add_init_script(WATCH_STREAMS)
    Path("drawings/일곱").mkdir(parents=True)
    with open_studio(page, "teach"):
        expect(page.locator("#teach-title")).to_contain_text("일곱")
        assert get_stream_states(page) == []
        page.locator("#teach-webcam").click()
        page.get_by_role("button", name="Take 10 photos").click()
        expect(page.locator("#classes")).to_contain_text("Only one burst")
        page.get_by_role("button", name="Take 10 photos").click()
        expect(page.locator(".examples img")).to_have_count(20)
        expect(page.locator("#classes")).not_to_contain_text("Only one burst")
        assert get_stream_states(page) == [True]
        page.locator("nav").get_by_text("Try").click()
        expect(page.locator("#teach-webcam")).to_have_text("Use the camera")
        assert get_stream_states(page) == [False]
    saved = np.array(Image.open(next(Path("drawings/일곱").glob("*.frame-01.jpg"))).convert("L"))
    assert saved.shape == (480, 480)
    assert saved[:, :240].min() < 100 < saved[:, 240:].min()


def test_try_reads_the_camera_one_frame_at_a_time(page):
    request_deltas = []
    page.on("request", lambda request: "predict" in request.url and request_deltas.append(1))
    page.on("response", lambda response: "predict" in response.url and request_deltas.append(-1))
    with open_studio(page, "try"):
        page.locator("#try-webcam").click()
        expect(page.locator("#answer")).to_have_text("7")
        page.get_by_title("Keep as an example of 1").click(delay=500)  # frames come meanwhile
        expect(page.locator("#toast")).to_contain_text("Kept")
        page.get_by_role("button", name="Stop the camera").click()
        expect(page.locator("#answer")).to_have_text("")
    assert np.cumsum(request_deltas).max() == 1


def test_a_camera_error_is_explained(page):
    messages = {
        "NotAllowedError": "not allowed",
        "NotFoundError": "No camera",
        "NotReadableError": "other programs",
    }
    reject_script = """(name) => {
      navigator.mediaDevices.getUserMedia = () => Promise.reject(new DOMException("", name));
    }"""
    with open_studio(page, "try"):
        for error, message in messages.items():
            page.evaluate(reject_script, error)
            page.get_by_role("button", name="Use the camera").click()
            expect(page.locator("#toast")).to_contain_text(message)
