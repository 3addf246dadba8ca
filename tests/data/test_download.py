"""Downloading Fashion-MNIST from a local test server, and the backbone request."""

import errno
import gzip
import hashlib
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

import inkfit
from inkfit.data import download
from inkfit.data.download import fetch_backbone
from inkfit.errors import DataError, DownloadError, ModelError
from testkit.datasets import generate_idx_files
from testkit.files import write_file

FILES = generate_idx_files()


@pytest.fixture
def mirrors(monkeypatch):
    """A function that sets each mirror's behaviour, and returns the list of requests."""
    requests, finished = [], threading.Event()

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            _, behavior, name = self.path.split("/")
            requests.append(behavior)
            if behavior == "silent":
                finished.wait()
                return
            body = (
                b"<html>Sign in</html>" if behavior == "page" else gzip.compress(FILES[name[:-3]])
            )
            self.send_response(403 if behavior == "forbidden" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if behavior == "cut" else body)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(
        download, "FASHION_MD5", {n: hashlib.md5(c).hexdigest() for n, c in FILES.items()}
    )

    def set_mirrors(*behaviors):
        monkeypatch.setattr(
            download, "MIRRORS", [f"http://127.0.0.1:{server.server_port}/{b}/" for b in behaviors]
        )
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.3 if "silent" in behaviors else 20)
        return requests

    yield set_mirrors
    finished.set()
    server.shutdown()
    server.server_close()


def test_only_missing_or_corrupt_files_are_downloaded(mirrors):
    requests = mirrors("good")
    assert len(inkfit.load_data("fashion-mnist").train) == 24
    inkfit.load_data("fashion-mnist")
    assert len(requests) == 4
    next(Path("cache/fashion-mnist").iterdir()).write_bytes(b"")
    assert len(inkfit.load_data("fashion-mnist").test) == 6
    assert len(requests) == 5


@pytest.mark.parametrize("failure", ["forbidden", "cut", "page"])
def test_the_second_mirror_is_tried(mirrors, failure):
    requests = mirrors(failure, "good")
    assert len(inkfit.load_data("fashion-mnist").train) == 24
    assert requests == [failure, "good"] * 4


@pytest.mark.parametrize("failure", ["forbidden", "cut", "page", "silent"])
def test_failure_writes_nothing_and_names_the_cache_directory(mirrors, failure):
    mirrors(failure, failure)
    with pytest.raises(DataError, match=r"cache.fashion-mnist manually"):
        inkfit.load_data("fashion-mnist")
    assert not list(Path("cache/fashion-mnist").iterdir())


def test_the_backbone_request_caps_an_unbounded_hub_timeout(monkeypatch):
    timeouts = []
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: "weights")
    monkeypatch.setattr(
        "huggingface_hub.get_hf_file_metadata", lambda _, token, timeout: timeouts.append(timeout)
    )
    assert fetch_backbone(None).name == "weights"
    assert timeouts == [3600]


def create_status_error(status):
    return httpx.HTTPStatusError("failed", request=None, response=httpx.Response(status))


def chain_errors(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "proxies", "expected"),
    [
        (create_status_error(429), {"https": "proxy"}, "rate limit"),
        (chain_errors(LocalEntryNotFoundError("no"), create_status_error(503)), {}, "status 503"),
        (create_status_error(407), {}, "The proxy"),
        (httpx.ProxyError("403 Forbidden"), {}, "The proxy"),
        (httpx.ConnectError("refused"), {"https": "proxy"}, "The proxy"),
        (httpx.ConnectError("refused"), {"no": "localhost"}, "no connection"),
        (httpx.ReadTimeout("timed out"), {}, "no connection"),
        (chain_errors(httpx.ConnectError(""), ssl.SSLCertVerificationError()), {}, "certificate"),
        (ImportError("The 'socksio' package is not installed."), {}, "missing: The 'socksio'"),
        (OSError(errno.ENOSPC, "full"), {}, "is full"),
        (OSError(errno.EACCES, "denied"), {}, "not writable"),
        (OfflineModeIsEnabled(), {}, "HF_HUB_OFFLINE"),
        (ValueError("bad header"), {}, "ValueError: bad header"),
    ],
)
def test_a_failed_backbone_download_gives_its_cause(monkeypatch, error, proxies, expected):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr("urllib.request.getproxies", lambda: proxies)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", raise_error)
    with pytest.raises(DownloadError, match=expected) as raised:
        fetch_backbone(None, "mobilenet")
    assert ("internet" in str(raised.value)) == (expected == "no connection")
    assert "mobilenetv4" in str(raised.value)


def test_a_missing_hub_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(DownloadError, match=r"package .* is missing: .*huggingface_hub"):
        fetch_backbone(None)


def test_a_local_directory_may_hold_either_backbone_or_both(monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: "cached")
    monkeypatch.setenv("INKFIT_BACKBONE", "weights")
    write_file("weights/model.safetensors", b'{"embeddings.cls_token": {}}')
    assert fetch_backbone(None, "mobilenet").name == "cached"
    with pytest.raises(ModelError, match="mobilenetv4"):
        fetch_backbone("weights", "mobilenet")
    write_file("weights/small.safetensors", b'{"conv_stem.weight": {}}')
    assert fetch_backbone(None, "mobilenet").name == "small.safetensors"
    assert fetch_backbone(None, "dinov2").name == "model.safetensors"
