"""Serving an exported page to Chromium, and reading its result."""

import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NPM_PACKAGE = Path(__file__).parents[1] / "node_modules/onnxruntime-web"


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


def launch_with_camera(browser_type, video, *arguments):
    """Launch Chromium with an MJPEG file as its camera, which needs the `camera` permission."""
    flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-video-capture={video}"]
    return browser_type.launch(executable_path=find_chromium(), args=[*flags, *arguments])


@contextmanager
def serve_directory(directory, handler=QuietHandler):
    """Serve `directory` as a static host does, and yield its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def read_shown_label(page):
    """Wait for the prediction and return its label, or None if there is none."""
    page.wait_for_function("document.getElementById('reading').ariaBusy === 'false'")
    return page.locator("#answer").text_content() or None


def classify_file_in_page(page, content):
    page.set_input_files("#try-file", {"name": "image", "mimeType": "", "buffer": content})
    return read_shown_label(page)
