"""Collects the licenses of all bundled packages into one file."""

import re
from dataclasses import dataclass
from importlib.metadata import Distribution, distributions
from pathlib import Path

from installers.targets import PROJECT_ROOT

PREFACE = """\
Timbrel includes the software below, each under its own licence.

Qt, PySide6, FFmpeg, libsndfile, soxr and num2words are under the GNU LGPL, whose text is at the end, with the GPL that
it refers to. They are separate, unchanged files in the "python" folder, and you may replace them with your own builds.
Their source is at the addresses given here and, for Qt's FFmpeg, at https://ffmpeg.org.
"""
SEPARATOR = "=" * 100
GNU_LICENSE_DIRECTORY = PROJECT_ROOT / "packaging/licenses"
LICENSE_FILENAME_PATTERN = re.compile(r"licen[cs]e|copying|notice", re.IGNORECASE)
GPL_PATTERN = re.compile(r"A?GPL|GNU (?:Affero )?General")


@dataclass(frozen=True)
class LicenseNotice:
    """The license of one bundled package."""

    package_name: str
    version: str
    license_name: str
    license_files: list[Path]
    url: str = ""


def collect_license_notices(site_packages: Path) -> list[LicenseNotice]:
    """Return a notice for each distribution that is installed in `site_packages`."""
    return [_read_license_notice(distribution) for distribution in distributions(path=[str(site_packages)])]


def write_license_file(path: Path, notices: list[LicenseNotice]) -> None:
    """Write an index of `notices`, their license texts and the GNU licenses. Exits if a package is under the GPL."""
    notices = sorted(notices, key=lambda notice: notice.package_name.lower())
    if gpl_packages := [notice.package_name for notice in notices if GPL_PATTERN.match(notice.license_name)]:
        raise SystemExit(f"Cannot bundle packages that are under the GPL: {', '.join(gpl_packages)}")
    sections = [PREFACE]
    for notice in notices:
        sections.append(f"{notice.package_name} {notice.version}: {notice.license_name} {notice.url}".rstrip())
    for notice in notices:
        sections += [_format_license_text(notice.package_name, license_file) for license_file in notice.license_files]
    sections += [_format_license_text("GNU", license_file) for license_file in sorted(GNU_LICENSE_DIRECTORY.iterdir())]
    path.write_text("\n".join(sections), "utf-8")


def _read_license_notice(distribution: Distribution) -> LicenseNotice:
    metadata = distribution.metadata
    paths = (Path(str(file.locate())) for file in distribution.files or ())
    license_files = [
        path for path in paths if LICENSE_FILENAME_PATTERN.match(path.name) and path.is_file() and path.suffix != ".py"
    ]
    classifier_licenses = [
        classifier.rpartition(":: ")[2]
        for classifier in metadata.get_all("Classifier", [])
        if classifier.startswith("License")
    ]
    license_field = metadata.get("License", "").split("\n")[0]
    license_name = metadata.get("License-Expression") or ", ".join(classifier_licenses) or license_field
    url = metadata.get("Home-page") or metadata.get("Project-URL", "").rpartition(" ")[2]
    return LicenseNotice(distribution.name, distribution.version, license_name, license_files, url)


def _format_license_text(owner: str, license_file: Path) -> str:
    license_text = license_file.read_text("utf-8", "replace")
    return f"\n{SEPARATOR}\n{owner}: {license_file.name}\n{SEPARATOR}\n{license_text}"
