"""A check of the installed torch, which the installer and the doctor run in a subprocess."""

import json
import sys

import torch

from timbrel.loader.device import get_cuda_error, resolve_device_config

MATRIX_SIZE = 256
MAX_RELATIVE_ERROR = 0.02


def main() -> None:
    """Verify a matmul on the default device and dtype, then print a JSON description of torch and the device."""
    device_config = resolve_device_config("auto", "auto")
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE, generator=torch.Generator().manual_seed(0))
    device_matrix = matrix.to(device_config.device, device_config.dtype)
    actual = (device_matrix @ device_matrix).cpu()
    expected = matrix.double() @ matrix.double()
    if not (actual - expected).norm() < MAX_RELATIVE_ERROR * expected.norm():  # also true for NaN
        sys.exit(f"a matrix multiplication on {device_config.description} gave a wrong result")
    result = {
        "version": torch.__version__,
        "cuda": torch.version.cuda,
        "device": device_config.description,
        "cuda_fault": get_cuda_error(),
    }
    print(json.dumps(result))
