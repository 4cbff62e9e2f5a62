"""Training clips from a person's recordings, and the state that is stored about them between runs."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

from timbrel.errors import Refused
from timbrel.library.serialization import JsonFlag, JsonNumber
from timbrel.utils.files import write_json
from timbrel.utils.formatting import format_duration
from timbrel.utils.paths import get_data_directory
from timbrel.utils.validation import read_record

FORMAT_VERSION = 1


class ConsentJson(TypedDict):
    """The content of `consent.json`. Only the existence of the file is checked."""

    format: object
    recordings: str


class CorrectionJson(TypedDict, total=False):
    text: str | JsonNumber | None  # None keeps the automatic transcript
    used: JsonFlag


class CorrectionsJson(TypedDict):
    """The content of `corrections.json`."""

    format: object
    clips: dict[str, CorrectionJson]


class InterruptedRunJson(TypedDict):
    """The content of `run-*.json`."""

    format: object
    source: str
    output: str
    name: str
    minutes: JsonNumber
    heard_all: JsonFlag


@dataclass(frozen=True)
class TrainingClip:
    """A transcribed time range of one recording. The order of its fields enters the identity of a checkpoint."""

    relative_path: str  # from the directory of the recordings
    start_seconds: float
    end_seconds: float
    text: str
    is_auto_transcribed: bool = False  # `text` is Whisper's output, uncorrected
    is_included: bool = True

    @property
    def duration_seconds(self) -> float:
        return self.end_seconds - self.start_seconds

    @property
    def label(self) -> str:
        if self.start_seconds < 1:
            return self.relative_path
        return f"{self.relative_path} at {format_duration(int(self.start_seconds))}"


@dataclass(frozen=True)
class ExcludedClip:
    """A file or clip that preprocessing rejected."""

    what: str
    reason: str


@dataclass(frozen=True)
class ClipDataset:
    """The result of preprocessing a set of recordings."""

    source: Path  # a directory, or one file
    clips: tuple[TrainingClip, ...]
    excluded_clips: tuple[ExcludedClip, ...]

    @property
    def duration_seconds(self) -> float:
        return sum(clip.duration_seconds for clip in self.clips if clip.is_included)

    def get_clip_path(self, clip: TrainingClip) -> Path:
        return self.source / clip.relative_path if self.source.is_dir() else self.source


@dataclass(frozen=True)
class InterruptedRun:
    """A training run that was cancelled or killed, and can be resumed."""

    source: Path
    output: Path
    name: str
    minutes: float
    is_fully_preprocessed: bool  # False if preprocessing timed out, in which case a resumed run uses the same clips


class TrainingWorkspace:
    """The state directory of one set of recordings. The recordings themselves are never modified."""

    def __init__(self, source: Path) -> None:
        self.source = source.resolve()
        self.directory = get_data_directory() / "training" / _hash_path(self.source)
        self._consent_path = self.directory / "consent.json"
        self._corrections_path = self.directory / "corrections.json"

    @property
    def has_consent(self) -> bool:
        return self._consent_path.exists()

    def record_consent(self) -> None:
        values: ConsentJson = {"format": FORMAT_VERSION, "recordings": str(self.source)}
        write_json(self._consent_path, values)

    def save_correction(self, clip: TrainingClip) -> None:
        """Store the user's transcript of `clip`, and whether to train on it."""
        text = None if clip.is_auto_transcribed else clip.text
        corrections = self._load_corrections()
        corrections[_get_correction_key(clip)] = {"text": text, "used": clip.is_included}
        values: CorrectionsJson = {"format": FORMAT_VERSION, "clips": corrections}
        write_json(self._corrections_path, values)

    def apply_corrections(self, clips: list[TrainingClip]) -> tuple[TrainingClip, ...]:
        corrections = self._load_corrections()
        return tuple(_apply_correction(clip, corrections.get(_get_correction_key(clip), {})) for clip in clips)

    def get_checkpoint_path(self, output_path: Path) -> Path:
        """Return the checkpoint file of the run that writes its adapter to `output_path`."""
        return self.directory / f"run-{_hash_path(output_path.resolve())}.safetensors"

    def save_interrupted_run(self, run: InterruptedRun) -> None:
        values: InterruptedRunJson = {
            "format": FORMAT_VERSION,
            "source": str(self.source),
            "output": str(run.output.resolve()),
            "name": run.name,
            "minutes": run.minutes,
            "heard_all": run.is_fully_preprocessed,
        }
        write_json(self._get_run_path(run.output), values)

    def load_interrupted_run(self, output_path: Path) -> InterruptedRun | None:
        return _try_read_run(self._get_run_path(output_path))

    def delete_run(self, output_path: Path) -> None:
        """Delete the record and the checkpoint of a run."""
        self._get_run_path(output_path).unlink(missing_ok=True)
        self.get_checkpoint_path(output_path).unlink(missing_ok=True)

    def _get_run_path(self, output_path: Path) -> Path:
        return self.get_checkpoint_path(output_path).with_suffix(".json")

    def _load_corrections(self) -> dict[str, CorrectionJson]:
        if not self._corrections_path.exists():
            return {}
        return read_record(CorrectionsJson, self._corrections_path, FORMAT_VERSION)["clips"]


def list_interrupted_runs() -> list[InterruptedRun]:
    """List the resumable runs of all workspaces, skipping unreadable records."""
    run_paths = sorted((get_data_directory() / "training").glob("*/run-*.json"))
    return [run for run in map(_try_read_run, run_paths) if run]


def _try_read_run(path: Path) -> InterruptedRun | None:
    try:
        values = read_record(InterruptedRunJson, path, FORMAT_VERSION)
    except Refused:
        return None
    return InterruptedRun(
        source=Path(values["source"]),
        output=Path(values["output"]),
        name=values["name"],
        minutes=values["minutes"],
        is_fully_preprocessed=bool(values["heard_all"]),
    )


def _apply_correction(clip: TrainingClip, correction: CorrectionJson) -> TrainingClip:
    text = correction.get("text")
    if text is not None:
        clip = replace(clip, text=str(text), is_auto_transcribed=False)
    return replace(clip, is_included=bool(correction.get("used", True)))


def _get_correction_key(clip: TrainingClip) -> str:
    return f"{clip.relative_path} {clip.start_seconds:.2f} {clip.end_seconds:.2f}"


def _hash_path(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
