"""Builds the Debian package and the portable tarball."""

import shutil
import tarfile
from pathlib import Path

from installers.bundle import ICON_PATH, Bundle, write_icon
from installers.targets import MIN_GLIBC_MINOR_VERSION, PROJECT_ROOT, PROJECT_VERSION, run_command
from timbrel.utils.files import get_directory_size

RESOURCE_DIRECTORY = PROJECT_ROOT / "packaging/linux"
# Each source file, and its destination directory under `share/`.
DESKTOP_FILES = {
    ICON_PATH: "icons/hicolor/scalable/apps",
    RESOURCE_DIRECTORY / "timbrel.desktop": "applications",
    RESOURCE_DIRECTORY / "timbrel.xml": "mime/packages",
}


def build_installers(bundle: Bundle, scratch_directory: Path, output_directory: Path) -> list[Path]:
    """Write the `.deb` and the `.tar.gz` and return their paths. This moves `bundle.directory`."""
    bundle.write_launcher(bundle.directory / "timbrel", "python")
    _write_desktop_files(bundle.directory / "share")
    tarball_path = _build_tarball(bundle, output_directory)
    deb_path = _build_deb(bundle, scratch_directory / "deb", output_directory)
    return [deb_path, tarball_path]


def _write_desktop_files(share_directory: Path) -> None:
    write_icon(share_directory / "icons/hicolor/256x256/apps/timbrel.png", 256)
    for source, subdirectory in DESKTOP_FILES.items():
        (share_directory / subdirectory).mkdir(parents=True)
        shutil.copyfile(source, share_directory / subdirectory / source.name)


def _build_tarball(bundle: Bundle, output_directory: Path) -> Path:
    tarball_path = output_directory / f"timbrel-{PROJECT_VERSION}-linux-x86_64.tar.gz"
    with tarfile.open(tarball_path, "w:gz", compresslevel=6) as tarball:
        tarball.add(bundle.directory, "timbrel", filter=_reset_owner)
        tarball.add(RESOURCE_DIRECTORY / "add-to-menu", "timbrel/add-to-menu", filter=_reset_owner)
    return tarball_path


def _build_deb(bundle: Bundle, package_root: Path, output_directory: Path) -> Path:
    for subdirectory in ("DEBIAN", "opt", "usr/bin"):
        (package_root / subdirectory).mkdir(parents=True)
    (bundle.directory / "share").rename(package_root / "usr/share")
    (package_root / "usr/share/doc/timbrel").mkdir(parents=True)
    shutil.copyfile(bundle.directory / "LICENCE.txt", package_root / "usr/share/doc/timbrel/copyright")
    bundle.directory.rename(package_root / "opt/timbrel")
    (package_root / "usr/bin/timbrel").symlink_to("/opt/timbrel/timbrel")

    size_kib = get_directory_size(package_root) // 1024
    template = (RESOURCE_DIRECTORY / "control").read_text()
    control = template.format(version=PROJECT_VERSION, size=size_kib, glibc=MIN_GLIBC_MINOR_VERSION)
    (package_root / "DEBIAN/control").write_text(control)

    deb_path = output_directory / f"timbrel_{PROJECT_VERSION}_amd64.deb"
    run_command("dpkg-deb", "--root-owner-group", "-Zzstd", "-z9", "--build", package_root, deb_path)
    return deb_path


def _reset_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="root", gname="root", deep=False)
