"""The client of `teacher_server.py`, which runs the Piper voices that the starter is distilled from."""

import base64
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from timbrel.audio import Samples
from timbrel.errors import TimbrelError

SERVER_SCRIPT_PATH = Path(__file__).with_name("teacher_server.py")
# The Piper model for each built-in voice name.
TEACHERS = {
    "linda": "en/en_US/ljspeech/medium/en_US-ljspeech-medium",
    "john": "en/en_US/john/medium/en_US-john-medium",
    "cori": "en/en_GB/cori/high/en_GB-cori-high",
}


@dataclass(frozen=True)
class TeacherOutput:
    """A teacher's audio, with the phoneme symbols that it used and their durations."""

    phonemes: str
    durations_seconds: NDArray[np.float64]  # [symbols + 2], including the leading and the trailing silence
    samples: Samples
    sample_rate: int


class TeacherClient:
    """A context manager that starts the server process at the first request and waits for it on exit."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._process:
            self._process.communicate()

    def phonemize_text(self, text: str) -> str:
        return str(self._send_request(text=text)["phonemes"])

    def synthesize_text(self, teacher_name: str, text: str) -> TeacherOutput:
        return self.synthesize_phonemes(teacher_name, self.phonemize_text(text), length_scale=1.0)

    def synthesize_phonemes(self, teacher_name: str, phonemes: str, length_scale: float) -> TeacherOutput:
        """Synthesize `phonemes`. A `length_scale` above 1 gives slower speech."""
        response = self._send_request(voice=TEACHERS[teacher_name], phonemes=phonemes, length_scale=length_scale)
        return TeacherOutput(
            phonemes=response["phonemes"],
            durations_seconds=np.array(response["durations_seconds"]),
            samples=np.frombuffer(base64.b64decode(response["samples"]), "<f4").copy(),
            sample_rate=response["sample_rate"],
        )

    def _send_request(self, **request: object) -> Any:
        if self._process is None:
            command = [os.environ.get("UV", "uv"), "run", "--quiet", "--script", str(SERVER_SCRIPT_PATH)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        response_line = self._process.stdout.readline()
        if not response_line:
            raise TimbrelError(f"{SERVER_SCRIPT_PATH.name} exited without a response; its error message is above.")
        return json.loads(response_line)
