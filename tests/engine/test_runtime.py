"""The optimized decoder and solver against the reference ones, with graphs, layer capture and the KV cache."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from support.lora import ALL_LINEAR_LAYERS, create_lora_tensors, save_adapter
from timbrel import Engine, Refused
from timbrel.adapters.stack import AdapterStack
from timbrel.library.voices import BuiltInVoice
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import AcousticInput
from timbrel.models.vevo2.solver_config import SolverConfig
from timbrel.ops.sampler import DecodeRequest, SamplingParams
from timbrel.tasks.reference_audio import get_encoded_reference
from timbrel.utils.progress import NULL_MONITOR

SAMPLING_PARAMS = SamplingParams(temperature=0.8, repetition_penalty=1.1)
SENTENCE = "Turn left at the bakery and follow the river until you see a bridge."
SAMPLES_PER_CODE = 960


@dataclass(frozen=True)
class Outputs:
    token_ids: list[int]
    mel: torch.Tensor
    capture_count: int


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def float32_engine(request):
    torch.backends.cudnn.allow_tf32 = False
    return Engine("starter", request.param, "float32")


@pytest.fixture
def context(float32_engine, create_graph_capturer):
    """A context with CUDA graphs or, on the CPU, their emulation."""
    model = float32_engine.model
    context = InferenceContext(model, graph_capturer=create_graph_capturer(model.device))
    yield context
    context.swap_adapters(AdapterStack())


@pytest.fixture
def reference_context(float32_engine):
    """A context on the reference path. It shares its weights, and so the merged adapters, with `context`."""
    return InferenceContext(float32_engine.model, use_reference_path=True)


@pytest.fixture
def stack(float32_engine, tmp_path):
    tensors = create_lora_tensors(float32_engine.model, ALL_LINEAR_LAYERS, lora_b_std=0.01)
    adapter = float32_engine.load_adapter(save_adapter(tmp_path, tensors))
    return AdapterStack(entries=((adapter, 1.0),))


def get_voice(context):
    return get_encoded_reference(context, BuiltInVoice("john"), None, NULL_MONITOR)


def build_prompt(context, text=SENTENCE):
    voice = get_voice(context)
    return context.model.vocabulary.prompt(f"{voice.transcript} {text}", voice.codes)


def build_request(context, text, max_tokens, min_tokens, prefix_length):
    uniforms = np.random.default_rng(0).random(max_tokens, np.float32)
    return DecodeRequest(build_prompt(context, text), uniforms, min_tokens, prefix_length)


def generate_batch(context, requests):
    return context.runner.generate_tokens(requests, SAMPLING_PARAMS, NULL_MONITOR.raise_if_cancelled)


def generate_tokens(context, token_count=60, text=SENTENCE, prefix_length=0):
    request = build_request(context, text, max_tokens=token_count, min_tokens=token_count, prefix_length=prefix_length)
    return generate_batch(context, [request])[0]


def solve_mels(context, code_counts, solver_config):
    voice = get_voice(context)
    inputs = [AcousticInput(voice, voice.codes[:code_count], np.random.default_rng(0)) for code_count in code_counts]
    return context.runner.audio_decoder.solve_mels(inputs, solver_config, NULL_MONITOR)


def solve_mel(context, code_count=30, steps=4):
    return solve_mels(context, [code_count], SolverConfig(steps))[0]


def assert_mels_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_graphs_match_reference_across_adapter_swaps(context, reference_context, stack):
    def run_with_adapters(adapters):
        context.swap_adapters(adapters)
        outputs = Outputs(generate_tokens(context), solve_mel(context), context.counters.captures)
        assert outputs.token_ids == generate_tokens(reference_context)
        assert_mels_close(outputs.mel, solve_mel(reference_context))
        return outputs

    base = run_with_adapters(AdapterStack())
    adapted = run_with_adapters(stack)
    restored = run_with_adapters(AdapterStack())
    assert base.capture_count == restored.capture_count == 4  # one prefill, two key lengths and one flow shape
    assert base.token_ids == restored.token_ids != adapted.token_ids
    assert torch.equal(base.mel, restored.mel)
    assert not torch.allclose(base.mel, adapted.mel, atol=0.01)


def test_flow_graph_is_reused_for_other_lengths_and_step_counts(context, reference_context):
    bucket_end = 64 - len(get_voice(context).features) // 8 % 8  # a code count that just fills a token bucket
    for code_count, steps in [(bucket_end - 16, 2), (bucket_end - 22, 3), (bucket_end - 19, 1)]:
        assert_mels_close(solve_mel(context, code_count, steps), solve_mel(reference_context, code_count, steps))
    assert context.counters.captures == 1


def test_decoder_graphs_are_reused_for_other_prompt_lengths(context, reference_context):
    for text in ("A longer text than the next one.", "A short text, too."):
        assert generate_tokens(context, 10, text) == generate_tokens(reference_context, 10, text)
    assert context.counters.captures == 2  # one prefill and one decode step


@pytest.mark.parametrize("forces_graphs", [False, True])
def test_batched_decode_matches_single_decode(context, reference_context, forces_graphs):
    if not forces_graphs:
        context = InferenceContext(context.model)  # on the CPU, this selects `CpuOps` and no graphs
    max_tokens_by_text = {"Hi.": 60, SENTENCE: 20, "Good night, all.": 70, "Yes?": 1, "We wait.": 50}
    requests = [
        build_request(context, text, max_tokens, min_tokens=1, prefix_length=30)
        for text, max_tokens in max_tokens_by_text.items()
    ]
    outputs = generate_batch(context, requests)
    assert outputs == generate_batch(reference_context, requests)
    stop_token_ids = context.model.vocabulary.stop_token_ids
    assert [output_ids[-1] in stop_token_ids for output_ids in outputs] == [True, False, True, False, True]


@pytest.mark.parametrize(
    "solver_config", [SolverConfig(3), SolverConfig(2, cfg_scale=0), SolverConfig(4, cfg_scale=0.5, second_order=True)]
)
def test_batched_audio_decoding_matches_single_decoding(context, reference_context, solver_config):
    code_counts = [30, 3, 17]
    mels = solve_mels(context, code_counts, solver_config)
    assert_mels_close(mels, solve_mels(reference_context, code_counts, solver_config))

    vocoder = context.model.vocoder
    with torch.inference_mode():
        expected_spectra = [vocoder.predict_spectra([mel])[0] for mel in mels]
        torch.testing.assert_close(vocoder.predict_spectra(mels), expected_spectra, atol=2e-3, rtol=0)
    waveforms = context.runner.audio_decoder.vocode_mels(mels, NULL_MONITOR)
    assert [len(waveform) for waveform in waveforms] == [SAMPLES_PER_CODE * code_count for code_count in code_counts]


def test_prefix_cache_is_exact_and_keyed_by_adapter_stack(context, stack):
    prefix_length = 40

    def generate_and_count_prefill(text):
        initial_count = context.counters.tokens_fed
        token_ids = generate_tokens(context, 8, text, prefix_length)
        return token_ids, context.counters.tokens_fed - initial_count

    full_prefill_length = len(build_prompt(context)) - 1
    expected_ids, prefill_length = generate_and_count_prefill(SENTENCE)
    assert prefill_length == full_prefill_length
    assert generate_and_count_prefill(SENTENCE) == (expected_ids, 0)

    _, prefill_length = generate_and_count_prefill(SENTENCE.upper().replace("LEFT", "EAST"))
    assert prefill_length == full_prefill_length - prefix_length

    context.swap_adapters(stack)
    _, prefill_length = generate_and_count_prefill(SENTENCE)
    assert prefill_length == full_prefill_length

    context.swap_adapters(AdapterStack())
    assert generate_and_count_prefill(SENTENCE) == (expected_ids, 0)


def test_prefix_cache_size_is_bounded(float32_engine, monkeypatch):
    monkeypatch.setattr("timbrel.runtime.decoder_runner.PREFIX_CACHE_BYTES", 3 * 2**20)
    context = InferenceContext(float32_engine.model)
    for text_length in range(12):
        generate_tokens(context, 1, "a" * text_length)
    assert 0 < len(context.decoder.prefix_cache) <= 4


@pytest.mark.parametrize(
    ("dtype", "logit_tolerance", "mel_tolerance"), [("bfloat16", 0.1, 0.03), ("float16", 0.02, 0.005)]
)
def test_half_precision_stays_close_to_float32(
    float32_engine, reference_context, dtype, logit_tolerance, mel_tolerance
):
    """The tolerances are mean absolute errors. Logits span about 20, and the mel's standard deviation is about 1.5."""
    float32_context = InferenceContext(float32_engine.model)
    half_context = InferenceContext(Engine("starter", float32_engine.model.device.type, dtype).model)
    actual_logits = half_context.decoder.feed(build_prompt(half_context))
    expected_logits = float32_context.decoder.feed(build_prompt(float32_context))
    assert (actual_logits - expected_logits).abs().mean() < logit_tolerance
    assert (solve_mel(half_context) - solve_mel(reference_context)).abs().mean() < mel_tolerance


def test_toggling_layer_capture_rebuilds_once_per_change_with_identical_outputs(context):
    enabled = frozenset({0, 3})
    disabled = frozenset()
    results = []
    for layers in (enabled, enabled, enabled, disabled, disabled, enabled, enabled, enabled):
        context.decoder.set_capture(layers)
        token_ids = generate_tokens(context, 6)
        layer_inputs = context.decoder.captured()
        assert set(layer_inputs) == layers
        results.append((token_ids, context.decoder.feed(token_ids[-1:]), layer_inputs))
    assert context.counters.rebuilds == 3
    assert context.counters.captures == 3 * 3  # per rebuild: the prompt, the decode step and the one-token prefill

    expected_ids, expected_logits, expected_inputs = results[0]
    for token_ids, logits, layer_inputs in results:
        assert token_ids == expected_ids
        assert torch.equal(logits, expected_logits)
        assert all(torch.equal(inputs, expected_inputs[layer]) for layer, inputs in layer_inputs.items())


def test_layer_capture_returns_layer_inputs(context):
    model = context.model.ar
    context.decoder.set_capture(frozenset({0, 5}))
    token_ids = build_prompt(context) + generate_tokens(context, 5)[:-1]
    block_inputs = []
    with model.blocks[5].register_forward_pre_hook(lambda _, args: block_inputs.append(args[0][0])):
        model.compute_sequence_logits(torch.tensor([token_ids], device=context.model.device))
    layer_inputs = context.decoder.captured()
    assert torch.equal(layer_inputs[0], model.embed_tokens.weight[token_ids])
    torch.testing.assert_close(layer_inputs[5], block_inputs[0], atol=1e-3, rtol=1e-4)


def test_layer_capture_rejects_index_out_of_range(context):
    with pytest.raises(Refused, match=r"`layers` must hold indices in \[0, 6\], got 7"):
        context.decoder.set_capture(frozenset({7}))


def test_repeated_set_capture_keeps_rebuild_pending(context):
    context.decoder.feed([1])
    context.decoder.set_capture(frozenset({2}))
    context.decoder.set_capture(frozenset({2}))
    context.decoder.feed([2])
    assert context.counters.rebuilds == 2
    assert list(context.decoder.captured()) == [2]


def test_kv_cache_state_is_restored_by_truncate_load_and_copy(context):
    kv_cache = context.memory
    prompt_ids = build_prompt(context)
    prefix_ids = prompt_ids[:-3]
    suffix_ids = prompt_ids[-3:]
    context.decoder.feed(prefix_ids)
    original_snapshot = kv_cache.save()
    duplicate = kv_cache.copy()
    expected_logits = context.decoder.feed(suffix_ids)

    kv_cache.truncate(len(prefix_ids))
    assert torch.equal(context.decoder.feed(suffix_ids), expected_logits)

    for snapshot in (original_snapshot, duplicate.save()):
        generate_tokens(context, 5, "Something else entirely.")
        kv_cache.load(snapshot)
        assert kv_cache.token_ids == prefix_ids
        assert torch.equal(context.decoder.feed(suffix_ids), expected_logits)


def test_feed_rejects_tokens_beyond_context_length(context):
    context.decoder.feed([1])
    with pytest.raises(Refused, match="context of 1024 tokens"):
        context.decoder.feed([1] * 1024)


def test_kv_cache_snapshot_loads_only_under_its_adapter_stack(context, stack):
    context.decoder.feed([1, 2, 3])
    snapshot = context.memory.save()
    context.swap_adapters(stack)
    assert len(context.memory) == 0
    with pytest.raises(Refused, match="another model or adapter stack"):
        context.memory.load(snapshot)
    context.swap_adapters(AdapterStack())
    context.memory.load(snapshot)
    assert context.memory.token_ids == [1, 2, 3]


def test_default_backend_is_deterministic_across_adapter_swaps(float32_engine, flow_adapter):
    device = float32_engine.model.device.type
    engine = Engine("starter", device)
    expected_samples = engine.say(SENTENCE, seed=3).samples
    capture_count = engine.counters.captures
    assert (capture_count > 0) == (device == "cuda")
    engine.set_adapters([(flow_adapter, 1)])
    engine.say(SENTENCE, seed=3)
    engine.set_adapters([])
    assert np.array_equal(engine.say(SENTENCE, seed=3).samples, expected_samples)
    assert engine.counters.captures == capture_count


def test_default_backend_is_deterministic_for_batched_segments(float32_engine):
    engine = Engine("starter", float32_engine.model.device.type)
    text = " ".join(f"{SENTENCE[: 20 + 3 * index]}." for index in range(12))
    expected_samples = engine.say(text, seed=4, steps=2).samples
    assert np.array_equal(engine.say(text, seed=4, steps=2).samples, expected_samples)
