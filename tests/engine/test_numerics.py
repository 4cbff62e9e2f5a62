"""Unbiased rounding of merged adapters, and recovery from float16 overflow."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from support.lora import FLOW_BLOCKS, create_lora_tensors, save_adapter
from timbrel import Engine, TimbrelError
from timbrel.adapters.rounding import DITHER_PERIOD, round_stochastically_
from timbrel.library.catalog.vevo2 import AR_DIRECTORY, FLOW_DIRECTORY

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
HALF_DTYPES = [torch.bfloat16, torch.float16]
TEXT = "Hello there. Good night."


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@given(value=st.floats(2**-10, 2**10, width=32), sign=st.sampled_from([-1, 1]))
def test_stochastic_rounding_is_unbiased_and_within_one_ulp(dtype, value, sign):
    rounded = round_stochastically_(torch.full([DITHER_PERIOD], sign * value), dtype)
    max_ulp = value * torch.finfo(dtype).eps
    assert torch.equal(rounded.to(dtype).float(), rounded)
    assert (rounded - sign * value).abs().max() <= max_ulp
    assert abs(rounded.double().mean() - sign * value) < max_ulp / 1000


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_stochastic_rounding_keeps_representable_values(dtype):
    values = torch.randn(100_000, generator=torch.Generator().manual_seed(0)).to(dtype).float()
    assert torch.equal(round_stochastically_(values.clone(), dtype), values)


def test_stochastic_rounding_is_independent_of_chunking():
    values = torch.randn(700_000, generator=torch.Generator().manual_seed(0))
    expected_tail = round_stochastically_(values.clone(), torch.bfloat16)[123_456:]
    assert torch.equal(round_stochastically_(values[123_456:].clone(), torch.bfloat16, 123_456), expected_tail)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype_name", ["bfloat16", "float16"])
def test_merge_applies_small_delta_in_full(device, dtype_name, tmp_path):
    """At these strengths the delta's norm is 0.01% to 1% of the weight's, where rounding to nearest loses most."""
    engine = Engine("starter", device, dtype_name)
    adapter = engine.load_adapter(save_adapter(tmp_path, create_lora_tensors(engine.model, FLOW_BLOCKS)))
    with engine.locked() as context:
        weights = [context.targets.active_weights[path] for path in adapter.deltas]
    base = torch.cat([weight.flatten() for weight in weights]).double()
    deltas = zip(adapter.deltas.values(), weights, strict=True)
    unit_delta = torch.cat([delta.get_delta_weight(weight.float()).flatten() for delta, weight in deltas]).double()
    for relative_norm in (1e-4, 1e-3, -2e-3, 1e-2):
        strength = float(relative_norm * base.norm() / unit_delta.norm())
        engine.set_adapters([(adapter, strength)])
        applied_delta = torch.cat([weight.flatten() for weight in weights]).double() - base
        applied_strength = float(applied_delta @ unit_delta / (unit_delta @ unit_delta))
        assert applied_strength == pytest.approx(strength, rel=0.02)
    engine.set_adapters([])
    assert torch.equal(torch.cat([weight.flatten() for weight in weights]).double(), base)


def scale_mlp_activations(weights_path, layer_prefix, factor):
    """Multiply an MLP's inner activations by `factor`, and undo that in its output projection, in float32."""
    tensors = {name: tensor.float() for name, tensor in load_file(weights_path).items()}
    tensors[f"{layer_prefix}.mlp.up_proj.weight"] *= factor
    tensors[f"{layer_prefix}.mlp.down_proj.weight"] /= factor
    save_file(tensors, weights_path)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("component_directory", "layer_prefix"),
    [(AR_DIRECTORY, "model.layers.1"), (FLOW_DIRECTORY, "diff_estimator.layers.1")],
    ids=["AR", "flow"],
)
def test_float16_overflow_is_retried_in_float32(starter_copy, device, component_directory, layer_prefix):
    scale_mlp_activations(starter_copy / component_directory / "model.safetensors", layer_prefix, 2**15)
    engine = Engine(starter_copy, device, "float16")
    engine.set_adapters([("deeper", 0.7)])
    take = engine.say(TEXT, seed=1, steps=2)
    assert "float32" in engine.placement.description
    assert take.warnings == ()

    float32_engine = Engine(starter_copy, device, "float32")
    float32_engine.set_adapters([("deeper", 0.7)])
    expected_samples = float32_engine.say(TEXT, seed=1, steps=2).samples
    assert take.seconds == pytest.approx(len(expected_samples) / engine.rate, rel=0.2)
    assert np.array_equal(engine.say(TEXT, seed=1, steps=2).samples, expected_samples)


def test_float16_is_kept_without_overflow():
    engine = Engine("starter", "cpu", "float16")
    engine.say("Hello.", seed=1, steps=1)
    assert "float16" in engine.placement.description


def test_overflow_in_float32_is_reported(starter_copy):
    weights_path = starter_copy / FLOW_DIRECTORY / "model.safetensors"
    tensors = load_file(weights_path)
    tensors["diff_estimator.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, weights_path)
    with pytest.raises(TimbrelError, match="overflowed"):
        Engine(starter_copy, "cpu", "float16").say("Hello.", seed=1, steps=1)
