"""The Windows installer, under Wine."""

import re
import shutil
import subprocess

import pytest

from support.waiting import wait_until
from timbrel.audio.reader import read_audio

INSTALL_DIRECTORY = "C:\\Mes programmes\\Timbré"
TIMBREL_EXECUTABLE = f"{INSTALL_DIRECTORY}\\bin\\timbrel.exe"
GUI_COMMAND = (f"{INSTALL_DIRECTORY}\\python\\pythonw.exe", "-I", "-m", "timbrel_app", "open")
ABORTED_EXIT_STATUS = 2
WINE_VARIABLES = {
    "WINEDLLOVERRIDES": "ucrtbase,mscms=n,b;mscoree,mshtml,winedbg.exe=",
    "WINEDEBUG": "-all",
    "KMP_AFFINITY": "disabled",  # Wine lacks an API that OpenMP calls to set thread affinity
}
ICU_IMPORT_PATTERN = re.compile(rb"\0((?:ucnv|ucal|UCNV)_\w+)(?=\0)")
MSCMS_FUNCTIONS = ("OpenColorProfileW", "WcsCreateIccProfile", "GetColorProfileFromHandle", "CloseColorProfile")


@pytest.fixture
def chroot(create_chroot, gui):
    """A chroot with an initialized Wine prefix. It depends on `gui` because Wine needs the display."""
    chroot = create_chroot("trixie", "wine", "wine64", "fonts-dejavu-core", "libpulse0")
    chroot.run_command("wineboot", "-i", **WINE_VARIABLES)
    yield chroot
    chroot.run_command("wineserver", "-k", check=False)


def run_wine(chroot, *command, **options):
    return chroot.run_command("wine", *command, **WINE_VARIABLES, **options)


def run_installer(chroot, installer_path):
    """Run a silent installation, and return its exit status."""
    directory_arguments = f"/D={INSTALL_DIRECTORY}".split()  # NSIS does not accept quotes around /D
    return run_wine(chroot, f"/mnt/{installer_path.name}", "/S", *directory_arguments, check=False).returncode


def query_registry(chroot, key):
    return run_wine(chroot, "reg", "query", key, "/s").stdout


def install_missing_system_dlls(system32_directory, qt_core_path, scratch_directory):
    """Provide ICU and stubs of the color profile API. Qt imports both from Windows, and Wine lacks them."""
    icu_prefix = scratch_directory / "icu"
    options = ("--override-channels", "-c", "conda-forge", "--platform", "win-64")
    subprocess.run(["micromamba", "create", "-qy", "-p", icu_prefix, *options, "icu"], check=True)
    icu_paths = list((icu_prefix / "Library/bin").glob("icu[ud][ct]??.dll"))
    for path in icu_paths:
        shutil.copy(path, system32_directory)

    # Windows' ICU exports unversioned names, so forward those to conda-forge's versioned ones.
    icu_version = icu_paths[-1].stem[-2:]
    symbols = {symbol.decode() for symbol in ICU_IMPORT_PATTERN.findall(qt_core_path.read_bytes())}
    forwarders = [f"{symbol} = icuuc{icu_version}.{symbol}_{icu_version}\n" for symbol in symbols]
    stubs = [f"__declspec(dllexport) long long {name}() {{ return 0; }}\n" for name in MSCMS_FUNCTIONS]
    (scratch_directory / "icuuc.def").write_text("EXPORTS\n" + "".join(forwarders))
    (scratch_directory / "mscms.c").write_text("".join(stubs))
    compile_command = ("x86_64-w64-mingw32-gcc", "-shared", "-nostdlib", "-Wl,-e,0")
    for source_path in (scratch_directory / "icuuc.def", scratch_directory / "mscms.c"):
        dll_path = system32_directory / f"{source_path.stem}.dll"
        subprocess.run([*compile_command, source_path, "-o", dll_path], check=True)


def test_windows_installer_lifecycle(find_installer, chroot, gui, drag_and_drop, hash_user_data, tmp_path):
    installer_path = find_installer("*.exe")
    drive_c = chroot.home_directory / ".wine/drive_c"
    install_directory = drive_c / INSTALL_DIRECTORY.removeprefix("C:\\").replace("\\", "/")
    data_directory = drive_c / "users/zoe/AppData/Local/Timbrel"
    gui_command = chroot.build_command("wine", *GUI_COMMAND, **WINE_VARIABLES)

    assert run_installer(chroot, installer_path) == 0
    install_missing_system_dlls(drive_c / "windows/system32", next(install_directory.rglob("Qt6Core.dll")), tmp_path)
    assert list(drive_c.rglob("Start Menu/Programs/Timbrel.lnk"))
    assert "Mes programmes" in query_registry(chroot, "HKCU\\Environment")

    say_arguments = ("say", "Salt & pepper, 100%.", "--dtype", "int4", "-o", "C:\\take.wav")
    run_wine(chroot, TIMBREL_EXECUTABLE, *say_arguments, HF_HUB_OFFLINE="1")
    duration_seconds = len(read_audio(drive_c / "take.wav", 16_000, 60)) / 16_000
    assert 1 < duration_seconds < 6

    dropped_adapter = chroot.copy_adapter("storyteller")
    opened_adapter = chroot.copy_adapter("deeper")
    gui.launch_app(gui_command)
    drag_and_drop(gui.window_id, dropped_adapter)
    # Wine reads file associations only from HKLM. `start` then opens the file as Explorer would.
    run_wine(chroot, "reg", "copy", "HKCU\\Software\\Classes", "HKLM\\Software\\Classes", "/s", "/f")
    run_wine(chroot, "start", "/wait", "/unix", opened_adapter)
    gui.wait_for_enabled_adapters(data_directory, "my storyteller", "my deeper")
    gui.type_sample_text()
    gui.generate_speech()
    gui.save_screenshot("windows-speaking")
    assert run_installer(chroot, installer_path) == ABORTED_EXIT_STATUS  # the application is running
    gui.quit_app()
    gui.measure_startup("Wine", gui_command, 3, data_directory)

    (drive_c / "scene.txt").write_text("Hello there.")
    run_wine(chroot, TIMBREL_EXECUTABLE, "voices", "add", "Mine", "john")
    run_wine(chroot, TIMBREL_EXECUTABLE, "adapters", "add", f"Z:{dropped_adapter}")
    run_wine(chroot, TIMBREL_EXECUTABLE, "script", "C:\\scene.txt")
    print(run_wine(chroot, TIMBREL_EXECUTABLE, "doctor").stdout)
    expected_digests = hash_user_data(data_directory)

    obsolete_path = install_directory / "python/obsolete"
    obsolete_path.touch()
    assert run_installer(chroot, installer_path) == 0
    assert not obsolete_path.exists()
    run_wine(chroot, TIMBREL_EXECUTABLE, "say", "Hello.", "--voice", "Mine", "-o", "C:\\take.wav")

    (install_directory / "my notes.txt").touch()
    run_wine(chroot, f"{INSTALL_DIRECTORY}\\Uninstall Timbrel.exe", "/S")
    wait_until(lambda: [path.name for path in install_directory.iterdir()] == ["my notes.txt"])
    assert "Mes programmes" not in query_registry(chroot, "HKCU")
    assert list(drive_c.rglob("Timbrel.lnk")) == []
    assert hash_user_data(data_directory) == expected_digests
