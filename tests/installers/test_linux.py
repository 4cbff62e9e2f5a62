"""The Debian package and the portable tarball, in a minimal Debian 12."""

import subprocess
from pathlib import Path

from support.waiting import wait_until

M4A_PATH = Path(__file__).parents[1] / "app/john.m4a"
INTERRUPT_AFTER_BYTES = 10**8
RUNTIME_INSTALL_TIMEOUT_SECONDS = 1200
COMPILE_KERNELS_SCRIPT = (
    "from timbrel_app.installer.runtime import activate_runtime; activate_runtime(); "
    "from timbrel.ops.cuda.compiler import CompileTarget, compile_kernels; compile_kernels(CompileTarget(86, True))"
)


def build_older_package(deb_path, chroot):
    """Repack `deb_path` with a lower version and an additional file, and return its path in the chroot."""
    package_root = chroot.to_host_path("/tmp/older")
    subprocess.run(["dpkg-deb", "--raw-extract", deb_path, package_root], check=True)
    control_path = package_root / "DEBIAN/control"
    control_path.write_text(control_path.read_text().replace("Version: ", "Version: 0~"))
    (package_root / "opt/timbrel/obsolete").touch()
    subprocess.run(["dpkg-deb", "-Znone", "--build", package_root, chroot.to_host_path("/tmp/older.deb")], check=True)
    return "/tmp/older.deb"


def install_runtime_with_interruption(chroot, gui, data_directory):
    """Start the download in the open window, kill the application partway, and finish after a restart."""

    def get_downloaded_bytes():
        return sum(path.stat().st_size for path in data_directory.glob("runtime/downloads/*"))

    gui.save_screenshot("linux-set-up")
    gui.press_keys("space")  # the "Download and install" button has the focus
    wait_until(lambda: get_downloaded_bytes() > INTERRUPT_AFTER_BYTES)
    gui.process.kill()
    gui.process.wait()
    gui.launch_app(chroot.build_command("timbrel"))
    gui.save_screenshot("linux-set-up-again")
    gui.press_keys("space")
    wait_until(lambda: list(data_directory.glob("runtime/*/ready")), RUNTIME_INSTALL_TIMEOUT_SECONDS)


def check_cli_commands(chroot, adapter_path):
    """Create a voice, a library adapter and a project, and run the commands that need native libraries."""
    (chroot.home_directory / "scene.txt").write_text("Hello there.")
    chroot.to_host_path("/tmp/john.m4a").write_bytes(M4A_PATH.read_bytes())
    chroot.run_command("timbrel", "voices", "add", "Mine", "john")
    chroot.run_command("timbrel", "adapters", "add", adapter_path)
    chroot.run_command("timbrel", "script", "scene.txt")
    chroot.run_command("timbrel", "doctor")
    chroot.run_command("timbrel", "say", "Hello.", "--dtype", "int4", "-o", "int4.wav")
    interpreter_name = next(chroot.to_host_path("/opt/timbrel/python/bin").iterdir()).name
    interpreter = f"/opt/timbrel/python/bin/{interpreter_name}"
    chroot.run_command(interpreter, "-I", "-c", COMPILE_KERNELS_SCRIPT)
    chroot.run_command(interpreter, "-I", "-m", "timbrel_app.audio.qt_decoder", "/tmp/john.m4a", "9")


def check_desktop_integration(chroot):
    chroot.run_apt("install", "shared-mime-info", "desktop-file-utils")
    chroot.run_command("desktop-file-validate", "/usr/share/applications/timbrel.desktop")
    mime_cache = chroot.to_host_path("/usr/share/applications/mimeinfo.cache").read_text()
    assert "application/x-safetensors=timbrel.desktop" in mime_cache
    assert "*.safetensors" in chroot.to_host_path("/usr/share/mime/globs").read_text()


def check_portable_tarball(chroot, gui, tarball_path):
    """The portable copy reuses the runtime that the package downloaded."""
    desktop_entry = ".local/share/applications/timbrel.desktop"
    chroot.run_command("tar", "xf", f"/mnt/{tarball_path.name}")
    chroot.run_command("timbrel/add-to-menu")
    chroot.run_command("desktop-file-validate", desktop_entry)
    gui.launch_app(chroot.build_command(".local/bin/timbrel"))
    gui.generate_speech()
    gui.quit_app()
    chroot.run_command("timbrel/add-to-menu", "--remove")
    assert not (chroot.home_directory / desktop_entry).exists()


def test_linux_package_lifecycle(find_installer, create_chroot, gui, drag_and_drop, hash_user_data):
    chroot = create_chroot("bookworm")
    deb_path = find_installer("*.deb")
    chroot.run_apt("install", build_older_package(deb_path, chroot))
    data_directory = chroot.home_directory / ".local/share/Timbrel"
    dropped_adapter = chroot.copy_adapter("storyteller")
    opened_adapter = chroot.copy_adapter("deeper")

    gui.launch_app(chroot.build_command("timbrel", PYTHONHOME="/nowhere"))
    drag_and_drop(gui.window_id, dropped_adapter)
    gui.wait_for_enabled_adapters(data_directory, "my storyteller")
    install_runtime_with_interruption(chroot, gui, data_directory)
    gui.type_sample_text()
    chroot.run_command("timbrel", "open", "--", opened_adapter)
    gui.wait_for_enabled_adapters(data_directory, "my storyteller", "my deeper")
    gui.generate_speech()
    gui.save_screenshot("linux-speaking")
    gui.quit_app()
    gui.measure_startup("Linux", chroot.build_command("timbrel"), 5, data_directory)

    check_cli_commands(chroot, dropped_adapter)
    assert not (data_directory / "logs").exists()
    expected_digests = hash_user_data(data_directory)

    chroot.run_apt("install", f"/mnt/{deb_path.name}")
    assert not chroot.to_host_path("/opt/timbrel/obsolete").exists()
    chroot.run_command("timbrel", "say", "Hello.", "--voice", "Mine", "-o", "take.wav", HF_HUB_OFFLINE="1")
    check_desktop_integration(chroot)

    chroot.run_apt("purge", "timbrel")
    for directory in ("/opt", "/usr"):
        assert list(chroot.to_host_path(directory).rglob("*timbrel*")) == []

    check_portable_tarball(chroot, gui, find_installer("*.tar.gz"))
    assert hash_user_data(data_directory) == expected_digests
