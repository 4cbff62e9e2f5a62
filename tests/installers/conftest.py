"""Fixtures for testing the installers: minimal Debian chroots, and a driver for the installed GUI."""

import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from support.desktop import read_recording
from support.waiting import wait_until
from timbrel.library.adapters import BUILT_IN_ADAPTERS_DIRECTORY

CACHE_DIRECTORY = Path(tempfile.gettempdir(), "timbrel-roots")
COMMAND_TIMEOUT_SECONDS = 300
SPEECH_TIMEOUT_SECONDS = 180
EXIT_TIMEOUT_SECONDS = 60
SAMPLE_TEXT = "The ferry leaves at dawn, so pack your bag tonight."
MIN_SPEECH_AMPLITUDE = 0.05
USER_NAME = "zoe"
USER_HOME = "/home/Zoë 山田"
USER_DATA_SUBDIRECTORIES = {"voices", "adapters", "projects"}
CHROOT_SCRIPT = """set -e; root=$1; shift
mount -t proc proc "$root/proc"; mount --rbind /dev "$root/dev"; mount -o bind,ro /sys "$root/sys"
mount -o bind,ro "$TIMBREL_INSTALLERS" "$root/mnt"
[ -z "$PULSE_SERVER" ] || mount --bind "${PULSE_SERVER#unix:}" "$root/run/pulse"
exec chroot "$@"
"""
SCREENSHOT_SCRIPT = (
    "import sys; from PySide6.QtGui import *; QGuiApplication([]).primaryScreen().grabWindow(0).save(sys.argv[1])"
)


class DebianChroot:
    """A copy of a cached minimal Debian, with an unprivileged user, the host's certificates and installers in /mnt."""

    def __init__(self, suite, packages, directory):
        cached_directory = CACHE_DIRECTORY / "-".join([suite, *packages])
        if not cached_directory.exists():
            self._bootstrap_cache(suite, packages, cached_directory)
        subprocess.run(["cp", "-a", cached_directory, directory], check=True)
        self._attach_directory(directory)
        self.run_command("useradd", "--create-home", "--home-dir", USER_HOME, USER_NAME, user="root")
        self.home_directory = self.to_host_path(USER_HOME)

    def _bootstrap_cache(self, suite, packages, cached_directory):
        partial_directory = cached_directory.with_suffix(".part")
        shutil.rmtree(partial_directory, ignore_errors=True)
        partial_directory.mkdir(parents=True)
        command = ["debootstrap", "--variant=minbase", suite, partial_directory]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        self._attach_directory(partial_directory)
        self.run_apt("install", *packages)
        partial_directory.rename(cached_directory)

    def _attach_directory(self, directory):
        """Make `directory` the root, and copy the host's network configuration into it."""
        self.directory = directory
        self.to_host_path("/run/pulse").touch()
        for path in ("/etc/resolv.conf", "/etc/hosts"):
            self.to_host_path(path).write_bytes(Path(path).read_bytes())
        shutil.copyfile("/etc/ssl/certs/ca-certificates.crt", self.to_host_path("/etc/host-certificates.crt"))

    def to_host_path(self, chroot_path):
        return self.directory / str(chroot_path).lstrip("/")

    def build_command(self, *command, user=USER_NAME, **variables):
        """Return the host command that runs `command` in the chroot, with a clean environment plus `variables`."""
        home_directory = USER_HOME if user == USER_NAME else "/root"
        variables |= {
            "HOME": home_directory,
            "LANG": "C.UTF-8",
            "PATH": "/usr/sbin:/usr/bin",
            "DISPLAY": os.environ.get("DISPLAY", ""),
            "PULSE_SERVER": "unix:/run/pulse",
            "SSL_CERT_FILE": "/etc/host-certificates.crt",
            "DEBIAN_FRONTEND": "noninteractive",
        }
        assignments = [f"{name}={value}" for name, value in variables.items()]
        unshare_command = ["unshare", "-m", "sh", "-c", CHROOT_SCRIPT, "sh", self.directory]
        chroot_arguments = [f"--userspec={user}:{user}", self.directory]
        return [*unshare_command, *chroot_arguments, "env", "-i", "-C", home_directory, *assignments, *command]

    def run_command(self, *command, check=True, **options):
        """Run `command` in the chroot and return its `CompletedProcess`. `options` go to `build_command`."""
        host_command = self.build_command(*command, **options)
        result = subprocess.run(
            host_command, capture_output=True, errors="replace", timeout=COMMAND_TIMEOUT_SECONDS, check=False
        )
        if check:
            assert result.returncode == 0, result.stdout + result.stderr
        return result

    def run_apt(self, *arguments):
        self.run_command("apt-get", "-qq", "--yes", "--no-install-recommends", *arguments, user="root")

    def copy_adapter(self, name):
        """Copy a built-in adapter to the user's home, like a download, and return its weights' path in the chroot."""
        source_directory = next((BUILT_IN_ADAPTERS_DIRECTORY / name).glob("*/"))
        shutil.copytree(source_directory, self.home_directory / f"my {name}")
        return f"{USER_HOME}/my {name}/adapter_model.safetensors"


class GuiDriver:
    """Controls an installed Timbrel through xdotool, and observes it through its audio output and its state file."""

    def __init__(self, run_xdotool, recording_path, start_process):
        self._run_xdotool = run_xdotool
        self._recording_path = recording_path
        self._start_process = start_process

    def launch_app(self, command):
        """Start `command`, and wait until its window is active."""
        self.launch_time = time.monotonic()
        self.process = self._start_process(*command)
        self.window_id = wait_until(
            lambda: self._run_xdotool("search", "--onlyvisible", "--name", "^Timbrel$"),
            COMMAND_TIMEOUT_SECONDS,
            interval_seconds=0.02,
        )
        wait_until(lambda: self._run_xdotool("getactivewindow") == self.window_id, interval_seconds=0.01)

    def quit_app(self):
        self.press_keys("ctrl+q")
        assert self.process.wait(EXIT_TIMEOUT_SECONDS) == 0

    def press_keys(self, *keys):
        self._run_xdotool("windowactivate", "--sync", self.window_id, "key", *keys)

    def type_sample_text(self):
        self._run_xdotool("mousemove", "--window", self.window_id, 200, 400, "click", 1, "type", SAMPLE_TEXT)

    def generate_speech(self):
        """Press Generate, and wait until the sound server receives speech."""
        start_sample = self._recording_path.stat().st_size // np.dtype(np.float32).itemsize
        self.press_keys("ctrl+Return")

        def has_speech():
            new_samples = read_recording(self._recording_path)[start_sample:]
            return np.abs(new_samples).max(initial=0) > MIN_SPEECH_AMPLITUDE

        wait_until(has_speech, SPEECH_TIMEOUT_SECONDS, interval_seconds=0.02)

    def save_screenshot(self, name):
        subprocess.run([sys.executable, "-c", SCREENSHOT_SCRIPT, CACHE_DIRECTORY / f"{name}.png"], check=True)

    def wait_for_enabled_adapters(self, data_directory, *names):
        """Wait until the saved stack has an enabled entry whose path contains each of `names`."""
        state_path = data_directory / "window.json"

        def are_enabled():
            entries = json.loads(state_path.read_bytes())["rack"] if state_path.exists() else []
            enabled_paths = " ".join(entry["path"] for entry in entries if entry["enabled"])
            return all(name in enabled_paths for name in names)

        wait_until(are_enabled)

    def measure_startup(self, label, command, run_count, data_directory):
        """Print the median start-up latencies with no adapter. They depend on the machine, so they are not asserted."""
        state_path = data_directory / "window.json"
        state = json.loads(state_path.read_bytes())
        state["rack"] = [entry for entry in state["rack"] if not entry["enabled"]]
        state_path.write_text(json.dumps(state))
        window_latencies = []
        speech_latencies = []
        for _ in range(run_count):
            self.launch_app(command)
            window_latencies.append(time.monotonic() - self.launch_time)
            self.generate_speech()
            speech_latencies.append(time.monotonic() - self.launch_time)
            self.quit_app()
            time.sleep(1)
        print(
            f"\n{label}: window after {statistics.median(window_latencies):.2f} s, "
            f"speech after {statistics.median(speech_latencies):.2f} s (median of {run_count})"
        )


@pytest.fixture(scope="session")
def find_installer():
    """A function from a glob pattern to an installer's path. The checksums are verified first."""
    directory = Path(os.environ["TIMBREL_INSTALLERS"])
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=directory, check=True)
    return lambda pattern: next(directory.glob(pattern))


@pytest.fixture
def create_chroot(tmp_path):
    yield lambda suite, *packages: DebianChroot(suite, packages, tmp_path / "root")
    shutil.rmtree(tmp_path / "root", ignore_errors=True)


@pytest.fixture
def gui(desktop, sound_server, start_process):
    _, recording_path = sound_server
    return GuiDriver(desktop, recording_path, start_process)


@pytest.fixture
def hash_user_data():
    """A function from a data directory to the digest of each voice, adapter and project file. None may be empty."""

    def hash_files(data_directory):
        digests = {}
        for subdirectory in USER_DATA_SUBDIRECTORIES:
            paths = [path for path in (data_directory / subdirectory).rglob("*") if path.is_file()]
            assert paths, f"{subdirectory} has no files"
            digests |= {path: hashlib.sha256(path.read_bytes()).digest() for path in paths}
        return digests

    return hash_files
