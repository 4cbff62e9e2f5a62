"""Installs a runtime one wheel at a time, so that an interrupted installation can be resumed."""

import json
import re
import shutil
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from html import unescape
from pathlib import Path
from urllib.parse import unquote, urldefrag, urljoin, urlsplit
from zipfile import BadZipFile, ZipFile

from filelock import FileLock, Timeout

from timbrel.errors import Refused, TimbrelError, format_truncated_list
from timbrel.utils.download import DownloadSpec, download_files, matches_checksum
from timbrel.utils.files import create_directory, get_directory_size, require_free_space, write_atomically
from timbrel.utils.progress import ProgressMonitor
from timbrel_app.installer.runtime import Runtime, RuntimeDirectory, Wheel
from timbrel_app.installer.torch_probe import TorchProbeResult, probe_torch

DISK_SPACE_FACTOR = 2  # disk space per downloaded byte: the extracted files, and the wheels that await extraction
BUILD_ONLY_FILE_PATTERN = re.compile(r"/include/|\.(?:lib|a)$")  # headers and static libraries
INDEX_TIMEOUT_SECONDS = 30
CRC_BLOCK_BYTES = 2**22


def install_runtime(
    runtime: Runtime, source: Path | str, monitor: ProgressMonitor, repair: bool = False
) -> TorchProbeResult:
    """Install the wheels of `runtime` that are missing, probe torch, and mark the runtime as ready.

    `source` is a directory of wheels, a mirror's URL, or "" for the pinned URLs. With `repair`, wheels whose installed
    files fail their CRC are reinstalled too.
    """
    directory = RuntimeDirectory()
    with _lock_directory(directory):
        stale_receipts = _find_obsolete_receipts(directory, runtime)
        if repair:
            stale_receipts += _find_damaged_receipts(directory, runtime, monitor)
        missing_wheels = directory.list_missing_wheels(runtime)
        wheels = [
            wheel
            for wheel in runtime.wheels
            if wheel in missing_wheels or directory.get_receipt_path(wheel) in stale_receipts
        ]
        total_bytes = sum(wheel.size for wheel in wheels)
        require_free_space(
            directory.root, DISK_SPACE_FACTOR * total_bytes - get_directory_size(directory.download_directory)
        )
        if isinstance(source, Path):
            wheel_paths = _verify_local_wheels(source, wheels, monitor)
        else:
            wheel_paths = _download_wheels(directory, wheels, source.strip(), monitor)

        # The previous runtime stays usable until every wheel is available.
        if stale_receipts or wheels:
            directory.ready_marker.unlink(missing_ok=True)
        for receipt_path in stale_receipts:
            _uninstall_wheel(directory, receipt_path)
        _extract_wheels(directory, wheels, wheel_paths, monitor)

        monitor.report_progress("Testing it")
        probe_result = probe_torch(monitor, directory.site_packages)
        with write_atomically(directory.ready_marker) as temporary_path:
            temporary_path.write_text(runtime.digest, "ascii")
        for other_prefix in set(directory.root.glob("python*")) - {directory.prefix}:
            shutil.rmtree(other_prefix, ignore_errors=True)
        return probe_result


def remove_runtime() -> None:
    """Delete the installed runtime and any downloads. The marker and receipts go before the files they describe."""
    directory = RuntimeDirectory()
    with _lock_directory(directory):
        directory.ready_marker.unlink(missing_ok=True)
        for path in (directory.receipt_directory, *directory.root.glob("python*"), directory.download_directory):
            if path.exists():
                shutil.rmtree(path)


def fetch_index_links(page_url: str) -> dict[str, str]:
    """Return the URL of each file, by filename, on a project's page in a package index (PEP 503)."""
    from huggingface_hub import get_session

    try:
        response = get_session().get(page_url, follow_redirects=True, timeout=INDEX_TIMEOUT_SECONDS).raise_for_status()
    except Exception as error:  # the classes depend on huggingface_hub's HTTP client
        raise TimbrelError(f"{_strip_credentials(page_url)} could not be read ({type(error).__name__}).") from error
    urls = {}
    for href in re.findall(r"""href=["']([^"']+)""", response.text):
        url = urljoin(str(response.url), unescape(href))
        filename = unquote(urlsplit(url).path.rpartition("/")[2])
        urls[filename] = url
    return urls


@contextmanager
def _lock_directory(directory: RuntimeDirectory) -> Iterator[None]:
    """Hold the inter-process lock on `directory`, and convert an OSError in the block to a TimbrelError."""
    try:
        with FileLock(create_directory(directory.root) / "lock", timeout=0):
            yield
    except Timeout:
        raise TimbrelError("Another copy of Timbrel is setting up. Let it finish.") from None
    except OSError as error:
        advice = "Free some disk space, close other copies of Timbrel, and try again: setup resumes where it stopped."
        raise TimbrelError(f"Cannot write to {directory.root}: {error.strerror}. {advice}") from error


def _verify_local_wheels(source_directory: Path, wheels: list[Wheel], monitor: ProgressMonitor) -> list[Path]:
    """Return the paths of `wheels` in `source_directory`, after checking their hashes."""
    paths = [source_directory / wheel.file for wheel in wheels]
    if missing_names := [path.name for path in paths if not path.is_file()]:
        raise Refused(f"{source_directory} lacks {format_truncated_list(missing_names)}.")
    for index, (wheel, path) in enumerate(zip(wheels, paths, strict=True)):
        monitor.report_progress("Checking the files", index / len(wheels))
        if not matches_checksum(path, wheel.sha256):
            raise Refused(f"{path} is damaged, or is not the file that this Timbrel needs: its SHA-256 differs.")
    return paths


def _download_wheels(
    directory: RuntimeDirectory, wheels: list[Wheel], mirror_url: str, monitor: ProgressMonitor
) -> list[Path]:
    specs = []
    for wheel in wheels:
        monitor.report_progress("Finding the files")
        url = _resolve_mirror_url(mirror_url, wheel) if mirror_url else wheel.url
        specs.append(DownloadSpec("torch", url, directory.download_directory / wheel.file, (wheel.size, wheel.sha256)))
    download_files(specs, "torch", monitor)
    return [spec.path for spec in specs]


def _resolve_mirror_url(mirror_url: str, wheel: Wheel) -> str:
    if not re.match(r"(?i)https?://\S+$", mirror_url):
        raise Refused(
            "The mirror must be the URL of a package index. It starts with https:// and often ends in /simple."
        )
    url = fetch_index_links(f"{mirror_url.rstrip('/')}/{wheel.project}/").get(wheel.file)
    if not url:
        raise TimbrelError(f"The mirror {_strip_credentials(mirror_url)} does not have {wheel.file}.")
    return urldefrag(url).url


def _strip_credentials(url: str) -> str:
    return re.sub(r"(?<=//)[^/]*@", "", url)


def _extract_wheels(
    directory: RuntimeDirectory, wheels: list[Wheel], wheel_paths: list[Path], monitor: ProgressMonitor
) -> None:
    """Extract each wheel, deleting its download at once to limit the peak disk usage."""
    total_bytes = sum(wheel.size for wheel in wheels)
    completed_bytes = 0
    for wheel, wheel_path in zip(wheels, wheel_paths, strict=True):
        for fraction in _extract_wheel(directory, wheel, wheel_path):
            monitor.report_progress("Unpacking", (completed_bytes + fraction * wheel.size) / total_bytes)
        completed_bytes += wheel.size
        (directory.download_directory / wheel.file).unlink(missing_ok=True)
    shutil.rmtree(directory.download_directory, ignore_errors=True)


def _extract_wheel(directory: RuntimeDirectory, wheel: Wheel, wheel_path: Path) -> Iterator[float]:
    """Extract one wheel and then write its receipt, yielding the completed fraction before each file."""
    try:
        with ZipFile(wheel_path) as archive:
            members = [
                member
                for member in archive.infolist()
                if not member.is_dir() and not BUILD_ONLY_FILE_PATTERN.search(member.filename)
            ]
            total_bytes = sum(member.file_size for member in members) or 1
            extracted_bytes = 0
            for member in members:
                yield extracted_bytes / total_bytes
                path = Path(archive.extract(member, directory.site_packages))
                unix_mode = member.external_attr >> 16
                if unix_mode & stat.S_IXUSR:
                    path.chmod(0o755)
                extracted_bytes += member.file_size
    except (BadZipFile, zlib.error) as error:
        (directory.download_directory / wheel.file).unlink(missing_ok=True)
        raise TimbrelError(f"{wheel.file} was damaged after it was checked. Try again.") from error
    with write_atomically(directory.get_receipt_path(wheel)) as temporary_path:
        temporary_path.write_text(json.dumps({member.filename: member.CRC for member in members}), "utf-8")


def _read_receipt(receipt_path: Path) -> dict[str, int]:
    """Return the CRC-32 of each installed file by relative path, or {} if the receipt is unreadable."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(receipt_path.read_bytes()))
    return {}


def _uninstall_wheel(directory: RuntimeDirectory, receipt_path: Path) -> None:
    """Delete a wheel's files. Its receipt goes first, so that a crash cannot leave a receipt for missing files."""
    paths = [directory.site_packages / name for name in _read_receipt(receipt_path)]
    receipt_path.unlink()
    package_directories: set[Path] = set()
    for path in paths:
        path.unlink(missing_ok=True)
        package_directories.update(parent for parent in path.parents if directory.site_packages in parent.parents)
    for package_directory in sorted(package_directories, reverse=True):  # children before their parents
        shutil.rmtree(package_directory / "__pycache__", ignore_errors=True)
        with suppress(OSError):  # another wheel has files in it
            package_directory.rmdir()


def _find_obsolete_receipts(directory: RuntimeDirectory, runtime: Runtime) -> list[Path]:
    """Return the receipts of installed wheels that `runtime` does not include."""
    current_paths = {directory.get_receipt_path(wheel) for wheel in runtime.wheels}
    return [path for path in directory.receipt_directory.glob("*.json") if path not in current_paths]


def _find_damaged_receipts(directory: RuntimeDirectory, runtime: Runtime, monitor: ProgressMonitor) -> list[Path]:
    """Return the receipts that are unreadable, or that list a missing or modified file."""
    receipt_paths = [
        directory.get_receipt_path(wheel) for wheel in runtime.wheels if directory.get_receipt_path(wheel).is_file()
    ]
    damaged_paths = []
    for index, receipt_path in enumerate(receipt_paths):
        expected_crcs = _read_receipt(receipt_path)
        if not expected_crcs:
            damaged_paths.append(receipt_path)
        for name, expected_crc in expected_crcs.items():
            monitor.report_progress("Checking what is installed", index / len(receipt_paths))
            if not _has_crc(directory.site_packages / name, expected_crc):
                damaged_paths.append(receipt_path)
                break
    return damaged_paths


def _has_crc(path: Path, expected_crc: int) -> bool:
    crc = 0
    try:
        with path.open("rb") as file:
            while block := file.read(CRC_BLOCK_BYTES):
                crc = zlib.crc32(block, crc)
    except OSError:
        return False
    return crc == expected_crc
