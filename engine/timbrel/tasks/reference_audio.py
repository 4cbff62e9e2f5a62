"""Prepares reference audio: whole words only, at a fixed level, with a transcript that matches them."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from timbrel.audio import Samples
from timbrel.audio.loudness import REFERENCE_RMS, compute_rms
from timbrel.audio.reader import decode_audio, read_audio
from timbrel.audio.source import AudioSource, TimeRange
from timbrel.audio.vad import extract_leading_speech
from timbrel.audio.writer import encode_flac
from timbrel.errors import Refused, format_truncated_list
from timbrel.library.voices import BuiltInVoice
from timbrel.models.asr.correction import (
    MIN_TRANSCRIPT_SIMILARITY,
    Correction,
    VerifiedTranscript,
    correct_transcript,
    find_closest_prefix,
    is_greedy_transcript,
)
from timbrel.models.asr.decoding import WhisperDecodingSession
from timbrel.models.asr.service import AudioClip
from timbrel.models.asr.verification import compute_text_similarity
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import EncodedReference, StylePrompt
from timbrel.models.interface import SpeechModel
from timbrel.text.segmentation import count_characters, ensure_final_punctuation, has_words
from timbrel.types.voice import VoiceClip
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor

MAX_SEARCH_SECONDS = 120  # how far into a file the speech may start
MIN_SPEECH_SECONDS = 0.8
LENGTH_TOLERANCE_SECONDS = 0.2  # by which a stored clip may exceed the model's limit before it is cut again
LEADING_SILENCE_SECONDS = 0.04
TRAILING_SILENCE_SECONDS = 0.12
FADE_SECONDS = 0.01
MAX_CHARS_PER_SECOND = 25  # of text that is to be spoken or sung
# No speech or singing is outside these rates, but the words that Whisper makes up for noise often are.
MIN_TRANSCRIPT_CHARS_PER_SECOND = 2
MAX_TRANSCRIPT_CHARS_PER_SECOND = 35

type PreprocessedVoice = BuiltInVoice | VoiceClip


def get_encoded_reference(
    context: InferenceContext, voice: PreprocessedVoice | Path, transcript: str | None, monitor: ProgressMonitor
) -> EncodedReference:
    """Encode `voice`, or return it from the cache. A file is cached by its samples and `transcript`."""
    model = context.model
    if not isinstance(voice, Path):
        return context.reference_cache.get_or_create(voice, lambda: _encode_reference(model, voice, monitor))
    samples = read_audio(voice, model.codec.sample_rate, MAX_SEARCH_SECONDS)

    def encode_file() -> EncodedReference:
        clip, corrections = _preprocess_reference(model, samples, str(voice), transcript, monitor)
        return replace(_encode_reference(model, clip, monitor), warnings=format_corrections(voice, corrections))

    cache_key = (hashlib.sha256(samples.tobytes()).digest(), transcript)
    return context.reference_cache.get_or_create(cache_key, encode_file)


def create_voice_clip(
    model: SpeechModel, samples: Samples, name: str, transcript: str | None, monitor: ProgressMonitor
) -> VoiceClip:
    """Trim `samples`, cut them at a pause, normalize their level and match a transcript to them.

    `name` identifies the audio in error messages.
    """
    clip, _ = _preprocess_reference(model, samples, name, transcript, monitor)
    return clip


def replace_voice_transcript(
    model: SpeechModel, voice: VoiceClip, transcript: str, monitor: ProgressMonitor
) -> VoiceClip:
    """Return `voice` with `transcript`, corrected wherever the audio contradicts it."""
    if transcript == voice.transcript or not has_words(transcript):
        return replace(voice, transcript=transcript)
    text = normalize_for_model(model, transcript)
    verified = _match_transcript(model, load_voice_audio(model, voice, monitor), text, is_complete=True)
    return replace(voice, transcript=transcript if verified.text == text else verified.text)


def format_corrections(path: Path, corrections: Sequence[Correction]) -> tuple[str, ...]:
    """Return a warning that lists the corrections to the transcript of `path`, if there are any."""
    if not corrections:
        return ()
    summary = format_truncated_list([correction.format_change() for correction in corrections])
    return (f"The transcript does not match {path.name}, and was corrected from the audio: {summary}.",)


def encode_source_timbre(
    model: SpeechModel, source: AudioSource, ranges: Sequence[TimeRange], monitor: ProgressMonitor
) -> EncodedReference:
    """Encode a timbre reference from as many of `ranges`, in order, as fit the model's reference length."""
    max_seconds = get_max_speech_seconds(model, model.capabilities.max_reference_seconds)
    selected_ranges: list[TimeRange] = []
    for time_range in ranges:
        remaining_seconds = max_seconds - sum(selected.duration_seconds for selected in selected_ranges)
        if remaining_seconds < MIN_SPEECH_SECONDS:
            break
        selected_ranges.append(TimeRange(time_range.start, min(time_range.end, time_range.start + remaining_seconds)))
    excerpts = [_fade_edges(source.read(time_range), source.sample_rate) for time_range in selected_ranges]
    clip = create_padded_clip(model, np.concatenate(excerpts), monitor)
    return EncodedReference(model.encoder.encode_speech(clip), model.encoder.extract_features(clip.samples), None)


def encode_melodic_style(
    model: SpeechModel, clip: AudioClip, transcript: str | None, semitones: int | None
) -> StylePrompt:
    """Encode `clip` as a style prompt with melody codes. Without a transcript, the prompt is empty."""
    if not transcript:
        return StylePrompt()
    codes = model.encoder.encode_speech(clip, semitones)
    return StylePrompt(transcript, codes, model.encoder.encode_melody(clip, semitones))


def load_voice_audio(
    model: SpeechModel, voice: PreprocessedVoice, monitor: ProgressMonitor = NULL_MONITOR
) -> AudioClip:
    """Decode the audio of `voice`, which is already trimmed and normalized."""
    sample_rate = model.codec.sample_rate
    samples = decode_audio(voice.flac_bytes, sample_rate, MAX_SEARCH_SECONDS, "the voice's clip")
    if len(samples) < MIN_SPEECH_SECONDS * sample_rate:
        raise Refused("The voice's clip is too short. Choose another voice.")
    return _create_clip(model, samples, monitor)


def create_padded_clip(model: SpeechModel, speech: Samples, monitor: ProgressMonitor = NULL_MONITOR) -> AudioClip:
    """Return trimmed `speech` at the reference level, with faded edges and a short silence on both sides."""
    sample_rate = model.codec.sample_rate
    padding = (int(LEADING_SILENCE_SECONDS * sample_rate), int(TRAILING_SILENCE_SECONDS * sample_rate))
    return create_normalized_clip(model, np.pad(_fade_edges(speech, sample_rate), padding), monitor)


def create_normalized_clip(model: SpeechModel, samples: Samples, monitor: ProgressMonitor = NULL_MONITOR) -> AudioClip:
    """Return `samples` at the reference level, without DC offset."""
    centered = samples - samples.mean()
    gain = np.float32(REFERENCE_RMS / (compute_rms(centered) + 1e-9))
    return _create_clip(model, centered * gain, monitor)


def get_max_speech_seconds(model: SpeechModel, max_clip_seconds: float) -> float:
    """Return the longest speech for which `create_padded_clip` gives at most `max_clip_seconds`."""
    return max_clip_seconds - LEADING_SILENCE_SECONDS - TRAILING_SILENCE_SECONDS - 1 / model.codec.frame_rate


def normalize_for_model(model: SpeechModel, text: str, language: str | None = None) -> str:
    """Return the spoken form of `text` on one line. Raises `Refused` if the model cannot speak it."""
    return " ".join(sentence.text for sentence in model.split_sentences(text, NULL_MONITOR, language))


def transcribe_clip(model: SpeechModel, clip: AudioClip, monitor: ProgressMonitor) -> str | None:
    """Return Whisper's hypothesis in spoken form, or None if there is none that the model could speak."""
    if not model.asr.get_whisper(monitor).can_transcribe:
        return None
    return _transcribe_spoken_form(model, clip.create_decoding_session()) or None


def find_matching_prefix(transcript: str, hypothesis: str) -> str:
    """Return the prefix of `transcript` that best matches `hypothesis`, or `hypothesis` if none is similar."""
    prefix = find_closest_prefix(transcript, hypothesis)
    return prefix if compute_text_similarity(prefix, hypothesis) >= MIN_TRANSCRIPT_SIMILARITY else hypothesis


def has_plausible_rate(transcript: str | None, seconds: float) -> bool:
    """Return whether `transcript` could be spoken or sung in `seconds`."""
    chars_per_second = count_characters(transcript or "") / seconds
    return MIN_TRANSCRIPT_CHARS_PER_SECOND <= chars_per_second <= MAX_TRANSCRIPT_CHARS_PER_SECOND


def _preprocess_reference(
    model: SpeechModel, samples: Samples, name: str, transcript: str | None, monitor: ProgressMonitor
) -> tuple[VoiceClip, tuple[Correction, ...]]:
    """Return the result of `create_voice_clip`, and the corrections that it made to `transcript`."""
    sample_rate = model.codec.sample_rate
    max_seconds = get_max_speech_seconds(model, model.capabilities.max_reference_seconds)
    excerpt = extract_leading_speech(samples, sample_rate, max_seconds)
    speech_seconds = len(excerpt.samples) / sample_rate
    if speech_seconds < MIN_SPEECH_SECONDS:
        is_silent = len(samples) >= MIN_SPEECH_SECONDS * sample_rate and speech_seconds == 0
        reason = "it is silent" if is_silent else "it is too short"
        raise Refused(f"Cannot take a voice from {name}: {reason}. Give at least a second of speech.")

    text = normalize_for_model(model, transcript) if transcript and has_words(transcript) else ""
    monitor.report_progress("Listening to the voice")
    clip = create_padded_clip(model, excerpt.samples, monitor)
    verified = _match_transcript(model, clip, text, excerpt.is_complete)
    codes = tuple(model.encoder.encode_speech(clip))
    voice_clip = VoiceClip(encode_flac(clip.samples, sample_rate), verified.text, model.encoder.fingerprint, codes)
    return voice_clip, verified.corrections


def _match_transcript(model: SpeechModel, clip: AudioClip, text: str, is_complete: bool) -> VerifiedTranscript:
    """Return the words of `clip`, in the spelling of `text`. Unless `is_complete`, `text` continues after the clip."""
    if model.asr.get_whisper(clip.monitor).can_transcribe:
        session = clip.create_decoding_session()
        if text and is_complete and is_greedy_transcript(session, text):
            return VerifiedTranscript(text)
        hypothesis = _transcribe_spoken_form(model, session)
        if has_plausible_rate(hypothesis, clip.seconds):
            if not text:
                return VerifiedTranscript(hypothesis)
            excerpt_text = text if is_complete else find_closest_prefix(text, hypothesis)
            return correct_transcript(session, hypothesis, excerpt_text)
    # Without a hypothesis, only the length of `text` can be checked.
    is_usable = is_complete and has_plausible_rate(text, clip.seconds)
    return VerifiedTranscript(text if is_usable else "")


def _transcribe_spoken_form(model: SpeechModel, session: WhisperDecodingSession) -> str:
    try:
        return normalize_for_model(model, session.transcribe())
    except Refused:  # there are no words, or none that the model could speak
        return ""


def _encode_reference(model: SpeechModel, voice: PreprocessedVoice, monitor: ProgressMonitor) -> EncodedReference:
    clip = load_voice_audio(model, voice, monitor)
    try:
        text = normalize_for_model(model, voice.transcript)
    except Refused:  # the transcript is empty, or in a language of another model
        text = ""
    if clip.seconds > model.capabilities.max_reference_seconds + LENGTH_TOLERANCE_SECONDS:
        shortened = create_voice_clip(model, clip.samples, "the voice's clip", text, monitor)
        return _encode_reference(model, shortened, monitor)

    encoder = model.encoder
    codes = voice.get_codes(encoder.fingerprint) or []
    if not model.codec.is_valid_encoding(codes, len(clip.samples)):
        codes = encoder.encode_speech(clip)
    # Words that the codes do not contain would leak into the take, so an implausible transcript is dropped.
    is_plausible = has_plausible_rate(text, clip.seconds - TRAILING_SILENCE_SECONDS)
    return EncodedReference(
        codes,
        encoder.extract_features(clip.samples),
        transcript=ensure_final_punctuation(text) if is_plausible else None,
        clip=VoiceClip(voice.flac_bytes, voice.transcript, encoder.fingerprint, tuple(codes)),
    )


def _fade_edges(speech: Samples, sample_rate: int) -> Samples:
    """Remove the DC offset and apply a linear fade to both ends."""
    indices = np.arange(len(speech))
    envelope = np.minimum(1, np.minimum(indices, indices[::-1]) / (FADE_SECONDS * sample_rate))
    faded: Samples = ((speech - speech.mean()) * envelope).astype(np.float32)
    return faded


def _create_clip(model: SpeechModel, samples: Samples, monitor: ProgressMonitor) -> AudioClip:
    """Pad `samples` to whole frames. Otherwise the rest of the last frame would be decoded at the start of a take."""
    padded = np.pad(samples, (0, -len(samples) % model.codec.samples_per_frame))
    return AudioClip(model.asr, padded, model.codec.sample_rate, monitor)
