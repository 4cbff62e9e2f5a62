"""Loading, trimming and caching of reference clips. The test audio comes from the built-in voices."""

import numpy as np
import pytest
import soundfile
import soxr

from timbrel import Engine, Refused
from timbrel.library.voices import BuiltInVoice, list_built_in_voices
from timbrel.tasks.reference_audio import find_matching_prefix, get_encoded_reference, load_voice_audio
from timbrel.utils.progress import NULL_MONITOR

SAMPLE_RATE = 24_000
JOHN = BuiltInVoice("john")
LINDA = BuiltInVoice("linda")
JOHN_SAMPLES, _ = soundfile.read(JOHN.audio_path, dtype="float32")
LINDA_SAMPLES, _ = soundfile.read(LINDA.audio_path, dtype="float32")
FULL_SCALE_SAMPLES = JOHN_SAMPLES / np.abs(JOHN_SAMPLES).max()
PAUSE_SAMPLES = np.zeros(SAMPLE_RATE // 4, np.float32)
MEL_BINS_BELOW_3_KHZ = slice(0, 48)
TRANSCRIPT_WITH_NAMES = "Stephen's sister Maeve came home, and then the others followed her in."


@pytest.fixture
def encode_clip(engine, tmp_path):
    """A function that writes samples to a file, always at the same path, and encodes that file as a reference."""

    def write_and_encode(samples, transcript=JOHN.transcript, sample_rate=SAMPLE_RATE, **write_options):
        path = tmp_path / "clip.wav"
        soundfile.write(path, samples, sample_rate, **write_options)
        with engine.locked() as context:
            return get_encoded_reference(context, path, transcript, NULL_MONITOR)

    return write_and_encode


@pytest.mark.network
@pytest.mark.parametrize(
    ("samples", "write_options"),
    [
        pytest.param(
            np.stack([soxr.resample(JOHN_SAMPLES, SAMPLE_RATE, 48_000)] * 2, axis=1),
            {"sample_rate": 48_000, "subtype": "PCM_24"},
            id="48 kHz stereo",
        ),
        pytest.param(soxr.resample(JOHN_SAMPLES, SAMPLE_RATE, 8_000), {"sample_rate": 8_000}, id="8 kHz"),
        pytest.param(JOHN_SAMPLES, {"subtype": "FLOAT"}, id="float"),
        pytest.param(JOHN_SAMPLES, {"format": "WAVEX"}, id="extensible"),
        pytest.param(JOHN_SAMPLES, {"format": "MP3"}, id="mp3 named wav"),
        pytest.param(np.stack([np.zeros_like(JOHN_SAMPLES), JOHN_SAMPLES], axis=1), {}, id="one silent channel"),
        pytest.param(FULL_SCALE_SAMPLES / 100, {}, id="quiet"),
        pytest.param(FULL_SCALE_SAMPLES, {}, id="full scale"),
        pytest.param(np.pad(JOHN_SAMPLES, 5 * SAMPLE_RATE) + 0.05, {}, id="padded with DC offset"),
    ],
)
def test_reference_is_independent_of_file_format_and_level(encode_clip, samples, write_options):
    expected = encode_clip(JOHN_SAMPLES)
    reference = encode_clip(samples, **write_options)
    assert reference.transcript == JOHN.transcript
    assert len(reference.features) == 4 * len(reference.codes)
    assert abs(len(reference.codes) - len(expected.codes)) <= 1
    peak_difference = reference.features.amax(0) - expected.features.amax(0)
    assert peak_difference[MEL_BINS_BELOW_3_KHZ].abs().mean() < 0.1


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros(3 * SAMPLE_RATE), "silent"),
        (JOHN_SAMPLES[SAMPLE_RATE : SAMPLE_RATE + SAMPLE_RATE // 5], "too short"),
        (JOHN_SAMPLES[:0], "too short"),
    ],
)
def test_silent_or_short_reference_is_rejected(encode_clip, samples, message):
    with pytest.raises(Refused, match=message):
        encode_clip(samples)


@pytest.mark.network
@pytest.mark.parametrize("has_transcript", [True, False])
def test_long_reference_and_its_transcript_are_truncated_at_pause(encode_clip, has_transcript):
    repeat_count = 7
    samples = np.concatenate([JOHN_SAMPLES, PAUSE_SAMPLES, LINDA_SAMPLES, PAUSE_SAMPLES] * repeat_count)
    transcript = f"{JOHN.transcript} {LINDA.transcript} " * repeat_count
    reference = encode_clip(samples, transcript if has_transcript else None)
    assert reference.transcript == f"{JOHN.transcript} {LINDA.transcript}"
    assert len(reference.codes) <= 8 * 25  # 8 s at 25 codes per second


@pytest.mark.network
def test_reference_that_ends_mid_word_does_not_leak_into_take(engine, asr_evaluator, tmp_path):
    path = tmp_path / "truncated.wav"
    truncated_samples = LINDA_SAMPLES[: int(0.75 * SAMPLE_RATE)]
    soundfile.write(path, np.concatenate([LINDA_SAMPLES, PAUSE_SAMPLES, truncated_samples]), SAMPLE_RATE)
    text = "Would you rather walk to the station?"
    take = engine.say(text, path, voice_text=f"{LINDA.transcript} The rain had stopped", seed=1)
    hypothesis = asr_evaluator.transcribe(take)
    # A leak adds words. One substitution is allowed, because the take differs between processors.
    assert len(hypothesis.split()) == len(text.split())
    assert asr_evaluator.compute_wer([text], [hypothesis]) < 0.2


def test_matching_prefix_keeps_transcript_spelling():
    prefix = find_matching_prefix(TRANSCRIPT_WITH_NAMES, "Stevens sister may have came home.")
    assert prefix == "Stephen's sister Maeve came home,"


def test_matching_prefix_falls_back_to_hypothesis():
    assert find_matching_prefix(TRANSCRIPT_WITH_NAMES, "Quite different words.") == "Quite different words."


@pytest.mark.network
def test_reference_is_cached_by_content_not_path(encode_clip):
    reference = encode_clip(JOHN_SAMPLES)
    assert encode_clip(JOHN_SAMPLES) is reference
    assert encode_clip(LINDA_SAMPLES).codes != reference.codes


@pytest.mark.network
def test_precomputed_codes_match_built_in_clips():
    model = Engine("starter", "cpu", "float32").model
    for voice in list_built_in_voices():
        precomputed_codes = voice.get_codes(model.encoder.fingerprint)
        expected_codes = model.encoder.encode_speech(load_voice_audio(model, voice))
        assert np.equal(precomputed_codes, expected_codes).mean() > 0.97


def test_built_in_voices_do_not_load_whisper(monkeypatch):
    monkeypatch.setattr("timbrel.models.asr.service.fetch_whisper", lambda *_: pytest.fail("Whisper was fetched"))
    engine = Engine()
    for voice in ("linda", "John"):
        assert 0.3 < engine.say("Hello.", voice, seed=1).seconds < 2
