"""Resolves a request's `voice` and `style` to a timbre reference and a style reference."""

from dataclasses import dataclass

from timbrel.adapters.stack import AdapterStack
from timbrel.library.voices import BuiltInVoice, find_voice
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import EncodedReference, StylePrompt
from timbrel.models.interface import SpeechModel
from timbrel.tasks.reference_audio import encode_melodic_style, get_encoded_reference, load_voice_audio
from timbrel.types.request import DEFAULT_VOICE, Request
from timbrel.types.voice import SavedVoice, VoiceClip
from timbrel.utils.progress import ProgressMonitor


@dataclass(frozen=True, eq=False)
class VoiceConditioning:
    """The encoded references of a take."""

    timbre: EncodedReference
    style: EncodedReference

    def build_style_prompt(self) -> StylePrompt:
        """Return the prompt for speech. It is empty if the style reference has no transcript."""
        if not self.style.transcript:
            return StylePrompt()
        return StylePrompt(self.style.transcript, self.style.codes)

    def build_singing_style_prompt(self, model: SpeechModel, semitones: int, monitor: ProgressMonitor) -> StylePrompt:
        """Return the prompt for singing, with the style reference shifted by `semitones`."""
        if not self.style.clip:
            return StylePrompt()
        clip = load_voice_audio(model, self.style.clip, monitor)
        return encode_melodic_style(model, clip, self.style.transcript, semitones)


class VoiceResolver:
    """Looks up a request's voices on construction, so that an unknown one is refused before waiting for the lock."""

    def __init__(self, request: Request) -> None:
        self.voice = None if request.voice is None else find_voice(request.voice)
        self.recorded_name = ""  # the voice's name in the history, when a take is regenerated
        self._style = None if request.style is None else find_voice(request.style)
        self._request = request
        converts_style_only = request.converts_style and self._style is not None and self.voice is None
        self.keeps_timbre = request.route == "edit" or converts_style_only  # that of the source recording

    def get_voice_name(self, stack: AdapterStack) -> str:
        """Return the name shown in the history, or "" for an unnamed clip or the source's own timbre."""
        if self.keeps_timbre or self.recorded_name:
            return self.recorded_name
        if self.voice is None:
            return stack.voice_adapter.name if stack.voice_adapter else DEFAULT_VOICE
        return "" if isinstance(self.voice, VoiceClip) else self.voice.name

    def encode_references(
        self, context: InferenceContext, stack: AdapterStack, monitor: ProgressMonitor
    ) -> VoiceConditioning:
        """Encode both references. If `keeps_timbre` is set, the style reference stands in for the timbre."""
        request = self._request
        voice = self.voice or stack.voice or BuiltInVoice(DEFAULT_VOICE)
        style = self._style or voice
        style_transcript = request.style_text if self._style else request.voice_text
        if isinstance(style, SavedVoice):
            style = style.style or style.timbre
        style_reference = get_encoded_reference(context, style, style_transcript, monitor)

        has_separate_timbre = self._style is not None or isinstance(voice, SavedVoice)
        if self.keeps_timbre or not has_separate_timbre:
            return VoiceConditioning(timbre=style_reference, style=style_reference)
        timbre = voice.timbre if isinstance(voice, SavedVoice) else voice
        timbre_reference = get_encoded_reference(context, timbre, request.voice_text, monitor)
        return VoiceConditioning(timbre=timbre_reference, style=style_reference)
