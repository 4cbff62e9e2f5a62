"""Decides what setup installs on this machine, and describes it for both the window and the command line."""

from dataclasses import dataclass

from timbrel_app.installer.gpu import GpuInfo
from timbrel_app.installer.runtime import Runtime, RuntimeDirectory, load_runtimes, select_runtime
from timbrel_app.installer.torch_probe import TorchProbeResult
from timbrel_app.installer.wheels import DISK_SPACE_FACTOR


@dataclass(frozen=True)
class InstallPlan:
    """The runtime to install for a GPU, or None if the bundled torch is the best choice.

    The window stores the two summaries to remember that it has shown this plan, so rewording one shows it again.
    """

    gpu: GpuInfo
    runtime: Runtime | None
    is_installed: bool
    download_bytes: int

    @classmethod
    def from_gpu(cls, gpu: GpuInfo) -> InstallPlan:
        runtime = select_runtime(is_gpu_usable=not gpu.error_message)
        directory = RuntimeDirectory()
        missing_wheels = directory.list_missing_wheels(runtime) if runtime else []
        is_installed = runtime == directory.get_installed_runtime()
        return cls(gpu, runtime, is_installed, sum(wheel.size for wheel in missing_wheels))

    @property
    def hardware_summary(self) -> str:
        if self.gpu.error_message:
            return f"Timbrel will speak on this computer's CPU. {self.gpu.error_message}"
        summary = f"Found {self.gpu.name}, with driver {self.gpu.driver_version}."
        if "cuda" not in load_runtimes():
            summary += " This build of Timbrel cannot use it."
        return summary

    @property
    def download_summary(self) -> str:
        if self.runtime is None or self.is_installed:
            return "There is nothing to download."
        device = "the CPU" if self.gpu.error_message else "this card"
        download_gb = self.download_bytes / 1e9
        summary = (
            f"Timbrel needs PyTorch to run on {device}. The download is {download_gb:.1f} GB, and needs "
            f"{DISK_SPACE_FACTOR * download_gb:.1f} GB free in {RuntimeDirectory().root}."
        )
        if self.runtime.name == "cuda":
            summary += " It includes NVIDIA's libraries, under NVIDIA's licence."
        return summary

    def describe_result(self, probe_result: TorchProbeResult) -> str:
        """Describe a finished installation, including the reason if it cannot use CUDA."""
        if not probe_result.cuda_error:
            return f"Timbrel is ready. It passed a test on {probe_result.device}."
        reason = self.gpu.error_message or f"CUDA failed: {probe_result.cuda_error}"
        return f"Timbrel is ready, and speaks on the CPU. {reason}"
