"""The CUDA kernels: compiled and matched to their launch code everywhere, and checked numerically on a GPU."""

import copy
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from support.lora import ALL_LINEAR_LAYERS, create_lora_tensors, save_adapter
from timbrel import Engine
from timbrel.bench.dummy_model import write_dummy_model
from timbrel.library.catalog.vevo2 import AR_DIRECTORY, FLOW_DIRECTORY, VOCODER_DIRECTORY
from timbrel.library.models import STARTER_DIRECTORY
from timbrel.loader.device import DeviceConfig
from timbrel.loader.weight_mapper import get_linear_weights
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import AcousticInput, EncodedReference
from timbrel.models.vevo2.manifest import Vevo2Manifest
from timbrel.models.vevo2.model import Vevo2Model
from timbrel.models.vevo2.published_config import VEVO2_CONFIGS
from timbrel.models.vevo2.solver_config import SolverConfig
from timbrel.ops.base import Kernel, Ops
from timbrel.ops.cpu.ops import CpuOps
from timbrel.ops.cuda import compiler
from timbrel.ops.cuda.compiler import SOURCE_PATHS, CompileTarget, compile_kernels
from timbrel.ops.cuda.ops import FusedOps
from timbrel.ops.sampler import DecodeRequest, SamplingParams
from timbrel.ops.selector import KernelLoader, get_compile_target
from timbrel.ops.validation import KernelValidator
from timbrel.utils.progress import NULL_MONITOR

CUDA = torch.device("cuda")
ALL_KERNELS = frozenset(Kernel)
DENSE_KERNELS = ALL_KERNELS - {Kernel.QUANTIZED_GEMV}
SM75_PTX_TARGET = CompileTarget(75, bfloat16=False, emit_ptx=True)
requires_nvrtc = pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no CUDA")


@dataclass(frozen=True)
class KernelCache:
    data_directory: Path
    images: list[bytes]


@dataclass(frozen=True)
class GpuVariant:
    dtype: torch.dtype
    quantization: str | None = None
    emulates_sm75: bool = False  # runs the code that a GPU of compute capability 7.5 gets


GPU_VARIANTS = {
    "bfloat16": GpuVariant(torch.bfloat16),
    "float16": GpuVariant(torch.float16),
    "float16-sm75": GpuVariant(torch.float16, emulates_sm75=True),
    "int4": GpuVariant(torch.bfloat16, "int4"),
    "int8-sm75": GpuVariant(torch.float16, "int8", emulates_sm75=True),
}


class FaultyOps(Ops):
    """A backend with an error that each kernel's test case must detect."""

    def swiglu(self, gate_up):
        return super().swiglu(gate_up) * 1.1

    def decode_attention(self, qkv, layer_cache, metadata):
        return super().decode_attention(qkv.roll(1, 1), layer_cache, metadata)

    def sample_and_advance(self, batch, logits, sampling_params):
        super().sample_and_advance(batch, logits, SamplingParams(sampling_params.temperature))

    def merge_adapters(self, targets, adapters):
        return super().merge_adapters(targets, adapters[:1])


def load_model(directory, device_config):
    return Vevo2Model(Vevo2Manifest(directory), device_config)


@pytest.fixture(scope="module")
def cpu_workload():
    return load_model(STARTER_DIRECTORY, DeviceConfig(torch.device("cpu"), torch.bfloat16)).kernel_workload


@pytest.fixture(scope="module")
def ptx_cache(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("kernel-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIMBREL_HOME", str(data_directory))
        return KernelCache(data_directory, compile_kernels(SM75_PTX_TARGET))


@pytest.fixture(scope="module", params=["starter", "wide"])
def model_directory(request, tmp_path_factory):
    """The starter model, and a two-layer dummy model with Vevo2's hidden sizes."""
    if request.param == "starter":
        return STARTER_DIRECTORY
    configs = copy.deepcopy(VEVO2_CONFIGS)
    configs[f"{AR_DIRECTORY}/config.json"] |= {"num_hidden_layers": 2, "vocab_size": 18_000}
    configs[f"{FLOW_DIRECTORY}/config.json"]["model"]["flow_matching_transformer"]["num_layers"] = 2
    configs[f"{VOCODER_DIRECTORY}/config.json"]["model"]["vocos"]["num_layers"] = 1
    configs["whisper/config.json"]["encoder_layers"] = 1
    directory = tmp_path_factory.mktemp("wide")
    write_dummy_model(directory, configs, "cuda")
    return directory


@pytest.fixture(scope="module", params=GPU_VARIANTS)
def fused_context(request, model_directory):
    variant = GPU_VARIANTS[request.param]
    target = get_compile_target(CUDA, variant.dtype)
    if target is None:
        pytest.skip(f"the kernels do not support {variant.dtype} on this GPU")
    model = load_model(model_directory, DeviceConfig(CUDA, variant.dtype, quantization=variant.quantization))
    with pytest.MonkeyPatch.context() as patch:
        if variant.emulates_sm75:
            target = SM75_PTX_TARGET
            patch.setattr("timbrel.layers.attention._gpu_has_flash_attention", lambda: False)
        yield InferenceContext(model, KernelLoader(target).create_ops(model.kernel_workload))


@pytest.fixture(scope="module")
def reference_context(model_directory, fused_context):
    """The weights of `fused_context`, in float32 on the reference path."""
    device_config = DeviceConfig(CUDA, torch.float32, quantization=fused_context.model.device_config.quantization)
    return InferenceContext(load_model(model_directory, device_config), use_reference_path=True)


@requires_nvrtc
@pytest.mark.parametrize(("capability", "bfloat16"), [(75, False), (86, True), (90, True), (120, False)])
def test_kernels_compile_for_each_gpu_architecture(capability, bfloat16):
    images = compile_kernels(CompileTarget(capability, bfloat16))
    assert [image[:4] for image in images] == [b"\x7fELF"] * len(SOURCE_PATHS)


@requires_nvrtc
def test_only_corrupt_cache_file_is_recompiled(ptx_cache, monkeypatch):
    compile_source = Mock(wraps=compiler._compile_source)
    monkeypatch.setattr(compiler, "_compile_source", compile_source)
    monkeypatch.setenv("TIMBREL_HOME", str(ptx_cache.data_directory))
    (cache_path,) = (ptx_cache.data_directory / "kernels").glob("elementwise-*")
    cache_path.write_bytes(cache_path.read_bytes()[:-9])
    assert compile_kernels(SM75_PTX_TARGET) == ptx_cache.images
    assert [call.args[0] for call in compile_source.call_args_list] == ["elementwise.cu"]


@requires_nvrtc
def test_launches_match_compiled_kernel_signatures(ptx_cache, cpu_workload, monkeypatch):
    """Every compiled kernel is launched, and every launch has the name and parameter types of a compiled kernel."""
    ptx = b"".join(ptx_cache.images).decode()
    compiled_signatures = {
        (name, tuple(re.findall(r"\.param \.(\w+)", parameters)))
        for name, parameters in re.findall(r"\.entry (\w+)\((.*?)\)", ptx, re.DOTALL)
    }
    launched_signatures = set()

    def record_launch(name, grid, thread_count, *arguments):
        parameter_types = tuple("f64" if isinstance(argument, float) else "u64" for argument in arguments)
        launched_signatures.add((name, parameter_types))

    monkeypatch.setattr(torch, "addmm", Mock())  # its `out_dtype` is implemented only on CUDA
    ops = FusedOps(record_launch, cpu_workload.dtype, ALL_KERNELS)
    for kernel in Kernel:
        KernelValidator(cpu_workload).matches_reference(kernel, ops)
    assert launched_signatures == compiled_signatures


@requires_nvrtc
def test_compile_error_disables_fused_kernels(cpu_workload, caplog):
    unsupported_target = CompileTarget(capability=1, bfloat16=False)
    assert KernelLoader(unsupported_target).create_ops(cpu_workload) is None
    assert "Fused kernels are disabled" in caplog.text


@pytest.mark.parametrize("kernel", Kernel)
def test_validator_distinguishes_correct_from_faulty_backend(cpu_workload, kernel):
    validator = KernelValidator(cpu_workload, seed=2)  # this seed selects a single token
    assert validator.matches_reference(kernel, CpuOps())
    assert not validator.matches_reference(kernel, FaultyOps())


@pytest.mark.cuda
def test_all_applicable_kernels_are_enabled(fused_context):
    expected = ALL_KERNELS if fused_context.model.kernel_workload.is_quantized else DENSE_KERNELS
    assert fused_context.ops.enabled_kernels == expected


@pytest.mark.cuda
def test_kernels_match_reference_for_other_seeds(fused_context):
    ops = fused_context.ops
    failures = []
    for seed in range(1, 9):
        validator = KernelValidator(fused_context.model.kernel_workload, seed)
        failures += [(kernel, seed) for kernel in ops.enabled_kernels if not validator.matches_reference(kernel, ops)]
    assert failures == []


@pytest.mark.cuda
@pytest.mark.parametrize("batch_size", [1, 5, 20])
def test_fused_greedy_decoding_matches_float32(fused_context, reference_context, batch_size):
    """Rounding can reorder near-equal logits, so each token need only be within 0.25 of the maximum logit."""
    vocabulary = fused_context.model.vocabulary
    requests = []
    for index in range(batch_size):
        prompt_ids = vocabulary.prompt("we walked along the shore " * (1 + index % 3), range(index, 90 + 4 * index))
        requests.append(DecodeRequest(prompt_ids, np.zeros(70 - index, np.float32), min_tokens=70, prefix_length=9))

    def generate_tokens():
        return fused_context.runner.generate_tokens(requests, SamplingParams(top_k=1), NULL_MONITOR.raise_if_cancelled)

    outputs = generate_tokens()
    assert generate_tokens() == outputs
    for request, output_ids in zip(requests, outputs, strict=True):
        assert len(output_ids) == len(request.uniforms)
        input_ids = torch.tensor([[*request.prompt_ids, *output_ids]], device=CUDA)
        logits = reference_context.model.ar.compute_sequence_logits(input_ids)[0, -len(output_ids) - 1 : -1]
        max_logits = logits[:, vocabulary.content_token_ids].amax(1)
        sampled_logits = logits[range(len(output_ids)), output_ids]
        assert (max_logits - sampled_logits).max() < 0.25


@pytest.mark.cuda
@pytest.mark.parametrize("code_counts", [[30], [33], [30, 3, 61]])
def test_fused_flow_solver_matches_float32(fused_context, reference_context, code_counts):
    config = fused_context.model.config.flow
    generator = torch.Generator().manual_seed(0)
    prompt_mel = torch.randn(20 * config.cond_scale_factor, config.mel_dim, generator=generator)
    reference = EncodedReference(list(range(20)), prompt_mel.to(CUDA), None)

    def solve_mels(context):
        inputs = [AcousticInput(reference, list(range(count)), np.random.default_rng(count)) for count in code_counts]
        return torch.cat(context.runner.audio_decoder.solve_mels(inputs, SolverConfig(4), NULL_MONITOR))

    actual = solve_mels(fused_context)
    expected = solve_mels(reference_context)
    assert (actual - expected).norm() < 4 * torch.finfo(fused_context.model.dtype).eps * expected.norm()


@pytest.mark.cuda
def test_fused_merge_rounds_once_and_unmerges_exactly(model_directory, tmp_path):
    engine = Engine(model_directory, "cuda")
    weights = get_linear_weights(engine.model.ar) | get_linear_weights(engine.model.flow)
    base_weights = {path: weight.clone() for path, weight in weights.items()}
    stack = []
    for rank, strength in ((1, 0.7), (16, -2), (40, 1)):
        tensors = create_lora_tensors(engine.model, ALL_LINEAR_LAYERS, rank, seed=rank, lora_b_std=0.01)
        stack.append((engine.load_adapter(save_adapter(tmp_path / str(rank), tensors)), strength))
    lora_scale = 2  # lora_alpha / r, as `save_adapter` writes them

    engine.set_adapters(stack)
    for path, weight in weights.items():
        expected = base_weights[path].double()
        for adapter, strength in stack:
            delta = adapter.lora_deltas[path]
            expected += lora_scale * strength * delta.lora_b.double() @ delta.lora_a.double()
        torch.testing.assert_close(weight.double(), expected, rtol=torch.finfo(weight.dtype).eps / 2, atol=2e-6)

    engine.set_adapters([])
    for path, weight in weights.items():
        assert torch.equal(weight.view(torch.int16), base_weights[path].view(torch.int16))


@pytest.mark.cuda
def test_kernels_that_fail_validation_are_disabled(monkeypatch, caplog):
    monkeypatch.setattr("timbrel.ops.cuda.lora_merger.BLOCKS_PER_TARGET", 0)  # the launch fails
    monkeypatch.setattr("timbrel.ops.cuda.ops.PAIRED_INPUTS_PER_WARP", 256)  # some inputs are never read
    engine = Engine("starter", "cuda")
    with engine.locked() as context:
        assert context.ops.enabled_kernels == DENSE_KERNELS - {Kernel.MERGE, Kernel.GEMV}
    assert "“gemv” kernel is disabled" in caplog.text
    assert 1 < engine.say("The ferry leaves at dawn.", seed=1).seconds < 3
