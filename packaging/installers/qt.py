"""Prunes PySide6 to the files that Timbrel loads. Some of the other Qt modules are available only under the GPL."""

import re
from pathlib import Path

from installers.targets import remove_path

REQUIRED_MODULES = ("Core", "Gui", "Widgets", "Network", "Multimedia")
REQUIRED_DIRECTORIES = ("Qt", "plugins", "support")
REQUIRED_PLUGIN_PATTERN = re.compile(
    r"platforms/(?:lib)?q(?:xcb|wayland|windows|cocoa|offscreen)\.|imageformats/(?:lib)?q(?:svg|ico|icns)\."
    r"|platforminputcontexts/(?!.*virtualkeyboard)|multimedia/.*ffmpeg|iconengines/|platformthemes/|styles/"
    r"|wayland-(?:shell-integration|decoration-client)/"
)
GPL_ONLY_PATTERN = re.compile(
    r"Charts|Graphs|DataVisualization|Quick3D|VirtualKeyboard|Compositor|HttpServer|NetworkAuth"
)
# Matches a Qt library's name in a filename or in a binary's import table.
LIBRARY_NAME_PATTERN = re.compile(rb"Qt6(\w+)(?:\.so|\.dll)|Qt(\w+)\.framework")
EXCLUDED_LIBRARY_PATTERN = re.compile(
    r"opengl32sw|pyside6qml|^lib(?:av|sw)\w+(?:\.so|\.dylib|[.\w]*\.\d+\.\d+\.\d+(?:\.dylib)?)$"
)


def prune_qt(pyside_directory: Path) -> None:
    """Delete the modules, plugins and libraries that Timbrel never loads. Exits if it links a GPL-only library."""
    # The Linux and macOS wheels keep Qt in a subdirectory; the Windows wheel has it at the top level.
    has_qt_subdirectory = (pyside_directory / "Qt").is_dir()
    qt_directory = pyside_directory / "Qt" if has_qt_subdirectory else pyside_directory
    for path in {*pyside_directory.iterdir(), *qt_directory.iterdir()}:
        if not _is_required(path, pyside_directory):
            remove_path(path)

    plugin_directory = qt_directory / "plugins"
    for path in list(plugin_directory.glob("*/*")):
        if not REQUIRED_PLUGIN_PATTERN.match(path.relative_to(plugin_directory).as_posix()):
            remove_path(path)

    library_paths = list((qt_directory / "lib").iterdir() if has_qt_subdirectory else qt_directory.glob("*.dll"))
    root_binaries = [*pyside_directory.glob("Qt*.so"), *pyside_directory.glob("Qt*.pyd"), *plugin_directory.glob("*/*")]
    unlinked_paths = _find_unlinked_libraries(library_paths, root_binaries)
    excluded_paths = [path for path in library_paths if EXCLUDED_LIBRARY_PATTERN.search(path.name)]
    for path in {*unlinked_paths, *excluded_paths}:
        remove_path(path)


def _find_unlinked_libraries(library_paths: list[Path], root_binaries: list[Path]) -> list[Path]:
    """Return the Qt libraries that none of `root_binaries` links, directly or transitively."""
    unlinked_libraries = {}
    for path in library_paths:
        if match := LIBRARY_NAME_PATTERN.search(path.name.encode()):
            unlinked_libraries[_get_library_name(match)] = path
    pending_binaries = list(root_binaries)
    while pending_binaries:
        binary_path = pending_binaries.pop()
        linked_names = set(map(_get_library_name, LIBRARY_NAME_PATTERN.finditer(binary_path.read_bytes())))
        for name in linked_names & unlinked_libraries.keys():
            if GPL_ONLY_PATTERN.search(name):
                raise SystemExit(f"{binary_path.name} links Qt {name}, which is available only under the GPL.")
            path = unlinked_libraries.pop(name)
            is_framework = path.is_dir()
            pending_binaries.append(path / "Versions/A" / path.stem if is_framework else path)
    return list(unlinked_libraries.values())


def _get_library_name(match: re.Match[bytes]) -> str:
    return (match[1] or match[2]).decode()


def _is_required(path: Path, pyside_directory: Path) -> bool:
    """Return whether to keep a top-level entry of `pyside_directory` or of its `Qt` subdirectory."""
    if path.is_dir():
        return path.name in REQUIRED_DIRECTORIES or (path.name == "lib" and path.parent != pyside_directory)
    if match := re.fullmatch(r"Qt(\w+)\.(?:abi3\.so|pyd)", path.name):
        return match[1] in REQUIRED_MODULES
    is_code = bool(re.search(r"\.(?:py|dll|dylib)$|\.so\b", path.name))
    return is_code and not EXCLUDED_LIBRARY_PATTERN.search(path.name)
