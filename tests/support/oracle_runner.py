"""Running the scripts in oracles/, each in the environment that its inline metadata declares."""

import os
import subprocess
from pathlib import Path

ORACLES_DIRECTORY = Path(__file__).parent / "oracles"


def run_oracle(script_name, output_directory, timbrel_outputs):
    """Run a script that writes reference files to `output_directory`, and evaluates the paths `timbrel_outputs`."""
    uv = os.environ.get("UV", "uv")
    script_path = ORACLES_DIRECTORY / script_name
    subprocess.run([uv, "run", "--quiet", "--script", script_path, output_directory, *timbrel_outputs], check=True)
