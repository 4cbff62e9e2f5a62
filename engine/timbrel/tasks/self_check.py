"""Checks that a model works: it speaks a sentence, and Whisper transcribes the result."""

from dataclasses import dataclass

from timbrel.models.asr.verification import compute_text_similarity
from timbrel.models.interface import SpeechModel
from timbrel.take import Take
from timbrel.tasks.reference_audio import create_normalized_clip, transcribe_clip
from timbrel.types.request import Request
from timbrel.utils.progress import ProgressMonitor

SELF_CHECK_REQUEST = Request("We meet at the station on Monday.", "linda", seed=1)
MIN_SIMILARITY = 0.8
MAX_QUOTED_CHARS = 200


@dataclass(frozen=True)
class SelfCheckResult:
    """The take of `SELF_CHECK_REQUEST` and Whisper's transcript of it."""

    take: Take
    heard: str

    @property
    def passed(self) -> bool:
        return compute_text_similarity(SELF_CHECK_REQUEST.text, self.heard) >= MIN_SIMILARITY

    def __str__(self) -> str:
        if self.passed:
            return f"The model works: Whisper heard “{self.heard}”"
        hypothesis = f"“{self.heard[:MAX_QUOTED_CHARS]}”" if self.heard else "no words"
        return (
            f"The model does not work here. It was to say “{SELF_CHECK_REQUEST.text}”, and Whisper heard {hypothesis}."
        )


def evaluate_self_check(model: SpeechModel, take: Take, monitor: ProgressMonitor) -> SelfCheckResult:
    """Transcribe `take`. Requires the engine lock."""
    monitor.report_progress("Listening to the result")
    clip = create_normalized_clip(model, take.samples, monitor)
    return SelfCheckResult(take, transcribe_clip(model, clip, monitor) or "")
