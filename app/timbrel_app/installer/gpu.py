"""Detects an NVIDIA GPU and its driver without importing torch."""

import csv
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# CUDA 13's requirements.
MIN_DRIVER_VERSION = 580
MIN_COMPUTE_CAPABILITY = 7.5
INSTALL_DRIVER_ADVICE = f"Install NVIDIA's driver {MIN_DRIVER_VERSION} or newer, and restart the computer."

PCI_DEVICES_DIRECTORY = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR_ID = "0x10de"
DISPLAY_CLASS_PREFIX = "0x03"
GENERIC_GPU_NAME = "NVIDIA card"

NVIDIA_SMI_QUERIES = ("name,driver_version,compute_cap", "name,driver_version")  # old drivers lack compute_cap
NVIDIA_SMI_TIMEOUT_SECONDS = 20
CREATE_NO_WINDOW = getattr(subprocess, "CREATE_NO_WINDOW", 0)  # defined only on Windows


@dataclass(frozen=True)
class GpuInfo:
    """A GPU and its driver. `name` is empty if there is no NVIDIA GPU."""

    name: str = ""
    driver_version: str = ""
    compute_capability: float | None = None

    @property
    def hardware_error(self) -> str | None:
        if not self.name:
            return "No NVIDIA card was found."
        if self.compute_capability is not None and self.compute_capability < MIN_COMPUTE_CAPABILITY:
            return f"The {self.name} is too old. CUDA needs a GTX 16 or RTX 20 card, or a newer one."
        return None

    @property
    def driver_error(self) -> str | None:
        major_version = re.match(r"\d+", self.driver_version)
        if not major_version:
            return "The NVIDIA card has no working driver."
        if int(major_version[0]) < MIN_DRIVER_VERSION:
            return f"The card's driver, {self.driver_version}, is too old."
        return None

    @property
    def error_message(self) -> str | None:
        """The reason that CUDA cannot use this GPU, with advice, or None if it can."""
        if self.hardware_error:
            return self.hardware_error
        if self.driver_error:
            return f"{self.driver_error} {INSTALL_DRIVER_ADVICE}"
        return None


def detect_gpu() -> GpuInfo:
    """Return the GPU with the highest compute capability. Without a working nvidia-smi, the PCI bus is searched."""
    executable = shutil.which("nvidia-smi")
    if not executable:
        return GpuInfo(GENERIC_GPU_NAME if _has_nvidia_pci_device() else "")
    for query in NVIDIA_SMI_QUERIES:
        with suppress(OSError, subprocess.SubprocessError, ValueError):
            return max(_query_gpus(executable, query), key=lambda gpu: gpu.compute_capability or 0)
    # Where sysfs does not exist, the presence of nvidia-smi is the only evidence of a GPU.
    has_gpu = _has_nvidia_pci_device() or not PCI_DEVICES_DIRECTORY.exists()
    return GpuInfo(GENERIC_GPU_NAME if has_gpu else "")


def _query_gpus(executable: str, query: str) -> list[GpuInfo]:
    output = subprocess.check_output(
        [executable, f"--query-gpu={query}", "--format=csv,noheader"],
        timeout=NVIDIA_SMI_TIMEOUT_SECONDS,
        errors="replace",
        creationflags=CREATE_NO_WINDOW,
    )
    gpus = []
    for name, driver_version, *optional_fields in csv.reader(output.splitlines(), skipinitialspace=True):
        compute_capability = float(optional_fields[0]) if optional_fields else None
        gpus.append(GpuInfo(name, driver_version, compute_capability))
    return gpus


def _has_nvidia_pci_device() -> bool:
    with suppress(OSError):
        return any(
            (device / "vendor").read_text().strip() == NVIDIA_VENDOR_ID
            and (device / "class").read_text().startswith(DISPLAY_CLASS_PREFIX)
            for device in PCI_DEVICES_DIRECTORY.iterdir()
        )
    return False
