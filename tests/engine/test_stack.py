"""An adapter swap is computed from the unmodified base weights, rounded once, and written in place."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.lora import ALL_LINEAR_LAYERS, AR_ATTENTION, create_lora_tensors, save_adapter
from timbrel import Engine, Refused
from timbrel.adapters.merge import merge_matrices
from timbrel.loader.weight_mapper import get_linear_weights, get_named_weights

TARGET_MODULES_BY_RANK = {1: ALL_LINEAR_LAYERS, 8: AR_ATTENTION, 64: AR_ATTENTION}
LORA_SCALE = 2  # which `save_adapter` writes
SWAP_COUNT = 1000
TEXT = "The ferry leaves at dawn."


def copy_weights(engine):
    weights = get_named_weights(engine.model.ar) | get_named_weights(engine.model.flow)
    return {name: weight.clone() for name, weight in weights.items()}


def find_changed_weights(engine, snapshot):
    """Return the names of the engine's weights that are not bit-identical to those in `snapshot`."""
    weights = copy_weights(engine)
    return [
        name for name in snapshot if not torch.equal(snapshot[name].view(torch.uint8), weights[name].view(torch.uint8))
    ]


def get_parameter_addresses(engine):
    return [parameter.data_ptr() for parameter in (*engine.model.ar.parameters(), *engine.model.flow.parameters())]


@pytest.fixture(scope="module")
def adapter_paths_by_rank(shared_engine, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    paths = {}
    for rank, target_modules in TARGET_MODULES_BY_RANK.items():
        tensors = create_lora_tensors(shared_engine.model, target_modules, rank=rank, seed=rank)
        paths[rank] = save_adapter(directory / str(rank), tensors)
    return paths


def test_repeated_swaps_restore_base_weights_in_place(adapter_paths_by_rank):
    engine = Engine("starter", "cpu", "bfloat16")
    rng = random.Random(0)
    base_weights = copy_weights(engine)
    addresses = get_parameter_addresses(engine)
    adapters = [engine.load_adapter(path) for path in adapter_paths_by_rank.values()]
    for _ in range(SWAP_COUNT):
        selected_adapters = rng.choices(adapters, weights=[1, 10, 10], k=rng.randint(1, 3))
        engine.set_adapters([(adapter, rng.uniform(-2, 2)) for adapter in selected_adapters])
    assert find_changed_weights(engine, base_weights)
    engine.set_adapters([])
    assert find_changed_weights(engine, base_weights) == []
    assert get_parameter_addresses(engine) == addresses
    assert engine.counters.merges == SWAP_COUNT + 1


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from([1, 8, 64]), st.floats(-2, 2)), max_size=5), st.randoms())
def test_merged_weights_equal_sum_rounded_once_in_any_order(shared_engine, adapter_paths_by_rank, entries, rng):
    engine = shared_engine
    active_weights = get_linear_weights(engine.model.ar) | get_linear_weights(engine.model.flow)
    expected = {path: weight.double() for path, weight in active_weights.items()}
    stack = [(engine.load_adapter(adapter_paths_by_rank[rank]), strength) for rank, strength in entries]
    for adapter, strength in stack:
        for path, delta in adapter.deltas.items():
            expected[path] += strength * LORA_SCALE * delta.lora_b.double() @ delta.lora_a.double()
    try:
        engine.set_adapters(stack)
        merged_weights = copy_weights(engine)
        for path, weight in active_weights.items():
            max_relative_ulp = torch.finfo(weight.dtype).eps  # stochastic rounding may pick either neighbor
            torch.testing.assert_close(weight.double(), expected[path], rtol=max_relative_ulp, atol=2e-6)
        engine.set_adapters([])
        engine.set_adapters(rng.sample(stack, len(stack)))
        assert find_changed_weights(engine, merged_weights) == []
    finally:
        engine.set_adapters([])


def test_swap_rewrites_only_matrices_whose_deltas_changed(engine, flow_adapter, ar_adapter):
    engine.set_adapters([(flow_adapter, 0.7), (ar_adapter, -0.4)])
    rewritten_before = engine.counters.matrices_rewritten
    engine.set_adapters([(flow_adapter, 0.7), (ar_adapter, 1.0)])
    assert engine.counters.matrices_rewritten - rewritten_before == len(engine.load_adapter(ar_adapter).deltas)


def test_setting_identical_stack_is_noop(engine, flow_adapter, ar_adapter):
    engine.set_adapters([(flow_adapter, 0.7), (ar_adapter, -0.4)])
    with engine.locked() as context:
        context.decoder.feed([1, 2, 3])
        counters_before = engine.counters
        cache_length_before = len(context.memory)
    engine.set_adapters([(str(flow_adapter / "adapter_model.safetensors"), 0.7), (ar_adapter, -0.4)])
    assert engine.counters == counters_before
    assert len(context.memory) == cache_length_before


def test_base_weight_memory_is_independent_of_rank(engine, adapter_paths_by_rank):
    base_bytes = []
    for rank in (8, 64, 8):
        engine.set_adapters([(adapter_paths_by_rank[rank], 1)])
        with engine.locked() as context:
            base_bytes.append(context.merger.base_bytes)
    assert base_bytes[0] == base_bytes[1] == base_bytes[2] > 0


def test_free_memory_releases_unused_base_weights(engine, ar_adapter):
    engine.set_adapters([ar_adapter])
    engine.set_adapters([])
    with engine.locked() as context:
        assert context.merger.base_bytes > 0
        context.free_memory()
        assert context.merger.base_bytes == 0


@pytest.mark.parametrize("error_type", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_interrupted_swap_rolls_back(engine, flow_adapter, adapter_paths_by_rank, monkeypatch, error_type):
    engine.set_adapters([(flow_adapter, 0.7)])
    weights_before = copy_weights(engine)
    stack_before = engine.stack

    def merge_partially_then_raise(targets, adapters):
        monkeypatch.undo()
        merge_matrices(targets[:60], adapters)
        raise error_type

    monkeypatch.setattr("timbrel.ops.base.merge_matrices", merge_partially_then_raise)
    with pytest.raises(BaseException, match=r"ran out of memory|^$"):
        engine.set_adapters([(adapter_paths_by_rank[1], 1)])
    assert find_changed_weights(engine, weights_before) == []
    assert engine.stack == stack_before


def test_overflowing_merge_is_rejected(tmp_path):
    engine = Engine("starter", "cpu", "float16")
    base_weights = copy_weights(engine)
    adapter_path = save_adapter(tmp_path, create_lora_tensors(engine.model, lora_b_std=1e6))
    with pytest.raises(Refused, match="too large"):
        engine.set_adapters([adapter_path])
    assert find_changed_weights(engine, base_weights) == []


@pytest.mark.parametrize("fixture_name", ["flow_adapter", "ar_adapter"])
def test_audio_depends_only_on_active_stack(engine, request, fixture_name):
    stack = [(request.getfixturevalue(fixture_name), 2)]
    base_samples = engine.say(TEXT, seed=1).samples
    engine.set_adapters(stack)
    adapted_samples = engine.say(TEXT, seed=1).samples
    assert not np.array_equal(adapted_samples, base_samples)

    engine.set_adapters([])
    assert np.array_equal(engine.say(TEXT, seed=1).samples, base_samples)

    new_engine = Engine("starter", "cpu")  # which has no cache entries from the base model
    new_engine.set_adapters(stack)
    assert np.array_equal(new_engine.say(TEXT, seed=1).samples, adapted_samples)
