"""A fake machine for the installer's GPU detection."""

from timbrel_app.installer import gpu


class FakeGpuHost:
    """Replaces PATH and the PCI device directory with `directory`, so that no GPU is detected until one is added."""

    def __init__(self, directory, monkeypatch):
        self._directory = directory
        directory.mkdir()
        monkeypatch.setenv("PATH", str(directory))
        monkeypatch.setattr(gpu, "PCI_DEVICES_DIRECTORY", directory)

    def install_nvidia_smi(self, output):
        executable = self._directory / "nvidia-smi"
        executable.write_text(f"#!/bin/sh\necho '{output}'\n")
        executable.chmod(0o755)

    def add_pci_gpu(self):
        device = self._directory / "0000:01:00.0"
        device.mkdir()
        (device / "vendor").write_text("0x10de\n")
        (device / "class").write_text("0x030000\n")
