"""Builds the zipped application bundle for Apple silicon."""

import os
import plistlib
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from installers.bundle import Bundle, write_icon
from installers.mach_o import get_signature_error
from installers.targets import MIN_MACOS_VERSION, PROJECT_VERSION

README_TEXT = """\
This build has not yet been run on a Mac. Its structure and its programs' signatures were checked on another system.

It is not notarized. Move Timbrel to Applications and open it. When macOS refuses, choose Open Anyway under
System Settings > Privacy & Security. If it does not start, run Timbrel from its source with: uv run timbrel
"""
INFO_PLIST = {
    "CFBundleName": "Timbrel",
    "CFBundleIdentifier": "app.timbrel.Timbrel",
    "CFBundleExecutable": "timbrel",
    "CFBundleIconFile": "timbrel.icns",
    "CFBundlePackageType": "APPL",
    "CFBundleVersion": PROJECT_VERSION,
    "CFBundleShortVersionString": PROJECT_VERSION,
    "LSMinimumSystemVersion": MIN_MACOS_VERSION,
    "LSArchitecturePriority": ["arm64"],
    "NSHighResolutionCapable": True,
    "NSMicrophoneUsageDescription": "Timbrel records a voice only when you press Record.",
    "CFBundleDocumentTypes": [
        {
            "CFBundleTypeName": "Voice adapter or model",
            "CFBundleTypeExtensions": ["safetensors", "gguf"],
            "CFBundleTypeRole": "Viewer",
            "LSHandlerRank": "Alternate",
        }
    ],
}


def build_installers(bundle: Bundle, scratch_directory: Path, output_directory: Path) -> list[Path]:
    """Write the zipped `Timbrel.app` and return its path. This moves `bundle.directory`.

    Exits if a binary has a missing or invalid code signature.
    """
    contents_directory = scratch_directory / "Timbrel.app/Contents"
    contents_directory.mkdir(parents=True)
    bundle.directory.rename(contents_directory / "Resources")
    bundle.write_launcher(contents_directory / "MacOS/timbrel", "../Resources/python")
    write_icon(contents_directory / "Resources/timbrel.icns", 512)
    (contents_directory / "Info.plist").write_bytes(plistlib.dumps(INFO_PLIST))

    archive_path = output_directory / f"timbrel-{PROJECT_VERSION}-macos-arm64-untested.zip"
    with ZipFile(archive_path, "w", ZIP_DEFLATED) as archive:
        archive.writestr("Read me.txt", README_TEXT)
        for path in sorted(contents_directory.rglob("*")):
            _add_to_archive(archive, path, path.relative_to(scratch_directory).as_posix())
    return [archive_path]


def _add_to_archive(archive: ZipFile, path: Path, member_name: str) -> None:
    if path.is_symlink():
        link_info = ZipInfo(member_name)
        link_info.external_attr = path.lstat().st_mode << 16  # the high 16 bits hold the Unix mode
        archive.writestr(link_info, os.fsencode(path.readlink()))
    elif path.is_file():
        if error_message := get_signature_error(path.read_bytes()):
            raise SystemExit(f"Apple silicon would reject {member_name}: {error_message}.")
        archive.write(path, member_name)
