"""Merging a stack into a model's weights, and measuring an adapter's effect on each layer."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from support.lora import create_lora_tensors, save_adapter
from timbrel import Engine, Refused
from timbrel.library.catalog.vevo2 import FLOW_DIRECTORY

TEXT = "The ferry leaves at dawn, so pack your bag tonight."


@pytest.fixture
def negligible_tensors(engine):
    """A LoRA with almost no effect, on one layer of the flow model."""
    return create_lora_tensors(engine.model, ("diff_estimator.layers.1.", ("up_proj",)), lora_b_std=1e-6, prefix="")


def test_baked_model_matches_the_stack_and_accepts_the_same_adapters(flow_adapter, ar_adapter, tmp_path):
    engine = Engine("starter", "cpu", "float32")
    token_ids = torch.arange(50, 90)[None]
    base_logits = engine.model.ar.compute_sequence_logits(token_ids)
    engine.set_adapters([(flow_adapter, 0.7), (ar_adapter, -0.4), "storyteller"])
    engine.bake(tmp_path / "model", into_model=True)
    adapted_logits = engine.model.ar.compute_sequence_logits(token_ids)
    baked_engine = Engine(tmp_path / "model", "cpu", "float32")
    baked_logits = baked_engine.model.ar.compute_sequence_logits(token_ids)

    assert (base_logits - adapted_logits).abs().max() > 0.5
    assert (baked_logits - adapted_logits).abs().max() < 0.02
    expected_weights = engine.model.flow.state_dict()
    torch.testing.assert_close(baked_engine.model.flow.state_dict(), expected_weights, atol=1e-6, rtol=1e-3)
    assert baked_engine.load_adapter("deeper").name == "Deeper"


def test_bake_rejects_an_existing_output_directory(engine, flow_adapter, starter_copy):
    engine.set_adapters([flow_adapter])
    with pytest.raises(Refused, match="already exists"):
        engine.bake(starter_copy)


def test_bake_rejects_a_model_whose_license_forbids_derivatives(starter_copy, flow_adapter, tmp_path):
    (starter_copy / "timbrel.json").unlink()
    engine = Engine(starter_copy, "cpu")
    engine.set_adapters([flow_adapter])
    with pytest.raises(Refused, match=r"licen[cs]e"):
        engine.bake(tmp_path / "baked", into_model=True)
    assert not (tmp_path / "baked" / FLOW_DIRECTORY).exists()


def test_inspection_measures_each_layer_on_the_base_model(engine, flow_adapter, negligible_tensors, tmp_path):
    """A delta that is a tenth of its layer changes that layer's output by a tenth, whatever the input."""
    module_path = "model.layers.2.self_attn.k_proj"
    with engine.locked() as context:
        weight = context.targets.read_base_weight(module_path)
    save_file(negligible_tensors | {f"{module_path}.diff": weight / 10}, tmp_path / "adapter.safetensors")
    engine.set_adapters([flow_adapter])

    report = engine.inspect(tmp_path / "adapter.safetensors")

    ar_heat_map, flow_heat_map = report.heat_maps
    assert ar_heat_map.block_effects == {"k_proj": [None, None, pytest.approx(0.1, rel=0.01), None, None, None, None]}
    assert 0 < flow_heat_map.block_effects["up_proj"][1] < 1e-4
    assert f"10.0%, in {module_path}" in report.verdict


def test_inspection_reports_a_negligible_adapter(engine, negligible_tensors, tmp_path):
    adapter_path = save_adapter(tmp_path / "negligible", negligible_tensors)
    assert "next to nothing" in engine.inspect(adapter_path).verdict


def test_inspection_leaves_the_active_stack_unchanged(engine, flow_adapter, ar_adapter):
    engine.set_adapters([flow_adapter])
    expected_samples = engine.say(TEXT, seed=1).samples
    engine.inspect(ar_adapter)
    assert np.array_equal(engine.say(TEXT, seed=1).samples, expected_samples)
