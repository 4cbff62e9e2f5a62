"""Validates a request against a model, and dispatches it to the task that its route names."""

import secrets
from collections.abc import Iterator
from dataclasses import replace

from timbrel.adapters.stack import AdapterStack
from timbrel.audio.source import AudioSource
from timbrel.errors import Refused
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import DecodeOptions
from timbrel.models.interface import SpeechModel
from timbrel.take import Take
from timbrel.tasks.guided_synthesis import GuidedSynthesisTask
from timbrel.tasks.speech_editing import SpeechEditTask
from timbrel.tasks.text_to_speech import TextToSpeechTask, TtsRequestState
from timbrel.tasks.voice_conversion import VoiceConversionTask
from timbrel.tasks.voice_resolver import VoiceConditioning, VoiceResolver
from timbrel.text.lyrics import split_lyric_lines
from timbrel.types.capabilities import require_language
from timbrel.types.request import Request
from timbrel.utils.paths import expand_user_path
from timbrel.utils.progress import ProgressMonitor

RANDOM_SEED_LIMIT = 10**6  # small enough to read and type
NO_SINGING_WARNING = "This model was not trained on singing, so expect speech rather than song. Vevo2 can sing."


class RequestState:
    """One request in flight. Construction needs no lock, and raises `Refused` if the request is invalid."""

    def __init__(self, model: SpeechModel, request: Request, monitor: ProgressMonitor) -> None:
        capabilities = model.capabilities
        if request.route not in capabilities.tasks:
            supported = ", ".join(sorted(capabilities.tasks))
            raise Refused(f"This model does not support the route {request.route!r}. It supports: {supported}.")
        require_language(request.language, capabilities.languages)

        seed = secrets.randbelow(RANDOM_SEED_LIMIT) if request.seed is None else int(request.seed)
        self.request = replace(request, seed=seed)
        self.voice_resolver = VoiceResolver(request)
        default_quality = None if request.steps else capabilities.default_quality
        self.decode_options = DecodeOptions(request.quality or default_quality, request.steps)
        self.conditioning: VoiceConditioning | None = None
        self.warnings: list[str] = []
        if request.is_singing and not capabilities.trained_on_singing:
            self.warnings.append(NO_SINGING_WARNING)

        self._monitor = monitor
        self._sample_rate = model.codec.sample_rate
        self._source: AudioSource | None = None
        text = "\n".join(split_lyric_lines(request.text)) if request.route == "sing" else request.text
        self._sentences = [] if request.route == "convert" else model.split_sentences(text, monitor, request.language)
        if request.source and not expand_user_path(request.source).is_file():
            raise Refused(f"There is no file {request.source}.")

    def read_source(self) -> None:
        """Decode the request's source recording, if it has one. Needs no lock."""
        if self.request.source:
            self._source = AudioSource(expand_user_path(self.request.source), self._sample_rate, self._monitor)

    def start_text_to_speech(self, context: InferenceContext, stack: AdapterStack) -> TtsRequestState:
        """Encode the references and split the text into segments, for a `TextToSpeechTask`."""
        voices = self._encode_references(context, stack)
        return TtsRequestState(context, self.request, voices, self._sentences, self._monitor)

    def generate_chunks(self, context: InferenceContext, stack: AdapterStack) -> Iterator[Take]:
        """Run the request's task. The caller holds the engine lock and has activated `stack`."""
        request = self.request
        source = self._source
        options = self.decode_options
        monitor = self._monitor
        if source is None:
            task = TextToSpeechTask(context, [self.start_text_to_speech(context, stack)], options, monitor)
            return (chunk for _, chunk in task.generate_chunks())
        if request.route == "edit":
            return SpeechEditTask(context, request, source, options, monitor).generate_chunks()

        voices = self._encode_references(context, stack)
        if request.route == "sing" or request.converts_style:
            keeps_timbre = self.voice_resolver.keeps_timbre
            return GuidedSynthesisTask(
                context, request, source, voices, keeps_timbre, options, monitor
            ).generate_chunks()
        return VoiceConversionTask(context, request, source, voices.timbre, options, monitor).generate_chunks()

    def attach_warnings(self, chunk: Take) -> Take:
        """Move the warnings about the request as a whole onto `chunk`, so that only the first chunk has them."""
        if not self.warnings:
            return chunk
        warnings = tuple(self.warnings)
        self.warnings.clear()
        return replace(chunk, warnings=warnings + chunk.warnings, request_warnings=warnings)

    def _encode_references(self, context: InferenceContext, stack: AdapterStack) -> VoiceConditioning:
        self.conditioning = self.voice_resolver.encode_references(context, stack, self._monitor)
        self.warnings += self.conditioning.style.warnings  # only the style reference's transcript is used
        return self.conditioning
