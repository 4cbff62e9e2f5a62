"""Decodes content-style codes to audio: flow matching to a mel, then the vocoder."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from timbrel.audio import Samples
from timbrel.audio.griffin_lim import reconstruct_phase
from timbrel.audio.reader import resample
from timbrel.errors import NumericOverflowError
from timbrel.layers.vocos import Vocos
from timbrel.loader.device import to_device
from timbrel.models.inputs import AcousticInput
from timbrel.models.vevo2.config import Vevo2Config
from timbrel.models.vevo2.flow import FlowMatchingModel
from timbrel.models.vevo2.flow_solver import FlowInput, FlowSolver
from timbrel.models.vevo2.reference_solver import ReferenceSolver
from timbrel.models.vevo2.solver_config import SolverConfig
from timbrel.utils.progress import ProgressMonitor

FADE_SECONDS = 0.005  # at both ends of a segment, so that joins do not click
MIN_MEL_FRAMES = 4


class AudioDecoder:
    """Runs the flow model and the vocoder on a batch of segments."""

    def __init__(
        self, config: Vevo2Config, flow: FlowMatchingModel, vocoder: Vocos, solver: FlowSolver | ReferenceSolver
    ) -> None:
        self.solver = solver
        self._config = config
        self._flow = flow
        self._vocoder = vocoder

    def decode(
        self, inputs: Sequence[AcousticInput], solver_config: SolverConfig, monitor: ProgressMonitor
    ) -> list[Samples]:
        """Return the samples of each input. A pitch shift lengthens the mel and then resamples the audio."""
        mels = self.solve_mels(inputs, solver_config, monitor)
        pitch_ratios = [float(2 ** (segment.semitones / 12)) for segment in inputs]
        scaled_mels = [
            _scale_duration(mel, segment.time_scale * pitch_ratio)
            for mel, segment, pitch_ratio in zip(mels, inputs, pitch_ratios, strict=True)
        ]
        waveforms = self.vocode_mels(scaled_mels, monitor)
        sample_rate = self._config.sample_rate
        return [
            resample(waveform, sample_rate * pitch_ratio, sample_rate)
            for waveform, pitch_ratio in zip(waveforms, pitch_ratios, strict=True)
        ]

    @torch.inference_mode()
    def solve_mels(
        self, inputs: Sequence[AcousticInput], solver_config: SolverConfig, monitor: ProgressMonitor
    ) -> list[Tensor]:
        """Return the [frames, mel_dim] mel of each input, without the frames of its reference."""
        jobs = []
        for segment in inputs:
            reference_mel = segment.reference.features
            device = reference_mel.device
            condition = self._flow.embed_condition(
                to_device(np.array([segment.reference.codes + segment.codes]), device)
            )[0]
            # Sampled on the CPU, so that a seed gives the same noise on every device.
            noise_shape = (len(condition) - len(reference_mel), reference_mel.shape[1])
            noise = segment.rng.standard_normal(noise_shape, dtype=np.float32)
            jobs.append(FlowInput(reference_mel, condition, to_device(noise, device)))
        return self.solver.solve_batch(jobs, solver_config, monitor.raise_if_cancelled)

    @torch.inference_mode()
    def vocode_mels(self, mels: Sequence[Tensor], monitor: ProgressMonitor) -> list[Samples]:
        """Return the samples of each mel, faded in and out. Raises `NumericOverflowError` if any is not finite."""
        monitor.raise_if_cancelled()
        device_waveforms = [
            self._synthesize_waveform(spectra, monitor) for spectra in self._vocoder.predict_spectra(mels)
        ]
        waveforms: list[Samples] = [waveform.cpu().numpy() for waveform in device_waveforms]
        fade = np.linspace(0, 1, int(FADE_SECONDS * self._config.sample_rate), dtype=np.float32)
        for waveform in waveforms:
            if not np.isfinite(waveform).all():
                raise NumericOverflowError
            waveform[: len(fade)] *= fade
            waveform[-len(fade) :] *= fade[::-1]
        return waveforms

    def _synthesize_waveform(self, spectra: Tensor, monitor: ProgressMonitor) -> Tensor:
        vocoder = self._vocoder
        generation = self._config.generation
        stft = reconstruct_phase(
            vocoder.to_complex_stft(spectra),
            vocoder.head.istft.window,
            self._config.mel,
            generation.phase_rounds,
            generation.noise_above_hz,
            monitor.raise_if_cancelled,
        )
        return vocoder.synthesize_waveform(stft)


def _scale_duration(mel: Tensor, time_scale: float) -> Tensor:
    """Interpolate a [frames, mel_dim] mel along time, which preserves its pitch."""
    if time_scale == 1:
        return mel
    frame_count = max(MIN_MEL_FRAMES, int(len(mel) * time_scale))
    return F.interpolate(mel.T[None], frame_count, mode="linear")[0].T.contiguous()
