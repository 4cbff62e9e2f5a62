"""Encodes transcribed clips as training examples, and selects the reference clip of the adapter's card."""

from collections.abc import Generator, Sequence
from itertools import groupby

import torch

from timbrel.audio import Samples
from timbrel.audio.reader import read_audio
from timbrel.audio.vad import extract_leading_speech
from timbrel.audio.writer import encode_flac
from timbrel.errors import Refused, format_truncated_list
from timbrel.library.datasets import ClipDataset, TrainingClip, TrainingWorkspace
from timbrel.models.asr.verification import compute_text_similarity
from timbrel.models.inputs import TrainingExample
from timbrel.models.interface import SpeechModel
from timbrel.tasks.reference_audio import (
    create_padded_clip,
    find_matching_prefix,
    get_max_speech_seconds,
    normalize_for_model,
)
from timbrel.text.alignment import split_words
from timbrel.text.segmentation import ensure_final_punctuation
from timbrel.training.preprocessing import MAX_DATASET_SECONDS, FeatureCache
from timbrel.types.voice import VoiceClip
from timbrel.utils.progress import ProgressMonitor

MIN_CLIP_COUNT = 3
MIN_DATASET_SECONDS = 10
MAX_REFERENCE_SECONDS = 5  # a longer reference slows down every take
MIN_REFERENCE_FRACTION = 0.6  # of the maximum reference length
MIN_REFERENCE_SIMILARITY = 0.9  # of a reference's transcript to Whisper's hypothesis
REFERENCE_CANDIDATE_COUNT = 5


class TrainingDataset:
    """The included clips of a dataset. Construction raises `Refused` if they are too few."""

    def __init__(self, model: SpeechModel, dataset: ClipDataset, monitor: ProgressMonitor) -> None:
        self.clips = [clip for clip in dataset.clips if clip.is_included]
        self.examples: list[TrainingExample] = []  # one for each clip, once `load_examples` has finished
        self._model = model
        self._dataset = dataset
        self._monitor = monitor
        self._feature_cache = FeatureCache(model, TrainingWorkspace(dataset.source), monitor)
        if len(self.clips) < MIN_CLIP_COUNT or dataset.duration_seconds < MIN_DATASET_SECONDS:
            message = (
                f"Training needs at least {MIN_CLIP_COUNT} clips and {MIN_DATASET_SECONDS} seconds of speech, and "
                f"{dataset.source} has {len(self.clips)} and {dataset.duration_seconds:.0f}."
            )
            if dataset.excluded_clips:
                reasons = [f"{clip.what} ({clip.reason})" for clip in dataset.excluded_clips]
                message += f" Left out: {format_truncated_list(reasons)}."
            raise Refused(message)

    def load_examples(self) -> Generator[None]:
        """Fill `examples`, yielding after each so that other work can run."""
        for clip, speech in self._read_clips(self.clips):
            try:
                text = self._normalize_text(clip.text)
            except Refused as error:
                raise Refused(f"The words of {clip.label} cannot be used. {error}") from error
            encoded = self._feature_cache.encode_clip(speech)
            features = self._model.encoder.extract_features(create_padded_clip(self._model, speech).samples)
            self.examples.append(TrainingExample(text, encoded.codes, encoded.melody, features.cpu()))
            self._monitor.report_progress("Reading the clips", len(self.examples) / len(self.clips))
            yield

    def select_reference_clip(self, examples: Sequence[TrainingExample]) -> VoiceClip:
        """Return the most typical clip of a suitable length with a verified transcript, or else the start of one."""
        max_clip_seconds = min(self._model.capabilities.max_reference_seconds, MAX_REFERENCE_SECONDS)
        max_seconds = get_max_speech_seconds(self._model, max_clip_seconds)
        min_seconds = MIN_REFERENCE_FRACTION * max_seconds
        ranked_clips = self._rank_by_typicality(examples)
        candidates = [clip for clip in ranked_clips if min_seconds <= clip.duration_seconds <= max_seconds]
        for clip, speech in self._read_clips(candidates[:REFERENCE_CANDIDATE_COUNT]):
            hypothesis = self._feature_cache.encode_clip(speech).hypothesis
            if compute_text_similarity(clip.text, hypothesis) >= MIN_REFERENCE_SIMILARITY:
                return self._create_voice_clip(speech, clip.text)

        if candidates:
            fallback = candidates[0]
        else:
            typical_clips = ranked_clips[:REFERENCE_CANDIDATE_COUNT]
            fallback = max(typical_clips, key=lambda clip: min(clip.duration_seconds, max_seconds))
        return self._truncate_reference(fallback, max_seconds)

    def _rank_by_typicality(self, examples: Sequence[TrainingExample]) -> list[TrainingClip]:
        """Return the clips of `examples`, ordered by the distance of their spectrum from the mean."""
        spectra = torch.stack([_compute_speech_spectrum(example) for example in examples])
        distances = (spectra - spectra.mean(0)).abs().mean(1)
        clip_by_example = dict(zip(self.examples, self.clips, strict=True))
        return [clip_by_example[examples[index]] for index in distances.argsort().tolist()]

    def _truncate_reference(self, clip: TrainingClip, max_seconds: float) -> VoiceClip:
        """Return at most `max_seconds` of `clip`, with the part of its transcript that this covers."""
        ((_, speech),) = self._read_clips([clip])
        if clip.duration_seconds <= max_seconds:
            return self._create_voice_clip(speech, clip.text)
        sample_rate = self._model.codec.sample_rate
        speech = extract_leading_speech(speech, sample_rate, max_seconds).samples
        words = split_words(clip.text)
        estimated_word_count = max(1, round(len(words) * len(speech) / sample_rate / clip.duration_seconds))
        hypothesis = self._feature_cache.encode_clip(speech).hypothesis or "".join(words[:estimated_word_count])
        return self._create_voice_clip(speech, find_matching_prefix(clip.text, hypothesis))

    def _create_voice_clip(self, speech: Samples, text: str) -> VoiceClip:
        clip = create_padded_clip(self._model, speech)
        flac_bytes = encode_flac(clip.samples, clip.sample_rate)
        codes = tuple(self._feature_cache.encode_clip(speech).codes)
        return VoiceClip(flac_bytes, self._normalize_text(text), self._model.encoder.fingerprint, codes)

    def _normalize_text(self, text: str) -> str:
        return ensure_final_punctuation(normalize_for_model(self._model, text))

    def _read_clips(self, clips: Sequence[TrainingClip]) -> Generator[tuple[TrainingClip, Samples]]:
        """Yield each clip with its samples, reading a file once for consecutive clips."""
        sample_rate = self._model.codec.sample_rate
        for path, file_clips in groupby(clips, key=self._dataset.get_clip_path):
            samples = read_audio(path, sample_rate, MAX_DATASET_SECONDS)
            for clip in file_clips:
                end_sample = round(clip.end_seconds * sample_rate)
                if end_sample > len(samples):
                    raise Refused(f"{path} has changed since it was cut into clips. Open the recordings again.")
                yield clip, samples[round(clip.start_seconds * sample_rate) : end_sample]


def _compute_speech_spectrum(example: TrainingExample) -> torch.Tensor:
    """Return the mean features of the louder half of the frames."""
    frame_levels = example.features.mean(1)
    return example.features[frame_levels >= frame_levels.median()].mean(0)
