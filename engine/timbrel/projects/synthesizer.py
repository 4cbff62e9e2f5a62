"""Synthesizes a project's lines in batches, and verifies them with ASR."""

import hashlib
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence

from timbrel.audio.source import AudioSource
from timbrel.audio.writer import write_audio
from timbrel.core.engine_core import EngineCore
from timbrel.errors import Refused, Stopped, TimbrelError
from timbrel.library.models import to_model_reference
from timbrel.library.stacks import resolve_enabled_adapters
from timbrel.library.voices import find_voice
from timbrel.models.asr.verification import LLR_THRESHOLD, score_differences
from timbrel.projects.project import Project
from timbrel.projects.schema import (
    DEFAULT_SCRIPT_LANGUAGE,
    SKIPPED_LINE_SUFFIX,
    LineTake,
    ProjectSettings,
    ScriptLine,
    SpeakerConfig,
)
from timbrel.take import Take
from timbrel.tasks.transcription import LongFormTranscriber
from timbrel.text.alignment import split_transcript
from timbrel.text.language import detect_language
from timbrel.types.request import DEFAULT_VOICE, BatchRequest, Request
from timbrel.utils.files import create_directory
from timbrel.utils.progress import Progress, ProgressMonitor

SEED_MODULUS = 10**9


class ProjectSynthesizer:
    """Generates the takes of a project. It holds no lock between batches, so the project may be edited meanwhile."""

    def __init__(self, engine: EngineCore, project: Project, monitor: ProgressMonitor) -> None:
        self._engine = engine
        self._project = project
        self._monitor = monitor
        # Progress is reported by line, so of the engine's own reports only downloads are forwarded.
        self._engine_monitor = ProgressMonitor(self._forward_download_progress, monitor.cancel_event)
        project.configure(model=to_model_reference(engine.model.path))

    def run(self, redo: Sequence[int] = (), proof: bool = False) -> Iterator[list[ScriptLine]]:
        """Generate a take for each line that has none, and yield the updated lines after each step.

        If `redo` holds line ids, generate another take of only those lines. `proof` then verifies the takes.
        """
        lines = self._project.get_lines_by_id(redo) if redo else [line for line in self._project.lines if not line.take]
        failed_lines = self.validate_lines(lines)
        yield failed_lines
        failed_ids = {line.id for line in failed_lines}
        valid_lines = [line for line in lines if line.id not in failed_ids]
        yield from self._synthesize_lines(valid_lines, regenerate=bool(redo))
        if proof:
            yield from self.verify_lines(redo)

    def validate_lines(self, lines: Sequence[ScriptLine]) -> list[ScriptLine]:
        """Record an error for each line that cannot be synthesized, and return those lines. Generates no audio."""
        settings = self._project.settings
        speakers = {line.speaker for line in lines}
        speaker_errors = {
            speaker: self._get_speaker_error(settings.get_speaker_config(speaker)) for speaker in speakers
        }
        error_messages = {}
        for line in lines:
            error_messages[line] = speaker_errors[line.speaker] or self._get_text_error(settings, line)
        changed_messages = {line: message for line, message in error_messages.items() if message != line.error_message}
        self._project.record_failures(changed_messages)
        return self._project.get_lines_by_id([line.id for line, message in error_messages.items() if message])

    def verify_lines(self, line_ids: Sequence[int] = ()) -> Iterator[list[ScriptLine]]:
        """Transcribe the unverified takes of `line_ids`, or of all lines, and yield each updated line."""
        lines = self._project.get_lines_by_id(line_ids) if line_ids else self._project.lines
        unverified_takes = [(line, line.take) for line in lines if line.take and line.take.asr_transcript is None]
        settings = self._project.settings
        for index, (line, take) in enumerate(unverified_takes):
            self._monitor.report_progress(f"Proofing line {line.number}", index / len(unverified_takes))
            reference_texts = {line.text, settings.apply_pronunciations(line.text)}
            with self._engine.locked(self._monitor):
                asr_transcript, has_mismatch = self._verify_take(take, reference_texts)
                self._project.record_verification(take, asr_transcript, has_mismatch)
            yield self._project.get_lines_by_id([line.id])

    def _synthesize_lines(self, lines: Sequence[ScriptLine], regenerate: bool) -> Iterator[list[ScriptLine]]:
        total_chars = sum(len(line.text) for line in lines)
        completed_chars = 0
        for planned_lines in self._engine.scheduler.batch_by_count(lines, first_alone=True):
            # Reload both, since the user may have edited them.
            settings = self._project.settings
            current_lines = self._project.get_lines_by_id([line.id for line in planned_lines])
            batch = [line for line in current_lines if regenerate or not line.take]
            self._monitor.report_progress(f"Speaking line {planned_lines[0].number}", completed_chars / total_chars)
            self._synthesize_batch(settings, batch)
            completed_chars += sum(len(line.text) for line in planned_lines)
            yield self._project.get_lines_by_id([line.id for line in batch])

    def _synthesize_batch(self, settings: ProjectSettings, lines: Sequence[ScriptLine]) -> None:
        requests = [self._build_request(settings, line) for line in lines]
        chunks_by_index = defaultdict[int, list[Take]](list)
        for index, result in self._engine.generate_batch(requests, self._engine_monitor):
            if isinstance(result, Stopped):
                raise result
            if isinstance(result, TimbrelError):
                self._project.record_failures({lines[index]: str(result)})
                continue
            chunks_by_index[index].append(result)
            if result.last:
                self._store_take(settings, lines[index], Take.concatenate(chunks_by_index.pop(index)))

    def _build_request(self, settings: ProjectSettings, line: ScriptLine) -> BatchRequest:
        config = settings.get_speaker_config(line.speaker)
        request = Request(
            text=settings.apply_pronunciations(line.text),
            language=self._select_language(settings, line),
            voice=config.voice or None,
            seed=_derive_seed(settings, line),
            steps=settings.steps,
            quality=settings.quality,
            speed=settings.compute_speed(line.speaker, line.speed),
            max_duration=line.max_duration,
            split_first_sentence=False,
        )
        cancel_event = self._monitor.cancel_event or threading.Event()
        return BatchRequest(request, resolve_enabled_adapters(config.stack), cancel_event)

    def _store_take(self, settings: ProjectSettings, line: ScriptLine, take: Take) -> None:
        config = settings.get_speaker_config(line.speaker)
        audio_path = create_directory(self._project.takes_directory) / f"{secrets.token_hex(8)}.flac"
        write_audio(audio_path, [take.samples], take.rate)
        line_take = LineTake(
            id=0,  # assigned by the database
            file=audio_path,
            duration_seconds=take.seconds,
            text=line.text,
            voice=config.voice or DEFAULT_VOICE,
            stack=config.stack_name,
            seed=take.seed,
            input_digest=line.input_digest,
            warning=" ".join(take.audio_warnings),
            asr_transcript=None,
            has_asr_mismatch=False,
        )
        self._project.record_take(line, line_take)

    def _select_language(self, settings: ProjectSettings, line: ScriptLine) -> str | None:
        """Return the `Request.language` of `line`, which alone is often too short for its language to be detected."""
        if settings.language or settings.script_language == DEFAULT_SCRIPT_LANGUAGE:
            return settings.language
        language = detect_language(line.text, default=settings.script_language)
        return language if language in self._engine.model.capabilities.languages else None

    def _get_text_error(self, settings: ProjectSettings, line: ScriptLine) -> str:
        """Return why the model cannot read the text of `line`, or "" if it can."""
        text = settings.apply_pronunciations(line.text)
        try:
            self._engine.model.split_sentences(text, self._engine_monitor, self._select_language(settings, line))
        except Refused as error:
            return f"{error}{SKIPPED_LINE_SUFFIX}"
        return ""

    def _get_speaker_error(self, config: SpeakerConfig) -> str:
        """Return why the speaker's voice or adapters cannot be loaded, or "" if they can."""
        try:
            find_voice(config.voice or DEFAULT_VOICE)
            for adapter_path, _ in resolve_enabled_adapters(config.stack):
                self._engine.load_adapter(adapter_path)
        except Refused as error:
            return str(error)
        return ""

    def _verify_take(self, take: LineTake, reference_texts: set[str]) -> tuple[str, bool]:
        """Return the ASR transcript of `take`, and whether it contradicts every one of `reference_texts`."""
        try:
            source = AudioSource(take.file, self._engine.rate, self._engine_monitor)
        except Refused:
            return "", True
        transcriber = LongFormTranscriber(self._engine.model, source, self._engine_monitor)
        hypotheses = transcriber.get_window_texts(None)
        has_mismatch = all(_contradicts_text(transcriber, hypotheses, text) for text in reference_texts)
        return " ".join(hypotheses), has_mismatch

    def _forward_download_progress(self, progress: Progress) -> None:
        if progress.is_download:
            self._monitor.report_progress(progress.activity, progress.fraction, is_download=True)


def _derive_seed(settings: ProjectSettings, line: ScriptLine) -> int:
    """Derive the seed of a line's next take, which is reproducible and differs from take to take."""
    previous_seeds = [take.seed for take in line.takes]
    digest = hashlib.sha256(ascii((settings.seed, line.id, previous_seeds)).encode()).digest()
    return int.from_bytes(digest) % SEED_MODULUS


def _contradicts_text(transcriber: LongFormTranscriber, hypotheses: Sequence[str], text: str) -> bool:
    """Return whether the audio of any window favors its hypothesis over `text` by at least LLR_THRESHOLD."""
    for index, reference_text in enumerate(split_transcript(text, hypotheses)):
        session = transcriber.get_window(index).session
        for _, log_likelihood_ratio in score_differences(session, hypotheses[index], reference_text):
            if log_likelihood_ratio >= LLR_THRESHOLD:
                return True
    return False
