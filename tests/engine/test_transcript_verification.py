"""Supplied transcripts are checked against their audio, and typed edits are never dropped."""

from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from timbrel import Refused
from timbrel.audio.source import AudioSource
from timbrel.library.voices import BuiltInVoice
from timbrel.models.asr.correction import correct_transcript, find_closest_prefix
from timbrel.models.asr.decoding import WhisperDecodingSession
from timbrel.models.asr.model import WhisperModel
from timbrel.models.asr.verification import diff_words, have_same_words
from timbrel.tasks.reference_audio import get_encoded_reference
from timbrel.tasks.speech_editing import correct_hypothesis
from timbrel.tasks.transcription import LongFormTranscriber
from timbrel.utils.progress import NULL_MONITOR

SAMPLE_RATE = 24_000
JOHN = BuiltInVoice("john")  # "The old boat lay on the sand beside the wall."
JOHN_SAMPLES = soundfile.read(JOHN.audio_path, dtype="float32")[0]
HYPOTHESIS = "The oldest house on the hill was not unusual."


def create_session(hypothesis, llr):
    """Return a mock session that prefers `hypothesis` to any other text by `llr`."""
    return SimpleNamespace(compute_log_prob=lambda text: 0 if text == hypothesis else -llr)


@pytest.fixture
def encode_reference(engine, tmp_path):
    def encode_samples(samples, transcript):
        path = tmp_path / "clip.wav"
        soundfile.write(path, samples, SAMPLE_RATE)
        with engine.locked() as context:
            return get_encoded_reference(context, path, transcript, NULL_MONITOR)

    return encode_samples


@given(st.floats(0.01, 50))
def test_less_likely_typed_words_remain_edits(llr):
    new_text = "The newest house on the hill was not usual."
    assert correct_hypothesis(create_session(HYPOTHESIS, llr), HYPOTHESIS, new_text) == HYPOTHESIS


@pytest.mark.parametrize(
    "new_text",
    [HYPOTHESIS.replace("not ", ""), HYPOTHESIS.replace("hill", "road"), HYPOTHESIS.replace("hill", "green hill")],
    ids=["deletion", "other word", "insertion"],
)
def test_dissimilar_typed_words_remain_edits_at_any_likelihood(new_text):
    assert correct_hypothesis(create_session(HYPOTHESIS, -5), HYPOTHESIS, new_text) == HYPOTHESIS


def test_more_likely_spelling_is_not_an_edit():
    hypothesis = "The night rode home."
    new_text = "The knight rode home."
    assert correct_hypothesis(create_session(hypothesis, -1), hypothesis, new_text) == new_text


@pytest.mark.parametrize(("old_word", "new_word"), [("we'll", "well"), ("were", "we’re"), ("3.5", "35"), ("5", "5%")])
def test_audible_punctuation_is_a_difference(old_word, new_word):
    assert not have_same_words(old_word, new_word)
    assert len(list(diff_words(["Say ", old_word], ["Say ", new_word]))) == 1


@pytest.mark.parametrize(
    ("hypothesis", "transcript"),
    [("Stevens sister may have came home.", "Stephen's sister Maeve came home."), ("他们今天在家。", "她们今天再家。")],
)
def test_spelling_variants_are_kept(hypothesis, transcript):
    verified = correct_transcript(create_session(hypothesis, 30), hypothesis, transcript)
    assert (verified.text, verified.corrections) == (transcript, ())


@pytest.mark.parametrize(
    "transcript", ["今天天气很好。", "今天天气很好，我们去公园散步吧。", "明早八点有一场重要会议。"]
)
def test_chinese_transcript_is_corrected(transcript):
    hypothesis = "今天天气很好，我们去公园。"
    verified = correct_transcript(create_session(hypothesis, 30), hypothesis, transcript)
    assert have_same_words(verified.text, hypothesis)
    assert verified.corrections


def test_missing_last_word_is_added_after_misrecognized_word():
    hypothesis = "His belly couched him."
    assert correct_transcript(create_session(hypothesis, 15), hypothesis, "His belly counselled.").text == hypothesis


def test_sentence_skipped_by_whisper_is_kept():
    hypothesis = "We left. Nobody followed."
    transcript = "We left. Rain had flooded every street in that part of town. Nobody followed."
    assert correct_transcript(create_session(hypothesis, 12), hypothesis, transcript).text == transcript


def test_prefix_keeps_misrecognized_last_character():
    assert find_closest_prefix("我们明天去公园，然后回家。", "我们明天去公元") == "我们明天去公园，"


@pytest.mark.network
@pytest.mark.parametrize(
    ("transcript", "hypothesis", "expected"),
    [
        (
            "今天天气很好，我们去公园散步。然后回家吃饭。",
            "今天天氣很好,我們去公園散步",
            "今天天气很好，我们去公园散步。",
        ),
        (
            "今日はとてもいい天気ですね。散歩に行きましょう。",
            "きょうはとてもいい天気ですね",
            "今日はとてもいい天気ですね。",
        ),
    ],
    ids=["Chinese", "Japanese"],
)
def test_unspaced_transcript_is_cut_with_its_reference(encode_reference, monkeypatch, transcript, hypothesis, expected):
    """The starter speaks neither language, so its character filter and the transcription are mocked."""
    monkeypatch.setattr("timbrel.tasks.reference_audio.normalize_for_model", lambda model, text: text)
    monkeypatch.setattr(WhisperDecodingSession, "transcribe", lambda session: hypothesis)
    monkeypatch.setattr(
        WhisperDecodingSession, "compute_log_prob", lambda session, text: 0 if text == hypothesis else -10
    )
    reference = encode_reference(np.tile(JOHN_SAMPLES, 4), transcript)
    assert (reference.transcript, reference.warnings) == (expected, ())


@pytest.mark.network
@pytest.mark.parametrize("hypothesis", ["Amazing grace", ""], ids=["recognized", "taken for music"])
def test_slowly_sung_reference_keeps_its_style(encode_reference, monkeypatch, hypothesis):
    monkeypatch.setattr(WhisperDecodingSession, "transcribe", lambda session: hypothesis)
    samples = np.tile(JOHN_SAMPLES, 2)[: 3 * SAMPLE_RATE]
    reference = encode_reference(np.pad(samples, (0, SAMPLE_RATE // 2)), "Amazing grace.")
    assert reference.transcript == "Amazing grace."


@pytest.mark.network
@pytest.mark.parametrize(
    "transcript",
    [
        "The old boat lay on the sand.",
        "The old boat lay on the sand beside the wall all night.",
        "Seven children were waiting for their dinner.",
    ],
    ids=["partial", "too long", "wrong"],
)
def test_wrong_reference_transcript_is_corrected(encode_reference, transcript):
    reference = encode_reference(JOHN_SAMPLES, transcript)
    assert have_same_words(reference.transcript, JOHN.transcript)
    assert "corrected from the audio" in reference.warnings[0]


@pytest.mark.network
def test_right_reference_transcript_needs_no_transcription(encode_reference, monkeypatch):
    monkeypatch.delattr(WhisperDecodingSession, "transcribe")
    reference = encode_reference(JOHN_SAMPLES / 2, JOHN.transcript)
    assert (reference.transcript, reference.warnings) == (JOHN.transcript, ())


@pytest.mark.network
def test_transcript_is_used_if_whisper_cannot_transcribe(encode_reference, monkeypatch):
    monkeypatch.setattr(WhisperModel, "can_transcribe", False)
    transcript = "The old boat lay on the sand beside the gate."
    assert encode_reference(JOHN_SAMPLES, transcript).transcript == transcript


@pytest.mark.network
def test_take_warns_of_corrected_transcript(engine):
    take = engine.say("Hello.", JOHN.audio_path, voice_text="The old boat lay on the sand.", seed=1, quality="draft")
    assert "added “beside the wall.”" in take.warnings[0]


@pytest.mark.network
def test_saved_voice_has_corrected_transcript(engine):
    voice = engine.save_voice("Sailor", "john", text="The old boat lay on the sand.")
    assert have_same_words(voice.transcript, JOHN.transcript)


@pytest.mark.network
def test_source_clauses_have_corrected_transcript(engine):
    transcriber = LongFormTranscriber(
        engine.model, AudioSource(JOHN.audio_path, SAMPLE_RATE, NULL_MONITOR), NULL_MONITOR
    )
    (clause,) = transcriber.iter_clauses("The old boat lay on the sand.", max_seconds=12)
    assert have_same_words(clause.text, JOHN.transcript)
    assert "corrected from the audio" in clause.warnings[0]


@pytest.mark.network
def test_edit_refuses_partial_source_text(engine):
    with pytest.raises(Refused, match="lacks words that the recording says"):
        engine.edit(JOHN.audio_path, "The new boat", source_text="The old boat")


@pytest.mark.network
def test_edit_makes_both_changes(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("timbrel.tasks.speech_editing.MAX_ATTEMPTS", 1)
    path = tmp_path / "source.wav"
    engine.say("It was the oldest house in town.\n\nThat was not unusual.", "john", seed=1).save(path)
    take = engine.edit(path, "It was the newest house in town. That was not usual.", seed=1, quality="draft")
    new_words = " ".join(change.new for change in take.changes).split()
    assert {"newest", "usual."} <= set(new_words)
