"""Splits recordings into transcribed clips, and excludes those that are unfit for training."""

import contextlib
import hashlib
import math
import time
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

from timbrel.audio import Samples
from timbrel.audio.reader import read_audio
from timbrel.audio.vad import split_at_pauses
from timbrel.errors import Refused, UnusableFileError
from timbrel.library.datasets import ClipDataset, ExcludedClip, TrainingClip, TrainingWorkspace
from timbrel.models.asr.correction import MIN_TRANSCRIPT_SIMILARITY
from timbrel.models.asr.verification import compute_text_similarity
from timbrel.models.interface import SpeechModel
from timbrel.tasks.reference_audio import (
    MAX_CHARS_PER_SECOND,
    MIN_SPEECH_SECONDS,
    create_padded_clip,
    get_max_speech_seconds,
    normalize_for_model,
    transcribe_clip,
)
from timbrel.text.alignment import split_transcript
from timbrel.text.segmentation import count_characters
from timbrel.training.discovery import AudioFileEntry, find_audio_files
from timbrel.utils.files import JsonObject, read_json, write_json
from timbrel.utils.progress import ProgressMonitor

DEADLINE_REASON = "there was no time to listen to it; allow more minutes"
MAX_DATASET_SECONDS = 2 * 3600
MAX_CLIP_SECONDS = 10
MIN_CHARS_PER_SECOND = 6  # slower words that nothing verifies are too often made up by Whisper
CLIPPING_LEVEL = 0.999
MAX_CLIPPED_FRACTION = 0.01


class EncodedClip(NamedTuple):
    """The results of ASR and of the speech encoder for one clip."""

    hypothesis: str
    codes: list[int]
    melody: list[int]


class FeatureCache:
    """Caches each clip's `EncodedClip` on disk by its samples, so that a run resumes quickly.

    An entry is the list [hypothesis, codes, melody], in which the codes are separated by spaces.
    """

    def __init__(self, model: SpeechModel, workspace: TrainingWorkspace, monitor: ProgressMonitor) -> None:
        self._model = model
        self._monitor = monitor
        self._path = workspace.directory / f"heard-{model.encoder.fingerprint}.json"
        self._is_dirty = False
        self._entries: JsonObject = {}
        with contextlib.suppress(Refused):
            self._entries = read_json(self._path)

    def contains_clip(self, speech: Samples) -> bool:
        return _hash_samples(speech) in self._entries

    def encode_clip(self, speech: Samples) -> EncodedClip:
        key = _hash_samples(speech)
        if key not in self._entries:
            clip = create_padded_clip(self._model, speech, self._monitor)
            hypothesis = transcribe_clip(self._model, clip, self._monitor) or ""
            codes = " ".join(map(str, self._model.encoder.encode_speech(clip)))
            melody = " ".join(map(str, self._model.encoder.encode_melody(clip)))
            self._entries[key] = [hypothesis, codes, melody]
            self._is_dirty = True
        hypothesis, codes, melody = self._entries[key]
        return EncodedClip(hypothesis, list(map(int, codes.split())), list(map(int, melody.split())))

    def save(self) -> None:
        if self._is_dirty:
            write_json(self._path, self._entries)


def preprocess_dataset(
    model: SpeechModel, source: Path, monitor: ProgressMonitor, deadline: float = math.inf
) -> Generator[None, None, ClipDataset]:
    """Return the clips of the recordings at `source`, yielding after each so that other work can run.

    After `deadline`, a `time.monotonic` value, clips that are not in the feature cache are excluded.
    """
    entries, missing_clips = find_audio_files(source)
    workspace = TrainingWorkspace(source)
    preprocessor = DatasetPreprocessor(model, workspace, monitor, deadline)
    try:
        for index, entry in enumerate(entries):
            for file_fraction in preprocessor.add_file(entry):
                monitor.report_progress("Listening to the recordings", (index + file_fraction) / len(entries))
                yield
    finally:
        preprocessor.feature_cache.save()
    clips = workspace.apply_corrections(preprocessor.clips)
    return ClipDataset(workspace.source, clips, (*missing_clips, *preprocessor.excluded_clips))


class DatasetPreprocessor:
    """Accumulates the accepted and the excluded clips of a dataset, one file at a time."""

    def __init__(
        self, model: SpeechModel, workspace: TrainingWorkspace, monitor: ProgressMonitor, deadline: float
    ) -> None:
        self.feature_cache = FeatureCache(model, workspace, monitor)
        self.clips: list[TrainingClip] = []
        self.excluded_clips: list[ExcludedClip] = []
        self._model = model
        self._sample_rate = model.codec.sample_rate
        self._monitor = monitor
        self._deadline = deadline
        self._file_name_by_digest: dict[str, str] = {}
        self._total_seconds = 0.0

    def add_file(self, entry: AudioFileEntry) -> Generator[float]:
        """Split one file into clips, yielding the fraction of it that is done."""
        yield 0
        try:
            samples = self._read_file(entry)
            transcript = normalize_for_model(self._model, entry.transcript) if entry.transcript else None
        except Refused as error:
            reason = error.reason if isinstance(error, UnusableFileError) else str(error).rstrip(".")
            self._exclude_clip(entry.name, reason)
            return

        max_clip_seconds = min(2 * self._model.capabilities.max_reference_seconds, MAX_CLIP_SECONDS)
        ranges = split_at_pauses(samples, self._sample_rate, get_max_speech_seconds(self._model, max_clip_seconds))
        if not ranges:
            is_short = len(samples) < MIN_SPEECH_SECONDS * self._sample_rate
            self._exclude_clip(entry.name, "it is too short" if is_short else "it is silent")
            return
        hypotheses: list[str] = []
        for start, end in ranges:
            if time.monotonic() > self._deadline and not self.feature_cache.contains_clip(samples[start:end]):
                self._exclude_clip(f"the rest of {entry.name}" if hypotheses else entry.name, DEADLINE_REASON)
                break
            hypotheses.append(self.feature_cache.encode_clip(samples[start:end]).hypothesis)
            yield len(hypotheses) / len(ranges)

        texts = hypotheses
        if transcript:
            # An empty hypothesis absorbs the words of the clips that the deadline excluded.
            is_partial = len(hypotheses) < len(ranges)
            texts = split_transcript(transcript, [*hypotheses, ""] if is_partial else hypotheses)
        for (start, end), text, hypothesis in zip(ranges, texts, hypotheses, strict=False):
            start_seconds = start / self._sample_rate
            end_seconds = end / self._sample_rate
            clip = TrainingClip(entry.name, start_seconds, end_seconds, text, is_auto_transcribed=not transcript)
            defect = self._find_defect(clip, samples[start:end], hypothesis)
            if defect is None:
                self.clips.append(clip)
            elif len(ranges) == 1:
                self._exclude_clip(entry.name, defect)
            else:
                self._exclude_clip(f"the start of {entry.name}" if clip.label == entry.name else clip.label, defect)

    def _exclude_clip(self, label: str, reason: str) -> None:
        self.excluded_clips.append(ExcludedClip(label, reason))

    def _read_file(self, entry: AudioFileEntry) -> Samples:
        """Read a file within the dataset's duration limit. Raises `Refused` for a duplicate, or past the limit."""
        limit_reason = f"only the first {MAX_DATASET_SECONDS // 3600} hours of recordings are used"
        remaining_seconds = MAX_DATASET_SECONDS - self._total_seconds
        if remaining_seconds < 1:
            raise Refused(limit_reason)
        samples = read_audio(entry.path, self._sample_rate, remaining_seconds)
        original_name = self._file_name_by_digest.setdefault(_hash_samples(samples), entry.name)
        if original_name != entry.name and samples.any():
            raise Refused(f"it is a copy of {original_name}")
        self._total_seconds += len(samples) / self._sample_rate
        if MAX_DATASET_SECONDS - self._total_seconds < 1:
            self._exclude_clip(f"the end of {entry.name}", limit_reason)
        return samples

    def _find_defect(self, clip: TrainingClip, speech: Samples, hypothesis: str) -> str | None:
        """Return the reason to exclude `clip`, or None."""
        seconds = clip.duration_seconds
        if seconds < MIN_SPEECH_SECONDS:
            return "it is too short"
        if (abs(speech) >= CLIPPING_LEVEL).mean() > MAX_CLIPPED_FRACTION:
            return "it is distorted, from being recorded too loud"
        if not self._model.asr.get_whisper(self._monitor).can_transcribe:
            return None if _has_speech_rate(clip.text, seconds) else "it has no transcript of the right length"
        if clip.is_auto_transcribed or not hypothesis:
            return None if _has_speech_rate(hypothesis, seconds) else "Whisper heard no clear speech in it"
        if compute_text_similarity(clip.text, hypothesis) < MIN_TRANSCRIPT_SIMILARITY:
            return f"its transcript does not match it: Whisper heard “{hypothesis}”"
        return None


def compute_dataset_digest(dataset: ClipDataset) -> str:
    """Hash the included clips. Checkpoints store this digest, so the layout of a row is a stored format."""
    rows = [
        (clip.relative_path, clip.start_seconds, clip.end_seconds, clip.text, clip.is_auto_transcribed, True)
        for clip in dataset.clips
        if clip.is_included
    ]
    return hashlib.sha256(ascii(rows).encode()).hexdigest()


def _has_speech_rate(transcript: str, seconds: float) -> bool:
    return MIN_CHARS_PER_SECOND <= count_characters(transcript) / seconds <= MAX_CHARS_PER_SECOND


def _hash_samples(samples: Samples) -> str:
    return hashlib.sha256(samples.data).hexdigest()[:24]
