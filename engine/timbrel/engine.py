"""The public Python API: one method for each thing that users do."""

import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, Unpack

from timbrel.adapters.bake import bake_adapter, bake_model
from timbrel.adapters.stack import Adapter
from timbrel.audio.reader import read_audio
from timbrel.audio.source import AudioSource
from timbrel.core.engine_core import AdapterSpecs, EngineCore, Generation, translate_out_of_memory
from timbrel.library import voices
from timbrel.library.datasets import ClipDataset, TrainingWorkspace
from timbrel.library.history import History
from timbrel.library.history_writer import HistoryWriter
from timbrel.library.voices import BuiltInVoice
from timbrel.projects.project import Project
from timbrel.projects.synthesizer import ProjectSynthesizer
from timbrel.take import Take
from timbrel.tasks.adapter_inspection import inspect_adapter
from timbrel.tasks.reference_audio import (
    MAX_SEARCH_SECONDS,
    create_voice_clip,
    get_encoded_reference,
    replace_voice_transcript,
)
from timbrel.tasks.self_check import SELF_CHECK_REQUEST, SelfCheckResult, evaluate_self_check
from timbrel.tasks.transcription import LongFormTranscriber
from timbrel.training.job import TrainingJob
from timbrel.training.news import DEFAULT_MINUTES, Trained, TrainingEvent, TrainingRequest
from timbrel.training.preprocessing import preprocess_dataset
from timbrel.types.adapter_report import AdapterReport
from timbrel.types.generation_record import GenerationRecord
from timbrel.types.request import DEFAULT_VOICE, Request, SynthesisOptions, VoiceSpec
from timbrel.types.voice import SavedVoice, VoiceClip
from timbrel.utils.paths import PathLike, expand_user_path
from timbrel.utils.progress import NULL_MONITOR, Progress, ProgressMonitor

type ProgressCallback = Callable[[Progress], None] | None


class GenerateOptions(SynthesisOptions, total=False):
    """The keywords that every synthesis method takes."""

    keep: bool  # whether the take is written to the history
    on_progress: ProgressCallback
    stop: threading.Event | None


class StreamOptions(GenerateOptions, total=False):
    """The further keywords of `Engine.stream`, which runs any route."""

    route: str
    source: PathLike | None
    source_text: str | None
    with_style: bool
    singing: bool


class Engine(EngineCore):
    """A loaded model with an adapter stack. Thread-safe: takes and swaps queue for the engine lock."""

    def say(self, text: str, voice: VoiceSpec | None = None, **options: Unpack[GenerateOptions]) -> Take:
        """Speak `text` in `voice`, which is a voice's name or the path of a clip."""
        return _collect_take(self.stream(text, voice, **options))

    def convert(
        self,
        source: PathLike,
        voice: VoiceSpec | None = None,
        *,
        with_style: bool = False,
        singing: bool = False,
        source_text: str | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Take:
        """Convert the recording `source` to `voice`. With `style` and no `voice`, only its style changes."""
        chunks = self.stream(
            "",
            voice,
            route="convert",
            source=source,
            source_text=source_text,
            with_style=with_style,
            singing=singing,
            **options,
        )
        return _collect_take(chunks)

    def edit(
        self, source: PathLike, text: str, *, source_text: str | None = None, **options: Unpack[GenerateOptions]
    ) -> Take:
        """Change the words of the recording `source` to `text`, which is its whole new transcript."""
        return _collect_take(self.stream(text, route="edit", source=source, source_text=source_text, **options))

    def sing(
        self, lyrics: str, melody: PathLike, voice: VoiceSpec | None = None, **options: Unpack[GenerateOptions]
    ) -> Take:
        """Sing `lyrics` to the recording `melody`."""
        return _collect_take(self.stream(lyrics, voice, route="sing", source=melody, **options))

    def again(self, number: int, *, on_progress: ProgressCallback = None, stop: threading.Event | None = None) -> Take:
        """Regenerate take `number` of the history."""
        return _collect_take(self.run_request(History().recipe(number), ProgressMonitor(on_progress, stop)))

    def stream(
        self, text: str = "", voice: VoiceSpec | None = None, **options: Unpack[StreamOptions]
    ) -> Generator[Take]:
        """Return the samples of a take in chunks. The lock is held until the last chunk has been synthesized."""
        request_options: dict[str, Any] = dict(options)
        monitor = ProgressMonitor(request_options.pop("on_progress", None), request_options.pop("stop", None))
        keep = request_options.pop("keep", False)
        return self.run_request(Request(text, voice, **request_options), monitor, keep=keep)

    def run_request(
        self,
        request: Request | GenerationRecord,
        monitor: ProgressMonitor,
        adapters: AdapterSpecs | None = None,
        keep: bool = False,
    ) -> Generator[Take]:
        """Validate `request` now and return its chunks. With `keep`, the take is also written to the history."""
        generation = self.start_generation(request, monitor, adapters)
        return _write_to_history(generation) if keep else generation.chunks

    def narrate(
        self,
        project: Project,
        *,
        redo: Iterable[int] = (),
        proof: bool = False,
        on_progress: ProgressCallback = None,
        stop: threading.Event | None = None,
    ) -> None:
        """Synthesize the lines that have no take or, with `redo`, one more take of the lines with those numbers."""
        line_ids = [project.get_line(number).id for number in redo]
        synthesizer = ProjectSynthesizer(self, project, ProgressMonitor(on_progress, stop))
        for _ in synthesizer.run(line_ids, proof):
            pass

    def transcribe(
        self, source: PathLike, *, on_progress: ProgressCallback = None, stop: threading.Event | None = None
    ) -> str:
        """Return Whisper's transcript of the recording `source`."""
        *_, transcript = self.iter_transcription(source, ProgressMonitor(on_progress, stop))
        return transcript or ""

    def iter_transcription(self, source: PathLike, monitor: ProgressMonitor) -> Generator[str | None]:
        """Yield None after each ASR window, with the lock released, and then the transcript."""
        audio_source = AudioSource(expand_user_path(source), self.rate, monitor)
        transcriber = LongFormTranscriber(self.model, audio_source, monitor)
        for _ in range(transcriber.window_count):
            with self._hold_lock(monitor):
                next(transcriber.transcribe_windows())
            yield None
        yield "\n".join(filter(None, transcriber.hypotheses))

    def create_voice_clip(
        self, clip: PathLike, transcript: str | None = None, monitor: ProgressMonitor = NULL_MONITOR
    ) -> VoiceClip:
        """Trim, normalize, transcribe and encode the recording `clip` for use as a voice."""
        samples = read_audio(expand_user_path(clip), self.rate, MAX_SEARCH_SECONDS)
        with self._hold_lock(monitor):
            return create_voice_clip(self.model, samples, str(clip), transcript, monitor)

    def save_voice(
        self,
        name: str,
        clip: VoiceSpec,
        *,
        text: str | None = None,
        style: VoiceSpec | None = None,
        style_text: str | None = None,
        adapters: AdapterSpecs = (),
        replace: bool = False,
        on_progress: ProgressCallback = None,
        stop: threading.Event | None = None,
    ) -> SavedVoice:
        """Add a voice to the library. `clip` gives its timbre and, unless `style` is given, its style."""
        monitor = ProgressMonitor(on_progress, stop)
        voices.validate_new_voice_name(name, replace)
        stack_entries = self._load_stack(adapters).to_stored_entries()
        timbre_clip = self.resolve_voice_clip(clip, text, monitor)
        style_clip = self.resolve_voice_clip(style, style_text, monitor, as_style=True) if style else None
        return voices.save_voice(name, timbre_clip, style_clip, stack_entries, self.model_fingerprint, replace)

    def self_check(
        self, *, on_progress: ProgressCallback = None, stop: threading.Event | None = None
    ) -> SelfCheckResult:
        """Speak a sentence without adapters, and check that Whisper recognizes it."""
        monitor = ProgressMonitor(on_progress, stop)
        take = _collect_take(self.run_request(SELF_CHECK_REQUEST, monitor, adapters=[]))
        with self._hold_lock(monitor):
            return evaluate_self_check(self.model, take, monitor)

    def inspect(
        self, adapter: PathLike | Adapter, *, on_progress: ProgressCallback = None, stop: threading.Event | None = None
    ) -> AdapterReport:
        """Report the layers that `adapter` matched, and its effect on each."""
        monitor = ProgressMonitor(on_progress, stop)
        loaded_adapter = self._resolve_adapter(adapter)
        voice = loaded_adapter.voice or BuiltInVoice(DEFAULT_VOICE)
        with self._hold_lock(monitor):
            reference = get_encoded_reference(self._context, voice, None, monitor)
            return inspect_adapter(self._context, loaded_adapter, reference, monitor)

    def bake(
        self,
        output: PathLike,
        *,
        into_model: bool = False,
        on_progress: ProgressCallback = None,
        stop: threading.Event | None = None,
    ) -> None:
        """Write the stack to `output` as one adapter or, with `into_model`, merged into a copy of the model."""
        bake_stack = bake_model if into_model else bake_adapter
        bake_stack(self.stack, expand_user_path(output), self._context.targets, ProgressMonitor(on_progress, stop))

    def train(
        self,
        recordings: PathLike,
        output: PathLike,
        *,
        minutes: float = DEFAULT_MINUTES,
        name: str = "",
        have_right: bool = False,
        on_news: Callable[[TrainingEvent], None] | None = None,
        on_progress: ProgressCallback = None,
        stop: threading.Event | None = None,
    ) -> Trained:
        """Train an adapter on `recordings`. Once training has started, `stop` saves the best state and returns."""
        request = TrainingRequest(expand_user_path(recordings), expand_user_path(output), minutes, name)
        request.validate_arguments()
        if have_right:
            TrainingWorkspace(request.source).record_consent()
        for event in filter(None, self.iter_training(request, ProgressMonitor(on_progress, stop))):
            if on_news is not None:
                on_news(event)
        assert isinstance(event, Trained)
        return event

    def iter_training(self, request: TrainingRequest, monitor: ProgressMonitor) -> Generator[TrainingEvent | None]:
        """Train, yielding about once a second with the lock released. The last event is `Trained`."""
        with translate_out_of_memory():
            yield from TrainingJob(self._context, lambda: self._hold_lock(monitor), request, monitor).run()

    def iter_preprocessing(self, recordings: Path, monitor: ProgressMonitor) -> Generator[ClipDataset | None]:
        """Yield None after each clip, and then the clips that training would use."""
        dataset = yield from preprocess_dataset(self.model, recordings, monitor)
        yield dataset

    def resolve_voice_clip(
        self, spec: VoiceSpec, transcript: str | None, monitor: ProgressMonitor, as_style: bool = False
    ) -> VoiceClip:
        voice = voices.find_voice(spec)
        if isinstance(voice, Path):
            return self.create_voice_clip(voice, transcript, monitor)
        if isinstance(voice, SavedVoice):
            voice = voice.style if as_style and voice.style else voice.timbre
        if isinstance(voice, BuiltInVoice):
            fingerprint = self.model.encoder.fingerprint
            codes = tuple(voice.get_codes(fingerprint) or ())
            voice = VoiceClip(voice.flac_bytes, voice.transcript, fingerprint, codes)
        if transcript is None:
            return voice
        with self._hold_lock(monitor):
            return replace_voice_transcript(self.model, voice, transcript, monitor)


def _collect_take(chunks: Iterable[Take]) -> Take:
    return Take.concatenate(list(chunks))


def _write_to_history(generation: Generation) -> Generator[Take]:
    with closing(generation.chunks) as chunks:  # an abandoned stream must release the engine lock
        yield from HistoryWriter().record_stream(chunks, generation.build_record)
