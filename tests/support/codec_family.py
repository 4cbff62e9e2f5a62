"""A second model family with tiny random weights, which proves that the engine depends on the interface alone.

It differs from Vevo2 where a codec language model does: two codebooks for each frame, a speaker embedding in place of a
mel, a codec decoder in place of a flow model and a vocoder, another sample rate, and no task but text to speech.
"""

import json
from dataclasses import asdict

import numpy as np
import torch
from safetensors.torch import save_file

from timbrel.bench.dummy_model import create_random_tensor
from timbrel.layers.basic import Embedding, Linear, Network
from timbrel.layers.qwen2 import Qwen2, Qwen2Config
from timbrel.loader.component import Component
from timbrel.loader.sharded_checkpoint import open_checkpoint
from timbrel.loader.weight_loader import LoadConfig, load_weights
from timbrel.loader.weight_mapper import WeightMapper, get_named_weights, raise_on_mismatch
from timbrel.models.asr.service import AsrService
from timbrel.models.inputs import GeneratedCodes, SegmentPrompt, StylePrompt
from timbrel.ops.kv_cache import KVCache
from timbrel.ops.sampler import DecodeRequest, SamplingParams, TokenConstraints
from timbrel.ops.validation import KernelWorkload
from timbrel.runtime.decoder_runner import DecoderRunner
from timbrel.text.character_filter import CharacterFilter
from timbrel.text.segmentation import split_and_normalize
from timbrel.types.capabilities import CodecSpec, ModelCapabilities
from timbrel.utils.progress import NULL_MONITOR

CODEC = CodecSpec(sample_rate=16_000, samples_per_frame=1280, codebook_size=16, codebook_count=2)
CAPABILITIES = ModelCapabilities(frozenset({"say"}), ("en",), max_reference_seconds=10, allows_derivatives=True)
HIDDEN_SIZE = 64
# Token ids: 256 bytes of text, then the codes of the first codebook, then the stop token.
FIRST_CODE_ID = 256
STOP_TOKEN_ID = FIRST_CODE_ID + CODEC.codebook_size
TALKER_CONFIG = Qwen2Config(
    vocab_size=STOP_TOKEN_ID + 1,
    hidden_size=HIDDEN_SIZE,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=512,
    rope_theta=10_000.0,
    rms_norm_eps=1e-6,
)
WHISPER_TINY_HIDDEN_SIZE = 384


class CodecDecoder(Network):
    def __init__(self):
        super().__init__()
        self.code_embedding = Embedding(CODEC.codebook_count * CODEC.codebook_size, HIDDEN_SIZE)
        self.out_proj = Linear(HIDDEN_SIZE, CODEC.samples_per_frame)

    def forward(self, codes, speaker_embedding):
        """Decode flat `codes` to a waveform."""
        frames = torch.tensor(codes).view(-1, CODEC.codebook_count)
        hidden_states = self.code_embedding(frames + CODEC.codebook_size * torch.arange(CODEC.codebook_count)).sum(1)
        return self.out_proj(hidden_states + speaker_embedding).float().flatten().tanh()


def create_networks():
    return {"talker": Qwen2(TALKER_CONFIG), "codec": CodecDecoder()}


def write_codec_model(directory):
    generator = torch.Generator().manual_seed(0)
    for name, network in create_networks().items():
        weights = get_named_weights(network)
        tensors = {key: create_random_tensor(key, weight.shape, generator) for key, weight in weights.items()}
        (directory / name).mkdir(parents=True)
        save_file(tensors, directory / name / "model.safetensors")
        (directory / name / "config.json").write_text(json.dumps(asdict(TALKER_CONFIG) if name == "talker" else {}))
    return directory


class ByteVocabulary:
    def encode(self, text):
        return list(text.encode())

    def prompt(self, text):
        return self.encode(f"{text}\n")


class CodecEncoder:
    fingerprint = "codec-family"

    def encode_speech(self, clip, semitones=None):
        """Quantize the level of each half of a frame."""
        levels = clip.samples.reshape(-1, CODEC.samples_per_frame // CODEC.codebook_count).std(1)
        return (levels / levels.max() * (CODEC.codebook_size - 1)).astype(int).tolist()

    def encode_melody(self, clip, semitones=None, seconds=None):
        return []

    def extract_features(self, samples):
        """Return a [1, HIDDEN_SIZE] speaker embedding: the normalized long-term spectrum."""
        spectrum = np.abs(np.fft.rfft(samples.reshape(-1, 2 * HIDDEN_SIZE))).mean(0)[:HIDDEN_SIZE]
        return torch.from_numpy(spectrum / spectrum.max()).float()[None]


class CodecRunner:
    def __init__(self, model, resources):
        self._model = model
        talker = model.language_model
        capacity = TALKER_CONFIG.max_position_embeddings
        kv_cache = KVCache(talker, capacity, resources.weights_id, resources.scheduler.limits.max_num_seqs * capacity)
        constraints = TokenConstraints(range(FIRST_CODE_ID, STOP_TOKEN_ID + 1), [STOP_TOKEN_ID])
        self.decoder = DecoderRunner(
            talker, kv_cache, resources.graphs, resources.ops, constraints, resources.scheduler
        )

    def count_free_positions(self, prompt):
        return self.decoder.kv_cache.capacity - len(self._build_prompt_ids(prompt))

    def generate_codes(self, requests, check_cancelled):
        # Random weights have no sense of duration, so each request gets half of its limit.
        frame_counts = [request.max_frames // 2 for request in requests]
        decode_requests = [
            DecodeRequest(self._build_prompt_ids(request.prompt), request.rng.random(count, np.float32), count)
            for request, count in zip(requests, frame_counts, strict=True)
        ]
        outputs = []
        for token_ids in self.decoder.generate(decode_requests, SamplingParams(), check_cancelled):
            first_codes = np.array(token_ids) - FIRST_CODE_ID
            frames = np.stack([first_codes, first_codes.cumsum() % CODEC.codebook_size], axis=1)
            outputs.append(GeneratedCodes(frames.flatten().tolist(), is_truncated=False))
        return outputs

    def count_alignment_errors(self, text, codes):
        return None

    def estimate_decode_cost(self, reference, seconds):
        return seconds * CODEC.frame_rate

    @torch.inference_mode()
    def decode_audio(self, inputs, options, monitor):
        codec_decoder = self._model.components["codec"].module
        return [codec_decoder(segment.codes, segment.reference.features).numpy() for segment in inputs]

    def run_eager_forward(self, reference, component_names):
        prompt_ids = self._build_prompt_ids(SegmentPrompt("", StylePrompt(reference.transcript, reference.codes)))
        self._model.language_model.compute_hidden_states(torch.tensor([prompt_ids]))
        self._model.components["codec"].module(reference.codes, reference.features)

    def warm_up(self, monitor):
        """The family runs on the CPU only."""

    def invalidate_weights(self):
        """Nothing here is derived from the weights."""

    def free_memory(self):
        self.decoder.clear_caches()

    def _build_prompt_ids(self, prompt):
        style_ids = [FIRST_CODE_ID + code for code in prompt.style.codes[:: CODEC.codebook_count]]
        return self._model.vocabulary.prompt(f"{prompt.style.transcript} {prompt.text}") + style_ids


class CodecManifest:
    is_repackaged = False
    asr_parameter_count = 0
    activation_bytes_per_row = 0

    def __init__(self, path):
        self.path = path
        self.components = {}
        for name, network in create_networks().items():
            config = json.loads((path / name / "config.json").read_text())
            mapper = WeightMapper(network, open_checkpoint(path / name, config.get("quantization_config")))
            raise_on_mismatch(path, mapper.find_mismatches())
            is_talker = name == "talker"
            self.components[name] = Component(
                name,
                directory=name,
                module=network,
                mapper=mapper,
                layer_count=config.get("num_hidden_layers", 0),
                is_adaptable=True,
                is_trainable=is_talker,
                adapter_root="model." if is_talker else "",
                quantization={"int8": "int8"} if is_talker else {},
            )

    def read_component_config(self, component):
        return json.loads((self.path / component.directory / "config.json").read_text())


class CodecModel:
    codec = CODEC
    capabilities = CAPABILITIES
    vocabulary = ByteVocabulary()
    encoder = CodecEncoder()

    def __init__(self, manifest, device_config, monitor):
        self.path = manifest.path
        self.components = manifest.components
        self.device_config = device_config
        self.device = device_config.device
        self.dtype = device_config.dtype
        for component in self.components.values():
            load_config = LoadConfig(self.device, self.dtype, component.quantization.get(device_config.quantization))
            load_weights(component.module, component.mapper, load_config, monitor.raise_if_cancelled)
        self.language_model = self.components["talker"].module
        self.asr = AsrService(WHISPER_TINY_HIDDEN_SIZE, None, device_config, "en")
        self.kernel_workload = KernelWorkload(
            self.language_model, self.device, self.dtype, CODEC.codebook_size + 1, False, lambda ops, randn: iter(())
        )

    def split_sentences(self, text, monitor=NULL_MONITOR, language=None):
        return split_and_normalize(text, CharacterFilter(self.vocabulary.encode), True, monitor, language)

    def create_runner(self, resources):
        return CodecRunner(self, resources)


class CodecFamily:
    def matches_path(self, path):
        return (path / "talker").is_dir()

    def read_manifest(self, path):
        return CodecManifest(path)

    def load_model(self, manifest, device_config, monitor):
        return CodecModel(manifest, device_config, monitor)
