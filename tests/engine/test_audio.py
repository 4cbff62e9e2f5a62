"""Audio file input and output, level normalization and pitch tracking."""

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from timbrel import Refused
from timbrel.audio.loudness import OUTPUT_RMS, apply_gain, compute_rms, compute_take_gain
from timbrel.audio.pitch import PITCH_SAMPLE_RATE, compute_semitone_shift, track_pitch
from timbrel.audio.reader import read_audio
from timbrel.audio.writer import FORMATS_BY_SUFFIX, write_audio
from timbrel.errors import UnusableFileError

SAMPLE_RATE = 24_000


def generate_tone(frequency_hz, duration_seconds=1, sample_rate=SAMPLE_RATE):
    sample_indices = np.arange(int(duration_seconds * sample_rate))
    return (0.2 * np.sin(2 * np.pi * frequency_hz * sample_indices / sample_rate)).astype(np.float32)


def track_tone_pitch(frequency_hz):
    return track_pitch(generate_tone(frequency_hz, sample_rate=PITCH_SAMPLE_RATE))


def normalize_level(samples):
    return apply_gain(samples, compute_take_gain(samples, SAMPLE_RATE))


@pytest.mark.parametrize("suffix", FORMATS_BY_SUFFIX)
def test_long_audio_round_trips(tmp_path, suffix):
    path = tmp_path / f"Zoë 山田{suffix.upper()}"
    write_audio(path, [generate_tone(440, duration_seconds=180)], SAMPLE_RATE)
    samples = read_audio(path, SAMPLE_RATE, max_seconds=200)
    assert len(samples) == pytest.approx(180 * SAMPLE_RATE, abs=2000)
    assert np.abs(np.fft.rfft(samples[SAMPLE_RATE : 2 * SAMPLE_RATE])).argmax() == 440
    container, _ = FORMATS_BY_SUFFIX[suffix]
    assert soundfile.info(path).format == container


def test_format_is_detected_from_content_despite_raw_suffix(tmp_path):
    path = tmp_path / "clip.raw"
    soundfile.write(path, generate_tone(440), SAMPLE_RATE, "FLOAT", format="WAV")
    assert np.array_equal(read_audio(path, SAMPLE_RATE, max_seconds=10), generate_tone(440))


@pytest.mark.parametrize(("right_gain", "expected_gain"), [(1, 1), (0, 0.5), (-1, 1), (-0.9, 1)])
def test_channels_are_averaged_unless_they_cancel(tmp_path, right_gain, expected_gain):
    path = tmp_path / "clip.wav"
    tone = generate_tone(440)
    soundfile.write(path, np.outer(tone, [1, right_gain]), SAMPLE_RATE, "FLOAT")
    np.testing.assert_allclose(read_audio(path, SAMPLE_RATE, max_seconds=10), expected_gain * tone, atol=1e-7)


@pytest.mark.parametrize(
    ("value", "sample_rate", "reason"),
    [(np.nan, SAMPLE_RATE, "some of its samples are not numbers"), (0.1, 1000, "its sample rate is 1000 Hz")],
)
def test_unusable_audio_error_has_reason_without_path(tmp_path, value, sample_rate, reason):
    path = tmp_path / "clip.wav"
    soundfile.write(path, np.full(100, value), sample_rate, "FLOAT")
    with pytest.raises(UnusableFileError) as exception_info:
        read_audio(path, SAMPLE_RATE, max_seconds=10)
    assert exception_info.value.reason.startswith(reason)


def test_interrupted_write_leaves_directory_unchanged(tmp_path):
    def generate_chunks():
        yield generate_tone(440)
        raise KeyboardInterrupt

    path = tmp_path / "take.wav"
    path.write_bytes(b"original")
    with pytest.raises(KeyboardInterrupt):
        write_audio(path, generate_chunks(), SAMPLE_RATE)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"original"


@pytest.mark.parametrize(
    ("relative_path", "message"),
    [
        ("missing/take.wav", "(folder|directory) does not exist"),
        ("take.xyz", "must end in"),
        (".", "is a directory"),
    ],
)
def test_unwritable_path_is_rejected(tmp_path, relative_path, message):
    with pytest.raises(Refused, match=message):
        write_audio(tmp_path / relative_path, [generate_tone(440)], SAMPLE_RATE)


@given(gain=st.floats(1e-7, 5), spike=st.floats(0, 3), duration_seconds=st.floats(0.1, 4))
def test_normalization_limits_peak_and_gain(gain, spike, duration_seconds):
    samples = generate_tone(200, duration_seconds) * np.float32(gain)
    samples[100] = spike
    normalized_samples = normalize_level(samples)
    assert np.abs(normalized_samples).max() < 1
    assert compute_rms(normalized_samples) <= 10.001 * compute_rms(samples)


def test_normalization_reaches_output_level():
    normalized_samples = normalize_level(generate_tone(200, duration_seconds=3))
    assert compute_rms(normalized_samples) == pytest.approx(OUTPUT_RMS, rel=1e-3)


@pytest.mark.parametrize(("target_hz", "expected_semitones"), [(110, 0), (220, 12), (55, -12), (330, 7)])
def test_semitone_shift_is_folded_into_one_octave(target_hz, expected_semitones):
    assert compute_semitone_shift(track_tone_pitch(110), track_tone_pitch(target_hz)) == expected_semitones


@pytest.mark.parametrize(
    "samples",
    [np.zeros(PITCH_SAMPLE_RATE), np.random.default_rng(0).normal(size=PITCH_SAMPLE_RATE), np.ones(10)],
    ids=["silence", "noise", "shorter than a frame"],
)
def test_semitone_shift_is_zero_for_unvoiced_audio(samples):
    assert compute_semitone_shift(track_pitch(samples.astype(np.float32)), track_tone_pitch(220)) == 0


@pytest.mark.parametrize(
    ("sample_count", "frame_count", "mean_hz"),
    [(15_808, 58, 248.21817), (16_549, 61, 255.16966), (29_633, 113, 377.82169)],
)
def test_pitch_frame_positions_match_praat(sample_count, frame_count, mean_hz):
    """At these lengths a frame's edge or center is exactly on a sample. The values are from parselmouth 0.4.7."""
    times = np.arange(sample_count) / PITCH_SAMPLE_RATE
    chirp = 0.2 * np.sin(2 * np.pi * (100 * times + 150 * times**2))
    f0 = track_pitch(chirp.astype(np.float32))
    assert len(f0) == frame_count
    assert f0.mean() == pytest.approx(mean_hz, abs=1e-4)
