"""The benchmark's workload, and the stages of Timbrel that it times."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from timbrel.audio import Samples
from timbrel.errors import Refused
from timbrel.library.voices import list_built_in_voices
from timbrel.models.asr.service import AudioClip
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import AcousticInput, EncodedReference
from timbrel.models.interface import SpeechModel
from timbrel.models.vevo2.model import Vevo2Model
from timbrel.models.vevo2.runner import Vevo2Runner
from timbrel.models.vevo2.solver_config import SolverConfig
from timbrel.ops.sampler import DecodeRequest
from timbrel.tasks.reference_audio import load_voice_audio
from timbrel.utils.progress import NULL_MONITOR

TRANSCRIPT = "We walked along the shore as the tide came in, and the morning light came softly."
TEXT = (
    "The ferry leaves at dawn, so pack your bag tonight and bring a warm coat, because the air on the open water "
    "turns cold long before we reach the island."
)


@dataclass(frozen=True)
class Workload:
    """Generate `audio_seconds` of speech in a new voice, from a reference clip of `clip_seconds`."""

    clip_seconds: float = 5
    audio_seconds: float = 10
    steps: int | None = None  # flow steps; None selects the model's default, which is 32 for Vevo2

    def load_reference_audio(self, model: SpeechModel) -> Samples:
        speech = np.concatenate([load_voice_audio(model, voice).samples for voice in list_built_in_voices()])
        return speech[: int(self.clip_seconds * model.codec.sample_rate)]


def unwrap_vevo2(context: InferenceContext) -> tuple[Vevo2Model, Vevo2Runner]:
    """Return the Vevo2 model and runner of `context`, for tools that measure or drive its stages one by one."""
    if not (isinstance(context.model, Vevo2Model) and isinstance(context.runner, Vevo2Runner)):
        raise Refused(f"This tool needs a model of the Vevo2 family, and {context.model.path} is not one.")
    return context.model, context.runner


class TimbrelPipeline:
    """The stages of `Engine.say` as separate calls, with a fixed number of generated tokens."""

    def __init__(self, context: InferenceContext) -> None:
        self.context = context
        self.model, self._runner = unwrap_vevo2(context)
        self.sampling_params = self._runner.sampling_params
        self._rng = np.random.default_rng(0)

    def encode_reference(self, samples: Samples) -> EncodedReference:
        codes = self.model.encoder.encode_speech(AudioClip(self.model.asr, samples, self.model.codec.sample_rate))
        return EncodedReference(codes, self.model.encoder.extract_features(samples), TRANSCRIPT)

    def generate_codes(self, prompt_ids: list[int], code_count: int) -> list[int]:
        self.context.decoder.prefix_cache.clear()  # the workload's voice and text count as new
        request = DecodeRequest(prompt_ids, self._rng.random(code_count, dtype=np.float32), min_tokens=code_count)
        (output_ids,) = self._runner.generate_tokens([request], self.sampling_params, NULL_MONITOR.raise_if_cancelled)
        return self.model.vocabulary.convert_ids_to_codes(output_ids)

    def generate_mel(self, reference: EncodedReference, codes: list[int], steps: int) -> Tensor:
        acoustic_input = AcousticInput(reference, codes, self._rng)
        return self._runner.audio_decoder.solve_mels([acoustic_input], SolverConfig(steps), NULL_MONITOR)[0]

    def generate_waveform(self, mel: Tensor) -> Samples:
        return self._runner.audio_decoder.vocode_mels([mel], NULL_MONITOR)[0]
