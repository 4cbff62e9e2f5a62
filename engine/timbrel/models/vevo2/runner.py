"""Vevo2 inference: a Qwen2 model samples content-style codes, and a flow model and a vocoder decode them."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch

from timbrel.audio import Samples
from timbrel.layers.qwen2 import Qwen2
from timbrel.layers.vocos import Vocos
from timbrel.models.inputs import (
    AcousticInput,
    CodeRequest,
    DecodeOptions,
    EncodedReference,
    GeneratedCodes,
    RunnerResources,
    SegmentPrompt,
)
from timbrel.models.vevo2.audio_decoder import AudioDecoder
from timbrel.models.vevo2.config import Vevo2Config
from timbrel.models.vevo2.flow import FlowMatchingModel
from timbrel.models.vevo2.flow_solver import FlowSolver
from timbrel.models.vevo2.prompt import build_prompt_ids, count_prefix_tokens
from timbrel.models.vevo2.reference_solver import ReferenceSolver
from timbrel.models.vevo2.solver_config import SolverConfig, select_solver_config
from timbrel.models.vevo2.tokenizer import Vevo2Tokenizer
from timbrel.ops.kv_cache import KVCache
from timbrel.ops.sampler import DecodeRequest, SamplingParams, TokenConstraints
from timbrel.runtime.decoder_runner import DecoderRunner
from timbrel.runtime.reference_decoder import ReferenceDecoder
from timbrel.text.phone_alignment import compute_alignment_error
from timbrel.utils.progress import ProgressMonitor

MAX_SEQUENCE_LENGTH = 2048
KV_POSITIONS_PER_SLOT = 768
WARM_UP_CODE_COUNT = 40
PROBE_TIMESTEP = 0.5


class Vevo2Runner:
    """Implements `ModelRunner`."""

    def __init__(
        self,
        config: Vevo2Config,
        vocabulary: Vevo2Tokenizer,
        ar: Qwen2,
        flow: FlowMatchingModel,
        vocoder: Vocos,
        resources: RunnerResources,
    ) -> None:
        self._config = config
        self._vocabulary = vocabulary
        self._ar = ar
        self._flow = flow
        self._vocoder = vocoder
        self._device = ar.lm_head_weight.device
        self.sampling_params = SamplingParams(
            config.generation.temperature, repetition_penalty=config.generation.repetition_penalty
        )

        capacity = min(config.ar.max_position_embeddings, MAX_SEQUENCE_LENGTH)
        total_positions = resources.scheduler.limits.max_num_seqs * min(capacity, KV_POSITIONS_PER_SLOT)
        kv_cache = KVCache(ar, capacity, resources.weights_id, total_positions)
        constraints = TokenConstraints(vocabulary.allowed_token_ids, vocabulary.stop_token_ids)
        self.decoder = DecoderRunner(ar, kv_cache, resources.graphs, resources.ops, constraints, resources.scheduler)
        self._flow_solver = FlowSolver(flow.diff_estimator, resources.graphs, resources.ops)

        is_reference = resources.use_reference_path
        self.generate_tokens = (ReferenceDecoder(ar, constraints) if is_reference else self.decoder).generate
        solver = ReferenceSolver(flow.diff_estimator) if is_reference else self._flow_solver
        self.audio_decoder = AudioDecoder(config, flow, vocoder, solver)

    def count_free_positions(self, prompt: SegmentPrompt) -> int:
        return self.decoder.kv_cache.capacity - len(build_prompt_ids(self._vocabulary, prompt))

    def generate_codes(
        self, requests: Sequence[CodeRequest], check_cancelled: Callable[[], None]
    ) -> list[GeneratedCodes]:
        vocabulary = self._vocabulary
        prefix_keys = [(request.prompt.style, request.prompt.melody is not None) for request in requests]
        prefix_lengths = {key: count_prefix_tokens(vocabulary, *key) for key in set(prefix_keys)}
        decode_requests = []
        for request, prefix_key in zip(requests, prefix_keys, strict=True):
            prompt_ids = build_prompt_ids(vocabulary, request.prompt)
            uniforms = request.rng.random(request.max_frames, np.float32)
            decode_requests.append(DecodeRequest(prompt_ids, uniforms, request.min_frames, prefix_lengths[prefix_key]))
        return [
            GeneratedCodes(
                vocabulary.convert_ids_to_codes(token_ids), is_truncated=token_ids[-1] not in vocabulary.stop_token_ids
            )
            for token_ids in self.generate_tokens(decode_requests, self.sampling_params, check_cancelled)
        ]

    def count_alignment_errors(self, text: str, codes: Sequence[int]) -> float | None:
        """Compare `text` with the phones that the codes stand for. Only the starter's codes are phones."""
        phone_letters = self._config.generation.code_letters
        if not phone_letters:
            return None
        half_phones = [code * 2 * len(phone_letters) // self._config.flow.cond_codebook_size for code in codes]
        return compute_alignment_error(text, half_phones, phone_letters)

    def estimate_decode_cost(self, reference: EncodedReference, seconds: float) -> float:
        """Count the mel frames of the reference once, and those of the speech once for each guidance pass."""
        mel_frame_rate = self._config.sample_rate / self._config.mel.hop_size
        return len(reference.features) + 2 * seconds * mel_frame_rate

    def decode_audio(
        self, inputs: Sequence[AcousticInput], options: DecodeOptions, monitor: ProgressMonitor
    ) -> list[Samples]:
        solver_config = select_solver_config(options.quality, options.steps, self._config.generation)
        return self.audio_decoder.decode(inputs, solver_config, monitor)

    def run_eager_forward(self, reference: EncodedReference, component_names: Collection[str]) -> None:
        if "AR" in component_names:
            prompt_ids = self._vocabulary.prompt(f" {reference.transcript}", reference.codes)
            self._ar.compute_hidden_states(torch.tensor([prompt_ids], device=self._device))
        if "flow" in component_names:
            mel = reference.features[None]
            noise = torch.randn(mel.shape, generator=torch.Generator().manual_seed(0)).to(mel)
            noisy_mel = noise.lerp(mel, PROBE_TIMESTEP)
            prompt_length = mel.shape[1] // 3
            noisy_mel[:, :prompt_length] = mel[:, :prompt_length]
            condition = self._flow.embed_condition(torch.tensor([reference.codes], device=self._device))
            self._flow.diff_estimator(noisy_mel, mel.new_full([1], PROBE_TIMESTEP), condition)
        if "vocoder" in component_names:
            self._vocoder.predict_spectra([reference.features])

    def warm_up(self, monitor: ProgressMonitor) -> None:
        codes = [0] * WARM_UP_CODE_COUNT
        request = DecodeRequest(self._vocabulary.prompt("", codes[:1]), np.zeros(2, np.float32))
        self.generate_tokens([request], self.sampling_params, monitor.raise_if_cancelled)
        flow_config = self._config.flow
        mel = torch.zeros(len(codes) * flow_config.cond_scale_factor, flow_config.mel_dim, device=self._device)
        segment = AcousticInput(EncodedReference(codes, mel, None), codes, np.random.default_rng(0))
        self.audio_decoder.decode([segment], SolverConfig(1), monitor)
        self.decoder.kv_cache.truncate(0)

    def invalidate_weights(self) -> None:
        self._flow_solver.invalidate_weights()

    def free_memory(self) -> None:
        self.decoder.clear_caches()
        self._flow_solver.free_memory()
