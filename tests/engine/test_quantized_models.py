"""Quantized models: the CPU kernels, unmerged adapters, `quantize_model`, and fitting a model to free memory."""

import threading
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from support.lora import ALL_LINEAR_LAYERS, create_lora_tensors, save_adapter
from support.sound import SPEECH_TRANSCRIPT
from timbrel import Engine, Refused, quantize_model
from timbrel.layers.basic import Linear, OffloadedLinear
from timbrel.layers.quantized_linear import QuantizedLinear, QuantizedMatmul, find_quantized_layers
from timbrel.layers.quantized_tensor import E2M1, QuantizedTensor, QuantType
from timbrel.library.models import STARTER_DIRECTORY
from timbrel.loader import memory_planner
from timbrel.loader.device import BatchLimits, DeviceConfig
from timbrel.models.vevo2.config import read_model_config
from timbrel.models.vevo2.manifest import Vevo2Manifest, create_meta_networks
from timbrel.models.vevo2.published_config import VEVO2_CONFIGS
from timbrel.ops.sampler import DecodeRequest, SamplingParams
from timbrel.ops.selector import create_cpu_matmul_backend
from timbrel.training.news import Checked
from timbrel.utils.files import get_directory_size

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
QUANTIZATIONS = ["int8", "int4", "fp8"]
PROMPT_IDS = list(range(40, 100))
IN_FEATURES = 384
CODE_DTYPES = {
    QuantType.INT4: torch.uint8,
    QuantType.TABLE4: torch.uint8,
    QuantType.INT8: torch.int8,
    QuantType.FP8: torch.float8_e4m3fn,
    QuantType.INT16: torch.int16,
}


class ModelOutputs(NamedTuple):
    prefill_logits: torch.Tensor
    single_token_logits: torch.Tensor
    velocity: torch.Tensor


@pytest.fixture(scope="module")
def quantized_directories(tmp_path_factory):
    """The starter model, exported with each of `QUANTIZATIONS`."""
    directories = {}
    for quantization in QUANTIZATIONS:
        directories[quantization] = tmp_path_factory.mktemp("quantized") / f"Zoë's {quantization}"
        quantize_model("starter", quantization, directories[quantization])
    return directories


@pytest.fixture(scope="module")
def int4_engine(quantized_directories):
    """An int4 model on the CPU, with a built-in adapter active."""
    engine = Engine(quantized_directories["int4"], "cpu")
    engine.set_adapters(["storyteller"])
    return engine


@pytest.fixture(scope="module")
def full_size_manifest():
    """The starter's manifest with Vevo2's shapes, which are all that the memory estimate reads."""
    manifest = Vevo2Manifest(STARTER_DIRECTORY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest.files, "read_config", lambda name, parse=None: VEVO2_CONFIGS.get(name, {}))
        manifest.config = read_model_config(manifest.files)
    networks = create_meta_networks(manifest.config)
    for name, component in manifest.components.items():
        manifest.components[name] = replace(component, module=networks[component.directory])
    return manifest


def create_random_codes(quant_type, out_features, generator):
    random_bytes = torch.randint(256, (out_features, IN_FEATURES * quant_type.bits // 8), generator=generator).byte()
    if quant_type == QuantType.FP8:
        random_bytes[(random_bytes & 0x7F) == 0x7F] = 0  # these encode NaN
    return random_bytes.view(CODE_DTYPES[quant_type])


def create_dequantized_engine(quantized_engine):
    """Return a float32 CPU engine whose dense weights equal the dequantized weights of `quantized_engine`."""
    dense_engine = Engine("starter", "cpu", "float32")
    with quantized_engine.locked() as quantized_context, dense_engine.locked() as dense_context:
        for paths in quantized_context.targets.quantized_layers.values():
            for path in paths:
                dense_context.targets.active_weights[path].copy_(quantized_context.targets.get_float32_weight(path))
    return dense_engine


def save_random_adapter(directory, model, rank, lora_b_std):
    tensors = create_lora_tensors(model, ALL_LINEAR_LAYERS, rank, seed=rank, lora_b_std=lora_b_std)
    return save_adapter(directory / f"rank-{rank}", tensors)


def compute_outputs(engine):
    """Run the language model on many tokens, on one token and for a decode step, and run the flow model."""
    model = engine.model
    flow_config = model.config.flow
    frame_count = 40
    mel = torch.randn(1, frame_count, flow_config.mel_dim, generator=torch.Generator().manual_seed(0)).to(model.device)
    codes = torch.tensor([PROMPT_IDS[: frame_count // flow_config.cond_scale_factor]], device=model.device)
    request = DecodeRequest(PROMPT_IDS, np.zeros(1, np.float32), min_tokens=1)
    with engine.locked() as context, torch.inference_mode():
        context.memory.truncate(0)
        prefill_logits = context.decoder.feed(PROMPT_IDS)
        single_token_logits = context.decoder.feed([5])
        context.runner.generate_tokens([request], SamplingParams(), lambda: None)
        velocity = model.flow.diff_estimator(mel, mel.new_full([1], 0.4), model.flow.embed_condition(codes))
    return ModelOutputs(prefill_logits.cpu(), single_token_logits.cpu(), velocity.cpu())


@settings(max_examples=30)
@given(
    quant_type=st.sampled_from(QuantType),
    group_size=st.sampled_from([8, 32, 64, 192]),
    out_features=st.integers(1, 700),
    token_count=st.sampled_from([1, 1, 3, 16, 17]),
    has_offsets=st.booleans(),
    has_permutation=st.booleans(),
)
def test_cpu_kernels_match_torch(quant_type, group_size, out_features, token_count, has_offsets, has_permutation):
    generator = torch.Generator().manual_seed(out_features + token_count)
    codes = create_random_codes(quant_type, out_features, generator)
    scales, offsets = torch.randn(2, out_features, IN_FEATURES // group_size, generator=generator)
    weight = QuantizedTensor(
        "",
        codes,
        scales,
        offsets=offsets if has_offsets else None,
        lookup_table=E2M1 if quant_type == QuantType.TABLE4 else None,
        permutation=torch.randperm(IN_FEATURES, generator=generator).int() if has_permutation else None,
    )
    backend = create_cpu_matmul_backend()
    assert type(backend) is not QuantizedMatmul
    layer = QuantizedLinear(Linear(IN_FEATURES, out_features, bias=False), [weight], torch.float32)
    layer.set_backend(backend)

    x = torch.randn(token_count, IN_FEATURES, generator=generator) ** 3
    dense_weight = weight.dequantize()
    error_bound = 4e-5 * x.abs() @ dense_weight.abs().T
    assert ((layer(x) - x @ dense_weight.T).abs() <= error_bound).all()
    bfloat16_weight = backend.dequantize(weight, torch.bfloat16)
    torch.testing.assert_close(bfloat16_weight, dense_weight.bfloat16(), rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantization", ["int4", "fp8"])
def test_unmerged_adapters_match_merging_into_dequantized_weights(
    quantized_directories, quantization, device, tmp_path
):
    engine = Engine(quantized_directories[quantization], device, "float32" if device == "cpu" else "float16")
    dense_engine = create_dequantized_engine(engine)
    base_outputs = compute_outputs(engine)
    dense_deltas = {
        "model.layers.1.self_attn.k_proj.diff": torch.randn(96, 192) / 50,
        "model.layers.2.input_layernorm.diff": torch.randn(192) / 50,
    }
    save_file(dense_deltas, tmp_path / "dense.safetensors")
    stack = [
        (save_random_adapter(tmp_path, dense_engine.model, rank=3, lora_b_std=0.01), 0.7),
        (save_random_adapter(tmp_path, dense_engine.model, rank=40, lora_b_std=0.01), -0.4),
        (tmp_path / "dense.safetensors", 1.2),
    ]

    engine.set_adapters(stack)
    dense_engine.set_adapters(stack)
    tolerance = 1e-3 if device == "cpu" else 0.05  # relative to the adapters' effect
    for actual, expected, base in zip(
        compute_outputs(engine), compute_outputs(dense_engine), base_outputs, strict=True
    ):
        assert (actual - expected).norm() < tolerance * (expected - base).norm()

    engine.set_adapters([])
    assert all(map(torch.equal, compute_outputs(engine), base_outputs))


@pytest.mark.parametrize("quantization", ["int4", "fp8"])
def test_delta_below_quantization_step_scales_linearly(quantized_directories, quantization, tmp_path):
    engine = Engine(quantized_directories[quantization], "cpu", "float32")
    base_logits = compute_outputs(engine).single_token_logits
    adapter_path = save_adapter(tmp_path, create_lora_tensors(engine.model, lora_b_std=1e-3))
    effects = {}
    for strength in (1, 2):
        engine.set_adapters([(adapter_path, strength)])
        effects[strength] = compute_outputs(engine).single_token_logits - base_logits
    assert (effects[2] - 2 * effects[1]).norm() < 0.1 * effects[1].norm()


@pytest.mark.parametrize("device", DEVICES)
def test_adapter_swaps_do_not_recapture_graphs_or_keep_larger_rank(device, tmp_path):
    engine = Engine("starter", device, "int4")
    low_rank_path = save_random_adapter(tmp_path, engine.model, rank=8, lora_b_std=0.004)
    high_rank_path = save_random_adapter(tmp_path, engine.model, rank=64, lora_b_std=0.004)

    def compute_logits(stack):
        engine.set_adapters(stack)
        return compute_outputs(engine).single_token_logits

    base_logits = compute_logits([])
    capture_count = engine.counters.captures
    assert (capture_count > 0) == (device == "cuda")
    low_rank_logits = compute_logits([low_rank_path])
    assert not torch.equal(low_rank_logits, base_logits)
    assert not torch.equal(compute_logits([high_rank_path]), low_rank_logits)
    assert torch.equal(compute_logits([low_rank_path]), low_rank_logits)
    assert engine.counters.captures == capture_count
    layers = find_quantized_layers(engine.model.ar)
    assert {layer.unmerged_lora.lora_a.shape[0] // len(layer.shard_weights) for layer in layers} == {16}


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_exported_model_is_smaller(quantized_directories, quantization):
    assert get_directory_size(quantized_directories[quantization]) < 0.8 * get_directory_size(STARTER_DIRECTORY)


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_exported_model_matches_quantizing_at_load(quantized_directories, quantization, engine):
    exported_engine = Engine(quantized_directories[quantization], "cpu")
    assert exported_engine.model_fingerprint == engine.model_fingerprint
    assert f"{quantization} weights" in exported_engine.placement.description.lower()
    expected_take = Engine("starter", "cpu", quantization).say("Hello there.", seed=1)
    assert np.array_equal(exported_engine.say("Hello there.", seed=1).samples, expected_take.samples)


@pytest.mark.network
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_exported_model_with_adapters_is_intelligible(quantized_directories, quantization, asr_evaluator):
    engine = Engine(quantized_directories[quantization], "cpu")
    engine.set_adapters([("storyteller", 0.5), ("deeper", 0.5)])
    hypothesis = asr_evaluator.transcribe(engine.say(SPEECH_TRANSCRIPT, seed=2))
    assert asr_evaluator.compute_wer([SPEECH_TRANSCRIPT], [hypothesis]) < 0.2


def test_quantize_model_rejects_quantized_source(quantized_directories, tmp_path):
    with pytest.raises(Refused, match="quantized already"):
        quantize_model(quantized_directories["int8"], "int4", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_quantize_model_rejects_unknown_quantization(tmp_path):
    with pytest.raises(Refused, match="int3"):
        quantize_model("starter", "int3", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_quantize_model_rejects_existing_output(quantized_directories):
    with pytest.raises(Refused, match="already exists"):
        quantize_model("starter", "int8", quantized_directories["int4"])


def test_quantize_model_rejects_output_inside_source(starter_copy):
    with pytest.raises(Refused, match="inside"):
        quantize_model(starter_copy, "int8", starter_copy / "new")
    assert not (starter_copy / "new").exists()


def test_quantized_model_inspects_adapter(int4_engine):
    assert int4_engine.inspect("storyteller").max_effect > 0.01


def test_quantized_model_bakes_adapter_but_not_model(int4_engine, tmp_path):
    int4_engine.bake(tmp_path / "adapter")
    with pytest.raises(Refused, match="quantized"):
        int4_engine.bake(tmp_path / "model", into_model=True)


def test_quantized_model_trains_adapter_that_dense_model_loads(int4_engine, recordings_directory, tmp_path):
    cancel_event = threading.Event()

    def cancel_after_flow_step(event):
        if isinstance(event, Checked) and event.part == "flow" and event.steps:
            cancel_event.set()

    adapter_path = tmp_path / "voice"
    int4_engine.train(
        recordings_directory,
        adapter_path,
        minutes=4,
        have_right=True,
        on_news=cancel_after_flow_step,
        stop=cancel_event,
    )
    assert Engine("starter", "cpu").load_adapter(adapter_path).lora_deltas


@pytest.mark.parametrize(
    ("device", "free_gigabytes", "quantization", "offloads_asr"),
    [
        ("cuda", 7.2, None, False),
        ("cuda", 5.2, None, True),
        ("cuda", 3.3, "int8", True),
        ("cuda", 2.0, "int4", True),
        ("cpu", 14, None, False),
        ("cpu", 7, "int8", False),
    ],
)
def test_quantization_and_offload_follow_free_memory(
    full_size_manifest, monkeypatch, device, free_gigabytes, quantization, offloads_asr
):
    monkeypatch.setattr(memory_planner, "get_free_memory_bytes", lambda device: free_gigabytes * 1e9)
    monkeypatch.setattr(memory_planner, "get_batch_limits", lambda device: BatchLimits(8, 4096))
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    auto_config = DeviceConfig(torch.device(device), dtype, is_auto_dtype=True)
    explicit_config = replace(auto_config, is_auto_dtype=False)

    fitted_config = memory_planner.fit_to_memory(auto_config, full_size_manifest)
    assert fitted_config.quantization == quantization
    assert fitted_config.offloads_asr == offloads_asr
    assert memory_planner.fit_to_memory(explicit_config, full_size_manifest).quantization is None
    assert memory_planner.fit_to_memory(auto_config, Vevo2Manifest(STARTER_DIRECTORY)) == auto_config


@pytest.mark.parametrize("device", DEVICES)
def test_offloaded_whisper_matches_resident_whisper(tiny_model_directory, device, monkeypatch):
    resident_encoder = Engine(tiny_model_directory, device).model.asr.get_whisper().get_encoder()
    monkeypatch.setattr(
        "timbrel.models.registry.fit_to_memory",
        lambda device_config, manifest: replace(device_config, offloads_asr=True),
    )
    engine = Engine(tiny_model_directory, device)
    offloaded_encoder = engine.model.asr.get_whisper().get_encoder()
    offloaded_layers = [module for module in offloaded_encoder.modules() if isinstance(module, OffloadedLinear)]
    assert {layer.weight.device.type for layer in offloaded_layers} == {"cpu"}
    mel = torch.randn(resident_encoder.config.num_mel_bins, 3000, device=device)
    assert torch.equal(offloaded_encoder(mel), resident_encoder(mel))
    assert "Whisper off the card" in engine.placement.description
