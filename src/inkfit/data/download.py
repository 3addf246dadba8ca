"""Downloading Fashion-MNIST and the photo backbones into the user's cache."""

import errno
import gzip
import hashlib
import logging
import os
import sys
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from inkfit.config.schema import DINOV2, MOBILENET
from inkfit.data.published import FASHION_MD5
from inkfit.errors import DataError, DownloadError, ModelError
from inkfit.i18n import Message, join_messages
from inkfit.io import expand_path, write_atomic

log = logging.getLogger("inkfit")


MIRRORS = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
)

TIMEOUT_SECONDS = 20.0
_MAX_FILE_BYTES = 50_000_000
BACKBONE_FILE = "model.safetensors"
_MAX_HEADER_BYTES = 100_000  # of a backbone's file; the header lists the tensors' names


@dataclass(frozen=True)
class BackboneSource:
    """A pinned checkpoint on the Hugging Face hub."""

    repository: str
    revision: str
    author: str
    megabytes: int
    tensor_name: str  # of a tensor that no other backbone has

    @property
    def url(self) -> str:
        return f"https://huggingface.co/{self.repository}/resolve/{self.revision}/{BACKBONE_FILE}"

    @property
    def credit(self) -> Message:
        return Message("data.backbone_credit", repository=self.repository, author=self.author)

    def matches_file(self, path: Path) -> bool:
        with path.open("rb") as file:
            return self.tensor_name.encode() in file.read(_MAX_HEADER_BYTES)


BACKBONES = {
    DINOV2: BackboneSource(
        "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "Meta AI", 88, "embeddings.cls_token",
    ),
    MOBILENET: BackboneSource(
        "timm/mobilenetv4_conv_small.e2400_r224_in1k", "331fb803779522b685cf942e15f914fb6741c1eb",
        "Ross Wightman", 15, "conv_stem.weight",
    ),
}  # fmt: skip


def get_cache_directory() -> Path:
    """Return the directory for files that inkfit can download or generate again."""
    import platformdirs

    return Path(os.environ.get("INKFIT_CACHE") or platformdirs.user_cache_dir("inkfit"))


def fetch_fashion_mnist() -> Path:
    """Return the directory of Fashion-MNIST, downloading any missing or corrupt file."""
    directory = get_cache_directory() / "fashion-mnist"
    directory.mkdir(parents=True, exist_ok=True)
    for name, checksum in FASHION_MD5.items():
        if not any(
            _has_checksum(path, checksum) for path in (directory / f"{name}.gz", directory / name)
        ):
            _download_file(directory / f"{name}.gz", checksum)
    return directory


def _has_checksum(path: Path, checksum: str) -> bool:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES)
    except (OSError, EOFError, zlib.error):
        return False
    return hashlib.md5(content, usedforsecurity=False).hexdigest() == checksum


def _download_file(path: Path, checksum: str) -> None:
    import pooch

    download = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=TIMEOUT_SECONDS)
    failures = []
    for mirror in MIRRORS:
        log.info(Message("data.downloading", url=mirror + path.name))
        with tempfile.TemporaryDirectory() as temporary_directory:
            temporary_file = Path(temporary_directory) / path.name
            try:
                download(mirror + path.name, str(temporary_file), None)
            except OSError as error:  # the base class of requests' errors
                failures.append(
                    Message(
                        "data.mirror_failed",
                        mirror=mirror,
                        type=type(error).__name__,
                        reason=str(error)[:80],
                    )
                )
                continue
            if _has_checksum(temporary_file, checksum):
                write_atomic(path, temporary_file.read_bytes())
                return
            failures.append(Message("data.mirror_checksum_mismatch", mirror=mirror))
    raise DataError(
        "data.download_failed", name=path.name, failures=failures, directory=path.parent
    )


def fetch_backbone(directory: str | None, family: str = DINOV2) -> Path:
    """Return the weights file in `directory` or INKFIT_BACKBONE, or else download it once."""
    source = BACKBONES[family]
    if local_path := directory or os.environ.get("INKFIT_BACKBONE"):
        path = expand_path(local_path)
        files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
        files = [file for file in files if file.is_file()]
        if matching_file := next(filter(source.matches_file, files), None):
            return matching_file
        if not files:
            raise ModelError(
                "data.backbone_not_found",
                path=local_path,
                file=BACKBONE_FILE,
                repository=source.repository,
            )
        # The variable applies to every run, so it may hold only another recipe's backbone.
        if directory or not any(other.matches_file(files[0]) for other in BACKBONES.values()):
            raise ModelError(
                "training.invalid_backbone", path=files[0], repository=source.repository
            )
    try:
        return _download_backbone(source)
    except Exception as error:  # the hub's errors and its HTTP client's share no narrower base
        cause = _diagnose_download_error(error)
        hint = join_messages([cause, Message("data.backbone_download_hint", url=source.url)])
        raise DownloadError("data.backbone_download_failed", hint=hint) from error


def _download_backbone(source: BackboneSource) -> Path:
    import huggingface_hub as hub

    repository, revision = source.repository, source.revision
    cached = hub.try_to_load_from_cache(repository, BACKBONE_FILE, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    # This variable overrides any argument, and over 24 days it overflows the HTTP client's poll().
    timeout = hub.constants.HF_HUB_ETAG_TIMEOUT = min(hub.constants.HF_HUB_ETAG_TIMEOUT, 3600)
    # Request the metadata first, because an offline download retries for 30 seconds.
    url = hub.hf_hub_url(repository, BACKBONE_FILE, revision=revision)
    hub.get_hf_file_metadata(url, token=False, timeout=timeout)
    log.warning(Message("data.downloading_backbone", credit=source.credit, size=source.megabytes))
    return Path(hub.hf_hub_download(repository, BACKBONE_FILE, revision=revision, token=False))


def _diagnose_download_error(error: BaseException) -> Message:
    """Return the cause of a failed download, and its remedy."""
    from urllib.request import getproxies

    chain = [error]  # the hub wraps its HTTP client's errors, which wrap the system's
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    # By name, since the HTTP client differs between releases of the hub's, and may be missing.
    type_names = {base.__name__ for link in chain for base in type(link).__mro__}
    statuses = (getattr(getattr(link, "response", None), "status_code", 0) for link in chain)
    status, text = next(filter(None, statuses), 0), " ".join(map(str, chain))
    error_numbers = {link.errno for link in chain if isinstance(link, OSError)}
    is_unreachable = bool(type_names & {"TransportError", "ConnectionError", "TimeoutError"})

    if missing := next((link for link in chain if isinstance(link, ImportError)), None):
        return Message("data.download_cause.package", reason=str(missing).rstrip("."))
    if "OfflineModeIsEnabled" in type_names:
        return Message("data.download_cause.offline_mode")
    # The hub's native downloader reports a full disk only as text.
    if error_numbers & {errno.ENOSPC, errno.EDQUOT} or "No space left" in text:
        return Message("data.download_cause.disk_full")
    if "SSLCertVerificationError" in type_names or "CERTIFICATE_VERIFY_FAILED" in text:
        return Message("data.download_cause.certificate")
    if status == 429:
        return Message("data.download_cause.rate_limit")
    has_proxy = bool(getproxies().keys() & {"https", "all"})
    if status == 407 or "ProxyError" in type_names or (is_unreachable and has_proxy):
        return Message("data.download_cause.proxy")
    if status >= 400:
        return Message("data.download_cause.http_status", status=status)
    if is_unreachable:
        return Message("data.download_cause.connection")
    if error_numbers & {errno.EACCES, errno.EROFS}:
        return Message("data.download_cause.permission")
    reason = str(error).partition("\n")[0][:200].rstrip(".")
    return Message("data.download_cause.other", type=type(error).__name__, reason=reason)
