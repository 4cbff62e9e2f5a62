"""Resumable, verified downloads. Nothing else in the engine uses the network.

`hf_hub_download` discards an interrupted file and verifies only its size, so this module calls its lower-level
functions instead.
"""

import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timbrel.errors import TimbrelError
from timbrel.utils.files import commit_write, create_directory, require_free_space
from timbrel.utils.progress import ProgressMonitor

DISK_HEADROOM_BYTES = 200 * 10**6
MAX_ATTEMPTS = 2
MAX_TIMEOUT_SECONDS = 86_400  # some mirrors recommend years, and httpcore2 overflows past 24 days
PROGRESS_INTERVAL_SECONDS = 0.1
RETRY_DELAYS_SECONDS = (1, 4, 16)
TRANSIENT_STATUSES = (429, 503)
CAUSES_BY_STATUS = {
    401: "The server requires a valid access token: check HF_TOKEN.",
    403: "The server denied access: accept the model's terms on its page, or check the proxy.",
    404: "The server does not have this file: if it is a mirror, try another.",
    429: "The server is limiting the rate of requests: try again in a few minutes.",
    503: "The server is unavailable: try again later.",
}
SHA1_PATTERN = re.compile(r"[0-9a-f]{40}")
SHA256_PATTERN = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class DownloadSpec:
    """One file to download."""

    label: str  # shown in progress reports: the model or package that the file belongs to
    url: str
    path: Path
    expected_metadata: tuple[int, str] | None = None  # size and SHA-256; None asks the Hugging Face hub for them

    @property
    def partial_path(self) -> Path:
        return self.path.with_name(f".{self.path.name}.part")

    @property
    def downloaded_bytes(self) -> int:
        for path in (self.partial_path, self.path):
            if path.is_file():
                return path.stat().st_size
        return 0


def download_files(specs: Sequence[DownloadSpec], subject: str, monitor: ProgressMonitor) -> None:
    """Download the missing files of `specs`. A file appears at its path only once it is complete and verified.

    The transfer runs on a daemon thread, so that cancellation works even if the connection hangs. `subject` is the
    grammatical subject of the error message.
    """
    if not specs:
        return
    downloader = _Downloader(specs, monitor)
    future = Future[None]()

    def run_downloader() -> None:
        try:
            downloader.run()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_downloader, name="timbrel-download", daemon=True).start()
    while not wait([future], timeout=PROGRESS_INTERVAL_SECONDS).done:
        monitor.report_progress(f"Downloading {downloader.label}", downloader.fraction, is_download=True)
    monitor.raise_if_cancelled()
    if error := future.exception():
        raise TimbrelError(f"{subject} could not be downloaded. {_describe_error(error)}") from error


def matches_checksum(path: Path, etag: str) -> bool:
    """Verify `path` against an ETag of the hub: a SHA-256 for a large file, or a git blob id for a small one.

    Any other ETag cannot be verified, and is accepted.
    """
    if SHA256_PATTERN.fullmatch(etag):
        hasher = hashlib.sha256()
    elif SHA1_PATTERN.fullmatch(etag):
        hasher = hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    else:
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hasher).hexdigest() == etag


class _Downloader:
    """Downloads files in sequence. Another thread may read `label` and `fraction` while it runs."""

    def __init__(self, specs: Sequence[DownloadSpec], monitor: ProgressMonitor) -> None:
        self.label = specs[0].label
        self._specs = specs
        self._monitor = monitor
        self._total_bytes = 0
        self._downloaded_bytes = 0

    @property
    def fraction(self) -> float | None:
        return min(1, self._downloaded_bytes / self._total_bytes) if self._total_bytes else None

    def run(self) -> None:
        """Download every file, and retry after a response whose status is transient."""
        for delay_seconds in RETRY_DELAYS_SECONDS:
            try:
                return self._download_files()
            except Exception as error:
                if _get_http_status(error) not in TRANSIENT_STATUSES:
                    raise
            time.sleep(delay_seconds)
        return self._download_files()

    def _download_files(self) -> None:
        from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

        metadata_by_spec = {}
        for spec in self._specs:
            self._monitor.raise_if_cancelled()
            metadata_by_spec[spec] = spec.expected_metadata or _fetch_file_metadata(spec.url)
        total_bytes = sum(size_bytes or 0 for size_bytes, _ in metadata_by_spec.values())
        self._downloaded_bytes = sum(spec.downloaded_bytes for spec in metadata_by_spec)
        directory = create_directory(self._specs[0].path.parent)
        require_free_space(directory, total_bytes - self._downloaded_bytes + DISK_HEADROOM_BYTES)
        self._total_bytes = total_bytes
        for spec, (size_bytes, etag) in metadata_by_spec.items():
            self.label = spec.label
            create_directory(spec.path.parent)
            lock_path = spec.partial_path.with_suffix(".lock")
            with WeakFileLock(lock_path):  # another process may be downloading the same file
                if not spec.path.is_file():
                    self._download_file(spec, size_bytes, etag)
            lock_path.unlink(missing_ok=True)

    def _download_file(self, spec: DownloadSpec, size_bytes: int | None, etag: str) -> None:
        for _ in range(MAX_ATTEMPTS):
            self._resume_transfer(spec, size_bytes)
            if matches_checksum(spec.partial_path, etag):
                commit_write(spec.partial_path, spec.path)
                return
            self._downloaded_bytes -= spec.downloaded_bytes
            spec.partial_path.unlink()
        raise TimbrelError(f"Its {spec.path.name} keeps arriving damaged. Try another connection or mirror.")

    def _resume_transfer(self, spec: DownloadSpec, size_bytes: int | None) -> None:
        """Append the missing bytes to the partial file."""
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        mode = "r+b" if spec.partial_path.exists() else "w+b"
        with spec.partial_path.open(mode) as file:
            offset = file.seek(0, os.SEEK_END)
            if offset >= (size_bytes or 1):
                return
            headers = {} if spec.expected_metadata else build_hf_headers()  # send the hub's token only to the hub
            http_get(
                spec.url,
                file,  # type: ignore[arg-type]
                resume_size=offset,
                headers=headers,
                expected_size=size_bytes,
                tqdm_class=_create_tqdm_class(self._on_bytes_received),
            )

    def _on_bytes_received(self, byte_count: int) -> None:
        self._monitor.raise_if_cancelled()
        self._downloaded_bytes += byte_count


def _create_tqdm_class(on_update: Callable[[int], None]) -> Any:
    """Return a tqdm subclass that draws nothing, and passes each increment to `on_update`."""
    from tqdm import tqdm

    class ProgressAdapter(tqdm):  # type: ignore[type-arg]
        def __init__(self, **_: Any) -> None:
            super().__init__(disable=True)

        def update(self, n: float | None = 1) -> None:
            on_update(int(n or 0))

    ProgressAdapter.set_lock(threading.RLock())  # the default lock would start a process
    return ProgressAdapter


def _fetch_file_metadata(url: str) -> tuple[int | None, str]:
    """Return the size and the ETag of a file on the hub."""
    from huggingface_hub import constants, get_hf_file_metadata

    metadata = get_hf_file_metadata(url, timeout=min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS))
    return metadata.size, metadata.etag or ""


def _get_http_status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _describe_error(error: BaseException) -> str:
    from huggingface_hub import constants

    if isinstance(error, TimbrelError):
        return str(error)
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set."
    if status := _get_http_status(error):
        return f"{CAUSES_BY_STATUS.get(status, 'The server refused the request.')} (HTTP {status})"
    cause = getattr(error, "strerror", None) or type(error).__name__
    return f"Check the connection and the free disk space, and try again: it resumes where it stopped. ({cause})"
