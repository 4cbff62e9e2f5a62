"""Pitch tracking by Boersma's autocorrelation method (1993), as in Praat, with the settings that Vevo2 uses."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from timbrel.audio import Samples

type FloatArray = NDArray[np.float64]

PITCH_SAMPLE_RATE = 16_000
PITCH_HOP_SECONDS = 0.016
MIN_PITCH_HZ = 50
MAX_PITCH_HZ = 1100
MAX_PERIOD_SAMPLES = PITCH_SAMPLE_RATE // MIN_PITCH_HZ
PERIODS_PER_WINDOW = 3
FFT_SIZE = 2048
SINC_RADIUS_SAMPLES = 70
REFINEMENT_STEPS_SAMPLES = (1, 0.05, 0.002)  # the point spacing of each parabolic fit to a correlation peak

VOICING_THRESHOLD = 0.6
SILENCE_THRESHOLD = 0.03
OCTAVE_COST = 0.01
OCTAVE_JUMP_COST = 0.35
VOICING_CHANGE_COST = 0.14
COST_INTERVAL_SECONDS = 0.01  # the hop for which the two transition costs are stated


class _FrameCandidates(NamedTuple):
    frequencies_hz: FloatArray
    scores: FloatArray


def track_pitch(waveform_16k: Samples) -> FloatArray:
    """Return F0 in Hz every 16 ms with unvoiced gaps interpolated, or an empty array if no frame is voiced."""
    waveform = waveform_16k.astype(np.float64)
    frame_centers = _compute_frame_centers(len(waveform))
    if not len(frame_centers) or not np.ptp(waveform):
        return np.empty(0)
    correlations, relative_peaks = _correlate_frames(waveform, frame_centers)
    silence_scores = np.maximum(0, 2 - relative_peaks * (1 + VOICING_THRESHOLD) / SILENCE_THRESHOLD)
    f0 = _find_viterbi_path(_find_candidates(correlations), VOICING_THRESHOLD + silence_scores)
    voiced_indices = np.flatnonzero(f0)
    if not len(voiced_indices):
        return np.empty(0)
    return np.interp(np.arange(len(f0)), voiced_indices, f0[voiced_indices])


def compute_semitone_shift(source_f0: FloatArray, target_f0: FloatArray) -> int:
    """Return the shift from the median of `source_f0` to that of `target_f0`, folded into [-12, 12] semitones."""
    if not len(source_f0) or not len(target_f0):
        return 0
    semitones = round(12 * math.log2(np.median(target_f0) / np.median(source_f0)))
    return semitones if abs(semitones) <= 12 else int(math.fmod(semitones, 12))


def _compute_frame_centers(sample_count: int) -> NDArray[np.int64]:
    """Return the index of the sample after each frame's center, with the frames centered in the clip.

    The arithmetic is in seconds: where a center falls exactly on a sample, upstream's rounding decides the side.
    """
    sample_seconds = 1 / PITCH_SAMPLE_RATE
    duration_seconds = sample_count * sample_seconds
    window_seconds = PERIODS_PER_WINDOW / MIN_PITCH_HZ
    frame_count = math.floor((duration_seconds - window_seconds) / PITCH_HOP_SECONDS) + 1
    first_center = duration_seconds / 2 - frame_count * PITCH_HOP_SECONDS / 2 + PITCH_HOP_SECONDS / 2
    centers = first_center + PITCH_HOP_SECONDS * np.arange(frame_count)
    return np.floor((centers - sample_seconds / 2) / sample_seconds + 1).astype(np.int64)


def _correlate_frames(waveform: FloatArray, frame_centers: NDArray[np.int64]) -> tuple[FloatArray, FloatArray]:
    """Return each frame's autocorrelation over the window's, [frames, lags], and its peak over the clip's, [frames]."""
    radius = PERIODS_PER_WINDOW * MAX_PERIOD_SAMPLES // 2 - 1
    frames = waveform[frame_centers[:, None] + np.arange(-radius, radius)]
    window = np.hanning(2 * radius + 2)[1:-1]
    local_means = frames[:, radius - MAX_PERIOD_SAMPLES : radius + MAX_PERIOD_SAMPLES].mean(axis=1, keepdims=True)
    frames = (frames - local_means) * window

    peak_radius = MAX_PERIOD_SAMPLES // 2 + 1
    local_peaks = np.abs(frames[:, radius - peak_radius : radius + peak_radius]).max(axis=1)
    global_peak = np.abs(waveform - waveform.mean()).max()
    correlations = _compute_autocorrelation(frames, radius) / _compute_autocorrelation(window, radius)
    return correlations, (local_peaks / global_peak).clip(max=1)


def _compute_autocorrelation(signals: FloatArray, max_lag: int) -> FloatArray:
    """Return the autocorrelation along the last axis, normalized to 1 at lag 0."""
    correlations = np.fft.irfft(np.abs(np.fft.rfft(signals, FFT_SIZE)) ** 2)[..., : max_lag + 1]
    return correlations / np.maximum(correlations[..., :1], 1e-300)


def _find_candidates(correlations: FloatArray) -> list[_FrameCandidates]:
    """Return the frequencies and scores of each frame's correlation peaks."""
    min_lag = 2
    previous_values = correlations[:, min_lag - 1 : MAX_PERIOD_SAMPLES]
    values = correlations[:, min_lag : MAX_PERIOD_SAMPLES + 1]
    next_values = correlations[:, min_lag + 1 : MAX_PERIOD_SAMPLES + 2]
    is_peak = (values > VOICING_THRESHOLD / 2) & (values > previous_values) & (values >= next_values)
    frame_indices, peak_indices = np.nonzero(is_peak)
    integer_lags = peak_indices + min_lag

    lags = integer_lags.astype(np.float64)
    for step in REFINEMENT_STEPS_SAMPLES:
        left = _interpolate_correlations(correlations, frame_indices, lags - step)
        center = _interpolate_correlations(correlations, frame_indices, lags)
        right = _interpolate_correlations(correlations, frame_indices, lags + step)
        curvature = (2 * center - left - right).clip(min=1e-15)
        lags = (lags + step * (right - left) / 2 / curvature).clip(integer_lags - 1, integer_lags + 1)

    frequencies_hz = PITCH_SAMPLE_RATE / lags
    strengths = _interpolate_correlations(correlations, frame_indices, lags)
    scores = np.minimum(strengths, 1 / strengths) - OCTAVE_COST * np.log2(MAX_PITCH_HZ / frequencies_hz)
    is_in_range = frequencies_hz < MAX_PITCH_HZ
    frame_offsets = np.searchsorted(frame_indices[is_in_range], np.arange(1, len(correlations)))
    frequencies_by_frame = np.split(frequencies_hz[is_in_range], frame_offsets)
    scores_by_frame = np.split(scores[is_in_range], frame_offsets)
    return list(map(_FrameCandidates, frequencies_by_frame, scores_by_frame))


def _interpolate_correlations(
    correlations: FloatArray, frame_indices: NDArray[np.intp], lags: FloatArray
) -> FloatArray:
    """Evaluate `correlations[frame_indices, lags]` at fractional lags with a Hann-windowed sinc."""
    taps = np.floor(lags).astype(int)[:, None] + np.arange(1 - SINC_RADIUS_SAMPLES, SINC_RADIUS_SAMPLES + 1)
    distances = lags[:, None] - taps
    window_radii = np.where(distances >= 0, distances[:, :1], -distances[:, -1:]) + 1
    weights = np.sinc(distances) * (1 + np.cos(np.pi * distances / window_radii)) / 2
    values: FloatArray = (correlations[frame_indices[:, None], np.abs(taps)] * weights).sum(axis=1)
    return values


def _find_viterbi_path(candidates: list[_FrameCandidates], unvoiced_scores: FloatArray) -> FloatArray:
    """Return the frequency in Hz of each frame's state on the best path. State 0, at 0 Hz, is unvoiced."""
    state_hz = [np.append(0, frame.frequencies_hz) for frame in candidates]
    state_scores = [np.append(score, frame.scores) for score, frame in zip(unvoiced_scores, candidates, strict=True)]

    path_scores = state_scores[0]
    backpointers = []
    for previous_hz, current_hz, scores in zip(state_hz, state_hz[1:], state_scores[1:], strict=False):
        costs = OCTAVE_JUMP_COST * np.abs(np.log2(previous_hz.clip(min=1)[:, None] / current_hz.clip(min=1)))
        costs[0, :] = VOICING_CHANGE_COST
        costs[:, 0] = VOICING_CHANGE_COST
        costs[0, 0] = 0
        transition_scores = path_scores[:, None] - costs * COST_INTERVAL_SECONDS / PITCH_HOP_SECONDS
        backpointers.append(transition_scores.argmax(axis=0))
        path_scores = transition_scores.max(axis=0) + scores

    reversed_path = [path_scores.argmax()]
    for previous_states in reversed(backpointers):
        reversed_path.append(previous_states[reversed_path[-1]])
    return np.array([frame_hz[state] for frame_hz, state in zip(state_hz, reversed(reversed_path), strict=True)])
