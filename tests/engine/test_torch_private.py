"""Each private torch operator against the public fallback that replaces it when it is missing."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import timbrel
from timbrel.layers import torch_private
from timbrel.layers.attention import has_flash_attention
from timbrel.layers.basic import Linear
from timbrel.layers.quantized_linear import QuantizedLinear
from timbrel.loader.quantization.rtn import quantize

SEQUENCE_LENGTHS = [5, 0, 17, 9]
CU_SEQLENS = torch.tensor([0, *SEQUENCE_LENGTHS]).cumsum(0).int()


@pytest.fixture(scope="module")
def fallbacks():
    """A second copy of the module, imported as if torch had none of the private operators."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "ops", SimpleNamespace(aten=None, mkldnn=None))
        patch.delattr(torch, "_foreach_copy_")
        return SimpleNamespace(**runpy.run_path(torch_private.__file__))


def create_random_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_no_other_engine_module_calls_private_torch_api():
    private_api = re.compile(r"\btorch\.(ops\.|_[a-zA-Z])|torch_parallel_for")
    source_paths = Path(timbrel.__file__).parent.rglob("*.py")
    callers = {path.name for path in source_paths if private_api.search(path.read_text(encoding="utf-8"))}
    assert callers == {"torch_private.py"}


def test_varlen_fallback_attends_within_each_sequence(fallbacks):
    qkv = create_random_tensor(1, sum(SEQUENCE_LENGTHS), 6, 12)
    sequences = qkv.transpose(1, 2).split(SEQUENCE_LENGTHS, dim=2)
    expected = torch.cat([F.scaled_dot_product_attention(*sequence.chunk(3, dim=1)) for sequence in sequences], dim=2)
    for attention in (fallbacks.varlen_flash_attention, fallbacks.varlen_efficient_attention):
        torch.testing.assert_close(attention(qkv, CU_SEQLENS, max(SEQUENCE_LENGTHS)), expected.transpose(1, 2))


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "head_dim"), [("varlen_flash_attention", 64), ("varlen_efficient_attention", 12)])
def test_varlen_fallback_matches_private_operator(fallbacks, name, head_dim):
    qkv = create_random_tensor(1, sum(SEQUENCE_LENGTHS), 6, head_dim).to("cuda", torch.float16)
    if name == "varlen_flash_attention" and not has_flash_attention(qkv):
        pytest.skip("FlashAttention is unavailable")
    arguments = qkv, CU_SEQLENS.cuda(), max(SEQUENCE_LENGTHS)
    actual = getattr(fallbacks, name)(*arguments)
    expected = getattr(torch_private, name)(*arguments)
    torch.testing.assert_close(actual.flatten(), expected.flatten(), atol=5e-3, rtol=0)


@pytest.mark.cuda
def test_flash_attention_fallback_matches_private_operator(fallbacks):
    query, key, value = create_random_tensor(3, 1, 2, 31, 64).to("cuda", torch.float16)
    if not has_flash_attention(query):
        pytest.skip("FlashAttention is unavailable")
    expected = torch_private.flash_attention(query, key, value)
    torch.testing.assert_close(fallbacks.flash_attention(query, key, value), expected, atol=5e-3, rtol=0)


def test_linear_swiglu_fallback_matches_private_operator(fallbacks):
    x = create_random_tensor(1, 9, 32)
    gate_weight, up_weight = create_random_tensor(2, 48, 32) / 8
    expected = torch_private.linear_swiglu(x, gate_weight, up_weight)
    torch.testing.assert_close(fallbacks.linear_swiglu(x, gate_weight, up_weight), expected)


def test_onednn_bfloat16_is_disabled_without_private_query(fallbacks):
    assert not fallbacks.has_onednn_bfloat16()


def test_foreach_copy_fallback_matches_private_operator(fallbacks):
    sources = [create_random_tensor(3), create_random_tensor(2, 4)]
    for module in (fallbacks, torch_private):
        destinations = [torch.zeros_like(source) for source in sources]
        module.foreach_copy_(destinations, sources)
        torch.testing.assert_close(destinations, sources, atol=0, rtol=0)


def test_serial_fallback_matches_torch_parallel_for(monkeypatch, caplog):
    from timbrel.ops.cpu import quantized_matmul  # needs llvmlite, which the CUDA tests do not

    layer = QuantizedLinear(
        Linear(384, 700, bias=False), [quantize(create_random_tensor(700, 384), "int8")], torch.float32
    )
    x = create_random_tensor(1, 384)
    layer.set_backend(quantized_matmul.CpuQuantizedMatmul())
    expected = layer(x)

    monkeypatch.setattr(torch_private, "TORCH_CPU_LIBRARY", "missing-library")
    monkeypatch.setattr(quantized_matmul, "load_parallel_for", torch_private.load_parallel_for.__wrapped__)
    layer.set_backend(quantized_matmul.CpuQuantizedMatmul())
    layer(torch.zeros_like(x))  # overwrites the scratch buffers
    assert torch.equal(layer(x), expected)
    assert "torch_parallel_for is unavailable" in caplog.text
